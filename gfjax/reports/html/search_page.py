"""The page of `gfjax search` and of `gfjax sensitivity`, and the frontier on it."""

import functools
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gfjax.policy import Plan
from gfjax.policy.yaml import inline
from gfjax.reports import searches
from gfjax.reports.html.heat_maps import draw_sensitivity
from gfjax.reports.html.page import COLOURS, Drawing, Page, short
from gfjax.reports.tables import Terms
from gfjax.results.scores import ScanResults, SearchResults


def search_page(results: ScanResults, plan: Plan | None = None) -> Page:
    """A search has its winner's plan. A scan alone has none."""
    scan = results.sensitivity
    tables = {"sensitivity": searches.sensitivity_table(scan)}
    drawings = [draw_sensitivity(role, each, scan.formats) for role, each in scan.roles.items()]
    values = {"notes": searches.estimate_notes(scan)}
    if plan is None or not isinstance(results, SearchResults):
        return Page("search", results, tables, drawings, {}, values)
    tables = {"results": searches.search_table(results)} | tables
    drawings.insert(0, Drawing("frontier", 4.4, functools.partial(draw_frontier, results)))
    values["rules"] = list(map(inline, results.policy))
    return Page("search", results, tables, drawings, {list(results.arms)[-1]: plan}, values)


def draw_frontier(results: SearchResults, figure: Figure) -> None:
    axes, key, budget = figure.subplots(), results.measure, results.budget
    arms = results.arms
    marks = {n: (a.bits, a.degradation) for n, a in arms.items() if a.degradation is not None}
    if points := [(point.bits, point.degradation) for point in results.frontier]:
        bits, degradations = zip(*points, strict=True)
        axes.plot(bits, degradations, ".-", color=COLOURS[1], label="the best schedules tried")
    axes.axhline(budget, color=COLOURS[5], linestyle="--", linewidth=1, label=f"budget, {budget:g}")
    winner = list(results.arms)[-1]
    uniform = {name: mark for name, mark in marks.items() if name not in ("golden", winner)}
    if uniform:
        bits, degradations = zip(*uniform.values(), strict=True)
        axes.plot(bits, degradations, "s", color=COLOURS[0], label="one format", ms=5)
    if "golden" in marks:
        axes.plot(*marks["golden"], "D", color=COLOURS[2], label="golden schedule", ms=6)
    if winner in marks:
        label = f"{winner}, {results.bits:.3g} bits"
        axes.plot(*marks[winner], "*", color=COLOURS[3], label=label, ms=15, mec="white", mew=0.5)
    # Linear near zero, since float32's damage is zero and a loss may even fall.
    linear = 10.0 ** math.floor(math.log10(budget) - (0 if key == "loss" else 1))
    axes.set_yscale("symlog", linthresh=linear)
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    ticks = [bits for bits in (2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 32) if low <= bits <= high]
    axes.set_xticks(ticks or [low, high])
    axes.set_xlim(low, high * 1.08)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.3g}")
        axis.set_minor_locator(NullLocator())
    terms = Terms.of(results.task)
    unit = "nats" if terms.is_nats else terms.unit
    axes.set_xlabel(searches.bits_label(results))
    against = f"{searches.MEASURES[key]} against the baseline"
    axes.set_ylabel(against if key == "damage" else f"{against}, in {unit}")
    _name(axes, uniform)
    axes.legend(frameon=False, loc="upper right")


def _name(axes: Axes, marks: dict[str, tuple[float, float]]) -> None:
    """Marks that lie on top of each other share a label."""
    groups: list[tuple[np.ndarray, list[str]]] = []
    axes.get_ylim()  # which settles the limits that the transform needs
    for name, mark in marks.items():
        place = axes.transData.transform(mark)
        near = (names for at, names in groups if (abs(at - place) < (25, 11)).all())
        if (names := next(near, None)) is None:
            groups.append((place, names := []))
        names.append(name)
    for _, names in groups:
        text = ", ".join(map(short, names))
        axes.annotate(text, marks[names[0]], (6, 2), textcoords="offset points", size=8.5)
