"""A matmul whose total starts at a given value: D = A · B + C, as a tensor core has it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gfjax.errors import GfjaxError
from gfjax.linalg.dot import dot
from gfjax.linalg.spec import Dot, DotRounders


def dot_from(initial: Array, lhs: Array, rhs: Array, rounders: DotRounders, spec: Dot) -> Array:
    """`dot`, with `initial` as the total's first value. That is not rounded beforehand."""
    shape = spec.shape(spec.out, lhs.shape, rhs.shape)
    try:
        initial = jnp.broadcast_to(initial, shape)
    except ValueError:
        raise GfjaxError(
            f"initial has shape {initial.shape}, which does not broadcast to the result's {shape}"
        ) from None
    if rounders.adder is None:
        return initial + dot(lhs, rhs, rounders, spec)
    if initial.dtype != jnp.float32:
        raise GfjaxError(
            "an accumulator starts at a float32; convert with initial.astype('float32')"
        )
    return _accumulated(spec, initial, lhs, rhs, rounders)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _accumulated(spec: Dot, initial: Array, lhs: Array, rhs: Array, rounders: DotRounders) -> Array:
    return dot(lhs, rhs, rounders._replace(initial=initial), spec)


@functools.partial(_accumulated.defjvp, symbolic_zeros=True)
def _jvp(spec: Dot, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The derivative of `initial + dot(...)`, whose backward matmuls start at zero."""
    leaves, structure = jax.tree.flatten(primals)
    dots = jax.tree.leaves(tangents)
    active = [i for i, each in enumerate(dots) if type(each) is not SymbolicZero]

    def plain(*changed: Array) -> Array:
        given = dict(enumerate(leaves)) | dict(zip(active, changed, strict=True))
        initial, *rest = jax.tree.unflatten(structure, given.values())
        return initial + dot(rest[0], rest[1], rest[2], spec)

    tangent = jax.jvp(plain, [leaves[i] for i in active], [dots[i] for i in active])[1]
    return _accumulated(spec, *primals), tangent
