"""Float32 and float64 as integers.

XLA flushes subnormal numbers in arithmetic, comparisons and casts, so whatever must be exact
works on the bits:

     31 | 30 ...... 23 | 22 ................. 0
    sign|   exponent   |       mantissa

Without the sign, a larger magnitude is a larger integer, and a carry out of the mantissa moves
to the next binade.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

SIGN = -(1 << 31)
MAGNITUDE = 0x7FFFFFFF
MANTISSA = 0x007FFFFF
IMPLICIT = 0x00800000  # the leading one, and the bits of the smallest normal float32
INF = 0x7F800000
NAN = 0x7FC00000
ONE = 0x3F800000

Int32 = int | jax.Array  # a scalar that may be traced


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def to_float(bits: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def unsigned(bits: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.uint32)


@functools.partial(jax.jit, inline=True)
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`jnp.where` is a call in the program, and a kernel's many calls are slow to compile."""
    dtype = jnp.result_type(x, y)
    return lax.select(*jnp.broadcast_arrays(condition, jnp.astype(x, dtype), jnp.astype(y, dtype)))


def clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """NaN stays NaN. `jnp.clip` also puts -0 below 0, at several times the cost."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def normalise(magnitude: Int32) -> jax.Array:
    """Gives subnormal magnitudes an implicit one, by letting the exponent field go negative."""
    as_normal = to_bits(lax.convert_element_type(magnitude, jnp.float32)) - (149 << 23)
    return where(magnitude < IMPLICIT, as_normal, magnitude)


def denormalise(normal: jax.Array) -> jax.Array:
    """Undoes `normalise`."""
    shifted = ((normal & MANTISSA) | IMPLICIT) >> jnp.clip(1 - (normal >> 23), 0, 31)
    return where(normal < IMPLICIT, shifted, normal)


def shift_sticky(x: jax.Array, count: jax.Array) -> jax.Array:
    """x >> count, with the lowest bit set if any that was set is lost."""
    count = unsigned(jnp.clip(count, 0, 31))
    return (x >> count) | (x >> count << count != x).astype(jnp.uint32)


def position(value: Fraction) -> int:
    """A magnitude's float32 bits, followed by 32 more bits of mantissa (its tail)."""
    exponent = max(math.frexp(value)[1] - 1, -126) if value else -126
    return ((exponent + 126) << 55) + math.floor(value / Fraction(2) ** (exponent - 55))


def split_float64(x: Any) -> tuple[jax.Array, jax.Array]:
    """The float32 bits of x cut toward zero, and a tail that holds what was cut.

    The tail is a uint32 fraction of float32's last place. Its lowest bit is set if anything
    lies further below, so the pair rounds to any format exactly as x does. NumPy arrays stay
    on the host, where they need no x64 mode.
    """
    xp = np if isinstance(x, np.ndarray) else jnp
    bits = x.view(xp.int64)
    magnitude = bits & ((1 << 63) - 1)
    exponent = (magnitude >> 52) - (1023 - 127)
    leading = xp.minimum(magnitude >> 52, 1) << 52
    significand = ((magnitude & ((1 << 52) - 1)) | leading) << 3
    drop = xp.clip(1 - exponent, 0, 62)
    kept = significand >> drop
    sticky = (kept << drop != significand).astype(xp.int64)
    place = ((xp.clip(exponent, 1, 254) - 1) << 55) + (kept | sticky)
    place = xp.where(exponent > 254, (INF << 32) - 1, place)
    place = xp.where(xp.isinf(x), INF << 32, xp.where(xp.isnan(x), NAN << 32, place))
    head = ((place | (bits & -(1 << 63))) >> 32).astype(xp.int32)
    return head, (place & 0xFFFFFFFF).astype(xp.uint32)


