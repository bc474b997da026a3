"""A little of each check passes here, and fails once a fault is planted in what it checks."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gfjax as gf
from gfjax.adders import sequential
from gfjax.cli import main
from gfjax.testing import checks, selftest
from gfjax.testing.selftest import describe_device, flushes_subnormals, mantissa_bits

GF16 = [gf.get_format("gf16")]


def altered(**changes):
    """A `quantize` that ignores part of what it is asked."""
    return lambda x, fmt, key=None: gf.quantize(x, gf.Quantizer(fmt, **changes), key=key)


def as_tf32(x):
    return lax.reduce_precision(x, 8, 10)


def by_reciprocal(x, y):
    return x * lax.optimization_barrier(1 / y)


FAULTS = {
    "ties away": (
        functools.partial(checks.rounding, GF16, ["nearest_even"]),
        ("quantize", altered(rounding="nearest_away")),
    ),
    "other noise": (
        functools.partial(checks.stochastic, GF16),
        ("quantize", lambda x, fmt, key: gf.quantize(x, fmt, key=jax.random.key(1))),
    ),
    "flushed input": (
        checks.narrow_inputs,
        ("quantize", lambda x, fmt: gf.quantize(x, fmt) * jnp.ones(x.shape)),
    ),
    "another scale rule": (
        functools.partial(checks.scaling, ["mxfp4"]),
        ("quantize", altered(scale=gf.Scale(32, "e8m0", "ceil"))),
    ),
    "scales one place out": (
        functools.partial(checks.scaling, ["nvfp4"]),
        ("quantize", lambda x, fmt, key: gf.quantize(x * np.float32(1 + 2**-23), fmt)),
    ),
    "a reciprocal": (checks.division, ("divide", by_reciprocal)),
    "TF32 products": (checks.products, ("matmul", lambda x, w, _: as_tf32(x) @ w)),
    "a float32 sum": (
        functools.partial(checks.accumulators, checks.ACCUMULATORS[:1]),
        ("matmul", lambda x, w, precision: gf.quantize(x @ w, "gf16")),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_check_passes_here_and_catches(name, monkeypatch):
    check, fault = FAULTS[name]
    outcome = selftest.judge(check)
    assert outcome["passed"] and outcome["values"] > 200, outcome
    monkeypatch.setattr(checks, *fault)
    outcome = selftest.judge(lambda: [next(check())])
    assert outcome["wrong"] and not outcome["passed"], outcome


def test_the_operands_reach_both_kinds_of_arithmetic():
    products_exact = jax.jit(sequential.products_exact)
    assert [bool(products_exact(*pair)) for pair in checks.operands(12, 23, 10).values()] == [
        True,
        False,
    ]


def test_a_rate_has_a_tolerance_but_a_zero_has_a_sign():
    def passes(actual, expected, tolerance=0.0):
        case = checks.Case("", {}, np.float32(actual), np.float32(expected), tolerance)
        return selftest.judge(lambda: [case])["passed"]

    assert passes(0.255, 0.25, 0.01) and passes(np.nan, -np.nan)
    assert not any([passes(0.27, 0.25, 0.01), passes(np.nan, 0.25, 0.01), passes(0.0, -0.0)])


def test_the_device_is_measured_rather_than_assumed():
    assert mantissa_bits(lambda x, w: as_tf32(x) @ w) == 10
    assert mantissa_bits(np.matmul) == 23
    assert flushes_subnormals(np.multiply) == {"operands": False, "results": False}
    assert flushes_subnormals() == {"operands": True, "results": True}


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `gfjax selftest` with only these checks, and one dtype."""
    monkeypatch.setattr(
        selftest, "describe_device", functools.partial(describe_device, ["bfloat16"])
    )

    def call(chosen, *options):
        monkeypatch.setattr(selftest, "CHECKS", chosen)
        with pytest.raises(SystemExit) as stop:
            main(["selftest", *options])
        return stop.value.code, capsys.readouterr().out

    return call


def one_wrong_bit():
    case = next(checks.division())
    actual = np.array(case.actual)
    actual.view(np.int32)[77] ^= 1
    yield case._replace(actual=actual)


def refused():
    raise NotImplementedError("no such instruction\nand a long trace")


def test_the_command_reports_the_device_and_passes(command):
    status, text = command({"division": checks.division}, "--json")
    report = json.loads(text)
    assert (status, report["passed"]) == (0, True)
    device = report["device"]
    assert (device["platform"], device["matmul_mantissa_bits"]) == ("cpu", 23)
    assert device["formats"]["bfloat16"]["conversions_differ"] == 0
    assert device["formats"]["bfloat16"]["matmul_speed"] > 0


def test_one_wrong_bit_is_shown_and_gives_status_1(command):
    status, text = command({"planted": one_wrong_bit, "division": checks.division})
    right = next(checks.division()).expected.view(np.uint32)[77]
    assert status == 1
    assert "First wrong case in planted: x / y, at [77]" in text
    assert f"(0x{right ^ 1:08X})\n  expected: " in text and f"(0x{right:08X})" in text
    assert text.endswith("Failed: planted.\n")


def test_a_gpu_also_names_its_adders(command, monkeypatch):
    device = selftest.describe_device() | {"platform": "gpu"}
    monkeypatch.setattr(selftest, "describe_device", lambda: device)
    monkeypatch.setattr(selftest, "OPERAND_DTYPES", {"tf32": "float32"})
    status, text = command({})
    assert status == 0
    assert re.search(r"tf32 +no row of `gfjax chips`", text)  # for a CPU's own sums


def test_a_check_that_cannot_run_fails_with_the_reason(command):
    status, text = command({"kernel": refused})
    assert status == 1
    assert "Could not run kernel: NotImplementedError: no such instruction\n\n" in text


@pytest.mark.exhaustive
def test_the_whole_selftest_passes_here():
    report = selftest.selftest()
    assert report["passed"], report["checks"]
    assert list(report["checks"]) == list(selftest.CHECKS)
