"""Scaled formats, against gfloat, exact rationals and NumPy's own float32 arithmetic."""

import itertools
import math
import warnings
from fractions import Fraction

import gfloat
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from gfloat import formats

import gfjax as gf
from gfjax.rounding.blocks import hadamard_matrix
from gfjax.rounding.rounder import WORTH_TWO_KERNELS, Rounder
from gfjax.rounding.taps import events
from gfjax.testing.reference import scaled_exact
from tests.support import (
    DETERMINISTIC,
    FORMATS,
    assert_same_bits,
    exact,
    hard_inputs,
    normal,
    sweep,
    wide_blocks,
)

MX = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": formats.format_info_mxfp8_e5m2,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp6_e2m3": formats.format_info_mxfp6_e2m3,
    "mxfp4": formats.format_info_mxfp4_e2m1,
    "mxint8": formats.format_info_mxint8,
}
SCALED = [
    *MX,
    "nvfp4",
    gf.Quantizer("e4m3", scale="tensor"),
    gf.Quantizer("int8", scale="channel"),
    gf.Quantizer("int4", scale=gf.Scale(block=8, format="bf16")),
    gf.Quantizer("e2m1", scale=gf.Scale(block=(4, 16), format="e4m3")),
    gf.Quantizer("e5m2", scale=gf.Scale(block="channel", format="e8m0")),
]
f32 = np.float32


def both_ways(x, fmt, **options):
    eager = gf.quantize(x, fmt, **options)
    assert_same_bits(jax.jit(lambda x: gf.quantize(x, fmt, **options))(x), eager)
    return eager


@pytest.mark.parametrize("name", MX)
def test_mx_matches_gfloat(name):
    x = wide_blocks(48)
    expected = [
        gfloat.quantize_block(MX[name], block.astype(np.float64), gfloat.compute_scale_amax)
        for block in x
    ]
    assert_same_bits(both_ways(x, name), expected, x)


@pytest.mark.parametrize("rule", sweep(["floor", "ceil", "even", "rceil"], quick=np.s_[:1]))
def test_the_shortcut_for_large_arrays_changes_no_bit(rule):
    blocks = wide_blocks(1024)
    blocks[::7], blocks[::2, 5], blocks[1, 1], blocks[3, 3] = 0, 1e-40, np.inf, np.nan
    blocks[::14] = -0.0
    amax = abs(blocks).max(1)
    for name in ("e5m2", "e2m1", "e4m3", "gf16"):
        fmt = gf.Quantizer(name, scale=gf.Scale(32, "e8m0", rule))
        assert Rounder.of(fmt).kernel.magic
        for chosen in (np.ones(1024, bool), (amax < 2.0**90) & ((amax > 2.0**-50) | (amax == 0))):
            rows = np.resize(np.flatnonzero(chosen), 2**13)
            assert_same_bits(gf.quantize(blocks[rows], fmt), gf.quantize(blocks, fmt)[rows])


def test_the_shortcut_for_float_scales_changes_no_bit_in_any_format():
    """A column of 1,024 is too small for the shortcut. Its largest value makes the scale 1."""
    formats = [*FORMATS, *map(gf.get_format, ("int2", "int4", "int8", "int23", "int25"))]
    for fmt, rounding in itertools.product(formats, ("nearest_even", "nearest_away")):
        x = hard_inputs(fmt.as_float)
        inside = np.where(abs(x) <= fmt.largest, x, f32(fmt.largest))
        finite = np.where(np.isfinite(x), x, 0)
        columns = np.stack([inside, inside * f32(0.3), finite, np.where(np.isnan(x), 0, x), x], 1)
        for overflow in {gf.Quantizer(fmt).overflow, "saturate"}:
            quantizer = gf.Quantizer(fmt, scale="channel", rounding=rounding, overflow=overflow)
            large = gf.quantize(np.tile(columns, (1, 52)), quantizer, axis=0)
            assert large.size >= WORTH_TWO_KERNELS
            assert_same_bits(large[:, -5:], gf.quantize(columns, quantizer, axis=0), columns)


