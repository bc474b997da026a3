"""The pass for `rounding: gptq`: it rounds each layer's weight by XᵀX of its inputs X."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from gfjax.compiler import cores
from gfjax.errors import GfjaxError, located
from gfjax.policy import Plan, Precision
from gfjax.ptq.base import (
    ModelOnData,
    Options,
    Quantization,
    Rounded,
    Stage,
    changed,
)
from gfjax.ptq.grams import NOT_A_PARAMETER, Grams, Heard
from gfjax.ptq.sweep import round_by_gptq
from gfjax.rounding.codec import TwoLevelScales
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import FLOAT32, Quantizer, to_nearest
from gfjax.rounding.scale import GivenScale

_UNREACHED = (
    "no batch reaches it, or its weight lies behind stop_gradient, so GPTQ has no statistics; add "
    "batches that do, or give it another format in a later rule"
)


class Gptq:
    def cost(self, precision: Precision) -> float:
        return 4 if precision.weights and precision.weights.rounding == "gptq" else 0

    def stand_in(self, precision: Precision) -> Precision:
        return changed(precision, weights=FLOAT32)

    def __call__(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        # BLAS's idle threads spin, and would take from XLA's the cores that it needs next.
        with threadpool_limits(max(cores() // 2, 1), "blas"):
            return self._run(model, given, options)

    def _run(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        plan, cache = model.plan(given.policy), options.cache
        assert plan.evidence is not None
        wanted, blocks = dict(self._wanted(plan)), dict(zip(plan.layers, plan.blocks, strict=True))
        # A block's statistics come from its unrounded weights, so a partly cached one starts anew.
        cached = {path: _arrays_from(each.parts, wanted) for path, each in cache.items()}
        incomplete = {blocks[layer] for layer in set(wanted).difference(*cached.values())}
        due = [layer for layer in wanted if blocks[layer] in incomplete]
        kept = {path: own for path, own in cached.items() if own.keys().isdisjoint(due)}
        params = {**given.params, **{path: cache[path].weight for path in kept}}
        rounded: dict[str, np.ndarray | None] = dict.fromkeys(kept)
        stacked = {path: len(use.layers) for path, use in plan.evidence.uses.items() if use}
        grams, done = Grams(wanted, stacked), 0
        for stage in model.stages(given.policy, params, due) if due else ():
            own = options.within(done / len(due), (done := done + len(stage.layers)) / len(due))
            heard, weights = grams.of(stage, own.within(0, 0.5).on_step), dict[str, np.ndarray]()
            wholes = _fused(heard, stage, wanted, options.fused)
            for layer in stage.layers:
                with located(layer):
                    if (one := heard.pop(layer, None)) is None:
                        raise GfjaxError(_UNREACHED)
                    if not one.is_parameter:
                        raise GfjaxError(NOT_A_PARAMETER)
                    if _is_new(one, stage, rounded):
                        flat = weights.setdefault(one.path, _copy(stage, one.path)).reshape(-1)
                        arrays = list(_round(flat, one, wanted[layer], wholes.get(layer)))
                        kept.setdefault(one.path, {})[layer] = arrays
            for path, weight in weights.items():
                params[path] = weight
                if rounded[path] is None:  # no later layer will change it
                    cache[path] = Rounded(weight, _parts_of(kept[path]))
                    params[path] = cache[path].weight
            own.on_step(1)
        found = {layer: arrays for own in kept.values() for layer, arrays in own.items()}
        in_order = {layer: found[layer] for layer in wanted if layer in found}
        return dataclasses.replace(given, params=params, arrays={**given.arrays, **in_order})

    def _wanted(self, plan: Plan) -> Iterator[tuple[str, Precision]]:
        assert plan.evidence is not None
        for layer, (*_, precision) in plan.layers.items():
            if not self.cost(precision) or "weights" not in plan.evidence.roles[layer]:
                continue
            if precision.takes_elements:
                raise GfjaxError(
                    f"in {layer}, an aligned adder needs a weight's elements and scales apart, "
                    "and GPTQ keeps only their products; leave one of the two out"
                )
            scale = precision.changes["weights"].scale
            if isinstance(scale, GivenScale) and not scale.is_constant:
                raise GfjaxError(f"in {layer}, GPTQ takes no array of scales; use scale='channel'")
            yield layer, precision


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


def _fused(
    heard: Mapping[str, Heard],
    stage: Stage,
    precisions: Mapping[str, Precision],
    fused: Collection[Sequence[str]],
) -> dict[str, np.ndarray]:
    """By layer, the elements of all the weights that its own is joined with."""
    wholes: dict[str, np.ndarray] = {}
    for paths in fused:
        layers = [layer for layer, each in heard.items() if each.path in paths]
        elements = [
            heard[layer].elements(_copy(stage, heard[layer].path).ravel(), precisions[layer])
            for layer in layers
        ]
        wholes |= {layer: np.concatenate(elements) for layer in layers}
    return wholes


def _round(
    weight: np.ndarray, heard: Heard, precision: Precision, whole: np.ndarray | None
) -> Iterator[QuantizedArray]:
    """In place, in a flat weight. As in `simulate`, a ragged dot's experts share no scale.

    Under `smooth`, s · w is rounded. The parameter gets that divided by s again, as the matmul
    multiplies by s and other uses do not.
    """
    if whole is None and len(heard.matrices) > 1 and not heard.is_ragged:
        whole = heard.elements(weight, precision)
    for number, matrix in enumerate(heard.matrices.values()):
        w, gram = weight[matrix.places], matrix.gram()
        if (factors := heard.factors(number, precision)) is not None:
            w, gram = w * factors, gram / factors / factors.T
        array = round_by_gptq(w, gram, _quantizer_of(precision, number), whole)
        w = np.asarray(_decoded(array[:3], array.quantizer))
        weight[matrix.places] = w if factors is None else w / factors
        yield array


@functools.partial(jax.jit, static_argnums=1)
def _decoded(parts: tuple[Any, Any, Any], quantizer: Quantizer) -> jax.Array:
    """As one program, which compiles in a fifth of the time."""
    return QuantizedArray(*parts, quantizer, axis=0).decode()


def _quantizer_of(precision: Precision, number: int) -> Quantizer:
    """That of one of a layer's matrices."""
    quantizer = to_nearest(precision.changes["weights"])
    scale = quantizer.scale
    if not (isinstance(scale, GivenScale) and scale.by_expert):
        return quantizer
    zeros = None if scale.zero is None else np.broadcast_to(scale.zero, scale.value.shape)
    own = GivenScale(scale.value[number], zero=None if zeros is None else zeros[number])
    return Quantizer(quantizer, scale=own)