def widen_to_float64(x: jax.Array) -> jax.Array:
    """An exact cast from float32, subnormal numbers included."""
    bits = to_bits(x)
    small = (bits & MANTISSA).astype(jnp.float64) * 2.0**-149
    return where(bits & INF == 0, where(bits < 0, -small, small), x.astype(jnp.float64))


_MAX_ULPS = 4  # by which a device's quotient may be off


def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """x / y for a divisor that is not negative.

    XLA would merge it with the arithmetic around it, or multiply by a reciprocal, and so change
    the last bit. Integer operations on each side hide it, and unlike a barrier they still fuse.
    """
    x, y = jnp.broadcast_arrays(jnp.float32(x), jnp.float32(y))
    size = to_float(to_bits(x) & MAGNITUDE)
    # A divisor that depends on x is no broadcast, whose reciprocal XLA would take once.
    y = where(jnp.isnan(size), size, y)
    quotient = lax.platform_dependent(size, y, cpu=lax.div, default=corrected)
    return to_float(to_bits(quotient) | (to_bits(x) & SIGN))


def corrected(x: jax.Array, y: jax.Array, rough: Callable[..., jax.Array] = lax.div) -> jax.Array:
    """For devices whose own quotient is only near, as XLA's is on NVIDIA's GPUs.

    The remainder is small, so int32 holds it although the products wrap round. No quotient of
    normal numbers is a tie. Operands and results that are not normal are left to the device.
    """
    a, b = to_bits(x), to_bits(y)
    top, bottom = ((bits & MANTISSA) | IMPLICIT for bits in (a, b))
    shift = (top < bottom).astype(jnp.int32)
    top <<= shift
    guess = (rough(top.astype(jnp.float32), bottom.astype(jnp.float32)) * 2**23).astype(jnp.int32)
    twice_rest = 2 * ((top << 23) - guess * bottom)
    steps = [twice_rest > (2 * k + 1) * bottom for k in range(-_MAX_ULPS, _MAX_ULPS)]
    significand = guess - _MAX_ULPS + sum(step.astype(jnp.int32) for step in steps)
    exponent = (a >> 23) - (b >> 23) + 127 - shift
    is_normal = (jnp.minimum(a, b) >= IMPLICIT) & (jnp.maximum(a, b) < INF)
    exact = to_float(((exponent - 1) << 23) + significand)
    return where(is_normal & (exponent > 0) & (exponent < 255), exact, rough(x, y))


# a · b + c, exactly, for any float32 values and on any device.
#
# It is integer code, so subnormal numbers survive. Significands sit in a window of 60 bits, held
# as two int32 limbs of 30:
#
#     59 58 | 57 ........... 34 | 33 ............. 11 | 10 ... 0
#     carry |<------- c ------->|                     | guard bits; bit 0 is sticky
#        |<------------------ a · b ----------------->|
_LIMB = (1 << 30) - 1
Limbs = tuple[jax.Array, jax.Array]


