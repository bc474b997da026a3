"""`Histogram`: all that an operand has met in calibration, and the fixed scale that suits it."""

from collections.abc import Iterable

import numpy as np

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantizer import Quantizer

_DROPPED = 12  # of a float32's bits. The bins are then 0.05% wide or less.
_BINS = 2 ** (32 - _DROPPED)
_CANDIDATES = 2 ** (np.arange(-256, 17, dtype=np.float32) / 32)  # times an extreme, for `mse`
_LEAST = np.float32(2.0**-126)


class Histogram:
    """How far the values reach to each side of zero, and the counts of the bins in use."""

    def __init__(self) -> None:
        self.below = self.above = np.float32(0)
        self.bins, self.counts = np.zeros((2, 0), np.intp)

    @staticmethod
    def of(parts: Iterable["Histogram"]) -> "Histogram":
        whole, counts = Histogram(), np.zeros(_BINS, np.intp)
        for part in parts:
            whole.add(np.array([-part.below, part.above]), binned=False)
            counts[part.bins] += part.counts
        whole._count(counts)
        return whole

    @property
    def amax(self) -> np.float32:
        return np.maximum(self.below, self.above)

    def add(self, x: np.ndarray, binned: bool) -> None:
        self.below = np.maximum(self.below, -x.min(initial=0))
        self.above = np.maximum(self.above, x.max(initial=0))
        if binned:
            self._count(np.bincount(x.ravel().view(np.uint32) >> _DROPPED, minlength=_BINS))

    def _count(self, counts: np.ndarray) -> None:
        counts[self.bins] += self.counts
        self.bins = np.flatnonzero(counts)
        self.counts = counts[self.bins]

    @property
    def _centres(self) -> np.ndarray:
        return ((self.bins.astype(np.uint32) << _DROPPED) | 1 << _DROPPED - 1).view(np.float32)

    def fit(self, quantizer: Quantizer, rule: str | float) -> tuple[np.float32, np.float32]:
        """A scale and a zero point."""
        fmt, zero = quantizer.format, np.float32(0)
        if not np.isfinite(self.amax):
            raise GfjaxError("it meets Inf or NaN in float32, so no scale suits it; check the data")
        if not self.amax:
            return np.float32(1), zero
        if fmt.has_zero_point:
            below, above = self._range(fmt, rule)
            top = below + above
        else:
            below, top = zero, self._magnitude(fmt, rule)
        if top < _LEAST and not isinstance(rule, str):
            raise GfjaxError(f"{rule:g}% of its values are zero; use a higher percentile")
        scale = max(top / np.float32(fmt.top), _LEAST)
        return scale, np.rint(below / scale)

    def _percentile(self, x: np.ndarray, rule: float, most: np.float32) -> np.float32:
        if rule == 100:
            return most
        found = np.percentile(x, rule, method="inverted_cdf", weights=self.counts)
        return np.clip(np.float32(found), 0, most)

    def _magnitude(self, fmt: NumberFormat, rule: str | float) -> np.float32:
        """What the format's largest value stands for."""
        if not isinstance(rule, str):
            return self._percentile(np.abs(self._centres), rule, self.amax)
        if rule == "max":
            return self.amax
        spare = (0, (1 << len(self.bins).bit_length()) - len(self.bins))  # so few shapes compile
        x, counts = np.pad(self._centres / self.amax, spare), np.pad(self.counts, spare)
        steps = _CANDIDATES[:, None] / np.float32(fmt.top)
        lost = np.asarray(quantize(x / steps, Quantizer(fmt, overflow="saturate"))) * steps - x
        return self.amax * _CANDIDATES[np.argmin(np.square(lost) @ counts)]

    def _range(self, fmt: NumberFormat, rule: str | float) -> tuple[np.float32, np.float32]:
        """How far the codes reach below zero and above it. `mse` moves both ends, and then each."""
        if not isinstance(rule, str):
            below = self._percentile(-self._centres, rule, self.below)
            return below, self._percentile(self._centres, rule, self.above)
        if rule == "max":
            return self.below, self.above
        x, ends = self._centres / self.amax, np.array([self.below, self.above]) / self.amax
        for moving in ([True, True], [True, False], [False, True]):
            tried = ends * np.where(moving, _CANDIDATES[:, None], np.float32(1))
            steps = tried.sum(1, keepdims=True) / np.float32(fmt.largest)
            zeros = np.rint(tried[:, :1] / steps)
            lost = np.clip(np.rint(x / steps), -zeros, fmt.largest - zeros) * steps - x
            ends = tried[np.argmin(np.square(lost) @ self.counts)]
        return ends[0] * self.amax, ends[1] * self.amax
