"""The exact reference: each number in rational arithmetic, straight from the rules.

It is slow and obvious on purpose, and shares no code with the kernels that it judges.
"""

import bisect
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from gfjax.errors import GfjaxError
from gfjax.formats import Format, NumberFormat, get_format
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer

_BEYOND_ANY_FORMAT = 200  # an exponent that Python's floats still hold
_FLOAT32 = np.finfo(np.float32)
_LEAST_FLOAT32 = 2.0**-149


def decode_exact(code: int, fmt: QuantizerLike) -> float:
    """The value of one code, worked out from its sign, exponent and mantissa fields.

    A takum's may be one that float32 cannot hold.

    Args:
        code: The bit pattern, from 0 to 2^bits - 1.
        fmt: The format.

    >>> gf.testing.decode_exact(0x7DFF, "gf16")
    4290772992.0
    """
    fmt = get_format(fmt)
    if not 0 <= code < 2**fmt.bits:
        raise GfjaxError(f"{code} is not a code of {fmt.name}: those are 0 to {2**fmt.bits - 1}")
    if fmt.table:
        return _decode_listed(code, fmt)
    if not isinstance(fmt, Format):
        is_negative = fmt.twos_complement and code >= 2 ** (fmt.bits - 1)
        return (code - 2**fmt.bits if is_negative else code) * fmt.smallest
    magnitudes = 2 ** (fmt.exp_bits + fmt.man_bits)
    negative, rest = divmod(code, magnitudes)
    exponent, mantissa = divmod(rest, 2**fmt.man_bits)
    sign = -1.0 if negative else 1.0
    if fmt.specials == "ieee" and exponent == 2**fmt.exp_bits - 1:
        return math.nan if mantissa else sign * math.inf
    if fmt.specials == "nan" and rest == magnitudes - 1:
        return math.nan
    if fmt.specials == "fnuz" and negative and rest == 0:
        return math.nan
    fraction = Fraction(mantissa, 2**fmt.man_bits)
    if exponent > 0 or (fmt.subnormals == "none" and mantissa > 0):
        return sign * float((1 + fraction) * Fraction(2) ** (exponent - fmt.bias))
    if fmt.subnormals == "gradual":
        return sign * float(fraction * Fraction(2) ** (1 - fmt.bias))
    return sign * 0.0


def round_exact(
    x: float | Fraction,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
) -> float:
    """One number rounded to a format in rational arithmetic, in any mode but `stochastic`.

    Args:
        x: The number. A `Fraction` is rounded once, and not first to a float.
        fmt: A format, or a `Quantizer` with no scale.
        rounding, overflow: As for `gf.quantize`. By default the quantizer's own.

    >>> gf.testing.round_exact(1 + 3 * 2**-10, "gf16")
    1.00390625
    """
    quantizer = (
        Quantizer(fmt, rounding=rounding, overflow=overflow)
        if rounding or overflow
        else as_quantizer(fmt)
    )
    fmt, mode = quantizer.format, quantizer.rounding
    quantizer.refuse_without_data()
    if mode == "stochastic":
        raise GfjaxError("stochastic rounding has no one right value; use 'down' and 'up'")
    if quantizer.scale or quantizer.hadamard:
        raise GfjaxError(f"in {quantizer} a number depends on its neighbours; name the elements")
    if x != x:
        return math.nan
    if fmt.table:
        return _round_listed(x, fmt, mode)
    if fmt.has_zero_point and x < 0:
        return 0.0
    negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    if mode in ("up", "down"):
        mode = "toward_zero" if negative == (mode == "up") else "outward"

    infinite = abs(x) == math.inf
    size = math.inf if infinite else _round_unbounded(x, fmt.as_float, mode)
    if fmt.full_range and negative and size > fmt.largest:
        size = fmt.largest + fmt.smallest
    elif size > fmt.largest:
        stays_finite = mode in ("toward_zero", "odd") and not infinite
        if stays_finite or quantizer.overflow == "saturate":
            size = fmt.largest
        else:
            size = math.inf if fmt.as_float.specials == "ieee" else math.nan
    elif size < fmt.smallest:
        size = 0.0
        negative &= fmt.signed_zero
    return -float(size) if negative else float(size)


