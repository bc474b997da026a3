"""Ways to go over a sum's terms that XLA compiles well. The terms lie along the first axis."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.scheme import Factor
from gfjax.rounding.binding import computed_once
from gfjax.rounding.bits import Int32
from gfjax.rounding.blocks import pad_to_multiple

T = TypeVar("T")
# Rows of a multiple of this length fall into the same few sets of a CPU's cache, so they get more.
# A stochastic total's noise follows the shape, so other numbers would move its bits.
_CLASHING, _EXTRA = 128, 8


def with_longer_rows(
    dot: Callable[[Factor, Factor, Array | None], Array],
    a: Factor,
    b: Factor,
    initial: Array | None,
) -> Array:
    """`dot(a, b, initial)`, with a few more results in each row where that is quicker."""
    shape = jnp.broadcast_shapes(a.elements.shape[1:], b.elements.shape[1:])
    width = shape[-1] if shape else 0
    if not (isinstance(width, int) and width and width % _CLASHING == 0):
        return dot(a, b, initial)

    def widen(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _EXTRA)]) if x.shape[-1] == width else x

    return dot(*jax.tree.map(widen, (a, b, initial)))[..., :width]


def fold_rows(
    step: Callable[[Int32, T, Any], T], start: T, rows: Any, first: Int32 = 0, count: Any = None
) -> T:
    """Folds `step(number, so_far, row)` over a pytree's rows: by default, over all of them."""

    def turn(i: Int32, so_far: T) -> T:
        def row(x: Array, flat: Array) -> Array:
            taken = lax.dynamic_slice_in_dim(flat, first + i, 1, allow_negative_indices=False)
            return taken.reshape(x.shape[1:])

        return step(first + i, so_far, jax.tree.map(row, rows, matrices))

    length = len(jax.tree.leaves(rows)[0])
    if length == 1:
        return step(0, start, jax.tree.map(lambda x: x[0], rows))
    # XLA would copy an array that has axes of length 1, to give it another layout.
    matrices = jax.tree.map(lambda x: lax.collapse(x, 1), rows)
    return lax.fori_loop(np.int32(0), np.int32(length) if count is None else count, turn, start)


def fold_chunks(step: Callable[[T, Any, Any], T], start: T, a: Any, b: Any, size: int) -> T:
    """Folds `step(so_far, a, b)` over runs of terms. Zeros fill a last run that is too short."""

    def cut(x: Array) -> Array:
        return pad_to_multiple(x, size, 0).reshape(-(-len(x) // size), size, *x.shape[1:])

    return fold_rows(lambda _, so_far, run: step(so_far, *run), start, jax.tree.map(cut, (a, b)))


def lanes(*parts: Array, beside: Array) -> list[list[Array]]:
    """Each part's terms, in the shape of their products with those `beside` them.

    All are read from one array, which takes one kernel to make. On a CPU, XLA would otherwise fuse
    what makes a short chunk with its sum, which LLVM then does not vectorise, so that it takes ten
    times as long.
    """
    result = jnp.broadcast_shapes(parts[0].shape[1:], beside.shape[1:])
    axes = [i for i, length in enumerate(parts[0].shape[1:]) if length != 1]
    shape = (len(parts), len(parts[0]), *(result[i] for i in axes))
    integers = f"int{8 * parts[0].dtype.itemsize}"
    each = [jnp.broadcast_to(x.view(integers).reshape(1, *shape[1:]), shape) for x in parts]
    bits = lax.select_n(lax.broadcasted_iota(jnp.int32, shape, 0), *each)
    terms = iter(jnp.unstack(lax.collapse(computed_once(bits), 0, 2)))

    def lane(x: Array) -> Array:
        own = next(terms)
        own = own if x.dtype == own.dtype else lax.bitcast_convert_type(own, x.dtype)
        return lax.broadcast_in_dim(own, result, axes)

    return [[lane(x) for _ in range(len(x))] for x in parts]


def products(a: Array, b: Array) -> list[Array]:
    return list(map(lax.mul, *lanes(a, beside=b), *lanes(b, beside=a)))


def contract(a: Array, b: Array) -> Array:
    """Σ a[k] · b[k] as the device's own matmul, for where every partial sum is exact."""
    shape = jnp.broadcast_shapes(a.shape[1:], b.shape[1:])
    left, right = ([i for i, n in enumerate(x.shape) if i == 0 or n != 1] for x in (a, b))
    a, b = (x.reshape([x.shape[i] for i in axes]) for x, axes in ((a, left), (b, right)))
    out = sorted({*left[1:], *right[1:]})
    return jnp.einsum(a, left, b, right, out, precision=lax.Precision.HIGHEST).reshape(shape)


def in_pairs(join: Callable[[Array, Array], Array], arrays: list[Array]) -> Array:
    """Joins the halves, and so on down, so that a processor need not wait for each result."""
    half = len(arrays) // 2
    return join(in_pairs(join, arrays[:half]), in_pairs(join, arrays[half:])) if half else arrays[0]
