"""The adder of integer operands, whose total saturates or wraps.

Whole numbers are exact in a float that is wide enough, so the sums are ordinary matmuls. Only a
total that may saturate on the way has to take one chunk at a time.
"""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.float64 import in_float64, round_to_float32, without_negative_zero
from gfjax.adders.loops import contract, fold_chunks, in_pairs, products
from gfjax.adders.scheme import (
    Factor,
    Registers,
    Scheme,
    block_length,
    first_total,
    scale_apart,
)
from gfjax.adders.spans import SpanScheme
from gfjax.errors import GfjaxError
from gfjax.formats.integer import Integer
from gfjax.rounding.binding import once_if
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import Scale

_WHOLE_32, _WHOLE_64 = 2**24, 2**53  # float32 and float64 hold every whole number up to these
_UNROLLED = 16  # terms; a longer chunk is a matmul
_WORTH_A_MATMUL = 256  # terms in float32, against all of them in float64


class IntegerAdder(Accumulator):
    """Each chunk is summed exactly, and the total then saturates or wraps."""

    takes_elements = True
    sums_reductions = False

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return isinstance(settings["format"].format, Integer)

    @property
    def total_register(self) -> Quantizer:
        return FLOAT32

    def check(self) -> None:
        total = self.format.format
        if not total.twos_complement or total.smallest != 1:
            raise GfjaxError(f"an integer total is signed and whole; for {total}, use intN")
        stray = [name for name in self.options if name != "chunk"]
        if stray := stray + [name for name in self.format.options if name != "overflow"]:
            raise GfjaxError(
                f"a total in {total} adds exact products and rounds nothing, so it has no "
                f"`{stray[0]}`; leave that out, or use a float format"
            )

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        if not all(isinstance(q.format, Integer) for q in (left, right)):
            raise GfjaxError(
                f"a total in {self.format.format} adds the products of integers, not {left} × "
                f"{right}. Set the operands' formats, as in "
                "matmul=gf.Quantizer('int8', scale='channel'), or use a float total"
            )
        scales = scale_apart(left), scale_apart(right)
        block = math.gcd(*(block_length(scale) or 0 for scale in scales))
        if block % self.chunk:
            raise GfjaxError(
                f"each block of {left} × {right} has an integer sum of its own, so `chunk` must "
                f"divide {block}; use chunk={math.gcd(block, self.chunk)}"
            )
        bits, most = self.format.format.bits, _reach(left) * _reach(right)
        if self.chunk > (longest := (_WHOLE_64 - 2**bits) // most):
            raise GfjaxError(
                f"a chunk of {self.chunk} products of {left} × {right} is wider than gfjax sums "
                f"exactly; the nearest is chunk={longest}"
            )
        steps = left.format.smallest, right.format.smallest
        overflow = self.format.overflow
        return IntegerScheme(self.chunk, block or None, scales, bits, overflow, most, steps)


def _reach(operand: Quantizer) -> int:
    """The largest magnitude of its elements, in steps."""
    format = operand.format
    return round(format.largest / format.smallest) + format.full_range


@dataclass(frozen=True)
class IntegerScheme(SpanScheme):
    bits: int
    overflow: str
    most: int  # the largest product
    steps: tuple[float, float]  # the element that each operand's integer 1 stands for

    def peaks(self) -> Scheme:
        return Peaks(self)

    def add_span(self, total: Array, a: Array, b: Array) -> Array:
        a, b = a / self.steps[0], b / self.steps[1]
        highest = 2 ** (self.bits - 1) - 1
        longest = _WHOLE_32 // self.most
        if longest < min(len(a), _WORTH_A_MATMUL):
            longest = (_WHOLE_64 - 2**self.bits) // self.most
        at_once, in_chunks = (functools.partial(self._add, a, b, n) for n in (longest, self.chunk))
        if self.overflow == "wrap" or len(a) * self.most <= highest:  # the order does not matter
            total = at_once(0, total)
        else:  # no partial sum exceeds the product of the operands' lengths
            squares = [jnp.square(x.astype(jnp.float64)).sum(0).max() for x in (a, b)]
            fits = squares[0] * squares[1] < 0.99 * highest**2
            total = once_if(~fits, in_chunks, once_if(fits, at_once, total))
        return round_to_float32(without_negative_zero(total)) * math.prod(self.steps)

    def _add(self, a: Array, b: Array, chunk: int, zero: Array | int, total: Array) -> Array:
        """`zero` is from `once_if`, and keeps the work inside it."""
        chunk = min(chunk, len(a))
        part, whole = (_holding(chunk * self.most + more) for more in (0, 2**self.bits))

        def add_chunks(total: Array, a: Array, b: Array) -> Array:
            for each in _sums_of_chunks(a, b, chunk):
                total = self._limited(total + each.astype(whole))
            return total

        a, b = (x.astype(part) + jnp.asarray(zero, part) for x in (a, b))
        return fold_chunks(add_chunks, total.astype(whole), a, b, _together(a, chunk)).astype(
            total.dtype
        )

    def _limited(self, total: Array) -> Array:
        half = 2.0 ** (self.bits - 1)
        if self.overflow == "wrap":
            return total - jnp.floor((total + half) / (2 * half)) * (2 * half)
        return jnp.where(total < -half, -half, jnp.where(total >= half, half - 1, total))


@dataclass(frozen=True)
class Peaks(Scheme):
    """In place of each sum, the largest magnitude that its integer total would reach with no limit.

    It is negated if that overflows. An adder that has no integer total gives Inf.
    """

    of: IntegerScheme | None
    chunk: int = 1

    @property
    def scales(self) -> tuple[Scale | None, ...]:
        return self.of.scales if self.of else (None, None)

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        zeros = first_total(a, b, None)
        if not (self.of and len(a.elements) and zeros.size):
            return zeros + jnp.inf
        return in_float64(functools.partial(_peaks, self.of), zeros, a.elements, b.elements)


def _peaks(how: IntegerScheme, zeros: Array, a: Array, b: Array) -> Array:
    span, half = min(how.span or len(a), len(a)), 2.0 ** (how.bits - 1)
    chunk, dtype = min(how.chunk, span), _holding(2 * span * how.most)

    def add_chunks(so_far: tuple[Array, Array], a: Array, b: Array) -> tuple[Array, Array]:
        total, peak = so_far
        for each in _sums_of_chunks(a, b, chunk):
            total += each
            peak = jnp.maximum(peak, jnp.abs(total + 0.5))  # the range is even about -1/2
        return total, peak

    def add_span(peak: Array, a: Array, b: Array) -> Array:
        return fold_chunks(add_chunks, (zeros.astype(dtype), peak), a, b, _together(a, chunk))[1]

    a, b = (x.astype(dtype) / step for x, step in zip((a, b), how.steps, strict=True))
    peak = fold_chunks(add_span, zeros.astype(dtype), a, b, span)
    return (jnp.floor(peak) * jnp.where(peak > half, -1, 1)).astype(jnp.float32)


def _together(terms: Array, chunk: int) -> int:
    """How many terms one turn of a loop takes."""
    return chunk * max(min(_UNROLLED, len(terms)) // chunk, 1)


def _sums_of_chunks(a: Array, b: Array, chunk: int) -> list[Array]:
    if chunk > _UNROLLED:
        return [contract(a, b)]
    each = products(a, b)
    return [in_pairs(jnp.add, each[i : i + chunk]) for i in range(0, len(each), chunk)]


def _holding(largest: int) -> type:
    return jnp.float32 if largest <= _WHOLE_32 else jnp.float64
