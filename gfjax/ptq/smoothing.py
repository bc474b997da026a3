"""The pass for `smooth`: a factor for each input channel, which moves outliers into the weight.

Xiao et al., 2023. SmoothQuant: Accurate and Efficient Post-Training Quantization for Large Language
Models. arXiv:2211.10438. `auto` searches the strength as AWQ does: Lin et al., 2024,
arXiv:2306.00978.
"""

import dataclasses
import functools
import glob
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.compiler import COMPILER
from gfjax.errors import GfjaxError, located
from gfjax.policy import Plan, Policy, Precision, Rounders, Rule
from gfjax.policy.paths import lineage
from gfjax.policy.smoothing import AUTO, OFF, Channels, Smoother, Smoothing, needs_factors
from gfjax.ptq.base import Call, ModelOnData, Options, Quantization, changed, flag_of
from gfjax.rounding.bits import Int32
from gfjax.rounding.quantizer import Quantizer, to_nearest
from gfjax.rounding.rounder import choose_row, with_key
from gfjax.rounding.scale import Scale
from gfjax.transform.model import Multiply, ObservedProduct

STRENGTHS = [n / 10 for n in range(11)]  # that `auto` tries, after no smoothing
SEARCH_ROWS = 1024  # of each layer's inputs, at least, on which it tries them
_COSTS = 1, 4  # of hearing the channels, and of the search
_WIDEST = 2.0**60  # a factor, or its reciprocal


