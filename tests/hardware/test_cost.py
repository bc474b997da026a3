"""Area and energy: against Yosys, against Horowitz, and against sums done by hand."""

import json
import re

import numpy as np
import pytest
from scipy.stats import spearmanr

import gfjax as gf
from gfjax.adders.accumulator import adder_names
from gfjax.formats.catalogue import NAMES
from gfjax.hardware.pricing import ENERGIES
from gfjax.hardware.sizes import TRANSISTORS
from gfjax.hardware.workload import price
from gfjax.policy.cost import Work
from tests.hardware import fit
from tests.hardware.units import STANDARD, STUDY, fitted_precisions, random_precision

P, Q, A = gf.Precision, gf.Quantizer, gf.Accumulator
cost = gf.hardware.cost
INT8 = Q("int8", scale="channel")


def area(operands, adder=None):
    return cost(P(matmul=operands, accumulator=adder)).area


def assert_rising(*numbers):
    assert (np.diff(numbers) > 0).all(), numbers


@pytest.mark.hardware
def test_area_is_near_yosys_for_units_that_it_was_not_fitted_to(tmp_path):
    fitted = set(map(fit.name_of, fitted_precisions()))
    fresh = (random_precision(seed, lanes=(1, 2, 4, 8, 16)) for seed in range(3000, 3100))
    units = [p for p in fresh if fit.name_of(p) not in fitted][:30]
    counted = np.array([fit.counted_area(p, fit.transistors(tmp_path, p)) for p in units])
    modelled = np.array([fit.modelled_area(p) for p in units])
    errors, correlation = np.abs(modelled / counted - 1), spearmanr(modelled, counted).statistic
    print(f"errors {np.sort(errors).round(3)}, rank correlation {correlation:.4f}")
    assert len(errors) == 30
    assert (errors <= 0.15).sum() >= 27
    assert correlation >= 0.98


@pytest.mark.parametrize(
    "precision",
    [
        P(matmul="e4m3", accumulator=A("fp16", chunk=2, align=13)),
        P(matmul=INT8, accumulator=A("int24", chunk=2)),
    ],
    ids=str,
)
def test_a_small_unit_synthesises_to_about_its_area(precision, tmp_path):
    (counted,) = fit.transistors(tmp_path, precision)
    assert 2 * cost(precision).area == pytest.approx(counted, rel=0.15)


def test_the_constants_are_those_that_the_stored_counts_give():
    assert set(json.loads(fit.DATA.read_text("utf-8"))["transistors"]) == set(
        map(fit.name_of, fitted_precisions())
    )
    for name, transistors in fit.fit_area().items():
        assert TRANSISTORS[name] == pytest.approx(transistors, abs=0.06), name
    assert fit.fit_energy() == pytest.approx(ENERGIES, rel=0.01)


def test_energy_is_near_horowitzs_figures():
    for name, areas, energy in fit.horowitz():
        ours = areas @ list(ENERGIES.values())
        assert ours == pytest.approx(energy, rel=0.4), name


def test_wider_formats_and_adders_cost_more():
    assert_rising(*map(area, ("e2m1", "e5m2", "e4m3", "bf16", "gf16", "fp16", "posit16", "fp32")))
    assert_rising(*(area("gf16", A("fp32", chunk=16, align=n)) for n in (8, 16, 25, 29)))
    assert_rising(*(area("gf16", A("fp32", chunk=n, align=25)) for n in (64, 16, 4, 1)))
    assert_rising(*(area(name, A("exact", chunk=16)) for name in ("e4m3", "fp16", "gf16", "bf16")))
    assert_rising(*(area(INT8, total) for total in ("int16", "int24", "int32")))
    assert_rising(*(area("e4m3", A("h100", promote=n)) for n in (None, 128, 32)))
    assert_rising(
        area("gf16", "gf16"), area("gf16", "fp32"), area("gf16", A("fp32", product="gf16"))
    )


def test_block_scales_and_zero_points_have_a_price():
    assert_rising(area("e4m3"), area("mxfp8"), area(Q("e4m3", scale=gf.Scale(32))))
    assert_rising(area(INT8), area("mxint8"))
    assert area(Q("e4m3", scale="tensor")) == area("e4m3")
    assert cost(Q("uint8", scale="channel")).parts["zero points"] > 0
    assert {"scales", "promotion"} <= cost("nvfp4").parts.keys()


def test_a_precision_with_no_accumulator_gets_the_standard_unit():
    assert cost("gf16") == cost(P(matmul="gf16", accumulator=A("fp32", chunk=16, align=25)))
    assert cost("int8") == cost(INT8) == cost(P(matmul=INT8, accumulator=A("int32", chunk=16)))
    assert cost("mxint8") == cost(P(matmul="mxint8", accumulator=A("int32", chunk=16)))
    assert area("nvfp4") == area("nvfp4", A("fp32", chunk=16, align=25, promote=16))
    assert cost(P()) == cost("fp32") == cost(P(outputs="e4m3", gradients="e5m2"))
    assert cost(P(weights="e4m3")).unit.startswith("fp32 × e4m3, 16 lanes")


