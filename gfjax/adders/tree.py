"""The adder that sums each chunk in pairs, then those sums in pairs, and so on."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.accumulator import Settings
from gfjax.adders.float64 import add_to_odd, in_float64, narrow, round_to_float32
from gfjax.adders.scheme import Progress, Registers, Scheme, ends_run
from gfjax.adders.sequential import Arithmetic, Quick, Rounding, Sequential, SequentialScheme
from gfjax.errors import GfjaxError
from gfjax.rounding.binding import vary_together
from gfjax.rounding.bits import split_float64, to_float, widen_to_float64
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder

_UNROLLED = 4  # terms; each level above these is a loop over its two halves


class TreeAdder(Sequential):
    """Each sum in a chunk is rounded to `inner`. An odd one out moves up a level, unrounded."""

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return bool(settings["tree"])

    def check(self) -> None:
        super().check()
        if self.chunk == 1:
            raise GfjaxError("a tree adds the terms of a chunk in pairs; add one, as in chunk=4")

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        return TreeScheme(
            self.chunk,
            Rounding.of(self.format, addend=None),
            Rounding.of(self.inner, addend=self.product),
            Rounding.of(self.product, addend=None) if self.product else None,
        )


class Wide:
    """Arithmetic for any operands, like `Quick`'s, but in float64."""

    @staticmethod
    def multiply(x: Array, y: Array, rounder: Rounder, how: Rounding) -> Array:
        return _round(x * y, rounder, how)

    @staticmethod
    def add(total: Array, x: Array, y: None, rounder: Rounder, how: Rounding) -> Array:
        exact = add_to_odd(total, x)
        if how.kernel.mode == "down":  # terms that cancel give -0
            exact = jnp.where((exact == 0) & (jnp.signbit(total) | jnp.signbit(x)), -0.0, exact)
        return _round(exact, rounder, how)


def _round(x: Array, rounder: Rounder, how: Rounding) -> Array:
    if how.shortcut == "native":
        return round_to_float32(x)
    return widen_to_float64(to_float(rounder.using(how.kernel).round_elements(*split_float64(x))))


@dataclass(frozen=True)
class TreeScheme(SequentialScheme):
    @property
    def growth(self) -> float:
        """Each level of the tree adds at most a quarter."""
        return super().growth * 1.25 ** (self.chunk - 1).bit_length()

    def _scan(
        self, kind: Arithmetic, a: Array, b: Array, registers: Registers, first: Array, start: Array
    ) -> Array:
        def add_chunks(kind: Any, total: Array, a: Array, b: Array, *given: Any) -> Array:
            registers, first = given
            length = min(self.chunk, len(a))

            def add_chunk(i: Array, total: Array) -> Array:
                begin = (first + i) * length
                count = jnp.minimum(length, len(a) - begin) if len(a) % length else length
                part = replace(self, chunk=length)._tree(kind, a, b, begin, count, registers)
                return kind.add(total, part, None, registers.total.fold(i), self.total)

            return lax.fori_loop(np.int32(0), np.int32(-(-len(a) // length)), add_chunk, total)

        def in_wide(start: Array, a: Array, b: Array, *given: Any) -> Array:
            return narrow(add_chunks(Wide, *map(widen_to_float64, (start, a, b)), *given))

        if kind is Quick:
            return add_chunks(Quick, start, a, b, registers, first)
        return in_float64(in_wide, start, a, b, registers, first)

    def _tree(
        self, kind: Any, a: Array, b: Array, begin: Any, count: Any, registers: Registers
    ) -> Array:
        """The sum of `count` terms from `begin` on, which are at most a chunk."""

        def node(place: Any, size: int) -> Array:
            if size == 1:
                x, y = (lax.dynamic_index_in_dim(v, begin + place, keepdims=False) for v in (a, b))
                if self.product:
                    return kind.multiply(x, y, registers.product.fold(begin + place), self.product)
                return x * y
            half = size // 2

            def join(left: Array, right: Array) -> Array:
                added = kind.add(left, right, None, registers.inner, self.inner)
                return added if is_whole else jnp.where(place + half < count, added, left)

            def add_half(j: Array, left: Array) -> Array:
                own = node(place + j * half, half)
                return jnp.where(j == 0, own, join(left, own))

            if size <= _UNROLLED:
                return join(node(place, half), node(place + half, half))
            return lax.fori_loop(np.int32(0), np.int32(2), add_half, zeros)

        size = 1 << (self.chunk - 1).bit_length()
        is_whole = isinstance(count, int) and count == size
        zeros = jnp.zeros(jnp.broadcast_shapes(a.shape[1:], b.shape[1:]), a.dtype)
        zeros = vary_together(zeros, a, b)[0]
        return node(0, size)

    def empty_chunk(self, zeros: Array) -> Array:
        """A chunk under way is its terms."""
        return Scheme.empty_chunk(self, zeros)

    def add_term(
        self, so_far: Progress, term: Array, place: Array, registers: Registers
    ) -> tuple[Progress, Array]:
        chunk = lax.dynamic_update_index_in_dim(so_far.chunk, term, place % self.chunk, 0)
        count = place % self.chunk + 1
        result = in_float64(self._add_terms, so_far.total, chunk, count, registers)
        total = jnp.where(ends_run(place, self.chunk), result, so_far.total)
        return Progress(total, chunk, so_far.promoted), result

    def _add_terms(self, total: Array, terms: Array, count: Array, registers: Registers) -> Array:
        total, terms = widen_to_float64(total), widen_to_float64(terms)
        part = self._tree(Wide, terms, jnp.ones_like(terms), 0, count, registers)
        return narrow(Wide.add(total, part, None, registers.total, self.total))