class Seen(NamedTuple):
    """What a layer has met in each input channel."""

    inputs: np.ndarray  # the largest magnitude
    weights: np.ndarray
    checksum: np.ndarray  # of the inputs' bits, in any order
    rows: int

    @staticmethod
    def of(x: np.ndarray, w: np.ndarray) -> "Seen":
        """For operands [rows, channels]."""
        inputs, weights = (np.abs(each).max(0, initial=0) for each in (x, w))
        return Seen(inputs, weights, x.view(np.uint32).sum(0, np.uint32), len(x))

    def joined(self, other: "Seen") -> "Seen":
        if len(self.inputs) != len(other.inputs):
            raise GfjaxError(
                "its number of input channels changes, so no factors suit it; give it "
                "`smooth: false` in a later rule"
            )
        inputs, weights = np.maximum(self[:2], other[:2])
        return Seen(inputs, weights, self.checksum + other.checksum, self.rows + other.rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Listener:
    """It takes a `Smoother`'s place. Its layer is data, so that equal blocks share a program."""

    layer: Any
    hear: Callable[[int, Seen], None] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def choose(options: Sequence["_Listener"], index: Int32) -> "_Listener":
        return _Listener(choose_row([each.layer for each in options], index), options[0].hear)

    def operands(
        self, x: jax.Array, in_x: Channels, w: jax.Array, in_w: Channels
    ) -> tuple[jax.Array, jax.Array]:
        send = self.hear

        def hear(layer: np.ndarray, x: np.ndarray, w: np.ndarray) -> None:
            send(int(layer), Seen.of(_by_channel(x, in_x), _by_channel(w, in_w)))

        jax.debug.callback(hear, self.layer, x, w)
        return x, w


def _by_channel(x: np.ndarray, channels: Channels) -> np.ndarray:
    last = np.moveaxis(np.asarray(x, np.float32), channels, range(-len(channels), 0))
    return last.reshape(-1, math.prod(x.shape[axis] for axis in channels))


def _listen(model: ModelOnData, given: Quantization, options: Options) -> dict[str, list[Seen]]:
    """By layer, what each of its calls meets in float32."""
    heard, numbers, lock = dict[int, list[Seen]](), dict[str, int](), threading.Lock()

    def hear(layer: int, new: Seen) -> None:
        with lock:
            own = heard.setdefault(layer, [])
            if own and len(own[-1].inputs) == len(new.inputs):
                new = own.pop().joined(new)
            own.append(new)

    def listener(layer: str) -> Any:
        return _Listener(np.array(numbers.setdefault(layer, len(numbers)), np.int32), hear)

    def rounders(plan: Plan) -> dict[str, Rounders]:
        return {layer: Rounders(smooth=listener(layer)) for layer in plan.layers}

    model.run(given, rounders, options.on_step)
    jax.effects_barrier()
    return {layer: heard[number] for layer, number in numbers.items() if number in heard}


class Group(NamedTuple):
    """The layers that take one input."""

    layers: list[str]
    smooth: float | str
    inputs: np.ndarray  # each channel's largest magnitude
    weights: np.ndarray
    rows: int

    def smoothing(self, strength: float) -> Smoothing:
        """A channel that is all zeros says nothing of its size, so it gets the median factor."""
        is_live = (self.inputs > 0) & (self.weights > 0)
        x, w = (each[is_live].astype(np.float64) for each in (self.inputs, self.weights))
        live = x**strength / w ** (1 - strength)
        factors = np.full(len(is_live), np.median(live) if live.size else 1.0)
        factors[is_live] = live
        return Smoothing.of(factors.clip(1 / _WIDEST, _WIDEST), strength)

    def candidates(self) -> list[Smoothing]:
        """No smoothing comes first. It has factors too, so that equal blocks share a program."""
        return [Smoothing.of(np.ones_like(self.inputs)), *map(self.smoothing, STRENGTHS)]


def _groups(
    model: ModelOnData, wanted: Mapping[str, Precision], heard: Mapping[str, list[Seen]]
) -> Iterator[Group]:
    by_input: dict[bytes, dict[str, Seen]] = {}
    for layer in wanted:
        with located(layer or "the model"):
            if layer not in heard:
                raise GfjaxError(
                    "no batch reaches it, so `smooth` has no statistics; add batches that do, or "
                    "give it `smooth: false` in a later rule"
                )
            seen = functools.reduce(Seen.joined, heard[layer])
            if not np.isfinite(seen[:2]).all():
                raise GfjaxError("it meets Inf or NaN, so no factors suit it; check the data")
        by_input.setdefault(seen.inputs.tobytes() + seen.checksum.tobytes(), {})[layer] = seen
    for members in by_input.values():
        (first, seen), *_ = members.items()
        smooth: Any = wanted[first].smooth
        if unlike := [layer for layer in members if wanted[layer].smooth != smooth]:
            raise GfjaxError(
                f"{first} and {unlike[0]} take one input, and so share their factors; give both "
                f"the same `smooth`, not {smooth} and {wanted[unlike[0]].smooth}"
            )
        weights = np.max([each.weights for each in members.values()], 0)
        sizes = model.pooled(first, seen.inputs), model.pooled(first, weights)
        yield Group(list(members), smooth, *sizes, seen.rows)


class Matmuls:
    """It keeps the operands that one call gives to a stage's layers."""

    def __init__(self) -> None:
        self.found: list[tuple[str, Multiply, Sequence[jax.Array]]] = []

    def hear(self, layers: Sequence[str], multiply: Multiply, index: Any, *operands: Any) -> None:
        self.found.append((layers[int(index)], multiply, operands))


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER)
def _collect(matmuls: Matmuls, call: Call, flags: Mapping[str, jax.Array]) -> None:
    def observer(layers: Sequence[str], index: int | jax.Array, found: ObservedProduct) -> Any:
        if found.weight is not None and flags.keys() & layers:
            hear = functools.partial(matmuls.hear, layers, found.multiply)
            show = functools.partial(jax.debug.callback, hear, index, *found.operands)
            lax.cond(flag_of(flags, layers, index), show, lambda: None)
        return found.result

    call({}, observer)


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER)
def _errors(
    multiply: Multiply, rounders: Rounders, candidates: jax.Array, operands: Sequence[jax.Array]
) -> jax.Array:
    """The result's squared error with each row of factors."""
    exact = multiply(Rounders(), *operands)

    def error(factors: jax.Array) -> jax.Array:
        y = multiply(rounders._replace(smooth=Smoother(factors)), *operands)
        return jnp.square(y - exact).sum()

    return lax.map(error, candidates)


def _on_trial(precision: Precision) -> Rounders:
    """The forward matmul, with the simple kin of each rounding that needs data or a search."""

    def simple(quantizer: Quantizer) -> Quantizer:
        if quantizer.rounding == "gptq":
            quantizer = to_nearest(quantizer)
        if (scale := quantizer.scale) and scale.is_calibrated:
            return Quantizer(quantizer, scale="tensor")
        if scale and scale.is_searched:
            return Quantizer(quantizer, scale=Scale(scale.block, scale.format))
        return quantizer

    operands: dict[str, Any] = {role: simple(q) for role, q in precision.operands().items()}
    rounders = Rounders.of(Precision(**operands, accumulator=precision.accumulator))
    return with_key(rounders, jax.random.key(0))


