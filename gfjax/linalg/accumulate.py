"""Sums of products, one term at a time, as an `Accumulator` defines them.

There are two kinds of arithmetic with the same results. The exact one is integer code for any
operands. The quick one uses float32's own, and runs when a look at the operands shows that every
product is a float32 and that no sum can overflow, or leave float32's normal range.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gfjax.policy.adder import Adder, Register, Scheme
from gfjax.rounding import Rounder
from gfjax.rounding.binding import once_if, vary_together
from gfjax.rounding.bits import IMPLICIT, MAGNITUDE, MANTISSA, SIGN, to_bits, to_float
from gfjax.rounding.fma import multiply_add
from gfjax.rounding.magic import round_by_magic

_ONE = 0x3F800000


def accumulate(a: jax.Array, b: jax.Array, adder: Adder, scheme: Scheme) -> jax.Array:
    """Σ a[k] · b[k] over the first axis. The others broadcast."""
    zeros = jnp.zeros(jnp.broadcast_shapes(a.shape[1:], b.shape[1:]), jnp.float32)
    if not len(a):
        return zeros
    # Unseen by XLA, which would take 0 + x for x, though x may be -0.
    zeros = vary_together(lax.optimization_barrier(zeros), a, adder.total.words)[0]
    quick, exact = (
        functools.partial(_loop, kind, a, b, adder, scheme) for kind in (_Quick, _Exact)
    )
    if not all(register.shortcut for register in scheme[1:] if register):
        return exact(jnp.int32(0), zeros)
    tame = _are_tame(a, b) & _cannot_overflow(a, b, adder, scheme)
    return once_if(~tame, exact, once_if(tame, quick, zeros))


def _loop(
    arithmetic: Any,
    a: jax.Array,
    b: jax.Array,
    adder: Adder,
    scheme: Scheme,
    first: Any,
    zeros: jax.Array,
) -> jax.Array:
    def add_term(k: jax.Array, total: jax.Array, rounder: Rounder, register: Register) -> jax.Array:
        x, y = (lax.dynamic_index_in_dim(each, k, keepdims=False) for each in (a, b))
        if scheme.product:
            x, y = arithmetic.multiply(x, y, adder.product.fold(k), scheme.product), None
        return arithmetic.add(total, x, y, rounder.fold(k), register)

    def add_chunk(i: jax.Array, total: jax.Array) -> jax.Array:
        start = i * scheme.chunk
        end = start + jnp.minimum(scheme.chunk, len(a) - start)
        part = lax.fori_loop(
            start, end, lambda k, s: add_term(k, s, adder.inner, scheme.inner), zeros
        )
        return arithmetic.add(total, part, None, adder.total.fold(i), scheme.total)

    if scheme.chunk == 1:
        return lax.fori_loop(
            first, jnp.int32(len(a)), lambda k, s: add_term(k, s, adder.total, scheme.total), zeros
        )
    return lax.fori_loop(first, jnp.int32(-(-len(a) // scheme.chunk)), add_chunk, zeros)


class _Exact:
    @staticmethod
    def multiply(x: jax.Array, y: jax.Array, rounder: Rounder, register: Register) -> jax.Array:
        # Adding -0 changes no value and no sign.
        exact = multiply_add(to_bits(x), to_bits(y), jnp.int32(SIGN))
        return to_float(rounder.using(register.kernel).round_elements(*exact))

    @staticmethod
    def add(
        total: jax.Array, x: jax.Array, y: jax.Array | None, rounder: Rounder, register: Register
    ) -> jax.Array:
        factor = jnp.int32(_ONE) if y is None else to_bits(y)
        downward = register.kernel.mode == "down"
        exact = multiply_add(to_bits(x), factor, to_bits(total), downward=downward)
        return to_float(rounder.using(register.kernel).round_elements(*exact))


class _Quick:
    @staticmethod
    def multiply(x: jax.Array, y: jax.Array, rounder: Rounder, register: Register) -> jax.Array:
        return _round(x * y, rounder, register)

    @staticmethod
    def add(
        total: jax.Array, x: jax.Array, y: jax.Array | None, rounder: Rounder, register: Register
    ) -> jax.Array:
        term = x if y is None else x * y
        near = total + term
        if register.shortcut != "native" and not register.harmless:
            # Knuth's two-sum gives what the addition lost. Rounding to odd keeps that in one bit.
            share = near - total
            lost = (total - (near - share)) + (term - share)
            bits = to_bits(near)
            odd = (bits + ((bits ^ to_bits(lost)) >> 31)) | 1
            near = to_float(jnp.where(jnp.abs(lost) > 0, odd, bits))
        return _round(near, rounder, register)


def _round(x: jax.Array, rounder: Rounder, register: Register) -> jax.Array:
    if register.shortcut == "native":
        return x
    if register.shortcut == "odd":
        return to_float(rounder.using(register.kernel).round_elements(to_bits(x)))
    return round_by_magic(x, rounder.grid)


def _cannot_overflow(a: jax.Array, b: jax.Array, adder: Adder, scheme: Scheme) -> jax.Array:
    """For the registers that round by magic. Each of three roundings at most doubles a term."""
    a_top, b_top = (jnp.abs(x).max(tuple(range(1, x.ndim)), initial=0) for x in (a, b))
    bound = 8 * (a_top * b_top + to_float(adder.product.grid.smallest)).sum()
    registers = zip((adder.total, adder.inner, adder.product), scheme[1:], strict=True)
    limits = [
        r.grid.largest for r, register in registers if register and register.shortcut == "magic"
    ]
    return bound < to_float(
        functools.reduce(jnp.minimum, limits, jnp.int32(0x73000000))
    )  # or 2^103


def _are_tame(a: jax.Array, b: jax.Array) -> jax.Array:
    def survey(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The most mantissa bits in use, and the lowest and highest exponent."""
        size = to_bits(x) & MAGNITUDE
        significand = (size & MANTISSA) | IMPLICIT
        last_bit = jnp.min(significand & -significand, initial=IMPLICIT)
        lowest = jnp.min(jnp.where(size == 0, _ONE, size), initial=_ONE)
        return (
            lax.clz(last_bit) - 8,
            (lowest >> 23) - 127,
            (jnp.max(size, initial=0) >> 23) - 127,
        )

    (a_bits, a_low, a_high), (b_bits, b_low, b_high) = survey(a), survey(b)
    fits = (a_bits + b_bits <= 22) | (a_bits == 0) | (b_bits == 0)
    above_subnormals = a_low - a_bits + b_low - b_bits >= -100
    below_overflow = (a_high + b_high <= 64) & (jnp.maximum(a_high, b_high) < 128)
    return fits & above_subnormals & below_overflow
