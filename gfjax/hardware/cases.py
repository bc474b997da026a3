"""Inputs for a unit's testbench: random codes, aimed at each way in which a sum can go wrong."""

import math
from typing import NamedTuple

import numpy as np

from gfjax.formats import Format, NumberFormat
from gfjax.formats.integer import Integer
from gfjax.testing.reference import decode_exact, has_code

GROUPS = (
    *("random", "range", "cancellation", "ties", "window"),
    *("underflow", "overflow", "specials", "codes"),
)
Span = tuple[int, int]  # the lowest and the highest exponent


class Port(NamedTuple):
    """The codes that one port takes. A format of None is e8m0."""

    format: NumberFormat | None

    @property
    def bits(self) -> int:
        return self.format.bits if self.format else 8

    @property
    def span(self) -> Span:
        ends = (self.format.smallest, self.format.largest) if self.format else (2**-127, 2**127)
        return math.frexp(ends[0])[1] - 1, math.frexp(ends[1])[1] - 1

    @property
    def digits(self) -> int:
        if isinstance(self.format, Integer):
            return self.format.width
        return 1 - round(math.log2(self.format.eps)) if self.format else 1

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The codes of neighbouring values. They saturate, and lose a sign that has no code."""
        format = self.format
        if format is None:
            return np.clip(np.frexp(values)[1] + 126, 0, 254).astype(np.int64)
        if isinstance(format, Integer):
            lowest = -(2 ** (format.width - 1)) if format.twos_complement else 0
            steps = values if format.twos_complement else np.abs(values)
            steps = np.clip(steps / format.smallest, lowest, lowest + 2**format.width - 1)
            return np.rint(steps).astype(np.int64) % 2**format.width
        values = np.clip(values, -format.largest, format.largest)
        if not isinstance(format, Format):
            return format.table.codes[np.searchsorted(format.table.values, values)]
        exponents = np.frexp(np.maximum(np.abs(values), 2.0**format.min_exponent))[1] - 1
        steps = np.rint(np.ldexp(np.abs(values), format.man_bits - exponents)).astype(np.int64)
        sizes = np.maximum((exponents + np.int64(format.bias - 1)) * 2**format.man_bits + steps, 0)
        negative = np.signbit(values) & format.signed & (format.signed_zero | (sizes > 0))
        return sizes + negative * format.sign_code

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Of values that it holds, with Inf and NaN."""
        assert self.format
        inf, nan = self.format.inf_code or 0, self.format.nan_code or 0
        conditions = [np.isnan(values), values == np.inf, values == -np.inf]
        specials = [nan, inf, inf + 2 ** (self.bits - 1)]
        return np.select(conditions, specials, self.nearest(np.nan_to_num(values)))

    def values(self, codes: np.ndarray) -> np.ndarray:
        """As float64."""
        format = self.format
        if format is None:
            return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127))
        if isinstance(format, Integer):
            negative = format.twos_complement & (codes >= 2 ** (format.width - 1))
            return np.where(negative, codes - 2**format.width, codes) * format.smallest
        format = format.as_float if isinstance(format, Format) else format
        distinct, places = np.unique(codes, return_inverse=True)
        return np.array([decode_exact(code, format) for code in distinct.tolist()])[places]

    def extremes(self) -> np.ndarray:
        """The codes of zero and Inf with each sign, or those in their places."""
        half = 2 ** (self.bits - 1)
        inf = (self.format and self.format.inf_code) or half - 1
        return np.array([0, half, inf, inf, half + inf, half + inf])

    def landmarks(self) -> np.ndarray:
        """The codes on and beside those, 1, and the first normal number."""
        half = 2 ** (self.bits - 1)
        marks = [*np.unique(self.extremes() % half), *self.nearest(np.ones(1))]
        if isinstance(self.format, Format):
            marks.append(2**self.format.man_bits)
        near = np.add.outer(marks, [-1, 0, 1]).ravel()
        return np.concatenate([near, near + half]) % (2 * half)

    def holds(self, value: float) -> bool:
        return self.format is None or has_code(value, self.format)


