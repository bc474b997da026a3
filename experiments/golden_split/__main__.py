"""Is the golden split the best one?"""

import functools
import math
from typing import Any

from matplotlib.figure import Figure
from scipy import stats

import gfjax as gf
from experiments.common import Arms, Study
from gfjax.reports.html.heat_maps import LOSSES, heat_map, loss_cell
from gfjax.reports.html.page import Drawing

ROLES = ("compute", "storage", "accumulator")
SPLITS = {bits: [(e, bits - 1 - e) for e in range(2, min(9, bits))] for bits in (16, 8)}


def ranking(arms: Arms, role: str, bits: int) -> dict[str, Any]:
    """Splits that diverged share the last place."""
    names = [f"e{e}m{m}" for e, m in SPLITS[bits]]
    deltas = [arms[f"{role} {name}"].delta.mean for name in names]
    losses = [math.inf if delta is None else delta for delta in deltas]
    distances = [gf.phi_distance(e, m) for e, m in SPLITS[bits]]
    golden = distances.index(min(distances))
    return {
        "golden": names[golden],
        "its_place": int(stats.rankdata(losses, method="min")[golden]),
        "lowest_loss": names[losses.index(min(losses))],
        "spearman": float(stats.spearmanr(distances, losses).statistic),
    }


def draw(arms: Arms, figure: Figure) -> None:
    for axes, (bits, splits) in zip(figure.subplots(2), SPLITS.items(), strict=True):
        golden = min(splits, key=lambda split: gf.phi_distance(*split))
        labels = {f"e{e}m{m}": f"e{e}m{m}" + " (φ)" * ((e, m) == golden) for e, m in splits}
        cells = {
            (role, label): loss_cell(arms[f"{role} {name}"])
            for role in ROLES
            for name, label in labels.items()
        }
        heat_map(axes, cells, ROLES, list(labels.values()), LOSSES)
        axes.set_title(f"{bits} bits: loss minus float32's. Brackets: equivalent. ?: inconclusive.")


if __name__ == "__main__":
    study = Study(__file__)
    arms = study.train()
    rankings = {f"{role} {bits}": ranking(arms, role, bits) for bits in SPLITS for role in ROLES}
    study.save(
        {"rankings": rankings, "arms": arms}, Drawing("figure", 4.4, functools.partial(draw, arms))
    )
