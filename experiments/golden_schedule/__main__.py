"""Is the golden schedule a good one?"""

import functools
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import gfjax as gf
from experiments.common import MODELS, Arms, Scored, Study, shakespeare
from gfjax.reports.html.heat_maps import LOSSES, heat_map, kl_cell, loss_cell
from gfjax.reports.html.page import Drawing
from gfjax.reports.html.search_page import draw_frontier
from gfjax.results.scores import ScoredArm, SearchResults

SCHEDULES = ("gf16", "golden", "reverse")
ENDS = {"gf16": ("gf16", "gf16"), "golden": ("fp16", "bf16"), "reverse": ("bf16", "fp16")}
_KEPT = ("met", "bits", "kl", "loss", "bound", "policy", "attempts", "arms", "frontier", "finding")


def operands_only(first: str, last: str) -> list[dict[str, Any]]:
    ends = [{"matmul": first, "depth": [0, 0.2]}, {"matmul": last, "depth": [0.8, 1]}]
    return [{"matmul": "gf16"}, *ends]


def draw(trained: Arms, scored: Scored, figure: Figure) -> None:
    left, right = figure.subplots(1, 2, width_ratios=(1, 2))
    names = {f"{name}, {trained[name].bits:.2g} bits": name for name in (*SCHEDULES, "searched")}
    cells = {(row, "loss minus float32's"): loss_cell(trained[name]) for row, name in names.items()}
    heat_map(left, cells, list(names), ["loss minus float32's"], LOSSES)
    left.set_title("Training\n(brackets: equivalent; ?: inconclusive)")
    models: dict[str, Arms | dict[str, ScoredArm]] = {"our transformer": trained, **scored}
    cells = {
        (name, model): kl_cell(arms[name]) for model, arms in models.items() for name in SCHEDULES
    }
    heat_map(right, cells, SCHEDULES, list(models))
    right.set_title("KL from float32, on fixed weights")


if __name__ == "__main__":
    study = Study(__file__)
    pythia = gf.runner.search(
        MODELS["pythia-70m"], study.runs / "pythia", text=shakespeare(), max_kl=0.005
    )
    config, out = study.folder / "config.yaml", study.runs / "search"
    found = gf.runner.search(
        config, out, max_loss=0.01, formats="mxfp4,mxfp6_e2m3,mxfp8,mxgf10,gf16"
    )
    # With seeds that neither the search nor its verification has seen.
    policy = Path(out, "policy.yaml")
    trained = study.train("config", f"arms.searched={policy}", "seeds=[10, 11, 12, 13, 14]")
    scored = study.evaluate({name: operands_only(*ENDS[name]) for name in SCHEDULES})
    searches = {
        name: {key: each[key] for key in _KEPT if key in each}
        | {"estimates": each["sensitivity"]["roles"]["matmul"]["check"]}
        for name, each in {"pythia-70m": pythia, "training": found}.items()
    }
    frontier = SearchResults.model_validate(pythia)
    study.save(
        {"training": trained, "pretrained": scored, "searches": searches},
        Drawing("figure", 2.2, functools.partial(draw, trained, scored)),
        Drawing("frontier", 3.4, functools.partial(draw_frontier, frontier), width=8.5),
    )
