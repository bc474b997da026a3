"""The adder that lines a chunk's terms up with the largest, as a tensor core does.

Each step takes the total and one chunk of products, in two passes. The first finds the largest
exponent E. The second cuts each term to a whole number of units of 2^(E - align), and adds those
exactly. Both are straight-line code over all the results, which XLA fuses, so a GPU launches
a few kernels for a chunk and none for a term.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.loops import fold_rows, in_pairs
from gfjax.adders.scheme import (
    Factor,
    Progress,
    Registers,
    Scheme,
    block_length,
    ends_run,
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
_BELOW_HALF = 0x3EFFFFFE  # the bits of 1/2 - 2^-24
# Rows of a multiple of this length fall into the same few sets of a CPU's cache, so they get more.
_CLASHING, _EXTRA = 128, 8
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
        return aligned_sum(a, b, self, rounder, initial)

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


def _units_of_product(x: Array, y: Array, below: Array, align: int, narrow: bool) -> Array:
    """x · y · 2^(align - below) cut toward zero, for two significands."""
    if narrow:  # the product is a float32
        return (x * y * _power_of_two(align - jnp.minimum(below, 64))).astype(jnp.int32)
    (x_high, x_low), (y_high, y_low) = (
        (whole >> 12, whole & 0xFFF)
        for whole in ((jnp.abs(each) * IMPLICIT).astype(jnp.int32) for each in (x, y))
    )
    middle = x_high * y_low + x_low * y_high + ((x_low * y_low) >> 12)
    top = ((x_high * y_high) << 7) + (middle >> 5)  # in units of 2^-MAX_ALIGN
    size = top >> jnp.minimum(below + (MAX_ALIGN - align), 31)
    sign = (to_bits(x) ^ to_bits(y)) >> 31
    return (size ^ sign) - sign


def _rows(terms: Terms) -> list[Terms]:
    return [Terms(*row) for row in zip(*map(jnp.unstack, terms), strict=True)]


def _add_chunk(total: Array, a: Terms, b: Terms, how: AlignedScheme, rounder: Rounder) -> Array:
    """The total after one chunk, whose operands are [groups, terms, ...]."""
    grid = rounder.grid
    floor = (normalise(grid.smallest_normal) >> 23) - 127
    own = Terms.of(total, jnp.where(grid.smallest_normal > grid.smallest, floor, NO_FLOOR))

    def find_largest(_: Int32, top: Array, group: tuple[Terms, Terms]) -> Array:
        pairs = zip(*map(_rows, group), strict=True)
        return in_pairs(jnp.maximum, [top, *(x.exponent + y.exponent for x, y in pairs)])

    top = fold_rows(find_largest, jnp.maximum(own.exponent, how.lowest), (a, b))
    first = _units_of_product(own.significand, jnp.float32(1), top - own.exponent, how.align, True)
    add = _add_as_floats if _suits_floats(how) else _add_as_integers
    head, tail, special = add(first, a, b, top, how)
    special = to_bits(special + own.significand)
    is_special = special & INF == INF
    tail = None if tail is None else jnp.where(is_special, 0, tail)
    head = jnp.where(is_special, special, head)
    return to_float(rounder.using(how.kernel).round_elements(head, tail))


# A sum's float32 bits and tail; and a float that is finite unless a product is not, and is then
# the sum that IEEE 754 gives.
Sum = tuple[Array, Array | None, Array]


def _add_as_integers(first: Array, a: Terms, b: Terms, top: Array, how: AlignedScheme) -> Sum:
    """For any operands. `first` is the total, in units of 2^(top - align)."""
    align, narrow = how.align, sum(each.digits for each in how.operands) <= 24

    def add_terms(
        _: Int32, sums: tuple[Array, ...], group: tuple[Terms, Terms]
    ) -> tuple[Array, ...]:
        high, low, special = sums
        units, products = [], []
        for x, y in zip(*map(_rows, group), strict=True):
            below = top - (x.exponent + y.exponent)
            units.append(_units_of_product(x.significand, y.significand, below, align, narrow))
            products.append(x.significand * y.significand)
        most = 2 ** (MAX_ALIGN - align)  # terms whose sum an int32 holds
        for i in range(0, len(units), most):
            part = in_pairs(lax.add, units[i : i + most])
            high, low = high + (part >> _LOW), low + (part & (2**_LOW - 1))
        return high, low, special + in_pairs(lax.add, products)

    start = (first >> _LOW, first & (2**_LOW - 1), jnp.zeros_like(first, jnp.float32))
    high, low, special = fold_rows(add_terms, start, (a, b))
    limbs = high >> (30 - _LOW), ((high & (2 ** (30 - _LOW) - 1)) << _LOW) + low
    return *from_limbs(limbs, top - align), special


def _suits_floats(how: AlignedScheme) -> bool:
    """Whether products are short and of moderate size, and the whole sum is below 2^22 units."""
    short = sum(each.digits for each in how.operands) <= 20
    fits = (how.chunk + 1) << (how.align + 2) <= 2**22
    return short and fits and all(each.moderate for each in how.operands)


def _add_as_floats(first: Array, a: Terms, b: Terms, top: Array, how: AlignedScheme) -> Sum:
    """The same sum at half the cost, where `_suits_floats`.

    Adding to `_MAGIC` rounds a term to the nearest whole number. That truncates it, once its
    size has lost just under a half. It first gains a little, too little to reach the next whole
    number, so that a whole number does not land on a tie.
    """
    units_in_one = _power_of_two(jnp.clip(how.align - top, -126, 127))

    # XLA would move a constant past the terms, and so cancel it. It cannot tell that this is one.
    magic = jnp.where(units_in_one > 0, np.float32(_MAGIC), units_in_one)

    def values(terms: Terms, gain: float) -> list[Array]:
        size = _power_of_two(jnp.clip(terms.exponent, -126, 127))
        return list(jnp.unstack(terms.significand * size * gain))

    def add_terms(_: Int32, so_far: Array, group: tuple[Terms, Terms]) -> Array:
        lanes = [magic] * _LANES
        pairs = zip(values(group[0], 1 + 2**-21), values(group[1], 1), strict=True)
        for k, (x, y) in enumerate(pairs):
            product = x * y
            half = to_float((to_bits(product) & SIGN) | _BELOW_HALF)
            lanes[k % _LANES] += product * units_in_one - half
        return so_far + in_pairs(lax.add, [lane - magic for lane in lanes])

    units = fold_rows(add_terms, first.astype(jnp.float32), (a, b))
    # The result is a float32, for it can be subnormal only if it is a part of the total.
    size = to_bits(units) & MAGNITUDE
    field = jnp.minimum((size >> 23) + top - how.align, 255)
    moved = jnp.where(field == 255, INF, denormalise((field << 23) | (size & MANTISSA)))
    return jnp.where(size == 0, 0, moved | (to_bits(units) & SIGN)), None, units


def _in_chunks(factor: Factor, operand: Operand, chunk: int) -> Terms:
    """As [chunks, groups, terms, ...], filled up with zeros."""
    groups = -(-chunk // _UNROLLED)
    size = -(-chunk // groups)

    def cut(x: Array) -> Array:
        x = pad_to_multiple(x, chunk, 0).reshape(-(-x.shape[0] // chunk), chunk, *x.shape[1:])
        return pad_to_multiple(x, groups * size, 1).reshape(x.shape[0], groups, size, *x.shape[2:])

    terms = Terms.of(cut(factor.elements), operand.floor)
    if factor.shifts is None:
        return terms
    return terms._replace(exponent=terms.exponent + cut(factor.shifts))


def aligned_sum(
    a: Factor, b: Factor, how: AlignedScheme, rounder: Rounder, initial: Array | None
) -> Array:
    """Σ a[k] · b[k] over the first axis, with a total that the rounder rounds."""
    shape = jnp.broadcast_shapes(a.elements.shape[1:], b.elements.shape[1:])
    width = shape[-1] if shape else 0
    if isinstance(width, int) and width and width % _CLASHING == 0:

        def widen(x: Array) -> Array:
            more = [(0, 0)] * (x.ndim - 1) + [(0, _EXTRA)]
            return jnp.pad(x, more) if x.shape[-1] == width else x

        a, b, initial = jax.tree.map(widen, (a, b, initial))
        return aligned_sum(a, b, how, rounder, initial)[..., :width]
    zeros = jnp.zeros(shape, jnp.float32)
    start = zeros if initial is None else jnp.broadcast_to(initial, shape)
    zeros, start = vary_together(zeros, start, a.elements, rounder.descriptor)[:2]
    if a.elements.shape[0] == 0:
        return start
    chunks = [_in_chunks(*each, how.chunk) for each in zip((a, b), how.operands, strict=True)]
    count = chunks[0].exponent.shape[0]
    scales = [each.scales for each in (a, b) if each.scales is not None]

    def add_chunk(i: Int32, so_far: Array, chunk: tuple[Terms, Terms]) -> Array:
        return _add_chunk(so_far, *chunk, how, rounder.fold(i))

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
