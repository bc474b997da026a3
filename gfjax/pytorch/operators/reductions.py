"""Operators along axes: sums, extremes, running sums, sorting and Fourier transforms."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.pytorch.operators.table import Ints, Result, aten

Dims = int | Ints | None
Reduction = Callable[..., jax.Array]
Pair = tuple[jax.Array, jax.Array]


def _axes(x: jax.Array, dim: Dims) -> tuple[int, ...]:
    """No axes mean all of them, and a scalar has the axis 0 too."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in dims) if dims and x.ndim else tuple(range(x.ndim))


def _reduce(
    function: Reduction, out: Result, x: jax.Array, dim: Dims = None, keepdim: bool = False
) -> jax.Array:
    return function(out.cast(x), _axes(x, dim)).reshape(out.shape)


_REDUCTIONS: dict[str, Reduction] = {
    "sum": jnp.sum,
    "mean": jnp.mean,
    "prod": jnp.prod,
    "amax max.default": jnp.max,
    "amin min.default": jnp.min,
    "any.default any.dim": jnp.any,
    "logsumexp": jax.nn.logsumexp,
}
for _names, _function in _REDUCTIONS.items():
    aten(_names)(functools.partial(_reduce, _function))


@aten("any.dims")
def any_of(out: Result, x: jax.Array, dim: Dims, keepdim: bool) -> jax.Array:
    """Here alone, an empty list means no axis."""
    return x != 0 if dim == [] else _reduce(jnp.any, out, x, dim)


@aten("var.correction")
def var(
    out: Result, x: jax.Array, dim: Dims, *, correction: float | None, keepdim: bool
) -> jax.Array:
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred = x - x.mean(axes, keepdims=True)
    return ((centred * centred.conj()).real.sum(axes) / max(count, 0)).reshape(out.shape)


@aten("var_mean.correction")
def var_mean(
    out: Result, x: jax.Array, dim: Dims, *, correction: float | None, keepdim: bool
) -> Pair:
    spread = var(out, x, dim, correction=correction, keepdim=keepdim)
    return spread, x.mean(_axes(x, dim)).reshape(out.shape)


def _norm(x: jax.Array, order: float, axes: tuple[int, ...]) -> jax.Array:
    """As in PyTorch, its gradient at zero is zero."""
    if order == 0:
        return (x != 0).sum(axes)
    if math.isinf(order):
        return jnp.abs(x).max(axes) if order > 0 else jnp.abs(x).min(axes)
    if order == 1:
        return jnp.where(x == 0, 0, jnp.abs(x)).sum(axes)
    total = ((x * x.conj()).real if order == 2 else jnp.abs(x) ** order).sum(axes)
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


@aten("linalg_vector_norm")
def vector_norm(out: Result, x: jax.Array, order: float, dim: Dims, keepdim: bool) -> jax.Array:
    return _norm(x, order, _axes(x, dim)).reshape(out.shape)


@aten("_cdist_forward")
def cdist(out: Result, a: jax.Array, b: jax.Array, order: float, mode: int | None) -> jax.Array:
    return _norm(a[..., :, None, :] - b[..., None, :, :], order, (-1,))


@aten("_pdist_forward")
def pdist(out: Result, x: jax.Array, order: float) -> jax.Array:
    rows, columns = np.triu_indices(len(x), 1)
    return _norm(x[rows] - x[columns], order, (-1,))


def _position(find: Reduction, out: Result, x: jax.Array, dim: int | None, _: bool) -> jax.Array:
    return find(x, dim if x.ndim else None).reshape(out.shape)


def _picked(out: Result, x: jax.Array, index: jax.Array, dim: int) -> Pair:
    return jnp.take_along_axis(x, index, dim).reshape(out.shape), index.reshape(out.shape)


