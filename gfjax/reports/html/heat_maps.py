"""Heat maps: a sweep's grid, and each layer's sensitivity to each format."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gfjax.analysis.statistics import INCONCLUSIVE
from gfjax.reports.html.page import Drawing, short
from gfjax.reports.searches import degradation_text
from gfjax.reports.tables import Terms, shown_verdict
from gfjax.results.runs import Point, RunResults, TrainedArm, label
from gfjax.results.scores import ScoredArm, Sensitivity

_MOST_COLUMNS = 6  # of two maps side by side
LOSSES = (1e-3, 3.0)  # from where a difference begins to matter, to where nothing was learnt
_DECADES = 8  # that the colours span at most


class Cell(NamedTuple):
    harm: float | None  # which sets the colour: Inf is black, and None is grey
    text: str


Cells = Mapping[tuple[str, str], Cell]  # by row and column


def heat_map(
    axes: Axes,
    cells: Cells,
    rows: Sequence[str],
    columns: Sequence[str],
    span: tuple[float, float] | None = None,
) -> None:
    """Every cell shows its own figure, so there is no colour bar. The colours cover `span`."""
    harms = [harm for harm, _ in cells.values() if harm is not None and 0 < harm < math.inf]
    top = max(harms, default=1)
    bottom = min(max(min(harms, default=1), top / 10**_DECADES), top / 10)
    norm = LogNorm(*span or (bottom, top), clip=True)
    picture = np.ones((len(rows), len(columns), 3))
    for (row, column), (harm, text) in cells.items():
        place = rows.index(row), columns.index(column)
        if harm is None or harm == math.inf:
            picture[place] = 0.9 if harm is None else 0.15
        else:
            picture[place] = matplotlib.colormaps["YlOrRd"](0.9 * norm(max(harm, 1e-300)))[:3]
        ink = "black" if picture[place] @ [0.3, 0.6, 0.1] > 0.45 else "white"
        axes.text(*place[::-1], text, ha="center", va="center", size=8, color=ink, in_layout=False)
    edges = [np.arange(len(side) + 1) - 0.5 for side in (columns, rows)]
    axes.pcolormesh(*edges, picture, edgecolors="white", linewidth=0.5)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    is_crowded = len(columns) * max(map(len, columns)) > 110 * axes.get_position().width
    axes.set_xticks(range(len(columns)), map(short, columns), **(slant if is_crowded else {}))
    axes.set_yticks(range(len(rows)), map(short, rows))
    axes.invert_yaxis()
    axes.grid(visible=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw_sweeps(results: RunResults) -> list[Drawing]:
    """The last variable runs across, and the others down."""
    drawings = []
    for number, points in enumerate(results.sweeps.values(), 1):
        values = {name: [label(v) for v in point.values()] for name, point in points.items()}
        places = {name: (", ".join(row[:-1]), row[-1]) for name, row in values.items()}
        rows, columns = (list(dict.fromkeys(side)) for side in zip(*places.values(), strict=True))
        stacked = 2 if len(columns) > _MOST_COLUMNS else 1
        draw = functools.partial(_sweep, results, points, places, rows, columns)
        height, width = stacked * (1.1 + 0.34 * len(rows)), max(9.5, 2 + 0.6 * len(columns))
        drawings.append(Drawing(f"sweep-{number}", height, draw, width))
    return drawings


def _sweep(
    results: RunResults,
    points: dict[str, Point],
    places: dict[str, tuple[str, str]],
    rows: list[str],
    columns: list[str],
    figure: Figure,
) -> None:
    panels = figure.subplots(*((2, 1) if len(columns) > _MOST_COLUMNS else (1, 2)))
    terms = Terms.of(results.task)
    titles = f"Loss minus {short(results.baseline)}'s", f"{terms.distance_title}, on fixed weights"
    *down, across = next(iter(points.values()))
    kinds = (loss_cell, LOSSES if terms.is_nats else None), (kl_cell, None)
    for axes, title, (read, span) in zip(panels, titles, kinds, strict=True):
        cells = {place: read(results.arms[name]) for name, place in places.items()}
        heat_map(axes, cells, rows, columns, span)
        axes.set(title=title, xlabel=across, ylabel=", ".join(down))
    if any(shown_verdict(results.arms[name]) == INCONCLUSIVE for name in places):
        panels[0].set_xlabel(f"{across}  (? marks an inconclusive difference)")


def loss_cell(arm: TrainedArm) -> Cell:
    mean = arm.delta.mean
    if arm.status == "diverged":
        return Cell(math.inf, "diverged")
    if mean is None:
        return Cell(None, "missing" if arm.status == "incomplete" else "–")
    text = format(mean, "+.2g" if abs(mean) >= 1e-4 or not mean else "+.0e")
    if shown_verdict(arm) == INCONCLUSIVE:
        return Cell(mean, f"{text}?")
    return Cell(mean, text if arm.verdict in ("worse", "better") else f"({text})")


def kl_cell(arm: TrainedArm | ScoredArm) -> Cell:
    value = arm.distance if isinstance(arm, TrainedArm) else arm.kl
    return Cell(value, "–" if value is None else f"{value:.1e}")


def draw_sensitivity(sensitivity: Sensitivity) -> list[Drawing]:
    """A map for each role."""
    drawings = []
    for role, table in sensitivity.roles.items():
        rows, columns = list(table.damage), sensitivity.formats
        cells = {
            (layer, name): _degradation_cell(table.damage[layer][i], table.measured[layer][i])
            for layer in rows
            for i, name in enumerate(columns)
        }
        draw = functools.partial(_one_map, cells, rows, columns, role)
        width = max(9.5, 2 + 0.56 * len(columns))
        drawings.append(Drawing(f"sensitivity-{role}", 1.4 + 0.22 * len(rows), draw, width))
    return drawings


def _degradation_cell(damage: float | None, measured: bool) -> Cell:
    text = degradation_text(damage, measured, 0)
    return Cell(math.inf if damage is None and measured else damage, text)


def _one_map(cells: Cells, rows: list[str], columns: list[str], title: str, figure: Figure) -> None:
    axes = figure.subplots()
    heat_map(axes, cells, rows, columns)
    axes.set(title=title)
    axes.tick_params(labeltop=True, labelbottom=False)  # where a reader of a long table starts
    for text in axes.get_xticklabels():
        text.set(rotation=30, ha="left", rotation_mode="anchor")
