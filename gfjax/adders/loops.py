"""Ways to go over a sum's terms that XLA compiles well. The terms lie along the first axis."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.rounding.bits import Int32
from gfjax.rounding.blocks import pad_to_multiple

T = TypeVar("T")


def fold_rows(
    step: Callable[[Int32, T, Any], T], start: T, rows: Any, first: Int32 = 0, count: Any = None
) -> T:
    """Folds `step(number, so_far, row)` over the rows of a pytree: by default, over all of them.

    Each turn fetches the next one's row. On a CPU, XLA would otherwise fuse the fetch with the
    step, which LLVM then does not vectorise, so that it takes ten times as long.
    """

    def row(number: Int32) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), rows)

    def turn(i: Array, state: tuple[T, Any]) -> tuple[T, Any]:
        return step(first + i, *state), row(first + i + 1)

    length = len(jax.tree.leaves(rows)[0])
    if length == 1:
        return step(0, start, row(0))
    count = np.int32(length) if count is None else count
    return lax.fori_loop(np.int32(0), count, turn, (start, row(first)))[0]


def fold_chunks(step: Callable[[T, Any, Any], T], start: T, a: Any, b: Any, size: int) -> T:
    """Folds `step(so_far, a, b)` over runs of terms. Zeros fill a last run that is too short."""

    def cut(x: Array) -> Array:
        return pad_to_multiple(x, size, 0).reshape(-(-len(x) // size), size, *x.shape[1:])

    return fold_rows(lambda _, so_far, run: step(so_far, *run), start, jax.tree.map(cut, (a, b)))


def products(a: Array, b: Array) -> list[Array]:
    return [x * y for x, y in zip(jnp.unstack(a), jnp.unstack(b), strict=True)]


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
