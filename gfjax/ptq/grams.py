"""What GPTQ needs of each layer: XᵀX of its inputs X, and where its weight lies in the parameters.

A model may slice, reshape or pick a weight on its way to a matmul. So each element's number goes
along as its tangent, and the matmul reads from that where its own elements came from.
"""

import dataclasses
import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.compiler import COMPILER
from gfjax.errors import GfjaxError
from gfjax.policy import Precision
from gfjax.policy.smoothing import Smoothing
from gfjax.ptq.base import (
    Call,
    OnStep,
    Params,
    Stage,
    flag_of,
)
from gfjax.rounding.bits import IMPLICIT, to_float
from gfjax.transform.jaxprs import widen
from gfjax.transform.model import Matrices, Multiply, ObservedProduct

NOT_A_PARAMETER = (
    "GPTQ changes a parameter that a layer applies to its inputs. This layer's weight is computed "
    "or masked on its way, or meets no inputs; store the result as a parameter, or give the layer "
    "another format in a later rule"
)
_MOST_WAITING = 4096  # rows
_UNKNOWN = np.full(3, np.nan, np.float32)


class Matrix:
    """A weight [in, out], and its inputs X. Their rows wait until one product takes many."""

    def __init__(self, places: np.ndarray) -> None:
        self.places = places  # each element's number in the flattened parameter
        self._gram: np.ndarray | None = None
        self._waiting, self._rows = [np.zeros((0, len(places)), np.float32)], 0

    def add(self, x: np.ndarray) -> None:
        self._waiting.append(np.array(x, np.float32))
        self._rows += len(x)
        if self._rows >= min(2 * len(self.places), _MOST_WAITING):
            self.gram()

    def gram(self) -> np.ndarray:
        """XᵀX."""
        if self._gram is None or self._rows:
            x = np.concatenate(self._waiting)
            self._waiting, self._rows = self._waiting[:1], 0
            self._gram = x.T @ x if self._gram is None else self._gram + x.T @ x
        return self._gram


