"""Codebooks and posits, against the rational reference and the standard's worked values."""

import math

import jax
import numpy as np
import pytest

import gfjax as gf
from gfjax.testing.reference import each_exact
from gfjax.testing.sums import matmul_exact
from tests.support import DETERMINISTIC, assert_same_bits, normal

NF4 = gf.get_format("nf4")
UNEVEN = gf.Codebook([-3e38, -1e-42, 1e-30, 1, 1 + 2**-23, 7])
LONG = gf.Codebook(normal(0, 100))


def around(fmt, dtype):
    """Each value and boundary with its neighbours, and the special values, in one shape."""
    points = np.concatenate([fmt.values, fmt.boundaries.near, [0, -0.0, 1e-44, 3.4e38]])
    points = np.resize(np.random.default_rng(0).permutation(points), 1024).astype(dtype)
    beside = [np.nextafter(points, dtype(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([points, *beside, dtype([np.inf, -np.inf, np.nan, 0, -1e-44, 3e38])])


@pytest.mark.parametrize("fmt", [NF4, UNEVEN, LONG, "posit3", "posit8", "posit16"], ids=str)
def test_values_and_boundaries_round_as_in_rationals(fmt):
    fmt = gf.get_format(fmt)
    for mode in DETERMINISTIC if fmt.bits in (3, 8) else ["nearest_even"]:
        quantizer = gf.Quantizer(fmt, rounding=mode)
        for x in (around(fmt, np.float32), around(fmt, np.float64)):
            assert_same_bits(gf.quantize(x, quantizer), each_exact(x, quantizer))


def test_the_worked_values_of_posit8():
    x = [math.pi, 1e-30, 1e30, 2.0**22, 1.01 * 2**22, -0.0, math.inf]
    expected = [3.25, 2.0**-24, 2.0**24, 2.0**20, 2.0**24, 0, math.nan]
    assert_same_bits(gf.quantize(x, "posit8"), np.float32(expected))
    assert gf.encode([1.0, -1.0, math.nan], "posit8").tolist() == [0x40, 0xC0, 0x80]


def test_a_codebook_breaks_ties_to_the_even_index_and_saturates():
    book = gf.Codebook([2, -1, 0, 1])
    assert gf.quantize([-0.5, 0.5, 1.5, -9, math.inf], book).tolist() == [-1, 1, 1, -1, 2]
    assert gf.encode([-1.0, 2.0], book).tolist() == [0, 3]


@pytest.mark.parametrize("fmt", [UNEVEN, "posit8", "posit16"], ids=str)
def test_every_code_decodes_and_encodes_again(fmt):
    codes = np.arange(6 if fmt is UNEVEN else 2 ** gf.get_format(fmt).bits)
    values = gf.decode(codes, fmt)
    assert_same_bits(values, np.float32([gf.testing.decode_exact(c, fmt) for c in codes.tolist()]))
    np.testing.assert_array_equal(gf.encode(values, fmt), codes)


def test_an_index_beyond_a_codebook_is_no_code():
    with pytest.raises(gf.GfjaxError, match="0 to 5"):
        gf.decode([6], UNEVEN)
    assert np.isnan(jax.jit(lambda c: gf.decode(c, UNEVEN))(np.array([6, -1, 99]))).all()


def test_nf4_equals_its_definition_in_float64():
    x = normal(1, 1024, 128)  # large enough for any quicker kernel
    blocks = x.reshape(-1, 64).astype(np.float64)
    amax = np.abs(blocks).max(1, keepdims=True)
    nearest = np.abs((blocks / amax)[..., None] - NF4.values).argmin(-1)
    expected = (NF4.values[nearest] * amax).astype(np.float32).reshape(x.shape)
    assert_same_bits(gf.quantize(x, "nf4"), expected)
    codes, scales = gf.encode_scaled(x, "nf4")
    np.testing.assert_array_equal(codes, nearest.reshape(x.shape))
    assert_same_bits(gf.decode_scaled(codes, scales, "nf4"), expected)
    assert gf.Quantizer("nf4").bits_per_element(128) == 4.5


def test_zeros_stay_negligible_in_a_scaled_codebook_that_has_no_zero():
    signs = gf.Quantizer(gf.Codebook([-1, 1]), scale="channel")
    q = gf.quantize([[0.0, 0.0], [3.0, -1.0]], signs)
    assert np.abs(q[0]).max() < 1e-37 and q[1].tolist() == [3, -3]


def test_stochastic_rounding_to_a_codebook_is_unbiased():
    x = np.repeat(np.float32([[0.25], [-0.6], [1], [5]]), 2**14, 1)
    q = gf.quantize(x, gf.Codebook([-1, 0, 1]), rounding="stochastic", key=jax.random.key(0))
    np.testing.assert_allclose(q.mean(1), [0.25, -0.6, 1, 1], atol=0.015)


def test_posits_serve_as_operands_and_as_an_accumulator():
    x, w = normal(2, 4, 8), normal(3, 8, 4)
    precision = gf.Precision(matmul="posit8", accumulator="posit16")
    operands = (each_exact(each, gf.Quantizer("posit8")) for each in (x, w))
    assert_same_bits(gf.matmul(x, w, precision), matmul_exact(*operands, "posit16"))


def test_the_clipped_estimator_knows_a_lopsided_codebook():
    book = gf.Quantizer(gf.Codebook([-1, 0, 4]), gradient="clipped")
    slopes = jax.grad(lambda x: gf.quantize(x, book).sum())(np.float32([-2, -1, 3, 5]))
    assert slopes.tolist() == [0, 1, 1, 0]


def test_a_policy_with_such_formats_is_saved_and_read_again(tmp_path):
    mse = gf.Quantizer("uint3", scale=gf.Scale(8, rule="mse"))
    own = gf.Format(2, 1).named("nf4")
    formats = {"weights": "nf4", "activations": LONG, "gradients": "posit12", "outputs": mse}
    policy = gf.Policy(gf.Precision(**formats, params=own))
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy


def test_a_users_own_format_beats_the_catalogues_and_warns_of_that(tmp_path):
    text = "formats: {nf4: e2m1, uint8: gf8}\npolicy: {weights: nf4, activations: uint8}"
    (tmp_path / "policy.yaml").write_text(text)
    expected = gf.Policy(gf.Precision(weights="e2m1", activations="gf8"))
    with pytest.warns(gf.PolicyWarning, match="formats.(nf4|uint8) hides gfjax's own"):
        assert gf.Policy.load(tmp_path / "policy.yaml") == expected


def test_ulps_are_counted_along_the_table():
    assert gf.compare([-1.0], [1.0], format=NF4).max_ulp == 15


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gf.Codebook([1]), "2 to 65536 numbers"),
        (lambda: gf.Codebook([[1, 2], [3]]), "2 to 65536 numbers"),
        (lambda: gf.Codebook("12"), "2 to 65536 numbers"),
        (lambda: gf.Codebook([0, 1e39]), "finite float32"),
        (lambda: gf.Codebook([1, 1 + 1e-9]), "has 1 twice"),
        (lambda: gf.get_format("posit32"), "3 to 16 bits"),
        (lambda: gf.Quantizer("posit8", overflow="nonfinite"), "never overflows"),
        (lambda: gf.Quantizer(NF4, rounding="stochastic", random_bits=4), "random_bits"),
        (lambda: gf.Scale(8, "posit8"), "table of values"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(gf.GfjaxError, match=message):
        build()
