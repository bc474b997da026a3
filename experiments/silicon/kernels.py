"""Three numerical kernels, with every operand and every operation's result in one format."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import gfjax as gf

TRIALS = 256


def errors(found: ArrayLike, exact: np.ndarray) -> np.ndarray:
    return np.abs(np.asarray(found, float) / exact - 1)


def fused(fmt: str) -> gf.Precision:
    return gf.Precision(matmul=fmt, accumulator=fmt)


def dot_product(fmt: str) -> float:
    x, y = np.random.default_rng(0).standard_normal((2, TRIALS, 4096), np.float32)
    found = gf.einsum("tk,tk->t", x, y, precision=fused(fmt))
    return float(np.median(errors(found, np.einsum("tk,tk->t", x, y, dtype=float))))


def quadratic_form(fmt: str) -> float:
    rng = np.random.default_rng(1)
    root = rng.standard_normal((TRIALS, 64, 64), np.float32)
    a, x = root @ root.mT / 64, rng.standard_normal((TRIALS, 64), np.float32)
    ax = gf.einsum("tij,tj->ti", a, x, precision=fused(fmt))
    found = gf.einsum("ti,ti->t", x, ax, precision=fused(fmt))
    return float(np.median(errors(found, np.einsum("ti,tij,tj->t", x, a, x, dtype=float))))


def square_root(fmt: str, decades: int) -> float:
    """Of numbers within so many decades of 1, by Newton's method from 1."""
    exact = 10 ** np.random.default_rng(2).uniform(-decades, decades, TRIALS)
    rounded = functools.partial(gf.quantize, fmt=fmt)
    a, root = rounded(exact.astype(np.float32)), jnp.ones(TRIALS)
    for _ in range(40):
        root = rounded(rounded(root + rounded(a / root)) / 2)
    return float(np.max(errors(root, np.sqrt(exact))))


def kernel_errors(fmt: str) -> dict[str, float]:
    return {
        "dot product": dot_product(fmt),
        "quadratic form": quadratic_form(fmt),
        "square root, 0.1 to 10": square_root(fmt, 1),
        "square root, 1e-8 to 1e8": square_root(fmt, 8),
    }
