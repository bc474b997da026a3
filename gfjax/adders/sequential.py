"""The adder that takes one term at a time, and rounds after each, perhaps in chunks.

There are two kinds of arithmetic with the same results. `Bitwise` is integer code for any operands.
`Quick` uses float32's own, and holds only where every product is a float32 and no sum can
overflow, or leave float32's normal range. It avoids double rounding by first rounding to odd:
see Boldo and Melquiond, 2008, IEEE Transactions on Computers 57(4).
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.scheme import Factor, Progress, Registers, Scheme, ends_run, first_total
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import once_if, vary_together
from gfjax.rounding.bits import (
    IMPLICIT,
    MAGNITUDE,
    MANTISSA,
    ONE,
    SIGN,
    multiply_add,
    to_bits,
    to_float,
)
from gfjax.rounding.grid import Kernel, kernel_of, suits_magic
from gfjax.rounding.kernel import round_by_magic
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder

# These launch kernels at each turn of a loop, so there XLA is given several terms to fuse.
_LAUNCHING, _FUSED_TERMS = ("cuda", "rocm"), 16


class Sequential(Accumulator):
    """Each step is total ← round(total + term), where a term is a product or a chunk's sum."""

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return True

    def check(self) -> None:
        super().check()
        if self.promote:
            raise GfjaxError(
                "promote is for aligned sums; add `align`, or sum each run in a narrow format "
                f"with gf.Accumulator('fp32', chunk={self.promote}, inner='{self.format.format}')"
            )

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        return SequentialScheme(
            self.chunk,
            Rounding.of(self.format, addend=self.inner if self.chunk > 1 else self.product),
            Rounding.of(self.inner, addend=self.product),
            Rounding.of(self.product, addend=None) if self.product else None,
        )


class Rounding(NamedTuple):
    """How one of an adder's values is rounded."""

    kernel: Kernel
    # What may stand in for exact integer arithmetic, on operands that are narrow and of moderate
    # size. `native`: float32's own rounding. `magic`: adding and subtracting a large constant.
    # `odd`: the kernel, after rounding to odd in float32.
    shortcut: str | None
    # The addend has this format too, so that rounding first to float32 does no harm.
    double_rounding_safe: bool

    @staticmethod
    def of(quantizer: Quantizer, addend: Quantizer | None) -> "Rounding":
        man_bits, kernel, shortcut = quantizer.format.as_float.man_bits, kernel_of(quantizer), None
        ordinary = 1 <= man_bits <= 21 and not kernel.needs_subnormal_path
        if quantizer == FLOAT32:
            shortcut = "native"
        elif ordinary and kernel.mode not in ("stochastic", "down"):
            shortcut = "magic" if suits_magic(quantizer) else "odd"
        alike = addend is not None and addend.format == quantizer.format
        return Rounding(kernel, shortcut, shortcut == "magic" and alike and man_bits <= 10)


class Bitwise:
    @staticmethod
    def multiply(x: Array, y: Array, rounder: Rounder, how: Rounding) -> Array:
        # Adding -0 changes no value and no sign.
        exact = multiply_add(to_bits(x), to_bits(y), jnp.int32(SIGN))
        return to_float(rounder.using(how.kernel).round_elements(*exact))

    @staticmethod
    def add(total: Array, x: Array, y: Array | None, rounder: Rounder, how: Rounding) -> Array:
        factor = jnp.int32(ONE) if y is None else to_bits(y)
        downward = how.kernel.mode == "down"
        exact = multiply_add(to_bits(x), factor, to_bits(total), downward=downward)
        return to_float(rounder.using(how.kernel).round_elements(*exact))


class Quick:
    @staticmethod
    def multiply(x: Array, y: Array, rounder: Rounder, how: Rounding) -> Array:
        return _round(x * y, rounder, how)

    @staticmethod
    def add(total: Array, x: Array, y: Array | None, rounder: Rounder, how: Rounding) -> Array:
        term = x if y is None else x * y
        near = total + term
        if how.shortcut != "native" and not how.double_rounding_safe:
            # Knuth's two-sum gives what the addition lost. Rounding to odd keeps that in one bit.
            share = near - total
            lost = (total - (near - share)) + (term - share)
            bits = to_bits(near)
            odd = (bits + ((bits ^ to_bits(lost)) >> 31)) | 1
            near = to_float(jnp.where(jnp.abs(lost) > 0, odd, bits))
        return _round(near, rounder, how)


Arithmetic = type[Bitwise] | type[Quick]


def _round(x: Array, rounder: Rounder, how: Rounding) -> Array:
    if how.shortcut == "native":
        return x
    if how.shortcut == "odd":
        return to_float(rounder.using(how.kernel).round_elements(to_bits(x)))
    return round_by_magic(x, rounder.grid, sign_of=x)


def products_exact(a: Array, b: Array) -> Array:
    """Whether every product is exactly a float32, far from both ends of its range."""

    def survey(x: Array) -> tuple[Array, Array, Array]:
        """The most mantissa bits in use, and the lowest and highest exponent."""
        size = to_bits(x) & MAGNITUDE
        significand = (size & MANTISSA) | IMPLICIT
        last_bit = jnp.min(significand & -significand, initial=IMPLICIT)
        lowest = jnp.min(jnp.where(size == 0, ONE, size), initial=ONE)
        mantissa_bits, low = lax.clz(last_bit) - 8, (lowest >> 23) - 127
        return mantissa_bits, low, (jnp.max(size, initial=0) >> 23) - 127

    (a_bits, a_low, a_high), (b_bits, b_low, b_high) = survey(a), survey(b)
    fits = (a_bits + b_bits <= 22) | (a_bits == 0) | (b_bits == 0)
    above_subnormals = a_low - a_bits + b_low - b_bits >= -100
    below_overflow = (a_high + b_high <= 64) & (jnp.maximum(a_high, b_high) < 128)
    return fits & above_subnormals & below_overflow


