import math

import jax
import numpy as np
import pytest

import gfjax as gf
from tests.support import FORMATS, assert_same_bits

UP_TO_16_BITS = {
    *(fmt for fmt in FORMATS if fmt.bits <= 16),
    *(gf.Format(e, m) for e in range(2, 9) for m in range(16 - e)),
}


@pytest.mark.parametrize("fmt", sorted(UP_TO_16_BITS, key=str), ids=str)
def test_every_code_but_nan_survives_decode_and_encode(fmt):
    codes = np.arange(2**16) % 2**fmt.bits
    values = np.asarray(gf.decode(codes, fmt))
    expected = codes
    if fmt.subnormals == "flush":  # its subnormal codes are further names for zero
        expected = np.where(values == 0, codes & fmt.sign_code, codes)
    numbers = ~np.isnan(values)
    nans = {"ieee": 2 * (2**fmt.man_bits - 1), "nan": 2, "fnuz": 1, "finite": 0}[fmt.specials]
    assert (~numbers[: 2**fmt.bits]).sum() == nans
    np.testing.assert_array_equal(np.asarray(gf.encode(values, fmt))[numbers], expected[numbers])


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_decode_matches_the_rational_reference(fmt):
    edges = [0, 1, 2**fmt.man_bits, fmt.largest_code, fmt.largest_code + 1, fmt.sign_code]
    codes = np.array([*edges, *np.random.default_rng(0).integers(0, 2**fmt.bits, 500)])
    values = np.array([gf.testing.decode_exact(int(code), fmt) for code in codes])
    assert_same_bits(gf.decode(codes, fmt), values, codes)
    nonzero = np.abs(values) > 0
    np.testing.assert_array_equal(np.asarray(gf.encode(values, fmt))[nonzero], codes[nonzero])


def test_gf16_landmarks():
    phi = (1 + 5**0.5) / 2
    values = [1.0, phi, math.pi, 2.0**-30, 4290772992.0, math.inf, math.nan, -math.nan, 2.0**-39]
    codes = [0x3E00, 0x3F3C, 0x4124, 0x0200, 0x7DFF, 0x7E00, 0x7FFF, 0x7FFF, 0x0001]
    assert gf.encode(values, "gf16").tolist() == codes


def test_codes_come_in_the_smallest_unsigned_type():
    dtypes = [
        gf.encode(1.0, name).dtype for name in ("e2m1", "e4m3", "gf10", "gf16", "gf20", "fp32")
    ]
    assert dtypes == [np.uint8, np.uint8, np.uint16, np.uint16, np.uint32, np.uint32]


@pytest.mark.parametrize(
    ("name", "code"), [("e2m1", 0), ("e5m0", 0), ("e4m3", 0x7F), ("float8_e4m3fnuz", 0x80)]
)
@pytest.mark.filterwarnings("ignore:.* has no code for NaN")
def test_nan_has_one_code_or_zero(name, code):
    assert gf.encode([math.nan, -math.nan], name).tolist() == [code, code]


def test_what_is_no_code_is_refused_or_nan():
    for bad in (16, -1):
        with pytest.raises(ValueError, match="not a code of e2m1"):
            gf.decode(bad, "e2m1")
        assert np.isnan(jax.jit(lambda code: gf.decode(code, "e2m1"))(bad))
    with pytest.raises(TypeError, match="integers"):
        gf.decode(1.0, "gf16")
