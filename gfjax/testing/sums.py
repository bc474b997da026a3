"""The exact reference for adders. Like that for rounding, it shares no code with the kernels."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np

from gfjax.adders.accumulator import AccumulatorLike, as_accumulator
from gfjax.adders.aligned import Aligned
from gfjax.adders.amd import AmdChip
from gfjax.adders.chips import Chip
from gfjax.adders.exact import ExactAdder
from gfjax.adders.integer import IntegerAdder
from gfjax.adders.sequential import Sequential
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.policy import Accumulator
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer
from gfjax.testing.reference import round_exact

Number = float | Fraction  # a float for zeros, Inf and NaN, and wherever it is exact
Terms = list[tuple[float, float]]
Formats = tuple[NumberFormat, NumberFormat]
_FP32 = get_format("fp32")


def _product(a: float, b: float) -> Number:
    ordinary = a and b and math.isfinite(a) and math.isfinite(b)
    return Fraction(a) * Fraction(b) if ordinary else a * b


def _sum(numbers: list[Number]) -> Number:
    """Unrounded. A zero is +0."""
    if special := [x for x in numbers if not math.isfinite(x)]:
        return sum(special)
    return sum(Fraction(x) for x in numbers) or 0.0


def _add(x: Number, y: Number, format: QuantizerLike) -> float:
    """With one rounding, and IEEE 754's signs of zero."""
    if total := _sum([x, y]):
        return round_exact(total, format)
    negative = [math.copysign(1, each) < 0 for each in (x, y)]
    downward = as_quantizer(format).rounding == "down"
    return round_exact(-0.0 if (any if downward else all)(negative) else 0.0, format)


def multiply_add_exact(a: float, b: float, c: float, format: QuantizerLike) -> float:
    """a · b + c with one rounding."""
    return _add(_product(a, b), c, format)


def _chunks(items: list, size: int) -> Iterator[list]:
    return (items[i : i + size] for i in range(0, len(items), size))


def dot_exact(
    x: Iterable[float],
    y: Iterable[float],
    accumulator: AccumulatorLike,
    *,
    formats: QuantizerLike | tuple[QuantizerLike, QuantizerLike] = "fp32",
    initial: float = 0.0,
    shift: int = 0,
) -> float:
    """Σ x·y in rational arithmetic, as an `Accumulator` adds it, in any mode but `stochastic`.

    Args:
        x, y: Equally many numbers. They are not rounded.
        accumulator: An `Accumulator`, a chip, or the format of the running total.
        formats: The format of x and y, or one for each, with no scale. They pick a chip's adder,
            and tell an aligned sum which operands are subnormal.
        initial: What the total starts at. An integer total is returned as it is, though
            `gf.matmul` rounds it to float32.
        shift: An aligned sum's products are multiplied by 2^shift, as by a pair of MX scales.

    >>> gf.testing.dot_exact([1, 545 / 512], [1, 962 / 2**20], "gf16")
    1.001953125
    >>> gf.testing.dot_exact([256, 2, 2], [256, 2, 2], "h100", formats="e4m3")  # 65544 is exact
    65536.0
    """
    adder = as_accumulator(accumulator)
    terms = [(float(a), float(b)) for a, b in zip(x, y, strict=True)]
    left, right = map(as_quantizer, formats if isinstance(formats, tuple) else (formats, formats))
    if adder.takes_elements and (scaled := [q for q in (left, right) if q.scale]):
        raise GfjaxError(
            f"the reference sums bare elements; for {scaled[0]}, use {scaled[0].format}"
        )
    if shift and (isinstance(adder, AmdChip) or not isinstance(adder, Aligned | Chip)):
        raise GfjaxError(f"{adder} moves no exponents; leave `shift=` out, and scale the numbers")
    total = float(initial)
    if isinstance(adder, Aligned | Chip):
        return _promoted(terms, adder, left, right, total, shift)
    if isinstance(adder, IntegerAdder):
        return _integer(terms, adder, left, right, total)
    if isinstance(adder, ExactAdder):
        return _rounded_once(terms, total) if terms else total
    if not isinstance(adder, Sequential):
        raise GfjaxError(f"there is no exact reference for the adder {adder}")
    products = [_product(a, b) for a, b in terms]
    if adder.product is not None:
        products = [round_exact(each, adder.product) for each in products]
    if adder.chunk > 1:
        summed = _tree if adder.tree else _in_order
        products = [summed(chunk, adder.inner) for chunk in _chunks(products, adder.chunk)]
    return _in_order(products, adder.format, total)


def _in_order(terms: list[Number], format: Quantizer, total: float = 0.0) -> float:
    for term in terms:
        total = _add(total, term, format)
    return total


def _tree(level: list[Number], format: Quantizer) -> Number:
    while len(level) > 1:
        level = [_add(x, rest[0], format) if rest else x for x, *rest in _chunks(level, 2)]
    return level[0]


def _rounded_once(terms: Terms, total: float) -> float:
    return round_exact(_sum([total, *(_product(a, b) for a, b in terms)]), "fp32")


def _integer(
    terms: Terms, adder: Accumulator, left: Quantizer, right: Quantizer, initial: float
) -> float:
    steps = [q.format.smallest if q.format.needs_scale else 1.0 for q in (left, right)]
    terms, start = [(a / steps[0], b / steps[1]) for a, b in terms], initial / math.prod(steps)
    numbers = [start, *itertools.chain(*terms)]
    if any(map(math.isnan, numbers)):
        return math.nan
    if odd := [x for x in numbers if not x.is_integer()]:
        raise GfjaxError(f"a total in {adder.format.format} adds whole numbers; got {odd[0]}")
    total, half = int(start), 2 ** (adder.format.format.bits - 1)
    for chunk in _chunks(terms, adder.chunk):
        total += sum(int(a) * int(b) for a, b in chunk)
        if adder.format.overflow == "wrap":
            total = (total + half) % (2 * half) - half
        total = min(max(total, -half), half - 1)
    return total * math.prod(steps)


