"""Differences between runs that are paired by seed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gfjax.errors import GfjaxError


class Paired(NamedTuple):
    """A mean difference, its 95% interval, and what that says. See `paired`."""

    mean: float | None
    low: float | None
    high: float | None
    verdict: str | None


def paired(baseline_losses: Sequence[float | None], arm_losses: Sequence[float | None]) -> Paired:
    """Arm minus baseline, seed by seed, with a 95% Student's t interval on the mean.

    The verdict is `worse`, `better` or `within noise`, by whether the interval holds zero. One
    seed gives no interval and no verdict. A loss that is None or not finite gives no figures at
    all, since the seeds that survived would flatter the rest; if it is the arm's, the verdict
    is `diverged`.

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
    if low is None or high is None:
        return Paired(mean, None, None, None)
    return Paired(mean, low, high, "worse" if low > 0 else "better" if high < 0 else "within noise")


def interval(values: Any) -> tuple[float, float | None, float | None]:
    """The mean, and the ends of its 95% Student's t interval. One value gives none."""
    from scipy.special import stdtrit  # slow to import, and `import gfjax` has no need of it

    mean, n = float(np.mean(values)), len(values)
    if n == 1:
        return mean, None, None
    reach = float(stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n))
    return mean, mean - reach, mean + reach
