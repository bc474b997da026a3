"""The adders of AMD's matrix cores, after Xie et al., 2025, MMA-Sim, arXiv:2511.10909."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.aligned import check_blocks
from gfjax.adders.chips import Chip, ChipRow
from gfjax.adders.float64 import (
    BEYOND,
    LEAST_NORMAL,
    binade,
    bounded_binade,
    narrow,
    reciprocal,
    round_to_float32,
    to_odd,
    two_sum,
    without_negative_zero,
)
from gfjax.adders.loops import fold_chunks, in_pairs, lanes, products, with_longer_rows
from gfjax.adders.scheme import Factor, Registers, Scheme, scale_apart
from gfjax.adders.spans import SpanScheme
from gfjax.rounding.bits import INF, SIGN, to_bits, to_float, widen_to_float64
from gfjax.rounding.quantizer import Quantizer

_ALIGN, _DOT_BITS, _SUM_BITS = 24, 32, 31  # that an MI300 keeps: of a term, their sum, the result
_OVERFLOWING = 448  # with both exponents raised so far, a product of 2^128 is Inf in float64
_NO_PRODUCT = 2.0**-400  # below any
_INSTRUCTION = 16  # terms, on an MI200
_FP16_SPLIT = 2.0**-8  # float64 holds the sum of four products' parts above it, and of those below


def _row(chip: str, operands: tuple[str, ...], chunk: int, method: str) -> ChipRow:
    align = _ALIGN if chip == "mi300" else None
    evidence, rounding = "MMA-Sim's model", "nearest_even"
    return ChipRow(chip, operands, chunk, align, "fp32", None, evidence, False, method, rounding)


AMD_CHIPS = (
    _row("mi100", ("fp16",), 4, "exact"),
    _row("mi100", ("bf16",), 2, "exact"),
    _row("mi200", ("fp16",), 4, "tree"),
    _row("mi200", ("bf16",), 4, "tree"),
    _row("mi300", ("fp16",), 8, "aligned"),
    _row("mi300", ("bf16",), 8, "aligned"),
    _row("mi300", ("tf32",), 4, "aligned"),
    _row("mi300", ("float8_e4m3fnuz", "float8_e5m2fnuz"), 16, "even and odd"),
)


class AmdChip(Chip):
    """No settings of an `Accumulator` spell out these adders."""

    names = {row.chip: row.chip for row in AMD_CHIPS}  # noqa: RUF012
    table = AMD_CHIPS

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        row = self.row_for(left, right)
        check_blocks(row.chunk, self.promote, [left, right], self.name)
        scales = scale_apart(left), scale_apart(right)
        normal = left.format.smallest_normal, right.format.smallest_normal
        return _SCHEMES[row.method](row.chunk, self.promote, scales, normal)

    def spelled_out(self, left: Quantizer, right: Quantizer) -> Accumulator:
        return Accumulator.spelled_out(self, left, right)


@dataclass(frozen=True)
class _AmdScheme(SpanScheme):
    smallest_normal: tuple[float, float]  # of each operand

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        dot = super().dot
        return with_longer_rows(lambda a, b, start: dot(a, b, registers, start), a, b, initial)


class Mi100Scheme(_AmdScheme):
    """The total and a chunk are added exactly, and rounded once."""

    def add_span(self, total: Array, a: Array, b: Array) -> Array:
        a, b = widen_to_float64(a), widen_to_float64(b)
        return fold_chunks(self._add_chunk, total, a, b, self.chunk)

    @staticmethod
    def _add_chunk(total: Array, a: Array, b: Array) -> Array:
        parts = products(a, b)
        if len(parts) > 2:  # of fp16
            high = [jnp.rint(x / _FP16_SPLIT) * _FP16_SPLIT for x in parts]
            low = in_pairs(jnp.add, [x - y for x, y in zip(parts, high, strict=True)])
            parts = [in_pairs(jnp.add, high), jnp.where(jnp.isnan(low), 0, low)]
        chunk, chunk_lost = two_sum(*parts)
        near, lost = two_sum(total, chunk)
        # This sum is inexact only if one part is far below the other, and so decides nothing.
        lost += chunk_lost
        nearer = near + lost
        exact = jnp.where(jnp.isfinite(near), to_odd(nearer, lost - (nearer - near)), near)
        return round_to_float32(exact)


class Mi200Scheme(_AmdScheme):
    """Float32's own arithmetic in a tree, with every subnormal number flushed."""

    def add_span(self, total: Array, a: Array, b: Array) -> Array:
        def flushed(x: Array) -> Array:
            bits = to_bits(x)
            return to_float(jnp.where(bits & INF == 0, bits & SIGN, bits))

        def as_input(x: Array, least: Array | float) -> Array:
            return jnp.where(jnp.abs(x) < least, 0, x)

        def add(x: Array, y: Array) -> Array:
            return flushed(x + y)

        def add_chunk(so_far: tuple[Array, Array], a: Array, b: Array) -> tuple[Array, Array]:
            total, done = so_far
            total = as_input(total, jnp.where(done % _INSTRUCTION == 0, least, 0))
            return add(total, in_pairs(add, list(map(flushed, products(a, b))))), done + len(a)

        least = jnp.float32(LEAST_NORMAL)
        a, b = map(as_input, (a, b), self.smallest_normal)
        start = narrow(total), jnp.int32(0)
        return widen_to_float64(fold_chunks(add_chunk, start, a, b, self.chunk)[0])


