"""`NumberFormat`: what gfjax asks of a format, whichever kind it is."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from gfjax.display import Setting

Layout = dict[str, int | str | list[float]]


class NumberFormat(Setting, ABC):
    """A finite set of float32 values, each with a code. Each kind is a frozen dataclass."""

    names: ClassVar[tuple[str, ...]] = ()  # those that `gfjax formats` lists and errors suggest
    patterns: ClassVar[tuple[str, ...]] = ()  # of its other names, such as "intN"
    _name: str | None = None

    ties = "even"  # the way they go when no rounding mode is named
    signed = True  # without negative values it can only store scales
    signed_zero = False
    needs_scale = False  # it is of no use unscaled, and so is no format for a scale
    twos_complement = False  # a negative value's code is that, and not a sign and a magnitude
    full_range = False  # the negative values go one step further than the positive ones
    has_zero_point = False  # a scale comes with a code that stands for zero
    subnormal_limit = 0.0  # telemetry counts the nonzero magnitudes below it as subnormal
    inf_code: int | None = None
    nan_code: int | None = None  # the code that every NaN encodes as

    @classmethod
    def from_name(cls, name: str) -> "NumberFormat | None":
        """The format of this kind that has this name in lower case, if there is one."""
        return None

    def check_values(self) -> None:
        """Refuses a format that only an accumulator's total can have."""
        return

    @property
    def name(self) -> str:
        """The name it was given, else its name in the catalogue, else a description."""
        return self._name or self._own_name()

    def named(self, name: str) -> Self:
        """The same format under another name."""
        twin = copy.copy(self)
        vars(twin)["_name"] = name
        return twin

    @abstractmethod
    def _own_name(self) -> str:
        """A name that means this format and no other."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """All that defines it. Run ids hash this and files store it, so its keys never change."""

    @property
    @abstractmethod
    def as_float(self) -> Any:
        """A signed `Format` on whose grid its values lie. Unless it is a table, they fill that."""

    @property
    @abstractmethod
    def bits(self) -> int:
        """The width of a code."""

    @property
    def largest(self) -> float:
        """The largest finite value."""
        return self.as_float.largest

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return self.as_float.smallest

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has the full precision."""
        return self.as_float.smallest_normal

    @property
    def eps(self) -> float:
        """The gap between neighbours that have the full precision, over their binade's start."""
        return self.as_float.eps

    @property
    def top(self) -> float:
        """What a float scale takes the largest magnitude to."""
        return self.largest

    @property
    def span(self) -> tuple[float, float] | None:
        """Its lowest and highest values, unless they are as far from zero as each other."""
        return None

    @property
    def table(self) -> Any:
        """Itself if it is a `Table`, and else None."""
        return None

    def code_fields(self, code: int) -> str:
        """A code's binary digits, with a space between its fields."""
        return format(code, f"0{self.bits}b")

    def __str__(self) -> str:
        return self.name
