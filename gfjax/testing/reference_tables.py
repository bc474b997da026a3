"""The exact reference for codebooks and posits. It shares no code with their kernels."""

import bisect
import functools
import math
from fractions import Fraction
from typing import Any

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat


def decode_listed(code: int, format: NumberFormat) -> float:
    layout: dict[str, Any] = format.layout
    if "posit" in layout:
        return _posit(code, format.bits)
    if "codebook" not in layout:
        raise GfjaxError(f"there is no exact reference for {format}")
    return layout["codebook"][code] if code < len(layout["codebook"]) else math.nan


def _posit(code: int, width: int) -> float:
    if code in (0, 2 ** (width - 1)):
        return math.nan if code else 0.0
    if code > 2 ** (width - 1):
        return -_posit(2**width - code, width)
    digits = format(code, f"0{width - 1}b")
    run = len(digits) - len(digits.lstrip(digits[0]))
    rest = digits[run + 1 :].ljust(2, "0")
    exponent = 4 * (run - 1 if digits[0] == "1" else -run) + int(rest[:2], 2)
    return math.ldexp(int("1" + rest[2:], 2), exponent - len(rest[2:]))


@functools.lru_cache(maxsize=16)
def _in_order(format: NumberFormat) -> list[tuple[float, int]]:
    pairs = ((decode_listed(code, format), code) for code in range(2**format.bits))
    return sorted(pair for pair in pairs if not math.isnan(pair[0]))


def round_listed(x: float | Fraction, format: NumberFormat, mode: str) -> float:
    pairs, is_posit = _in_order(format), "posit" in format.layout
    if is_posit and abs(x) == math.inf:
        return math.nan
    index = bisect.bisect_left(pairs, x, key=lambda pair: pair[0])
    if index in (0, len(pairs)) or pairs[index][0] == x:
        return pairs[min(index, len(pairs) - 1)][0]
    (low, code), (high, _) = pairs[index - 1 : index + 1]
    outward, odd = (high if high > -low else low), (low if code % 2 else high)
    if not mode.startswith("nearest"):
        inward = low if outward == high else high
        return {"down": low, "up": high, "odd": odd, "toward_zero": inward}[mode]
    if is_posit and 0 in (low, high):
        return outward
    boundary = (
        _posit(2 * code + 1, format.bits + 1) if is_posit else (Fraction(low) + Fraction(high)) / 2
    )
    if x != boundary:
        return low if x < boundary else high
    return outward if mode == "nearest_away" else high if odd == low else low
