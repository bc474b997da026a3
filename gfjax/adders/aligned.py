"""The adder that lines a chunk's terms up with the largest, as a tensor core does.

Each step takes the total and one chunk of products, in two passes. The first finds the largest
exponent E. The second cuts each term to a whole number of units of 2^(E - align), and adds those
exactly. Both are straight-line code over all the results, which XLA fuses, so a GPU launches
a few kernels for a chunk and none for a term.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.loops import fold_rows, in_pairs, lanes, with_longer_rows
from gfjax.adders.scheme import (
    Factor,
    Progress,
    Registers,
    Scheme,
    block_length,
    ends_run,
    first_total,
    is_mx,
    scale_apart,
)
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import computed_once, vary_together
from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    MANTISSA,
    ONE,
    SIGN,
    Int32,
    denormalise,
    from_limbs,
    multiply_add,
    normalise,
    to_bits,
    to_float,
)
from gfjax.rounding.blocks import pad_to_multiple
from gfjax.rounding.grid import Kernel, kernel_of
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale

MAX_CHUNK = 4096
MAX_ALIGN = 29  # an aligned term has two more bits and a sign, in an int32
NO_FLOOR = -500  # below the exponent of any product
_ABSENT = 4 * NO_FLOOR  # a zero's exponent, so that its product is never the largest
_UNROLLED = 32  # terms; a longer chunk is a loop over groups of this many
_LOW = 16  # bits in the lower part of a sum that one int32 cannot hold
_MAGIC = 1.5 * 2**23  # a float32 whose last place is 1, within 2^22 on either side
_GAIN = 1 + 2**-21
_BELOW_HALF = 0x3EFFFFFE  # the bits of 1/2 - 2^-24
_MOST_IN_FLOATS = 64  # terms; with more, the sum of 2^(MAX_ALIGN + 2) each would pass 2^(22 + _LOW)
_LANES = 4  # of additions that do not wait for each other


class Aligned(Accumulator):
    """The terms are cut at `align` bits below the largest exponent, and added exactly."""

    takes_elements = True

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return settings["align"] is not None

    def check(self) -> None:
        super().check()
        if stray := [name for name in self.options if name in ("inner", "product")]:
            raise GfjaxError(
                f"an aligned sum takes exact products and adds them exactly, so it has no "
                f"`{stray[0]}`; leave that out, or `align`"
            )
        if self.tree:
            raise GfjaxError("an aligned sum is exact in any order; leave out `tree`, or `align`")
        for name, most in (("align", MAX_ALIGN), ("chunk", MAX_CHUNK)):
            if (value := getattr(self, name)) > most:
                raise GfjaxError(
                    f"an aligned sum with {name}={value} is wider than gfjax computes "
                    f"exactly; the nearest is {name}={most}"
                )
        check_promote(self.promote, self.chunk)

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        assert self.align is not None
        operands = Operand.of(left), Operand.of(right)
        how = AlignedScheme(self.chunk, self.align, self.promote, kernel_of(self.format), operands)
        check_blocks(self.chunk, self.promote, [q for q in (left, right) if not is_mx(q.scale)])
        return how


def check_promote(promote: int | None, chunk: int) -> None:
    if promote and promote % chunk:
        nearest = max(round(promote / chunk), 1) * chunk
        raise GfjaxError(
            f"promote={promote} would cut a chunk of {chunk} terms in two; "
            f"the nearest that fits is promote={nearest}"
        )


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


@dataclass(frozen=True)
class AlignedScheme(Scheme):
    chunk: int
    align: int
    promote: int | None
    kernel: Kernel  # the total's
    operands: tuple[Operand, Operand]
    lowest: int = NO_FLOOR  # the lowest exponent that terms are aligned to
    total: Quantizer | None = None  # a chip's. Any other is run-time data.

    @property
    def scales(self) -> tuple[Scale | None, ...]:
        return tuple(operand.scale for operand in self.operands)

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        rounder = Rounder.of(self.total) if self.total else registers.total
        return with_longer_rows(functools.partial(_aligned_sum, self, rounder), a, b, initial)

    def for_sums(self) -> Scheme:
        """A product with one has no more digits."""
        return replace(self, operands=(self.operands[0], self.operands[1]._replace(digits=0)))

    def add_term(
        self, so_far: Progress, term: Array, place: Array, registers: Registers
    ) -> tuple[Progress, Array]:
        if not self.promote:
            return super().add_term(so_far, term, place, registers)
        unpromoted = replace(self, promote=None)
        (total, chunk, promoted), part = unpromoted.add_term(so_far, term, place, registers)
        result, moves = float32_sum(promoted, part), ends_run(place, self.promote)
        total, promoted = jnp.where(moves, 0, total), jnp.where(moves, result, promoted)
        return Progress(total, chunk, promoted), result


def check_blocks(
    chunk: int,
    promote: int | None,
    operands: list[Quantizer],
    chip: str | None = None,
    other_fix: str = "",
) -> None:
    """These operands' scales multiply the total, so must stay the same between two promotions."""
    lengths = {str(q): length for q in operands if (length := block_length(q.scale))}
    common = math.gcd(*lengths.values())
    if not lengths or (promote and common % promote == 0):
        return
    if fitting := [n for n in range(chunk, common + 1, chunk) if common % n == 0]:
        nearest = min(fitting, key=lambda n: abs(n - (promote or common)))
        fix = f"use promote={nearest}{other_fix}"
    elif chip:
        fix = f"use blocks of a multiple of {chunk}, which is the chunk of {chip}"
    else:
        fix = f"use chunk={math.gcd(common, chunk)} and promote={common}"
    raise GfjaxError(
        f"the block scales of {' and '.join(lengths)} can only multiply the total as it is "
        f"promoted, so `promote` must divide the block of {common}; {fix}"
    )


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
        significand = jnp.where((size == 0) | (size >= INF), bits, moved)
        return Terms(to_float(significand), jnp.where(size == 0, _ABSENT, exponent))


