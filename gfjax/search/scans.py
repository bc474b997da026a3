"""Three ways to find the degradation from each layer alone in each format."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from gfjax.analysis.fisher import corrected, to_measure
from gfjax.analysis.probes import sqnr_db
from gfjax.analysis.roles import Candidate, precision_of, without_gptq
from gfjax.linalg import matmul
from gfjax.policy.paths import any_block
from gfjax.progress import counted_off
from gfjax.results.scores import EstimateCheck, RoleScan
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.search.schedules import Schedule, SearchSpace, counted_format

CHECKS = 24  # estimates, drawn at random, that are then measured
_ANCHOR_DB = 50  # the SQNR to measure at: far from float32's own noise, and from saturation
_MANY_ALIKE = 3  # with this many layers of one kind, it pays to measure one in every format
_TINY = 1e-30
_NOISE = 1e-6  # up to here, a measurement may be float32's own rounding errors


@functools.cache
def _log_noise(candidate: Candidate) -> float:
    """The log of its noise power, on values with heavier tails than the normal's, as a model's."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((32, 256)) * np.exp(rng.standard_normal((32, 256)) / 2)).astype("f4")
    key = jax.random.key(0)
    candidate = without_gptq(candidate)
    if isinstance(candidate, Quantizer):
        if candidate.scale and candidate.scale.is_calibrated:
            candidate = Quantizer(candidate, scale="tensor")
        db = sqnr_db(x, quantize(x, Quantizer(candidate, kahan=False), key=key))
    else:
        summed = matmul(x[:16], x[16:].T, precision_of("accumulator", candidate), key)
        db = sqnr_db(x[:16] @ x[16:].T, summed)
    return -(min(db, 150) if db > 0 else 0) * math.log(10) / 10


@dataclasses.dataclass
class SensitivityScan:
    """It measures every layer in every format."""

    space: SearchSpace
    probe: Callable[[Schedule], float]
    name = "direct"
    is_rough = False  # whether a search should measure each estimate that it would rest on

    def __post_init__(self) -> None:
        shape = len(self.space.layers), len(self.space.formats)
        self.measured = np.full(shape, np.nan)  # Inf: it broke
        if FLOAT32 in self.space.formats:
            self.measured[:, self.space.formats.index(FLOAT32)] = 0

    def measure(self, layer: int, column: int) -> float:
        if np.isnan(self.measured[layer, column]):
            degradation = self.probe(self.space.alone(layer, self.space.formats[column]))
            self.measured[layer, column] = degradation if math.isfinite(degradation) else math.inf
        return float(self.measured[layer, column])

    def begin(self, advance: Callable[[int], None]) -> None:
        """Does the work that `table` needs. `advance` is told how many layers are done."""
        self._measure_where(np.isnan(self.measured), advance)

    def _measure_where(self, wanted: np.ndarray, advance: Callable[[int], None]) -> None:
        for layer, row in enumerate(wanted):
            advance(layer)
            for column in np.flatnonzero(row).tolist():
                self.measure(layer, column)

    def table(self) -> np.ndarray:
        """By layer and format: the measurement, or else the estimate."""
        return self.measured.copy()

    def check(self) -> EstimateCheck | None:
        """Measures some estimates. It gives the factors by which those above the noise were off."""
        table, open_places = self.table(), np.argwhere(np.isnan(self.measured))
        drawn = np.random.PCG64(0).random_raw(len(open_places)).argsort()[:CHECKS]
        places = counted_off("checking estimates", open_places[drawn])
        pairs = [(table[i, j], self.measure(i, j)) for i, j in places]
        if not pairs:
            return None
        pairs = [(estimate, found) for estimate, found in pairs if found > _NOISE]
        factors = sorted(max(pair) / min(pair) for pair in np.maximum(pairs, _NOISE).tolist())
        return EstimateCheck(
            count=len(pairs),
            below_noise=len(drawn) - len(pairs),
            median_factor=float(np.median(factors)) if factors else None,
            largest_factor=float(factors[-1]) if factors else None,
            pairs=[[float(a), b] for a, b in pairs],
        )

    def results(self) -> RoleScan:
        check, layers = self.check(), self.space.layers
        damage = dict(zip(layers, self.table().tolist(), strict=True))
        measured = dict(zip(layers, (~np.isnan(self.measured)).tolist(), strict=True))
        return RoleScan(damage=damage, measured=measured, check=check, scan=self.name)


@dataclasses.dataclass
class GradientScan(SensitivityScan):
    """It takes the entries from `predict`, as in `fisher.py`, and measures the doubtful ones."""

    predict: Callable[[Sequence[Quantizer]], np.ndarray]
    name = "gradient"

    def begin(self, advance: Callable[[int], None]) -> None:
        predicted = np.zeros(self.measured.shape, np.float32)
        if columns := [i for i, q in enumerate(self.space.formats) if q != FLOAT32]:
            formats = [counted_format(self.space.formats[i]) for i in columns]
            predicted[:, columns] = self.predict(formats)
        self._measure_where(np.asarray(to_measure(predicted)), advance)
        self._estimates = np.asarray(corrected(predicted, self.measured), np.float64)

    def table(self) -> np.ndarray:
        return np.where(np.isnan(self.measured), self._estimates, self.measured)


class NoiseScan(SensitivityScan):
    """It measures some entries, and estimates the others from the formats' noise.

    While errors are small, a layer's degradation is in proportion to its format's noise power. So
    an estimate carries the layer's own measurements over to other formats by their noise on test
    data, and then by how those formats fared in layers of the same kind.
    """

    name, is_rough = "estimate", True

    def begin(self, advance: Callable[[int], None]) -> None:
        """Measures each layer once, and one layer of each kind throughout."""
        columns = list(range(len(self.space.formats)))
        columns.sort(key=lambda c: abs(self._noise[c] + _ANCHOR_DB * math.log(10) / 10))
        for layer, kind in enumerate(self._kinds):
            advance(layer)
            (members,) = np.nonzero(self._kinds == kind)
            is_sample = len(members) >= _MANY_ALIKE and layer == members[len(members) // 2]
            for column in columns:
                if 0 < self.measure(layer, column) < math.inf and not is_sample:
                    break

    @functools.cached_property
    def _kinds(self) -> np.ndarray:
        return np.array([any_block(layer) for layer in self.space.layers])

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        return np.array(list(map(_log_noise, self.space.formats)))

    def table(self) -> np.ndarray:
        if not np.isnan(self.measured).any():
            return self.measured.copy()
        known = np.isfinite(self.measured) & (self.measured > 0)
        gains = np.log(np.where(known, self.measured, 1)) - self._noise  # per unit of noise power
        table, order = self.measured.copy(), np.argsort(self._noise)
        for layer in np.flatnonzero(known.any(1)).tolist():
            residuals = self._residuals(layer, gains, known)
            own = order[known[layer, order]]
            gain = np.interp(self._noise, self._noise[own], (gains[layer] - residuals)[own])
            estimates = np.maximum(np.exp(gain + residuals + self._noise), _TINY)
            table[layer] = np.where(np.isnan(table[layer]), estimates, table[layer])
        return table

    def _residuals(self, layer: int, gains: np.ndarray, known: np.ndarray) -> np.ndarray:
        """By format: how much worse than its noise it does in the best-known layer of this kind."""
        (members,) = np.nonzero(self._kinds == self._kinds[layer])
        other = members[np.argmax(known[members].sum(1))]
        usual = np.median(gains[other, known[other]])
        return np.where(known[other] & (other != layer), gains[other] - usual, 0)
