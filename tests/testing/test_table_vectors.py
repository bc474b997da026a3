"""Vectors for posits, takums and codebooks have the simulator's answers."""

import numpy as np
import pytest

import gfjax as gf
from gfjax.testing.vectors import write_vectors

LOPSIDED = gf.Codebook([-1, 0.25, 1, 4], boundaries=[0, 0.5, 3])


def codes_in(path):
    return np.array([int(line, 16) for line in path.read_text().split()], np.uint32)


@pytest.mark.parametrize("fmt", ["takum8", "posit8e1", LOPSIDED], ids=str)
def test_rounding_vectors_lie_on_the_boundaries(fmt, tmp_path):
    manifest = write_vectors(tmp_path, "round", gf.Quantizer(fmt), count=20)
    x = codes_in(tmp_path / "input.hex").view(np.float32)
    np.testing.assert_array_equal(gf.encode(x, fmt), codes_in(tmp_path / "expected.hex"))
    ties = x[slice(*manifest["groups"]["ties"])]
    assert np.isin(gf.get_format(fmt).boundaries[[0, -1]], ties).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fmt", "adder"),
    [
        ("takum8", gf.Accumulator("takum12")),
        (LOPSIDED, gf.Accumulator(LOPSIDED)),
        ("posit8e1", gf.Accumulator("fp32", chunk=2, align=25)),
        ("takum16", gf.Accumulator("fp32", chunk=2, align=25)),
    ],
    ids=str,
)
def test_sums_in_vectors_are_the_simulators(fmt, adder, tmp_path):
    write_vectors(tmp_path, "mac", gf.Quantizer(fmt), adder, count=20)
    c = gf.decode(codes_in(tmp_path / "c.hex"), adder.format)
    a, b = (gf.decode(codes_in(tmp_path / f"{port}.hex"), fmt).reshape(len(c), -1) for port in "ab")
    precision = gf.Precision(matmul=fmt, accumulator=adder)
    sums = gf.matmul(a[:, None], b[..., None], precision, initial=c[:, None, None]).ravel()
    expected = codes_in(tmp_path / "expected.hex")
    np.testing.assert_array_equal(gf.encode(sums, adder.format), expected)
