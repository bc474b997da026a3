"""Float64 as a wide register, whether or not JAX's x64 mode is on.

It holds any product of two float32 exactly, far from its own subnormal numbers, so no device
flushes anything. A TPU only imitates float64, and is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from gfjax.errors import GfjaxError
from gfjax.rounding.binding import ArrayFunction, vary_together
from gfjax.rounding.bits import SIGN, to_bits, to_float

LEAST_NORMAL, BEYOND = 2.0**-126, 2.0**128  # the ends of float32's normal range
_EXPONENT = 0x7FF << 52


def in_float64(function: Callable[..., Array], start: Array, *trees: Any) -> Array:
    """`function(start, *trees)` in x64 mode. The result is a float32 array like `start`."""
    leaves, structure = jax.tree.flatten((start, *trees))

    def flat(*leaves: Array) -> Array:
        return function(*jax.tree.unflatten(structure, leaves))

    return float64_p.bind(*vary_together(*leaves), function=flat)


def _run(*leaves: Array, function: ArrayFunction) -> Array:
    with jax.enable_x64(True):
        return function(*leaves)


def _lower(context: Any, *leaves: Any, function: ArrayFunction) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(function, multiple_results=False)(context, *leaves)


def _refuse(context: Any, *leaves: Any, function: ArrayFunction) -> Any:
    raise GfjaxError(
        "integer, exact and tree adders and AMD's chips are simulated in float64, which a TPU "
        "has not; use a CPU or a GPU"
    )


def _batch(
    leaves: Sequence[Array], dims: Sequence[int | None], *, function: ArrayFunction
) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(leaves, dims, strict=True) if dim is not None)
    leaves = [batching.bdim_at_front(x, dim, size) for x, dim in zip(leaves, dims, strict=True)]
    return float64_p.bind(*vary_together(*leaves), function=jax.vmap(function)), 0


float64_p = Primitive("gfjax_float64")
float64_p.def_impl(_run)
float64_p.def_abstract_eval(lambda start, *leaves, function: start)
mlir.register_lowering(float64_p, _lower)
mlir.register_lowering(float64_p, _refuse, platform="tpu")
batching.primitive_batchers[float64_p] = _batch


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int64)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float64)


def power_of_two(exponent: Array) -> Array:
    return _float((exponent.astype(jnp.int64) + 1023) << 52)


def binade(x: Array) -> Array:
    """The power of two at or below |x|. It is 0 for a zero, and Inf for Inf and NaN."""
    return _float(_bits(x) & _EXPONENT)


def bounded_binade(x: Array, least: float = LEAST_NORMAL) -> Array:
    """The same, but from `least` to 2^128."""
    ends = (_bits(jnp.float64(end)) for end in (least, BEYOND))
    return _float(jnp.clip(_bits(x) & _EXPONENT, *ends))


def reciprocal(power: Array, exponent: int) -> Array:
    """2^exponent / power, for a power of two."""
    return _float((2046 << 52) - _bits(power) + (exponent << 52))


def round_to_float32(x: Array) -> Array:
    """To nearest, and still as a float64."""
    magic = bounded_binade(x) * (1.5 * 2**29)  # so large that its ulp is float32's at x
    size = (jnp.abs(x) + magic) - magic
    return jnp.copysign(jnp.where(size >= BEYOND, jnp.inf, size), x)


def narrow(x: Array) -> Array:
    """An exact cast of a float32's value, subnormal numbers included."""
    bits = to_bits(x.astype(jnp.float32))
    small = (jnp.abs(x) * 2.0**149).astype(jnp.int32) | (bits & SIGN)
    return to_float(jnp.where(jnp.abs(x) < LEAST_NORMAL, small, bits))


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The sum to nearest, and what that lost (Knuth)."""
    near = x + y
    share = near - x
    return near, (x - (near - share)) + (y - share)


def to_odd(near: Array, lost: Array) -> Array:
    """near + lost rounded to odd, which any narrower format rounds as it would the exact sum."""
    bits = _bits(near)
    odd = (bits + ((bits ^ _bits(lost)) >> 63)) | 1
    return _float(jnp.where(jnp.abs(lost) > 0, odd, bits))


def add_to_odd(x: Array, y: Array) -> Array:
    return to_odd(*two_sum(x, y))


def without_negative_zero(x: Array) -> Array:
    return jnp.where(x == 0, 0, x)
