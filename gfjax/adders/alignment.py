"""One step of an aligned sum: the total and a chunk of products, in two passes.

The first finds the largest exponent E. The second cuts each term to a whole number of units of
2^(E - align), and adds those exactly. Both are straight-line code over all the results, which XLA
fuses, so a GPU launches a few kernels for a chunk and none for a term.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.loops import fold_rows, in_pairs, lanes
from gfjax.adders.scheme import Factor, is_mx, scale_apart
from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    MANTISSA,
    SIGN,
    Int32,
    denormalise,
    from_limbs,
    normalise,
    shift_sticky,
    to_bits,
    to_float,
    unsigned,
    where,
)
from gfjax.rounding.grid import Grid, Kernel
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale

MAX_ALIGN = 29  # an aligned term has two more bits and a sign, in an int32
NO_FLOOR = -500  # below the exponent of any product
_ABSENT = 4 * NO_FLOOR  # a zero's exponent, so that its product is never the largest
_LOW = 16  # bits in the lower part of a sum that one int32 cannot hold
_MAGIC = 1.5 * 2**23  # a float32 whose last place is 1, within 2^22 on either side
_GAIN = 1 + 2**-21
_BELOW_HALF = 0x3EFFFFFE  # the bits of 1/2 - 2^-24
_MOST_IN_FLOATS = 64  # terms; with more, the sum of 2^(MAX_ALIGN + 2) each would pass 2^(22 + _LOW)
_LANES = 4  # of additions that do not wait for each other
_traced_once = functools.partial(jax.jit, inline=True)


class Operand(NamedTuple):
    """What an aligned sum needs to know of an operand's format."""

    floor: int  # the exponent that its subnormal numbers have
    digits: int  # of its significand, in bits
    moderate: bool  # its products lie far from both ends of float32's range
    scale: Scale | None

    @staticmethod
    def of(quantizer: Quantizer) -> "Operand":
        format, scale = quantizer.format, scale_apart(quantizer)
        has_subnormals = format.subnormal_limit > format.smallest
        floor = math.frexp(format.subnormal_limit)[1] - 1 if has_subnormals else NO_FLOOR
        moderate = format.smallest >= 2.0**-45 and format.largest <= 2.0**45 and not is_mx(scale)
        return Operand(floor, format.as_float.man_bits + 1, moderate, scale)


class Alignment(NamedTuple):
    """What selects the step's program."""

    chunk: int
    align: int
    kernel: Kernel  # the total's
    operands: tuple[Operand, Operand]
    lowest: int  # the lowest exponent that terms are aligned to
    is_float32: bool  # the total is a float32 that rounds to nearest

    @property
    def is_moderate(self) -> bool:
        return all(operand.moderate for operand in self.operands)

    @property
    def is_plain_sum(self) -> bool:
        return self.operands[1].digits == 0

    @property
    def rounds_as_it_adds(self) -> bool:
        """Whether float32's own addition rounds the total. A subnormal one is then exact."""
        return self.is_float32 and (self.is_moderate or self.is_plain_sum)


class Terms(NamedTuple):
    """Numbers as significand · 2^exponent. Inf and NaN are their own significands."""

    significand: Array  # a float32 with its sign, below 2 in size
    exponent: Array

    @staticmethod
    def of(x: Array, floor: Int32) -> "Terms":
        """What is below 2^floor is subnormal: it has that exponent, and no leading one."""
        bits = to_bits(x)
        size = bits & MAGNITUDE
        normal = normalise(size)
        own = (normal >> 23) - 127
        exponent = jnp.maximum(own, floor)
        moved = (normal & MANTISSA) | (jnp.maximum(127 + own - exponent, 1) << 23) | (bits & SIGN)
        significand = where((size == 0) | (size >= INF), bits, moved)
        return Terms(to_float(significand), where(size == 0, _ABSENT, exponent))


def _in_units(x: Array, exponent: Array, top: Array, align: int) -> Array:
    """x · 2^exponent in units of 2^(top - align). Inf and NaN stay as they are."""
    return x * to_float(jnp.maximum(exponent + (align + 127 - top), 64) << 23)


def _units_in_one(top: Array, align: int) -> Array:
    """For products of moderate size."""
    return to_float((jnp.clip(align - top, -126, 127) + 127) << 23)


def _cut(x: Array) -> Array:
    """Toward zero, as `jnp.trunc` but for its call: see `where`."""
    return where(x < 0, lax.ceil(x), lax.floor(x))


def _units_of_long_product(x: Array, y: Array, below: Array, align: int) -> Array:
    """In whole units, as an int32: a product of two significands of 24 bits, so no float32."""
    (x_high, x_low), (y_high, y_low) = (
        ((whole & MAGNITUDE) >> 12, whole & 0xFFF) for whole in (x, y)
    )
    middle = x_high * y_low + x_low * y_high + ((x_low * y_low) >> 12)
    top = ((x_high * y_high) << 7) + (middle >> 5)  # in units of 2^-MAX_ALIGN
    size = top >> jnp.minimum(below + (MAX_ALIGN - align), 31)
    sign = (x ^ y) >> 31
    return (size ^ sign) - sign


