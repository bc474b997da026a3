"""The rounding kernels for formats that list their values. Arrays come as float32 bits."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.formats.tables import Table
from gfjax.formats.tapered import Posit
from gfjax.rounding.bits import INF, MAGNITUDE, NAN, ONE, SIGN, split_float64, to_float, unsigned

_FEW = 32  # up to so many values, comparing with each beats a binary search


def round_to_table(
    bits: Array, tail: Array | None, table: Table, mode: str, noise: Array | None
) -> Array:
    if mode == "stochastic":
        assert noise is not None
        below, above = (_look_up(bits, tail, table, each) for each in ("down", "up"))
        x, low, high = (to_float(each) / 2 for each in (bits, below, above))  # so none overflows
        draw = (noise >> 8).astype(jnp.float32) * 2.0**-24
        rounded = jnp.where(draw * (high - low) < x - low, above, below)
    elif isinstance(table, Posit) and mode == "nearest_even":
        sticky = bits if tail is None else bits | (tail != 0).astype(jnp.int32)
        rounded = _round_posit(sticky, table)
    else:
        rounded = _look_up(bits, tail, table, mode)
    last_number = INF if table.nan_code is None else INF - 1
    return jnp.where(bits & MAGNITUDE > last_number, NAN, rounded)


def _round_posit(bits: Array, posit: Posit) -> Array:
    """Below its regime, a posit's code has the same bits as a float32 with no bias."""
    width, below = posit.width, 23 + posit.exp_bits
    reach = (width - 2) << below
    unbiased = jnp.clip((bits & MAGNITUDE) - ONE, -reach, reach)
    regime = unbiased >> below
    kept = jnp.maximum(width - 3 - (regime ^ (regime >> 31)), 0)
    dropped = lax.shift_right_logical(jnp.int32(2**below - 1), kept)
    # With no bit kept, the code ends in the bit that closes the regime.
    odd = jnp.where(kept > 0, unbiased >> (below - kept), unbiased >> 31) & 1
    rounded = ((unbiased + (dropped >> 1) + odd) & ~dropped) + ONE
    return jnp.where(bits & MAGNITUDE == 0, 0, rounded | (bits & SIGN))


def _look_up(bits: Array, tail: Array | None, table: Table, mode: str) -> Array:
    values = table.values.view(np.int32)
    if len(values) > _FEW:
        return jnp.asarray(values)[index_in(bits, tail, table, mode)]
    place, rounded = _place(bits, tail), jnp.full_like(bits, values[0])
    for value, *limit in zip(values[1:], *_limits(table, mode), strict=True):
        rounded = jnp.where(_exceeds(*place, *limit), value, rounded)
    return rounded


def index_in(bits: Array, tail: Array | None, table: Table, mode: str = "down") -> Array:
    """Of the value that each element rounds to."""
    place, index = _place(bits, tail), jnp.zeros_like(bits)
    steps = (len(table.values) - 1).bit_length()
    spare = 2**steps - len(table.values)
    limits = [
        jnp.asarray(np.pad(each, (0, spare), constant_values=MAGNITUDE))
        for each in _limits(table, mode)
    ]
    for step in 1 << np.arange(steps, dtype=np.int32)[::-1]:
        limit = (each.at[index + step - 1].get(mode="promise_in_bounds") for each in limits)
        index += jnp.where(_exceeds(*place, *limit), step, 0)
    return index


def _place(bits: Array, tail: Array | None) -> tuple[Array, Array | None]:
    """A signed 64-bit integer that grows with the value, as its two halves."""
    size, negative = bits & MAGNITUDE, bits < 0
    if tail is None:
        return jnp.where(negative, -size, size), None
    high = jnp.where(negative, -size - (tail != 0).astype(jnp.int32), size)
    return high, jnp.where(negative, -tail, tail)


def _exceeds(high: Array, low: Array | None, limit: Array, limit_low: Array) -> Array:
    if low is None:
        return high > limit
    return (high > limit) | ((high == limit) & (unsigned(low) > limit_low))


@functools.lru_cache(maxsize=256)
def _limits(table: Table, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Between each two neighbours, the last place that rounds to the lower."""
    values, lower_is_odd = table.values.astype(np.float64), table.lower_is_odd
    if mode.startswith("nearest"):
        at, rest = table.boundaries, table.boundary_errors
        tie_up = lower_is_odd if mode == "nearest_even" else values[1:] > -values[:-1]
        # Whether the boundary itself goes up. A posit's zero is a boundary on both its sides.
        goes_up = (values[1:] == at) | ((values[:-1] != at) & np.where(rest, rest < 0, tie_up))
    else:
        is_positive = values[1:] > -values[:-1]
        goes_up = {"down": True, "up": False, "toward_zero": is_positive, "odd": lower_is_odd}[mode]
        at = np.where(goes_up, values[1:], values[:-1])
    size, tail = split_float64(np.abs(at))
    place = (size.astype(np.int64) << 32 | tail) * np.sign(at).astype(np.int64) - goes_up
    return (place >> 32).astype(np.int32), place.astype(np.uint32)
