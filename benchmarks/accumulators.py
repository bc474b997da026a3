"""Matmuls with every kind of adder, beside each other, their peers and the second release."""

from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import gfjax as gf
from benchmarks.commands import ROOT
from benchmarks.peers import Finding, Note, beside, differences
from benchmarks.timing import race, versus
from benchmarks.trees import SECOND, beside_release, stepper
from gfjax.adders.amd import AMD_CHIPS
from gfjax.adders.chips import CHIPS
from gfjax.rounding.quantizer import QuantizerLike

ROUNDED, FUSED = gf.Accumulator("gf16", product="gf16"), gf.Accumulator("gf16")
INT8 = gf.Quantizer("int8", scale="channel")
# The operands and the adders that the sweep has besides the chips.
OTHER_ADDERS = (
    *((fmt, gf.Accumulator("exact")) for fmt in ("gf16", "posit16", "fp32")),
    (INT8, gf.Accumulator("int16")),
    (INT8, gf.Accumulator(gf.Quantizer("int16", overflow="wrap"))),
    ("mxint8", gf.Accumulator("int32")),
    (gf.Quantizer("int16", scale="channel"), gf.Accumulator("int32")),
    ("gf16", FUSED),
    ("fp32", FUSED),
    ("gf16", gf.Accumulator("gf16", chunk=16)),
    ("gf16", gf.Accumulator("fp32", chunk=4, tree=True)),
    ("gf16", gf.Accumulator("fp32", chunk=32, inner="gf16", tree=True)),
    ("fp32", gf.Accumulator("fp32", chunk=4, tree=True)),
    ("gf16", gf.Accumulator("fp32", chunk=4, align=25)),
    ("gf16", gf.Accumulator("fp32", chunk=128, align=25)),
    ("fp32", gf.Accumulator("fp32", chunk=16, align=25)),
    ("mxfp8", gf.Accumulator("b200")),
    ("nvfp4", gf.Accumulator("fp32", chunk=16, align=25, promote=16)),
)
_H100 = """
import sys
import jax, numpy as np
import gfjax as gf
precision = gf.Precision(matmul="e4m3", accumulator=gf.Accumulator("h100"))
matmul = jax.jit(lambda x, w: gf.matmul(x, w, precision))
x, w = map(jax.device_put, np.random.default_rng(0).standard_normal((2, 512, 512), np.float32))
print(flush=True)
for _ in sys.stdin:
    matmul(x, w).block_until_ready()
    print(flush=True)
"""


def _ours(
    accumulator: gf.Accumulator | None,
    x: np.ndarray,
    w: np.ndarray,
    fmt: QuantizerLike | None = None,
) -> Callable[[], jax.Array]:
    precision = gf.Precision(matmul=fmt, accumulator=accumulator)
    compiled = jax.jit(lambda x, w: gf.matmul(x, w, precision))
    operands = jax.device_put((x, w))
    return lambda: compiled(*operands)


def _apytypes(peer: str, x: np.ndarray, w: np.ndarray) -> Iterator[Finding]:
    import apytypes

    def theirs(*operands: np.ndarray) -> Callable[[], apytypes.APyFloatArray]:
        a, b = (apytypes.APyFloatArray.from_float(np.float64(each), 6, 9) for each in operands)

        def call() -> apytypes.APyFloatArray:
            with apytypes.APyFloatAccumulatorContext(exp_bits=6, man_bits=9):
                return a @ b

        return call

    for kind, factor in (("ordinary", 1), ("subnormal", 2.0**-18), ("overflowing", 2.0**14)):
        pair = [np.asarray(gf.quantize(each * factor, "gf16")) for each in (x, w)]
        text = differences(_ours(ROUNDED, *pair)(), theirs(*pair)().to_numpy())
        yield Note(peer, f"accumulate, {kind} sums", text or "the same bits")
    t = race({"ours": _ours(ROUNDED, x, w), "peer": theirs(x, w)}, rounds=21)
    work = "accumulate, rounded products"
    yield versus(work, t["ours"], "APyTypes", t["peer"], 35, 150, faster=True)


