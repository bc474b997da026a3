"""Formats whose values are no float's grid, and so are listed."""

import functools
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
Numbers = Sequence[float] | np.ndarray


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
    def by_code(self) -> np.ndarray:
        """What each code decodes to."""
        return self.values

    @property
    def lower_is_odd(self) -> np.ndarray:
        """Of each two neighbours, whether the lower one counts as the odd one."""
        return self.codes[:-1] % 2 == 1

    @property
    def boundaries(self) -> np.ndarray:
        """Where rounding to nearest passes to the next value, as float64."""
        return (self.values[:-1].astype(np.float64) + self.values[1:]) / 2

    @property
    def boundary_errors(self) -> np.ndarray:
        """Has the sign of what float64 omits of each boundary. It is Knuth's two-sum."""
        low, high = self.values[:-1].astype(np.float64), self.values[1:].astype(np.float64)
        total = low + high
        share = total - low
        return (low - (total - share)) + (high - share)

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
        return *astuple(self.as_float), *self.layout.values()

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
        boundaries: Where rounding to nearest passes from each value to the next, in increasing
            order, as float64. By default the midpoints. A value always rounds to itself.

    >>> ternary = gf.Codebook([-1, 0, 1])
    >>> gf.quantize([-3.0, 0.4, 0.6], ternary).tolist(), ternary.bits
    ([-1.0, 0.0, 1.0], 2)
    >>> gf.quantize([0.6, 0.8], gf.Codebook([-1, 0, 1], boundaries=[-0.7, 0.7])).tolist()
    [0.0, 1.0]
    """

    entries: tuple[float, ...]
    own_boundaries: tuple[float, ...] | None
    names = ("nf4_element",)

    def __init__(self, values: Numbers, *, boundaries: Numbers | None = None) -> None:
        ordered, own = _checked_values(values), None
        if boundaries is not None:
            own = tuple(_checked_boundaries(boundaries, ordered).tolist())
        vars(self).update(entries=tuple(ordered.tolist()), own_boundaries=own)

    def __hash__(self) -> int:
        return self._digest  # every call of a compiled function asks for it

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        return Codebook(_NF4).named(name) if name == "nf4_element" else None

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.array(self.entries, np.float32)

    @property
    def boundaries(self) -> np.ndarray:
        return np.array(self.own_boundaries) if self.own_boundaries else super().boundaries

    @property
    def boundary_errors(self) -> np.ndarray:
        if self.own_boundaries:
            return np.zeros(len(self.own_boundaries))
        return super().boundary_errors

    @property
    def _keywords(self) -> dict[str, list[float]]:
        return {"boundaries": list(self.own_boundaries)} if self.own_boundaries else {}

    @property
    def layout(self) -> Layout:
        return {"codebook": list(self.entries), **self._keywords}

    @functools.cached_property
    def _digest(self) -> int:
        boundaries = np.array(self.own_boundaries or (), "<f8")
        return zlib.crc32(self.values.astype("<f4").tobytes() + boundaries.tobytes())

    def _own_name(self) -> str:
        return f"codebook{len(self.entries)}-{self._digest:08x}"

    def _arguments(self) -> Arguments:
        return [list(self.values)], self._keywords

    def _full(self) -> str:
        boundaries = f", boundaries={list(self.own_boundaries)}" if self.own_boundaries else ""
        return f"Codebook({list(self.entries)}{boundaries})"


def _numbers(given: object) -> np.ndarray | None:
    """A flat list of real numbers as an array, and anything else as None."""
    is_flat = isinstance(given, Sequence) and all(
        isinstance(x, float) or not np.ndim(x) for x in given
    )
    array = np.asarray(given if is_flat or hasattr(given, "dtype") else None)
    return array if array.dtype.kind in "fiuV" and array.ndim == 1 else None


def _checked_values(values: object) -> np.ndarray:
    given = _numbers(values)
    if given is None or not 2 <= len(given) <= MOST_VALUES:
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
    return ordered


def _checked_boundaries(boundaries: object, values: np.ndarray) -> np.ndarray:
    given = _numbers(boundaries)
    if given is None or len(given) != len(values) - 1:
        raise GfjaxError(
            f"a codebook of {len(values)} values needs a list of {len(values) - 1} boundaries, "
            f"one between each two neighbours; got {boundaries!r:.80}"
        )
    given = given.astype(np.float64) + 0.0  # with no -0
    is_between = (values[:-1] <= given) & (given <= values[1:])
    if not is_between.all():
        i = is_between.argmin()
        raise GfjaxError(
            f"boundaries[{i}] is {given[i]}, which is not between the values {values[i]} and "
            f"{values[i + 1]}; give one between each two neighbours, in increasing order"
        )
    return given


# QLoRA's values.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
