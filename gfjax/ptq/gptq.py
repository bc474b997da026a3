"""The pass for `rounding: gptq`: it rounds each layer's weight by XᵀX of its inputs X.

A model may slice, reshape or pick a weight on its way to a matmul. So each element's number goes
along as its tangent, and the matmul reads from that where its own elements came from.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.compiler import COMPILER
from gfjax.errors import GfjaxError, located
from gfjax.policy import Plan
from gfjax.ptq.base import ModelOnData, Options, Params, Quantization, Stage
from gfjax.ptq.sweep import round_by_gptq
from gfjax.rounding.bits import IMPLICIT, to_float
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import GivenScale
from gfjax.transform.jaxprs import widen
from gfjax.transform.model import Matrices, Multiply, ObservedProduct, Observer

_NOT_A_PARAMETER = (
    "GPTQ changes a parameter that a layer applies to its inputs. This layer's weight is computed "
    "or masked on its way, or meets no inputs; store the result as a parameter, or give the layer "
    "another format in a later rule"
)
_UNREACHED = (
    "no batch reaches it, or its weight lies behind stop_gradient, so GPTQ has no statistics; add "
    "batches that do, or give it another format in a later rule"
)


class Matrix(NamedTuple):
    places: np.ndarray  # [in, out]: each element's number in the flattened parameter
    gram: np.ndarray  # [in, in]


@dataclasses.dataclass
class Heard:
    """One layer's matrices: several for experts, or for groups of channels."""

    path: str
    is_ragged: bool
    is_picked: bool
    is_parameter: bool = True  # each is a part of that parameter, unchanged
    matrices: dict[object, Matrix] = dataclasses.field(default_factory=dict)

    def add(self, x: np.ndarray, w: np.ndarray, numbers: np.ndarray, flat: np.ndarray) -> None:
        key = numbers[0, 0], numbers[-1, 0], numbers.shape
        if key not in self.matrices:
            places = numbers.astype(np.float32).view(np.int32) - IMPLICIT
            is_inside = places.min() >= 0 and places.max() < flat.size
            self.is_parameter &= is_inside and np.array_equal(flat[places], w, equal_nan=True)
            self.matrices[key] = Matrix(places, np.zeros((len(w), len(w)), np.float32))
        gram = self.matrices[key].gram
        gram += x.T @ x

    def add_unpicked(self, size: int) -> None:
        """The experts that no batch chose, among the layer's `size` elements, with no inputs."""
        starts = {matrix.places.min() for matrix in self.matrices.values()}
        places, gram = next(iter(self.matrices.values()))
        if np.ptp(places) + 1 != places.size or size % places.size:
            self.is_parameter = False
            return
        first = places.min() // size * size
        for start in sorted(set(range(first, first + size, places.size)) - starts):
            self.matrices[start] = Matrix(places - places.min() + start, np.zeros_like(gram))
        self.matrices = dict(sorted(self.matrices.items(), key=lambda item: item[1].places.min()))