def _numpy_model(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """An H100's FP8 sum of ordinary e4m3 values, vectorised over each chunk of 32 terms."""

    def exponents(values: np.ndarray, floor: int) -> np.ndarray:
        return np.where(values == 0, -500, np.maximum(np.frexp(values)[1] - 1, floor))

    def cut(values: np.ndarray, step: np.ndarray) -> np.ndarray:
        return np.trunc(values / step) * step

    total = np.zeros((len(x), w.shape[1]))
    for start in range(0, len(w), 32):
        a = np.float64(x.T[start : start + 32, :, None])
        b = np.float64(w[start : start + 32, None])
        top = np.maximum((exponents(a, -6) + exponents(b, -6)).max(0), exponents(total, -126))
        step = np.ldexp(1.0, top - 13)
        total = cut(a * b, step).sum(0) + cut(total, step)
        total = cut(total, np.ldexp(1.0, exponents(total, -126) - 13))
    return total.astype(np.float32)


def _aligned(wide: np.ndarray, fused: Callable[[], jax.Array]) -> Iterator[Finding]:
    x, w = np.asarray(gf.quantize(wide, "e4m3"))
    candidates = {
        "h100": _ours(gf.Accumulator("h100"), x, w, "e4m3"),
        "fused": fused,
        "numpy": lambda: _numpy_model(x, w),
        "promoted": _ours(gf.Accumulator("h100", promote=128), x, w, "e4m3"),
    }
    if text := differences(candidates["h100"](), _numpy_model(x, w)):
        raise AssertionError(f"the NumPy model of an H100 gives other results: {text}")
    t = race(candidates, rounds=21)
    yield versus("h100 sums, e4m3", t["h100"], "a fused GF16 accumulator", t["fused"], 1.2, 0.5)
    yield versus("h100 sums, e4m3", t["h100"], "NumPy", t["numpy"], 20, 60, faster=True)
    yield versus("h100 sums, promoted", t["promoted"], "e4m3", t["h100"])


def _sweep() -> Iterator[Finding]:
    """512³ matmuls. After the two that are matmuls at heart, the worst ratios come first."""
    x, w = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    base = "e4m3 into h100"
    chips = {
        f"{fmt} into {row.chip}": _ours(gf.Accumulator(row.chip), x, w, fmt)
        for row in (*CHIPS, *AMD_CHIPS)
        for fmt in row.operands
    }
    others = {f"{fmt} into {adder}": _ours(adder, x, w, fmt) for fmt, adder in OTHER_ADDERS}
    matmuls = {
        "float32": _ours(None, x, w),
        "int32": _ours(gf.Accumulator("int32"), x, w, INT8),
        "exact": _ours(gf.Accumulator("exact"), x, w, "e4m3"),
    }
    t = race(matmuls | {base: chips[base]}, rounds=21)
    yield versus(base, t[base], "a float32 matmul", t["float32"])
    yield versus("int8 into int32", t["int32"], "a float32 matmul", t["float32"], 3, 1.2)
    yield versus("e4m3 into exact", t["exact"], base, t[base], 1.5, 0.4)
    t = race(chips | others, rounds=7, warm_up=1)
    targets = dict.fromkeys(chips, (5, 2)) | dict.fromkeys(others, ())
    found = [versus(name, t[name], base, t[base], *targets[name]) for name in t if name != base]
    yield from sorted(found, key=lambda row: -row.median)


def _second_release(tree: Path) -> Iterator[Finding]:
    with stepper(ROOT, _H100) as ours, stepper(tree, _H100) as theirs:
        t = race({"ours": ours, "theirs": theirs}, rounds=101)
    yield versus("e4m3 into h100", t["ours"], SECOND, t["theirs"], 1.05, 0.5)


def rows() -> Iterator[Finding]:
    wide = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    x, w = np.asarray(gf.quantize(wide, "gf16"))
    yield from beside("apytypes", _apytypes, x, w)
    candidates = {
        "rounded": _ours(ROUNDED, x, w),
        "fused": _ours(FUSED, x, w),
        "wide": _ours(FUSED, *wide),
    }
    t = race(candidates, rounds=21)
    yield versus("accumulate, fused", t["fused"], "rounded products", t["rounded"])
    yield versus("accumulate, float32 operands", t["wide"], "rounded products", t["rounded"])
    yield from _aligned(wide, candidates["fused"])
    yield from _sweep()
    yield from beside_release(SECOND, _second_release)
