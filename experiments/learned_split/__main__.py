"""Does gradient descent find the golden split?"""

import collections
import functools
import itertools
import math
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import gfjax as gf
from experiments.common import MODELS, Arms, Study, shakespeare
from experiments.learned_split.descent import EXPONENTS, every_split, learned, sample
from gfjax.analysis.probes import kl_divergence
from gfjax.analysis.roles import precision_of
from gfjax.nn.set_policy import layers_of
from gfjax.reports.html.page import COLOURS, Drawing

GOLDEN = {8: 3, 12: 4, 16: 6}  # the exponent bits of gf8, gf12 and gf16
ROLES, STARTS = ("weights", "activations"), (1.0, 4.0, 7.0)
DB = 10 / math.log(10)
Operands = dict[str, dict[str, np.ndarray]]  # by role and layer


def operands_of(model: Any, tokens: np.ndarray) -> Operands:
    """Each linear layer's kernel, and its input on these tokens."""
    names = {id(layer): name for name, layer in layers_of(model).items()}
    found: Operands = {role: {} for role in ROLES}
    call = gf.nn.Linear.__call__

    def recording(layer: gf.nn.Linear, x: jax.Array) -> jax.Array:
        for role, operand in zip(ROLES, (layer.kernel[...], x), strict=True):
            found[role][names[id(layer)]] = np.asarray(operand)
        return call(layer, x)

    with mock.patch.object(gf.nn.Linear, "__call__", recording):
        model(tokens)
    return found


def study_of(model: Any, seen: np.ndarray, unseen: np.ndarray) -> dict[str, Any]:
    """By role and width: the splits that were learned, how good they are, and the model's KL."""
    operands, rng = operands_of(model, seen), np.random.default_rng(0)
    forward = nnx.jit(type(model).__call__)
    reference, results = forward(model, unseen), {}

    def kl(role: str, bits: int, tops: list[float], rows: np.ndarray) -> float:
        formats = (
            gf.LearnedFormat(e, bits - 1 - e, top * math.exp(log_largest))
            for top, (e, log_largest, _) in zip(tops, rows, strict=True)
        )
        rules = map(gf.Rule, operands[role], (precision_of(role, f.quantizer()) for f in formats))
        gf.nn.set_policy(model, gf.Policy(*rules))
        return float(kl_divergence(reference, forward(model, unseen)).mean())

    for role in ROLES:
        tops = [float(np.abs(x).max()) for x in operands[role].values()]
        tensors = [sample(x, rng) for x in operands[role].values()]
        for bits, golden in GOLDEN.items():
            runs = np.array([[learned(t, float(bits), e) for e in STARTS] for t in tensors])
            tried = np.array([every_split(t, float(bits)) for t in tensors])
            best = tried[..., 2].argmin(1)
            own = runs[np.arange(len(runs)), runs[..., 2].argmin(1)]
            excess = DB * (runs[..., 2] - tried[..., 2].min(1)[:, None])
            results[f"{role} {bits}"] = {
                "learned": [int((own[:, 0] == e).sum()) for e in EXPONENTS],
                "best": [int((EXPONENTS[best] == e).sum()) for e in EXPONENTS],
                "starts_that_find_the_best": float((runs[..., 0] == EXPONENTS[best, None]).mean()),
                "excess_db": {"median": float(np.median(excess)), "most": float(excess.max())},
                "golden_excess_db": float(np.median(DB * (tried[:, golden - 1, 2] - own[:, 2]))),
                "kl": {"learned": kl(role, bits, tops, own)}
                | {f"e{e:g}": kl(role, bits, tops, tried[:, i]) for i, e in enumerate(EXPONENTS)},
            }
    return results


def trained_splits(arms: Arms) -> dict[str, list[int]]:
    """By role and width, how often training ends with each exponent width."""
    counts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for each in filter(None, (run for arm in arms.values() for run in arm.learned)):
        for role, curve in (item for row in each.values() for item in row.items()):
            assert curve.bits is not None
            counts[f"{role} {curve.bits}"][curve.bits - 1 - round(curve.man_bits[-1])] += 1
    return {key: [found[int(e)] for e in EXPONENTS] for key, found in counts.items()}


def draw(models: dict[str, Any], trained: dict[str, list[int]], figure: Figure) -> None:
    panels = figure.subplots(len(ROLES), len(GOLDEN), sharex=True, sharey=True)
    for axes, (role, bits) in zip(panels.ravel(), itertools.product(ROLES, GOLDEN), strict=True):
        series = {name: found[f"{role} {bits}"]["learned"] for name, found in models.items()}
        series["ours, by the training loss"] = trained[f"{role} {bits}"]
        axes.axvspan(GOLDEN[bits] - 0.5, GOLDEN[bits] + 0.5, color="#f6e7b4", label="golden split")
        for i, (name, counts) in enumerate(series.items()):
            shares = np.divide(counts, sum(counts))
            axes.bar(EXPONENTS + 0.2 * (i - 1.5), shares, 0.2, color=COLOURS[i], label=name)
        axes.set(title=f"{role}, {bits} bits", xticks=EXPONENTS)
        axes.grid(axis="x", visible=False)
    figure.supylabel("share of the layers", size=10)
    for axes in panels[-1]:
        axes.set_xlabel("exponent bits that were learned")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)


if __name__ == "__main__":
    study = Study(__file__)
    arms = study.train()
    windows = np.load(next((study.runs / "config" / "held-out").iterdir()))[:, :-1]
    models = {
        "ours": study_of(gf.runner.load_model(study.runs / "config"), windows[:32], windows[32:48])
    }
    for name in ("pythia-70m", "distilgpt2"):
        text = shakespeare().read_text("utf-8")[:10_000]
        windows = gf.models.tokenize(MODELS[name], text)[:1280].reshape(-1, 128)
        models[name] = study_of(gf.models.load_pretrained(MODELS[name]), windows[:8], windows[8:])
    trained = trained_splits(arms)
    figure = Drawing("figure", 4.8, functools.partial(draw, models, trained))
    study.save({"models": models, "trained": trained, "arms": arms}, figure)
