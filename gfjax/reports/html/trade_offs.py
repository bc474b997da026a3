"""The figures of accuracy against cost, which every page has."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from gfjax.reports import costs
from gfjax.reports.costs import Axis, Harms, WithArms
from gfjax.reports.html.page import COLOURS, Drawing, short
from gfjax.reports.tables import listed
from gfjax.results.scores import SearchResults

_MOST_LABELS = 16  # of more arms, only the unbeaten ones are named


def draw_trade_offs(results: WithArms) -> list[Drawing]:
    if not Harms.of(results).by_arm:
        return []
    return [
        Drawing(f"cost-{axis.name}", 4.2, functools.partial(_trade_off, results, axis))
        for axis in costs.axes_of(results)
    ]


def _trade_off(results: WithArms, axis: Axis, figure: Figure) -> None:
    axes, harms = figure.subplots(), Harms.of(results)
    points = harms.points(results, axis)
    front = {name: points[name] for name in costs.unbeaten(points)}
    beaten = {name: point for name, point in points.items() if name not in front}
    for name, delta in harms.by_arm.items():
        if delta.low is not None and delta.high is not None:
            colour = COLOURS[1 if name in front else 0]
            axes.vlines(points[name][0], delta.low, delta.high, color=colour, alpha=0.4)
    line: dict[str, Any] = {"color": COLOURS[1], "drawstyle": "steps-post", "linewidth": 1}
    axes.plot(*zip(*front.values(), strict=True), "o:", label="unbeaten", zorder=3, **line)
    if beaten:
        hollow: dict[str, Any] = {"color": COLOURS[0], "markerfacecolor": "white"}
        axes.plot(*zip(*beaten.values(), strict=True), "o", label="beaten in both", **hollow)
    if isinstance(results, SearchResults):
        scale_harms(axes, results, harms)
    else:
        if max(delta.reach for delta in harms.by_arm.values()) > 10 * results.margin:
            _linear_near_zero(axes, results.margin)
        axes.set_ylim(axes.get_ylim())  # which a wide margin must not stretch
        axes.axhspan(-results.margin, results.margin, color="#f0f0f0", zorder=0, label="±margin")
        axes.set_ylabel(harms.label)
    scale_costs(axes, axis)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    name_points(axes, front | beaten if len(points) <= _MOST_LABELS else front)


def scale_harms(axes: Axes, results: SearchResults, harms: Harms) -> None:
    """Float32's damage is zero, and a loss may even fall."""
    if budget := results.budget:
        axes.axhline(budget, color=COLOURS[5], linestyle="--", lw=1, label=f"budget, {budget:g}")
    level = budget or abs(results.degradation or 0) or 1e-3
    _linear_near_zero(axes, level if results.measure == "loss" else level / 10)
    axes.set_ylabel(harms.label)


def _linear_near_zero(axes: Axes, level: float) -> None:
    """Logarithmic from the power of ten at or below this level."""
    axes.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(level)))
    axes.margins(y=0.08)  # which also sets the limits anew, on this scale
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.yaxis.set_minor_locator(NullLocator())


def scale_costs(axes: Axes, axis: Axis) -> None:
    """Logarithmic where they span a wide range, and with room for a name on the right."""
    low, high = axes.dataLim.intervalx
    if high > 3 * low:
        axes.set_xscale("log")
        steps = (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 4, 6, 8)
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(low / (high / low) ** 0.04, high * (high / low) ** 0.12)
    else:
        width = max(high - low, high / 10)
        axes.set_xlim(low - 0.04 * width, low + 1.12 * width)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: costs.figure(x)))
    axes.set_xlabel(axis.label)


def name_points(axes: Axes, points: Mapping[str, tuple[float, float]]) -> None:
    """Points that coincide share a label, and a label moves up or down to keep clear."""
    axes.get_ylim()  # which settles the limits that the transform needs
    in_points = 72 / axes.figure.dpi
    groups: list[tuple[np.ndarray, list[str]]] = []
    for name, point in points.items():
        place = axes.transData.transform(point) * in_points
        near = (names for at, names in groups if (abs(at - place) < 3).all())
        if (names := next(near, None)) is None:
            groups.append((place, names := []))
        names.append(name)
    # Each is (left, right, height), in points.
    taken = [(x - 3, x + 3, y) for (x, y), _ in groups]
    edge = axes.bbox.x1 * in_points
    for (x, y), names in groups:
        text = listed(list(map(short, names))) if names[3:] else ", ".join(map(short, names))
        width = 5 * len(text)
        sides = [(x + 4, 4, "left"), (x - 4 - width, -4, "right")]
        sides = sides[::-1] if x + width > edge else sides
        places = [(*side, rise) for rise in (7, -7, 17, -17, 27, -27) for side in sides]
        clear = (
            (left, shift, align, rise)
            for left, shift, align, rise in places
            if not any(a < left + width and left < b and abs(y + rise - h) < 9 for a, b, h in taken)
        )
        left, shift, align, rise = next(clear, places[0])
        taken.append((left, left + width, y + rise))
        leader = {"arrowstyle": "-", "color": "#bbbbbb", "shrinkA": 0} if abs(rise) > 7 else None
        label = axes.annotate(
            text, points[names[0]], (shift, rise), textcoords="offset points", arrowprops=leader
        )
        label.set(ha=align, va="center", size=8.5, in_layout=False)
