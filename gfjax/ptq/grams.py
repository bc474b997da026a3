"""XᵀX of each layer's inputs X, and where in the parameters the weight that they meet lies.

A model may slice, reshape or pick a weight on its way to a matmul. So each element's number goes
along as its tangent, and the matmul reads from that where its own elements came from.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.compiler import COMPILER
from gfjax.errors import GfjaxError
from gfjax.ptq.base import Params, Stage
from gfjax.rounding.bits import IMPLICIT, to_float
from gfjax.transform.jaxprs import widen
from gfjax.transform.model import Matrices, Multiply, ObservedProduct, Observer

NOT_A_PARAMETER = (
    "GPTQ changes a parameter that a layer applies to its inputs. This layer's weight is computed "
    "or masked on its way, or meets no inputs; store the result as a parameter, or give the layer "
    "another format in a later rule"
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
                raise GfjaxError(f"{wanted[0]}: {NOT_A_PARAMETER}")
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
