"""The pass for `rounding: gptq`: it rounds each layer's weight by the statistics of its inputs."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from gfjax.errors import GfjaxError, located
from gfjax.policy import Plan
from gfjax.ptq.base import ModelOnData, Options, Quantization, Stage
from gfjax.ptq.grams import NOT_A_PARAMETER, Grams, Heard
from gfjax.ptq.sweep import round_by_gptq
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import GivenScale


class Gptq:
    def is_needed(self, quantizer: Quantizer) -> bool:
        return quantizer.rounding == "gptq"

    def stand_in(self, quantizer: Quantizer) -> Quantizer:
        return FLOAT32

    def __call__(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        plan, cache = model.plan(given.policy), options.cache
        assert plan.evidence is not None
        uses = {path: use for path, use in plan.evidence.uses.items() if use}
        wanted, params, arrays = dict(self._wanted(plan)), {**given.params, **cache}, {}
        cached = {layer for path in cache for layer in uses[path].layers}
        due = [layer for layer in wanted if layer not in cached]
        grams = Grams(wanted, {path: len(use.layers) for path, use in uses.items()})
        rounded: dict[str, np.ndarray | None] = {}
        for stage in model.stages(given.policy, params, due) if due else ():
            options.on_step(due.index(stage.layers[0]) / len(due))
            heard, changed = grams.of(stage), dict[str, np.ndarray]()
            for layer in stage.layers:
                with located(layer):
                    own = _reached(heard.pop(layer, None))
                    if _is_new(own, stage, rounded):
                        weight = changed.setdefault(own.path, _copy(stage, own.path))
                        arrays[layer] = list(_round(weight.reshape(-1), own, wanted[layer]))
            for path, weight in changed.items():
                cache[path] = weight
                params[path] = cache[path]
        return dataclasses.replace(given, params=params, arrays={**given.arrays, **arrays})

    def _wanted(self, plan: Plan) -> Iterator[tuple[str, Quantizer]]:
        assert plan.evidence is not None
        for layer, (*_, precision) in plan.layers.items():
            quantizer = precision.weights
            if not (quantizer and self.is_needed(quantizer)):
                continue
            if "weights" not in plan.evidence.roles[layer]:
                continue
            if precision.takes_elements:
                raise GfjaxError(
                    f"in {layer}, an aligned adder needs a weight's elements and scales apart, "
                    "and GPTQ keeps only their products; leave one of the two out"
                )
            if isinstance(quantizer.scale, GivenScale) and not quantizer.scale.is_constant:
                raise GfjaxError(f"in {layer}, GPTQ takes no array of scales; use scale='channel'")
            yield layer, quantizer


def _reached(heard: Heard | None) -> Heard:
    if heard is None:
        raise GfjaxError(
            "no batch reaches it, or its weight lies behind stop_gradient, so GPTQ has no "
            "statistics; add batches that do, or give it another format in a later rule"
        )
    if not heard.is_parameter:
        raise GfjaxError(NOT_A_PARAMETER)
    return heard


def _copy(stage: Stage, path: str) -> np.ndarray:
    weight = np.asarray(stage.params[path.removeprefix(stage.prefix)])
    return np.array(weight, np.promote_types(weight.dtype, np.float32), order="C")


def _is_new(heard: Heard, stage: Stage, rounded: dict[str, np.ndarray | None]) -> bool:
    """Whether no layer has rounded these elements yet. `rounded` marks them, or all by None."""
    size = stage.params[heard.path.removeprefix(stage.prefix)].size
    if (marks := rounded.setdefault(heard.path, np.zeros(size, bool))) is None:
        return False
    before = np.count_nonzero(marks)
    for matrix in heard.matrices.values():
        marks[matrix.places] = True
    added = np.count_nonzero(marks) - before
    if added not in (0, sum(matrix.places.size for matrix in heard.matrices.values())):
        raise GfjaxError(
            f"it takes elements of {heard.path} twice, or shares only some with another layer, so "
            "no rounding suits both uses; give it another format in a later rule"
        )
    if before + added == size:
        rounded[heard.path] = None
    return bool(added)


def _round(weight: np.ndarray, heard: Heard, quantizer: Quantizer) -> Iterator[QuantizedArray]:
    """In place, in a flat weight. As in `simulate`, a ragged dot's experts share no scale."""
    matrices = list(heard.matrices.values())
    whole = None
    if matrices[1:] and not heard.is_ragged:
        whole = np.concatenate([weight[matrix.places].ravel() for matrix in matrices])
    for number, (places, gram) in enumerate(matrices):
        array = round_by_gptq(weight[places], gram, _for_expert(quantizer, number), whole)
        weight[places] = array.decode()
        yield array


def _for_expert(quantizer: Quantizer, number: int) -> Quantizer:
    scale = quantizer.scale
    if not (isinstance(scale, GivenScale) and scale.by_expert):
        return quantizer
    zero = None if scale.zero is None else np.broadcast_to(scale.zero, scale.value.shape)[number]
    return Quantizer(quantizer, scale=GivenScale(scale.value[number], zero=zero))
