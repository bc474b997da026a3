import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.rounding.blocks import hadamard_matrix
from tests.support import normal, sweep

X, W, G = normal(0, 2, 20, 48), normal(1, 48, 40), normal(2, 2, 20, 40)
ROWS, BACK = X.reshape(40, 48), G.reshape(40, 40)


def three_products(precision):
    y, pullback = jax.vjp(lambda x, w: gf.matmul(x, w, precision), X, W)
    dx, dw = pullback(jnp.array(G))
    return y.reshape(40, 40), dx.reshape(40, 48), dw


def by_hand(a, b, fmt):
    return np.asarray(gf.quantize(a, fmt, axis=1)) @ np.asarray(gf.quantize(b, fmt, axis=0))


@pytest.mark.parametrize(
    "fmt",
    sweep(
        [
            "mxfp4",
            "nvfp4",
            gf.Quantizer("int4", scale="channel"),
            gf.Quantizer("e2m1", scale="tensor"),
            gf.Quantizer("e2m1", scale=gf.Scale(block=(3, 16))),
        ],
        quick=np.s_[1:3],
    ),
    ids=str,
)
def test_each_matmul_quantizes_afresh_along_its_own_summed_axis(fmt):
    expected = by_hand(ROWS, W, fmt), by_hand(BACK, W.T, fmt), by_hand(ROWS.T, BACK, fmt)
    for actual, wanted in zip(three_products(fmt), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


def test_only_a_matmul_whose_operands_both_ask_is_turned():
    rotated = gf.Quantizer("mxfp4", hadamard=16)
    y, dx, dw = three_products(gf.Precision(matmul=rotated, weights="mxfp4"))
    for actual, plain in zip((y, dx), three_products("mxfp4"), strict=False):
        np.testing.assert_allclose(actual, plain, atol=1e-4)
    turn = np.kron(np.eye(3), hadamard_matrix(16))[:40].astype(np.float32)  # 40 rows, padded to 48
    np.testing.assert_allclose(dw, by_hand(ROWS.T @ turn, turn.T @ BACK, "mxfp4"), atol=1e-4)
    wide = three_products(gf.Quantizer("fp32", hadamard=16))
    np.testing.assert_allclose(wide[2], ROWS.T @ BACK, atol=1e-4)
    with pytest.raises(gf.GfjaxError, match="only if both its operands are"):
        gf.matmul(X, W, gf.Precision(weights=rotated))
