"""The facts about one rounding."""

import math
import re
from fractions import Fraction
from typing import Any

from gfjax.analysis.comparison import compare
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.formats.golden import PHI
from gfjax.rounding.codec import decode, encode
from gfjax.rounding.quantize import quantize, to_odd_float
from gfjax.rounding.quantizer import Quantizer

_CONSTANTS = {"pi": math.pi, "e": math.e, "phi": PHI, "inf": math.inf, "nan": math.nan}
_CONSTANTS["infinity"] = math.inf


def parse_number(text: str) -> float:
    """A decimal, a fraction, a hex float or a constant. It will round as its exact value does."""
    word = text.strip().lower()
    sign, word = -1.0 if word.startswith("-") else 1.0, re.sub("^[+-]", "", word)
    if word in _CONSTANTS:
        return sign * _CONSTANTS[word]
    try:
        if match := re.fullmatch(r"0x([0-9a-f]+)\.?([0-9a-f]*)p([+-]?\d{1,4})", word):
            exponent = int(match[3]) - 4 * len(match[2])
            return sign * to_odd_float(int(match[1] + match[2], 16) * Fraction(2) ** exponent)
        if re.match(r"[\d.]", word) and not re.search(r"e[+-]?[\d_]{5}", word):
            return sign * to_odd_float(Fraction(word))
    except (ValueError, ZeroDivisionError):
        pass
    raise GfjaxError(f"cannot read {text!r} as a number; write it as 3.14, -1e-20, 1/3 or 0x1.8p3")


def explain_rounding(x: float, quantizer: Quantizer) -> dict[str, Any]:
    """The rounded value and its code, the format's values on either side of x, and the error."""
    format = quantizer.format
    if quantizer.rounding == "stochastic":
        raise GfjaxError("stochastic rounding gives either neighbour; choose another rounding mode")
    if quantizer.scale:
        raise GfjaxError(
            f"in {quantizer} a value depends on its block; for its elements, use {format}"
        )
    value = float(quantize(x, quantizer))
    return _point(int(encode(x, quantizer)), format) | {
        "value": value,
        "below": _neighbour(x, format, -1),
        "above": _neighbour(x, format, 1),
        "error": value - x,
        "rel_error": compare(x, value).max_rel_error,
    }


def _point(code: int, format: NumberFormat) -> dict[str, object]:
    return {
        "value": float(decode(code, format)),
        "code": code,
        "hex": f"0x{code:0{math.ceil(format.bits / 4)}X}",
        "fields": format.code_fields(code),
    }


def _neighbour(x: float, format: NumberFormat, direction: int) -> dict[str, object] | None:
    """The closest finite value strictly beyond x."""
    low, high = format.span or (-format.largest, format.largest)
    if math.isnan(x) or (x >= high if direction > 0 else x <= low):
        return None
    past = min(max(math.nextafter(x, direction * math.inf), low), high)
    if 0 < past * direction < format.smallest:  # a format that flushes would round this to zero
        past = direction * format.smallest
    mode = "up" if direction > 0 else "down"
    return _point(int(encode(past, format, rounding=mode, overflow="saturate")), format)
