"""Operators on single elements. Operands are cast first, so types promote as in PyTorch.

A kink is written with `where`, which gives PyTorch's gradient there; `maximum` would give a half.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from gfjax.pytorch.operators.table import Operand, Result, aten, cast

_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log10 log1p
    log2 sqrt reciprocal ceil floor trunc maximum minimum fmax fmin remainder copysign hypot
    nextafter gcd lcm bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift logical_and logical_or logical_xor logical_not
"""
_IN_THE_RESULTS_TYPE: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    "mul": jnp.multiply,
    "neg _neg_view": jnp.negative,
    "fmod": jnp.fmod,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0": special.i0,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "round.default": jnp.round,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "_conj _conj_physical": jnp.conj,
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "silu": lambda x: x * lax.logistic(x),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
}
_IN_THEIR_OWN_TYPES: dict[str, Callable[..., jax.Array]] = {
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "signbit": jnp.signbit,
    "angle": jnp.angle,
    "abs": lambda x: jnp.where(x == 0, 0, jnp.abs(x)),
    "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "polar": lambda r, angle: lax.complex(r * jnp.cos(angle), r * jnp.sin(angle)),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "detach": lax.stop_gradient,
}
_COMPARISONS = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
_ROUNDINGS = ("floor", "ceil", "trunc", "round", "_to_copy", *_COMPARISONS)


def _cast_first(function: Callable[..., jax.Array], out: Result, *operands: Operand) -> jax.Array:
    return function(*map(out.cast, operands))


def _as_given(function: Callable[..., jax.Array], _: Result, *operands: jax.Array) -> jax.Array:
    return function(*operands)


def _compare(function: Callable[..., jax.Array], out: Result, a: Operand, b: Operand) -> jax.Array:
    import torch

    common = out.dtype_for(torch.result_type(out.example(0), out.example(1)))
    return function(cast(a, common), cast(b, common))


for _wrapper, _functions in (
    (_cast_first, _IN_THE_RESULTS_TYPE),
    (_as_given, _IN_THEIR_OWN_TYPES),
    (_compare, _COMPARISONS),
):
    for _names, _function in _functions.items():
        aten(_names)(functools.partial(_wrapper, _function))


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """A factor of 1 adds no operation for `arithmetic` to round."""
    return x if factor == 1 else x * cast(factor, x.dtype)


@aten("add")
def add(out: Result, a: Operand, b: Operand, by: float = 1, *, alpha: float = 1) -> jax.Array:
    """Some overloads take the factor by position."""
    return out.cast(a) + scaled(out.cast(b), by * alpha)


@aten("sub")
def sub(out: Result, a: Operand, b: Operand, by: float = 1, *, alpha: float = 1) -> jax.Array:
    return out.cast(a) - scaled(out.cast(b), by * alpha)


@aten("div")
def div(out: Result, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> jax.Array:
    a, b = out.cast(a), out.cast(b)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return a // b if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(a, b))
    users = (str(user.target).split(".") for user in out.node.users)
    if rounding_mode or any(words[1] in _ROUNDINGS for words in users if words[1:]):
        # XLA would multiply by a shared divisor's reciprocal, and 41 * (1 / 41) is below 1.
        b = lax.optimization_barrier(jnp.broadcast_to(b, out.shape))
    if rounding_mode == "floor":
        return jnp.where(b == 0, a / b, a // b)
    return jnp.trunc(a / b) if rounding_mode else a / b


@aten("pow")
def power(out: Result, base: Operand, exponent: Operand) -> jax.Array:
    base = out.cast(base)
    if isinstance(exponent, int | float) and abs(exponent) <= 64 and exponent == int(exponent):
        return lax.integer_pow(base, int(exponent))
    exponent = out.cast(exponent)
    if jnp.issubdtype(out.dtype, jnp.inexact):
        return base**exponent
    fraction = jnp.where(jnp.abs(base) == 1, base ** (exponent & 1), 0)
    return jnp.where(exponent < 0, fraction, base**exponent)


@aten("round.decimals")
def round_decimals(out: Result, x: jax.Array, *, decimals: int) -> jax.Array:
    unit = lax.optimization_barrier(jnp.full_like(x, 10 ** abs(decimals)))
    return jnp.round(x * unit) / unit if decimals >= 0 else jnp.round(x / unit) * unit


@aten("where.self")
def where(out: Result, condition: jax.Array, a: Operand, b: Operand) -> jax.Array:
    return jnp.where(condition, out.cast(a), out.cast(b))


@aten("clamp")
def clamp(out: Result, x: jax.Array, low: Operand | None, high: Operand | None) -> jax.Array:
    x = out.cast(x)
    for bound, is_beyond in ((low, jnp.less), (high, jnp.greater)):
        if isinstance(bound, jax.Array):
            x = jnp.where(is_beyond(x, out.cast(bound)) | jnp.isnan(bound), out.cast(bound), x)
        elif bound is not None:
            x = jnp.where(is_beyond(x, out.cast(bound)), out.cast(bound), x)
    return x


@aten("hardtanh")
def hardtanh(out: Result, x: jax.Array, low: float, high: float) -> jax.Array:
    return jnp.where(x <= low, out.cast(low), jnp.where(x >= high, out.cast(high), x))


@aten("leaky_relu")
def leaky_relu(out: Result, x: jax.Array, slope: float) -> jax.Array:
    return jnp.where(x > 0, x, x * slope)


@aten("elu")
def elu(out: Result, x: jax.Array, alpha: float, scale: float, input_scale: float) -> jax.Array:
    negative = jnp.expm1(scaled(jnp.where(x > 0, 0, x), input_scale))
    return jnp.where(x > 0, scaled(x, scale), scaled(negative, alpha * scale))


@aten("softplus")
def softplus(out: Result, x: jax.Array, beta: float, threshold: float) -> jax.Array:
    """Its decomposition has a NaN gradient where the exponential overflows."""
    is_linear = scaled(x, beta) > threshold
    smooth = jnp.log1p(jnp.exp(scaled(jnp.where(is_linear, 0, x), beta)))
    return jnp.where(is_linear, x, scaled(smooth, 1 / beta))


@aten("gelu")
def gelu(out: Result, x: jax.Array, *, approximate: str) -> jax.Array:
    if approximate == "tanh":
        return x / 2 * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + lax.erf(x * math.sqrt(0.5)))


@aten("_to_copy")
def to_copy(out: Result, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(out.dtype, jnp.floating) and out.dtype.itemsize < min(x.dtype.itemsize, 4):
        return lax.optimization_barrier(out.cast(x))  # or XLA drops it, with the cast back up
    if out.dtype == np.uint8 and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(np.int32)  # so that it wraps
    return out.cast(x)