class Grams:
    """It hears one stage at a time. Which layers it hears is data, so stages share programs."""

    def __init__(self, layers: Collection[str], stacked: Mapping[str, int]) -> None:
        """`stacked` has each matmul's weight, with the number of layers that it holds."""
        self._layers, self._stacked, self._lock = layers, stacked, threading.Lock()
        self._heard: dict[str, Heard] = {}
        self._prefix, self._flat = "", dict[str, np.ndarray]()

    def of(self, stage: Stage) -> dict[str, Heard]:
        prefix = stage.prefix
        params = {p: widen(x) for p, x in stage.params.items() if prefix + p in self._stacked}
        flags = {
            layer.removeprefix(prefix): np.bool_(layer in stage.layers)
            for layer in self._layers
            if layer.startswith(prefix)
        }
        self._prefix, self._flat = prefix, {p: np.ravel(x) for p, x in params.items()}
        for call in stage.calls:
            _run(self, call, params, flags)
            jax.effects_barrier()
        heard, self._heard, self._flat = self._heard, {}, {}
        for each in heard.values():
            if each.is_picked and each.is_parameter:
                size = params[each.path.removeprefix(prefix)].size
                each.add_unpicked(size // self._stacked[each.path])
        return heard

    def hear(self, site: "_Site", index: np.ndarray, found: Matrices, numbers: np.ndarray) -> None:
        """On the host."""
        inputs, weights, numbers = map(np.asarray, (found.inputs, found.weights, numbers))
        is_ragged, groups = found.sizes is not None, list(inputs)
        if is_ragged:
            groups = np.split(inputs[0], np.cumsum(np.asarray(found.sizes)))[:-1]
        with self._lock:
            new = Heard(self._prefix + site.weight, is_ragged, site.is_picked)
            heard = self._heard.setdefault(self._prefix + site.layers[int(index)], new)
            for x, w, own in zip(groups, weights, numbers, strict=True):
                heard.add(x, w, own, self._flat[site.weight])


class _Site(NamedTuple):
    """The static part of a matmul."""

    layers: tuple[str, ...]
    weight: str
    is_picked: bool
    multiply: Multiply


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER)
def _run(
    grams: Grams,
    call: Callable[[Params, Observer], object],
    params: Params,
    flags: Mapping[str, jax.Array],
) -> None:
    def observer(layers: Sequence[str], index: int | jax.Array, found: ObservedProduct) -> Any:
        if found.weight is not None and (wanted := [name for name in layers if name in flags]):
            if jax.eval_shape(found.multiply.matrices, *found.operands) is None:
                raise GfjaxError(f"{wanted[0]}: {_NOT_A_PARAMETER}")
            site = _Site(tuple(layers), found.weight, found.is_picked, found.multiply)
            flag = jnp.stack([flags.get(name, np.False_) for name in layers])[index]
            _show(grams, site, flag, jnp.int32(index), *found.operands)
        return lax.stop_gradient(found.result)

    def run(params: Params) -> None:
        call(params, observer)

    jax.jvp(run, (params,), (jax.tree.map(_numbered, params),))


def _numbered(x: jax.Array) -> jax.Array:
    """The numbers are the bits of normal floats, which are exact up to two thousand million."""
    return to_float(lax.iota(jnp.int32, x.size) + IMPLICIT).reshape(x.shape).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _show(
    grams: Grams, site: _Site, flag: jax.Array, index: jax.Array, *operands: jax.Array
) -> None:
    """It acts only through its derivative rule."""


@_show.defjvp
def _show_with_tangents(
    grams: Grams, site: _Site, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[None, None]:
    flag, index, *operands = primals

    def show() -> None:
        found = site.multiply.matrices(*operands)
        numbers = site.multiply.matrices(*tangents[2:4], *operands[2:])
        assert numbers is not None
        jax.debug.callback(functools.partial(grams.hear, site), index, found, numbers.weights)

    lax.cond(flag, show, lambda: None)
    return None, None


class Gptq:
    def is_needed(self, quantizer: Quantizer) -> bool:
        return quantizer.rounding == "gptq"

    def stand_in(self, quantizer: Quantizer) -> Quantizer:
        return FLOAT32

    def __call__(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        plan, cache = model.plan(given.policy), options.cache
        assert plan.evidence is not None
        uses = {path: use for path, use in plan.evidence.uses.items() if use}
        wanted, blocks = dict(self._wanted(plan)), dict(zip(plan.layers, plan.blocks, strict=True))
        # A block's statistics come from its unrounded weights, so a partly cached one starts anew.
        cached = {layer for path in cache for layer in uses[path].layers}
        incomplete = {blocks[layer] for layer in wanted.keys() - cached}
        due = [layer for layer in wanted if blocks[layer] in incomplete]
        kept = {path: weight for path, weight in cache.items() if uses[path].layers[0] not in due}
        params, arrays = {**given.params, **kept}, {}
        grams = Grams(wanted, {path: len(use.layers) for path, use in uses.items()})
        rounded: dict[str, np.ndarray | None] = {}
        for stage in model.stages(given.policy, params, due) if due else ():
            options.on_step(due.index(stage.layers[0]) / len(due))
            heard, changed = grams.of(stage), dict[str, np.ndarray]()
            for layer in stage.layers:
                with located(layer):
                    if (own := heard.pop(layer, None)) is None:
                        raise GfjaxError(_UNREACHED)
                    if not own.is_parameter:
                        raise GfjaxError(_NOT_A_PARAMETER)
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
    scale = quantizer.scale
    for number, (places, gram) in enumerate(matrices):
        if isinstance(scale, GivenScale) and scale.by_expert:
            zeros = None if scale.zero is None else np.broadcast_to(scale.zero, scale.value.shape)
            own = GivenScale(scale.value[number], zero=None if zeros is None else zeros[number])
            quantizer = Quantizer(quantizer, scale=own)
        array = round_by_gptq(weight[places], gram, quantizer, whole)
        weight[places] = array.decode()
        yield array
