"""The rule that gives verdicts, and how often it errs on simulated differences."""

import math

import numpy as np
import pytest
from scipy import stats

import gfjax as gf
from gfjax.analysis.statistics import Paired, is_open, upper_bound

MARGIN = 0.01


def judge(differences, **settings):
    return gf.analysis.paired(np.zeros(len(differences)), differences, **settings)


def reaches(last, comparisons):
    """The half-width of `paired`'s interval at each look, in standard errors."""
    values = np.resize([1.0, -1.0], last)
    looks = (
        (judge(values[:n], max_seeds=last, comparisons=comparisons), stats.sem(values[:n]))
        for n in range(3, last + 1)
    )
    return np.array([(found.high - found.mean) / error for found, error in looks])


def intervals(differences, comparisons=1):
    """The ends after each seed from the third, for many arms at once. Seeds are the last axis."""
    n = np.arange(3, differences.shape[-1] + 1)
    mean = np.cumsum(differences, -1)[..., 2:] / n
    variance = (np.cumsum(differences**2, -1)[..., 2:] - n * mean**2) / (n - 1)
    reach = reaches(n[-1], comparisons) * np.sqrt(variance / n)
    return mean - reach, mean + reach


def last_look(differences, **settings):
    """The count at which an arm closes, and what is found there."""
    for n in range(1, len(differences) + 1):
        found = judge(differences[:n], max_seeds=len(differences), **settings)
        if not is_open(found, MARGIN):
            break
    return n, found


@pytest.mark.parametrize(
    ("mean", "reach", "verdict", "stays_open"),
    [
        (0, 0.009, "equivalent", False),
        (0.0014, 0.001, "equivalent", False),
        (-0.0014, 0.001, "equivalent", False),
        (0.009, 0.002, "worse", True),
        (-0.009, 0.002, "better", True),
        (0.02, 0.009, "worse", False),
        (-0.02, 0.009, "better", False),
        (0.02, 0.26, "inconclusive", True),
        (0.005, 0.006, "inconclusive", True),
    ],
)
def test_the_verdict_follows_from_the_interval_and_the_margin(mean, reach, verdict, stays_open):
    deviation = reach * math.sqrt(3) / stats.t.ppf(0.975, 2)
    found = judge(mean + deviation * np.array([-1, 0, 1]))
    assert (found.low, found.high) == pytest.approx((mean - reach, mean + reach))
    assert (found.verdict, is_open(found, MARGIN)) == (verdict, stays_open)


def test_an_arm_stays_open_until_its_third_seed_unless_a_run_diverges():
    assert judge([0, 0], max_seeds=32) == Paired(0, None, None, None)
    assert last_look(np.zeros(32)) == (3, Paired(0, 0, 0, "equivalent"))
    assert last_look([0, math.nan, 0]) == (2, Paired(None, None, None, "diverged"))
    assert not is_open(gf.analysis.paired([None], [1], max_seeds=32), MARGIN)


def test_comparisons_share_the_chance_of_a_miss_at_a_fixed_count():
    differences = np.random.default_rng(0).standard_normal(5)
    found = judge(differences, comparisons=5)
    expected = stats.ttest_1samp(differences, 0).confidence_interval(0.99)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_seeds": 2}, "at least 3"),
        ({"max_seeds": 8.5}, "whole number"),
        ({"max_seeds": 3}, "got 4 seeds"),
        ({"comparisons": 0}, "at least 1"),
        ({"comparisons": True}, "whole number"),
        *(({"margin": bad}, "positive number") for bad in (0, -1, math.nan, math.inf, "1", None)),
    ],
)
def test_settings_that_promise_nothing_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        judge([1, 2, 3, 4], **settings)


@pytest.mark.parametrize(
    ("last", "arms", "tables"),
    [(3, 1, 40_000), (4, 1, 40_000), (32, 1, 40_000), (32, 20, 8000), (1000, 1, 5000)],
)
def test_intervals_hold_together_and_are_little_wider_than_that_needs(last, arms, tables):
    differences = np.random.default_rng(last).standard_normal((tables, arms, last))
    low, high = intervals(differences, arms)
    assert 0.025 < ((low > 0) | (high < 0)).any((1, 2)).mean() < 0.046


@pytest.mark.parametrize("arms", [1, 20])
@pytest.mark.parametrize("losses", ["normal", "heavy-tailed", "skewed"])
def test_arms_that_do_not_differ_from_one_baseline_are_seldom_worse_or_better(arms, losses):
    noise = {"normal": stats.norm(), "heavy-tailed": stats.t(3), "skewed": stats.expon()}[losses]
    runs = noise.rvs((4000, 1 + arms, 32), random_state=np.random.default_rng(arms))
    low, high = intervals(runs[:, 1:] - runs[:, :1], arms)
    assert ((low > 0) | (high < 0)).any((1, 2)).mean() < 0.05


@pytest.mark.parametrize("deviation", [0.001, 0.005, 0.02])
def test_an_arm_that_differs_by_the_margin_is_seldom_equivalent(deviation):
    low, high = intervals(np.random.default_rng(0).normal(MARGIN, deviation, (10_000, 32)))
    assert ((low >= -MARGIN) & (high <= MARGIN)).any(1).mean() < 0.025


def test_an_equal_arm_with_half_the_margins_deviation_is_decided_in_eight_seeds():
    ends = [last_look(arm) for arm in np.random.default_rng(0).normal(0, 0.005, (300, 32))]
    assert np.median([count for count, _ in ends]) <= 8
    assert {found.verdict for _, found in ends} == {"equivalent"}


@pytest.mark.parametrize("count", [3, 32])
def test_a_search_that_reports_its_first_bound_within_the_budget_seldom_understates(count):
    looks, damage = 8, 1.001  # every schedule is just over the budget of 1
    searches = np.random.default_rng(count).normal(damage, 0.3, (1000, looks, count))

    def understated(bound):
        return np.mean([any(bound(*each) <= 1 for each in enumerate(own)) for own in searches])

    assert understated(lambda look, values: upper_bound(values)) > 0.25
    assert 0.03 < understated(lambda look, values: upper_bound(values, look, looks)) < 0.065


def test_the_bounds_of_a_search_share_exactly_five_percent():
    values = np.random.default_rng(0).standard_normal(6)
    bounds = [upper_bound(values, look, 8) for look in range(8)]
    chances = [stats.ttest_1samp(values, bound, alternative="less").pvalue for bound in bounds]
    assert (chances[0], sum(chances)) == pytest.approx((0.025, 0.05))
    with pytest.raises(ValueError, match="not among"):
        upper_bound(values, 8, 8)
