"""The rounding kernel: branch-free integer code that fuses into its neighbours.

    sign | exponent | kept mantissa | dropped bits | tail (float64 input only)
         |<------ kept bits ------->|

Each mode adds an increment to the dropped bits and then clears them. A carry out of them adds one
unit in the last place (ulp), and a carry out of the mantissa moves to the next binade. Two limits,
which `grid.py` works out for the mode, decide underflow and overflow.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    MANTISSA,
    SIGN,
    Int32,
    clip,
    normalise,
    shift_sticky,
    to_bits,
    to_float,
    unsigned,
    where,
)
from gfjax.rounding.grid import NO_SUBNORMALS, Grid, Kernel
from gfjax.rounding.lookup import round_to_table


class Split(NamedTuple):
    """A magnitude, split at the format's last place."""

    clamped: Array  # the magnitude, raised to the grid's `lower_clamp`
    kept_bits: Array
    dropped: Array  # a mask of the other bits, which is one less than an ulp
    odd: Array  # 1 if the neighbour toward zero has an odd code, else 0
    tail: Array | None

    def add_and_truncate(self, increment: Array) -> Array:
        return (self.clamped + increment) & ~self.dropped


def round_bits(
    bits: Array, grid: Grid, kernel: Kernel, noise: Array | None = None, tail: Array | None = None
) -> Array:
    """Rounds float32 bits (int32) to a grid. `noise` and `tail` are uint32, one per element."""
    if kernel.table:
        return round_to_table(bits, tail, *kernel.table, noise)
    magnitude = bits & MAGNITUDE
    if kernel.full_range:
        grid = _extend_negative_range(grid, bits < 0)
    split = _split_at_last_place(magnitude, tail, grid, kernel)
    away_from_zero = None
    if kernel.mode in ("up", "down"):
        away_from_zero = bits < 0 if kernel.mode == "down" else bits >= 0
        grid = _directed_limits(grid, away_from_zero)

    nonzero = _exceeds(magnitude, tail, grid.underflow_limit, grid.underflow_tail)
    overflows = _exceeds(magnitude, tail, grid.overflow_limit, grid.overflow_tail)
    if kernel.mode == "stochastic":
        assert noise is not None
        round_randomly = _round_with_few_bits if kernel.random_bits else _round_stochastically
        rounded, reaches_smallest = round_randomly(magnitude, tail, split, noise, grid, kernel)
        nonzero = _escapes_underflow(rounded, reaches_smallest, grid)
    else:
        rounded = split.add_and_truncate(_increment(split, kernel.mode, away_from_zero))

    if kernel.mode != "nearest":  # to nearest, only what overflows can pass the largest value
        rounded = jnp.minimum(rounded, grid.largest)
    nan_or_overflow = where(magnitude > INF, magnitude, grid.overflow_result)
    rounded = where(overflows, nan_or_overflow, rounded)
    sign = bits ^ magnitude
    if kernel.span and not kernel.zero_point:  # unsigned integers
        nonzero &= (bits >= 0) | (magnitude > INF)
    return where(nonzero, rounded | sign, bits & grid.zero_sign)


def _extend_negative_range(grid: Grid, negative: Array) -> Grid:
    """In two's complement, negative values saturate at the next power of two."""
    largest = where(negative, (grid.largest | MANTISSA) + 1, grid.largest)
    return grid._replace(largest=largest, overflow_limit=largest, overflow_result=largest)


def _split_at_last_place(magnitude: Array, tail: Array | None, grid: Grid, kernel: Kernel) -> Split:
    """Gradual underflow: below the normal range, each binade keeps one bit fewer."""
    clamped = jnp.maximum(magnitude, grid.lower_clamp)  # less gives the smallest value or zero
    normal = normalise(clamped) if kernel.needs_subnormal_path else clamped
    kept_bits = jnp.minimum((normal >> 23) + grid.subnormal_offset, grid.kept_bits)
    code = normal + grid.bias_parity if kernel.needs_subnormal_path else normal
    odd = to_bits(unsigned((code | grid.forced_odd) << kept_bits) >> 31)
    tail = None if tail is None else where(magnitude < clamped, 0, tail)
    if kernel.needs_subnormal_path:  # a subnormal float32 has its leading one further right
        kept_bits += jnp.maximum(1 - (normal >> 23), 0)
        if tail is not None:  # just below a flushing format's range, an ulp may be half float32's
            tail = where(kept_bits > 31, (tail << 1) * (tail >> 31), tail)
        kept_bits = jnp.minimum(kept_bits, 31)
    dropped = lax.shift_right_logical(jnp.int32(MAGNITUDE), kept_bits)
    return Split(clamped, kept_bits, dropped, odd, tail)


def _directed_limits(grid: Grid, away_from_zero: Array) -> Grid:
    """The grid has the limits for rounding away from zero. The other sign is truncated."""
    return grid._replace(
        underflow_limit=where(away_from_zero, grid.underflow_limit, grid.smallest - 1),
        underflow_tail=where(away_from_zero, grid.underflow_tail, -1),
        overflow_limit=where(away_from_zero, grid.overflow_limit, INF - 1),
        overflow_tail=where(away_from_zero, grid.overflow_tail, -1),
    )


def _exceeds(magnitude: Array, tail: Array | None, limit: Int32, limit_tail: Int32) -> Array:
    if tail is None:
        return magnitude > limit
    return (magnitude > limit) | ((magnitude == limit) & (tail > unsigned(limit_tail)))


