"""The adder that takes one term at a time, and rounds after each, perhaps in chunks."""

import functools
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.arithmetic import Arithmetic, Exact, Quick, Rounding, products_exact
from gfjax.adders.scheme import Factor, Progress, Registers, Scheme, ends_run
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import once_if, vary_together
from gfjax.rounding.bits import MAGNITUDE, to_bits, to_float
from gfjax.rounding.quantizer import Quantizer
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


@dataclass(frozen=True)
class SequentialScheme(Scheme):
    chunk: int
    total: Rounding
    inner: Rounding
    product: Rounding | None

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        """A look at the operands chooses between the two kinds of arithmetic."""
        x, y = a.elements, b.elements
        zeros = jnp.zeros(jnp.broadcast_shapes(x.shape[1:], y.shape[1:]), jnp.float32)
        start = zeros if initial is None else jnp.broadcast_to(initial, zeros.shape)
        if not len(x):
            return start
        # Unseen by XLA, which would take 0 + x for x, though x may be -0.
        start = vary_together(lax.optimization_barrier(start), x, registers.total.descriptor)[0]
        scan = (self if initial is None else self._for_any_addend())._scan
        quick, exact = (functools.partial(scan, kind, x, y, registers) for kind in (Quick, Exact))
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

    def _cannot_overflow(
        self, a: Array, b: Array, registers: Registers, initial: Array | None
    ) -> Array:
        """For the registers that round by magic. Each of three roundings at most doubles a term."""
        a_top, b_top = (jnp.abs(x).max(tuple(range(1, x.ndim)), initial=0) for x in (a, b))
        bound = 8 * (a_top * b_top + to_float(registers.product.grid.smallest)).sum()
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
            term = chunk = Exact.add(chunk, term, None, registers.inner, self.inner)
        result = Exact.add(total, term, None, registers.total, self.total)
        total = jnp.where(ends_run(place, self.chunk), result, total)
        return Progress(total, chunk, promoted), result