def _power_of_two(exponent: Array) -> Array:
    return to_float((exponent + 127) << 23)


def _in_units(significand: Array, below: Array, align: int) -> Array:
    """significand · 2^(align - below), cut toward zero. Inf and NaN stay as they are."""
    return jnp.trunc(significand * to_float(jnp.maximum(align + 127 - below, 64) << 23))


def _units_of_long_product(x: Array, y: Array, below: Array, align: int) -> Array:
    """The same as an int32, for a product that is no float32, of two significands of 24 bits."""
    (x_high, x_low), (y_high, y_low) = (
        ((whole & MAGNITUDE) >> 12, whole & 0xFFF) for whole in (x, y)
    )
    middle = x_high * y_low + x_low * y_high + ((x_low * y_low) >> 12)
    top = ((x_high * y_high) << 7) + (middle >> 5)  # in units of 2^-MAX_ALIGN
    size = top >> jnp.minimum(below + (MAX_ALIGN - align), 31)
    sign = (x ^ y) >> 31
    return (size ^ sign) - sign


Group = tuple[Factor, Factor]  # up to `_UNROLLED` terms


class Lanes(NamedTuple):
    """A group's terms."""

    exponents: list[Array]
    products: list[Array]  # of the significands; for `_add_in_one_float`, of the values
    wholes: list[tuple[Array, Array]]  # for `_add_as_integers`: the significands, as sign and size

    @staticmethod
    def of(group: Group, how: AlignedScheme) -> "Lanes":
        def parts(factor: Factor, operand: Operand, gain: float) -> list[list[Array]]:
            significand, exponent = Terms.of(factor.elements, operand.floor)
            if factor.shifts is not None:
                exponent += factor.shifts
            if _way_to_add(how) is _add_in_two_floats:
                return lanes(exponent, significand)
            if _way_to_add(how) is _add_in_one_float:
                return lanes(exponent, factor.elements * gain)
            size = (jnp.abs(significand) * IMPLICIT).astype(jnp.int32)
            return lanes(exponent, significand, size | (to_bits(significand) & SIGN))

        a = parts(group[0], how.operands[0], _GAIN)
        if how.operands[1].digits == 0 and len(a) == 2:  # it is all ones
            return Lanes(a[0], a[1], [])
        b = parts(group[1], how.operands[1], 1)
        wholes = list(zip(*a[2:], *b[2:], strict=True))
        return Lanes(list(map(lax.add, a[0], b[0])), list(map(lax.mul, a[1], b[1])), wholes)