@pytest.mark.parametrize("axis", sweep([0, 1], quick=np.s_[:1]))
def test_large_arrays_get_numpys_scales_along_either_axis(axis):
    x = normal(0, 1024, 1024) * f32(10) ** normal(1, 1024, 1024)
    x = x.astype(ml_dtypes.bfloat16).astype(f32)  # so that many land on a tie
    turn = np.transpose if axis == 0 else np.asarray
    assert_same_bits(both_ways(x, "nvfp4", axis=axis), turn(nvfp4_in_numpy(turn(x))))
    for scale, over in (("tensor", None), ("channel", axis)):
        s = abs(x).max(over, keepdims=True) / f32(448)
        expected = np.clip(x / s, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(f32) * s
        assert_same_bits(both_ways(x, gf.Quantizer("e4m3", scale=scale), axis=axis), expected)
    blocks = wide_blocks(1024)
    blocks[1, 1], blocks[3, 3], blocks[5] = np.inf, np.nan, 1e-40
    large = gf.quantize(turn(np.tile(blocks, (1, 32))), "mxfp8", axis=axis)
    assert_same_bits(turn(large), np.tile(gf.quantize(blocks, "mxfp8"), (1, 32)))


def exponent_by_rule(amax, fmt, rule):
    def floor_log2(value):
        return math.frexp(value)[1] - 1

    if rule == "rceil":
        return next(
            e
            for e in range(-127, 128)
            if Fraction(amax) <= Fraction(fmt.largest) * 2 ** Fraction(e)
        )
    if rule == "even":
        amax += 2.0 ** (floor_log2(amax) - fmt.as_float.man_bits - 1)
    up = rule == "ceil" and amax != 2.0 ** floor_log2(amax)
    return max(floor_log2(amax) + up - fmt.as_float.max_exponent, -127)


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("name", ["e4m3", "e2m1"])
def test_each_scale_rule_matches_exact_arithmetic(name, rule):
    fmt, x = gf.get_format(name), wide_blocks(48)
    quantizer = gf.Quantizer(fmt, scale=gf.Scale(block=32, format="e8m0", rule=rule))
    exponents = np.array([[exponent_by_rule(float(abs(b).max()), fmt, rule)] for b in x])
    with np.errstate(over="ignore"):
        expected = exact(x / 2.0**exponents, fmt, overflow="saturate") * 2.0**exponents
        assert_same_bits(gf.quantize(x, quantizer), expected, x)
    np.testing.assert_array_equal(gf.encode_scaled(x, quantizer)[1], exponents + 127)


@pytest.mark.parametrize(
    ("value", "expected"), [(957, 896), (8192 - 2**-11, 7168), (2.0**-127, 2.0**-127), (0, 0)]
)
def test_known_mxfp8_blocks(value, expected):
    assert_same_bits(both_ways(np.full(32, value, f32), "mxfp8"), np.full(32, expected))


def test_a_zero_block_has_the_smallest_scale_and_a_non_finite_one_is_all_nan():
    x = np.ones((4, 32), f32)
    x[0], x[1, 3], x[2, 5] = 0, np.inf, np.nan
    assert gf.encode_scaled(x, "mxfp4")[1].ravel().tolist() == [0, 255, 255, 125]
    assert np.isnan(gf.quantize(x, "mxfp4")).mean(1).tolist() == [0, 1, 1, 0]


def test_an_axis_of_33_is_a_block_of_32_and_a_block_of_1():
    x = normal(0, 33, 2)
    x[32] *= 1e-6
    parts = [gf.quantize(part.T, "mxfp4").T for part in (x[:32], x[32:])]
    assert_same_bits(gf.quantize(x, "mxfp4", axis=0), np.concatenate(parts))
    assert (parts[1] != 0).all()


def test_float64_meets_an_mx_format_in_one_rounding():
    x = np.array([256, 1 + 2**-4 + 2**-40, 512 - 2**-30])
    assert gf.quantize(x, "mxfp8").tolist() == [256, 1.125, 448]
    with jax.enable_x64(True):
        assert gf.quantize(jnp.array(x), "mxfp8").tolist() == [256, 1.125, 448]


def nvfp4_in_numpy(x, tile=(1, 16)):
    blocks = x.reshape(len(x) // tile[0], tile[0], -1, tile[1])
    g = abs(x).max() / f32(448 * 6)
    s = np.clip(abs(blocks).max((1, 3), keepdims=True) / f32(6) / g, f32(2**-9), f32(448))
    s = s.astype(ml_dtypes.float8_e4m3fn).astype(f32)
    q = np.clip(blocks * (f32(1) / g / s), -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(f32)
    return (q * (g * s)).reshape(x.shape)


@pytest.mark.parametrize("seed", range(4))
def test_nvfp4_keeps_its_order_of_operations(seed):
    x = normal(seed, 64, 256) * f32(10) ** normal(seed + 9, 64, 1)
    x = x.astype(ml_dtypes.bfloat16).astype(f32)  # so that many land on a tie
    assert_same_bits(both_ways(x, "nvfp4"), nvfp4_in_numpy(x))
    tiled = gf.Quantizer("e2m1", scale=gf.Scale(block=(16, 16), format="e4m3"))
    assert_same_bits(gf.quantize(x, tiled), nvfp4_in_numpy(x, (16, 16)))
    assert_same_bits(gf.quantize(x, tiled, axis=0), gf.quantize(x, tiled))


def test_an_nvfp4_block_scale_may_be_subnormal():
    x = np.zeros((8, 16), f32)
    x[0, 0], x[1:, :3] = 2688, np.outer(range(1, 8), [6, 3, 1]) / 512
    assert_same_bits(gf.quantize(x, "nvfp4"), x)
    assert_same_bits(scaled_exact(x, gf.Quantizer("nvfp4")), x)
    codes, scales = gf.encode_scaled(x, "nvfp4")
    assert scales.block.ravel().tolist() == [126, 1, 2, 3, 4, 5, 6, 7]
    assert_same_bits(gf.decode_scaled(codes, scales, "nvfp4"), x)


def test_ue5m3_scales_take_each_of_their_254_positive_values_and_count_as_8_bits():
    quantizer = gf.Quantizer("e2m1", scale=gf.Scale(16, "UE5M3"))
    exponents, mantissas = np.divmod(np.arange(1, 255), 8)
    values = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 18)
    assert (values[0], values[-1], quantizer.bits_per_element(64)) == (2**-17, 114688, 4.5)
    assert [gf.testing.decode_exact(c, quantizer.scale.format) for c in range(1, 255)] == [*values]
    x = np.outer(values, np.resize([6, -3, 0.5], 16)).astype(f32)
    near = x * np.where(values < values[-1], f32(1.02), 1)[:, None]
    codes, scales = gf.encode_scaled(near, quantizer)
    assert (scales.block.dtype, scales.tensor) == (np.uint8, 1)
    assert scales.block.ravel().tolist() == list(range(1, 255))
    assert_same_bits(gf.decode_scaled(codes, scales, quantizer), x)
    assert_same_bits(gf.quantize(near, quantizer), x)
    assert_same_bits(scaled_exact(near, quantizer), x)
    nans = scales._replace(block=np.full((254, 1), 255, np.uint8))
    assert np.isnan(gf.decode_scaled(codes, nans, quantizer)).all()
    with pytest.raises(gf.GfjaxError, match="256 is not a code of ue5m3"):
        gf.decode_scaled(codes, scales._replace(block=np.full((254, 1), 256)), quantizer)
    with pytest.raises(gf.GfjaxError, match="can only store scales"):
        gf.quantize(x, quantizer.scale.format)


@pytest.mark.parametrize(
    "scale",
    [
        gf.Scale("tensor"),
        gf.Scale(4, "bf16"),
        gf.Scale(4, "e4m3"),
        *(gf.Scale(4, "e8m0", rule) for rule in ("ceil", "even", "rceil")),
    ],
    ids=str,
)
def test_the_largest_float32_values_stay_finite_under_a_scale(scale):
    top = np.finfo(f32).max
    x = np.outer([1, -1, 0.99, -0.9], [top, top / 3, 1, 0]).astype(f32)
    for name in ("int8", "int4", "int16", "e2m1", "e4m3", "e5m2", "gf12"):
        quantizer = gf.Quantizer(name, scale=scale)
        rounded = np.asarray(gf.quantize(x, quantizer))
        np.testing.assert_allclose(rounded[:, 0], x[:, 0], rtol=0.25)
        assert_same_bits(rounded, scaled_exact(x, quantizer))
    x[0, 0] = np.inf
    assert np.isnan(gf.quantize(x, quantizer)[0]).all()


def test_mxint8_leaves_the_specification_only_where_that_gives_no_float32():
    x = np.array([[np.finfo(f32).min, -1.5 * 2.0**127], [-1.999 * 2.0**126, 2.0**126]], f32)
    expected = np.array([[-127 / 64, -1.5], [-1, 0.5]]) * 2.0**127
    assert_same_bits(gf.quantize(x, "mxint8"), expected)
    assert_same_bits(scaled_exact(x, gf.Quantizer("mxint8")), expected)
    assert_same_bits(gf.decode_scaled(*gf.encode_scaled(x, "mxint8"), "mxint8"), expected)
    by_amax = gf.Quantizer("mxint8", scale="tensor", rounding="down")
    assert gf.quantize(x, by_amax)[0, 0] == x[0, 0]


@pytest.mark.parametrize("stored", ["bf16", "e4m3"])
def test_the_rounding_of_an_amax_scale_clips_no_gradient(stored):
    quantizer = gf.Quantizer("int4", scale=gf.Scale(32, stored), gradient="clipped")
    assert jax.jit(jax.grad(lambda x: gf.quantize(x, quantizer).sum()))(normal(0, 16, 32)).all()


def test_e8m0_warns_as_a_format_but_not_as_a_scales_type():
    with pytest.warns(gf.PolicyWarning, match="not OCP's"):
        assert gf.Quantizer("E8M0").format == gf.Format(8, 0)
    with pytest.warns(gf.PolicyWarning, match="not OCP's"):
        gf.Precision(weights="e8m0")
    with warnings.catch_warnings(action="error"):
        str(gf.Quantizer("mxfp4")), gf.Scale(32, "e8m0"), gf.Quantizer(gf.Format(8, 0))


@pytest.mark.parametrize(("scale", "axis"), [("tensor", None), ("channel", 0), ("channel", 1)])
@pytest.mark.parametrize("name", ["e4m3", "int8", "gf16"])
def test_a_dynamic_scale_is_amax_over_largest(name, scale, axis):
    x = normal(0, 24, 40)
    s = abs(x).max(axis, keepdims=True) / f32(gf.get_format(name).largest)
    expected = exact(x / s, name, overflow="saturate").astype(f32) * s
    assert_same_bits(both_ways(x, gf.Quantizer(name, scale=scale), axis=axis or 0), expected)


@pytest.mark.parametrize(
    "fmt", sweep(SCALED, quick=np.s_[::6]), ids=lambda fmt: str(gf.Quantizer(fmt))
)
def test_codes_and_scales_decode_to_what_quantize_gives(fmt):
    x = normal(0, 3, 35, 6)
    x[1] = 0
    codes, scales = gf.encode_scaled(x, fmt, axis=1)
    assert (codes.shape, codes.dtype) == (x.shape, np.uint8)
    rounded = gf.quantize(x, fmt, axis=1)
    assert_same_bits(gf.decode_scaled(codes, scales, fmt, axis=1), rounded)
    assert not rounded[1].any()
    assert not gf.quantize(0 * x, fmt, axis=1).any()
    assert np.isfinite(gf.quantize(x * f32(1e-37), fmt, axis=1)).all()


@pytest.mark.parametrize("mode", DETERMINISTIC)
@pytest.mark.parametrize("name", ["int2", "int4", "int8", "int25", "mxint8_element"])
def test_integers_match_the_reference_and_are_twos_complement(name, mode):
    fmt = gf.get_format(name)
    steps = np.concatenate(
        [np.arange(-9, 9) / 4 + k for k in (0, -(2 ** (fmt.bits - 1)), 2 ** (fmt.bits - 1))]
    )
    x = (np.append(steps, [np.inf, -np.inf]) * fmt.smallest).astype(f32)
    expected = exact(x, fmt, rounding=mode)
    assert_same_bits(gf.quantize(x, fmt, rounding=mode), expected, x)
    codes = gf.encode(x, fmt, rounding=mode)
    np.testing.assert_array_equal(codes, expected / fmt.smallest % 2**fmt.bits)
    assert_same_bits(gf.decode(codes, fmt), expected)


def test_integer_ranges():
    x = np.array([-1000, -2.5, -0.3, 1000], f32)
    assert_same_bits(gf.quantize(x, "int8"), [-127, -2, 0, 127])
    assert gf.quantize([-1.999, 1.999], "mxint8").tolist() == [-2, 127 / 64]


def test_the_scale_has_no_gradient_and_clipping_looks_at_scaled_values():
    x = jnp.array([957.0, -800.0, 1.0])

    def gradient(fmt, **options):
        return jax.grad(lambda x: gf.quantize(x, fmt, **options).sum())(x).tolist()

    assert gradient("mxfp8") == gradient("nvfp4") == [1, 1, 1]
    assert gradient("mxfp8", gradient="clipped") == [0, 1, 1]
    assert gradient(gf.Quantizer("e4m3", scale="tensor"), gradient="clipped") == [1, 1, 1]


def test_vmap_scales_each_example_alone_and_cotangents_are_scaled_along_the_axis():
    x, fmt = normal(0, 3, 40, 2), gf.Quantizer("e4m3", scale="tensor")
    assert_same_bits(
        jax.vmap(lambda x: gf.quantize(x, fmt))(x), [gf.quantize(each, fmt) for each in x]
    )
    (back,) = jax.vjp(lambda x: gf.quantize_gradient(x, "mxfp4", axis=1), x)[1](jnp.array(x))
    assert_same_bits(back, gf.quantize(x, "mxfp4", axis=1))


@pytest.mark.parametrize("name", ["gf16", "e4m3", "bf16"])
@pytest.mark.parametrize("bits", [1, 2, 3])
def test_few_random_bits_give_gfloats_odds(name, bits):
    fmt = gf.get_format(name)
    info = {"e4m3": formats.format_info_ocp_e4m3, "bf16": formats.format_info_bfloat16}.get(name)
    fractions = np.arange(17) / 16
    x = np.concatenate(
        [1 + fractions * fmt.eps, -fractions * fmt.smallest, (1 + fractions) * fmt.smallest]
    )
    quantizer = gf.Quantizer(fmt, rounding="stochastic", random_bits=bits)
    draws = np.asarray(
        gf.quantize(np.tile(x.astype(f32), (20_000, 1)), quantizer, key=jax.random.key(0))
    )
    below = exact(x, fmt, rounding="toward_zero")
    odds = np.tile(np.round(fractions * 2**bits) / 2**bits, 3) * (x != below)
    if info is not None:
        every = [
            gfloat.round_ndarray(
                info, x, gfloat.RoundMode.Stochastic, False, np.full(len(x), r), bits
            )
            for r in range(2**bits)
        ]
        np.testing.assert_array_equal(np.mean(np.not_equal(every, below), 0), odds)
    seen = (draws.astype(np.float64) != below).mean(0)
    np.testing.assert_allclose(seen, odds, atol=0.015)
    np.testing.assert_array_equal(seen[odds % 1 == 0], odds[odds % 1 == 0])


def test_the_hadamard_transform_is_sylvesters_with_signs_and_spreads_an_outlier():
    matrix = hadamard_matrix(16) * 4
    assert set(matrix[:, 0]) == {-1, 1}
    np.testing.assert_array_equal(matrix * matrix[:, :1], scipy.linalg.hadamard(16))
    x = normal(0, 64, 32)
    x[:, 0] = 30
    plain, rotated = (gf.Quantizer("int4", scale="channel", hadamard=n) for n in (None, 32))
    errors = [np.square(gf.quantize(x, q) - x).mean() for q in (plain, rotated)]
    assert errors[1] < errors[0] / 5
    same, pullback = jax.vjp(lambda x: gf.quantize_gradient(x, rotated), x)
    assert_same_bits(same, x)
    np.testing.assert_allclose(pullback(jnp.array(x))[0], gf.quantize(x, rotated), atol=1e-4)


def test_underflows_overflows_and_subnormals_are_counted():
    def counts(x, fmt):
        found = events(jnp.array(x), Rounder.of(gf.Quantizer(fmt)))
        return [int(mask.sum()) for mask in (found.underflow, found.overflow, found.subnormal)]

    assert counts([0, -1e-20, 1e-20, 1], "gf16") == [2, 0, 0]
    assert counts([1e-42, 2.0**-35, 4292869888.0, 4292870144.0, np.inf], "gf16") == [1, 1, 1]
    assert counts([957.0, 1e-3, 0.0, 0.01], "mxfp8") == [1, 1, 1]
    assert counts([0.2, 1.0, 3.0, 9.0], "int4") == [1, 1, 0]  # no integer is subnormal


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gf.quantize(x, gf.Quantizer("e4m3", scale="delayed")), "no state to keep it in"),
        (
            lambda x: gf.matmul(x, x, gf.Quantizer("e4m3", scale="delayed")),
            "no state to keep it in",
        ),
        (lambda x: gf.encode(x, "mxfp4"), "use gf.encode_scaled"),
        (lambda x: gf.encode_scaled(x, "gf16"), "has no scale"),
        (lambda x: gf.decode_scaled(np.ones(64, int), np.ones(1, int), "mxfp4"), r"shape \(2,\)"),
        (lambda x: gf.quantize(x, gf.Quantizer("e4m3", hadamard=16)), "multiple of it"),
        (lambda x: gf.quantize(x, gf.Quantizer("bf16", kahan=True)), "`params` role"),
        (lambda x: gf.Quantizer("e4m3", random_bits=2), "unless rounding is 'stochastic'"),
        (lambda x: gf.Quantizer("e4m3", hadamard=12), "power of two"),
        (lambda x: gf.Quantizer("e4m3", scale="tenser"), "did you mean 'tensor'"),
        (lambda x: gf.Quantizer("bf16", scale=gf.Scale(32, "e8m0")), "beyond float32's range"),
        (lambda x: gf.Scale(32, rule="ceil"), "add format='e8m0'"),
        (lambda x: gf.Scale(0), "at least 1"),
        (lambda x: gf.Scale(32, history=4), "whole tensor"),
        (lambda x: gf.get_format("int32"), "2 to 25 bits"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(call, message):
    with pytest.raises(gf.GfjaxError, match=message):
        call(jnp.ones(4))
