"""Scales at work: finding them, dividing by them and multiplying back.

Arrays come as float32 bits. Scales broadcast against them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.formats import Format
from gfjax.rounding import bits as f32
from gfjax.rounding.binding import ArrayFunction, computed_once, once_if
from gfjax.rounding.bits import (
    IMPLICIT,
    INF,
    MAGNITUDE,
    MANTISSA,
    NAN,
    ONE,
    SIGN,
    Int32,
    divide,
    to_bits,
    to_float,
    unsigned,
)
from gfjax.rounding.blocks import Blocks
from gfjax.rounding.grid import Grid, Kernel, grid_of, kernel_of
from gfjax.rounding.kernel import round_bits, round_by_magic
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import Scale

_LARGE = 2**15  # elements
_MANY_SCALES = 2**12
_SHORT_ROWS = range(16, 128, 8)
_LEAST = 2.0**-126  # a smaller float32 factor would be flushed to zero
_MOST = float(np.finfo(np.float32).max)
_INVERTIBLE = 2.0**126 * (1 - 2.0**-20)  # a larger factor's reciprocal might be flushed


class PowersOfTwo(NamedTuple):
    """E8M0 scales. They move exponents on the bits, so subnormal numbers come through."""

    codes: jax.Array  # 2^(code - 127), and 255 for NaN

    def divide(self, bits: jax.Array) -> jax.Array:
        size = bits & MAGNITUDE
        normal = f32.normalise(size)
        # What would fall below float32's range is far below every element but zero.
        exponent = jnp.clip((normal >> 23) - (self.codes - 127), 1, 254)
        moved = (exponent << 23) | (normal & MANTISSA)
        return jnp.where(size == 0, 0, moved) | (bits & SIGN)

    def multiply(self, bits: jax.Array) -> jax.Array:
        size = bits & MAGNITUDE
        exponent = (size >> 23) + (self.codes - 127)
        moved = f32.denormalise((exponent << 23) | (size & MANTISSA))
        moved = jnp.where(exponent > 254, INF, moved)
        size = jnp.where((size == 0) | (size >= INF), size, moved)
        return jnp.where(self.codes == 255, NAN, size | (bits & SIGN))


class ModeratePowers(NamedTuple):
    """E8M0 scales that float32's own multiplier applies on the way back."""

    codes: jax.Array
    up: jax.Array

    def divide(self, bits: jax.Array) -> jax.Array:
        return PowersOfTwo(self.codes).divide(bits)

    def multiply(self, bits: jax.Array) -> jax.Array:
        return to_bits(to_float(bits) * self.up)


class Factors(NamedTuple):
    """One floating-point scale for each block."""

    block: jax.Array

    def divide(self, bits: jax.Array) -> jax.Array:
        return to_bits(divide(to_float(bits), self.block))

    def multiply(self, bits: jax.Array) -> jax.Array:
        return to_bits(to_float(bits) * self.block)


class TwoLevels(NamedTuple):
    """NVFP4's scales: a narrow one for each block, under a float32 for the whole tensor."""

    block: jax.Array
    tensor: jax.Array


class Reciprocals(NamedTuple):
    """What two levels come to: a factor for each way."""

    down: jax.Array
    up: jax.Array

    def divide(self, bits: jax.Array) -> jax.Array:
        return to_bits(to_float(bits) * self.down)

    def multiply(self, bits: jax.Array) -> jax.Array:
        return to_bits(to_float(bits) * self.up)


class Shifted(NamedTuple):
    """Scales with zero points. Elements are counted from theirs, and so may be negative."""

    scales: Any  # any of the above
    zero: jax.Array  # whole numbers, as float32

    def divide(self, bits: jax.Array) -> jax.Array:
        return self.scales.divide(bits)

    def multiply(self, bits: jax.Array) -> jax.Array:
        return self.scales.multiply(bits)

    def clip(self, elements: jax.Array, grid: Grid) -> jax.Array:
        """To those that have codes."""
        lowest = jnp.where(self.zero > 0, -self.zero, 0)
        highest = lowest + to_float(jnp.asarray(grid.largest))
        return to_bits(f32.clip(to_float(elements), lowest, highest))


