"""Accuracy against area, for the pretrained model and for training."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gfjax.reports.costs import unbeaten
from gfjax.reports.html.page import COLOURS
from gfjax.reports.html.trade_offs import name_points
from gfjax.results.runs import MARGIN

Points = dict[str, tuple[float, float]]


def _scatter(axes: Axes, points: Points, filled: list[str]) -> None:
    for name, point in points.items():
        colour = COLOURS[5 if name == "GF16" else 1]
        axes.plot(*point, "o", color=colour, markerfacecolor=colour if name in filled else "white")
    areas = [area for area, _ in points.values()]
    axes.set(xscale="log", xticks=(2000, 3000, 5000, 10_000))
    axes.set_xlim(0.85 * min(areas), 1.65 * max(areas))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("transistors for a multiply-add")
    name_points(axes, points)


def draw(results: dict[str, Any], figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    points = {name: (x["area"], x["kl"]) for name, x in results["pretrained"].items()}
    front = unbeaten(points)
    left.step(*zip(*map(points.get, front), strict=True), ":", where="post", color=COLOURS[1])
    left.set(title="Pythia-70m (filled: unbeaten in both)", yscale="log", ylabel="KL from float32")
    left.margins(y=0.1)
    left.yaxis.set_major_formatter("{x:.0e}")
    _scatter(left, points, front)

    arms = {name: x["arm"] for name, x in results["training"].items()}
    points = {name: (x["area"], arms[name].delta.mean) for name, x in results["training"].items()}
    right.axhspan(-MARGIN, MARGIN, color="#f0f0f0", zorder=0)
    for name, arm in arms.items():
        right.vlines(points[name][0], arm.delta.low, arm.delta.high, color=COLOURS[1], alpha=0.3)
    right.set(title="Training (filled: equivalent to float32)", ylabel="loss minus float32's")
    _scatter(right, points, [name for name, arm in arms.items() if arm.verdict == "equivalent"])