def multiply_add(
    a: jax.Array, b: jax.Array, c: jax.Array, *, downward: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The result's float32 bits, cut toward zero, and its tail: see `split_float64`.

    The arguments are float32 bits. Terms that cancel give +0, or -0 if the result is about to
    be rounded `downward`, as IEEE 754 has it.
    """
    product, product_exponent = _product(a, b)
    size = c & MAGNITUDE
    c_exponent = jnp.maximum(size >> 23, 1)
    c_high = (size - ((c_exponent - 1) << 23)) << 4

    leads = product_exponent > c_exponent
    high, low = where(leads, product[0], c_high), where(leads, product[1], 0)
    other = where(leads, c_high, product[0]), where(leads, 0, product[1])
    other = _shift_right(other, jnp.abs(product_exponent - c_exponent))
    opposed = (a ^ b ^ c) >> 31
    high, low = _carry(high + _negate(other[0], opposed), low + _negate(other[1], opposed))
    flipped = high >> 31
    high, low = _carry(_negate(high, flipped), _negate(low, flipped))

    head, tail = _pack((high, low), jnp.maximum(product_exponent, c_exponent))
    sign = where(leads, a ^ b, c) ^ flipped
    zero_sign = (a ^ b) | c if downward else (a ^ b) & c
    head = where((high | low) == 0, zero_sign & SIGN, head | (sign & SIGN))

    special = to_bits(_stand_in(a) * _stand_in(b) + _stand_in(c))
    is_special = special & INF == INF
    return where(is_special, special, head), where(is_special, 0, tail)


def from_limbs(limbs: Limbs, exponent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The float32 bits and the tail of (high · 2^30 + low) · 2^exponent. A zero is +0.

    Either limb may be negative. What reaches 2^128 is Inf.
    """
    high, low = _carry(*limbs)
    sign = high >> 31
    high, low = _carry(_negate(high, sign), _negate(low, sign))
    is_zero, field = (high | low) == 0, exponent + 57 + 127
    width = where(high == 0, 32 - lax.clz(low), 62 - lax.clz(high))
    head, tail = _pack(_shift_right((high, low), jnp.maximum(-field, 0)), jnp.maximum(field, 0))
    beyond = exponent + width > 128
    head = where(is_zero, 0, where(beyond, INF, head) | (sign & SIGN))
    return head, where(is_zero | beyond, 0, tail)


def _product(a: jax.Array, b: jax.Array) -> tuple[Limbs, jax.Array]:
    """The significands' product, and the exponent field that the window's bit 57 stands for."""

    def unpack(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        size = x & MAGNITUDE
        normal = normalise(size)
        significand = where(size == 0, 0, (normal & MANTISSA) | IMPLICIT)
        return significand >> 12, significand & 0xFFF, where(size == 0, -500, normal >> 23)

    (a_high, a_low, a_exponent), (b_high, b_low, b_exponent) = unpack(a), unpack(b)
    middle = a_high * b_low + a_low * b_high
    low = a_low * b_low + ((middle & 0xFFF) << 12)
    high = a_high * b_high + (middle >> 12)
    return ((high << 5) + (low >> 19), (low & 0x7FFFF) << 11), a_exponent + b_exponent - 127


def _negate(x: jax.Array, where: jax.Array) -> jax.Array:
    return (x ^ where) - where


def _carry(high: jax.Array, low: jax.Array) -> Limbs:
    return high + (low >> 30), low & _LIMB


def _shift_right(limbs: Limbs, count: jax.Array) -> Limbs:
    far = count >= 30
    high, low = where(far, 0, limbs[0]), where(far, limbs[0], limbs[1])
    count = where(far, jnp.minimum(count - 30, 30), count)
    lost = where(far, limbs[1], 0) | (low & ((1 << count) - 1))
    low = (low >> count) | ((high << (30 - count)) & _LIMB)
    return high >> count, low | jnp.minimum(lost, 1)


def _pack(limbs: Limbs, exponent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves the leading one up to bit 59, or as far as float32's lowest exponent allows."""
    high, low = limbs
    count = jnp.minimum(where(high == 0, lax.clz(low) + 28, lax.clz(high) - 2), exponent + 1)
    field = exponent + 1 - count
    far = count >= 30
    high, low = where(far, low, high), where(far, 0, low)
    count = where(far, count - 30, count)
    high, low = (high << count) | (low >> (30 - count)), (low << count) & _LIMB
    tail = (high << 26) | (low >> 4) | jnp.minimum(low & 15, 1)
    beyond = field > 253
    head = where(beyond, INF - 1, (field << 23) + (high >> 6))
    return head, unsigned(where(beyond, -1, tail))


def _stand_in(x: jax.Array) -> jax.Array:
    """Keeps zeros, Inf and NaN, and makes the rest ±1: all that Inf and NaN results depend on."""
    size = x & MAGNITUDE
    return to_float(where((size == 0) | (size >= INF), x, (x & SIGN) | ONE))
