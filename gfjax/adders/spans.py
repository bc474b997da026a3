"""`SpanScheme`: sums of bare elements in float64, which are scaled and added up in float32."""

import functools
from abc import abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gfjax.adders.float64 import in_float64, narrow, power_of_two, round_to_float32
from gfjax.adders.loops import fold_chunks
from gfjax.adders.scheme import Factor, Registers, Scheme, first_total
from gfjax.rounding.bits import widen_to_float64
from gfjax.rounding.scale import Scale


@dataclass(frozen=True)
class SpanScheme(Scheme):
    chunk: int
    span: int | None  # the terms after which the total moves on to a float32 total
    operand_scales: tuple[Scale | None, Scale | None]

    @property
    def scales(self) -> tuple[Scale | None, ...]:
        return self.operand_scales

    @abstractmethod
    def add_span(self, total: Array, a: Array, b: Array) -> Array:
        """The float64 total after these float32 elements. Its value is a float32."""

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        start = first_total(a, b, initial)
        if not (len(a.elements) and start.size):
            return start
        return in_float64(functools.partial(self._dot, initial is not None), start, a, b)

    def _dot(self, has_initial: bool, start: Array, a: Factor, b: Factor) -> Array:
        def scaled_sum(total: Array, a: Factor, b: Factor) -> Array:
            return _scaled(self.add_span(total, a.elements, b.elements), a, b)

        def promote(totals: tuple[Array, Array], a: Factor, b: Factor) -> tuple[Array, Array]:
            return round_to_float32(totals[0] + scaled_sum(totals[1], a, b)), zeros

        start = widen_to_float64(start)
        zeros = lax.optimization_barrier(jnp.zeros_like(start))  # XLA would take 0 + -0 for -0
        # A total of bare elements is in other units than `initial`, which then waits in float32.
        totals = (start, zeros) if any(self.scales) else (zeros, start)
        if self.span:
            span = min(self.span, len(a.elements))
            return narrow(fold_chunks(promote, totals, a, b, span)[0])
        if has_initial and any(self.scales):
            return narrow(promote(totals, a, b)[0])
        return narrow(scaled_sum(totals[1], a, b))


def _scaled(total: Array, a: Factor, b: Factor) -> Array:
    """By the scales of the span's first term. Each multiplication is float32's."""
    factors = [widen_to_float64(each.scales[0]) for each in (a, b) if each.scales is not None]
    if len(factors) == 2:
        factors = [round_to_float32(factors[0] * factors[1])]
    factors += [power_of_two(each.shifts[0]) for each in (a, b) if each.shifts is not None]
    return round_to_float32(functools.reduce(jnp.multiply, factors, total)) if factors else total
