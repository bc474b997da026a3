"""Published results, repeated."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import gfjax as gf
from experiments.common import Arms, Study
from gfjax.reports.html.page import COLOURS, Drawing, arm_axis

HARMONIC = {
    "gf16": (6.40625, 257),
    "bf16": (5.0625, 65),
    "fp16": (7.0859375, 513),
    "e4m3": (3, 9),
    "e5m2": (2, 5),
}
SQUARED_ERROR = {"gf16": 1.7309e-7, "bf16": 2.7641e-6, "fp16": 4.3037e-8}  # the GF16 authors'
LENGTHS = [2**n for n in range(6, 17)]


def harmonic(fmt: str) -> tuple[float, int]:
    """The sum, and the first n whose term no longer moves it."""
    total, n = 0.0, 1
    while (new := float(gf.quantize(total + float(gf.quantize(1 / n, fmt)), fmt))) != total:
        total, n = new, n + 1
    return total, n


def squared_error(fmt: str) -> dict[str, float]:
    """Over 16 samples of 2^20 values."""
    ratios = []
    for x in np.random.default_rng(0).standard_normal((16, 2**20)):
        ratios.append(np.sum((np.asarray(gf.quantize(x, fmt), float) - x) ** 2) / np.sum(x**2))
    mean, low, high, _ = gf.analysis.paired([0] * len(ratios), ratios)
    assert mean and low and high
    return {"mean": mean, "low": low, "high": high}


def long_sums() -> dict[str, list[float]]:
    """Of uniform values with mean 1 and variance 1, as a share of the true sum."""
    x = np.random.default_rng(0).uniform(1 - 3**0.5, 1 + 3**0.5, LENGTHS[-1])
    rows = gf.quantize(np.where(np.arange(len(x)) < np.array(LENGTHS)[:, None], x, 0), "gf16")
    sums = {}
    for chunk in (1, 8, 64):
        adder = gf.Precision(accumulator=gf.Accumulator("gf16", chunk=chunk, inner="gf16"))
        found = np.asarray(gf.matmul(rows, jnp.ones(len(x)), adder))
        sums[f"chunk {chunk}"] = (found / np.asarray(rows, float).sum(1)).tolist()
    return sums


def draw(results: dict[str, Any], figure: Figure) -> None:
    first, second, third = figure.subplots(1, 3)
    for colour, (name, shares) in zip(COLOURS[1:], results["long_sums"].items(), strict=False):
        first.semilogx(LENGTHS, shares, ".-", color=colour, label=name, base=2)
    first.set_xticks(LENGTHS[::4])
    first.xaxis.set_major_formatter("{x:,.0f}")
    first.set(title="A GF16 accumulator", xlabel="terms", ylabel="share of the true sum")
    first.legend(frameon=False)
    for axes, title, key in (
        (second, "An e6m3 accumulator", "chunks"),
        (third, "Pure BF16", "bf16"),
    ):
        arms: Arms = {name: arm for name, arm in results[key].items() if name != "fp32"}
        for row, arm in enumerate(arms.values()):
            axes.hlines(row, arm.delta.low, arm.delta.high, color=COLOURS[1])
            axes.plot(arm.delta.mean, row, "o", color=COLOURS[1])
        axes.axvline(0, color="black", linewidth=0.8)
        arm_axis(axes, list(arms))
        axes.set(title=title, xlabel="loss minus float32's")


if __name__ == "__main__":
    study = Study(__file__)
    results = {
        "harmonic": {f: {"expected": sum_, "found": harmonic(f)} for f, sum_ in HARMONIC.items()},
        "squared_error": {f: {"published": e} | squared_error(f) for f, e in SQUARED_ERROR.items()},
        "long_sums": long_sums(),
        "bf16": study.train(),
        "chunks": study.train("chunks"),
    }
    study.save(results, Drawing("figure", 2.8, functools.partial(draw, results)))
