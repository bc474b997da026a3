"""A quantizer as data: the integers that steer the rounding kernel, worked out exactly."""

import functools
from fractions import Fraction
from typing import NamedTuple

from gfjax.formats import Format
from gfjax.formats.tables import Table
from gfjax.rounding.bits import IMPLICIT, INF, NAN, SIGN, Int32, position
from gfjax.rounding.estimators import ESTIMATORS, Estimator, Own
from gfjax.rounding.quantizer import Quantizer, Slope
from gfjax.rounding.scale import GivenScale, Scale

NO_SUBNORMALS = 1000  # a `subnormal_offset` so large that no value loses a bit to it


class Kernel(NamedTuple):
    """What about a quantizer selects a program. All else is in its `Grid`."""

    mode: str  # a rounding mode, with both kinds of ties as "nearest"
    needs_subnormal_path: bool  # float32's own subnormal numbers must first be normalised
    estimator: Estimator | None
    full_range: bool  # negative values go one step further, as in two's complement
    random_bits: int | None
    scale: Scale | None
    hadamard: int | None
    magic: bool  # it has e8m0 scales, and `round_by_magic` can round its elements
    table: tuple[Table, str] | None  # a format that lists its values, and the rounding mode
    span: tuple[float, float] | None  # the lowest and highest values, if they are lopsided
    zero_point: bool  # each scale has one, which moves the span


class Grid(NamedTuple):
    """A format's values as int32 scalars, which may be traced. Magnitudes are float32 bits."""

    kept_bits: Int32  # how many of a normal value's 31 bits are kept
    subnormal_offset: Int32  # a subnormal value keeps this many, plus its float32 exponent field
    bias_parity: Int32  # added to float32's exponent field, it gives the parity of the format's
    forced_odd: Int32  # bits that count as set when a code's parity is read
    lower_clamp: Int32  # the smallest value; or 0, where a stochastic carry can reach that
    smallest: Int32
    smallest_normal: Int32
    largest: Int32
    underflow_limit: Int32  # the last input that gives zero, and its tail
    underflow_tail: Int32
    overflow_limit: Int32  # the last input that does not overflow, and its tail
    overflow_tail: Int32
    overflow_result: Int32
    zero_sign: Int32  # the sign bit, unless the format has no -0
    noise_scale: Int32  # scales 31 bits of noise to lie between 0 and the smallest value
    clip_limit: Int32  # the clipped estimator gives zero beyond this


def _has_own_subnormals(format: Format) -> bool:
    """Whether values keep fewer bits below some exponent. Float32's subnormals do so already."""
    return format.subnormals == "gradual" and format.min_exponent != -126


def suits_magic(quantizer: Quantizer) -> bool:
    format, signed_zero = quantizer.format.as_float, quantizer.format.signed_zero
    ordinary = format.subnormals == "gradual" and signed_zero and format.smallest < 2.0**64
    return ordinary and quantizer.rounding == "nearest_even" and 1 <= format.man_bits <= 21


def _gradient(quantizer: Quantizer) -> str | Slope:
    """The estimator in force. What only a scale's rounding error saturates is not clipped."""
    clips_nothing = quantizer.gradient == "clipped" and quantizer.covers_amax
    return "straight_through" if clips_nothing else quantizer.gradient


def _needs_subnormal_path(format: Format, mode: str) -> bool:
    gradual = format.subnormals == "gradual"
    # Without the subnormal path, the kernel takes the format's step to be constant among float32's
    # subnormal numbers, and with no mantissa it takes a code's parity from float32's exponent.
    even_steps = format.smallest >= 2.0**-126 or (gradual and format.min_exponent == -126)
    subnormal_path = not even_steps or (format.man_bits == 0 and format.bias % 2 == 0)
    if mode == "stochastic":  # a subnormal float32 may have a chance of rounding up
        is_tiny = format.smallest < 2.0**-95
        subnormal_path |= is_tiny and (_has_own_subnormals(format) or not gradual)
    return subnormal_path


