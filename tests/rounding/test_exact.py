"""The kernel against the rational reference, and both against outside oracles."""

import json
from fractions import Fraction

import gfloat
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import gfjax as gf
from tests.support import (
    DETERMINISTIC,
    FORMATS,
    assert_same_bits,
    exact,
    hard_inputs,
    outside_data,
    sweep,
)

ML_DTYPES = [
    np.float16,
    *(getattr(ml_dtypes, n) for n in dir(ml_dtypes) if "float" in n and not n.endswith("fnu")),
]
GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def overflow_modes(fmt):
    return {gf.Quantizer(fmt).overflow, "saturate"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_mode_matches_the_rational_reference(fmt, dtype):
    x = hard_inputs(fmt, dtype)
    for rounding in DETERMINISTIC:
        for overflow in overflow_modes(fmt):
            options = {"rounding": rounding, "overflow": overflow}
            assert_same_bits(gf.quantize(x, fmt, **options), exact(x, fmt, **options), x)


@given(
    e=st.integers(1, 8),
    m=st.integers(0, 23),
    place=st.sampled_from([0, 1, 2, 25, 100, -1, -2, -3]),
    subnormals=st.sampled_from(["gradual", "flush", "none"]),
    specials=st.sampled_from(["ieee", "nan", "fnuz", "finite"]),
    rounding=st.sampled_from(DETERMINISTIC),
)
def test_random_formats_match_the_rational_reference(e, m, place, subnormals, specials, rounding):
    bias = 149 - m - place if place >= 0 else 2**e - 128 - place  # at either end of float32
    try:
        fmt = gf.Format(e, m, bias=bias, subnormals=subnormals, specials=specials)
    except gf.GfjaxError:
        assume(False)
    for dtype in (np.float32, np.float64):
        x = hard_inputs(fmt, dtype)
        assert_same_bits(
            gf.quantize(x, fmt, rounding=rounding), exact(x, fmt, rounding=rounding), x
        )


@pytest.mark.parametrize("fmt", FORMATS[::4], ids=str)
def test_float64_on_the_device_is_rounded_once(fmt):
    x = hard_inputs(fmt, np.float64)
    with jax.enable_x64():
        rounded = jax.jit(lambda x: gf.quantize(x, fmt))(x)
        codes = gf.encode(x, fmt)
    assert rounded.dtype == np.float64
    assert_same_bits(rounded, exact(x, fmt), x)
    np.testing.assert_array_equal(codes, gf.encode(x, fmt))


@pytest.mark.parametrize("fmt", sweep(FORMATS, quick=np.s_[::4]), ids=str)
def test_a_format_compiled_in_gives_the_bits_of_one_passed_as_data(fmt):
    x = hard_inputs(fmt)

    def round_all(x):
        quantizers = [gf.Quantizer(fmt, rounding=mode) for mode in ("nearest_even", "stochastic")]
        return [gf.quantize(x, q, key=jax.random.key(1)) for q in quantizers]

    for jitted, eager in zip(jax.jit(round_all)(x), round_all(x), strict=True):
        assert_same_bits(jitted, eager, x)


@pytest.mark.parametrize("dtype", ML_DTYPES, ids=lambda d: d.__name__)
def test_values_and_codes_match_ml_dtypes(dtype):
    fmt = gf.get_format(dtype)
    x = np.concatenate([hard_inputs(fmt), np.arange(0, 2**32, 4099, np.uint32).view(np.float32)])
    x = x[~np.isnan(x)]
    with np.errstate(over="ignore"):
        theirs = x.astype(dtype)
    assert_same_bits(gf.quantize(x, fmt), theirs.astype(np.float32), x)
    numbers = ~np.isnan(theirs.astype(np.float32))
    codes = np.asarray(gf.encode(x, fmt))
    np.testing.assert_array_equal(codes[numbers], theirs.view(codes.dtype)[numbers])
    every_code = np.arange(2**fmt.bits).astype(codes.dtype)
    assert_same_bits(gf.decode(every_code, fmt), every_code.view(dtype).astype(np.float32))


@pytest.mark.parametrize("fmt", [f for f in FORMATS if f.subnormals == "gradual"], ids=str)
def test_values_match_gfloat(fmt):
    info = gfloat.FormatInfo(
        fmt.name,
        k=fmt.bits,
        precision=fmt.man_bits + 1,
        bias=fmt.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if fmt.specials == "ieee" else gfloat.Domain.Finite,
        has_nz=fmt.specials != "fnuz",
        num_high_nans={"ieee": 2**fmt.man_bits - 1, "nan": 1}.get(fmt.specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )
    x = hard_inputs(fmt)
    for rounding, mode in GFLOAT_MODES.items():
        for overflow in overflow_modes(fmt):
            theirs = gfloat.round_ndarray(info, x.astype(np.float64), mode, overflow == "saturate")
            assert_same_bits(gf.quantize(x, fmt, rounding=rounding, overflow=overflow), theirs, x)


@pytest.mark.parametrize(("e", "m"), [(6, 9), (5, 10), (4, 3), (7, 20)])
def test_flush_matches_reduce_precision(e, m):
    fmt = gf.Format(e, m, subnormals="flush")
    x = hard_inputs(fmt)
    assert_same_bits(gf.quantize(x, fmt), jax.lax.reduce_precision(x, e, m), x)


@pytest.mark.parametrize("name", ["e4m3", "e2m1", "e5m0", "gf8", "float8_e5m2fnuz"])
def test_odd_takes_the_neighbour_with_the_odd_code(name):
    fmt = gf.get_format(name)
    codes = np.arange(fmt.largest_code)
    between = np.float32(
        [
            (gf.testing.decode_exact(c, fmt) + gf.testing.decode_exact(c + 1, fmt)) / 2
            for c in range(len(codes))
        ]
    )
    np.testing.assert_array_equal(gf.encode(between, fmt, rounding="odd"), codes | 1)
    assert gf.quantize(np.float32(3e38), fmt, rounding="odd") == fmt.largest


def test_the_gf16_authors_vectors():
    vectors = json.loads(outside_data("gf16_conformance_v0.json").read_text())["vectors"]
    assert len(vectors) == 21
    for vector in vectors:
        assert gf.encode(vector["input_f64"], "gf16") == vector["gf16_bits_int"], vector["name"]
        assert_same_bits(gf.decode(vector["gf16_bits_int"], "gf16"), vector["decoded_f64"])


def test_the_reference_takes_any_kind_of_number():
    numbers = 1027, np.int64(1027), np.float32(1027), jax.numpy.float32(1027), Fraction(3080, 3)
    assert [gf.testing.round_exact(x, "gf16") for x in numbers] == [1028] * 4 + [1026]
    assert gf.testing.round_exact(-(10**400), "gf16") == -np.inf
