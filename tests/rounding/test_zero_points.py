"""Unsigned integers with zero points, and searched scales, against their definitions."""

import jax
import numpy as np
import pytest

import gfjax as gf
from gfjax.policy.cost import stored_bytes
from tests.support import assert_same_bits, normal

X = (normal(0, 16, 96) ** 3 + normal(1, 16, 1)).astype(np.float32)
X[0], X[1], X[2] = np.abs(X[0]), -np.abs(X[1]), 0


def by_definition(blocks, levels):
    low = np.minimum(blocks.min(1, keepdims=True), 0)
    s = (np.maximum(blocks.max(1, keepdims=True), 0) - low) / np.float32(levels)
    s = np.where(s == 0, np.float32(1), s)
    z = np.rint(-low / s)
    return (np.clip(np.rint(blocks / s) + z, 0, levels) - z) * s + np.float32(0)


@pytest.mark.parametrize(("block", "length"), [(32, 32), ("channel", 96), ("tensor", X.size)])
@pytest.mark.parametrize("bits", [1, 4, 8])
def test_uint_equals_its_definition(bits, block, length):
    quantizer = gf.Quantizer(f"uint{bits}", scale=gf.Scale(block))
    expected = by_definition(X.reshape(-1, length), 2**bits - 1)
    assert_same_bits(gf.quantize(X, quantizer), expected.reshape(X.shape))


def test_the_worked_value_and_its_codes():
    x, quantizer = np.float32([-1, 0, 0.5, 2.75]), gf.Quantizer("uint4", scale="tensor")
    assert_same_bits(gf.quantize(x, quantizer), x)
    codes, (scale, zero) = gf.encode_scaled(x, quantizer)
    assert (codes.tolist(), scale, zero) == ([0, 4, 6, 15], 0.25, 4)


def test_extreme_blocks():
    x = np.float32([[3e38, -3e38], [np.inf, 1], [np.nan, -1], [-np.inf, 1], [1, 3]])
    q = np.asarray(gf.quantize(x, gf.Quantizer("uint2", scale="channel")))
    assert np.isfinite(q[0]).all() and np.isnan(q[1:4]).all() and q[4].tolist() == [1, 3]


@pytest.mark.filterwarnings("ignore:uint4 has no code for NaN")
def test_with_no_scale_or_a_given_one_the_zero_point_is_0():
    x = np.float32([-3, 0.4, 2.5, 99, np.nan])
    assert_same_bits(gf.quantize(x, "uint4"), np.float32([0, 0, 2, 15, np.nan]))
    assert gf.decode(gf.encode(x, "uint4"), "uint4").tolist() == [0, 0, 2, 15, 0]
    by_scale = jax.jacobian(lambda s: gf.quantize(x[:4], "uint4", scale=s))(np.float32(2))
    np.testing.assert_allclose(by_scale, [0, -0.2, -0.25, 15], rtol=1e-6)


def test_the_zero_point_counts_in_bits_and_bytes():
    quantizer = gf.Quantizer("uint4", scale=gf.Scale(32))
    assert quantizer.bits_per_element(96) == 4 + 36 / 32
    assert stored_bytes(X.size, *X.shape, quantizer) == X.size * (4 + 36 / 32) / 8


@pytest.mark.parametrize(
    ("fmt", "scale"),
    [
        ("int4", gf.Scale(32)),
        ("uint3", gf.Scale(32, "e8m0")),
        pytest.param("int3", gf.Scale("tensor"), marks=pytest.mark.slow),
        pytest.param("uint4", gf.Scale("channel", "fp16"), marks=pytest.mark.slow),
        ("e2m1", gf.Scale(32, "e8m0")),
        ("e2m1", gf.Scale(16, "e4m3")),
        pytest.param("nf4", gf.Scale((4, 64), "bf16"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_searched_scale_is_never_worse_on_any_block(fmt, scale):
    searched = gf.Quantizer(fmt, scale=gf.Scale(scale.block, scale.format, "mse"))
    height, length = {"tensor": X.shape, "channel": (1, 96)}.get(
        scale.block, (1, *scale.block)[-2:]
    )

    def errors(q):
        lost = np.pad(np.float64(q) - X, [(0, 0), (0, -96 % length)]) ** 2
        return lost.reshape(16 // height, height, -1, length).sum((1, 3))

    q = gf.quantize(X, searched)
    ordinary, own = errors(gf.quantize(X, fmt, scale=scale)), errors(q)
    assert (own <= ordinary).all() and (own < 0.99 * ordinary).any()
    assert_same_bits(gf.decode_scaled(*gf.encode_scaled(X, searched), searched), q)


def test_the_search_reaches_both_ways():
    searched = gf.Quantizer("e2m1", scale=gf.Scale("channel", rule="mse"))
    assert gf.quantize([4.0, 3.0, 1.5, 0.5], searched).tolist() == [4, 3, 1.5, 0.5]
    x = np.float32([2, *[1] * 99])
    assert gf.quantize(x, "int2", scale=gf.Scale(rule="mse")).tolist() == [1] * 100


def test_a_matmul_rounds_its_weight_along_the_summed_axis():
    weights = gf.Quantizer("uint4", scale=gf.Scale(32, rule="mse"))
    product = gf.matmul(np.eye(96, dtype=np.float32), X.T, gf.Precision(weights=weights))
    np.testing.assert_array_equal(product, gf.quantize(X, weights).T)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gf.get_format("uint25"), "1 to 24 bits"),
        (lambda: gf.Precision(weights="uint4"), "needs a scale"),
        (lambda: gf.Quantizer("uint4", scale="delayed"), "no zero point"),
        (lambda: gf.Scale(rule="mse", history=4), "`rule`"),
        (lambda: gf.Scale(rule="msee"), "mse"),
        (lambda: gf.Quantizer("int4", scale=gf.Scale(rule="mse"), rounding="stochastic"), "bias"),
        (lambda: gf.decode_scaled([1], 1.0, gf.Quantizer("uint4", scale="tensor")), "zero points"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(gf.GfjaxError, match=message):
        build()
