"""The adder that lines a chunk's terms up with the largest, as a tensor core does."""

import functools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.alignment import MAX_ALIGN, NO_FLOOR, Alignment, Group, Operand, add_chunk
from gfjax.adders.loops import fold_rows, with_longer_rows
from gfjax.adders.scheme import (
    Factor,
    Progress,
    Registers,
    Scheme,
    block_length,
    ends_run,
    first_total,
    is_mx,
)
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import computed_once, vary_together
from gfjax.rounding.bits import (
    ONE,
    Int32,
    multiply_add,
    to_bits,
    to_float,
    where,
)
from gfjax.rounding.blocks import pad_to_multiple
from gfjax.rounding.grid import Kernel, kernel_of
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale

MAX_CHUNK = 4096
_UNROLLED = 32  # terms; a longer chunk is a loop over groups of this many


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
        kernel, total = kernel_of(self.format), FLOAT32 if self.format == FLOAT32 else None
        how = AlignedScheme(self.chunk, self.align, self.promote, kernel, operands, total=total)
        check_blocks(self.chunk, self.promote, [q for q in (left, right) if not is_mx(q.scale)])
        return how


def check_promote(promote: int | None, chunk: int) -> None:
    if promote and promote % chunk:
        nearest = max(round(promote / chunk), 1) * chunk
        raise GfjaxError(
            f"promote={promote} would cut a chunk of {chunk} terms in two; "
            f"the nearest that fits is promote={nearest}"
        )


@dataclass(frozen=True)
class AlignedScheme(Scheme):
    chunk: int
    align: int
    promote: int | None
    kernel: Kernel  # the total's
    operands: tuple[Operand, Operand]
    lowest: int = NO_FLOOR  # the lowest exponent that terms are aligned to
    total: Quantizer | None = None  # a chip's, or float32. Any other is run-time data.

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
        total, promoted = where(moves, 0, total), where(moves, result, promoted)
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
    is_float32 = how.total == FLOAT32
    alignment = Alignment(how.chunk, how.align, how.kernel, how.operands, how.lowest, is_float32)
    scales = [each.scales for each in (a, b) if each.scales is not None]

    def step(i: Int32, so_far: Array, chunk: Group) -> Array:
        return add_chunk(so_far, chunk, alignment, rounder.fold(i))

    def scaled(x: Array, term: Int32) -> Array:
        own = [lax.dynamic_index_in_dim(each, term, keepdims=False) for each in scales]
        return x * computed_once(functools.reduce(lax.mul, own)) if own else x

    # A total of bare elements is in other units than `initial`, which then waits in float32.
    outer, inner = (start, zeros) if scales else (zeros, start)
    if not how.promote:
        result = scaled(fold_rows(step, inner, chunks), 0)
        return float32_sum(outer, result) if scales and initial is not None else result
    each = how.promote // how.chunk

    def add_span(j: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        # A GPU waits for the host in a loop whose length is not a constant.
        length = jnp.minimum(each, count - j * each) if count % each else np.int32(each)
        part = fold_rows(step, totals[1], chunks, j * each, length)
        return float32_sum(totals[0], scaled(part, j * each * how.chunk)), zeros

    return lax.fori_loop(np.int32(0), np.int32(-(-count // each)), add_span, (outer, inner))[0]


def float32_sum(x: Array, y: Array) -> Array:
    """To nearest, with the subnormal numbers that the device would flush."""
    exact = multiply_add(to_bits(x), jnp.int32(ONE), to_bits(y))
    return to_float(Rounder.of(FLOAT32).round_elements(*exact))