def _round_unbounded(x: float | Fraction, format: Format, mode: str) -> float:
    """Rounds |x| as if the exponent had no top, and no bottom but for subnormals."""
    if x == 0:
        return 0.0
    top, bottom = map(abs, (x.item() if hasattr(x, "item") else x).as_integer_ratio())

    def in_units_of(power: int) -> tuple[int, int]:
        return top << max(-power, 0), bottom << max(power, 0)

    exponent = top.bit_length() - bottom.bit_length()
    exponent -= operator.lt(*in_units_of(exponent))
    if format.subnormals == "gradual":
        exponent = max(exponent, 1 - format.bias)
    size, step = in_units_of(exponent - format.man_bits)
    steps, rest = divmod(size, step)
    lower_is_odd = ((exponent + format.bias - 1) * 2**format.man_bits + steps) % 2 == 1
    go_up = {
        "nearest_even": 2 * rest > step or (2 * rest == step and lower_is_odd),
        "nearest_away": 2 * rest >= step,
        "toward_zero": False,
        "outward": rest > 0,
        "odd": rest > 0 and not lower_is_odd,
    }[mode]
    return math.ldexp(steps + go_up, min(exponent, _BEYOND_ANY_FORMAT) - format.man_bits)


def _decode_listed(code: int, format: NumberFormat) -> float:
    return _decoder(format)(code, format.bits)


@functools.lru_cache(maxsize=16)
def _decoder(format: NumberFormat) -> Callable[[int, int], float]:
    """It takes a code and its width."""
    layout: dict[str, Any] = format.layout
    if "posit" in layout:
        return functools.partial(_tapered, functools.partial(_posit, exp_bits=layout.get("es", 2)))
    if "takum" in layout:
        return functools.partial(_tapered, _takum)
    if "codebook" not in layout:
        raise GfjaxError(f"there is no exact reference for {format}")
    return lambda code, _: layout["codebook"][code] if code < len(layout["codebook"]) else math.nan


def _tapered(fields: Callable[[str], tuple[int, str]], code: int, width: int) -> float:
    """`fields` takes the digits after the sign, and gives the exponent and the fraction's."""
    if code in (0, 2 ** (width - 1)):
        return math.nan if code else 0.0
    if code > 2 ** (width - 1):
        return -_tapered(fields, 2**width - code, width)
    exponent, fraction = fields(format(code, f"0{width - 1}b"))
    return math.ldexp(int("1" + fraction, 2), exponent - len(fraction))


def _posit(digits: str, exp_bits: int) -> tuple[int, str]:
    run = len(digits) - len(digits.lstrip(digits[0]))
    regime = run - 1 if digits[0] == "1" else -run
    rest = digits[run + 1 :].ljust(exp_bits, "0")
    return 2**exp_bits * regime + int("0" + rest[:exp_bits], 2), rest[exp_bits:]


def _takum(digits: str) -> tuple[int, str]:
    is_large, regime = digits[0] == "1", int(digits[1:4], 2)
    length = regime if is_large else 7 - regime
    rest = digits[4:].ljust(length, "0")
    first = 2**length - 1 if is_large else -(2 ** (length + 1)) + 1
    return first + int("0" + rest[:length], 2), rest[length:]


@functools.lru_cache(maxsize=16)
def _in_order(format: NumberFormat) -> list[tuple[float, int]]:
    """The values that float32 holds, each with its code."""
    value_of = _decoder(format)
    pairs = ((value_of(code, format.bits), code) for code in range(2**format.bits))
    return sorted(p for p in pairs if abs(p[0]) < 2.0**128 and p[0] % _LEAST_FLOAT32 == 0)


def _round_listed(x: float | Fraction, format: NumberFormat, mode: str) -> float:
    pairs, is_tapered = _in_order(format), format.nan_code is not None
    if is_tapered and abs(x) == math.inf:
        return math.nan
    index = bisect.bisect_left(pairs, x, key=lambda pair: pair[0])
    if index in (0, len(pairs)) or pairs[index][0] == x:
        return pairs[min(index, len(pairs) - 1)][0]
    (low, code), (high, next_code) = pairs[index - 1 : index + 1]
    inward, outward = (low, high) if high > -low else (high, low)
    if mode in ("down", "up", "toward_zero"):
        return {"down": low, "up": high, "toward_zero": inward}[mode]
    if is_tapered and 0 in (low, high):
        return outward
    low_is_odd = code % 2 == 1
    boundary: float | Fraction = (Fraction(low) + Fraction(high)) / 2
    if next_code > code + 1:  # float32 is the coarser of the two here
        low_is_odd = low / _LEAST_FLOAT32 % 2 == 1
    elif is_tapered:
        boundary = _decoder(format)(2 * code + 1, format.bits + 1)
    elif given := getattr(format, "own_boundaries", None):
        boundary = given[code]
    odd, even = (low, high) if low_is_odd else (high, low)
    if mode == "odd":
        return odd
    if x != boundary:
        return low if x < boundary else high
    return outward if mode == "nearest_away" else even


