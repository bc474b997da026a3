import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import gfjax as gf
from gfjax.analysis.probes import Predictions, kl_divergence
from tests.support import FORMATS, normal

INF, NAN = math.inf, math.nan


def test_compare_gives_the_figures_worked_out_by_hand():
    result = gf.compare(np.array([[1, 0, 4], [NAN, -2, 8]]), jnp.array([[1, -0.0, 5], [1, 2, 8]]))
    assert (result.max_rel_error, result.max_abs_error, result.nan_count) == (2, 4, 1)
    assert result.mean_rel_error == pytest.approx(2.2 / 5)
    assert (result.worst_index, result.worst_pair) == ((1, 1), (-2, 2))
    assert [pair.index for pair in result.mismatches] == [(0, 2), (1, 1)]
    assert result.sqnr_db == pytest.approx(10 * math.log10(85 / 17))
    assert result.max_ulp is None


def test_infinities_and_extremes_give_no_nan():
    same = gf.compare([INF, 1e300], [INF, 1e300])
    assert (same.max_rel_error, same.max_abs_error, same.sqnr_db) == (0, 0, INF)
    assert gf.compare([INF], [1.0]).max_rel_error == 1
    assert gf.compare([INF, 1e308], [-INF, -1e308]).mean_rel_error == 2
    assert gf.compare([1e300], [1.1e300]).sqnr_db == pytest.approx(20)


def test_nothing_but_nans_is_not_reported_as_a_match():
    result = gf.compare([1.0, 2.0], [NAN, NAN])
    assert math.isnan(result.max_rel_error)
    assert "2 (first at [0])" in str(result)


def test_pytrees_name_the_leaf_and_mismatches_stop_at_twenty():
    tree = {"a": np.ones(30), "b": [np.ones((2, 2)), 3.0]}
    other = {"a": np.full(30, 1.1), "b": [np.array([[1, 1], [2, 1]]), 3.0]}
    result = gf.compare(tree, other)
    assert (result.worst_path, result.worst_index) == ("['b'][0]", (1, 0))
    assert (len(result.mismatches), result.mismatch_count) == (20, 31)
    assert gf.compare(tree, other, threshold=0.2).mismatch_count == 1


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_max_ulp_is_the_distance_between_codes(fmt):
    codes = np.random.default_rng(0).integers(fmt.smallest_code, fmt.largest_code + 1, (5, 2))
    for a, b in codes.tolist():
        x, y = (gf.testing.decode_exact(code, fmt) for code in (a, b))
        assert gf.compare(x, y, format=fmt).max_ulp == abs(a - b)
    assert gf.compare(fmt.smallest, -fmt.smallest, format=fmt).max_ulp == 2


def test_rounding_to_nearest_errs_by_half_an_ulp_at_most():
    x = normal(0, 5000)
    assert 0.49 < gf.compare(x, gf.quantize(x, "gf16"), format="gf16").max_ulp <= 0.5


def test_the_report_dumps_aligned_values_around_the_worst():
    actual = np.arange(100.0)
    actual[50] = 1234.5
    dump = str(gf.compare(np.arange(100.0), actual)).split("\n\n")[1].splitlines()[1:]
    assert len(dump) == 8
    assert len({len(line) for line in dump}) == 1
    assert dump[4].split() == [">", "[50]", "50", "1234.5", "9.595e-01"]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [(np.ones(3), np.ones((3, 1)), "shapes differ"), ({"x": 1.0}, {"y": 1.0}, "structures differ")],
)
def test_unlike_inputs_are_refused_not_broadcast(a, b, message):
    with pytest.raises(ValueError, match=message):
        gf.compare(a, b)


def test_the_interval_is_scipys_paired_t_interval():
    a, b = normal(0, 5).astype(float), normal(1, 5).astype(float)
    result, theirs = gf.analysis.paired(a, b), stats.ttest_rel(b, a).confidence_interval(0.95)
    assert (result.low, result.high) == pytest.approx(tuple(theirs))
    verdicts = [gf.analysis.paired(a, b + shift).verdict for shift in (-9, 0, 9)]
    assert verdicts == ["better", "inconclusive", "worse"]


def test_paired_gives_no_verdict_that_the_runs_do_not_support():
    assert gf.analysis.paired([1.0], [2.0]) == (1, None, None, None)
    assert gf.analysis.paired([1, 2], [1, 2]) == (0, 0, 0, "equivalent")
    assert gf.analysis.paired([1, 2, 3], [1, None, 3]) == (None, None, None, "diverged")
    assert gf.analysis.paired([1, NAN, 3], [1, 2, 3]) == (None, None, None, None)
    with pytest.raises(ValueError, match="each seed"):
        gf.analysis.paired([1, 2], [1])


def test_kl_resolves_differences_far_below_float32s_reach():
    a = normal(0, 4, 50)
    b = a + 1e-4 * normal(1, 4, 50)
    p, q = (special.softmax(x.astype(float), -1) for x in (a, b))
    np.testing.assert_allclose(kl_divergence(a, b), stats.entropy(p, q, axis=-1), rtol=1e-6)


def test_an_error_equal_to_the_threshold_is_no_mismatch():
    assert gf.compare([1.0, 1.0], [1.0, 2.0], threshold=0).mismatch_count == 1


def test_integers_that_float64_would_confuse_are_refused():
    with pytest.raises(gf.GfjaxError, match="no exact float64"):
        gf.compare(np.array([2**53]), np.array([2**53 + 1]))


def test_logits_too_many_to_score_at_once_give_the_scores_of_the_whole():
    reference = normal(0, 5, 2**19)
    logits, targets = (
        reference + normal(1, 5, 2**19) * np.float32([[0], [0], [0], [9], [9]]),
        np.arange(5),
    )
    p, q = (special.softmax(x.astype(float), -1) for x in (reference, logits))
    loss, kl = -np.log(q.diagonal()).mean(), stats.entropy(p, q, axis=-1).mean()
    expected = {"loss": loss, "kl": kl, "top1": 0.6}
    assert Predictions(reference).score(logits, targets) == pytest.approx(expected)


@pytest.mark.parametrize("broken", [INF, NAN])
def test_logits_that_overflowed_give_no_finite_score(broken):
    scores = Predictions(np.zeros((1, 3))).score(np.array([[0, broken, 0]]), np.array([0]))
    assert not math.isfinite(scores["loss"]) and not math.isfinite(scores["kl"])