def _increment(split: Split, mode: str, away_from_zero: Array | None) -> Array:
    """What a deterministic mode adds, so that the dropped bits carry just when it rounds up."""
    sticky = 0 if split.tail is None else (split.tail != 0).astype(jnp.int32)
    if mode == "toward_zero":
        return jnp.zeros_like(split.clamped)
    if mode != "nearest":  # any inexact value rounds up: if its sign says so, or to an odd code
        rounds_up = split.odd == 0 if away_from_zero is None else away_from_zero
        return where(rounds_up, split.dropped + sticky, 0)
    half_ulp = (split.dropped + (split.odd | sticky)) >> 1  # less one, where a tie goes down
    if split.tail is None:
        return half_ulp
    past_half = split.tail > jnp.uint32(2**31) - unsigned(split.odd)
    return where(split.dropped == 0, past_half.astype(jnp.int32), half_ulp)


def _round_stochastically(
    magnitude: Array, tail: Array | None, split: Split, noise: Array, grid: Grid, kernel: Kernel
) -> tuple[Array, Array]:
    """Adds a uniform fraction of an ulp. Also says which values reach the smallest subnormal.

    Below that value, x rounds up with probability x / smallest.
    """
    draw = to_bits(noise >> 1) | 1
    increment = lax.shift_right_logical(draw, split.kept_bits)
    if split.tail is not None:  # the rest of the noise may carry out of the tail
        increment += (noise << unsigned(31 - split.kept_bits) > ~split.tail).astype(jnp.int32)
    rounded = split.add_and_truncate(increment)
    normal = normalise(magnitude) if kernel.needs_subnormal_path else magnitude
    return rounded, normal > to_bits(draw.astype(jnp.float32)) + grid.noise_scale


def _round_with_few_bits(
    magnitude: Array, tail: Array | None, split: Split, noise: Array, grid: Grid, kernel: Kernel
) -> tuple[Array, Array]:
    """As `_round_stochastically`, but each probability is first rounded to `random_bits` bits."""
    assert kernel.random_bits
    fraction = unsigned((split.clamped & split.dropped) << 1 << split.kept_bits)
    if split.tail is not None:
        fraction |= shift_sticky(split.tail, 31 - split.kept_bits)
    rounds_up = _carries(fraction, noise, kernel.random_bits)
    rounded = split.add_and_truncate(where(rounds_up, split.dropped + 1, 0))

    normal = normalise(magnitude) if kernel.needs_subnormal_path else magnitude
    significand = unsigned(((normal & MANTISSA) | IMPLICIT) << 8)
    if tail is not None:
        significand |= shift_sticky(tail, jnp.int32(24))
    fraction = shift_sticky(significand, (normalise(grid.lower_clamp) >> 23) - (normal >> 23) - 1)
    return rounded, (magnitude >= grid.lower_clamp) | _carries(fraction, noise, kernel.random_bits)


def _escapes_underflow(rounded: Array, reaches_smallest: Array, grid: Grid) -> Array:
    """Where magnitudes were clamped the draw decides, and elsewhere the carry."""
    clamps, carried = grid.lower_clamp != 0, unsigned(rounded) >= unsigned(grid.smallest)
    return (clamps & reaches_smallest) | (~clamps & carried)


def _carries(fraction: Array, noise: Array, count: int) -> Array:
    """Rounds a uint32 fraction to `count` bits, ties to even, and adds that many random bits."""
    kept = fraction >> (32 - count)
    kept += (fraction << count > jnp.uint32(2**31) - (kept & 1)).astype(jnp.uint32)
    return kept + (noise >> (32 - count)) >= 1 << count


def round_by_magic(x: Array, grid: Grid, sign_of: Array, shift: Int32 = 0) -> Array:
    """Rounds with float32's own adder, by adding a magic number and subtracting it again.

    It costs a third of `round_bits`, but holds only below 2^104, ignores overflow and float32's
    subnormal numbers, and needs `suits_magic`. The grid's exponents move by `shift` >> 23.
    """
    exponent = to_bits(x) & INF
    lowest_normal = (jnp.maximum(grid.kept_bits - grid.subnormal_offset, 0) << 23) + shift
    binade = jnp.maximum(exponent, lowest_normal)
    # So large that its ulp is the format's at x.
    magic = to_float(binade + (((31 - grid.kept_bits) << 23) | (IMPLICIT >> 1)))
    return to_float(to_bits((x + magic) - magic) | (to_bits(sign_of) & SIGN))


def can_saturate_by_magic(grid: Grid) -> Array:
    """The plainest kernel that rounds to nearest also serves formats that magic does not suit."""
    gradual = grid.subnormal_offset != NO_SUBNORMALS
    saturates = grid.overflow_result == grid.largest
    fits = (grid.kept_bits <= 8 + 21) & (grid.largest < (127 + 104) << 23)
    return jnp.asarray(gradual & saturates & (grid.forced_odd == IMPLICIT) & fits)


def saturate_by_magic(bits: Array, grid: Grid, kernel: Kernel) -> Array:
    """What `round_bits` gives, if `can_saturate_by_magic`."""
    reach = (grid.largest | MANTISSA) + 1 if kernel.full_range else grid.largest
    x = clip(to_float(bits), -to_float(reach), to_float(grid.largest))
    return to_bits(round_by_magic(x, grid, sign_of=to_float(bits & grid.zero_sign)))
