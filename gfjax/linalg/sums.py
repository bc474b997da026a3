"""Reductions with an accumulator, as products with ones.

A broadcast is a sum's transpose, so the two come together: each is the other's backward pass.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gfjax.linalg.dot import dot
from gfjax.linalg.spec import Dot, DotRounders
from gfjax.policy.adder import Adder


def sum_over(x: jax.Array, axes: Sequence[int], adder: Adder) -> jax.Array:
    """The sum over these axes, with the terms in row-major order."""
    labels, summed = tuple(range(x.ndim)), tuple(sorted(axes))
    kept = tuple(label for label in labels if label not in summed)
    ones = jnp.ones([x.shape[axis] for axis in summed], x.dtype)
    return dot(x, ones, DotRounders(adder=adder), Dot(labels, summed, kept, ones=True))


def stretch(x: jax.Array, shape: Sequence[int], adder: Adder | None) -> jax.Array:
    """Broadcasts x to a shape. The adder sums the cotangent."""
    x = lax.expand_dims(x, range(len(shape) - x.ndim))
    new = tuple(axis for axis, size in enumerate(shape) if x.shape[axis] != size)
    if adder is None or not new:
        return jnp.broadcast_to(x, shape)
    labels = tuple(range(len(shape)))
    kept = tuple(label for label in labels if label not in new)
    ones = jnp.ones([shape[axis] for axis in new], x.dtype)
    return dot(
        lax.squeeze(x, new), ones, DotRounders(adder=adder), Dot(kept, new, labels, ones=True)
    )
