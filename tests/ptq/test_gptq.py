"""GPTQ against the paper's first algorithm, which updates the inverse itself, in float64."""

import numpy as np
import pytest

import gfjax as gf
from gfjax.ptq.sweep import round_by_gptq
from tests.support import assert_same_bits, normal

W, X = (
    normal(0, 40, 12),
    normal(1, 200, 40) @ (np.eye(40, dtype=np.float32) + normal(2, 40, 40) / 3),
)
GRAM = X.T @ X


def gptq(gram, quantizer):
    return round_by_gptq(W, gram, quantizer).decode()


def by_definition(quantizer, block):
    """Rows go by falling diagonal. Each takes the scales that its block had at the start."""
    w, h = W.astype(np.float64), GRAM.astype(np.float64)
    inverse = np.linalg.inv(h + 0.01 * h.diagonal().mean() * np.eye(len(h)))
    order = list(np.argsort(-h.diagonal()))
    while order:
        i = order.pop(0)
        own = np.float64(W[i - i % block :][:block])
        low, high = own.min(0, initial=0), own.max(0, initial=0)
        if quantizer.format.name == "uint4":
            s = (high - low) / 15
            z = np.rint(-low / s)
            q = (np.clip(np.rint(w[i] / s) + z, 0, 15) - z) * s
        else:
            amax = np.maximum(high, -low)
            s = amax / 7 if quantizer.scale.format else 2 ** (np.floor(np.log2(amax)) - 2)
            q = np.array([gf.testing.round_exact(x, quantizer.format) for x in w[i] / s]) * s
        w[order] -= np.outer(inverse[order, i] / inverse[i, i], w[i] - q)
        w[i] = q
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return w


@pytest.mark.parametrize(
    ("quantizer", "block"),
    [
        (gf.Quantizer("uint4", scale=gf.Scale(16)), 16),
        (gf.Quantizer("int4", scale="channel"), 40),
        (gf.Quantizer("mxfp4"), 32),
    ],
    ids=str,
)
def test_it_equals_its_definition(quantizer, block):
    found = gptq(GRAM, quantizer)
    np.testing.assert_allclose(found, by_definition(quantizer, block), rtol=1e-5)


@pytest.mark.parametrize(
    "quantizer",
    [*map(gf.Quantizer, ("gf8", "nvfp4")), gf.Quantizer("nf4", scale=gf.Scale((4, 8), rule="mse"))],
    ids=str,
)
def test_it_beats_rounding_to_nearest_and_is_that_where_inputs_are_unrelated(quantizer):
    nearest = gf.quantize(W, quantizer, axis=0)
    assert_same_bits(gptq(np.eye(40), quantizer), nearest)
    assert_same_bits(gptq(np.zeros((40, 40)), quantizer), nearest)
    errors = [np.square(X @ (q - W)).sum() for q in (gptq(GRAM, quantizer), nearest)]
    assert errors[0] < 0.8 * errors[1]
