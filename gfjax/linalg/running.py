"""Running sums in an accumulator: the total after each term, as `sum` would give it there."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gfjax.adders.adder import Adder, Scheme
from gfjax.adders.alignment import Alignment
from gfjax.linalg.aligned import Factor, aligned_sum, float32_sum
from gfjax.linalg.arithmetic import Exact
from gfjax.rounding.binding import vary_together

# The total of the chunks that are complete, the chunk under way, and what has been promoted.
Registers = tuple[Array, Array, Array]


def running_totals(
    terms: Array, places: Array, starts: Array, adder: Adder, scheme: Scheme | Alignment
) -> Array:
    """Several sums, laid end to end along the first axis.

    `places` number the terms of each sum from 0. A sum begins at its first term's row of `starts`.
    """
    is_aligned = isinstance(scheme, Alignment)
    add = functools.partial(_add_aligned if is_aligned else _add_rounded, adder, scheme)
    zeros = jnp.zeros(terms.shape[1:], terms.dtype)
    empty = jnp.zeros((scheme.chunk, *zeros.shape), terms.dtype) if is_aligned else zeros

    def step(registers: Registers, given: tuple[Array, ...]) -> tuple[Registers, Array]:
        number, place, term, start = given
        total, chunk, promoted = registers
        total = jnp.where(place == 0, start, total)
        chunk = jnp.where(place % scheme.chunk == 0, 0, chunk)
        promoted = jnp.where(place == 0, 0, promoted)
        return add((total, chunk, promoted), term, place, number)

    first = tuple(vary_together(zeros, empty, zeros, terms)[:3])
    numbers = jnp.arange(len(terms), dtype=jnp.int32)
    return lax.scan(step, first, (numbers, places, terms, starts))[1]  # type: ignore[arg-type]


def _add_rounded(
    adder: Adder, scheme: Scheme, registers: Registers, term: Array, place: Array, number: Array
) -> tuple[Registers, Array]:
    total, chunk, promoted = registers
    if scheme.chunk > 1:
        term = chunk = Exact.add(chunk, term, None, adder.inner.fold(number), scheme.inner)
    result = Exact.add(total, term, None, adder.total.fold(number), scheme.total)
    return (jnp.where(_ends(place, scheme.chunk), result, total), chunk, promoted), result


def _add_aligned(
    adder: Adder, how: Alignment, registers: Registers, term: Array, place: Array, number: Array
) -> tuple[Registers, Array]:
    total, chunk, promoted = registers
    chunk = lax.dynamic_update_index_in_dim(chunk, term, place % how.chunk, 0)
    factors = Factor(chunk, None, None), Factor(jnp.ones_like(chunk), None, None)
    result = aligned_sum(*factors, how._replace(promote=None), adder.total.fold(number), total)
    total = jnp.where(_ends(place, how.chunk), result, total)
    if not how.promote:
        return (total, chunk, promoted), result
    result, moves = float32_sum(promoted, result), _ends(place, how.promote)
    return (jnp.where(moves, 0, total), chunk, jnp.where(moves, result, promoted)), result


def _ends(place: Array, length: int) -> Array:
    return place % length == length - 1
