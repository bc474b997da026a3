"""The steps of a sequential adder.

There are two kinds of arithmetic with the same results. `Exact` is integer code for any operands.
`Quick` uses float32's own, and holds only where every product is a float32 and no sum can
overflow, or leave float32's normal range. It avoids double rounding by first rounding to odd:
see Boldo and Melquiond, 2008, IEEE Transactions on Computers 57(4).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gfjax.rounding.bits import (
    IMPLICIT,
    MAGNITUDE,
    MANTISSA,
    ONE,
    SIGN,
    multiply_add,
    to_bits,
    to_float,
)
from gfjax.rounding.grid import Kernel, kernel_of, suits_magic
from gfjax.rounding.kernel import round_by_magic
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder


class Rounding(NamedTuple):
    """How one of an adder's values is rounded."""

    kernel: Kernel
    # What may stand in for exact integer arithmetic, on operands that are narrow and of moderate
    # size. `native`: float32's own rounding. `magic`: adding and subtracting a large constant.
    # `odd`: the kernel, after rounding to odd in float32.
    shortcut: str | None
    # The addend has this format too, so that rounding first to float32 does no harm.
    double_rounding_safe: bool

    @staticmethod
    def of(quantizer: Quantizer, addend: Quantizer | None) -> "Rounding":
        man_bits, kernel, shortcut = quantizer.format.as_float.man_bits, kernel_of(quantizer), None
        ordinary = 1 <= man_bits <= 21 and not kernel.needs_subnormal_path
        if quantizer == FLOAT32:
            shortcut = "native"
        elif ordinary and kernel.mode not in ("stochastic", "down"):
            shortcut = "magic" if suits_magic(quantizer) else "odd"
        alike = addend is not None and addend.format == quantizer.format
        return Rounding(kernel, shortcut, shortcut == "magic" and alike and man_bits <= 10)


class Exact:
    @staticmethod
    def multiply(x: Array, y: Array, rounder: Rounder, how: Rounding) -> Array:
        # Adding -0 changes no value and no sign.
        exact = multiply_add(to_bits(x), to_bits(y), jnp.int32(SIGN))
        return to_float(rounder.using(how.kernel).round_elements(*exact))

    @staticmethod
    def add(total: Array, x: Array, y: Array | None, rounder: Rounder, how: Rounding) -> Array:
        factor = jnp.int32(ONE) if y is None else to_bits(y)
        downward = how.kernel.mode == "down"
        exact = multiply_add(to_bits(x), factor, to_bits(total), downward=downward)
        return to_float(rounder.using(how.kernel).round_elements(*exact))


class Quick:
    @staticmethod
    def multiply(x: Array, y: Array, rounder: Rounder, how: Rounding) -> Array:
        return _round(x * y, rounder, how)

    @staticmethod
    def add(total: Array, x: Array, y: Array | None, rounder: Rounder, how: Rounding) -> Array:
        term = x if y is None else x * y
        near = total + term
        if how.shortcut != "native" and not how.double_rounding_safe:
            # Knuth's two-sum gives what the addition lost. Rounding to odd keeps that in one bit.
            share = near - total
            lost = (total - (near - share)) + (term - share)
            bits = to_bits(near)
            odd = (bits + ((bits ^ to_bits(lost)) >> 31)) | 1
            near = to_float(jnp.where(jnp.abs(lost) > 0, odd, bits))
        return _round(near, rounder, how)


Arithmetic = type[Exact] | type[Quick]


def _round(x: Array, rounder: Rounder, how: Rounding) -> Array:
    if how.shortcut == "native":
        return x
    if how.shortcut == "odd":
        return to_float(rounder.using(how.kernel).round_elements(to_bits(x)))
    return round_by_magic(x, rounder.grid, sign_of=x)


def products_exact(a: Array, b: Array) -> Array:
    """Whether every product is exactly a float32, far from both ends of its range."""

    def survey(x: Array) -> tuple[Array, Array, Array]:
        """The most mantissa bits in use, and the lowest and highest exponent."""
        size = to_bits(x) & MAGNITUDE
        significand = (size & MANTISSA) | IMPLICIT
        last_bit = jnp.min(significand & -significand, initial=IMPLICIT)
        lowest = jnp.min(jnp.where(size == 0, ONE, size), initial=ONE)
        mantissa_bits, low = lax.clz(last_bit) - 8, (lowest >> 23) - 127
        return mantissa_bits, low, (jnp.max(size, initial=0) >> 23) - 127

    (a_bits, a_low, a_high), (b_bits, b_low, b_high) = survey(a), survey(b)
    fits = (a_bits + b_bits <= 22) | (a_bits == 0) | (b_bits == 0)
    above_subnormals = a_low - a_bits + b_low - b_bits >= -100
    below_overflow = (a_high + b_high <= 64) & (jnp.maximum(a_high, b_high) < 128)
    return fits & above_subnormals & below_overflow
