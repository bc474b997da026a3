"""The adder of integer operands, whose total saturates or wraps.

Whole numbers are exact in a float that is wide enough, so the sums are ordinary matmuls. Only a
total that may saturate on the way has to take one chunk at a time.
"""

import functools
import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.float64 import round_to_float32, without_negative_zero
from gfjax.adders.scheme import Scheme, block_length, contract, in_pairs, scale_apart
from gfjax.adders.spans import SpanScheme, fold_chunks
from gfjax.errors import GfjaxError
from gfjax.formats.integer import Integer
from gfjax.rounding.binding import once_if
from gfjax.rounding.quantizer import FLOAT32, Quantizer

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
    overflow: str  # `saturate` or `wrap`; or `mark`, which makes the total Inf for good
    most: int  # the largest product
    steps: tuple[float, float]  # the element that each operand's integer 1 stands for

    def marking_overflow(self) -> Scheme:
        return replace(self, overflow="mark")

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
            if chunk > _UNROLLED:
                return self._limited(total + contract(a, b).astype(whole))
            products = [x * y for x, y in zip(jnp.unstack(a), jnp.unstack(b), strict=True)]
            for i in range(0, len(products), chunk):
                total = self._limited(
                    total + in_pairs(jnp.add, products[i : i + chunk]).astype(whole)
                )
            return total

        together = chunk * max(min(_UNROLLED, len(a)) // chunk, 1)
        a, b = (x.astype(part) + jnp.asarray(zero, part) for x in (a, b))
        return fold_chunks(add_chunks, total.astype(whole), a, b, together).astype(total.dtype)

    def _limited(self, total: Array) -> Array:
        half = 2.0 ** (self.bits - 1)
        if self.overflow == "wrap":
            return total - jnp.floor((total + half) / (2 * half)) * (2 * half)
        if self.overflow == "mark":
            return jnp.where((total < -half) | (total >= half), jnp.inf, total)
        return jnp.where(total < -half, -half, jnp.where(total >= half, half - 1, total))


def _holding(largest: int) -> type:
    return jnp.float32 if largest <= _WHOLE_32 else jnp.float64