Spread = PowersOfTwo | ModeratePowers | Factors | Reciprocals | Shifted
Scales = Spread | TwoLevels
Round = Callable[[jax.Array, Scales], jax.Array]


def spread(scales: Scales, blocks: Blocks) -> Spread:
    """For each element, ready to apply."""
    return jax.tree.map(blocks.spread, ready(scales))


def ready(scales: Scales) -> Spread:
    """For elements that are split into blocks."""
    if isinstance(scales, Shifted):
        return Shifted(ready(scales.scales), computed_once(scales.zero))
    if isinstance(scales, TwoLevels):
        return _in_one_level(scales)
    own = scales[0]
    changes_often = own.size >= _MANY_SCALES or own.shape[-1:] > (1,)
    return jax.tree.map(computed_once, scales) if changes_often else scales


def _in_one_level(scales: Scales) -> Spread:
    if not isinstance(scales, TwoLevels):
        return scales
    down = divide(divide(1, scales.tensor), scales.block)  # in NVFP4's order of operations
    return Reciprocals(computed_once(down), computed_once(scales.tensor * scales.block))


class Ranges(NamedTuple):
    """What each block's scale follows from, as float32 bits."""

    amax: jax.Array  # with a zero point, the width of the range, with zero in it
    below: jax.Array | None = None  # with a zero point, how far the range reaches below zero

    def times(self, factor: jax.Array) -> "Ranges":
        def stretch(size: jax.Array) -> jax.Array:  # a product with 1 would flush a subnormal size
            return jnp.where(factor == 1, size, to_bits(to_float(size) * factor))

        return jax.tree.map(stretch, self)


def extent(bits: jax.Array, axes: tuple[int, ...]) -> Ranges:
    """For scales that have zero points."""
    below, above = _largest(bits, axes, lambda b: b ^ SIGN), _largest(bits, axes, lambda b: b)
    width = jnp.minimum(to_bits(to_float(below) + to_float(above)), INF - 1)
    return Ranges(jnp.maximum(width, jnp.maximum(below, above)), below)  # which keeps Inf and NaN


def with_zero_points(scales: Scales, below: jax.Array, grid: Grid) -> Shifted:
    steps = jnp.rint(to_float(_in_one_level(scales).divide(below)))
    return Shifted(scales, jnp.fmin(steps, to_float(jnp.asarray(grid.largest))))