Fold = Callable[[Callable[[Any, Lanes], Any], Any], Any]  # `fold(step, start)`, over a chunk


def _over_groups(groups: Group, how: AlignedScheme) -> Fold:
    if len(groups[0].elements) == 1:  # both passes share its terms
        terms = Lanes.of(jax.tree.map(lambda x: x[0], groups), how)
        return lambda step, start: step(start, terms)
    return lambda step, start: fold_rows(
        lambda _, so_far, group: step(so_far, Lanes.of(group, how)), start, groups
    )


def _add_chunk(total: Array, groups: Group, how: AlignedScheme, rounder: Rounder) -> Array:
    """The total after one chunk, whose operands are [groups, terms, ...]."""
    grid = rounder.grid
    floor = (normalise(grid.smallest_normal) >> 23) - 127
    own = Terms.of(total, jnp.where(grid.smallest_normal > grid.smallest, floor, NO_FLOOR))

    def find_largest(top: Array, terms: Lanes) -> Array:
        return in_pairs(lax.max, [top, *terms.exponents])

    fold = _over_groups(groups, how)
    top = fold(find_largest, jnp.maximum(own.exponent, how.lowest))
    first = _in_units(own.significand, top - own.exponent, how.align)
    head, tail, special = _way_to_add(how)(first, fold, top, how)
    special = to_bits(special)
    is_special = special & INF == INF
    tail = None if tail is None else jnp.where(is_special, 0, tail)
    head = jnp.where(is_special, special, head)
    return to_float(rounder.using(how.kernel).round_elements(head, tail))


# A sum's float32 bits and tail; and a float that is finite unless a term is not, and is then
# the sum that IEEE 754 gives.
Sum = tuple[Array, Array | None, Array]


def _way_to_add(how: AlignedScheme) -> Callable[[Array, Fold, Array, AlignedScheme], Sum]:
    """They all give the same sum. Each takes the total in units of 2^(top - align)."""
    digits = sum(each.digits for each in how.operands)
    most = (how.chunk + 1) << (how.align + 2)
    if digits <= 20 and most <= 2**22 and all(each.moderate for each in how.operands):
        return _add_in_one_float
    return _add_in_two_floats if digits <= 24 and how.chunk <= _MOST_IN_FLOATS else _add_as_integers


def _add_as_integers(first: Array, fold: Fold, top: Array, how: AlignedScheme) -> Sum:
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
    return *_from_parts(high, low, top - how.align), special


def _from_parts(high: Array, low: Array, exponent: Array) -> tuple[Array, Array]:
    """The float32 bits and the tail of (high · 2^_LOW + low) · 2^exponent."""
    limbs = high >> (30 - _LOW), ((high & (2 ** (30 - _LOW) - 1)) << _LOW) + low
    return from_limbs(limbs, exponent)


def _unseen(constant: float, top: Array) -> Array:
    """XLA would move a constant past the terms, and so cancel it. This hides one from it."""
    return jnp.where(top > 2 * _ABSENT, np.float32(constant), to_float(top))


def _add_in_two_floats(first: Array, fold: Fold, top: Array, how: AlignedScheme) -> Sum:
    """For products that are float32s. One float has steps of 2^_LOW, and one keeps the rest."""

    @jax.jit  # so that it is traced once
    def add(high: Array, low: Array, significand: Array, below: Array) -> tuple[Array, Array]:
        term = _in_units(significand, below, how.align)
        return high + term, low + (term - ((high + term) - high))

    def add_terms(sums: tuple[Array, Array], terms: Lanes) -> tuple[Array, Array]:
        for product, own in zip(terms.products, terms.exponents, strict=True):
            sums = add(*sums, product, top - own)
        return sums

    magic = _unseen(_MAGIC * 2**_LOW, top)
    high, low = fold(add_terms, (magic + first, first - ((magic + first) - magic)))
    high -= magic
    if how.kernel.mode != "toward_zero":
        high_units, low_units = (each.astype(jnp.int32) for each in (high * 2.0**-_LOW, low))
        return *_from_parts(high_units, low_units, top - how.align), high
    near = high + low  # what this loses only matters by its sign
    lost = low - (near - high)
    cut = to_bits(near) - (lost * near < 0).astype(jnp.int32)
    return _moved(cut, top - how.align), None, high


