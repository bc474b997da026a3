"""What a policy needs from calibration text: its fixed scales, and its weights by GPTQ."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from gfjax.errors import GfjaxError, located
from gfjax.files import fingerprint
from gfjax.models.decoder import widened
from gfjax.models.staged import Pretrained, Weights, for_window, resolve, tokens_sha256
from gfjax.optim.resolved import Precisions
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data
from gfjax.policy.paths import leaf_paths
from gfjax.ptq.cache import GptqCache
from gfjax.ptq.calibration import Calibration, Listener, Place, without_data
from gfjax.ptq.gptq import round_by_gptq
from gfjax.rounding.quantizer import Quantizer

# Raise it with any change that moves GPTQ's weights, or a forward pass.
_VERSION = 2


class Prepared(NamedTuple):
    policy: Policy  # with each calibrated scale as a number
    precisions: Precisions  # in which GPTQ's weights are not rounded again
    weights: Weights  # GPTQ's


def needs_text(policy: Policy) -> bool:
    return without_data(policy) != policy


def prepare(policy: Policy, model: Pretrained, on_step: Callable[[float], None]) -> Prepared:
    """The model's windows are the calibration text. `on_step` is told the share that is done."""
    if without_data(policy, gptq=False) != policy:
        calibration, plan = Calibration(policy), resolve(policy, model.checkpoint).plan
        listening = Precisions(calibration.rounders(plan), {})
        for window in range(len(model.windows) if calibration.roles else 0):
            model.logits(listening, window).block_until_ready()
        policy = calibration.finished(plan)
    precisions = resolve(without_data(policy), model.checkpoint).precisions(1.0)
    wanted = _by_gptq(resolve(policy, model.checkpoint).plan)
    weights = dict(_gptq(policy, model, precisions, wanted, on_step)) if wanted else {}
    return Prepared(policy, precisions, weights)


class _Wanted(NamedTuple):
    layer: str
    quantizer: Quantizer
    summed_axis: int


def _by_gptq(plan: Plan) -> dict[str, _Wanted]:
    """By the weight's path."""
    assert plan.evidence is not None
    wanted = {}
    for path, use in plan.evidence.uses.items():
        precision = plan.layers[use.layers[0]][-1] if use else None
        if (
            use
            and use.axes
            and precision
            and precision.weights
            and precision.weights.rounding == "gptq"
        ):
            if precision.accumulator and precision.accumulator.aligned:
                raise GfjaxError(
                    f"in {use.layers[0]}, an aligned adder needs a weight's elements and scales "
                    "apart, and GPTQ keeps only their products; leave one of the two out"
                )
            wanted[path] = _Wanted(use.layers[0], precision.weights, use.axes.along[0])
    return wanted


def _gptq(
    policy: Policy,
    model: Pretrained,
    precisions: Precisions,
    wanted: dict[str, _Wanted],
    on_step: Callable[[float], None],
) -> Iterator[tuple[str, np.ndarray]]:
    """Block by block, each on what the rounded blocks before it give. The cache keeps them."""
    text = tokens_sha256(model.windows), list(map(len, model.windows))
    cache = GptqCache(fingerprint([_VERSION, model.weights_sha256, text, policy_as_data(policy)]))
    weights = {path: x for path in wanted if (x := cache.read(path)) is not None}
    grams: dict[str, np.ndarray] = {}

    def hear(place: Place, x: np.ndarray) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if place[0] in grams:
            grams[place[0]] += rows.T @ rows
        else:
            grams[place[0]] = rows.T @ rows

    listener, inputs = Listener(hear), list(model.windows)
    seeded = [for_window(precisions, window) for window in range(len(inputs))]
    for number in range(model.stage_count):
        if weights.keys() == wanted.keys():
            break
        on_step(number / model.stage_count)
        calls = [model.call(number, each) for each in seeded]
        prefix, stage, own = calls[0]
        layers = {prefix + name for name in own.rounders or ()}
        if missing := [p for p, w in wanted.items() if w.layer in layers and p not in weights]:
            for (*_, each), x in zip(calls, inputs, strict=True):
                rounders = dict(each.rounders or {})
                for layer in (wanted[path].layer for path in missing):
                    plain = rounders[layer.removeprefix(prefix)]
                    tapped = listener.tapped((layer, "activations"), plain.activations)
                    rounders[layer.removeprefix(prefix)] = plain._replace(activations=tapped)
                stage.run(each._replace(rounders=rounders), x).block_until_ready()
            jax.effects_barrier()
            params = rounded_params(widened(stage.params), own.stores)
            stored = dict(zip(leaf_paths(params), jax.tree.leaves(params), strict=True))
        for path in missing:
            layer, quantizer, axis = wanted[path]
            weight = stored[path.removeprefix(prefix)].swapaxes(0, axis)
            with located(layer):
                rounded = round_by_gptq(weight, grams.pop(layer), quantizer)
            weights[path] = cache.write(path, np.asarray(rounded).swapaxes(0, axis))
        cache.make_room()
        if number < model.stage_count - 1:
            calls = [model.with_weights(weights).call(number, each) for each in seeded]
            inputs = [stage.run(own, x) for (_, stage, own), x in zip(calls, inputs, strict=True)]
    yield from weights.items()
