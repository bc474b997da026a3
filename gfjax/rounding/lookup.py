"""The rounding kernels for formats that list their values. Arrays come as float32 bits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gfjax.formats.tables import Table
from gfjax.formats.tapered import Tapered
from gfjax.rounding.binding import STRIP, however_sharded, written_out
from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    NAN,
    SIGN,
    normalise,
    split_float64,
    to_float,
    unsigned,
)
from gfjax.rounding.tapered import has_subnormals, round_tapered

_FEW = 32  # up to so many values, comparing with each beats a search
_MOST_BUCKETS = 2**20
_TINY = (127 - 64) << 23  # the bits of 2^-64


def round_to_table(
    bits: Array,
    tail: Array | None,
    table: Table,
    mode: str,
    noise: Array | None,
    twin: Array | None = None,
) -> Array:
    """A lookup takes two loops. With a `twin`, the same bits worked out again, each has its own."""
    is_computed = isinstance(table, Tapered) and (tail is None or not has_subnormals(table))
    way = functools.partial(_compute if is_computed else _compare, bits, tail, table)
    if len(table.values) > _FEW and not is_computed:
        rounded = _look_up(bits, tail, table, mode, noise, bits if twin is None else twin)
    elif mode == "stochastic":
        rounded = _draw(bits, way("down"), way("up"), table, noise)
    else:
        rounded = way(mode)
    last_number = INF if table.nan_code is None else INF - 1
    return jnp.where(bits & MAGNITUDE > last_number, NAN, rounded)


def _compute(bits: Array, tail: Array | None, table: Table, mode: str) -> Array:
    assert isinstance(table, Tapered)
    sticky = 0 if tail is None else (tail != 0).astype(jnp.int32)
    return round_tapered(bits | sticky, table, mode)


def _compare(bits: Array, tail: Array | None, table: Table, mode: str) -> Array:
    values = table.values.view(np.int32)
    place, (limits, tails) = _place(bits, tail), _limits(table, mode)

    def among(first: int, last: int) -> Array:
        if first == last:
            return values[first]
        middle = (first + last) // 2
        is_beyond = _exceeds(*place, limits[middle], tails[middle])
        return jnp.where(is_beyond, among(middle + 1, last), among(first, middle))

    return among(0, len(values) - 1)


def _look_up(
    bits: Array, tail: Array | None, table: Table, mode: str, noise: Array | None, twin: Array
) -> Array:
    values = table.values.view(np.int32)
    if mode not in ("stochastic", "odd"):
        return _take(values, index_in(twin, tail, table, mode))
    index, upper = index_in(twin, tail, table, "down"), np.append(values[1:], values[-1])
    below = _take(values, index)
    if mode == "stochastic":
        return _draw(bits, below, _take(upper, index), table, noise)
    odd = np.where(np.append(table.lower_is_odd, True), values, upper)
    is_inexact = _exceeds(*_place(bits, tail), _place(below, None)[0], jnp.uint32(0))
    return jnp.where(is_inexact, _take(odd, index), below)


def _draw(bits: Array, below: Array, above: Array, table: Table, noise: Array | None) -> Array:
    """One of two neighbours, the nearer more often."""
    assert noise is not None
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
    """Runs of 2^shift places, in each of which an input can round to only a few values."""

    shift: int
    least: int  # no limit tells apart the sizes from 1 up to this, nor those from `most` on
    most: int
    # For each bucket, the index of its lowest value, followed by `shift` bits from which an
    # input's trailing bits carry just when they are beyond the bucket's first limit.
    entries: np.ndarray
    fullest: int  # the most limits in one bucket

    def key(self, size: Any, sign: Any) -> Any:
        """A place's high half, counted from zero, on the host or the device. A sign is 0 or -1."""
        span = self.most - self.least
        size = (size - self.least).clip(size.clip(max=1), span)
        return ((size ^ sign) - sign + span).astype(np.uint32)


@functools.lru_cache(maxsize=32)
def _buckets(table: Table, mode: str) -> _Buckets:
    """The fewest that leave the shortest search."""
    limits = _limits(table, mode)[0]
    sizes = np.abs(limits)
    most = int(sizes.max()) + 1
    smallest = int(sizes.min(where=sizes > 1, initial=most))
    least = max(smallest - 2 * IMPLICIT, 0)  # which leaves zero a bucket of its own
    bare = _Buckets(0, least, most, np.zeros(0), 0)
    keys, last = bare.key(sizes, limits >> 31).astype(np.int64), 2 * (most - least)

    def fullest(shift: int) -> int:
        return int(np.unique_counts(keys >> shift).counts.max())

    shifts = [n for n in range(32 - table.bits, 0, -1) if last >> n < _MOST_BUCKETS]
    shift = min(shifts, key=lambda n: (fullest(n) - 1).bit_length())
    ends = np.arange(1, (last >> shift) + 2) << shift
    first = np.searchsorted(keys, ends - (1 << shift))
    room = np.maximum(ends - 1 - np.append(keys, ends[-1])[first], 0)
    entries = ((first << shift) + room).astype(np.uint32)
    return bare._replace(shift=shift, entries=entries, fullest=fullest(shift))


def index_in(bits: Array, tail: Array | None, table: Table, mode: str = "down") -> Array:
    """Of the value that each element rounds to, in the narrowest type that holds it."""
    buckets, place = _buckets(table, mode), _place(bits, tail)
    size = bits & MAGNITUDE if tail is None else jnp.abs(place[0])
    key, shift = buckets.key(size, bits >> 31), buckets.shift
    index = (_take(buckets.entries, key >> shift) + (key & np.uint32(2**shift - 1))) >> shift
    # The carry settles one limit, unless that takes a look at the tail.
    steps = (buckets.fullest - (tail is None)).bit_length()
    limits, tails = (
        np.pad(x, (0, 2**steps), constant_values=MAGNITUDE) for x in _limits(table, mode)
    )
    for step in 1 << np.arange(steps, dtype=np.uint32)[::-1]:
        tried = index + (step - 1)
        is_beyond = _exceeds(*place, _take(limits, tried), _take(tails, tried))
        index += is_beyond.astype(jnp.uint32) * step
    index = index.astype(np.min_scalar_type(len(table.values) - 1))
    # XLA never looks up in place, so this narrow array spares it a new one as large as the input.
    return written_out(index) if index.size > STRIP else index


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
