"""Integer formats: evenly spaced values."""

import functools
import re
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from gfjax.display import Arguments, View, changed, properties
from gfjax.errors import GfjaxError
from gfjax.formats.floats import Format
from gfjax.formats.protocol import Layout, NumberFormat


@dataclass(frozen=True, repr=False)
class Integer(NumberFormat):
    """The values k / 2^point, for |k| ≤ 2^(width - 1) - 1. `full_range` adds k = -2^(width - 1).

    Its magnitudes are those of a float with one exponent bit, so the same kernel rounds to it.
    """

    width: int
    _: KW_ONLY
    point: int = 0
    full_range: bool = False
    names: ClassVar[tuple[str, ...]] = ("int4", "int8", "int4_full", "int8_full", "mxint8_element")
    patterns: ClassVar[tuple[str, ...]] = ("intN", "intN_full")
    needs_scale = twos_complement = True

    def __post_init__(self) -> None:
        if not 2 <= self.width <= 32:
            raise self._too_wide()

    def _too_wide(self) -> GfjaxError:
        return GfjaxError(
            f"cannot simulate {self.width}-bit integers: every value must be a float32, "
            "so they have 2 to 25 bits; only an `accumulator` may have up to 32"
        )

    def check_values(self) -> None:
        if self.width > 25:
            raise self._too_wide()

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        if name == "mxint8_element":
            return Integer(8, point=6, full_range=True).named(name)
        match = re.fullmatch(r"int([0-9]{1,3})(_full)?", name)
        return Integer(int(match[1]), full_range=bool(match[2])) if match else None

    def _own_name(self) -> str:
        name = f"int{self.width}_full" if self.full_range else f"int{self.width}"
        return f"{name}(point={self.point})" if self.point else name

    @property
    def layout(self) -> Layout:
        return {"bits": self.width, "point": self.point, "lopsided": self.full_range}

    @functools.cached_property
    def as_float(self) -> Format:
        self.check_values()
        return Format(1, self.width - 2, bias=3 - self.width + self.point, specials="finite")

    @property
    def smallest(self) -> float:
        return 2.0**-self.point

    @property
    def largest(self) -> float:
        return (2 ** (self.width - 1) - 1) * self.smallest

    @property
    def bits(self) -> int:
        return self.width

    @property
    def top(self) -> float:
        """In `intN_full` it is half the range's width, as in compressed-tensors."""
        return self.largest + 0.5 if self.full_range and not self.point else self.largest

    def _arguments(self) -> Arguments:
        return [self.width], changed(vars(self), point=0, full_range=False)

    def _view(self) -> View:
        lowest = -self.largest - self.smallest if self.full_range else -self.largest
        lowest = self.span[0] if self.span else lowest
        facts = {"format": self.name, "bits": self.bits, "step": self.smallest}
        return [properties(facts | {"lowest": lowest, "largest": self.largest})]

    def _full(self) -> str:
        return f"Integer(bits={self.width}, point={self.point}, lopsided={self.full_range})"


@dataclass(frozen=True, repr=False)
class UnsignedInteger(Integer):
    """The codes 0 to 2^width - 1, less a zero point. Without a scale, that is 0."""

    names = ("uint4", "uint8")
    patterns = ("uintN",)
    has_zero_point = True
    twos_complement = False

    def __post_init__(self) -> None:
        if not 1 <= self.width <= 24:
            raise GfjaxError(f"cannot simulate {self}: unsigned integers have 1 to 24 bits")

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        match = re.fullmatch(r"uint([0-9]{1,3})", name)
        return UnsignedInteger(int(match[1])) if match else None

    def _own_name(self) -> str:
        return f"uint{self.width}"

    @property
    def layout(self) -> Layout:
        return {"bits": self.width, "zero_point": True}

    @functools.cached_property
    def as_float(self) -> Format:
        """It holds each code's difference from any zero point."""
        return Integer(self.width + 1).as_float

    @property
    def largest(self) -> float:
        return 2.0**self.width - 1

    @property
    def span(self) -> tuple[float, float]:
        return 0.0, self.largest

    def _full(self) -> str:
        return f"UnsignedInteger({self.width})"
