"""Where does GF16 beat BF16 and FP16, and where not?"""

import functools
import math

from matplotlib.figure import Figure

from experiments.common import Arms, Scored, Study
from gfjax.reports.html.heat_maps import LOSSES, Cell, heat_map, kl_cell, loss_cell
from gfjax.reports.html.page import Drawing

FORMATS = ("fp16", "gf16", "bf16")
TRAINED, SCORED = ("compute", "storage", "both"), ("matmul", "compute")


def draw(trained: Arms, scored: Scored, figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    cells = {(role, f): loss_cell(trained[f"{role} {f}"]) for role in TRAINED for f in FORMATS}
    heat_map(left, cells, TRAINED, FORMATS, LOSSES)
    left.set_title("Training: loss minus float32's\n(brackets: equivalent; ?: inconclusive)")
    rows = {f"{model}, {role}": (model, role) for role in SCORED for model in scored}
    cells = {}
    for row, (model, role) in rows.items():
        for f in FORMATS:
            arm = scored[model][f"{role} {f}"]
            cells[row, f] = kl_cell(arm) if arm.status == "ok" else Cell(math.inf, "NaN")
    heat_map(right, cells, list(rows), FORMATS)
    right.set_title("Pretrained: KL from float32")


if __name__ == "__main__":
    study = Study(__file__)
    trained = study.train()
    scored = study.evaluate({f"{role} {f}": {role: f} for role in SCORED for f in FORMATS})
    figure = Drawing("figure", 3.2, functools.partial(draw, trained, scored))
    study.save({"training": trained, "tuned": study.train("tuned"), "pretrained": scored}, figure)
