"""All 2^32 float32 inputs: `make exhaustive`."""

import jax
import ml_dtypes
import numpy as np
import pytest

import gfjax as gf
from tests.support import assert_same_bits

BLOCK = 2**18


def gf16_in_float64(x):
    """GF16 from its definition. Each step is exact in float64, and rint takes ties to even."""
    x = x.astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, -30) - 9)
    rounded = np.rint(x / step) * step
    return np.where(np.abs(rounded) >= 2.0**32, np.copysign(np.inf, x), rounded)


ORACLES = {
    "gf16": gf16_in_float64,
    "bf16": lambda x: x.astype(ml_dtypes.bfloat16),
    "fp16": lambda x: x.astype(np.float16),
    "e4m3": lambda x: x.astype(ml_dtypes.float8_e4m3fn),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ORACLES)
def test_every_float32(name):
    compiled_in = jax.jit(lambda x: (gf.quantize(x, name), gf.decode(gf.encode(x, name), name)))
    offsets = np.arange(BLOCK, dtype=np.uint32)
    for start in range(0, 2**32, BLOCK):
        x = (offsets + np.uint32(start)).view(np.float32)
        with np.errstate(all="ignore"):
            expected = ORACLES[name](x).astype(np.float32)
        for actual in (gf.quantize(x, name), *compiled_in(x)):
            assert_same_bits(actual, expected, x)