def kernel_of(quantizer: Quantizer) -> Kernel:
    format, mode, gradient = quantizer.format, quantizer.rounding, _gradient(quantizer)
    powers_of_two = quantizer.scale is not None and quantizer.scale.format is None
    return Kernel(
        mode="nearest" if mode.startswith("nearest") else mode,
        needs_subnormal_path=_needs_subnormal_path(format.as_float, mode),
        estimator=ESTIMATORS[gradient] if isinstance(gradient, str) else Own(gradient),
        full_range=format.full_range,
        random_bits=quantizer.random_bits,
        scale=scale.kind if isinstance(scale := quantizer.scale, GivenScale) else scale,
        hadamard=quantizer.hadamard,
        magic=powers_of_two and quantizer.overflow == "saturate" and suits_magic(quantizer),
        table=format.table and (format.table, mode),
        span=format.span,
        zero_point=quantizer.zero_point_bits > 0,
    )


def grid_of(quantizer: Quantizer) -> Grid:
    if isinstance(quantizer.scale, GivenScale):  # the cache must hold no traced numbers
        quantizer = Quantizer(quantizer, scale=GivenScale())
    return _grid_of(quantizer)


@functools.lru_cache(maxsize=4096)
def _grid_of(quantizer: Quantizer) -> Grid:
    format, floats, mode = quantizer.format, quantizer.format.as_float, quantizer.rounding
    smallest, largest = (position(Fraction(v)) >> 32 for v in (format.smallest, format.largest))
    # A table's kernel reads none of this. Scales and telemetry need its range, with some slack.
    kept_bits = 24 if format.table else 8 + floats.man_bits
    own_subnormals = _has_own_subnormals(floats)
    underflow_limit, overflow_limit = (0, 0) if format.table else _limits(floats, mode)
    leading_one = IMPLICIT if floats.man_bits else 0
    overflow_result = INF if format.inf_code is not None else NAN
    if quantizer.overflow == "saturate":
        overflow_limit, overflow_result = largest << 32, largest
    return Grid(
        kept_bits=kept_bits,
        subnormal_offset=kept_bits - floats.min_exponent - 127 if own_subnormals else NO_SUBNORMALS,
        bias_parity=0 if floats.man_bits else (floats.bias + 1) % 2 << 23,
        forced_odd=-1 if mode == "nearest_away" else leading_one,
        lower_clamp=0 if mode == "stochastic" and not own_subnormals else smallest,
        smallest=smallest,
        smallest_normal=position(Fraction(format.subnormal_limit)) >> 32,
        largest=largest,
        underflow_limit=underflow_limit >> 32,
        underflow_tail=_as_int32(underflow_limit),
        overflow_limit=overflow_limit >> 32,
        overflow_tail=_as_int32(overflow_limit),
        overflow_result=overflow_result,
        zero_sign=SIGN if format.signed_zero else 0,
        noise_scale=((floats.min_exponent - floats.man_bits - 31) << 23) - 1,
        clip_limit=largest if _gradient(quantizer) == "clipped" else INF,
    )


def _limits(format: Format, rounding: str) -> tuple[int, int]:
    """The positions of the last magnitude that gives zero and the last that stays finite.

    For `up` and `down` they are those of the sign that is rounded away from zero.
    """
    smallest, largest = Fraction(format.smallest), Fraction(format.largest)
    # The neighbours that the two would have if the exponent were unbounded.
    lowest_step = Fraction(2) ** (format.min_exponent - format.man_bits)
    below = smallest - (lowest_step / 2 if format.subnormals == "flush" else lowest_step)
    above = largest + Fraction(2) ** (format.max_exponent - format.man_bits)
    never = (INF << 32) - 1
    if rounding in ("up", "down"):
        return position(below), position(largest)
    if rounding == "odd" and format.smallest_code % 2:
        return position(below), never
    if rounding in ("odd", "toward_zero"):
        return position(smallest) - 1, never
    away = rounding == "nearest_away"
    return (
        position((below + smallest) / 2) - (away or format.smallest_code % 2 == 0),
        position((largest + above) / 2) - (away or format.largest_code % 2 == 1),
    )


def _as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
