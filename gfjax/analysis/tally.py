"""What telemetry measures of one array, as a vector that adds up over arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.rounding import Rounder
from gfjax.rounding.bits import INF, MAGNITUDE, to_bits
from gfjax.rounding.blocks import Axes
from gfjax.rounding.counters import events

SHARES = ("overflow", "underflow", "subnormal", "nonfinite")
LOWEST_EXPONENT = -127  # of the histogram's first bin, which holds float32's subnormal numbers
_BINS = 255
# Squares leave float32's range, so energies are kept at three scales.
_SCALES = np.float32([2.0**-72, 1, 2.0**72])
_ENERGY, _HISTOGRAM = 1 + len(SHARES), 1 + len(SHARES) + 2 * len(_SCALES)
SIZE = _HISTOGRAM + _BINS


def tally(x: jax.Array, rounder: Rounder, axes: Axes | None) -> jax.Array:
    x = x.astype(jnp.float32)
    found, rounded = events(x, rounder, axes), rounder.apply(x, axes)
    finite = to_bits(x) & MAGNITUDE < INF
    masks = (found.overflow, found.underflow, found.subnormal, ~jnp.isfinite(rounded))
    # One scatter counts everything: each element falls in the bin of its exponent and its events.
    pattern = sum(mask.astype(jnp.int32) << i for i, mask in enumerate(masks))
    exponent = jnp.where(found.size == 0, _BINS, found.size >> 23)
    table = (
        jnp.zeros(16 * 256, jnp.int32)
        .at[(pattern * 256 + exponent).ravel()]
        .add(1, mode="promise_in_bounds")
    )
    table = table.reshape(16, 256).astype(jnp.float32)
    has_event = np.float32([[1] * 16, *([each >> i & 1 for each in range(16)] for i in range(4))])
    counts = (has_event * table.sum(1)[None]).sum(1)

    error = jnp.where(jnp.isfinite(rounded), rounded - x, jnp.inf)
    both = jnp.where(finite.ravel()[None], jnp.stack([x.ravel(), error.ravel()]), 0)
    top = jnp.abs(both[0]).max(initial=2.0**-100)
    relative = jnp.square(both / top).sum(1)
    energies = relative[:, None] * jnp.square(top * _SCALES)[None]
    return jnp.concatenate([counts, energies.ravel(), table.sum(0)[:_BINS]])


def read(vector: Any) -> dict[str, Any]:
    """Counts, shares, the signal-to-noise ratio and the histogram. It may be traced."""
    xp = np if isinstance(vector, np.ndarray) else jnp
    count, facts = vector[0], {}
    for i, name in enumerate(SHARES, 1):
        facts |= {name: vector[i], f"{name}_share": vector[i] / xp.maximum(count, 1)}
    signal, noise = vector[_ENERGY:_HISTOGRAM].reshape(2, -1)
    scale = xp.maximum((signal < 2.0**100).sum() - 1, 0)  # the largest that has not overflowed
    with np.errstate(all="ignore"):
        ratio = 10 * (xp.log10(signal[scale]) - xp.log10(noise[scale]))
    sqnr_db = xp.where(noise[scale] == 0, xp.inf, ratio)
    return {"count": count, **facts, "sqnr_db": sqnr_db, "exponents": vector[_HISTOGRAM:]}
