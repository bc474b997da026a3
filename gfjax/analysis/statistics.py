"""Differences between runs that are paired by seed, and the one rule that judges them."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gfjax.analysis.sequential import FIRST_LOOK, nominal_level
from gfjax.errors import GfjaxError

MARGIN = 0.01  # the largest difference in the loss that does not matter
INCONCLUSIVE = "inconclusive"
_MISS = 0.05
_SEQUENTIAL_MISS = 0.04  # of the 5% promised; the rest is for differences that are not quite normal


class Paired(NamedTuple):
    """A mean difference, its 95% interval, and what that says. See `paired`.

    Attributes:
        mean: The mean of arm minus baseline, or None if a loss is missing.
        low, high: The ends of its 95% interval, or None with too few seeds too.
        verdict: `equivalent`, `worse`, `better`, `inconclusive`, `diverged` or None.

    >>> gf.analysis.paired([2.0], [2.5])
    Paired(mean=0.5, low=None, high=None, verdict=None)
    """

    mean: float | None
    low: float | None
    high: float | None
    verdict: str | None


def paired(
    baseline_losses: Sequence[float | None],
    arm_losses: Sequence[float | None],
    margin: float = MARGIN,
    max_seeds: int | None = None,
    comparisons: int = 1,
) -> Paired:
    """Arm minus baseline, seed by seed, with a 95% Student's t interval on the mean.

    For n differences with mean m and standard deviation s, that is m ± t(0.975, n - 1) · s / √n.
    The verdict is `equivalent` if the interval lies within ±margin. Otherwise it is `worse` or
    `better` if the interval excludes zero, and `inconclusive` if not. One seed gives no interval
    and no verdict. A loss that is None or not finite gives no figures at all, since the seeds
    that survived would flatter the rest; if it is the arm's, the verdict is `diverged`.

    That interval is for a number of seeds fixed beforehand. To add seeds until there is a verdict,
    give `max_seeds`. Intervals then begin at the third seed, and are wider: for roughly normal
    differences, the chance that any of them ever misses is at most 5%, however one stops.

    Args:
        baseline_losses: The baseline's loss for each seed.
        arm_losses: The arm's loss for the same seeds, in the same order.
        margin: The largest difference that does not matter.
        max_seeds: The most seeds that one would run, chosen before looking. At least 3.
        comparisons: How many intervals share the 5%, such as the arms besides the baseline.

    >>> baseline, arm = [2.0, 2.1, 1.9], [2.11, 2.19, 2.0]
    >>> gf.analysis.paired(baseline, arm).verdict
    'worse'
    >>> gf.analysis.paired(baseline, arm, margin=0.2).verdict
    'equivalent'
    >>> gf.analysis.paired(baseline, arm, max_seeds=32, comparisons=5).verdict
    'inconclusive'
    """
    baseline, arm = np.array(baseline_losses, float), np.array(arm_losses, float)
    if baseline.ndim != 1 or baseline.shape != arm.shape or not arm.size:
        raise GfjaxError(
            f"expected one loss for each seed on both sides; got shapes {baseline.shape} "
            f"and {arm.shape}"
        )
    _check_settings(arm.size, margin, max_seeds, comparisons)
    if not np.isfinite(arm).all():
        return Paired(None, None, None, "diverged")
    if not np.isfinite(baseline).all():
        return Paired(None, None, None, None)
    mean, low, high = interval(arm - baseline, max_seeds, comparisons)
    return Paired(mean, low, high, verdict(low, high, margin=margin))


def _check_settings(seeds: int, margin: float, max_seeds: int | None, comparisons: int) -> None:
    if (
        isinstance(margin, bool)
        or not isinstance(margin, numbers.Real)
        or not 0 < margin < math.inf
    ):
        raise GfjaxError(f"`margin=` is a positive number, such as 0.01; got {margin!r}")
    _check_count("comparisons", comparisons, 1)
    if max_seeds is None:
        return
    _check_count("max_seeds", max_seeds, FIRST_LOOK)
    if seeds > max_seeds:
        raise GfjaxError(
            f"got {seeds} seeds, but the intervals hold only up to `max_seeds={max_seeds}`; "
            "give the most seeds that you would have run"
        )


def _check_count(name: str, count: int, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < least:
        raise GfjaxError(f"`{name}=` is a whole number, at least {least}; got {count!r}")


def verdict(low: float | None, high: float | None, *, margin: float) -> str | None:
    """What the interval of a difference in a loss says."""
    if low is None or high is None:
        return None
    if is_equivalent(low, high, margin):
        return "equivalent"
    if low > 0:
        return "worse"
    if high < 0:
        return "better"
    return INCONCLUSIVE


def is_equivalent(low: float | None, high: float | None, margin: float) -> bool:
    """Whether there is an interval, and all of it lies within ±margin."""
    return low is not None and high is not None and -margin <= low and high <= margin


def is_open(difference: Paired, margin: float) -> bool:
    """Whether more seeds could yet show on which side of the margin a difference lies.

    So an arm that is `worse` stays open while it may be so by too little to matter. No further
    seed mends a divergence, on either side.
    """
    mean, low, high, _ = difference
    if mean is None:
        return False
    if low is None or high is None:
        return True
    return not (is_equivalent(low, high, margin) or low > margin or high < -margin)


def interval(
    values: Sequence[float] | np.ndarray, max_count: int | None = None, comparisons: int = 1
) -> tuple[float, float | None, float | None]:
    """The mean, and the ends of its 95% Student's t interval. Too few values give none.

    With `max_count`, the interval is one of those that hold together from the third value to
    that one. Comparisons share the chance of a miss equally, which holds however they depend on
    each other, as those with one baseline do.
    """
    mean = float(np.mean(values))
    if len(values) < (2 if max_count is None else FIRST_LOOK):
        return mean, None, None
    if max_count is None:
        level = _MISS / comparisons
    else:
        level = nominal_level(_SEQUENTIAL_MISS / comparisons, max_count)
    reach = _reach(values, 1 - level / 2)
    return mean, mean - reach, mean + reach


def upper_bound(values: Sequence[float], look: int = 0, looks: int = 1) -> float:
    """What the mean stays below with 95% confidence, by a one-sided t test. Of one value, that.

    A search may try up to `looks` schedules on the same unseen data, and report any one of them.
    So its bounds share the 5%. Most searches end at look 0, which therefore has half of it.
    """
    if not 0 <= look < looks:
        raise ValueError(f"look {look} is not among the {looks} that share the 5%")
    if not np.isfinite(values).all():
        return math.inf
    mean = float(np.mean(values))
    if len(values) == 1:
        return mean
    if looks == 1:
        return mean + _reach(values, 1 - _MISS)
    share = 1 / 2 if look == 0 else 1 / 2 / (looks - 1)
    return mean + _reach(values, 1 - _MISS * share)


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
