"""`Scheme`: the kernel of an adder, and what it is given."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gfjax.errors import GfjaxError
from gfjax.rounding.binding import vary_together
from gfjax.rounding.grid import kernel_of
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder, map_rounders
from gfjax.rounding.scale import Scale


class Registers(NamedTuple):
    """What rounds each of an adder's values. Their formats are run-time data."""

    total: Rounder
    inner: Rounder
    product: Rounder


class Factor(NamedTuple):
    """One side of a product. Its arrays have the summed axis first, and the others broadcast."""

    elements: Array  # rounded values; without their scales, where the scheme applies those
    shifts: Array | None = None  # for each element, the exponent of an MX scale
    scales: Array | None = None  # for each element, a scale of any other kind


class Progress(NamedTuple):
    """A running sum, between two terms."""

    total: Array  # of the chunks that are complete
    chunk: Array  # the one under way
    promoted: Array  # what has moved on to a second total


class Scheme(ABC):
    """All about an adder that selects a program. Each kind's is a frozen dataclass."""

    chunk: int  # the number of terms that join the total together

    @property
    def scales(self) -> tuple[Scale | None, ...]:
        """For each operand, the scale that this adder takes apart from the elements."""
        return None, None

    @abstractmethod
    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        """Σ a[k] · b[k] over the first axis, from `initial` or zero."""

    def for_sums(self) -> "Scheme":
        """For a product with ones, which stands for a sum."""
        return self

    def peaks(self) -> "Scheme | None":
        """For telemetry, if the total is an integer: a scheme whose results are `Peaks`."""
        return None

    def empty_chunk(self, zeros: Array) -> Array:
        return jnp.zeros((self.chunk, *zeros.shape), zeros.dtype)

    def add_term(
        self, so_far: Progress, term: Array, place: Array, registers: Registers
    ) -> tuple[Progress, Array]:
        """One step of a running sum, and its result if the sum ended there.

        This holds for any adder that keeps only its float32 total from one chunk to the next.
        """
        chunk = lax.dynamic_update_index_in_dim(so_far.chunk, term, place % self.chunk, 0)
        result = self.dot(Factor(chunk), Factor(jnp.ones_like(chunk)), registers, so_far.total)
        total = jnp.where(ends_run(place, self.chunk), result, so_far.total)
        return Progress(total, chunk, so_far.promoted), result

    def running_totals(
        self, terms: Array, places: Array, starts: Array, registers: Registers
    ) -> Array:
        """The total after each term of several sums, laid end to end along the first axis.

        `places` number each sum's terms from 0. A sum begins at its first term's row of `starts`.
        """

        def step(so_far: Progress, given: tuple[Array, ...]) -> tuple[Progress, Array]:
            number, place, term, start = given
            so_far = Progress(
                jnp.where(place == 0, start, so_far.total),
                jnp.where(place % self.chunk == 0, 0, so_far.chunk),
                jnp.where(place == 0, 0, so_far.promoted),
            )
            own_noise = map_rounders(lambda rounder: rounder.fold(number), registers)
            return self.for_sums().add_term(so_far, term, place, own_noise)

        zeros = jnp.zeros(terms.shape[1:], terms.dtype)
        first = Progress(*vary_together(zeros, self.empty_chunk(zeros), zeros, terms)[:3])
        numbers = jnp.arange(len(terms), dtype=jnp.int32)
        return lax.scan(step, first, (numbers, places, terms, starts))[1]


def first_total(a: Factor, b: Factor, initial: Array | None) -> Array:
    zeros = jnp.zeros(jnp.broadcast_shapes(a.elements.shape[1:], b.elements.shape[1:]), jnp.float32)
    return zeros if initial is None else jnp.broadcast_to(initial, zeros.shape)


def scale_apart(operand: Quantizer) -> Scale | None:
    """Its kind of scale, for an adder that takes the bare elements."""
    if operand.learnable:
        raise GfjaxError(
            f"an integer or aligned adder applies scales after its sum, but {operand} has a scale "
            "that is an array or gets a gradient, which is multiplied in before; use one fixed "
            "number, or scale='channel'"
        )
    return kernel_of(operand).scale


def ends_run(place: Array, length: int) -> Array:
    return place % length == length - 1


def block_length(scale: Scale | None) -> int | None:
    return scale.block[-1] if scale and isinstance(scale.block, tuple) else None


def is_mx(scale: Scale | None) -> bool:
    """Whether it is a power of two for each block, which can move the terms' exponents."""
    return bool(scale and scale.format is None and block_length(scale))