Group = tuple[Factor, Factor]  # as many terms as one kernel adds


class Lanes(NamedTuple):
    """A group's terms: an array for each, or one for all if they `are_stacked`."""

    exponents: list[Array]
    products: list[Array]  # of the values if the alignment `is_moderate`, else of the significands
    wholes: list[tuple[Array, Array]]  # for `_add_as_integers`: the significands, as sign and size
    are_stacked: bool = False

    @staticmethod
    def of(group: Group, how: Alignment) -> "Lanes":
        way = _way_to_add(how)

        def parts(factor: Factor, operand: Operand, gain: float) -> list[Array]:
            significand, exponent = Terms.of(factor.elements, operand.floor)
            if factor.shifts is not None:
                exponent += factor.shifts
            if way is _add_as_integers:
                size = (jnp.abs(significand) * IMPLICIT).astype(jnp.int32)
                return [exponent, significand, size | (to_bits(significand) & SIGN)]
            return [exponent, factor.elements * gain if how.is_moderate else significand]

        left = parts(group[0], how.operands[0], _GAIN if way is _add_in_one_float else 1)
        # A plain sum has few terms beside a matmul, so it takes the code that compiles sooner.
        if how.is_plain_sum and way is _add_in_two_floats:
            return Lanes(left[:1], left[1:], [], are_stacked=True)
        right = parts(group[1], how.operands[1], 1)
        a, b = lanes(*left, beside=right[0]), lanes(*right, beside=left[0])
        wholes = list(zip(*a[2:], *b[2:], strict=True))
        return Lanes(list(map(lax.add, a[0], b[0])), list(map(lax.mul, a[1], b[1])), wholes)


Fold = Callable[[Callable[[Any, Lanes], Any], Any], Any]  # `fold(step, start)`, over a chunk


def _over_groups(groups: Group, how: Alignment) -> Fold:
    if len(groups[0].elements) == 1:  # both passes share its terms
        terms = Lanes.of(jax.tree.map(lambda x: x[0], groups), how)
        return lambda step, start: step(start, terms)
    return lambda step, start: fold_rows(
        lambda _, so_far, group: step(so_far, Lanes.of(group, how)), start, groups
    )


def _floor_of(grid: Grid) -> Array:
    """As `Operand.floor`, for a format that is run-time data."""
    floor = (normalise(grid.smallest_normal) >> 23) - 127
    return where(grid.smallest_normal > grid.smallest, floor, NO_FLOOR)


def add_chunk(total: Array, groups: Group, how: Alignment, rounder: Rounder) -> Array:
    """The total after one chunk, whose operands are [groups, terms, ...]."""
    own = Terms.of(total, -126 if how.is_float32 else _floor_of(rounder.grid))

    def find_largest(top: Array, terms: Lanes) -> Array:
        if terms.are_stacked:
            return lax.max(top, terms.exponents[0].max(0))
        return in_pairs(lax.max, [top, *terms.exponents])

    fold = _over_groups(groups, how)
    top = fold(find_largest, jnp.maximum(own.exponent, how.lowest))
    first = _cut(_in_units(*own, top, how.align))
    head, tail, special = _way_to_add(how)(first, fold, top, how)
    special = to_bits(special)
    is_special = special & INF == INF
    tail = None if tail is None else where(is_special, 0, tail)
    head = where(is_special, special, head)
    if how.is_float32 and tail is None:
        return to_float(head)
    return to_float(rounder.using(how.kernel).round_elements(head, tail))


# A sum's float32 bits and tail; and a float that is finite unless a term is not, and is then
# the sum that IEEE 754 gives.
Sum = tuple[Array, Array | None, Array]


def _way_to_add(how: Alignment) -> Callable[[Array, Fold, Array, Alignment], Sum]:
    """They all give the same sum. Each takes the total in units of 2^(top - align)."""
    digits = sum(each.digits for each in how.operands)
    most = (how.chunk + 1) << (how.align + 2)
    if digits <= 20 and most <= 2**22 and how.is_moderate:
        return _add_in_one_float
    return _add_in_two_floats if digits <= 24 and how.chunk <= _MOST_IN_FLOATS else _add_as_integers


def _add_as_integers(first: Array, fold: Fold, top: Array, how: Alignment) -> Sum:
    """For any operands."""

    def add_terms(sums: tuple[Array, ...], terms: Lanes) -> tuple[Array, ...]:
        high, low, special = sums
        pairs = zip(terms.wholes, terms.exponents, strict=True)
        units = [_units_of_long_product(x, y, top - own, how.align) for (x, y), own in pairs]
        most = 2 ** (MAX_ALIGN - how.align)  # terms whose sum an int32 holds
        for i in range(0, len(units), most):
            part = in_pairs(lax.add, units[i : i + most])
            high, low = high + (part >> _LOW), low + (part & (2**_LOW - 1))
        return high, low, special + in_pairs(lax.add, terms.products)

    units = first.astype(jnp.int32)
    high, low, special = fold(add_terms, (units >> _LOW, units & (2**_LOW - 1), first))
    limbs = high >> (30 - _LOW), ((high & (2 ** (30 - _LOW) - 1)) << _LOW) + low
    return *from_limbs(limbs, top - how.align), special


