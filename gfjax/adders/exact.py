"""The adder that loses nothing until its one rounding: a Kulisch accumulator, or quire.

Each operand is cut into digits, so short that a float64 matmul of two of them is exact (Ozaki et
al., 2012). The values decide how many there are: one for FP8, and mostly two for wider formats.
Those matmuls are added up as in long multiplication, from the lowest column.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.float64 import add_to_odd, in_float64, narrow, power_of_two, round_to_float32
from gfjax.adders.loops import contract
from gfjax.adders.scheme import Factor, Registers, Scheme, first_total
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import once_if, vary_together
from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    MANTISSA,
    ONE,
    SIGN,
    to_bits,
    to_float,
    widen_to_float64,
)
from gfjax.rounding.quantizer import Quantizer

_TERM_DIGIT = 30  # bits, for running sums: an int64 holds the sum of 2^32 such digits
_FAR = 1000  # beyond any exponent


class ExactAdder(Accumulator):
    """The exact sum, rounded once to float32. `chunk` is a unit's lanes, and moves no bit."""

    names = {"exact": "exact"}  # noqa: RUF012

    def check(self) -> None:
        if stray := [name for name in self.options if name != "chunk"]:
            raise GfjaxError(
                f"an exact sum is rounded only at its end, so it has no `{stray[0]}`; leave it out"
            )

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        return ExactScheme()


@dataclass(frozen=True)
class ExactScheme(Scheme):
    chunk: int = 1

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        start = first_total(a, b, initial)
        if not (len(a.elements) and start.size):
            return start
        summed = functools.partial(_dot, initial is not None)
        return in_float64(summed, start, a.elements, b.elements)

    def running_totals(
        self, terms: Array, places: Array, starts: Array, registers: Registers
    ) -> Array:
        return in_float64(_running_totals, starts, terms, places)


class Digits(NamedTuple):
    """Float32 values in base 2^width. Inf and NaN count as zero."""

    values: Array
    lowest: Array  # the exponent of digit 0
    width: int
    first: Array  # the digits that are not all zeros lie from here
    end: Array  # to just before here

    @staticmethod
    def of(x: Array, width: int, lowest: Array | None = None) -> "Digits":
        """By default, digit 0 begins at the last bit that is set along the first axis."""
        size = to_bits(x) & MAGNITUDE
        counts = (size > 0) & (size < INF)
        field = jnp.maximum(size >> 23, 1)
        significand = (size & MANTISSA) | IMPLICIT
        last_bit = field - 119 - lax.clz(significand & -significand)
        low, high = jnp.where(counts, last_bit, _FAR), jnp.where(counts, field - 126, -_FAR)
        if lowest is None:
            low, high = low.min(0), high.max(0)
            lowest = jnp.where(low == _FAR, 0, low)
        first = jnp.min(low - lowest, initial=0) // width
        end = -(-jnp.max(high - lowest, initial=0) // width)
        return Digits(jnp.where(counts, x, 0), lowest, width, first, end)

    def digit(self, number: Array) -> Array:
        """As float64, with the value's sign."""
        unit = power_of_two(-(self.lowest + number * self.width))
        unit, base = jnp.broadcast_to(unit, self.values.shape), 2.0**self.width
        whole = jnp.trunc(widen_to_float64(self.values) * unit)
        return whole - jnp.trunc(whole / base) * base


def _carried(add_column: Callable[[Array, Array], Array], digits: Digits) -> Array:
    """The float32 nearest to a sum. `add_column(n, carry)` adds all of digit n, as int64.

    Each column leaves a digit of at most half the base, of either sign. So the lower ones never
    cancel a higher one, and rounding their sum to odd keeps all that matters.
    """
    width = digits.width

    def worth(whole: Array, number: Array) -> Array:
        return whole.astype(jnp.float64) * power_of_two(digits.lowest + number * width)

    def step(number: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        column = add_column(number, so_far[0])
        carry = (column + (1 << (width - 1))) >> width
        return carry, add_to_odd(worth(column - (carry << width), number), so_far[1])

    zeros = (jnp.zeros(digits.values.shape, dtype) for dtype in (jnp.int64, jnp.float64))
    start = tuple(vary_together(*zeros, digits.values)[:2])
    carry, below = lax.fori_loop(digits.first, digits.end, step, start)
    return narrow(round_to_float32(add_to_odd(worth(carry, digits.end), below)))


def _dot(has_initial: bool, start: Array, a: Array, b: Array) -> Array:
    width = (53 - (len(a) - 1).bit_length()) // 2
    x, y = Digits.of(a, width), Digits.of(b, width)
    lowest, end = x.lowest + y.lowest, jnp.maximum(x.end + y.end - 1, 0)
    if has_initial:
        own = Digits.of(start, width, lowest)
        own = own._replace(end=jnp.maximum(own.end, end))
    else:
        own = Digits(start, lowest, width, jnp.zeros_like(end), end)

    def add_column(number: Array, column: Array) -> Array:
        def add_matmul(i: Array, column: Array) -> Array:
            return column + contract(x.digit(i), y.digit(number - i)).astype(jnp.int64)

        if has_initial:
            column += own.digit(number).astype(jnp.int64)
        pairs = jnp.maximum(number - y.end + 1, 0), jnp.minimum(number + 1, x.end)
        return lax.fori_loop(*pairs, add_matmul, column)

    def with_specials(zero: Array, result: Array) -> Array:
        left, right, first = (_sign(to_bits(each) + zero) for each in (a, b, start))
        special = contract(left, right) + first
        return jnp.where(jnp.isfinite(special), result, special)

    finite = jnp.isfinite(a).all() & jnp.isfinite(b).all() & jnp.isfinite(start).all()
    return once_if(~finite, with_specials, _carried(add_column, own))


def _sign(bits: Array) -> Array:
    """±1, but for zeros, Inf and NaN."""
    size = bits & MAGNITUDE
    return to_float(jnp.where((size == 0) | (size >= INF), bits, (bits & SIGN) | ONE))


def _running_totals(starts: Array, terms: Array, places: Array) -> Array:
    begins = jnp.arange(len(terms), dtype=places.dtype) - places

    def running(of_starts: Array, of_terms: Array) -> Array:
        of_starts, of_terms = of_starts.astype(jnp.int64), of_terms.astype(jnp.int64)
        sums = lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros_like(of_terms[0]), of_terms)[1]
        return sums + (of_starts + of_terms - sums)[begins]

    both = jnp.stack([starts, terms])
    digits = Digits.of(both, _TERM_DIGIT, jnp.zeros((), jnp.int32))

    def add_column(number: Array, column: Array) -> Array:
        return column + running(*digits.digit(number))

    result = _carried(add_column, digits._replace(values=terms))
    up, down = (running(*(jnp.isnan(both) | (both == end))) > 0 for end in (jnp.inf, -jnp.inf))
    return jnp.select([up & down, up, down], jnp.float32([jnp.nan, jnp.inf, -jnp.inf]), result)
