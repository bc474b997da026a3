"""The rounding kernel for posits and takums. Arrays come as float32 bits.

Below its regime, a code has the same bits as a float32 with another bias. So within a regime it
rounds as a float does, by adding to the dropped bits and clearing them, and a carry may run on into
the exponent.
"""

from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gfjax.formats.tapered import Posit, Tapered
from gfjax.rounding.bits import (
    IMPLICIT,
    MAGNITUDE,
    ONE,
    SIGN,
    denormalise,
    normalise,
    position,
    to_bits,
)


class _Split(NamedTuple):
    """A magnitude, split at the format's last place."""

    rebiased: Array
    dropped: Array  # a mask of the bits that the code has no room for
    odd: Array  # 1 if the neighbour toward zero has an odd code, else 0


def has_subnormals(format: Tapered) -> bool:
    """Whether some of its values are subnormal as float32. Those may be a float32's ulp apart."""
    return format.smallest < 2.0**-126


def round_tapered(bits: Array, format: Tapered, mode: str) -> Array:
    """In a deterministic mode. Inf and NaN are left to the caller."""
    magnitude = bits & MAGNITUDE
    smallest, largest = (position(Fraction(v)) >> 32 for v in (format.smallest, format.largest))
    size = jnp.clip(magnitude, smallest, largest)
    size = normalise(size) if has_subnormals(format) else size
    if isinstance(format, Posit):
        rebiased, dropped, odd = _split_posit(size, format.width, format.exp_bits)
    else:
        rebiased, dropped, odd = _split_takum(size, format.width)

    is_zero = magnitude == 0
    if mode == "nearest_even":
        increment = (dropped >> 1) + odd
    elif mode == "nearest_away":
        increment = (dropped >> 1) + 1
    elif mode == "odd":
        increment = jnp.where(odd == 0, dropped, 0)
    else:
        away_from_zero = {"up": bits >= 0, "down": bits < 0}.get(mode, False)
        increment = jnp.where(away_from_zero, dropped, 0)
        is_zero = magnitude < jnp.where(away_from_zero, 1, smallest)
    size += ((rebiased + increment) & ~dropped) - rebiased
    size = denormalise(size) if has_subnormals(format) else size
    return jnp.where(is_zero, 0, size | (bits & SIGN))


def _split_posit(size: Array, width: int, exp_bits: int) -> _Split:
    unbiased, below_regime = size - ONE, 23 + exp_bits
    regime = unbiased >> below_regime
    kept = jnp.maximum(width - 3 - (regime ^ (regime >> 31)), 0)
    dropped = lax.shift_right_logical(jnp.int32(2**below_regime - 1), kept)
    # With no bit kept, the code ends in the bit that closes the regime.
    odd = jnp.where(kept > 0, unbiased >> (below_regime - kept), unbiased >> 31) & 1
    return _Split(unbiased, dropped, odd)


def _split_takum(size: Array, width: int) -> _Split:
    """With the exponents one further from zero, each regime starts at a power of two."""
    rebiased = size - jnp.where(size < ONE, ONE + IMPLICIT, ONE - IMPLICIT)
    distance = (rebiased ^ (rebiased >> 31)) >> 23
    characteristic_bits = (to_bits(distance.astype(jnp.float32)) >> 23) - 127
    last_place = 23 + characteristic_bits - (width - 5)
    return _Split(rebiased, (1 << last_place) - 1, (rebiased >> last_place) & 1)
