"""A 256³ matmul with a GF16 accumulator, beside APyTypes."""

from collections.abc import Callable, Iterator

import apytypes
import jax
import numpy as np

import gfjax as gf
from benchmarks.timing import Row, race, versus


def rows() -> Iterator[Row]:
    wide = jax.device_put(
        tuple(np.random.default_rng(0).standard_normal((2, 256, 256), np.float32))
    )
    x, w = (gf.quantize(each, "gf16") for each in wide)
    a, b = (
        apytypes.APyFloatArray.from_float(np.asarray(each, np.float64), 6, 9) for each in (x, w)
    )

    def peer() -> apytypes.APyFloatArray:
        with apytypes.APyFloatAccumulatorContext(exp_bits=6, man_bits=9):
            return a @ b

    def ours(accumulator: gf.Accumulator, *operands: jax.Array) -> Callable[[], jax.Array]:
        compiled = jax.jit(lambda x, w: gf.matmul(x, w, gf.Precision(accumulator=accumulator)))
        return lambda: compiled(*operands)

    candidates = {
        "rounded": ours(gf.Accumulator("gf16", product="gf16"), x, w),
        "fused": ours(gf.Accumulator("gf16"), x, w),
        "wide": ours(gf.Accumulator("gf16"), *wide),
    }
    np.testing.assert_array_equal(candidates["rounded"](), peer().to_numpy())
    t = race({**candidates, "peer": peer}, rounds=21)
    yield versus(
        "accumulate, rounded products", t["rounded"], "APyTypes", t["peer"], 35, 150, faster=True
    )
    yield versus("accumulate, fused", t["fused"], "rounded products", t["rounded"])
    yield versus("accumulate, float32 operands", t["wide"], "rounded products", t["rounded"])
