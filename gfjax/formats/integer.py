"""Integer formats: evenly spaced values, coded in two's complement."""

import math
from dataclasses import dataclass

from gfjax.display import Arguments, View, changed, properties
from gfjax.errors import GfjaxError
from gfjax.formats.floats import Format
from gfjax.formats.protocol import Facts, Layout


@dataclass(frozen=True, init=False, repr=False)
class Integer(Format):
    """The values k / 2^point, for |k| ≤ 2^(bits - 1) - 1. `full_range` adds k = -2^(bits - 1).

    Its magnitudes are those of a float with one exponent bit, so the same kernel rounds to it.
    It has no -0.
    """

    full_range: bool = False
    needs_scale = twos_complement = True
    signed_zero = False
    subnormal_limit = 0.0

    def __init__(self, bits: int, *, point: int = 0, full_range: bool = False) -> None:
        if not 2 <= bits <= 25:
            raise GfjaxError(
                f"cannot simulate {bits}-bit integers: every value must be a float32, "
                "so they have 2 to 25 bits"
            )
        vars(self).update(full_range=full_range)
        super().__init__(1, bits - 2, bias=3 - bits + point, specials="finite")

    @property
    def top(self) -> float:
        """In `intN_full` it is half the range's width, as in compressed-tensors."""
        is_full = self.full_range and self.smallest == 1
        return self.largest + 0.5 if is_full else self.largest

    @property
    def layout(self) -> Layout:
        return {"bits": self.bits, "point": self.bias + self.bits - 3, "lopsided": self.full_range}

    @property
    def facts(self) -> Facts:
        no_fields = dict.fromkeys(("exp_bits", "man_bits", "bias"))
        return no_fields | {"specials": "integer", "ratio": math.nan, "golden_pct": math.nan}

    def code_fields(self, code: int) -> str:
        return format(code, f"0{self.bits}b")

    def _arguments(self) -> Arguments:
        options = {"point": self.layout.get("point", 0), "full_range": self.full_range}
        return [self.bits], changed(options, point=0, full_range=False)

    def _view(self) -> View:
        lowest = self.span[0] if self.span else -self.largest - self.full_range * self.smallest
        facts = {"format": self.name, "bits": self.bits, "step": self.smallest}
        return [properties(facts | {"lowest": lowest, "largest": self.largest})]

    def _full(self) -> str:
        return super()._full().replace("Format", "Integer", 1)


@dataclass(frozen=True, init=False, repr=False)
class UnsignedInteger(Integer):
    """The codes 0 to 2^bits - 1, less a zero point. Without a scale, that is 0.

    Its float fields are those of the signed integers that hold every such difference.
    """

    has_zero_point = True
    twos_complement = False

    def __init__(self, bits: int) -> None:
        if not 1 <= bits <= 24:
            raise GfjaxError(f"cannot simulate uint{bits}: unsigned integers have 1 to 24 bits")
        super().__init__(bits + 1)

    @property
    def bits(self) -> int:
        return self.man_bits + 1

    @property
    def span(self) -> tuple[float, float]:
        return 0.0, self.largest

    @property
    def layout(self) -> Layout:
        return {"bits": self.bits, "zero_point": True}

    def _full(self) -> str:
        return f"UnsignedInteger({self.bits})"


_ROWS = {
    "int4": Integer(4),
    "int8": Integer(8),
    "int4_full": Integer(4, full_range=True),
    "int8_full": Integer(8, full_range=True),
    "uint4": UnsignedInteger(4),
    "uint8": UnsignedInteger(8),
    "mxint8_element": Integer(8, point=6, full_range=True),
}
INTEGERS = {name: fmt.named(name) for name, fmt in _ROWS.items()}
