"""Matmuls, attention, softmax and norms.

`linear`, `matmul` and `einsum` are not decomposed, so that a weight reaches its matmul whole.
"""

import jax
import jax.numpy as jnp
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.pytorch.operators.elementwise import scaled
from gfjax.pytorch.operators.table import Ints, Result, aten

Optional = jax.Array | None
EXACT = lax.Precision.HIGHEST  # a GPU's default is TF32


@aten("linear")
def linear(out: Result, x: jax.Array, weight: jax.Array, bias: Optional) -> jax.Array:
    summed = ((x.ndim - 1,), (weight.ndim - 1,))
    y = lax.dot_general(out.cast(x), out.cast(weight), (summed, ((), ())), EXACT)
    return y if bias is None else y + bias


@aten("matmul mm bmm mv dot _int_mm")
def matmul(out: Result, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(out.cast(a), out.cast(b), precision=EXACT)


@aten("addmm addmv baddbmm")
def addmm(
    out: Result, bias: jax.Array, a: jax.Array, b: jax.Array, *, beta: float, alpha: float
) -> jax.Array:
    y = scaled(matmul(out, a, b), alpha)
    return y + scaled(out.cast(bias), beta) if beta else y


@aten("einsum")
def einsum(out: Result, equation: str, operands: list[jax.Array], *, path: Ints) -> jax.Array:
    return jnp.einsum(equation.replace(" ", ""), *map(out.cast, operands), precision=EXACT)


@aten("bilinear")
def bilinear(
    out: Result, a: jax.Array, b: jax.Array, weight: jax.Array, bias: Optional
) -> jax.Array:
    rows = jnp.einsum("...i,oij->...oj", a, weight, precision=EXACT)
    y = jnp.einsum("...oj,...j->...o", rows, b, precision=EXACT)
    return y if bias is None else y + bias


@aten("_grouped_mm transformers.grouped_mm_fallback")
def grouped_mm(
    out: Result, x: jax.Array, experts: jax.Array, ends: Optional, bias: Optional = None
) -> jax.Array:
    if ends is None or bias is not None or (x.ndim, experts.ndim) != (2, 3):
        raise GfjaxError("gfjax has grouped_mm only for rows sorted by expert; use torch.bmm")
    return lax.ragged_dot(x, experts, jnp.diff(ends, prepend=0), EXACT)


@aten("scaled_dot_product_attention")
def attention(
    out: Result,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: Optional,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> jax.Array:
    """Its decomposition scales the queries and the keys first, which would move their rounding."""
    if dropout:
        raise GfjaxError("it has dropout, as in training mode; call module.eval() first")
    if enable_gqa:
        keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scores = jnp.matmul(queries, keys.mT, precision=EXACT)
    scores = scaled(scores, queries.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    if mask is None:
        return jnp.matmul(_softmax(scores, -1), values, precision=EXACT)
    scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    # A query that may see no key gives zeros.
    is_blind = ~(mask if mask.dtype == bool else mask != -jnp.inf).any(-1, keepdims=True)
    weights = jnp.where(is_blind, 0, _softmax(jnp.where(is_blind, 0, scores), -1))
    return jnp.matmul(weights, values, precision=EXACT)


def _softmax(x: jax.Array, axis: int) -> jax.Array:
    powers = jnp.exp(x - lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf)))
    return powers / powers.sum(axis, keepdims=True)


@aten("_softmax")
def softmax(out: Result, x: jax.Array, dim: int, _: bool) -> jax.Array:
    return _softmax(jnp.atleast_1d(out.cast(x)), dim).reshape(out.shape)


@aten("_log_softmax")
def log_softmax(out: Result, x: jax.Array, dim: int, _: bool) -> jax.Array:
    return jax.nn.log_softmax(jnp.atleast_1d(out.cast(x)), dim).reshape(out.shape)


def _standardised(x: jax.Array, axes: Ints, eps: float) -> jax.Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _affine(x: jax.Array, weight: Optional, bias: Optional, trailing: int = 0) -> list[Optional]:
    """A norm's results. Only its backward pass would use the other two."""
    if weight is not None:
        x = x * weight.reshape(*weight.shape, *[1] * trailing)
    return [x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing), None, None]


@aten("native_layer_norm")
def layer_norm(
    out: Result, x: jax.Array, shape: Ints, weight: Optional, bias: Optional, eps: float
) -> list[Optional]:
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


@aten("native_group_norm")
def group_norm(
    out: Result, x: jax.Array, weight: Optional, bias: Optional, *sizes_and_eps: int
) -> list[Optional]:
    batch, channels, places, groups, eps = sizes_and_eps
    grouped = x.reshape(batch, groups, channels // groups * places)
    return _affine(_standardised(grouped, [2], eps).reshape(x.shape), weight, bias, x.ndim - 2)


@aten("_native_batch_norm_legit_no_training")
def batch_norm(
    out: Result,
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    mean: jax.Array,
    variance: jax.Array,
    momentum: float,
    eps: float,
) -> list[Optional]:
    shape = (-1, *[1] * (x.ndim - 2))
    standard = (x - mean.reshape(shape)) * lax.rsqrt(variance + eps).reshape(shape)
    return _affine(standard, weight, bias, x.ndim - 2)


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    out: Result,
    x: jax.Array,
    weight: Optional,
    bias: Optional,
    _: bool,
    momentum: float,
    eps: float,
) -> list[Optional]:
    return _affine(_standardised(x, [0, *range(2, x.ndim)], eps), weight, bias, x.ndim - 2)
