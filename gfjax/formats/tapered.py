"""Posits and takums, whose precision is greatest near 1 and tapers toward both ends."""

import functools
import re
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from gfjax.display import Arguments
from gfjax.errors import GfjaxError
from gfjax.formats.protocol import Layout, NumberFormat
from gfjax.formats.tables import Table


@dataclass(frozen=True, repr=False)
class Tapered(Table):
    """Codes are in two's complement, and 100…0 is NaN. It rounds the code, and never to zero.

    Its `values` are those that float32 holds.
    """

    width: int

    def __post_init__(self) -> None:
        vars(self)["nan_code"] = 1 << (self.width - 1)

    @abstractmethod
    def _sizes(self, codes: np.ndarray, width: int) -> np.ndarray:
        """The float64 values of positive codes, in a format like this one of any width."""

    @property
    def bits(self) -> int:
        return self.width

    @functools.cached_property
    def _positives(self) -> np.ndarray:
        """The values of the codes from 1 up, whether or not float32 holds them."""
        return self._sizes(np.arange(1, 2 ** (self.width - 1)), self.width)

    @functools.cached_property
    def _held(self) -> np.ndarray:
        """The positive codes whose values float32 holds."""
        with np.errstate(over="ignore", under="ignore"):
            return 1 + np.flatnonzero(self._positives.astype(np.float32) == self._positives)

    @functools.cached_property
    def values(self) -> np.ndarray:
        sizes = self._positives[self._held - 1]
        return np.concatenate([-sizes[::-1], [0], sizes]).astype(np.float32)

    @property
    def codes(self) -> np.ndarray:
        return np.concatenate([2**self.width - self._held[::-1], [0], self._held])

    @property
    def by_code(self) -> np.ndarray:
        """A value that float32 cannot hold gives way to the nearest that it can."""
        inside = np.clip(self._positives, self.smallest, self.largest)
        sizes = inside.astype(np.float32)  # every float32 in a gap of `values` is one of them
        return np.concatenate([[0], sizes, [np.nan], -sizes[::-1]]).astype(np.float32)

    @property
    def lower_is_odd(self) -> np.ndarray:
        """Where float32 skips codes, odd and even go on taking turns. Zero is even."""
        steps_from_largest = np.arange(len(self._held))[:0:-1]
        above_zero = np.append(False, (self._held[-1] - steps_from_largest) % 2 == 1)
        return np.concatenate([~above_zero[::-1], above_zero])

    @property
    def boundaries(self) -> np.ndarray:
        """The values of the format that is one bit longer, but only zero gives zero."""
        longer = self._sizes(2 * self._held[:-1] + 1, self.width + 1)
        sizes = self._positives[self._held - 1]
        between = np.where(np.diff(self._held) == 1, longer, (sizes[:-1] + sizes[1:]) / 2)
        return np.concatenate([-between[::-1], [0, 0], between])

    @property
    def boundary_errors(self) -> np.ndarray:
        return np.zeros(len(self.values) - 1)

    @functools.cached_property
    def _fraction_bits(self) -> np.ndarray:
        """Of the codes from 1 up."""
        exponents = np.frexp(self._positives)[1]
        _, binade, sizes = np.unique(exponents, return_inverse=True, return_counts=True)
        return np.ceil(np.log2(sizes)).astype(int)[binade]

    def code_fields(self, code: int) -> str:
        """The sign, all that gives the exponent, and the fraction."""
        digits = super().code_fields(code)
        end = self.width - self._fraction_bits[max(int(digits[1:], 2), 1) - 1]
        return f"{digits[0]} {digits[1:end]} {digits[end:]}".rstrip()

    def _full(self) -> str:
        return self._brief()


@dataclass(frozen=True, repr=False)
class Posit(Tapered):
    """A sign, a regime in unary, exponent bits and a fraction. The 2022 standard has 2 of those."""

    exp_bits: int = 2
    names = ("posit8", "posit16")
    patterns = ("positN", "positNeE")

    def __post_init__(self) -> None:
        if not 3 <= self.width <= 16:
            raise GfjaxError(
                f"cannot simulate {self.width}-bit posits: they have 3 to 16 bits here"
            )
        if not 0 <= self.exp_bits <= 3:
            raise GfjaxError(
                f"cannot simulate posits with {self.exp_bits} exponent bits: they have 0 to 3 here"
            )
        super().__post_init__()

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        match = re.fullmatch(r"posit([0-9]{1,3})(?:e([0-9]{1,3}))?", name)
        return Posit(int(match[1]), int(match[2] or 2)) if match else None

    def _sizes(self, codes: np.ndarray, width: int) -> np.ndarray:
        body = width - 1
        is_large = codes >> (body - 1) == 1
        run = body - np.frexp(np.where(is_large, 2**body - 1 - codes, codes))[1]
        regime = np.where(is_large, run - 1, -run)
        left = np.maximum(body - run - 1, 0)  # the bits after the regime
        exponent, fraction = np.divmod(2**self.exp_bits * (regime + codes % 2**left / 2**left), 1)
        return np.ldexp(1 + fraction, exponent.astype(int))

    @property
    def layout(self) -> Layout:
        if self.exp_bits == 2:
            return {"posit": self.width}
        return {"posit": self.width, "es": self.exp_bits}

    def _own_name(self) -> str:
        return f"posit{self.width}" + ("" if self.exp_bits == 2 else f"e{self.exp_bits}")

    def _arguments(self) -> Arguments:
        return list(self.layout.values()), {}


@dataclass(frozen=True, repr=False)
class Takum(Tapered):
    """Hunhold's linear takum: a sign, a direction, 3 regime bits, a characteristic and a fraction.

    The regime says how long the characteristic is, and the two give the exponent.
    """

    names = ("takum8", "takum16")
    patterns = ("takumN",)

    def __post_init__(self) -> None:
        if not 8 <= self.width <= 16:
            raise GfjaxError(
                f"cannot simulate {self.width}-bit takums: they have 8 to 16 bits here"
            )
        super().__post_init__()

    @classmethod
    def from_name(cls, name: str) -> NumberFormat | None:
        match = re.fullmatch(r"takum([0-9]{1,3})", name)
        return Takum(int(match[1])) if match else None

    def _sizes(self, codes: np.ndarray, width: int) -> np.ndarray:
        head, rest = np.divmod(codes / 2 ** (width - 5), 1)
        is_large = head >= 8
        length = np.where(is_large, head - 8, 7 - head)
        first = np.where(is_large, 2**length - 1, 1 - 2 ** (length + 1))
        exponent, fraction = np.divmod(first + rest * 2**length, 1)
        return np.ldexp(1 + fraction, exponent.astype(int))

    @property
    def layout(self) -> Layout:
        return {"takum": self.width}

    @property
    def hashed_as(self) -> tuple[object, ...]:
        return *super().hashed_as, "takum"  # the width alone is a posit's

    def _own_name(self) -> str:
        return f"takum{self.width}"

    def _arguments(self) -> Arguments:
        return [self.width], {}