def largest_magnitude(bits: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    """As bits, among which NaN is the largest. Axes that are named stay, with length 1."""
    return _largest(bits, axes, lambda b: b & MAGNITUDE)


def _largest(bits: jax.Array, axes: tuple[int, ...] | None, size_of: ArrayFunction) -> jax.Array:
    if not axes:
        return jnp.max(size_of(bits), axes, keepdims=axes is not None, initial=0)
    is_tile = len(axes) == 2 and abs(axes[1] - axes[0]) > 1  # its rows lie over each other
    sizes = _fold(bits, min(axes) if is_tile else max(axes), size_of)
    return jnp.max(sizes, axes, keepdims=True, initial=0)


def _fold(bits: jax.Array, axis: int, size_of: ArrayFunction) -> jax.Array:
    """Sizes with the same maximum along the axis, which may now be shorter.

    XLA on a CPU writes out all that it reduces, and reduces one element at a time. So parts of
    the axis are first laid over each other, in whole vectors. They are cut from the floats, since
    what came before the cut would be written out.
    """
    before, length, after = bits.shape[:axis], bits.shape[axis], bits.shape[axis + 1 :]
    if not after and length in _SHORT_ROWS:  # LLVM takes several rows at once only up to 8 long
        eights = to_float(bits).reshape(*before[:-1], math.prod(bits.shape[-2:]) // 8, 8)
        return computed_once(size_of(to_bits(eights)).max(-1)).reshape(*before, length // 8)
    if bits.size < _LARGE or length % (8 if after else 16):
        return size_of(bits)
    lanes = 1 if after else 16
    count = math.gcd(length // lanes, 8)
    x = to_float(bits).reshape(*before, length // count // lanes, count, lanes, *after)
    sizes = [size_of(to_bits(part)) for part in jnp.unstack(x, axis=axis + 1)]
    folded = functools.reduce(jnp.maximum, sizes).reshape(*before, length // count, *after)
    if not (after and 4 < length // count <= 32):
        return folded
    # XLA would fuse a reduction of up to 32 rows with the fold, and LLVM then vectorises few.
    window = [length // count if i == axis else 1 for i in range(bits.ndim)]
    return lax.reduce_window(folded, np.int32(0), lax.max, window, window, "VALID")


def find_scales(
    amax: jax.Array,
    scale: Scale,
    grid: Grid,
    full_range: bool = False,
    top: jax.Array | None = None,
) -> Scales:
    """The scales for blocks whose largest magnitudes have these bits.

    A finite block's scale is never so large that the format's largest value, multiplied back,
    would leave float32's range. A given scale comes in place of the magnitudes. An upper level
    follows from the largest of `top`, which is by default `amax`.
    """
    if scale.is_given:
        return Factors(to_float(amax))
    format = scale.format
    if format is None:
        return PowersOfTwo(_exponent_codes(amax, scale.rule, grid))
    largest = to_float(jnp.asarray(grid.largest))
    if full_range:
        largest += below_centre(grid)
    ratio = divide(to_float(amax), largest)
    reach = (grid.largest | MANTISSA) + 1 if full_range else grid.largest
    most = _largest_factor(to_float(jnp.asarray(reach)), _MOST)
    if not scale.two_level:
        most = computed_once(_store(jnp.minimum(most, format.largest), format, "toward_zero"))
        factor = _store(_clamp(ratio, max(format.smallest, _LEAST), most), format)
        return Factors(
            to_float(jnp.where(amax < INF, jnp.where(amax == 0, ONE, to_bits(factor)), amax))
        )
    top = largest_magnitude(amax if top is None else top)
    whole = divide(to_float(top), format.largest * largest)
    most = _largest_factor(format.largest, jnp.minimum(most, _INVERTIBLE))
    whole = jnp.where(top < INF, jnp.clip(whole, _LEAST / min(format.smallest, 1), most), whole)
    whole = jnp.where(top == 0, 1, whole)
    block = jnp.clip(divide(ratio, whole), format.smallest, format.largest)
    return TwoLevels(_store(block, format), whole)


def below_centre(grid: Grid) -> jax.Array:
    """For a full range: how far a scale's symmetric range is moved down. See `Integer.top`."""
    return jnp.where(grid.smallest == ONE, jnp.float32(0.5), jnp.float32(0))


def _clamp(size: jax.Array, least: float, most: jax.Array) -> jax.Array:
    """On the bits, which is cheaper than with floats, and makes NaN `most`."""
    return to_float(jnp.clip(to_bits(size), to_bits(jnp.float32(least)), to_bits(most)))


def _largest_factor(value: jax.Array | float, limit: jax.Array | float) -> jax.Array:
    """limit / value, or the float32 below it if the product with `value` would pass the limit."""
    factor = divide(limit, value)
    return to_float(to_bits(factor) - (factor * value > limit).astype(jnp.int32))


def without_lowest(bits: jax.Array, grid: Grid) -> jax.Array:
    """For full-range elements under e8m0 scales: what would round to -2^128 stops a step short."""
    lowest = unsigned(jnp.asarray(SIGN | (INF - IMPLICIT) | (grid.largest & MANTISSA)))
    return to_bits(jnp.minimum(unsigned(bits), lowest))


def rule_increment(rule: str | None, grid: Grid) -> Int32:
    """Each rule is floor(log2 amax), after an increment that may carry into the exponent."""
    half_ulp = jnp.int32(IMPLICIT >> 1) >> (grid.kept_bits - 8)
    past_largest = MANTISSA - (grid.largest & MANTISSA)
    by_rule: dict[str | None, Int32] = {"ceil": MANTISSA, "even": half_ulp, "rceil": past_largest}
    return by_rule.get(rule, 0)


def _exponent_codes(amax: jax.Array, rule: str | None, grid: Grid) -> jax.Array:
    finite = jnp.minimum(amax, INF - 1)
    exponent = (f32.normalise(finite) + rule_increment(rule, grid)) >> 23
    code = jnp.minimum(exponent, 254) - (grid.largest >> 23) + 127
    return jnp.where(amax >= INF, 255, jnp.where(amax == 0, 0, jnp.clip(code, 0, 254)))


def _store(factor: jax.Array, format: Format, rounding: str | None = None) -> jax.Array:
    """Rounds a factor that is within the format's range, by default to nearest."""
    if format.bits == 32:
        return factor
    grid, kernel = _compiled(format, rounding)
    return to_float(round_bits(to_bits(factor), grid, kernel))


@functools.cache
def _compiled(format: Format, rounding: str | None) -> tuple[Grid, Kernel]:
    quantizer = Quantizer(format.as_float, rounding=rounding)
    return jax.tree.map(np.int32, grid_of(quantizer)), kernel_of(quantizer)


def round_mx(
    x: jax.Array, amax: jax.Array, scale: Scale, blocks: Blocks, grid: Grid, exactly: Round
) -> jax.Array:
    """Blocks with e8m0 scales, by magic in one pass. `exactly` then redoes any of extreme size."""
    largest, smallest = grid.largest >> 23, grid.smallest >> 23
    low = jnp.maximum(largest - smallest + 3, largest - 127) << 23
    high = jnp.minimum(254 - 25, largest + 126) << 23

    def is_ordinary(amax: jax.Array) -> jax.Array:
        return (amax >= low) & (amax < high)

    each = blocks.spread(amax)
    binade = (each + rule_increment(scale.rule, grid)) & INF
    size = jnp.minimum(to_bits(x) & MAGNITUDE, binade | (grid.largest & MANTISSA))
    rounded = round_by_magic(to_float(size), grid, x, binade - (grid.largest & INF))
    x = jnp.where(is_ordinary(each), rounded, x)

    def mend(zero: jax.Array, x: jax.Array) -> jax.Array:
        mended = exactly(x, find_scales(amax + zero, scale, grid))
        return jnp.where(is_ordinary(blocks.spread(amax + zero)), x, mended)

    return once_if(~(is_ordinary(amax) | (amax == 0)).all(), mend, x)


def round_by_powers(
    x: jax.Array, is_empty: jax.Array, scales: Scales, blocks: Blocks, grid: Grid, rounded: Round
) -> jax.Array:
    """`rounded(x, scales)` for e8m0. If any scale is extreme, a second pass multiplies back."""
    powers = scales.scales if isinstance(scales, Shifted) else scales
    assert isinstance(powers, PowersOfTwo)
    least = jnp.maximum(128 - (grid.smallest >> 23), 1)  # whose products are all normal numbers
    are_moderate = (((powers.codes >= least) & (powers.codes < 255)) | is_empty).all()
    own = ModeratePowers(powers.codes, to_float(jnp.where(are_moderate, powers.codes << 23, ONE)))
    x = rounded(x, Shifted(own, scales.zero) if isinstance(scales, Shifted) else own)

    def multiply(zero: jax.Array, x: jax.Array) -> jax.Array:
        return to_float(spread(with_loop_index(powers, zero), blocks).multiply(to_bits(x)))

    return once_if(~are_moderate, multiply, x)


def with_loop_index(scales: Scales, zero: jax.Array) -> Scales:
    """The same scales, which XLA will not spread over the whole array before a loop."""

    def add(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(to_bits(x) + zero, x.dtype)

    return jax.tree.map(add, scales)