def _promoted(
    terms: Terms, adder: Accumulator, left: Quantizer, right: Quantizer, total: float, shift: int
) -> float:
    """A chip's or an aligned adder's sum."""
    row = adder.row_for(left, right) if isinstance(adder, Chip) else None
    unit, formats = row or adder, (left.format, right.format)

    def add_span(total: float, span: Terms) -> float:
        for number, chunk in enumerate(_chunks(span, unit.chunk)):
            chunk += [(0.0, 0.0)] * (unit.chunk - len(chunk))
            if isinstance(adder, AmdChip):
                total = _AMD[str(adder.name)](chunk, total, formats, number)
                continue
            assert unit.align is not None
            given = [(a, left.format, b, right.format, shift) for a, b in chunk]
            given.append((total, unit.format.format, 1.0, _FP32, 0))
            exact = _aligned_chunk(given, unit.align, row.lowest if row else None)
            total = round_exact(exact, unit.format)
        return total

    if not (adder.promote and terms):
        return add_span(total, terms)
    promoted = 0.0
    for span in _chunks(terms, adder.promote):
        promoted, total = _add(promoted, add_span(total, span), "fp32"), 0.0
    return promoted


def _exponent(value: Number, format: NumberFormat) -> int:
    has_subnormals = format.as_float.subnormals == "gradual" and format.as_float.man_bits > 0
    counts_as = max(math.fabs(value), format.subnormal_limit if has_subnormals else 0)
    return math.frexp(counts_as)[1] - 1


def _aligned_chunk(
    terms: list[tuple[float, NumberFormat, float, NumberFormat, int]],
    align: int,
    lowest: int | None,
) -> float | Fraction:
    """The sum of products a · b · 2^shift, each cut at `align` bits below the largest exponent."""
    if special := [a * b for a, _, b, *_ in terms if not (math.isfinite(a) and math.isfinite(b))]:
        return sum(special)
    exponents = [
        _exponent(a, of_a) + _exponent(b, of_b) + shift
        for a, of_a, b, of_b, shift in terms
        if a and b
    ]
    if not exponents:
        return 0.0
    step = Fraction(2) ** (max(*exponents, exponents[0] if lowest is None else lowest) - align)
    products = (Fraction(math.ldexp(a, shift)) * Fraction(b) for a, _, b, _, shift in terms)
    total = step * sum(math.trunc(product / step) for product in products)
    return total if abs(total) < 2**128 else math.inf if total > 0 else -math.inf


def _mi100(chunk: Terms, total: float, formats: Formats, number: int) -> float:
    return _rounded_once(chunk, total)


def _mi200(chunk: Terms, total: float, formats: Formats, number: int) -> float:
    def as_input(x: float, format: NumberFormat) -> float:
        return 0.0 if abs(x) < format.smallest_normal else x

    def flushed(x: float) -> float:
        return math.copysign(0, x) if abs(x) < _FP32.smallest_normal else x

    def add(x: float, y: float) -> float:
        return flushed(_add(x, y, "fp32"))

    if number % 4 == 0:  # an instruction of 16 terms begins
        total = as_input(total, _FP32)
    products = (_product(*map(as_input, pair, formats)) for pair in chunk)
    p, q, r, s = (flushed(round_exact(each, "fp32")) for each in products)
    return add(total, add(add(p, q), add(r, s)))


def _mi300(chunk: Terms, total: float, formats: Formats, number: int) -> float:
    def down(x: Number, exponent: int) -> Fraction:
        return math.floor(Fraction(x) / Fraction(2) ** exponent) * Fraction(2) ** exponent

    def aligned(lanes: Terms) -> tuple[Fraction, int]:
        exponents = [sum(map(_exponent, pair, formats)) for pair in lanes if all(pair)]
        step = Fraction(2) ** ((top := max(exponents, default=-999)) - 24)
        return step * sum(math.trunc(Fraction(_product(*pair)) / step) for pair in lanes), top

    products = [_product(a, b) for a, b in chunk]
    beyond = [math.copysign(math.inf, x) if math.fabs(x) >= 2**128 else x for x in products]
    if not math.isfinite(special := _sum(beyond)):
        return special + total
    is_fp8, own = formats[0].bits == 8, _exponent(total, _FP32)  # it is -1 for Inf and NaN
    groups = [aligned(chunk[::2]), aligned(chunk[1::2])] if is_fp8 else [aligned(chunk)]
    top = max(exponent for _, exponent in groups)
    dot = sum(down(part, top - 24) for part, _ in groups)
    if is_fp8 and own < top - 25:
        total = 0.0
    if not math.isfinite(total):
        return total
    top = max(top, own)
    exact = down(dot, top - 32) + down(total, top - 24)
    return round_exact(down(exact, _exponent(exact, _FP32) - 31), "fp32")


_AMD = {"mi100": _mi100, "mi200": _mi200, "mi300": _mi300}


def matmul_exact(
    x: np.ndarray,
    w: np.ndarray,
    accumulator: AccumulatorLike,
    formats: QuantizerLike | tuple[QuantizerLike, QuantizerLike] = "fp32",
) -> np.ndarray:
    pairs = itertools.product(x.tolist(), w.T.tolist())
    sums = [dot_exact(row, column, accumulator, formats=formats) for row, column in pairs]
    return np.array(sums, np.float32).reshape(len(x), -1)
