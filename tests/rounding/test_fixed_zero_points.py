"""Zero points under given scales, and `intN_full`, against their definitions in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from tests.support import assert_same_bits, normal

X = normal(0, 4, 64) * 3


def affine(x, scale, zero, largest=15):
    scale, zero = np.float32(scale), np.float32(zero)
    return (np.clip(np.rint(x / scale) + zero, 0, largest) - zero) * scale + 0


@pytest.mark.parametrize(
    ("scale", "zero"),
    [(0.5, 6), (0.5, 0), (0.5, [[0], [3], [8], [15]]), ([[0.1], [0.2], [0.4], [0.8]], 5)],
)
def test_a_given_scale_takes_a_zero_point(scale, zero, tmp_path):
    quantizer = gf.Quantizer("uint4", scale=scale, zero=zero)
    assert_same_bits(gf.quantize(X, quantizer), affine(X, scale, zero))
    assert_same_bits(gf.quantize(X, "uint4", scale=scale, zero=zero), affine(X, scale, zero))
    identity = jnp.eye(64)
    product = gf.matmul(X, identity, gf.Precision(activations=quantizer))
    np.testing.assert_array_equal(product, affine(X, scale, zero))
    gf.Policy(gf.Precision(activations=quantizer)).save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml").precision("").activations == quantizer
    assert eval(repr(quantizer), vars(gf) | {"np": np}) == quantizer


def test_gradients_stop_where_the_shifted_range_ends():
    x = jnp.array([-4.0, -2.2, 0.3, 4.4, 5.0])  # the range is -3 to 4.5

    def rounded(x, scale, zero):
        return gf.quantize(x, "uint4", scale=scale, zero=zero, gradient="clipped")

    by_x, by_scale = jax.jit(jax.jacobian(rounded, (0, 1)))(x, 0.5, 6)
    assert by_x.diagonal().tolist() == [0, 1, 1, 1, 0]
    np.testing.assert_allclose(by_scale, [-6, 0.4, 0.4, 0.2, 9], atol=1e-6)


def test_a_gradients_rounding_takes_it_too():
    quantizer = gf.Quantizer("uint4", scale=0.5, zero=6)
    found = jax.grad(lambda x: (gf.quantize_gradient(x, quantizer) * X).sum())(X)
    np.testing.assert_array_equal(found, affine(X, 0.5, 6))


@pytest.mark.parametrize(
    ("fmt", "options", "message"),
    [
        ("int8", {"scale": 1, "zero": 3}, "has no zero point"),
        ("uint4", {"scale": 1, "zero": 16}, "from 0 to 15"),
        ("uint4", {"scale": 1, "zero": 0.5}, "whole number"),
        ("uint4", {"scale": 1, "zero": -1}, "whole number"),
        ("uint4", {"scale": "tensor", "zero": 1}, "goes with a given scale"),
        ("uint4", {"scale": "learned", "zero": 1}, "finds its own"),
        ("uint4", {"zero": 1}, "goes with a given scale"),
    ],
)
def test_a_zero_point_with_no_meaning_is_refused(fmt, options, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.Quantizer(fmt, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_full_range_takes_the_largest_magnitude_to_half_its_width(bits):
    quantizer = gf.Quantizer(f"int{bits}_full", scale=gf.Scale(block=16))
    blocks, half = X.reshape(-1, 16), 2 ** (bits - 1)
    scales = np.abs(blocks).max(1, keepdims=True) / np.float32(half - 0.5)
    steps = np.clip(np.rint(blocks / scales), -half, half - 1)
    assert_same_bits(gf.quantize(X, quantizer), (steps * scales + 0).reshape(X.shape))
    codes, stored = gf.encode_scaled(X, quantizer)
    np.testing.assert_array_equal(codes.reshape(-1, 16), steps % (2 * half))
    assert_same_bits(gf.decode_scaled(codes, stored, quantizer), gf.quantize(X, quantizer))


def test_the_lowest_value_of_a_full_range_is_not_clipped():
    x = jnp.array([-8.1, -7.5, 7.0, 7.5, 1.2])
    assert gf.quantize(x[1:], "int4_full", scale="tensor").tolist() == [-8, 7, 7, 1]
    slopes = jax.grad(lambda x: gf.quantize(x, "int4_full", scale=1, gradient="clipped").sum())(x)
    assert slopes.tolist() == [0, 1, 1, 0, 1]
