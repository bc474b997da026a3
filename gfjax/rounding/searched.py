"""Searched scales: for each block, the one of a fixed list that has the least squared error."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.rounding.bits import to_float
from gfjax.rounding.blocks import Blocks
from gfjax.rounding.scale import Scale
from gfjax.rounding.scaling import Scales

# What amax is multiplied by. The ordinary scale is tried first.
FACTORS = np.array([0.2, 0.3, 0.4, *(n / 20 for n in range(10, 31) if n != 20)], np.float32)
POWERS_OF_TWO = np.array([0.25, 0.5, 2], np.float32)
_CLEARLY_LESS = 1 - 2.0**-14  # so that the rounding of a sum of errors decides nothing
_LEAST_AMAX = 2.0**-90  # smaller errors might be flushed to zero


def search_scales(
    bits: jax.Array,
    blocks: Blocks,
    amax: jax.Array,
    scales_at: Callable[[jax.Array | None], Scales],
    rounded: Callable[[Scales], jax.Array],
    scale: Scale,
) -> Scales:
    """`scales_at` gives the scales for a multiple of amax, and the ordinary ones for None."""

    def error(scales: Scales) -> jax.Array:
        lost = blocks.split(to_float(rounded(scales)) - to_float(bits)) * (
            1 / jnp.minimum(to_float(amax), 2.0**100)
        )
        return jnp.square(lost).sum(blocks.within, keepdims=True)

    def keep_better(best: tuple[Scales, jax.Array], factor: jax.Array) -> tuple[object, None]:
        scales = scales_at(factor)
        own = error(scales)
        better = (own < best[1] * _CLEARLY_LESS) & (to_float(amax) > _LEAST_AMAX)

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(better, new, old) if jnp.ndim(old) == better.ndim else old

        return jax.tree.map(choose, (scales, own), best), None

    ordinary, factors = scales_at(None), FACTORS if scale.format else POWERS_OF_TWO
    return lax.scan(keep_better, (ordinary, error(ordinary)), factors)[0][0]  # type: ignore[arg-type]
