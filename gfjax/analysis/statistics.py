"""Differences between runs that are paired by seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gfjax.errors import GfjaxError

INCONCLUSIVE = "inconclusive"


class Paired(NamedTuple):
    """A mean difference, its 95% interval, and what that says. See `paired`.

    Attributes:
        mean: The mean of arm minus baseline, or None if a loss is missing.
        low, high: The ends of its 95% interval, or None with a single seed too.
        verdict: `worse`, `better`, `within noise`, `diverged` or None.

    >>> gf.analysis.paired([2.0], [2.5])
    Paired(mean=0.5, low=None, high=None, verdict=None)
    """

    mean: float | None
    low: float | None
    high: float | None
    verdict: str | None


def paired(baseline_losses: Sequence[float | None], arm_losses: Sequence[float | None]) -> Paired:
    """Arm minus baseline, seed by seed, with a 95% Student's t interval on the mean.

    For n differences with mean m and standard deviation s, that is m ± t(0.975, n - 1) · s / √n.
    The verdict is `worse`, `better` or `within noise`, by whether the interval holds zero. One
    seed gives no interval and no verdict. A loss that is None or not finite gives no figures at
    all, since the seeds that survived would flatter the rest; if it is the arm's, the verdict
    is `diverged`.

    Args:
        baseline_losses: The baseline's loss for each seed.
        arm_losses: The arm's loss for the same seeds, in the same order.

    >>> gf.analysis.paired([2.0, 2.1, 1.9], [2.11, 2.19, 2.0]).verdict
    'worse'
    """
    baseline, arm = np.array(baseline_losses, float), np.array(arm_losses, float)
    if baseline.ndim != 1 or baseline.shape != arm.shape or not arm.size:
        raise GfjaxError(
            f"expected one loss for each seed on both sides; got shapes {baseline.shape} "
            f"and {arm.shape}"
        )
    if not np.isfinite(arm).all():
        return Paired(None, None, None, "diverged")
    if not np.isfinite(baseline).all():
        return Paired(None, None, None, None)
    mean, low, high = interval(arm - baseline)
    return Paired(mean, low, high, verdict(low, high))


def verdict(low: float | None, high: float | None, equivalent: bool = True) -> str | None:
    """What the interval of a difference says. Tables also give what `is_equivalent` found.

    An interval that holds zero shows no likeness if it also holds differences that matter.
    """
    if low is None or high is None:
        return None
    if low > 0:
        return "worse"
    if high < 0:
        return "better"
    return "within noise" if equivalent else INCONCLUSIVE


def is_equivalent(low: float | None, high: float | None, margin: float) -> bool:
    """Whether there is an interval, and all of it lies within ±margin."""
    return low is not None and high is not None and -margin <= low and high <= margin


def interval(values: Sequence[float] | np.ndarray) -> tuple[float, float | None, float | None]:
    """The mean, and the ends of its 95% Student's t interval. One value gives none."""
    mean = float(np.mean(values))
    if len(values) == 1:
        return mean, None, None
    reach = _reach(values, 0.975)
    return mean, mean - reach, mean + reach


def upper_bound(values: Sequence[float]) -> float:
    """What the mean stays below with 95% confidence, by a one-sided t test. Of one value, that."""
    if not np.isfinite(values).all():
        return math.inf
    return float(np.mean(values)) + (_reach(values, 0.95) if len(values) > 1 else 0)


def _reach(values: Sequence[float] | np.ndarray, quantile: float) -> float:
    """The mean's standard error, times that quantile of Student's t."""
    from scipy.special import stdtrit  # slow to import, and `import gfjax` has no need of it

    n = len(values)
    return float(stdtrit(n - 1, quantile) * np.std(values, ddof=1) / math.sqrt(n))


def seeds_needed(differences: Sequence[float], size: float) -> int | None:
    """How many seeds give a true difference of this size an 80% chance of a verdict.

    It takes the spread of the paired differences so far to be the true one. Few seeds know
    that only roughly, and fewer than two not at all.
    """
    from scipy.special import nctdtr, stdtrit

    if len(differences) < 2:
        return None
    spread = float(np.std(differences, ddof=1))
    if spread < size / 100:
        return 2

    def is_enough(n: int) -> bool:
        misses = nctdtr(n - 1, size / spread * math.sqrt(n), stdtrit(n - 1, 0.975))
        return not misses > 0.2

    known = math.ceil(min(2.801585 * spread / size, 1e9) ** 2)  # the count if the spread were known
    return next((n for n in range(max(known - 1, 2), known + 5) if is_enough(n)), known + 5)
