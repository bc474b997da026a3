"""The page of `gfjax search` and of `gfjax sensitivity`, and the frontier on it."""

import functools

from matplotlib.figure import Figure

from gfjax.policy import Plan
from gfjax.policy.yaml import inline
from gfjax.reports import searches
from gfjax.reports.costs import Harms, units_table
from gfjax.reports.html.heat_maps import draw_sensitivity
from gfjax.reports.html.page import COLOURS, Drawing, Page
from gfjax.reports.html.trade_offs import draw_trade_offs, name_points, scale_costs, scale_harms
from gfjax.results.scores import ScanResults, SearchResults


def search_page(results: ScanResults, plan: Plan | None = None) -> Page:
    """A search has its winner's plan. A scan alone has none."""
    scan = results.sensitivity
    tables = {"sensitivity": searches.sensitivity_table(scan)}
    drawings = [draw_sensitivity(role, each, scan.formats) for role, each in scan.roles.items()]
    values: dict[str, object] = {"notes": searches.estimate_notes(scan)}
    if plan is None or not isinstance(results, SearchResults):
        return Page("search", results, tables, drawings, {}, values)
    tables = {"results": searches.search_table(results)} | tables
    drawings.insert(0, Drawing("frontier", 4.4, functools.partial(draw_frontier, results)))
    drawings += draw_trade_offs(results)
    if units := units_table(results.arms):
        tables["units"] = units
    values["price"] = functools.partial(searches.price_text, results)
    values["calibration"] = searches.calibration_lines(results)
    values["rules"] = list(map(inline, results.policy))
    return Page("search", results, tables, drawings, {list(results.arms)[-1]: plan}, values)


def draw_frontier(results: SearchResults, figure: Figure) -> None:
    axes, axis, harms = figure.subplots(), searches.searched_axis(results), Harms.of(results)
    marks = harms.points(results, axis)
    if points := [(axis.of(point), point.degradation) for point in results.frontier]:
        line = zip(*points, strict=True)
        axes.plot(*line, ".-", color=COLOURS[1], label="the best schedules tried")
    if size := results.max_mb:
        axes.axvline(size, color=COLOURS[5], linestyle="--", lw=1, label=f"budget, {size:g} MB")
    winner = list(results.arms)[-1]
    uniform = {name: mark for name, mark in marks.items() if name not in ("golden", winner)}
    if uniform:
        squares = zip(*uniform.values(), strict=True)
        axes.plot(*squares, "s", color=COLOURS[0], label="one format", ms=5)
    if "golden" in marks:
        axes.plot(*marks["golden"], "D", color=COLOURS[2], label="golden schedule", ms=6)
    if winner in marks:
        label = f"{winner}, {searches.price_text(results, results)}"
        axes.plot(*marks[winner], "*", color=COLOURS[3], label=label, ms=15, mec="white", mew=0.5)
    scale_harms(axes, results, harms)
    if marks:
        scale_costs(axes, axis)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    name_points(axes, uniform)
