"""The exact reference for adders. Like that for rounding, it shares no code with the kernels."""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from gfjax.adders.accumulator import AccumulatorLike, as_accumulator
from gfjax.adders.aligned import Aligned
from gfjax.adders.chips import Chip
from gfjax.adders.sequential import Sequential
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.policy import Accumulator
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer
from gfjax.testing.reference import round_exact


def multiply_add_exact(a: float, b: float, c: float, format: QuantizerLike) -> float:
    """a · b + c with one rounding."""
    if not all(map(math.isfinite, (a, b, c))):
        finite = math.isfinite(a) and math.isfinite(b)
        return round_exact(c if finite else a * b + c, format)
    if total := Fraction(a) * Fraction(b) + Fraction(c):
        return round_exact(total, format)
    negative = [math.copysign(1, a) != math.copysign(1, b), math.copysign(1, c) < 0]
    downward = as_quantizer(format).rounding == "down"
    return round_exact(-0.0 if (any if downward else all)(negative) else 0.0, format)


def dot_exact(
    x: Iterable[float],
    y: Iterable[float],
    accumulator: AccumulatorLike,
    *,
    formats: QuantizerLike | tuple[QuantizerLike, QuantizerLike] = "fp32",
    initial: float = 0.0,
) -> float:
    """Σ x·y in rational arithmetic, as an `Accumulator` adds it, in any mode but `stochastic`.

    Args:
        x, y: Equally many numbers. They are not rounded.
        accumulator: An `Accumulator`, a chip, or the format of the running total.
        formats: The format of x and y, or one for each, with no scale. They pick a chip's adder,
            and tell an aligned sum which operands are subnormal.
        initial: What the total starts at.

    >>> gf.testing.dot_exact([1, 545 / 512], [1, 962 / 2**20], "gf16")
    1.001953125
    >>> gf.testing.dot_exact([256, 2, 2], [256, 2, 2], "h100", formats="e4m3")  # 65544 is exact
    65536.0
    """
    adder = as_accumulator(accumulator)
    terms = [(float(a), float(b)) for a, b in zip(x, y, strict=True)]
    if isinstance(adder, Aligned | Chip):
        left, right = formats if isinstance(formats, tuple) else (formats, formats)
        return _aligned_exact(terms, adder, as_quantizer(left), as_quantizer(right), float(initial))
    if not isinstance(adder, Sequential):
        raise GfjaxError(f"there is no exact reference for the adder {adder}")
    if adder.product is not None:
        terms = [(product_exact(a, b, adder.product), 1.0) for a, b in terms]
    if adder.chunk > 1:
        chunks = (terms[i : i + adder.chunk] for i in range(0, len(terms), adder.chunk))
        terms = [(_sum_exact(chunk, adder.inner), 1.0) for chunk in chunks]
    return _sum_exact(terms, adder.format, float(initial))


def _aligned_exact(
    terms: list[tuple[float, float]],
    adder: Accumulator,
    left: Quantizer,
    right: Quantizer,
    initial: float,
) -> float:
    if scaled := [q for q in (left, right) if q.scale]:
        raise GfjaxError(
            f"the reference sums bare elements; for {scaled[0]}, use {scaled[0].format}"
        )
    row = adder.row_for(left, right) if isinstance(adder, Chip) else None
    unit = row or adder
    assert unit.align is not None
    span, promoted, total = adder.promote or len(terms), 0.0, initial
    for start in range(0, len(terms), unit.chunk):
        chunk = [(a, left.format, b, right.format) for a, b in terms[start : start + unit.chunk]]
        chunk.append((total, unit.format.format, 1.0, get_format("fp32")))
        total = round_exact(
            _aligned_chunk(chunk, unit.align, row.lowest if row else None), unit.format
        )
        end = start + unit.chunk
        if adder.promote and (end % span == 0 or end >= len(terms)):
            promoted, total = multiply_add_exact(total, 1.0, promoted, "fp32"), 0.0
    return promoted if adder.promote and terms else total


def _aligned_chunk(
    terms: list[tuple[float, NumberFormat, float, NumberFormat]], align: int, lowest: int | None
) -> float | Fraction:
    """The sum of products a · b, each cut at `align` bits below the largest exponent."""
    if special := [a * b for a, _, b, _ in terms if not (math.isfinite(a) and math.isfinite(b))]:
        return sum(special)

    def exponent(value: float, format: NumberFormat) -> int:
        has_subnormals = format.as_float.subnormals == "gradual" and format.as_float.man_bits > 0
        counts_as = max(abs(value), format.subnormal_limit if has_subnormals else 0)
        return math.frexp(counts_as)[1] - 1

    exponents = [exponent(a, of_a) + exponent(b, of_b) for a, of_a, b, of_b in terms if a and b]
    if not exponents:
        return 0.0
    step = Fraction(2) ** (max(*exponents, exponents[0] if lowest is None else lowest) - align)
    total = step * sum(math.trunc(Fraction(a) * Fraction(b) / step) for a, _, b, _ in terms)
    return total if abs(total) < 2**128 else math.inf if total > 0 else -math.inf


def product_exact(a: float, b: float, format: Quantizer) -> float:
    ordinary = a and b and math.isfinite(a) and math.isfinite(b)
    return round_exact(Fraction(a) * Fraction(b) if ordinary else a * b, format)


def _sum_exact(terms: list[tuple[float, float]], format: Quantizer, total: float = 0.0) -> float:
    for a, b in terms:
        total = multiply_add_exact(a, b, total, format)
    return total


def matmul_exact(
    x: np.ndarray,
    w: np.ndarray,
    accumulator: AccumulatorLike,
    formats: QuantizerLike | tuple[QuantizerLike, QuantizerLike] = "fp32",
) -> np.ndarray:
    pairs = itertools.product(x.tolist(), w.T.tolist())
    sums = [dot_exact(row, column, accumulator, formats=formats) for row, column in pairs]
    return np.array(sums, np.float32).reshape(len(x), -1)
