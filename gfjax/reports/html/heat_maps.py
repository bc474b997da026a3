"""Heat maps: a sweep's grid, each layer's sensitivity, and the formats that a run learned."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from gfjax.analysis.statistics import INCONCLUSIVE
from gfjax.reports.html.page import Drawing, short
from gfjax.reports.searches import degradation_text
from gfjax.reports.tables import Terms
from gfjax.results.runs import FormatCurve, Point, RunResults, TrainedArm, label
from gfjax.results.scores import RoleScan, ScoredArm

_MOST_COLUMNS = 6  # of two maps side by side
_MOST_ARMS = 8  # whose learned formats are drawn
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


def draw_sweep(results: RunResults, number: int, points: dict[str, Point]) -> Drawing:
    """The last variable runs across, and the others down."""
    values = {name: [label(v) for v in point.values()] for name, point in points.items()}
    places = {name: (", ".join(row[:-1]), row[-1]) for name, row in values.items()}
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*places.values(), strict=True))
    grid = (2, 1) if len(columns) > _MOST_COLUMNS else (1, 2)
    terms = Terms.of(results.task)
    titles = f"Loss minus {short(results.baseline)}'s", f"{terms.distance_title}, on fixed weights"
    *down, across = next(iter(points.values()))
    kinds = (loss_cell, LOSSES if terms.is_nats else None), (kl_cell, None)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(*grid)
        for axes, title, (read, span) in zip(panels, titles, kinds, strict=True):
            cells = {place: read(results.arms[name]) for name, place in places.items()}
            heat_map(axes, cells, rows, columns, span)
            axes.set(title=title, xlabel=across, ylabel=", ".join(down))
        legend = f"Brackets: equivalent, within ±{results.margin:g}"
        if any(results.arms[name].verdict == INCONCLUSIVE for name in places):
            legend += ". ?: inconclusive"
        panels[0].set_xlabel(f"{across}\n{legend}")

    height, width = grid[0] * (1.25 + 0.34 * len(rows)), max(9.5, 2 + 0.6 * len(columns))
    return Drawing(f"sweep-{number}", height, draw, width)


def loss_cell(arm: TrainedArm) -> Cell:
    mean = arm.delta.mean
    if arm.status == "diverged":
        return Cell(math.inf, "diverged")
    if mean is None:
        return Cell(None, "missing" if arm.status == "incomplete" else "–")
    text = format(mean, "+.2g" if abs(mean) >= 1e-4 or not mean else "+.0e")
    if arm.verdict == "equivalent":
        return Cell(mean, f"({text})")
    return Cell(mean, text if arm.verdict in ("worse", "better") else f"{text}?")


def kl_cell(arm: TrainedArm | ScoredArm) -> Cell:
    value = arm.distance if isinstance(arm, TrainedArm) else arm.kl
    return Cell(value, "–" if value is None else f"{value:.1e}")


def draw_sensitivity(role: str, scan: RoleScan, formats: list[str]) -> Drawing:
    cells = {}
    for layer, row in scan.damage.items():
        for name, damage, measured in zip(formats, row, scan.measured[layer], strict=True):
            harm = math.inf if damage is None and measured else damage
            cells[layer, name] = Cell(harm, degradation_text(damage, measured, 0))

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        heat_map(axes, cells, list(scan.damage), formats)
        axes.set(title=role)
        axes.tick_params(labeltop=True, labelbottom=False)  # where a reader of a long table starts
        for text in axes.get_xticklabels():
            text.set(rotation=30, ha="left", rotation_mode="anchor")

    heading = max(0.045 * max(len(short(name)) for name in formats), 0.5)  # for the slanted names
    height, width = 0.9 + heading + 0.22 * len(scan.damage), max(9.5, 2 + 0.56 * len(formats))
    return Drawing(f"sensitivity-{role}", height, draw, width)


def draw_learned(results: RunResults) -> list[Drawing]:
    """For each arm's first seed that has any, a figure for each role."""
    drawings = []
    found = {name: next(filter(None, arm.learned), None) for name, arm in results.arms.items()}
    shown = [(name, learned) for name, learned in found.items() if learned][:_MOST_ARMS]
    for number, (name, learned) in enumerate(shown, 1):
        for role in dict.fromkeys(role for row in learned.values() for role in row):
            curves = {layer: row[role] for layer, row in learned.items() if role in row}
            draw = functools.partial(_learned, curves, f"{short(name)}: {role}")
            drawings.append(Drawing(f"learned-{number}-{role}", 1.9 + 0.19 * len(curves), draw))
    return drawings


def _learned(curves: dict[str, FormatCurve], title: str, figure: Figure) -> None:
    splits = any(curve.bits for curve in curves.values())
    panels = figure.subplots(1, 2 if splits else 1, sharey=True, squeeze=False)[0]
    steps = sorted({step for curve in curves.values() for step in curve.steps})
    ranges, exponents = np.full((2, len(curves), len(steps)), np.nan)
    for row, curve in enumerate(curves.values()):
        columns = list(map(steps.index, curve.steps))
        ranges[row, columns] = curve.largest
        if curve.bits:
            exponents[row, columns] = curve.bits - 1 - np.array(curve.man_bits)
    lasts = [f"{curve.largest[-1]:.2g}" for curve in curves.values()]
    _over_time(panels[-1], steps, ranges, lasts, LogNorm(), "largest value")
    if splits:
        widths = [(curve.bits, round(curve.man_bits[-1])) for curve in curves.values()]
        lasts = [f"e{bits - 1 - m}m{m}" if bits else "" for bits, m in widths]
        _over_time(panels[0], steps, exponents, lasts, Normalize(1, 7), "exponent bits")
    panels[0].set_yticks(range(len(curves)), map(short, curves), size=8)
    panels[0].invert_yaxis()
    figure.suptitle(title, x=0.01, ha="left", size=10.5)


def _over_time(
    axes: Axes, steps: list[int], values: np.ndarray, lasts: list[str], norm: Normalize, title: str
) -> None:
    """With each row's last value written beside it."""
    mesh = axes.pcolormesh(steps, range(len(values)), values, norm=norm, shading="nearest")
    mesh.set_rasterized(True)
    ticks = list(norm.inverse(np.linspace(0, 1, 7)))
    for row, text in enumerate(lasts):
        axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", size=8)
    bar = axes.figure.colorbar(mesh, ax=axes, location="top", label=title, aspect=40)
    bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    bar.minorticks_off()
    axes.set_xlabel("step")
    axes.grid(visible=False)