@dataclasses.dataclass
class Heard:
    """One layer's matrices: several for experts, or for groups of channels."""

    path: str
    is_ragged: bool
    is_picked: bool
    window: int  # as in `Matrices`
    is_parameter: bool = True  # each is a part of that parameter, unchanged
    matrices: dict[object, Matrix] = dataclasses.field(default_factory=dict)
    # The matrices of its first matmul, and their `_corners`. Those need not be sent again.
    first: list[Matrix] = dataclasses.field(default_factory=list)
    corners: np.ndarray = dataclasses.field(default_factory=lambda: _UNKNOWN)

    def matrix(self, w: np.ndarray, numbers: np.ndarray, flat: np.ndarray) -> Matrix:
        key = numbers[0, 0], numbers[-1, 0], numbers.shape
        if key not in self.matrices:
            places = numbers.astype(np.float32).view(np.int32) - IMPLICIT
            is_inside = places.min() >= 0 and places.max() < flat.size
            self.is_parameter &= is_inside and np.array_equal(flat[places], w, equal_nan=True)
            self.matrices[key] = Matrix(places)
        return self.matrices[key]

    def factors(self, number: int, precision: Precision) -> np.ndarray | None:
        """Those of `smooth` for one matrix's rows, as a column."""
        if not isinstance(precision.smooth, Smoothing):
            return None
        rows = len(next(iter(self.matrices.values())).places)
        by_group = precision.smooth.factors.reshape(-1, rows // self.window)
        return np.tile(by_group[number % len(by_group)], self.window)[:, None]

    def elements(self, flat: np.ndarray, precision: Precision) -> np.ndarray:
        """All that the layer rounds."""
        found = []
        for number, matrix in enumerate(self.matrices.values()):
            w, factors = flat[matrix.places], self.factors(number, precision)
            found.append(np.ravel(w if factors is None else w * factors))
        return np.concatenate(found)

    def add_unpicked(self, size: int) -> None:
        """The experts that no batch chose, among the layer's `size` elements, with no inputs."""
        starts = {matrix.places.min() for matrix in self.matrices.values()}
        places = next(iter(self.matrices.values())).places
        if np.ptp(places) + 1 != places.size or size % places.size:
            self.is_parameter = False
            return
        first = places.min() // size * size
        for start in sorted(set(range(first, first + size, places.size)) - starts):
            self.matrices[start] = Matrix(places - places.min() + start)
        self.matrices = dict(sorted(self.matrices.items(), key=lambda item: item[1].places.min()))


class Grams:
    """It hears one stage at a time. Which layers it hears is data, so stages share programs."""

    def __init__(self, layers: Collection[str], stacked: Mapping[str, int]) -> None:
        """`stacked` has each matmul's weight, with the number of layers that it holds."""
        self._layers, self._stacked, self._lock = layers, stacked, threading.Lock()
        self._heard: dict[str, Heard] = {}
        self._prefix, self._flat = "", dict[str, np.ndarray]()

    def of(self, stage: Stage, on_step: OnStep) -> dict[str, Heard]:
        prefix = stage.prefix
        params = {p: widen(x) for p, x in stage.params.items() if prefix + p in self._stacked}
        flags = stage.flags(self._layers)
        self._prefix, self._flat = prefix, {p: np.ravel(x) for p, x in params.items()}
        for done, call in enumerate(stage.calls, 1):
            corners = {k.removeprefix(prefix): each.corners for k, each in self._heard.items()}
            _run(self, call, params, flags, dict.fromkeys(flags, _UNKNOWN) | corners)
            jax.effects_barrier()
            on_step(done / len(stage.calls))
        heard, self._heard, self._flat = self._heard, {}, {}
        for each in heard.values():
            if each.is_picked and each.is_parameter:
                size = params[each.path.removeprefix(prefix)].size
                each.add_unpicked(size // self._stacked[each.path])
        return heard

    def hear(self, site: "_Site", index: np.ndarray, found: Matrices, numbers: Any = None) -> None:
        """On the host. With no `numbers`, the matrices are those that the layer had first."""
        found, numbers = jax.device_get((found, numbers))
        is_ragged, groups = found.sizes is not None, list(found.inputs)
        if is_ragged:
            groups = np.split(groups[0], np.cumsum(np.asarray(found.sizes)))[:-1]
        with self._lock:
            new = Heard(self._prefix + site.weight, is_ragged, site.is_picked, int(found.window))
            heard = self._heard.setdefault(self._prefix + site.layers[int(index)], new)
            matrices = heard.first
            if numbers is not None:
                pairs = zip(np.asarray(found.weights), numbers, strict=True)
                matrices = [heard.matrix(w, own, self._flat[site.weight]) for w, own in pairs]
            if not (heard.first or site.is_picked):
                heard.first, heard.corners = matrices, np.array(_corners(numbers), np.float32)
            for matrix, x in zip(matrices, groups, strict=True):
                matrix.add(np.asarray(x))


def _corners(numbers: Any) -> list[Any]:
    """They tell one slice of a parameter from another."""
    return [numbers[0, 0, 0], numbers[0, -1, 0], numbers[-1, -1, -1]]


class _Site(NamedTuple):
    """The static part of a matmul."""

    layers: tuple[str, ...]
    weight: str
    is_picked: bool
    multiply: Multiply


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER)
def _run(
    grams: Grams,
    call: Call,
    params: Params,
    flags: Mapping[str, jax.Array],
    corners: Mapping[str, jax.Array],
) -> None:
    def observer(layers: Sequence[str], index: int | jax.Array, found: ObservedProduct) -> Any:
        if found.weight is not None and (wanted := [name for name in layers if name in flags]):
            if jax.eval_shape(found.multiply.matrices, *found.operands) is None:
                raise GfjaxError(f"{wanted[0]}: {NOT_A_PARAMETER}")
            site = _Site(tuple(layers), found.weight, found.is_picked, found.multiply)
            known = jnp.stack([corners.get(name, _UNKNOWN) for name in layers])[index]
            flag = flag_of(flags, layers, index)
            _show(grams, site, flag, jnp.int32(index), known, found.operands)
        return lax.stop_gradient(found.result)

    def run(params: Params) -> None:
        call(params, observer)

    jax.jvp(run, (params,), (jax.tree.map(_numbered, params),))


def _numbered(x: jax.Array) -> jax.Array:
    """The numbers are the bits of normal floats, which are exact up to two thousand million."""
    return to_float(lax.iota(jnp.int32, x.size) + IMPLICIT).reshape(x.shape).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _show(
    grams: Grams,
    site: _Site,
    flag: jax.Array,
    index: jax.Array,
    known: jax.Array,
    operands: Sequence[jax.Array],
) -> None:
    """It acts only through its derivative rule."""


@_show.defjvp
def _show_with_tangents(
    grams: Grams, site: _Site, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[None, None]:
    flag, index, known, operands = primals
    hear = functools.partial(jax.debug.callback, functools.partial(grams.hear, site), index)

    def show() -> None:
        found = site.multiply.matrices(*operands)
        numbered = site.multiply.matrices(*tangents[3][:2], *operands[2:])
        assert found is not None and numbered is not None
        is_known = (jnp.stack(_corners(numbered.weights)) == known).all()
        inputs_alone = found._replace(weights=found.weights[:0])
        lax.cond(is_known, lambda: hear(inputs_alone), lambda: hear(found, numbered.weights))

    lax.cond(flag, show, lambda: None)
    return None, None
