"""The selftest tells chips apart by their results. Here the devices are simulated."""

import numpy as np
import pytest

import gfjax as gf
from gfjax.adders.chips import CHIPS
from gfjax.testing import selftest
from gfjax.testing.selftest import name_adders


def simulated(accumulator, taken_as=None):
    """Only the diagonal is looked at."""

    def multiply(x, w, fmt):
        precision = gf.Precision(matmul=taken_as or fmt, accumulator=accumulator)
        return np.diag(gf.einsum("ik,ki->i", x, w, precision))

    return multiply


def cases():
    for row in CHIPS:
        for fmt in row.operands:
            quick = (row.chip, fmt) == ("b200", "tf32")
            marks = () if quick else pytest.mark.exhaustive
            yield pytest.param(row, fmt, id=f"{row.chip}-{fmt}", marks=marks)


@pytest.mark.parametrize(("row", "fmt"), list(cases()))
def test_a_chip_is_named_with_just_those_that_add_alike(row, fmt):
    same = (row.operands, row.chunk, row.align, row.total)
    alike = [r.chip for r in CHIPS if (r.operands, r.chunk, r.align, r.total) == same]
    assert selftest.matching_adders(fmt, simulated(row.chip)) == alike


@pytest.mark.parametrize(
    "change",
    [{"chunk": 4}, *(pytest.param({"align": n}, marks=pytest.mark.exhaustive) for n in (24, 26))],
    ids=str,
)
def test_an_adder_one_step_from_a_chips_matches_none(change):
    options = {"chunk": 8, "align": 25} | change
    adder = gf.Accumulator(gf.Quantizer("fp32", rounding="toward_zero"), **options)
    assert selftest.matching_adders("tf32", simulated(adder)) == []


@pytest.mark.exhaustive
def test_fp8_operands_that_a_compiler_widens_are_recognised():
    found = selftest.matching_adders("e5m2", simulated("a100", "fp16"))
    assert found == ["a100 in fp16", "ada in fp16"]


def test_a_format_that_the_device_refuses_is_reported():
    def refuse(x, w, fmt):
        raise RuntimeError(f"no {fmt}")

    assert name_adders(refuse)["e4m3"] == {"matches": [], "error": "RuntimeError: no e4m3"}


@pytest.mark.parametrize("fmt", selftest.OPERAND_DTYPES)
def test_the_device_is_given_operands_that_its_format_holds(fmt):
    x, w = selftest.telling_operands(fmt)
    assert (gf.quantize(x, fmt) == x).all() and (gf.quantize(w, fmt) == w).all()


@pytest.mark.slow
def test_the_float64_adders_pass_the_selftest():
    outcome = selftest.judge(selftest.checks.other_sums)
    assert outcome["passed"] and outcome["values"] > 1000, outcome


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["mi100", "mi200", "mi300"])
def test_amds_chips_are_told_apart(chip):
    assert selftest.matching_adders("fp16", simulated(chip)) == [chip]