class Mi300Scheme(_AmdScheme):
    """The products are aligned among themselves. Their sum and the total are then rounded down."""

    def add_span(self, total: Array, a: Array, b: Array) -> Array:
        def parts(x: Array, other: Array, least: float) -> list[list[Array]]:
            x = widen_to_float64(x)
            binades = jnp.where(x == 0, 0, jnp.maximum(binade(x), least))
            return lanes(x * 2.0**_OVERFLOWING, binades, beside=other)

        def add_chunk(total: Array, a: Array, b: Array) -> Array:
            both = zip(*map(parts, (a, b), (b, a), self.smallest_normal), strict=True)
            return self._add_chunk(total, *(list(map(lax.mul, x, y)) for x, y in both))

        return fold_chunks(add_chunk, total, a, b, self.chunk)

    def _add_chunk(self, total: Array, terms: list[Array], binades: list[Array]) -> Array:
        return _joined(total, *_aligned(terms, binades))


class Mi300Fp8Scheme(Mi300Scheme):
    """Even and odd lanes are summed apart, and a total that is far below them is dropped."""

    def _add_chunk(self, total: Array, terms: list[Array], binades: list[Array]) -> Array:
        (even, even_top), (odd, odd_top) = (_aligned(terms[i::2], binades[i::2]) for i in (0, 1))
        top = _larger(even_top, odd_top)
        dot = _floor(even, top, _ALIGN) + _floor(odd, top, _ALIGN)
        own = jnp.where(jnp.isfinite(total), bounded_binade(total), 0.5)  # as MMA-Sim has it
        is_dropped = own < top * 2.0 ** -(_ALIGN + 1)
        return _joined(jnp.where(is_dropped, 0, total), dot, top)


def _larger(x: Array, y: Array) -> Array:
    """Cheaper than a maximum, which has to pass on NaN."""
    return jnp.where(x > y, x, y)


def _floor(x: Array, top: Array, bits: int) -> Array:
    """Down to a multiple of top / 2^bits."""
    return jnp.floor(x * reciprocal(top, bits)) * (top * 2.0**-bits)


def _aligned(terms: Sequence[Array], binades: Sequence[Array]) -> tuple[Array, Array]:
    """The sum of products that are cut toward zero, and the largest binade."""
    largest = in_pairs(_larger, list(binades))
    top = bounded_binade(largest, _NO_PRODUCT)
    in_units = reciprocal(top, _ALIGN - 2 * _OVERFLOWING)
    units = in_pairs(jnp.add, [jnp.trunc(x * in_units) for x in terms])
    return units * (top * 2.0**-_ALIGN), top


def _joined(total: Array, dot: Array, top: Array) -> Array:
    top = _larger(top, bounded_binade(total))
    exact = without_negative_zero(_floor(dot, top, _DOT_BITS) + _floor(total, top, _ALIGN))
    own = bounded_binade(exact)
    ulps = jnp.floor(exact * reciprocal(own, _SUM_BITS)) * 2.0 ** (23 - _SUM_BITS)
    result = jnp.rint(ulps) * (own * 2.0**-23)
    return jnp.where(jnp.abs(result) >= BEYOND, result * jnp.inf, result)


_SCHEMES: dict[str, type[_AmdScheme]] = {
    "exact": Mi100Scheme,
    "tree": Mi200Scheme,
    "aligned": Mi300Scheme,
    "even and odd": Mi300Fp8Scheme,
}
