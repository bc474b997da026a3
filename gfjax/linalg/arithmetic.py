"""An accumulator's steps, which the scan and the tiled kernel share.

There are two kinds of arithmetic with the same results. `Exact` is integer code for any operands.
`Quick` uses float32's own, and holds only where every product is a float32 and no sum can
overflow, or leave float32's normal range. It avoids double rounding by first rounding to odd:
see Boldo and Melquiond, 2008, IEEE Transactions on Computers 57(4).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.adders.adder import Join, Register, Scheme
from gfjax.rounding.bits import ONE, SIGN, multiply_add, to_bits, to_float
from gfjax.rounding.grid import Grid, Kernel
from gfjax.rounding.kernel import round_by_magic


class Rounds(Protocol):
    """What the steps need of a `Rounder`."""

    @property
    def grid(self) -> Grid: ...
    def fold(self, number: ArrayLike) -> Self: ...
    def using(self, kernel: Kernel) -> Self: ...
    def round_elements(self, bits: jax.Array, tail: jax.Array | None = None) -> jax.Array: ...


class Summation(NamedTuple):
    """A sum of `length` products, whose terms join the total in runs of `scheme.chunk`."""

    arithmetic: "Arithmetic"
    scheme: Scheme
    factors: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # of term k
    length: int
    zeros: jax.Array
    total: Rounds
    inner: Rounds
    product: Rounds
    unroll: int = 1  # terms in each turn of a loop

    def add_run(self, i: jax.Array, total: jax.Array) -> jax.Array:
        """The body of a loop over the runs."""
        return JOINS[self.scheme.join](self, i, total)

    def add_term(self, k: jax.Array, total: jax.Array, q: Rounds, register: Register) -> jax.Array:
        x, y = self.factors(k)
        if self.scheme.product:
            term = self.arithmetic.multiply(x, y, self.product.fold(k), self.scheme.product)
            return self.arithmetic.add(total, term, None, q.fold(k), register)
        return self.arithmetic.add(total, x, y, q.fold(k), register)


def _term_by_term(terms: Summation, i: jax.Array, total: jax.Array) -> jax.Array:
    """A run is one term, which joins the total with one rounding."""
    return terms.add_term(i, total, terms.total, terms.scheme.total)


def _partial_sum(terms: Summation, i: jax.Array, total: jax.Array) -> jax.Array:
    """The run is summed from zero in the inner format, and that sum joins the total."""
    scheme = terms.scheme
    start = i * scheme.chunk
    end = start + jnp.minimum(scheme.chunk, terms.length - start)
    add_term = functools.partial(terms.add_term, q=terms.inner, register=scheme.inner)

    def add_if_present(j: jax.Array, part: jax.Array) -> jax.Array:
        return jnp.where(start + j < end, add_term(start + j, part), part)

    if terms.unroll == 1:
        part = lax.fori_loop(start, end, add_term, terms.zeros)
    else:  # which takes a loop of constant length
        steps = np.int32(min(scheme.chunk, terms.length))
        part = lax.fori_loop(np.int32(0), steps, add_if_present, terms.zeros, unroll=terms.unroll)
    return terms.arithmetic.add(total, part, None, terms.total.fold(i), scheme.total)


JOINS: dict[Join, Callable[[Summation, jax.Array, jax.Array], jax.Array]] = {
    "term_by_term": _term_by_term,
    "partial_sum": _partial_sum,
}


class Exact:
    @staticmethod
    def multiply(x: jax.Array, y: jax.Array, rounder: Rounds, register: Register) -> jax.Array:
        # Adding -0 changes no value and no sign.
        exact = multiply_add(to_bits(x), to_bits(y), jnp.int32(SIGN))
        return to_float(rounder.using(register.kernel).round_elements(*exact))

    @staticmethod
    def add(
        total: jax.Array, x: jax.Array, y: jax.Array | None, rounder: Rounds, register: Register
    ) -> jax.Array:
        factor = jnp.int32(ONE) if y is None else to_bits(y)
        downward = register.kernel.mode == "down"
        exact = multiply_add(to_bits(x), factor, to_bits(total), downward=downward)
        return to_float(rounder.using(register.kernel).round_elements(*exact))


class Quick:
    @staticmethod
    def multiply(x: jax.Array, y: jax.Array, rounder: Rounds, register: Register) -> jax.Array:
        return _round(x * y, rounder, register)

    @staticmethod
    def add(
        total: jax.Array, x: jax.Array, y: jax.Array | None, rounder: Rounds, register: Register
    ) -> jax.Array:
        term = x if y is None else x * y
        near = total + term
        if register.shortcut != "native" and not register.double_rounding_safe:
            # Knuth's two-sum gives what the addition lost. Rounding to odd keeps that in one bit.
            share = near - total
            lost = (total - (near - share)) + (term - share)
            bits = to_bits(near)
            odd = (bits + ((bits ^ to_bits(lost)) >> 31)) | 1
            near = to_float(jnp.where(jnp.abs(lost) > 0, odd, bits))
        return _round(near, rounder, register)


Arithmetic = type[Exact] | type[Quick]


def _round(x: jax.Array, rounder: Rounds, register: Register) -> jax.Array:
    if register.shortcut == "native":
        return x
    if register.shortcut == "odd":
        return to_float(rounder.using(register.kernel).round_elements(to_bits(x)))
    return round_by_magic(x, rounder.grid, sign_of=x)
