"""The search's parts, on degradations that are made up, so that the true answer is known."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

import gfjax as gf
from gfjax.analysis.probes import kl_divergence, mean_kl
from gfjax.analysis.statistics import seeds_needed, upper_bound
from gfjax.policy import Plan
from gfjax.policy.cost import Work, mean_bits
from gfjax.policy.export import as_data, policy_file
from gfjax.search import allocation
from gfjax.search.algorithm import Effort, Search
from gfjax.search.scans import GradientScan, NoiseScan, SensitivityScan
from gfjax.search.schedules import SearchSpace
from tests.support import normal

FORMATS = tuple(map(gf.Quantizer, ("e6m3", "e6m5", "e6m7", "gf16", "e6m12", "fp32")))
LAYERS = [f"blocks.{i}.{kind}" for i in range(12) for kind in ("up", "down")] + ["head"]


def space_of(layers, role="matmul", others=(), formats=FORMATS):
    workload = {name: [Work(1, 8, 64, 1 + i % 5)] for i, name in enumerate(layers)}
    depths = dict.fromkeys([*layers, *others], 0.0)
    return SearchSpace(role, formats, tuple(layers), depths, workload, training=False)


def degradation_of(layers, seed=0):
    """Each layer has a gain of its own, and a mantissa bit is worth a factor of four."""
    gains = np.exp(2 * normal(seed, len(layers)))
    return lambda schedule: sum(
        float(gain) * 4.0**-q.format.man_bits * (q.format.bits < 32)
        for gain, q in zip(gains, schedule, strict=True)
    )


def search(space, degradation, budget, *, direct=True, verify=None):
    scan = (SensitivityScan if direct else NoiseScan)(space, degradation)
    scan.begin(lambda done: None)
    found = Search(
        scan, budget, Effort(12, 4, (4,)), degradation, verify or (lambda s: [degradation(s)])
    )
    return found, found.run()


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_finds_what_enumeration_finds(seed):
    bits, degradation = np.exp(normal(seed, 2, 5, 4)).astype(float)
    degradation[0, 0] = math.inf
    every = list(itertools.product(range(4), repeat=5))
    allowed = [choice for choice in every if allocation.total(degradation, choice) <= 6]
    best = min(allowed, key=lambda choice: allocation.total(bits, choice))
    assert allocation.cheapest(bits, degradation, 6) == best
    assert allocation.cheapest(bits, degradation, 1e-9) == tuple(degradation.argmin(1))


def test_estimates_reach_the_direct_scans_bits_with_far_fewer_measurements():
    space, degradation = space_of(LAYERS), degradation_of(LAYERS)
    (_, exact), (found, guessed) = (
        search(space, degradation, 1e-2, direct=d) for d in (True, False)
    )
    assert guessed.values[0] <= 1e-2
    assert space.bits(guessed.schedule) == pytest.approx(space.bits(exact.schedule), rel=0.005)
    assert np.isnan(found.scan.measured).mean() > 0.3
    assert found.scan.check().largest_factor < 1.2


def test_a_gradient_scan_measures_large_and_missing_entries_and_adds_float32s_noise():
    space, small = space_of(LAYERS), degradation_of(LAYERS)
    rounded = [[space.alone(i, q) for q in FORMATS[:-1]] for i in range(len(LAYERS))]
    second_order = np.array([list(map(small, row)) for row in rounded])
    predicted = second_order.copy()
    predicted[3] = np.nan

    def degradation(schedule):
        return min(small(schedule), 0.05) + 3e-7

    scan = GradientScan(space, degradation, lambda formats: predicted)
    scan.begin(lambda done: None)
    assert second_order.max() > 0.2 and second_order.min() < 1e-8
    assert scan.table()[:, :-1] == pytest.approx(np.minimum(second_order, 0.05) + 3e-7, rel=1e-3)
    assert np.isnan(scan.measured).mean() > 0.65 and not scan.table()[:, -1].any()


def test_the_check_exposes_estimates_that_are_wrong():
    space, rng = space_of(LAYERS), np.random.default_rng(0)
    scan = NoiseScan(space, lambda schedule: math.exp(5 * rng.normal()))
    scan.begin(lambda done: None)
    assert scan.check().median_factor > 10


def test_it_steps_back_until_the_unseen_data_agrees():
    space, degradation = space_of(LAYERS), degradation_of(LAYERS)
    found, winner = search(
        space, degradation, 1e-2, verify=lambda s: [2.9 * degradation(s), 3 * degradation(s)] * 3
    )
    assert found.attempts[0].bound > 1e-2 >= winner.bound > 0.7e-2
    assert len(found.attempts) == 2


def exceeded_share(noise, count, searches):
    """Of searches of a model whose damage is known, those that report a bound below it.

    `noise(rng, count)` has mean 0, and is in budgets. Each schedule draws its own.
    """
    space, damage = space_of(LAYERS[:4], formats=FORMATS[:5]), degradation_of(LAYERS[:4])
    exceeded = 0
    for seed in range(searches):
        rng = np.random.default_rng(seed)
        budget = 10 ** rng.uniform(-3.5, -1.5)

        def verify(schedule, rng=rng, budget=budget):
            return list(damage(schedule) + budget * noise(rng, count))

        _, winner = search(space, damage, budget, verify=verify)
        exceeded += damage(winner.schedule) > winner.bound
    return exceeded / searches


@pytest.mark.slow
def test_a_search_that_steps_back_exceeds_its_bound_at_most_once_in_twenty():
    assert exceeded_share(lambda rng, count: rng.standard_normal(count), 5, 400) <= 0.05


def test_the_bounds_of_the_longest_search_share_the_five_percent():
    space, degradation = space_of(LAYERS[:8]), degradation_of(LAYERS[:8])
    values = 0.0101 + 1e-6 * np.array([-1, 0, 1])
    found, _ = search(space, degradation, 1e-2, verify=lambda s: values)
    levels = [stats.t(2, values.mean(), stats.sem(values)).sf(a.bound) for a in found.attempts]
    assert len(levels) > 7 and 0.045 < sum(levels) < 0.050001


def test_where_nothing_meets_the_budget_the_closest_is_the_safest():
    space, degradation = space_of(LAYERS, formats=FORMATS[:2]), degradation_of(LAYERS)
    _, closest = search(space, degradation, 1e-9)
    assert closest.bound > 1e-9
    assert closest.schedule == space.uniform(FORMATS[1])


@pytest.mark.parametrize("role", ["matmul", "compute"])
def test_the_written_policy_gives_each_layer_its_format_whatever_the_names(role, tmp_path):
    layers = [*LAYERS, "head.inner", "we[i]rd*", "no", "ünï: #x", "blocks.1"]
    options = (*FORMATS[:2], gf.Quantizer(gf.Format(5, 4, bias=9), scale="channel"))
    space = space_of(layers, role, others=["blocks.3.norm"], formats=options)
    for seed in range(5):
        schedule = tuple(
            options[i] for i in np.random.default_rng(seed).integers(0, 3, len(layers))
        )
        rules = [{"layers": glob, role: as_data(q)} for glob, q in space.rules(schedule)]
        (tmp_path / "p.yaml").write_text(policy_file(rules, "a\nb"), encoding="utf-8")
        plan = Plan.of(gf.Policy.load(tmp_path / "p.yaml"), list(space.depths))
        assert tuple(plan.layers[name][0].weights for name in layers) == schedule
        assert space.bits(schedule) == mean_bits(space.workload, plan.layers, [1], training=False)
        assert (plan.layers["blocks.3.norm"][0].outputs or FORMATS[-1]) == FORMATS[-1]


def test_a_regular_schedule_is_written_in_few_rules():
    wide = {f"blocks.{i}.down" for i in range(12)} | {"blocks.2.up", "blocks.7.up", "head"}
    rules = space_of(LAYERS).rules(tuple(FORMATS[3 * (name in wide)] for name in LAYERS))
    assert [(glob, str(q)) for glob, q in rules] == [
        ("*", "gf16"),
        ("blocks.*.up", "e6m3"),
        ("blocks.[27].up", "gf16"),
    ]


@pytest.mark.parametrize("size", [1e-5, 1e-2, 1, 100])
def test_the_quick_kl_matches_float64_at_every_size(size):
    reference = 4 * normal(0, 16, 500) + 30
    reference[:, 0] = -np.inf
    logits = reference + np.float32(size) * normal(1, 16, 500)
    expected = kl_divergence(reference, logits).mean()
    assert float(mean_kl(reference, logits)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_hold_zero_95_times_in_100_where_nothing_differs(seeds):
    rng = np.random.default_rng(seeds)
    shared = 2 + 0.01 * rng.standard_normal((4000, 1, seeds))
    pairs = shared + 0.001 * rng.standard_normal((4000, 2, seeds))
    found = [gf.analysis.paired(a, b) for a, b in pairs]
    held = [each.low <= 0 <= each.high for each in found]
    assert np.mean(held) == pytest.approx(0.95, abs=0.01)
    assert np.mean([upper_bound(b - a) >= 0 for a, b in pairs]) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("size", [0.3, 1, 2])
def test_the_seeds_needed_resolve_a_difference_four_times_in_five(size):
    needed = seeds_needed([-(0.5**0.5), 0.5**0.5], size)  # a spread of 1

    def power(n):
        runs = size + np.random.default_rng(n).standard_normal((40_000, n))
        return np.mean(stats.ttest_1samp(runs, 0, axis=1).pvalue < 0.05)

    assert power(needed) > 0.795 and power(needed - 1) < 0.805
    assert (seeds_needed([0, 0], size), seeds_needed([1], size)) == (2, None)


def test_a_cheaper_single_format_that_holds_wins():
    space, degradation = space_of(LAYERS), degradation_of(LAYERS)
    single = space.uniform(FORMATS[3])
    budget = 1.01 * degradation(single)
    _, winner = search(
        space, degradation, budget, verify=lambda s: [degradation(s) * (s != single) * 1e6]
    )
    assert winner.schedule == single


def test_the_next_best_schedules_come_in_order_and_none_comes_twice():
    bits, degradation = np.exp(normal(0, 2, 3, 3)).astype(float)
    every = itertools.product(range(3), repeat=3)
    cheaper = [choice for choice in every if allocation.total(bits, choice) < 5]
    cheaper.sort(key=lambda choice: allocation.total(degradation, choice))
    tried = []
    for _ in range(3):
        tried.append(allocation.next_best(bits, degradation, 5, 100, tried))
    assert tried == cheaper[:3]


def test_the_frontier_holds_only_schedules_that_no_cheaper_one_beats():
    space = space_of(LAYERS[:1], formats=FORMATS[:3])
    found, _ = search(space, lambda s: {FORMATS[0]: 2, FORMATS[1]: 3, FORMATS[2]: 1}[s[0]], 1.5)
    assert [(space.bits(each), d) for each, d in found.frontier()] == [(10, 2), (14, 1)]