def _extreme(find: Reduction, out: Result, x: jax.Array, dim: int, _: bool) -> Pair:
    """Of equal elements, the first takes all the gradient."""
    x = jnp.atleast_1d(x)
    index = find(x, dim, keepdims=True)
    return _picked(out, x, index, dim)


def _running(function: Reduction, out: Result, x: jax.Array, dim: int) -> jax.Array:
    return function(out.cast(x), dim) if x.ndim else x


def _running_extreme(function: Reduction, out: Result, x: jax.Array, dim: int) -> Pair:
    """Of equal elements, the index is the last one's."""
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    is_record = (x == function(x, dim)) | jnp.isnan(x)
    index = lax.cummax(jnp.where(is_record, lax.broadcasted_iota(int, x.shape, dim), 0), dim)
    return _picked(out, x, index, dim)


aten("argmax")(functools.partial(_position, jnp.argmax))
aten("argmin")(functools.partial(_position, jnp.argmin))
aten("max.dim")(functools.partial(_extreme, jnp.argmax))
aten("min.dim")(functools.partial(_extreme, jnp.argmin))
aten("cumsum")(functools.partial(_running, jnp.cumsum))
aten("cumprod")(functools.partial(_running, jnp.cumprod))
aten("logcumsumexp")(functools.partial(_running, lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim)))
aten("cummax")(functools.partial(_running_extreme, lax.cummax))
aten("cummin")(functools.partial(_running_extreme, lax.cummin))


@aten("sort")
def sort(
    out: Result, x: jax.Array, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> Pair:
    """Always stable, which PyTorch's is on a CPU."""
    x = jnp.atleast_1d(x)
    index = jnp.argsort(x, dim, descending=descending)
    index = lax.slice_in_dim(index, 0, (out.shape or (1,))[dim], axis=dim % x.ndim)
    return _picked(out, x, index, dim)


@aten("topk")
def topk(out: Result, x: jax.Array, k: int, dim: int, largest: bool, _: bool) -> Pair:
    return sort(out, x, dim, largest)


@aten("kthvalue")
def kthvalue(out: Result, x: jax.Array, k: int, dim: int, _: bool) -> Pair:
    x = jnp.atleast_1d(x)
    index = lax.index_in_dim(jnp.argsort(x, dim), k - 1, dim % x.ndim)
    return _picked(out, x, index, dim)


@aten("histc")
def histc(out: Result, x: jax.Array, bins: int, low: float, high: float) -> jax.Array:
    x = x.ravel().astype(jnp.result_type(x, float))
    start, end = (x.min(), x.max()) if low == high else (jnp.array(low), jnp.array(high))
    start, end = start - (start == end), end + (start == end)
    width = lax.optimization_barrier(jnp.full_like(x, end - start))
    index = jnp.minimum(((x - start) * bins / width).astype(int), bins - 1)
    return jnp.bincount(jnp.where((x >= start) & (x <= end), index, bins), length=bins + 1)[:bins]


_FORWARD_NORMS = ("backward", "ortho", "forward")  # by ATen's number: none, 1 / √n and 1 / n


@aten("_fft_r2c")
def real_fft(out: Result, x: jax.Array, dims: Ints, norm: int, is_onesided: bool) -> jax.Array:
    transform = jnp.fft.rfftn if is_onesided else jnp.fft.fftn
    return transform(x, axes=dims, norm=_FORWARD_NORMS[norm])


@aten("_fft_c2c")
def complex_fft(out: Result, x: jax.Array, dims: Ints, norm: int, is_forward: bool) -> jax.Array:
    if is_forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[norm])
    return jnp.fft.ifftn(x, axes=dims, norm=_FORWARD_NORMS[2 - norm])


@aten("_fft_c2r")
def inverse_real_fft(out: Result, x: jax.Array, dims: Ints, norm: int, _: int) -> jax.Array:
    return jnp.fft.irfftn(x, [out.shape[axis] for axis in dims], dims, _FORWARD_NORMS[2 - norm])