class Draws:
    """Each method gives a row for each vector. The rows of a group are neighbours."""

    def __init__(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.groups = np.array(GROUPS)[np.arange(count) * len(GROUPS) // count]
        self._is_extreme = self.chance(0.5)  # every port then takes extremes, so that they meet

    def among(self, *groups: str) -> np.ndarray:
        return np.isin(self.groups, groups)[:, None]

    def whole(self, low: np.ndarray | int, high: np.ndarray | int, width: int = 1) -> np.ndarray:
        """From low to high, both included."""
        return self.rng.integers(low, np.add(high, 1), (len(self.groups), width))

    def chance(self, share: float, width: int = 1) -> np.ndarray:
        return self.rng.random((len(self.groups), width)) < share

    def split(self, exponents: np.ndarray, first: Span, second: Span) -> list[np.ndarray]:
        """Two exponents within their spans, whose sum is as near to this as they can come."""
        total = np.clip(exponents, first[0] + second[0], first[1] + second[1])
        low, high = np.maximum(first[0], total - second[1]), np.minimum(first[1], total - second[0])
        own = self.whole(low, high, total.shape[1])
        return [own, total - own]

    def significands(self, width: int = 1) -> np.ndarray:
        """From 1 to 2. Short ones make ties, and those that are all ones make carries."""
        random = 1 + self.rng.random((len(self.groups), width))
        short = np.where(self.chance(0.5, width), 1, np.floor(4 * random) / 4)
        is_short = self.among("ties") | self.chance(0.15)
        is_full = self.among("window", "overflow") & self.chance(0.3)
        return np.where(is_short, short, np.where(is_full, 2 - 2.0 ** -self.whole(1, 24), random))

    def signs(self, width: int = 1) -> np.ndarray:
        agree = self.chance(0.2) | self.among("overflow")
        return np.where(np.where(agree, self.chance(0.5), self.chance(0.5, width)), -1.0, 1.0)

    def codes(self, port: Port, values: np.ndarray) -> np.ndarray:
        """The nearest codes. In the last two groups some give way to landmarks, or to any bits."""
        width = values.shape[1]

        def pick(codes: np.ndarray) -> np.ndarray:
            return codes[self.whole(0, len(codes) - 1, width)]

        marks = np.where(self._is_extreme, pick(port.extremes()), pick(port.landmarks()))
        odd = np.where(self.among("specials"), marks, self.whole(0, 2**port.bits - 1, width))
        chosen = self.among("specials", "codes") & self.chance(1 / (width + 1), width)
        return np.where(chosen, odd, port.nearest(values))

    def targets(self, total: Span, products: Span) -> np.ndarray:
        """The exponent near which each sum is to lie."""
        low, high = max(total[0], products[0]), min(total[1], products[1])
        low, high = min(low, high), max(low, high)
        conditions = [self.among(name) for name in ("range", "underflow", "overflow")]
        ends = total[0] + self.whole(-4, 12), total[1] + self.whole(-5, 2)
        return np.select(conditions, [self.whole(*products), *ends], self.whole(low, high))

    def scales(self, ports: list[Port], exponents: np.ndarray) -> list[np.ndarray]:
        """The codes of one scale or two, whose product is near 2^exponents."""
        spans = [port.span for port in ports] + [(0, 0)]
        parts = self.split(exponents, spans[0], spans[1])
        return [
            self.codes(port, np.ldexp(self.significands(), part))
            for port, part in zip(ports, parts, strict=False)
        ]

    def operands(
        self, a: Port, b: Port, lanes: int, exponents: np.ndarray, window: int
    ) -> list[np.ndarray]:
        """The codes of a and b, whose largest products are near 2^exponents."""
        is_first = np.arange(lanes) == self.whole(0, lanes - 1)
        spread = a.span[1] + b.span[1] - a.span[0] - b.span[0]
        below = np.select(
            [self.among("window"), self.among("range"), self.among("ties")],
            [
                window + self.whole(-3, 3, lanes),
                self.whole(0, spread, lanes),
                self.whole(0, window + 2, lanes),
            ],
            self.whole(0, 4, lanes),
        )
        parts = self.split(exponents - np.where(is_first, 0, below), a.span, b.span)
        x, y = (np.ldexp(self.significands(lanes), part) for part in parts)
        x *= self.signs(lanes)
        flips = self.chance(0.5, lanes) & (b.format is not None and b.format.span is None)
        x, y = np.where(flips, -x, x), np.where(flips, -y, y)
        if half := lanes // 2:
            mirrored = self.among("cancellation") & self.chance(0.7) & self.chance(0.9, half)
            x[:, -half:] = np.where(mirrored, -x[:, :half], x[:, -half:])
            y[:, -half:] = np.where(mirrored, y[:, :half], y[:, -half:])
        is_sparse = self.among("ties", "specials", "underflow") & self.chance(0.6)
        is_blank = self.among("specials") & self.chance(0.3)
        vanishes = (is_sparse & ~is_first & self.chance(0.8, lanes)) | is_blank
        on_a = self.chance(0.5, lanes)
        x, y = np.where(vanishes & on_a, 0 * x, x), np.where(vanishes & ~on_a, 0 * y, y)
        return [self.codes(a, x), self.codes(b, y)]

    def addends(self, sums: np.ndarray, targets: np.ndarray, span: Span, digits: int) -> np.ndarray:
        """Values for c, given the sum that each will meet."""
        sums = np.nan_to_num(sums, posinf=0, neginf=0)
        own = np.where(sums == 0, targets, np.frexp(sums)[1] - 1)
        exponents = np.select(
            [self.among("range"), self.among("ties"), self.among("underflow", "overflow")],
            [self.whole(*span), own + digits + self.whole(-4, 1), targets + self.whole(-2, 2)],
            own
            + np.where(self.chance(0.5), self.whole(-3, 3), self.whole(-digits - 6, digits + 6)),
        )
        long = 1 + self.rng.random(sums.shape)
        values = np.ldexp(np.where(self.chance(0.5), long, self.significands()), exponents)
        nudges = 1 + self.whole(-2, 2) * 2.0 ** -(digits - self.whole(0, 3))
        cancels = self.among("cancellation", "window", "underflow") & self.chance(0.5)
        values = np.where(cancels, -sums * nudges, values * self.signs())
        is_zero = self.chance(0.1) | (self.among("specials") & self.chance(0.3))
        return np.where(is_zero, 0 * values, values)