def _parts_of(by_layer: Mapping[str, list[QuantizedArray]]) -> dict[str, np.ndarray]:
    parts: dict[str, Any] = {}
    for layer, arrays in by_layer.items():
        for number, (codes, scales, zeros, *_) in enumerate(arrays):
            scales, tensor = scales if isinstance(scales, TwoLevelScales) else (scales, None)
            own = {"codes": codes, "scales": scales, "tensor": tensor, "zeros": zeros}
            parts |= {f"{part} {number} {layer}": x for part, x in own.items()}
    return {key: np.asarray(x) for key, x in parts.items() if x is not None}


def _arrays_from(
    parts: Mapping[str, np.ndarray], precisions: Mapping[str, Precision]
) -> dict[str, list[QuantizedArray]]:
    """Undoes `_parts_of`."""
    matrices: dict[tuple[str, int], dict[str, Any]] = {}
    for key, x in parts.items():
        part, number, layer = key.split(" ", 2)
        matrices.setdefault((layer, int(number)), {})[part] = x
    by_layer: dict[str, list[QuantizedArray]] = {}
    for (layer, index), own in matrices.items():
        scales = (
            TwoLevelScales(own["scales"], own["tensor"]) if "tensor" in own else own.get("scales")
        )
        quantizer = _quantizer_of(precisions[layer], index)
        array = QuantizedArray(own["codes"], scales, own.get("zeros"), quantizer, axis=0)
        by_layer.setdefault(layer, []).append(array)
    return by_layer