@dataclass(frozen=True)
class SequentialScheme(Scheme):
    chunk: int
    total: Rounding
    inner: Rounding
    product: Rounding | None

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        """A look at the operands chooses between the two kinds of arithmetic."""
        x, y = a.elements, b.elements
        start = first_total(a, b, initial)
        if not len(x):
            return start
        # Unseen by XLA, which would take 0 + x for x, though x may be -0.
        start = vary_together(lax.optimization_barrier(start), x, registers.total.descriptor)[0]
        scan = (self if initial is None else self._for_any_addend())._scan
        quick, exact = (functools.partial(scan, kind, x, y, registers) for kind in (Quick, Bitwise))
        if not all(how.shortcut for how in (self.total, self.inner, self.product) if how):
            return exact(jnp.int32(0), start)
        quick_holds = products_exact(x, y) & self._cannot_overflow(x, y, registers, initial)
        if initial is not None:  # its last place must be a normal number, as the products' are
            size = to_bits(initial) & MAGNITUDE
            quick_holds &= ((size == 0) | (size >= (127 - 100 + 23) << 23)).all()
        return once_if(~quick_holds, exact, once_if(quick_holds, quick, start))

    def for_sums(self) -> Scheme:
        """A sum has no products to round."""
        return replace(self._for_any_addend(), product=None)

    def _for_any_addend(self) -> "SequentialScheme":
        """For where not all that is added is in the total's format."""
        total, inner = (r._replace(double_rounding_safe=False) for r in (self.total, self.inner))
        return replace(self, total=total, inner=inner)

    @property
    def growth(self) -> float:
        """Of a term, at most. Each of three roundings may double it."""
        return 8

    def _cannot_overflow(
        self, a: Array, b: Array, registers: Registers, initial: Array | None
    ) -> Array:
        """For the registers that round by magic."""
        a_top, b_top = (jnp.abs(x).max(tuple(range(1, x.ndim)), initial=0) for x in (a, b))
        bound = self.growth * (a_top * b_top + to_float(registers.product.grid.smallest)).sum()
        bound += 0 if initial is None else 2 * jnp.abs(initial).max(initial=0)
        pairs = zip(registers, (self.total, self.inner, self.product), strict=True)
        limits = [r.grid.largest for r, how in pairs if how and how.shortcut == "magic"]
        magic_limit = jnp.int32((127 + 103) << 23)
        return bound < to_float(functools.reduce(jnp.minimum, limits, magic_limit))

    def _scan(
        self, kind: Arithmetic, a: Array, b: Array, registers: Registers, first: Array, start: Array
    ) -> Array:
        """`first` is the zero that `once_if` passes."""
        zeros = vary_together(lax.optimization_barrier(jnp.zeros_like(start)), start)[0]
        chunks = -(-len(a) // self.chunk)

        def add_product(k: Array, total: Array, rounder: Rounder, how: Rounding) -> Array:
            x, y = (lax.dynamic_index_in_dim(each, k, keepdims=False) for each in (a, b))
            if self.product:
                term = kind.multiply(x, y, registers.product.fold(k), self.product)
                return kind.add(total, term, None, rounder.fold(k), how)
            return kind.add(total, x, y, rounder.fold(k), how)

        def sum_of_chunk(i: Array, unroll: int) -> Array:
            begin = i * self.chunk
            end = begin + jnp.minimum(self.chunk, len(a) - begin)
            add = functools.partial(add_product, rounder=registers.inner, how=self.inner)
            if unroll == 1:
                return lax.fori_loop(begin, end, add, zeros)

            def add_if_present(j: Array, part: Array) -> Array:
                return jnp.where(begin + j < end, add(begin + j, part), part)

            steps = np.int32(min(self.chunk, len(a)))  # only a constant length can be unrolled
            return lax.fori_loop(np.int32(0), steps, add_if_present, zeros, unroll=unroll)

        def add_chunk(i: Array, total: Array, unroll: int = 1) -> Array:
            if self.chunk == 1:
                return add_product(i, total, registers.total, self.total)
            part = sum_of_chunk(i, unroll)
            return kind.add(total, part, None, registers.total.fold(i), self.total)

        def one_by_one() -> Array:
            return lax.fori_loop(first, jnp.int32(chunks), add_chunk, start)

        def unrolled() -> Array:
            def step(i: Array, total: Array) -> Array:
                return add_chunk(first + i, total, _FUSED_TERMS)

            together = _FUSED_TERMS if self.chunk == 1 else 1
            return lax.fori_loop(np.int32(0), np.int32(chunks), step, start, unroll=together)

        return lax.platform_dependent(**dict.fromkeys(_LAUNCHING, unrolled), default=one_by_one)

    def empty_chunk(self, zeros: Array) -> Array:
        """A chunk under way is its sum so far."""
        return zeros

    def add_term(
        self, so_far: Progress, term: Array, place: Array, registers: Registers
    ) -> tuple[Progress, Array]:
        total, chunk, promoted = so_far
        if self.chunk > 1:
            term = chunk = Bitwise.add(chunk, term, None, registers.inner, self.inner)
        result = Bitwise.add(total, term, None, registers.total, self.total)
        total = jnp.where(ends_run(place, self.chunk), result, total)
        return Progress(total, chunk, promoted), result