@pytest.mark.parametrize("adder", [None, "fp32", "exact"])
@pytest.mark.parametrize(
    "weights", ["nf4", gf.Codebook([-1, 0, 1]), Q("uint4", scale=gf.Scale(128))], ids=str
)
def test_unpacked_weights_are_priced_in_the_activations_format(weights, adder):
    unpacked = cost(P(weights=weights, activations="bf16", accumulator=adder))
    assert unpacked == cost(P(matmul="bf16", accumulator=adder))


def test_every_precision_that_can_be_simulated_has_a_price():
    operands = [Q(name) for name in NAMES]
    operands = [
        Q(q, scale="tensor") if q.format.needs_scale and not q.scale else q for q in operands
    ]
    scales = [
        "delayed",
        "calibrated",
        "learned",
        np.ones(3),
        gf.Scale((8, 8)),
        gf.Scale(24, "ue5m3"),
    ]
    operands += [Q(name, scale=scale) for name in ("e4m3", "uint4") for scale in scales[1:]]
    operands += [Q("e4m3", scale="delayed", rounding="stochastic"), Q(gf.Codebook([0, 1e-40, 3]))]
    adders = [None, "gf16", "takum16", "int16", A(gf.Codebook([-1, 0, 1])), *adder_names()]
    adders += [A("fp32", chunk=32, align=13, promote=32), A("mi300", promote=16)]
    adders += [A("posit8", chunk=8, product="bf16"), A("fp32", chunk=5, tree=True)]
    priced = set()
    for operand in operands:
        for adder in adders:
            precision = P(activations=operand, weights=operand, accumulator=adder)
            try:
                if adder:
                    precision.accumulator.scheme(operand, operand)
            except gf.GfjaxError:
                with pytest.raises(gf.GfjaxError):
                    cost(precision)
                continue
            found = cost(precision)
            assert 0 < found.area < 1e6 and 0 < found.energy < 100, found
            assert sum(found.parts.values()) == pytest.approx(found.area)
            priced.add(adder)
    assert priced == set(adders)


def test_a_caller_cannot_change_the_next_ones_parts():
    cost("gf16").parts.clear()
    assert cost("gf16").parts["multipliers"] > 0


def test_a_models_area_is_the_mean_over_multiply_adds_and_time():
    workload = {"small": [Work(1, 2, 4, 4)], "large": [Work(3, 2, 4, 4)]}
    layers = {"small": [P("e4m3"), P("e4m3"), P("e2m1")], "large": [P("bf16"), P("gf16"), P()]}
    found = price(workload, layers, [0.25, 0.75, 0], training=False, examples=2)
    large = 0.25 * area("bf16") + 0.75 * area("gf16")
    assert found.area == pytest.approx((area("e4m3") + 3 * large) / 4)
    assert found.units == {cost(name).unit: area(name) for name in ("gf16", "bf16", "e4m3")}
    assert price({}, {}, [1], training=False, examples=1) == (area("fp32"), 0, {})


def test_training_prices_the_backward_matmuls_too():
    precision = P(matmul="e4m3", gradients="e5m2", weight_grad=P(matmul="bf16", accumulator="h100"))
    found = price({"x": [Work(1, 2, 4, 4)]}, {"x": [precision]}, [1], training=True, examples=2)
    mixed = cost(P(activations="e5m2", weights="e4m3")).area
    assert found.area == pytest.approx((area("e4m3") + mixed + area("bf16", "h100")) / 3)


@pytest.mark.parametrize("tokens", [1, 50])
def test_energy_is_arithmetic_and_bytes_whatever_the_batch(tokens):
    precision = P(weights="mxfp4", activations="bf16", outputs="e4m3")
    memory = gf.hardware.Memory(sram=2, dram=100, batch=10)
    given = {"x": [Work(1, tokens, 64, 8)]}, {"x": [precision]}, [1]
    found = price(*given, training=True, examples=tokens, memory=memory)
    weights = 64 * 8 * 4.25 / 8
    expected = 64 * 8 * cost(precision).energy + 2 * (64 * 2 + 8) + 100 * weights / 10
    assert found.energy == pytest.approx(expected)


@pytest.mark.parametrize("given", [{"sram": -1}, {"dram": "9"}, {"dram": np.nan}, {"batch": 0}])
def test_bad_constants_of_memory_are_refused(given):
    with pytest.raises(gf.GfjaxError, match=next(iter(given))):
        gf.hardware.Memory(**given)


def test_the_manuals_table_has_todays_figures():
    page = (fit.DATA.parents[2] / "docs/hardware.md").read_text("utf-8")
    for name, precision in (*STUDY.items(), *STANDARD.items()):
        found = cost(precision)
        assert re.search(rf"`{name}` .* {found.area:,.0f} \| {found.energy:.2f} ", page)
