"""Formats whose values are no float's grid: codebooks and posits."""

import functools
import re
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from gfjax.display import Arguments, Rows, View
from gfjax.errors import GfjaxError
from gfjax.formats.floats import CATALOGUE, Format
from gfjax.formats.protocol import Layout, NumberFormat

MOST_VALUES = 2**16


class Table(NumberFormat):
    """A format that lists its values. If it has a `nan_code`, Inf becomes NaN too."""

    @property
    @abstractmethod
    def values(self) -> np.ndarray:
        """As float32, in increasing order."""

    @property
    def table(self) -> "Table":
        return self

    @property
    def as_float(self) -> Format:
        return CATALOGUE["fp32"]

    @property
    def codes(self) -> np.ndarray:
        """Of each of the values."""
        return np.arange(len(self.values))

    @property
    def boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """Where rounding to nearest passes to the next value: a float64, and what that omits."""
        low, high = self.values[:-1].astype(np.float64), self.values[1:].astype(np.float64)
        near = low + high
        share = near - low  # Knuth's two-sum
        return near / 2, (low - (near - share)) + (high - share)

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @functools.cached_property
    def largest(self) -> float:
        return float(np.abs(self.values).max())

    @functools.cached_property
    def smallest(self) -> float:
        return float(np.abs(self.values[self.values != 0]).min())

    @property
    def smallest_normal(self) -> float:
        return self.smallest

    @property
    def span(self) -> tuple[float, float] | None:
        low, high = map(float, self.values[[0, -1]])
        return None if low == -high else (low, high)

    @property
    def eps(self) -> float:
        """At the value that is the most steps from zero, counted in the step below it."""
        values = self.values.astype(np.float64)
        return 2 / float((np.maximum(-values[:-1], values[1:]) / np.diff(values)).max())

    @property
    def hashed_as(self) -> tuple[object, ...]:
        """In the run id of a model that rounds to it."""
        return *astuple(self.as_float), *astuple(self)  # type: ignore[call-overload]

    def _view(self) -> View:
        pairs = zip(self.codes.tolist(), self.values, strict=True)
        rows = [(self.code_fields(code), str(value)) for code, value in pairs]
        return [f"{self.name}, of {self.bits} bits", Rows(("code", "value"), rows, (0,))]


@dataclass(frozen=True, init=False, repr=False)
class Codebook(Table):
    """A format that holds any set of values. It is accepted wherever a format is.

    It rounds to the nearest value, with ties to the even index, and saturates. A value's code is
    its index in increasing order. A scale takes amax to the largest magnitude among the values.

    Args:
        values: From 2 to 65,536 different finite numbers, which are stored as float32.

    >>> ternary = gf.Codebook([-1, 0, 1])
    >>> gf.quantize([-3.0, 0.4, 0.6], ternary).tolist(), ternary.bits
    ([-1.0, 0.0, 1.0], 2)
    """

    entries: tuple[float, ...]
    names = ("nf4_element",)

    def __init__(self, values: Sequence[float] | np.ndarray) -> None:
        is_flat = isinstance(values, Sequence) and not any(map(np.ndim, values))
        given = np.asarray(values if is_flat or hasattr(values, "dtype") else [])
        if given.dtype.kind not in "fiuV" or given.ndim != 1 or not 2 <= len(given) <= MOST_VALUES:
            raise GfjaxError(
                f"a codebook is a list of 2 to {MOST_VALUES} numbers, such as [-1, 0, 1]; "
                f"got {values!r:.80}"
            )
        with np.errstate(over="ignore"):
            ordered = np.sort(given.astype(np.float32)) + np.float32(0)  # with no -0
        if not np.isfinite(ordered).all():
            raise GfjaxError("a codebook's values must be finite float32; leave out Inf and NaN")
        if twice := ordered[1:][ordered[1:] == ordered[:-1]].tolist():
            raise GfjaxError(f"as float32, the codebook has {twice[0]:g} twice; leave one out")
        vars(self)["entries"] = tuple(ordered.tolist())

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        return Codebook(_NF4).named(name) if name == "nf4_element" else None

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.array(self.entries, np.float32)

    @property
    def layout(self) -> Layout:
        return {"codebook": list(self.entries)}

    def _own_name(self) -> str:
        digest = zlib.crc32(self.values.astype("<f4").tobytes())
        return f"codebook{len(self.entries)}-{digest:08x}"

    def _arguments(self) -> Arguments:
        return [list(self.values)], {}

    def _full(self) -> str:
        return f"Codebook({list(self.entries)})"


@dataclass(frozen=True, repr=False)
class Posit(Table):
    """A posit of the 2022 standard: a sign, a regime in unary, 2 exponent bits and a fraction."""

    width: int
    names = ("posit8", "posit16")
    patterns = ("positN",)

    def __post_init__(self) -> None:
        if not 3 <= self.width <= 16:
            raise GfjaxError(
                f"cannot simulate {self.width}-bit posits: they have 3 to 16 bits here"
            )
        vars(self)["nan_code"] = 1 << (self.width - 1)

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        match = re.fullmatch(r"posit([0-9]{1,3})", name)
        return Posit(int(match[1])) if match else None

    @property
    def values(self) -> np.ndarray:
        return _posit_values(self.width)

    @property
    def codes(self) -> np.ndarray:
        return (super().codes - len(self.values) // 2) % 2**self.width

    @property
    def boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of the posit that is one bit longer, but only zero gives zero."""
        between = _posit_values(self.width + 1)[2:-1:2].astype(np.float64)
        middle = len(between) // 2
        between[middle - 1 : middle + 1] = 0
        return between, np.zeros_like(between)

    @property
    def layout(self) -> Layout:
        return {"posit": self.width}

    def _own_name(self) -> str:
        return f"posit{self.width}"

    def _arguments(self) -> Arguments:
        return [self.width], {}

    def _full(self) -> str:
        return f"Posit({self.width})"


@functools.cache
def _posit_values(width: int) -> np.ndarray:
    codes, body = np.arange(1, 2 ** (width - 1)), width - 1
    is_large = codes >> (body - 1) == 1
    run = body - np.frexp(np.where(is_large, 2**body - 1 - codes, codes))[1]
    left = np.maximum(body - run - 1, 0)  # the bits after the regime
    exponent, fraction = np.divmod(4 * (codes % 2**left) / 2**left, 1)
    sizes = (1 + fraction) * 2 ** (4 * np.where(is_large, run - 1, -run) + exponent)
    return np.concatenate([-sizes[::-1], [0], sizes]).astype(np.float32)


# QLoRA's values.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
