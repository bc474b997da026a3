"""Searched scales: for each block, the one of a fixed list that has the least squared error.

Arrays come split into blocks, and whatever a block shares broadcasts against them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.rounding.bits import to_bits, to_float
from gfjax.rounding.scale import Scale
from gfjax.rounding.scaling import Ranges

# What a searched scale multiplies amax by. The ordinary scale is tried first.
_FACTORS = np.array([1, 0.2, 0.3, 0.4, *(n / 20 for n in range(10, 31) if n != 20)], np.float32)
_POWERS_OF_TWO = np.array([1, 0.25, 0.5, 2], np.float32)
_CLEARLY_LESS = 1 - 2.0**-14  # so that the rounding of a sum of errors decides nothing
_LEAST_AMAX = 2.0**-90  # smaller errors might be flushed to zero


def best_factors(
    x: Array,
    ranges: Ranges,
    within: tuple[int, ...],
    scale: Scale,
    rounded: Callable[[Array, Ranges], Array],
) -> Array:
    """What to multiply each block's range by. NaN stands for no element."""
    amax = to_float(ranges.amax)
    unit = 1 / jnp.minimum(amax, 2.0**100)

    def keep_better(best: tuple[Array, Array], factor: Array) -> tuple[Any, None]:
        def opaque(y: Array) -> Array:
            """y, which XLA will neither work on before the loop nor merge into a multiply-add."""
            return to_float(to_bits(y) ^ (to_bits(factor) >> 31))

        given = opaque(x)
        lost = opaque(rounded(given, ranges.times(factor))) - given
        error = jnp.square(jnp.where(jnp.isnan(given), 0, lost) * unit).sum(within, keepdims=True)
        is_better = (factor == 1) | ((error < best[1] * _CLEARLY_LESS) & (amax > _LEAST_AMAX))
        return (jnp.where(is_better, factor, best[0]), jnp.where(is_better, error, best[1])), None

    factors = _FACTORS if scale.format else _POWERS_OF_TWO
    return lax.scan(keep_better, (amax, amax), jnp.asarray(factors))[0][0]