def has_code(x: float, format: NumberFormat) -> bool:
    """For a value that the format holds, or Inf or NaN."""
    if math.isfinite(x):
        return True
    return (format.nan_code if math.isnan(x) else format.inf_code) is not None


def each_exact(x: np.ndarray, quantizer: Quantizer) -> np.ndarray:
    """Every element rounded alone, as float32."""
    rounded = [round_exact(value, quantizer) for value in x.ravel().tolist()]
    return np.array(rounded, np.float32).reshape(x.shape)


def differ(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where two float32 arrays have other bits. Signs of zero count, and NaNs are one class."""
    both_nan = np.isnan(actual) & np.isnan(expected)
    return (actual.view(np.uint32) != expected.view(np.uint32)) & ~both_nan


def scaled_exact(blocks: np.ndarray, quantizer: Quantizer) -> np.ndarray:
    """Float32 rows that are one block each. Only e8m0 scales take zero or non-finite blocks."""
    scale, format = quantizer.scale, quantizer.format
    assert scale is not None
    element, largest = Quantizer(format, overflow="saturate"), np.float32(format.top)
    amax = np.abs(blocks).max(None if scale.block == "tensor" else 1, keepdims=True)
    if scale.format is None:
        tops = amax.ravel().tolist()
        powers = np.array([[_power_of_two(top, format.as_float, scale.rule)] for top in tops])
        exact = each_exact(blocks / powers, element) * powers  # float64 holds these exactly
        return np.where(exact < _FLOAT32.min, -format.largest * powers, exact).astype(np.float32)
    stored = scale.format.as_float
    reach = format.largest + format.smallest if format.full_range else format.largest
    most = _factor_within(_FLOAT32.max, reach)
    if not scale.two_level:
        factor = each_exact(amax / largest, Quantizer(stored))
        factor = np.minimum(factor, np.float32(round_exact(float(most), stored, rounding="down")))
        return each_exact(blocks / factor, element) * factor
    whole = amax.max() / (np.float32(stored.largest) * largest)
    whole = min(whole, _factor_within(most, stored.largest))
    ratio = np.clip(amax / largest / whole, stored.smallest, stored.largest)
    factor = each_exact(ratio, Quantizer(stored))
    return each_exact(blocks * (1 / whole / factor), element) * (whole * factor)


def _factor_within(limit: np.float32, value: float) -> np.float32:
    """limit / value, lowered until its float32 product with the value is within the limit."""
    with np.errstate(over="ignore"):
        factor = limit / np.float32(value)
        while factor * np.float32(value) > limit:
            factor = np.nextafter(factor, np.float32(0))
    return factor


def _power_of_two(amax: float, format: Format, rule: str | None) -> float:
    if not math.isfinite(amax):
        return math.nan
    top = 2.0**format.max_exponent
    rules: dict[str | None, Callable[[float], bool]] = {
        "floor": lambda size: size < 2 * top,
        "ceil": lambda size: size <= top,
        "even": lambda size: size < (2 - format.eps / 2) * top,
        "rceil": lambda size: size <= format.largest,
    }
    last = min(127 - format.max_exponent, 127)  # so that the largest element stays a float32
    return next((2.0**e for e in range(-127, last) if rules[rule](amax / 2.0**e)), 2.0**last)


def neighbours(x: np.ndarray, format: NumberFormat) -> tuple[np.ndarray, np.ndarray]:
    """What stochastic rounding may give: the value toward zero, and the one away from it."""
    down, up, nearest = (
        each_exact(x, Quantizer(format, rounding=mode)) for mode in ("down", "up", "nearest_even")
    )
    beyond = np.abs(x) > format.largest
    inner, outer = np.where(np.signbit(x), [up, down], [down, up])
    return np.where(beyond, nearest, inner), np.where(beyond, nearest, outer)


def stochastic_exact(x: np.ndarray, format: NumberFormat, seed: np.ndarray) -> np.ndarray:
    """A vector within the format's range, rounded with the noise of two uint32 seed words."""
    word = np.arange(len(x), dtype=np.uint32)[::-1] ^ seed[0]
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D) + seed[1]
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    draw = ((word >> 1) | 1) / 2**31
    inner, outer = neighbours(x, format)
    cut, step = (np.abs(each.astype(np.float64) - inner) for each in (x, outer))
    return np.where(cut >= (1 - draw) * step, outer, inner)
