"""Operators that make tensors, or move elements to places that are known beforehand."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.pytorch.operators.table import Ints, Operand, Result, aten
from gfjax.pytorch.tensors import Tensor, narrowed


@aten("alias clone lift_fresh_copy")
def same(out: Result, x: jax.Array) -> jax.Array:
    return x


@aten("view.default _unsafe_view squeeze unsqueeze")
def reshape(out: Result, x: jax.Array, *_: object) -> jax.Array:
    return x.reshape(out.shape)


@aten("view.dtype")
def reinterpret(out: Result, x: jax.Array) -> jax.Array:
    if (x.itemsize, out.dtype.itemsize) != (out.example(0).itemsize, out.node.meta["val"].itemsize):
        raise GfjaxError(
            "it reads the bits of a 16-bit or 64-bit type, for which JAX has 32 bits here; "
            "call module.float() first, or use int32"
        )
    return x.view(out.dtype)


@aten("expand")
def expand(out: Result, x: jax.Array, size: Ints, *, implicit: bool) -> jax.Array:
    return jnp.broadcast_to(x, out.shape)


@aten("copy")
def copy(out: Result, _: jax.Array, source: Operand) -> jax.Array:
    return jnp.broadcast_to(out.cast(source), out.shape)


@aten("permute")
def permute(out: Result, x: jax.Array, dims: Ints) -> jax.Array:
    return x.transpose(dims)


@aten("flip")
def flip(out: Result, x: jax.Array, dims: Ints) -> jax.Array:
    return jnp.flip(x, dims) if x.ndim else x


@aten("repeat")
def repeat(out: Result, x: jax.Array, repeats: Ints) -> jax.Array:
    return jnp.tile(x, repeats)


@aten("cat")
def cat(out: Result, parts: list[jax.Array], dim: int) -> jax.Array:
    """An empty part may have any rank."""
    parts = [out.cast(x) for x in parts if x.size]
    return jnp.concatenate(parts, dim) if parts else jnp.zeros(out.shape, out.dtype)


def along(x: jax.Array, dim: int, index: object) -> tuple[object, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


@aten("slice")
def slice_of(
    out: Result, x: jax.Array, dim: int, start: int | None, end: int | None, step: int
) -> jax.Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@aten("select")
def select(out: Result, x: jax.Array, dim: int, index: int) -> jax.Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@aten("split_with_sizes")
def split(out: Result, x: jax.Array, sizes: Ints, dim: int) -> list[jax.Array]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, end, axis=dim % x.ndim) for start, end in edges]


@aten("slice_scatter")
def slice_scatter(
    out: Result, x: jax.Array, src: jax.Array, dim: int, start: int, end: int, step: int
) -> jax.Array:
    where = slice(*slice(start, end, step).indices(x.shape[dim]))
    return x.at[along(x, dim, where)].set(out.cast(src))


@aten("select_scatter")
def select_scatter(out: Result, x: jax.Array, src: jax.Array, dim: int, index: int) -> jax.Array:
    return x.at[along(x, dim, index)].set(out.cast(src))


@aten("diagonal")
def diagonal(out: Result, x: jax.Array, offset: int, dim1: int, dim2: int) -> jax.Array:
    places = np.diagonal(np.arange(x.size).reshape(x.shape), offset, dim1, dim2)
    return x.ravel()[places]


@aten("diagonal_scatter")
def diagonal_scatter(
    out: Result, x: jax.Array, src: jax.Array, offset: int, dim1: int, dim2: int
) -> jax.Array:
    places = np.diagonal(np.arange(x.size).reshape(x.shape), offset, dim1, dim2)
    return x.ravel().at[places].set(out.cast(src)).reshape(x.shape)


@aten("unfold")
def unfold(out: Result, x: jax.Array, dim: int, size: int, step: int) -> jax.Array:
    dim %= x.ndim
    windows = step * np.arange(out.shape[dim])[:, None] + np.arange(size)
    return jnp.moveaxis(x[along(x, dim, windows)], dim + 1, -1)


def _strided(example: Tensor, size: Ints, stride: Ints, offset: int | None) -> np.ndarray:
    """For each element of a view of a tensor's memory, its number in the flattened tensor."""

    def addresses(size: Ints, stride: Ints, offset: int) -> np.ndarray:
        steps = np.ix_(*(np.arange(n) * step for n, step in zip(size, stride, strict=True)))
        return sum(steps, np.full(size, offset))

    start = example.storage_offset()
    own = addresses(list(example.shape), example.stride(), start).ravel()
    wanted = addresses(size, stride, start if offset is None else offset)
    numbers = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    numbers[own] = np.arange(own.size)
    if (numbers[wanted] < 0).any():
        raise GfjaxError("as_strided reaches outside its tensor; apply it to the whole tensor")
    return numbers[wanted]


@aten("as_strided")
def as_strided(out: Result, x: jax.Array, size: Ints, stride: Ints, offset: int) -> jax.Array:
    return x.ravel()[_strided(out.example(0), size, stride, offset)]


@aten("as_strided_scatter")
def as_strided_scatter(
    out: Result, x: jax.Array, src: jax.Array, size: Ints, stride: Ints, offset: int
) -> jax.Array:
    places = _strided(out.example(0), size, stride, offset)
    return x.ravel().at[places].set(out.cast(src)).reshape(x.shape)


@aten("constant_pad_nd")
def pad(out: Result, x: jax.Array, widths: Ints, value: float) -> jax.Array:
    """The widths start at the last axis, and a negative one crops."""
    edges = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, out.cast(value), [(0, 0, 0)] * (x.ndim - len(edges)) + edges[::-1])


@aten("full full_like fill.Scalar")
def full(out: Result, _: object, value: Operand) -> jax.Array:
    return jnp.full(out.shape, out.cast(value))


@aten("scalar_tensor")
def scalar_tensor(out: Result, value: Operand) -> jax.Array:
    return out.cast(value)


@aten("empty empty_strided empty_permuted")
def empty(out: Result, *_: object) -> jax.Array:
    return jnp.zeros(out.shape, out.dtype)


@aten("arange.start_step")
def arange(out: Result, start: float, end: float, step: float) -> jax.Array:
    count = math.prod(out.shape)
    if not jnp.issubdtype(out.dtype, jnp.integer):  # PyTorch counts in float64
        return jnp.asarray(narrowed(start + step * np.arange(count), out.dtype))
    out.cast(int(start) + int(step) * max(count - 1, 0))  # refuses what does not fit
    return out.cast(int(start)) + out.cast(int(step)) * lax.iota(out.dtype, count)
