"""AMD's chips against the exact reference. `tests/peers` holds both to MMA-Sim."""

import jax
import numpy as np
import pytest

import gfjax as gf
from gfjax.adders.amd import AMD_CHIPS
from gfjax.testing.sums import matmul_exact
from tests.linalg.test_aligned import W, X, check_against_the_reference, scaled
from tests.support import assert_same_bits, normal, sweep

A, P, Q = gf.Accumulator, gf.Precision, gf.Quantizer


@pytest.mark.parametrize(
    "row", sweep(AMD_CHIPS, slice(1, None, 3)), ids=lambda r: f"{r.chip}-{r.operands[0]}"
)
def test_each_chip_matches_the_reference_on_hard_operands(row):
    for seed in range(4):
        check_against_the_reference(seed, row.operands[0], row.operands[-1], A(row.chip), 19)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["mi100", "mi200", "mi300"])
def test_a_promoted_total_matches_the_reference(chip):
    check_against_the_reference(0, "bf16", "bf16", A(chip, promote=8), 19)


def test_block_scales_multiply_the_total_as_it_is_promoted():
    expected = np.zeros((9, 6), np.float32)
    for (x, left), (w, right) in zip(scaled(X, 8, "fp16"), scaled(W.T, 8, "fp16"), strict=True):
        expected += matmul_exact(x, w.T, "mi200", "fp16") * (left * right.T)
    precision = P(matmul=Q("fp16", scale=gf.Scale(8)), accumulator=A("mi200", promote=8))
    assert_same_bits(gf.matmul(X, W, precision), expected)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        (P(matmul="e4m3", accumulator="mi300"), "float8_e4m3fnuz/float8_e5m2fnuz"),
        (P(matmul="tf32", accumulator="mi200"), "mi200 has no tensor core for tf32"),
        (P(accumulator="mi100"), "fp32 × fp32"),
        (P(matmul=Q("fp16", scale=gf.Scale(16)), accumulator="mi300"), "use promote=16"),
    ],
    ids=str,
)
def test_operands_that_a_chip_lacks_are_refused(precision, message):
    with pytest.raises(gf.GfjaxError, match=message):
        jax.eval_shape(lambda: gf.matmul(X, W, precision))


@pytest.mark.slow
def test_rows_that_are_made_longer_give_the_same_results():
    w, c = np.tile(W[:, :4], 32), normal(2, 9, 128)
    precision = P(matmul=Q("fp16", scale="channel"), accumulator=A("mi300", promote=8))
    found = gf.matmul(X, w, precision, initial=c)
    assert_same_bits(found[:, 1:], gf.matmul(X, w[:, 1:], precision, initial=c[:, 1:]))