def _unseen(constant: float, top: Array) -> Array:
    """XLA would move a constant past the terms, and so cancel it. This hides one from it."""
    return where(top > 2 * _ABSENT, np.float32(constant), to_float(top))


def _add_in_two_floats(first: Array, fold: Fold, top: Array, how: Alignment) -> Sum:
    """For products that are float32s. One float has steps of 2^_LOW, and one keeps the rest."""
    magic, units_in_one = _unseen(_MAGIC * 2**_LOW, top), _units_in_one(top, how.align)

    def term_of(product: Array, exponent: Array) -> Array:
        if how.is_moderate:
            return _cut(product * units_in_one)
        return _cut(_in_units(product, exponent, top, how.align))

    @_traced_once
    def add(high: Array, low: Array, product: Array, exponent: Array) -> tuple[Array, Array]:
        term = term_of(product, exponent)
        more = high + term
        return more, low + (term - (more - high))

    def split(product: Array, exponent: Array) -> tuple[Array, Array]:
        term = term_of(product, exponent)
        high = (term + magic) - magic
        return high, term - high

    def add_terms(sums: tuple[Array, Array], terms: Lanes) -> tuple[Array, Array]:
        if terms.are_stacked:
            highs, lows = jax.vmap(split)(*terms.products, *terms.exponents)
            return sums[0] + highs.sum(0), sums[1] + lows.sum(0)
        for product, own in zip(terms.products, terms.exponents, strict=True):
            sums = add(*sums, product, own)
        return sums

    high, low = fold(add_terms, (magic + first, first - ((magic + first) - magic)))
    high -= magic
    near = high + low
    if how.rounds_as_it_adds:
        return _moved(to_bits(near), top - how.align), None, high
    lost = low - (near - high)
    cut = to_bits(near) - (lost * near < 0).astype(jnp.int32)
    head = _moved(cut, top - how.align)
    if how.kernel.mode == "toward_zero":
        return head, None, high
    return head, _tail_of(cut, (near - to_float(cut)) + lost, top - how.align), high


def _tail_of(bits: Array, rest: Array, exponent: Array) -> Array:
    """What `_moved` cuts from a whole number, of which `rest` lies below these float32 bits."""
    field = (bits & MAGNITUDE) >> 23
    halves = jnp.abs(rest) * to_float((127 + 150 + 31 - jnp.maximum(field, 127)) << 23)
    fraction = unsigned(halves.astype(jnp.int32)) << 1  # of the last place
    digits, places = unsigned((bits & MANTISSA) | IMPLICIT), jnp.maximum(1 - field - exponent, 0)
    subnormal = where(
        places < 32, digits << unsigned(32 - places), shift_sticky(digits, places - 32)
    )
    is_exact = (field == 0) | (field + exponent > 254)
    return where(is_exact, 0, subnormal | shift_sticky(fraction, places))


def _add_in_one_float(first: Array, fold: Fold, top: Array, how: Alignment) -> Sum:
    """For short products of moderate size, whose whole sum is below 2^22 units.

    Adding to `_MAGIC` rounds a term to the nearest whole number. That truncates it, once its
    size has lost just under a half. It first gains a little, too little to reach the next whole
    number, so that a whole number does not land on a tie.
    """
    units_in_one = _units_in_one(top, how.align)
    magic = _unseen(_MAGIC, top)
    sign, below_half = jnp.full_like(top, SIGN), jnp.full_like(top, _BELOW_HALF)

    @_traced_once
    def add(so_far: Array, product: Array) -> Array:
        half = to_float((to_bits(product) & sign) | below_half)
        return so_far + (product * units_in_one - half)

    def add_terms(so_far: Array, terms: Lanes) -> Array:
        sums = [magic] * _LANES
        for k, product in enumerate(terms.products):
            sums[k % _LANES] = add(sums[k % _LANES], product)
        return so_far + in_pairs(lax.add, [each - magic for each in sums])

    units = fold(add_terms, first)
    # The result is a float32, for it can be subnormal only if it is a part of the total.
    return _moved(to_bits(units), top - how.align), None, units


def _moved(bits: Array, exponent: Array) -> Array:
    """A whole number's float32 bits times 2^exponent, cut toward zero. From 2^128 it is Inf."""
    size = bits & MAGNITUDE
    field = jnp.minimum((size >> 23) + exponent, 255)
    moved = denormalise((jnp.maximum(field, -31) << 23) | (size & MANTISSA))
    return where(size == 0, 0, where(field == 255, INF, moved) | (bits & SIGN))
