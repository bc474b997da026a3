"""Formats by name: the kinds of format, their aliases, and the names of scaled formats."""

import contextlib
import functools
from typing import Protocol

import numpy as np

from gfjax.errors import GfjaxError, unknown, warn_of
from gfjax.formats.floats import UNSIGNED, Format
from gfjax.formats.integer import Integer, UnsignedInteger
from gfjax.formats.protocol import NumberFormat
from gfjax.formats.tables import Codebook
from gfjax.formats.tapered import Posit, Takum

# A new kind of format is a class here.
KINDS: list[type[NumberFormat]] = [Format, Integer, UnsignedInteger, Posit, Takum, Codebook]


class HasFormat(Protocol):
    """Such as a `Quantizer` or a `LearnedFormat`."""

    @property
    def format(self) -> NumberFormat: ...


FormatLike = NumberFormat | HasFormat | str | np.dtype | type


ALIASES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float6_e3m2fn": "e3m2",
    "float6_e2m3fn": "e2m3",
    "float4_e2m1fn": "e2m1",
}
# Names of quantizers: (the elements' format, the block, the scale's format).
SCALED = {
    "mxfp8": ("e4m3", 32, "e8m0"),
    "mxfp8_e5m2": ("e5m2", 32, "e8m0"),
    "mxfp6_e3m2": ("e3m2", 32, "e8m0"),
    "mxfp6_e2m3": ("e2m3", 32, "e8m0"),
    "mxfp4": ("e2m1", 32, "e8m0"),
    "mxint8": ("mxint8_element", 32, "e8m0"),
    "nvfp4": ("e2m1", 16, "e4m3"),
    "nf4": ("nf4_element", 64, "fp32"),
    # Not in the MX specification: they fill the gap between its widest and the 16-bit formats.
    "mxgf10": ("gf10", 32, "e8m0"),
    "mxgf12": ("gf12", 32, "e8m0"),
}
UNSCALED = tuple(name for kind in KINDS for name in kind.names)
NAMES = (*UNSCALED, *ALIASES, *SCALED)
_PATTERNS = ", ".join(pattern for kind in KINDS for pattern in kind.patterns)
HINT = (
    f"`gfjax formats` lists the names; {_PATTERNS} work too. "
    f"For a scale's format alone, there are also ue8m0 and {', '.join(UNSIGNED)}."
)
SIGNED_E8M0 = (
    "'e8m0' as a format is a signed float of 9 bits, with zero and Inf, and not OCP's "
    "8-bit scale type. For that, write gf.Scale(block=32, format='e8m0'); for the signed "
    "float with no warning, gf.Format(8, 0) or {exp_bits: 8, man_bits: 0}"
)


def get_format(fmt: FormatLike) -> NumberFormat:
    """The format with this name, in any letter case, or of this dtype.

    `gfjax formats` lists the names, and `eXmY`, `intN`, `intN_full`, `uintN`, `positN`, `positNeE`
    and `takumN` work too. The name of a scaled quantizer, such as `mxfp4`, gives the format of its
    elements.

    Args:
        fmt: A name, a NumPy or JAX dtype, a `Format`, or a `Quantizer`.

    >>> gf.get_format("GF16") == gf.Format(6, 9), gf.get_format("e7m8").bias
    (True, 63)
    >>> gf.get_format("e4m3").largest, gf.get_format("float8_e4m3").largest
    (448.0, 240.0)
    """
    found = get_total_format(fmt)
    found.check_values()
    return found


def get_total_format(fmt: FormatLike) -> NumberFormat:
    """As `get_format`, but it may be an integer that is too wide for float32."""
    if isinstance(layout := getattr(fmt, "format", fmt), NumberFormat):
        return layout
    if isinstance(fmt, np.dtype | type):
        fmt = np.dtype(fmt).name
    if not isinstance(fmt, str):
        raise GfjaxError(f"expected a format's name, such as 'gf16', or a Format; got {fmt!r}")
    found = find_format(fmt)
    if found is None:
        raise unknown("format", fmt, NAMES, HINT)
    if found.name == "e8m0":
        warn_of([SIGNED_E8M0])
    return found


@functools.lru_cache(maxsize=4096)
def find_format(name: str) -> NumberFormat | None:
    """The format with this name, or None if the name means nothing."""
    name = name.strip().lower()
    name = SCALED[name][0] if name in SCALED else ALIASES.get(name, name)
    return next(filter(None, (kind.from_name(name) for kind in KINDS)), None)


def name_or_format(format: NumberFormat) -> str | NumberFormat:
    """Its name, if that gives it back. A user's own name for it may mean anything."""
    with contextlib.suppress(GfjaxError):
        known = UNSIGNED.get(format.name) or find_format(format.name)
        if known == format and str(known) == format.name:
            return format.name
    return format
