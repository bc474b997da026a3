"""Noise for stochastic rounding: a hash of a seed and each element's row-major index.

It is several times cheaper than Threefry, fuses into the rounding, and cannot depend on how an
array is sharded. The multipliers are those of Chris Wellons's `lowbias32`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


def noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Uniform uint32 noise from two uint32 seed words. The high bits are the best."""
    x = _countdown(shape) ^ seed[0]
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D) + seed[1]
    return (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)


def fold_seed(word: jax.Array, number: ArrayLike) -> jax.Array:
    """A uint32 seed word that is unrelated to this one, and to that of any other number."""
    return scramble(scramble(word) + jnp.uint32(number))


def scramble(x: jax.Array) -> jax.Array:
    """A one-to-one hash of uint32 words."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _countdown(shape: tuple[int, ...]) -> jax.Array:
    """The row-major index counted from the end, modulo 2^32.

    Counted from the start it would also be the loop's address, and the CPU backend would then
    build it one lane at a time, at twice the cost of the whole rounding. A reshape costs more yet.
    """
    index = jnp.zeros((1,) * len(shape), jnp.uint32)
    for axis, size in enumerate(shape):
        down = lax.rev(lax.iota(jnp.uint32, size), (0,))
        placed = lax.expand_dims(down, [other for other in range(len(shape)) if other != axis])
        index = index * jnp.asarray(size).astype(jnp.uint32) + placed
    return index