def _add_in_one_float(first: Array, fold: Fold, top: Array, how: AlignedScheme) -> Sum:
    """For short products of moderate size, whose whole sum is below 2^22 units.

    Adding to `_MAGIC` rounds a term to the nearest whole number. That truncates it, once its
    size has lost just under a half. It first gains a little, too little to reach the next whole
    number, so that a whole number does not land on a tie.
    """
    units_in_one = _power_of_two(jnp.clip(how.align - top, -126, 127))
    magic = _unseen(_MAGIC, top)

    def add_terms(so_far: Array, terms: Lanes) -> Array:
        sums = [magic] * _LANES
        for k, product in enumerate(terms.products):
            half = to_float((to_bits(product) & SIGN) | _BELOW_HALF)
            sums[k % _LANES] += product * units_in_one - half
        return so_far + in_pairs(lax.add, [each - magic for each in sums])

    units = fold(add_terms, first)
    # The result is a float32, for it can be subnormal only if it is a part of the total.
    return _moved(to_bits(units), top - how.align), None, units


def _moved(bits: Array, exponent: Array) -> Array:
    """A whole number's float32 bits times 2^exponent, cut toward zero. From 2^128 it is Inf."""
    size = bits & MAGNITUDE
    field = jnp.minimum((size >> 23) + exponent, 255)
    moved = denormalise((jnp.maximum(field, -31) << 23) | (size & MANTISSA))
    return jnp.where(size == 0, 0, jnp.where(field == 255, INF, moved) | (bits & SIGN))


def _in_chunks(factor: Factor, chunk: int) -> Factor:
    """As [chunks, groups, terms, ...], filled up with zeros."""
    chunk = min(chunk, len(factor.elements))
    groups = -(-chunk // _UNROLLED)
    size = -(-chunk // groups)

    def cut(x: Array) -> Array:
        x = pad_to_multiple(x, chunk, 0).reshape(-(-x.shape[0] // chunk), chunk, *x.shape[1:])
        return pad_to_multiple(x, groups * size, 1).reshape(x.shape[0], groups, size, *x.shape[2:])

    return jax.tree.map(cut, factor._replace(scales=None))


def _aligned_sum(
    how: AlignedScheme, rounder: Rounder, a: Factor, b: Factor, initial: Array | None
) -> Array:
    """Σ a[k] · b[k] over the first axis, with a total that the rounder rounds."""
    zeros, start = first_total(a, b, None), first_total(a, b, initial)
    zeros, start = vary_together(zeros, start, a.elements, rounder.descriptor)[:2]
    if a.elements.shape[0] == 0:
        return start
    chunks = _in_chunks(a, how.chunk), _in_chunks(b, how.chunk)
    count = len(chunks[0].elements)
    scales = [each.scales for each in (a, b) if each.scales is not None]

    def add_chunk(i: Int32, so_far: Array, chunk: Group) -> Array:
        return _add_chunk(so_far, chunk, how, rounder.fold(i))

    def scaled(x: Array, term: Int32) -> Array:
        own = [lax.dynamic_index_in_dim(each, term, keepdims=False) for each in scales]
        return x * computed_once(functools.reduce(lax.mul, own)) if own else x

    # A total of bare elements is in other units than `initial`, which then waits in float32.
    outer, inner = (start, zeros) if scales else (zeros, start)
    if not how.promote:
        result = scaled(fold_rows(add_chunk, inner, chunks), 0)
        return float32_sum(outer, result) if scales and initial is not None else result
    each = how.promote // how.chunk

    def add_span(j: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        # A GPU waits for the host in a loop whose length is not a constant.
        length = jnp.minimum(each, count - j * each) if count % each else np.int32(each)
        part = fold_rows(add_chunk, totals[1], chunks, j * each, length)
        return float32_sum(totals[0], scaled(part, j * each * how.chunk)), zeros

    return lax.fori_loop(np.int32(0), np.int32(-(-count // each)), add_span, (outer, inner))[0]


def float32_sum(x: Array, y: Array) -> Array:
    """To nearest, with the subnormal numbers that the device would flush."""
    exact = multiply_add(to_bits(x), jnp.int32(ONE), to_bits(y))
    return to_float(Rounder.of(FLOAT32).round_elements(*exact))
