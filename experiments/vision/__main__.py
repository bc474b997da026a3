"""Do the findings on language hold for a vision transformer and a CNN?"""

import functools

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from experiments.common import Arms, Study
from gfjax.reports.html.heat_maps import LOSSES, Cell, heat_map, kl_cell, loss_cell
from gfjax.reports.html.page import Drawing
from gfjax.results.runs import TrainedArm

MODELS = {
    "transformer": (),
    "CNN": ("model={factory: cnn.py:CNN, options: {layers: 5, width: 16}}",),
}


def accuracy_cell(arm: TrainedArm) -> Cell:
    if arm.status != "ok":
        return loss_cell(arm)
    assert arm.accuracy and arm.accuracy_delta and arm.accuracy_delta.mean is not None
    return Cell(-arm.accuracy_delta.mean, f"{np.mean(np.array(arm.accuracy)):.1%}")


def draw(trained: dict[str, Arms], figure: Figure) -> None:
    panels = {
        "Accuracy on held-out images": (accuracy_cell, (0.005, 1)),
        "Loss minus float32's\n(equivalent), inconclusive?": (loss_cell, LOSSES),
        "KL from float32, on fixed weights": (kl_cell, None),
    }
    names = list(trained["CNN"])
    every = figure.subplots(1, len(panels))
    for axes, (title, (read, span)) in zip(every, panels.items(), strict=True):
        cells = {(name, model): read(trained[model][name]) for model in MODELS for name in names}
        heat_map(axes, cells, names, list(MODELS), span)
        axes.set_title(title)
        axes.tick_params(labelleft=axes is every[0])


if __name__ == "__main__":
    study, digits = Study(__file__), load_digits()
    path = study.runs / "digits.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=digits.images / 16, y=digits.target)
    trained = {
        model: study.train("config", f"data.path={path}", *changes, out=model)
        for model, changes in MODELS.items()
    }
    study.save(trained, Drawing("figure", 4.4, functools.partial(draw, trained)))
