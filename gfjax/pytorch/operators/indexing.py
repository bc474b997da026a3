"""Operators that read or write where a tensor of indices says.

PyTorch raises an error for an index out of range, and compiled code cannot. So such a read gives
NaN, where JAX would by default take the nearest element.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.pytorch.operators.shapes import along
from gfjax.pytorch.operators.table import Operand, Result, aten

Indices = list[jax.Array | None]
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _take(x: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    return x.at[along(x, dim, index)].get(mode="fill", wrap_negative_indices=False)


@aten("embedding")
def embedding(
    out: Result, table: jax.Array, ids: jax.Array, padding: int, by_frequency: bool, sparse: bool
) -> jax.Array:
    if by_frequency:
        raise GfjaxError("gfjax lacks scale_grad_by_freq; set it to False, which changes no output")
    rows = _take(table, 0, ids)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    out: Result,
    table: jax.Array,
    ids: jax.Array,
    offsets: jax.Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: jax.Array | None,
    include_last_offset: bool,
    padding: int,
) -> list[jax.Array | None]:
    rows, count = embedding(out, table, ids, -1, by_frequency, sparse), out.shape[0]
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
    bags = jnp.where(ids == padding, count, bags)  # which is no bag
    sizes = jnp.bincount(bags, length=count + 1)[:count, None]
    if mode == 2:
        return [jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0), None, None, None]
    total = jax.ops.segment_sum(rows if factors is None else rows * factors[:, None], bags, count)
    return [total / jnp.maximum(sizes, 1) if mode == 1 else total, None, None, None]


@aten("index_select")
def index_select(out: Result, x: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    return _take(jnp.atleast_1d(x), dim, index.ravel()).reshape(out.shape)


@aten("index.Tensor")
def index(out: Result, x: jax.Array, indices: Indices) -> jax.Array:
    return x.at[tuple(slice(None) if i is None else i for i in indices)].get(mode="fill")


@aten("index_put")
def index_put(
    out: Result, x: jax.Array, indices: Indices, values: jax.Array, accumulate: bool
) -> jax.Array:
    values, given = out.cast(values), [i for i in indices if i is not None]
    if not any(i.dtype in (np.bool_, np.uint8) for i in given):
        place = x.at[tuple(slice(None) if i is None else i for i in indices)]
        extra = max(values.ndim - jax.eval_shape(place.get).ndim, 0)
        return (place.add if accumulate else place.set)(values.reshape(values.shape[extra:]))
    if given[1:]:
        raise GfjaxError("gfjax lacks assignment by a mask beside other indices; use torch.where")
    mask, first = given[0].astype(bool), [i is None for i in indices].index(False)
    # With the mask's axes as one, the values that it takes are in order along that axis.
    flat = lax.collapse(x, first, first + mask.ndim) if mask.ndim else jnp.expand_dims(x, first)
    values = values.reshape((1,) * (flat.ndim - values.ndim) + values.shape[-flat.ndim :])
    if values.shape[first] != 1:
        values = jnp.take(values, jnp.cumsum(mask.ravel()) - 1, first, mode="clip")
    chosen = mask.reshape(-1, *[1] * (flat.ndim - first - 1))
    return jnp.where(chosen, flat + values if accumulate else values, flat).reshape(x.shape)


@aten("masked_scatter")
def masked_scatter(out: Result, x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    mask = jnp.broadcast_to(mask, out.shape)
    order = jnp.cumsum(mask.ravel()).reshape(out.shape) - 1
    return jnp.where(mask, _take(source.ravel(), 0, order), x) if source.size else x


def _places(index: jax.Array, dim: int) -> tuple[jax.Array, ...]:
    """Each element's own place, with `index` for its place along `dim`."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


@aten("gather")
def gather(
    out: Result, x: jax.Array, dim: int, index: jax.Array, *, sparse_grad: bool
) -> jax.Array:
    x, index = jnp.atleast_1d(x), jnp.atleast_1d(index)
    found = x.at[_places(index, dim)].get(mode="fill", wrap_negative_indices=False)
    return found.reshape(out.shape)


def _scatter(x: jax.Array, dim: int, index: jax.Array, src: jax.Array, update: str) -> jax.Array:
    """`src` is a number, or at least as large as `index` along every axis."""
    index = jnp.atleast_1d(index)
    src = src[tuple(map(slice, index.shape))] if src.ndim else src
    method: Any = getattr(jnp.atleast_1d(x).at[_places(index, dim)], update)
    return method(src, wrap_negative_indices=False).reshape(x.shape)


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    out: Result, x: jax.Array, dim: int, index: jax.Array, src: Operand, *, reduce: str = "set"
) -> jax.Array:
    return _scatter(x, dim, index, out.cast(src), reduce)


@aten("scatter_add")
def scatter_add(out: Result, x: jax.Array, dim: int, index: jax.Array, src: jax.Array) -> jax.Array:
    return _scatter(x, dim, index, src, "add")


@aten("scatter_reduce")
def scatter_reduce(
    out: Result,
    x: jax.Array,
    dim: int,
    index: jax.Array,
    src: jax.Array,
    reduce: str,
    *,
    include_self: bool,
) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    if not include_self:
        low, high = (
            (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        neutral = {"prod": 1, "amax": low, "amin": high}.get(reduce, 0)
        x = _scatter(x, dim, index, out.cast(neutral), "set")
    total = _scatter(x, dim, index, src, _UPDATES[reduce])
    if reduce != "mean":
        return total
    counts = _scatter(jnp.full(x.shape, int(include_self)), dim, index, jnp.array(1), "add")
    return total / jnp.maximum(counts, 1) if is_float else total // jnp.maximum(counts, 1)


@aten("searchsorted")
def searchsorted(
    out: Result,
    edges: jax.Array,
    x: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: jax.Array | None = None,
) -> jax.Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    side = side or ("right" if right else "left")
    search = jnp.vectorize(lambda a, v: jnp.searchsorted(a, v, side), signature="(n),(m)->(m)")
    return search(edges, jnp.atleast_1d(x)).reshape(out.shape)


@aten("bucketize")
def bucketize(out: Result, x: Operand, edges: jax.Array, **options: Any) -> jax.Array:
    return searchsorted(out, edges, x, **options)
