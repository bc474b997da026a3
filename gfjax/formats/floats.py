"""Binary floating-point formats: `Format`, and the rows of those that have a name."""

import functools
import math
import numbers
import re
from dataclasses import dataclass
from types import MappingProxyType

from gfjax.display import Arguments, View, changed, properties
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.formats.protocol import Layout, NumberFormat

LAYOUT_KEYS = ("exp_bits", "man_bits", "bias", "subnormals", "specials", "ties")

SUBNORMALS = ("gradual", "flush", "none")
SPECIALS = ("ieee", "nan", "fnuz", "finite")
TIES = ("even", "away")
# Golden formats that exist on paper, so that their error can say why they are refused.
_TOO_WIDE = {"gf24": (9, 14), "gf32": (12, 19)}


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise GfjaxError(f"{name} must be a whole number, not {value!r}")
    return int(value)


@dataclass(frozen=True, init=False, repr=False)
class Format(NumberFormat):
    """One sign bit, `exp_bits` of exponent and `man_bits` of mantissa.

    A normal code is worth ±2^(exponent - bias) · (1 + mantissa / 2^man_bits). Every value must
    be a float32. Two formats with the same layout are equal, whatever their names.

    Args:
        exp_bits: Width of the exponent field, 1 to 8.
        man_bits: Width of the stored mantissa, 0 to 23.
        bias: By default 2^(exp_bits - 1) - 1.
        subnormals: `gradual`; `flush`, where subnormal results and codes are zero; or `none`,
            where exponent field 0 is one more normal binade, but for the code of zero.
        specials: `ieee`, where the top exponent is Inf and NaN; `nan`, where only the all-ones
            code is NaN; `fnuz`, where the code of -0 is NaN; or `finite`.
        ties: `even` or `away`: the way ties go when no rounding mode is named.

    >>> fmt = gf.Format(6, 9)
    >>> fmt.name, fmt.bits, fmt.largest, fmt.smallest == 2.0**-39
    ('gf16', 16, 4290772992.0, True)
    >>> gf.Format(4, 3, specials="nan").name
    'e4m3'
    """

    exp_bits: int
    man_bits: int
    bias: int
    subnormals: str
    specials: str
    ties: str
    patterns = ("eXmY",)

    def __init__(
        self,
        exp_bits: int,
        man_bits: int,
        *,
        bias: int | None = None,
        subnormals: str = "gradual",
        specials: str = "ieee",
        ties: str = "even",
    ) -> None:
        exp_bits, man_bits = _integer("exp_bits", exp_bits), _integer("man_bits", man_bits)
        if not (1 <= exp_bits <= 8 and 0 <= man_bits <= 23):
            raise GfjaxError(
                f"cannot simulate {exp_bits} exponent and {man_bits} mantissa bits: every value "
                "must be a float32, so exp_bits is 1 to 8 and man_bits is 0 to 23"
            )
        check_choice("subnormals setting", subnormals, SUBNORMALS)
        check_choice("specials setting", specials, SPECIALS)
        check_choice("ties setting", ties, TIES)
        bias = 2 ** (exp_bits - 1) - 1 if bias is None else _integer("bias", bias)
        vars(self).update(exp_bits=exp_bits, man_bits=man_bits, bias=bias)
        vars(self).update(subnormals=subnormals, specials=specials, ties=ties)
        self._check_range()
        vars(self).update(signed_zero=specials != "fnuz", subnormal_limit=self.smallest_normal)
        vars(self)["inf_code"] = self.largest_code + 1 if specials == "ieee" else None
        vars(self)["nan_code"] = self._nan_code()

    def _check_range(self) -> None:
        layout = f"e{self.exp_bits}m{self.man_bits} with specials={self.specials!r}"
        if self.largest_code >> self.man_bits < 1:
            raise GfjaxError(
                f"{layout} leaves no exponent for normal numbers; "
                "add an exponent bit or use specials='finite'"
            )
        lowest_bias = self.bias + self.max_exponent - 127
        highest_bias = self.bias + self.min_exponent - self.man_bits + 149
        if not lowest_bias <= self.bias <= highest_bias:
            fix = f"use a bias from {lowest_bias} to {highest_bias}"
            raise GfjaxError(
                f"{layout} and bias {self.bias} has values that are not float32: its exponents "
                f"reach {self.max_exponent} (float32: 127) and its steps go down to "
                f"2^{self.min_exponent - self.man_bits} (float32: 2^-149); "
                + (fix if lowest_bias <= highest_bias else "use fewer bits")
            )

    @classmethod
    def from_name(cls, name: str) -> "Format | None":
        if name in CATALOGUE:
            return CATALOGUE[name]
        match = re.fullmatch(r"e([0-9]{1,3})m([0-9]{1,3})", name)
        widths = (int(match[1]), int(match[2])) if match else _TOO_WIDE.get(name)
        with located(name):
            return Format(*widths) if widths else None

    def _own_name(self) -> str:
        for name, known in CATALOGUE.items():
            if known == self:
                return name
        plain = f"e{self.exp_bits}m{self.man_bits}"
        options = self._options(CATALOGUE[plain].specials if plain in CATALOGUE else "ieee")
        return f"{plain}({', '.join(f'{k}={v}' for k, v in options.items())})" if options else plain

    @property
    def layout(self) -> Layout:
        return {key: getattr(self, key) for key in LAYOUT_KEYS}

    def code_fields(self, code: int) -> str:
        digits, end = super().code_fields(code), 1 + self.exp_bits
        return f"{digits[0]} {digits[1:end]} {digits[end:]}".strip()

    @property
    def bits(self) -> int:
        """The width of a code, with its sign."""
        return self.signed + self.exp_bits + self.man_bits

    @property
    def as_float(self) -> "Format":
        return self

    @property
    def min_exponent(self) -> int:
        """The exponent of the lowest normal binade."""
        return (0 if self.subnormals == "none" else 1) - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.largest_code >> self.man_bits) - self.bias

    @property
    def sign_code(self) -> int:
        """The sign bit. The codes below it are the magnitudes, in increasing order."""
        return 1 << (self.exp_bits + self.man_bits)

    @property
    def largest_code(self) -> int:
        reserved = {"ieee": 1 << self.man_bits, "nan": 1}.get(self.specials, 0)
        return self.sign_code - 1 - reserved

    @property
    def smallest_code(self) -> int:
        return 1 << self.man_bits if self.subnormals == "flush" else 1

    def _nan_code(self) -> int | None:
        if self.specials == "fnuz":
            return self.sign_code
        all_ones = self.sign_code - 1
        return None if all_ones in (self.largest_code, self.inf_code) else all_ones

    @functools.cached_property
    def largest(self) -> float:
        """The largest finite value."""
        return self._magnitude(self.largest_code)

    @functools.cached_property
    def smallest(self) -> float:
        """The smallest positive value."""
        return self._magnitude(self.smallest_code)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has the full precision."""
        return self._magnitude(1 if self.subnormals == "none" else 1 << self.man_bits)

    @property
    def eps(self) -> float:
        """The gap between neighbouring normal values, relative to the start of their binade."""
        return 2.0**-self.man_bits

    def _magnitude(self, code: int) -> float:
        exponent, mantissa = divmod(code, 1 << self.man_bits)
        if exponent > 0 or self.subnormals == "none":
            mantissa += 1 << self.man_bits
        return math.ldexp(mantissa, max(exponent - self.bias, self.min_exponent) - self.man_bits)

    def _options(self, specials: str = "ieee") -> Layout:
        """Those that are not at their defaults."""
        bias = 2 ** (self.exp_bits - 1) - 1
        return changed(vars(self), bias=bias, subnormals="gradual", specials=specials, ties="even")

    def _arguments(self) -> Arguments:
        return (), {"exp_bits": self.exp_bits, "man_bits": self.man_bits, **self._options()}

    def _view(self) -> View:
        facts = {"format": self.name, "bits": self.bits, **self.layout}
        return [properties(facts | {"smallest": self.smallest, "largest": self.largest})]

    def _full(self) -> str:
        fields = ", ".join(f"{key}={getattr(self, key)!r}" for key in LAYOUT_KEYS)
        return f"{type(self).__name__}({fields})"


# A new floating-point format is a row here.
_ROWS = {
    "gf4": Format(1, 2, specials="finite"),
    "gf6": Format(2, 3, specials="finite"),
    "gf8": Format(3, 4, specials="finite"),
    "gf10": Format(3, 6, specials="finite"),
    "gf12": Format(4, 7, specials="finite"),
    "gf14": Format(5, 8),
    "gf16": Format(6, 9),
    "gf20": Format(7, 12, specials="finite"),
    "fp32": Format(8, 23),
    "tf32": Format(8, 10),
    "fp16": Format(5, 10),
    "bf16": Format(8, 7),
    "dlfloat16": Format(6, 9, subnormals="none", specials="nan", ties="away"),
    # The Open Compute Project's formats take these five names from the eXmY family.
    "e4m3": Format(4, 3, specials="nan"),
    "e5m2": Format(5, 2),
    "e3m2": Format(3, 2, specials="finite"),
    "e2m3": Format(2, 3, specials="finite"),
    "e2m1": Format(2, 1, specials="finite"),
    # The formats of ml_dtypes that have no shorter name.
    "float8_e3m4": Format(3, 4),
    "float8_e4m3": Format(4, 3),
    "float8_e4m3fnuz": Format(4, 3, bias=8, specials="fnuz"),
    "float8_e4m3b11fnuz": Format(4, 3, bias=11, specials="fnuz"),
    "float8_e5m2fnuz": Format(5, 2, bias=16, specials="fnuz"),
}
CATALOGUE = MappingProxyType({name: fmt.named(name) for name, fmt in _ROWS.items()})
Format.names = tuple(CATALOGUE)


@dataclass(frozen=True, init=False, repr=False)
class Unsigned(Format):
    """For scales: the magnitudes of the `Format` with the same arguments, under the same codes."""

    signed = False

    @property
    def layout(self) -> Layout:
        return super().layout | {"signed": False}

    @property
    def as_float(self) -> Format:
        return Format(**{key: getattr(self, key) for key in LAYOUT_KEYS})


# These names mean something only as a scale's format, so a user may give them to other formats.
UNSIGNED = {"ue5m3": Unsigned(5, 3, specials="nan").named("ue5m3")}
