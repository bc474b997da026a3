"""Rounding 2^24 float32 values, beside the memory limit and beside gfloat."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gfloat
import jax
import jax.numpy as jnp
import numpy as np

import gfjax as gf
from benchmarks.timing import Row, race, versus

GFLOAT_GF16 = gfloat.FormatInfo(
    "gf16",
    k=16,
    precision=10,
    bias=31,
    has_nz=True,
    domain=gfloat.Domain.Extended,
    num_high_nans=2**9 - 1,
    has_subnormals=True,
    is_signed=True,
    is_twos_complement=False,
)


def in_place(function: Callable[..., jax.Array], x: np.ndarray, *others: Any) -> Callable[[], Any]:
    """Each call consumes the last one's buffer. Without that, one measures page faults."""
    compiled, held = jax.jit(function, donate_argnums=0), [jnp.array(x)]

    def call() -> jax.Array:
        held[0] = compiled(held[0], *others)
        return held[0]

    return call


def rows() -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal(2**24, np.float32)

    def nearest(x: jax.Array) -> jax.Array:
        return gf.quantize(x, "gf16")

    def stochastic(x: jax.Array, key: jax.Array) -> jax.Array:
        return gf.quantize(x, "gf16", rounding="stochastic", key=key)

    def peer(x: jax.Array) -> jax.Array:
        with warnings.catch_warnings(action="ignore"):  # it asks for int64, and int32 serves
            return gfloat.round_ndarray(GFLOAT_GF16, x)

    np.testing.assert_array_equal(nearest(jnp.array(x)), jax.jit(peer)(x))
    # Each races its baseline alone, so that no third one's scratch memory gets in the way.
    for work, arguments, must, aim in (
        ("round to gf16", (nearest, x), 1.25, 1.05),
        ("round, stochastic", (stochastic, x, jax.random.key(0)), 1.7, 1.2),
        ("round to mxfp8", (lambda x: gf.quantize(x, "mxfp8"), x), 3, 1.5),
        ("round to mxfp4", (lambda x: gf.quantize(x, "mxfp4"), x), 3, 1.5),
    ):
        t = race({"ours": in_place(*arguments), "limit": in_place(jnp.negative, x)}, rounds=301)
        yield versus(work, t["ours"], "jnp.negative", t["limit"], must, aim)
    t = race({"ours": in_place(nearest, x), "peer": in_place(peer, x)}, rounds=15)
    yield versus("round to gf16", t["ours"], "gfloat", t["peer"], 20, 30, faster=True)
