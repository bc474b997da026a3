"""The rounding kernels for formats that list their values. Arrays come as float32 bits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.formats.tables import Table
from gfjax.formats.tapered import Tapered
from gfjax.rounding.binding import STRIP, however_sharded, in_strips
from gfjax.rounding.bits import (
    INF,
    MAGNITUDE,
    NAN,
    SIGN,
    normalise,
    split_float64,
    to_bits,
    to_float,
    unsigned,
)
from gfjax.rounding.tapered import has_subnormals, round_tapered

_FEW = 32  # up to so many values, comparing with each beats a search
_MOST_BUCKETS = 2**20
_TINY = (127 - 64) << 23  # the bits of 2^-64


def round_to_table(
    bits: Array, tail: Array | None, table: Table, mode: str, noise: Array | None
) -> Array:
    if mode == "stochastic":
        assert noise is not None
        return _keep_nan(bits, _round_stochastically(bits, tail, table, noise), table)

    is_searched = len(table.values) > _FEW and not isinstance(table, Tapered)
    if not (is_searched and tail is None and bits.size > 8 * STRIP):
        return _keep_nan(bits, _round(bits, tail, table, mode), table)

    def at_once(x: Array) -> Array:  # as floats, which can stay in the input's buffer
        return to_float(_keep_nan(to_bits(x), _round(to_bits(x), None, table, mode), table))

    # XLA never looks up in place, and on a CPU a large new buffer costs as much as the search.
    by_strips = functools.partial(in_strips, at_once)
    return to_bits(lax.platform_dependent(to_float(bits), cpu=by_strips, default=at_once))


def _keep_nan(bits: Array, rounded: Array, table: Table) -> Array:
    last_number = INF if table.nan_code is None else INF - 1
    return jnp.where(bits & MAGNITUDE > last_number, NAN, rounded)


def _round(bits: Array, tail: Array | None, table: Table, mode: str) -> Array:
    if isinstance(table, Tapered) and tail is None:
        return round_tapered(bits, table, mode)
    if isinstance(table, Tapered) and tail is not None and not has_subnormals(table):
        return round_tapered(bits | (tail != 0).astype(jnp.int32), table, mode)
    values = table.values.view(np.int32)
    if len(values) > _FEW:
        return _take(_rows(table, mode)[0], 2 * index_in(bits, tail, table, mode))
    place, rounded = _place(bits, tail), jnp.full_like(bits, values[0])
    for value, *limit in zip(values[1:], *_limits(table, mode), strict=True):
        rounded = jnp.where(_exceeds(*place, *limit), value, rounded)
    return rounded


def _round_stochastically(bits: Array, tail: Array | None, table: Table, noise: Array) -> Array:
    below, above = (_round(bits, tail, table, each) for each in ("down", "up"))
    points = [bits, below, above]
    if table.smallest < 2.0**-100:  # XLA would flush their differences to zero
        are_tiny = jnp.maximum(below & MAGNITUDE, above & MAGNITUDE) < _TINY
        points = [jnp.where(are_tiny, _magnified(each), each) for each in points]
    x, low, high = (to_float(each) / 2 for each in points)  # so that none overflows
    draw = (noise >> 8).astype(jnp.float32) * 2.0**-24
    return jnp.where(draw * (high - low) < x - low, above, below)


def _magnified(bits: Array) -> Array:
    """Times 2^63."""
    size = bits & MAGNITUDE
    return jnp.where(size == 0, 0, (normalise(size) + _TINY) | (bits & SIGN))


def _take(array: np.ndarray, index: Array) -> Array:
    def take(index: Array) -> Array:
        entries = jnp.asarray(array).at[index]
        return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)

    return however_sharded(take, jax.typeof(index).sharding)(index)


class _Buckets(NamedTuple):
    """Inputs that share their sign and leading bits, and so can round to only a few values."""

    shift: int  # the number of trailing bits
    least: int  # the leading bits are clipped to these two
    most: int
    first: np.ndarray  # for each bucket, the index of the lowest value that it can round to
    steps: int  # of a binary search from there

    def of(self, place: Any) -> Any:
        """For the high halves of places, on the host or the device."""
        sign = place >> 31
        leading = ((place ^ sign) >> self.shift).clip(self.least, self.most)
        return 2 * (leading - self.least) - sign


@functools.lru_cache(maxsize=32)
def _buckets(table: Table, mode: str) -> _Buckets:
    """The fewest that leave the shortest search."""
    limits = _limits(table, mode)[0]
    sizes = limits ^ (limits >> 31)
    largest = int(sizes.max())
    smallest = int(sizes.min(where=sizes > 0, initial=largest))  # zero gets a bucket of its own
    options = []
    for shift in range(30, 0, -1):
        least, most = (smallest >> shift) - 1, largest >> shift
        if (count := 2 * (most - least + 1)) > _MOST_BUCKETS:
            break
        empty = _Buckets(shift, least, most, np.zeros(0), 0)
        above, below = np.bincount(empty.of(limits), minlength=count).reshape(-1, 2).T
        first = below.sum() + np.stack([above.cumsum() - above, -below.cumsum()], 1)
        steps = int(max(above.max(), below.max())).bit_length()
        options.append(empty._replace(first=first.ravel().astype(np.uint16), steps=steps))
    return min(options, key=lambda buckets: buckets.steps)


def index_in(bits: Array, tail: Array | None, table: Table, mode: str = "down") -> Array:
    """Of the value that each element rounds to."""
    buckets, place = _buckets(table, mode), _place(bits, tail)
    rows, tails = _rows(table, mode)
    index = _take(buckets.first, buckets.of(place[0])).astype(jnp.int32)
    for step in 1 << np.arange(buckets.steps, dtype=np.int32)[::-1]:
        tried = index + (step - 1)
        is_beyond = _exceeds(*place, _take(rows, 2 * tried + 1), _take(tails, tried))
        index += is_beyond.astype(jnp.int32) * step
    return index


@functools.lru_cache(maxsize=32)
def _rows(table: Table, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Each value followed by its limit, so that they share a cache line; and the limits' tails."""
    spare = 2 ** _buckets(table, mode).steps  # a search may try so many beyond the last
    limits, tails = (np.pad(x, (0, spare), constant_values=MAGNITUDE) for x in _limits(table, mode))
    values = np.pad(table.values.view(np.int32), (0, spare - 1))
    return np.stack([values, limits], 1).ravel(), tails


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
        goes_up = {"toward_zero": is_positive, "odd": lower_is_odd}.get(mode, mode == "down")
        at = np.where(goes_up, values[1:], values[:-1])
    size, tail = split_float64(np.abs(at))
    place = (size.astype(np.int64) << 32 | tail) * np.sign(at).astype(np.int64) - goes_up
    return (place >> 32).astype(np.int32), place.astype(np.uint32)
