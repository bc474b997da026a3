"""A complex matmul or convolution as one real one, so that every role of a matmul reaches it.

One operand's a + bi becomes the pair (a, b). The other's c + di becomes the rows (c, -d) and
(d, c), which give the two parts of the result. So each term of the sum becomes two, in that order.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.transform.jaxprs import dtype_of

COMPLEX_PRODUCTS = ("dot_general", "conv_general_dilated")


def as_real_product(eqn: JaxprEqn, doubled: int) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`doubled` is the side of the operand that becomes two rows."""
    dtype = dtype_of(eqn.outvars[0].aval)
    multiply = _matmul if eqn.primitive.name == "dot_general" else _convolution

    def function(*operands: jax.Array) -> jax.Array:
        lhs, rhs = (
            _rows(x.astype(dtype)) if side == doubled else _pair(x.astype(dtype))
            for side, x in enumerate(operands)
        )
        return lax.complex(*multiply(eqn, lhs, rhs, doubled))

    return function


def _pair(x: jax.Array) -> jax.Array:
    return jnp.stack([x.real, x.imag], -1)


def _rows(x: jax.Array) -> jax.Array:
    """[..., row, pair]. The copies are a broadcast, so an adder joins their gradients."""
    first, second = jnp.unstack(jnp.broadcast_to(x[..., None], (*x.shape, 2)), axis=-1)
    return jnp.stack([_pair(first.conj()), jnp.flip(_pair(second), -1)], -2)


def _matmul(eqn: JaxprEqn, lhs: jax.Array, rhs: jax.Array, doubled: int) -> tuple[jax.Array, ...]:
    (left, right), batch = eqn.params["dimension_numbers"]
    summed = (*left, lhs.ndim - 1), (*right, rhs.ndim - 1)
    y = lax.dot_general(lhs, rhs, (summed, batch), eqn.params["precision"])
    return jnp.unstack(y, axis=-1 if doubled else lhs.ndim - len(summed[0]) - 1)


def _convolution(
    eqn: JaxprEqn, lhs: jax.Array, rhs: jax.Array, doubled: int
) -> tuple[jax.Array, ...]:
    """Pairs lie along the channels, and rows along the batch or the result's features."""
    numbers, operands = eqn.params["dimension_numbers"], [lhs, rhs]
    for side, (own, channels, *_) in enumerate(numbers[:2]):
        operands[side] = _interleaved(operands[side], channels)
        if side == doubled:
            operands[side] = _interleaved(operands[side], own)
    y = eqn.primitive.bind(*operands, **{**eqn.params, "preferred_element_type": None})
    return tuple(lax.slice_in_dim(y, part, None, 2, numbers.out_spec[doubled]) for part in (0, 1))


def _interleaved(x: jax.Array, axis: int) -> jax.Array:
    """Merges the last axis into another."""
    return lax.collapse(jnp.moveaxis(x, -1, axis + 1), axis, axis + 2)
