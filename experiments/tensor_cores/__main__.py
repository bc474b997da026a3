"""What an H100's FP8 adder loses, and what a GF16 tensor core needs."""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import gfjax as gf
from experiments.common import MODELS, Arms, Study, shakespeare
from gfjax.reports.html.page import COLOURS, Drawing, arm_axis

LENGTHS = [2**n for n in range(5, 15)]
ADDERS = {"h100": gf.Accumulator("h100"), "promoted": gf.Accumulator("h100", promote=128)}
DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "ReLU of normal": lambda rng, shape: np.maximum(rng.standard_normal(shape), 0),
    "uniform(0, 1)": lambda rng, shape: rng.uniform(0, 1, shape),
}
ALIGNS = (10, 13, 16, 19, 22)
TOTALS = {
    "gf16, to nearest": gf.Quantizer("gf16"),
    **{name: gf.Quantizer(name, rounding="toward_zero") for name in ("e8m13", "e8m16", "fp32")},
}
MATMULS = ("*.attn.[qom]*", "*.attn.scores", "*.mlp.[ud]*", "head")


def sum_errors() -> dict[str, dict[str, dict[str, list[float]]]]:
    """Of 64 × 64 dot products of each length, against float64 sums of the same e4m3 operands."""
    found: dict[str, Any] = {}
    for (data, draw), (name, adder) in itertools.product(DATA.items(), ADDERS.items()):
        values = draw(np.random.default_rng(0), (2, 64, LENGTHS[-1]))
        x, w = np.asarray(gf.quantize(values * 448 / np.abs(values).max(), "e4m3"))
        precision, errors = gf.Precision(matmul="e4m3", accumulator=adder), []
        for length in LENGTHS:  # zeros fill the rest, so that one program serves
            cut = np.where(np.arange(LENGTHS[-1]) < length, x, 0)
            exact = cut.astype(float) @ w.astype(float).T
            error = np.abs(np.asarray(gf.matmul(cut, w.T, precision), float) - exact)
            rms = np.sqrt(np.mean(error**2) / np.mean(exact**2))
            worst = np.max(error[exact != 0] / np.abs(exact[exact != 0]))
            errors.append((rms, error.max() / np.abs(exact).max(), worst))
        columns = zip(("rms", "largest", "worst_element"), np.array(errors).T.tolist(), strict=True)
        found.setdefault(data, {})[name] = dict(columns)
    return found


def pretrained_kl() -> dict[str, Any]:
    """Pythia-70m's KL from its float32 self, in nats for each of 512 tokens."""
    name = MODELS["pythia-70m"]
    model = gf.models.load_pretrained(name)
    tokens = gf.models.tokenize(name, shakespeare().read_text()[:4096])[:512].reshape(2, 256)
    predict = nnx.jit(lambda model: jax.nn.log_softmax(model(tokens)))
    reference = np.asarray(predict(model))

    def kl(adder: gf.Accumulator | None) -> float:
        rules = [gf.Rule(layers, gf.Precision(accumulator=adder)) for layers in MATMULS if adder]
        gf.nn.set_policy(model, gf.Policy(gf.Precision(matmul="gf16"), *rules))
        found = np.asarray(predict(model))
        return float(np.sum(np.exp(reference) * (reference - found), -1, float).mean())

    table = {
        total: [kl(gf.Accumulator(quantizer, chunk=16, align=align)) for align in ALIGNS]
        for total, quantizer in TOTALS.items()
    }
    return {"float32 sums": kl(None), "align": ALIGNS, "totals": table}


def draw(results: dict[str, Any], figure: Figure) -> None:
    first, second, third = figure.subplots(1, 3, width_ratios=(5, 5, 3))
    for colour, data in zip(COLOURS[1:], reversed(DATA), strict=False):
        for style, (name, errors) in zip((".-", ".--"), results["sums"][data].items(), strict=True):
            first.loglog(
                LENGTHS, errors["rms"], style, color=colour, label=data if name == "h100" else None
            )
    first.set_xscale("log", base=2)
    first.set_xticks(LENGTHS[1::3])
    first.xaxis.set_major_formatter("{x:,.0f}")
    first.set(title="H100, FP8 (dashed: promoted)", xlabel="terms", ylabel="relative RMS error")
    first.yaxis.set_major_formatter(lambda error, _: f"{100 * error:g}%")
    first.legend(frameon=False, fontsize="small")

    kl = results["pythia-70m"]
    for colour, (total, row) in zip(COLOURS[1:], kl["totals"].items(), strict=False):
        second.semilogy(ALIGNS, row, ".-", color=colour, label=total)
    second.axhline(kl["float32 sums"], color="black", linewidth=0.8)
    second.set(title="GF16 in Pythia-70m", xlabel="alignment bits", ylabel="KL", xticks=ALIGNS)
    second.yaxis.set_major_formatter("{x:g}")
    second.set_ylim(0.01, 100)
    second.legend(frameon=False, fontsize="small")

    arms: Arms = {name: arm for name, arm in results["gf16"].items() if name != "gf16"}
    for row, arm in enumerate(arms.values()):
        third.plot(arm.gradient_sqnr_db, row, "o", color=COLOURS[1])
    third.axvline(results["gf16"]["gf16"].gradient_sqnr_db or 0, color="black", linewidth=0.8)
    arm_axis(third, [name.replace("total ", "") for name in arms])
    third.set(title="GF16 in training", xlabel="gradient SQNR, dB")


if __name__ == "__main__":
    study = Study(__file__)
    results = {
        "lengths": LENGTHS,
        "sums": sum_errors(),
        "pythia-70m": pretrained_kl(),
        "gf16": study.train(),
    }
    study.save(results, Drawing("figure", 3.0, functools.partial(draw, results)))
