"""The random Hadamard transform, which spreads an outlier over its neighbours before rounding."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.rounding.blocks import Axes, Blocks


@functools.cache
def matrix(size: int) -> np.ndarray:
    """diag(signs) · H / √size, with Sylvester's H. The signs are fixed, as they are on hardware."""
    index = np.arange(size)
    parity = np.bitwise_count(index[:, None] & index) + np.random.PCG64(0).random_raw((size, 1))
    return np.where(parity % 2, -1, 1) / math.sqrt(size)


def rotate(x: jax.Array, size: int, axis: int, *, back: bool = False) -> jax.Array:
    """Turns each run of `size` elements along an axis, whose length must be a multiple of it."""
    blocks = Blocks(x.shape, (size,), Axes((axis,), ()))
    turn = (matrix(size).T if back else matrix(size)).astype(x.dtype)
    turned = jnp.tensordot(
        blocks.split(x), turn, (blocks.within, (0,)), precision=lax.Precision.HIGHEST
    )
    return blocks.join(jnp.moveaxis(turned, -1, blocks.within[0]))


def pad_to_multiple(x: jax.Array, size: int, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, -n % size * (i == axis)) for i, n in enumerate(x.shape)])
