"""What do 4-bit weights cost, by format and by the way they are chosen?"""

import functools
import itertools
from typing import Any

from matplotlib.figure import Figure

import gfjax as gf
from experiments.common import MODELS, Study, halves_of_shakespeare, in_blocks
from gfjax.reports.html.page import COLOURS, Drawing

FORMATS = {name: gf.Quantizer(name, scale=gf.Scale(64)) for name in ("int4", "uint4", "gf4")}
FORMATS |= {name: gf.Quantizer(name) for name in ("nf4", "mxfp4", "nvfp4")}
METHODS = {"nearest": "o", "searched": "s", "GPTQ": "*"}  # with their markers
Figures = dict[str, dict[str, Any]]  # by arm


def by_method(quantizer: gf.Quantizer, method: str) -> gf.Quantizer:
    scale = quantizer.scale
    assert scale is not None
    searched = gf.Scale(scale.block, scale.format, "mse") if method == "searched" else None
    return gf.Quantizer(quantizer, scale=searched, rounding="gptq" if method == "GPTQ" else None)


def draw(models: dict[str, Figures], figure: Figure) -> None:
    for axes, (model, arms) in zip(figure.subplots(1, len(models)), models.items(), strict=True):
        for name, colour in zip(FORMATS, COLOURS, strict=False):
            for method, marker in METHODS.items():
                arm, is_twin = arms[f"{name} {method}"], name == "gf4"  # which lies on int4
                style = {"mfc": "none", "ms": 12} if is_twin else {"ms": 7}
                label = name if method == "nearest" else None
                axes.plot(
                    arm["weight_bytes"] / 1e6, arm["kl"], marker, c=colour, label=label, **style
                )
        axes.set(title=model, xlabel="the model's size, in MB", ylabel="KL from float32")
        axes.set_ylim(bottom=0)
    for method, marker in METHODS.items():
        axes.plot([], [], marker, c="black", mfc="none", label=method)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)


if __name__ == "__main__":
    study, models = Study(__file__), {}
    scored, seen = halves_of_shakespeare(study.runs)
    policies = {
        f"{name} {method}": in_blocks(by_method(FORMATS[name], method))
        for name, method in itertools.product(FORMATS, METHODS)
    }
    for model in ("pythia-70m", "distilgpt2"):
        options: dict[str, Any] = {"tokens": 2048, "context": 512, "calibration": seen}
        arms = gf.runner.evaluate(MODELS[model], scored, policies, **options)["arms"]
        models[model] = {
            name: {key: arm[key] for key in ("weight_bytes", "loss", "kl")}
            | {"kl_interval": arm["intervals"]["kl"]}
            for name, arm in arms.items()
        }
    study.save({"models": models}, Drawing("figure", 3.8, functools.partial(draw, models)))