def _search(
    model: ModelOnData,
    given: Quantization,
    groups: Sequence[Group],
    wanted: Mapping[str, Precision],
    options: Options,
) -> dict[str, np.ndarray]:
    """By layer, the error with each of its group's candidates, on evenly spaced batches."""
    group_of = {layer: group for group in groups for layer in group.layers}
    layers = [layer for layer in wanted if layer in group_of]
    errors = {layer: np.zeros(1 + len(STRENGTHS)) for layer in layers}
    matmuls, on_trial, done = Matmuls(), functools.cache(_on_trial), 0
    for stage in model.stages(Policy(), given.params, layers):
        candidates = {
            layer: np.stack([each.factors for each in group_of[layer].candidates()])
            for layer in stage.layers
        }
        rows = min(group_of[layer].rows for layer in stage.layers)
        for call in stage.calls[:: max(rows // SEARCH_ROWS, 1)]:
            _collect(matmuls, call, stage.flags(layers))
            jax.effects_barrier()
            while matmuls.found:
                name, multiply, operands = matmuls.found.pop()
                layer = stage.prefix + name
                found = _errors(multiply, on_trial(wanted[layer]), candidates[layer], operands)
                errors[layer] += np.asarray(found)
        done += len(stage.layers)
        options.on_step(done / len(layers))
    return errors


def is_changed_by_smoothing(precision: Precision) -> bool:
    """A matmul that rounds neither its operands nor its sum is as good with no factors."""
    return bool(precision.changes.keys() & {"weights", "activations", "accumulator"})


class Smooth:
    def cost(self, precision: Precision) -> float:
        if not needs_factors(precision.smooth):
            return 0
        return sum(_COSTS) if precision.smooth == AUTO else _COSTS[0]

    def stand_in(self, precision: Precision) -> Precision:
        return changed(precision, smooth=OFF)

    def __call__(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        plan = model.plan(given.policy)
        assert plan.evidence is not None
        able = {k: row[-1] for k, row in plan.layers.items() if "smooth" in plan.evidence.roles[k]}
        wanted = {layer: each for layer, each in able.items() if needs_factors(each.smooth)}
        share = _COSTS[0] / max(map(self.cost, wanted.values()), default=1)
        groups = list(_groups(model, wanted, _listen(model, given, options.within(0, share))))
        rounding = {layer for layer, each in wanted.items() if is_changed_by_smoothing(each)}
        searched = [each for each in groups if each.smooth == AUTO and rounding & {*each.layers}]
        errors = {}
        if searched:
            errors = _search(model, given, searched, wanted, options.within(share, 1))
        found: dict[str, Smoothing | str] = {}
        for group in groups:
            found |= dict.fromkeys(group.layers, _chosen(group, errors))
        return dataclasses.replace(given, policy=_finished(given.policy, able, found))


def _chosen(group: Group, errors: Mapping[str, np.ndarray]) -> Smoothing | str:
    if isinstance(group.smooth, float):
        return group.smoothing(group.smooth)
    if group.layers[0] not in errors:
        return OFF
    total = np.sum([errors[layer] for layer in group.layers], 0)
    best = int(np.nan_to_num(total, nan=np.inf, posinf=np.inf).argmin())
    return group.candidates()[best]


def _finished(policy: Policy, layers: Mapping[str, Precision], found: Mapping[str, Any]) -> Policy:
    """Each strength gives way to rules for single layers.

    A rule covers a layer's descendants too, so those get their own after it.
    """
    rules = []
    for rule in policy.rules:
        if not needs_factors(rule.precision.smooth):
            rules.append(rule)
        elif (rest := changed(rule.precision, smooth=None)).settings:
            rules.append(dataclasses.replace(rule, precision=rest))
    for layer in sorted(layers, key=lambda layer: (layer.count("."), bool(layer))):
        if found.keys() & {"", *lineage(layer)}:
            smooth = found.get(layer) or layers[layer].smooth or OFF
            rules.append(Rule(glob.escape(layer) or "*", Precision(smooth=smooth)))
    return policy.with_rules(rules)
