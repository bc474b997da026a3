"""Takums and posits against Stillwater's Universal library, bit for bit."""

import numpy as np
import pytest

import gfjax as gf
from tests.support import assert_same_bits

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    "name", ["takum8", "takum16", "posit8e0", "posit8e1", "posit16e1", "posit16"]
)
def test_every_code_and_both_sides_of_every_boundary_match(name):
    import universal_dtypes

    fmt, theirs = gf.get_format(name), getattr(universal_dtypes, name)
    codes = np.arange(2**fmt.bits, dtype=f"uint{fmt.bits}")
    values = codes.view(theirs).astype(np.float64)
    np.testing.assert_array_equal([gf.testing.decode_exact(c, fmt) for c in codes.tolist()], values)
    is_held = np.isin(values, fmt.values)
    assert is_held.mean() > 0.85
    assert_same_bits(gf.decode(codes[is_held], fmt), np.float32(values[is_held]))

    at = np.float32([*fmt.values, *fmt.boundaries])
    anywhere = np.random.default_rng(0).integers(0, 2**32, 10**5, np.uint32).view(np.float32)
    x = np.concatenate([at, np.nextafter(at, -np.inf), np.nextafter(at, np.inf), anywhere])
    x = np.append(x[np.isfinite(x)], np.float32([np.inf, -np.inf, np.nan]))
    with np.errstate(over="ignore"):
        expected = x.astype(np.float64).astype(theirs).view(codes.dtype)
    is_compared = is_held[expected] | np.isnan(values[expected])
    np.testing.assert_array_equal(gf.encode(x, fmt)[is_compared], expected[is_compared])
