"""AMD's chips give MMA-Sim's bits, in the kernel and in the reference. Run `make peers`."""

import numpy as np
import pytest

import gfjax as gf
from tests.linalg.test_aligned import dots, dots_exact, hard_operands
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.peers

FP8, BF8 = "float8_e4m3fnuz", "float8_e5m2fnuz"
INSTRUCTIONS = [
    ("mi100", "CDNA1", "f32_16x16x16f16", "fp16", "fp16"),
    ("mi100", "CDNA1", "f32_16x16x8bf16", "bf16", "bf16"),
    ("mi200", "CDNA2", "f32_16x16x16f16", "fp16", "fp16"),
    ("mi200", "CDNA2", "f32_16x16x16bf16_1k", "bf16", "bf16"),
    ("mi300", "CDNA3", "f32_16x16x16_f16", "fp16", "fp16"),
    ("mi300", "CDNA3", "f32_16x16x16_bf16", "bf16", "bf16"),
    ("mi300", "CDNA3", "f32_16x16x8_xf32", "tf32", "tf32"),
    ("mi300", "CDNA3", "f32_16x16x32_fp8_fp8", FP8, FP8),
    ("mi300", "CDNA3", "f32_16x16x32_fp8_bf8", FP8, BF8),
    ("mi300", "CDNA3", "f32_16x16x32_bf8_bf8", BF8, BF8),
]


def cases(left, right, length, count=6000):
    """Any sizes; then few significant bits, which tie; then ordinary values."""
    rng, third = np.random.default_rng(0), count // 3
    a, b = (hard_operands(rng, fmt, (count, length)) for fmt in (left, right))
    a[third:], b[third:] = normal(0, 2, count - third, length)
    for x in (a, b):
        x[third:-third] = np.round(x[third:-third]) * 2.0 ** rng.integers(-14, 4, (third, length))
    a[2::6, 1], b[2::6, 1] = -a[2::6, 0], b[2::6, 0]  # cancellation
    a[3::16], a[5::32, 4:] = -0.0, -0.0
    a, b = np.asarray(gf.quantize(a, left)), np.asarray(gf.quantize(b, right))
    with np.errstate(all="ignore"):
        sizes = normal(1, count) * 2.0 ** rng.integers(-30, 30, count) * (rng.random(count) < 0.8)
        c = np.float32(np.float64(a[:, 0]) * b[:, 0] * sizes)
        c[::7] = -(np.float64(a[::7, :2]) * b[::7, :2]).sum(1)
    c[::5] = np.resize([np.inf, 1e-45, -0.0, -3.4e38, 3e-39, -2e-38, np.nan], len(c[::5]))
    return a, b, c


@pytest.mark.parametrize(("chip", "architecture", "name", "left", "right"), INSTRUCTIONS)
def test_two_instructions_in_a_row_match_mmasim(chip, architecture, name, left, right):
    import torch
    from mmasim.amd import MFMA

    unit = MFMA(architecture, name)
    a, b, c = cases(left, right, 2 * unit.k)
    total = torch.tensor(c)
    for x, y in zip(np.split(a, 2, 1), np.split(b, 2, 1), strict=True):
        total = unit.dpa(torch.tensor(x).to(unit.a_type), torch.tensor(y).to(unit.b_type), total)
    expected = total.numpy()
    precision = gf.Precision(activations=left, weights=right, accumulator=chip)
    assert_same_bits(dots(a, b, c, precision), expected, np.arange(len(c)))
    some = slice(None, None, 11)
    assert_same_bits(expected[some], dots_exact(a[some], b[some], c[some], chip, (left, right)))
