"""The page of `gfjax run`, and its figures: differences, loss curves and probes."""

import json
import math
import statistics
from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter

from gfjax.data.tables import how_read
from gfjax.policy import Plan
from gfjax.reports.costs import units_table
from gfjax.reports.html import ranges
from gfjax.reports.html.heat_maps import draw_learned, draw_sweep
from gfjax.reports.html.page import COLOURS, Drawing, Page, arm_axis, note, plain_ticks, short
from gfjax.reports.html.trade_offs import draw_trade_offs
from gfjax.reports.tables import Terms, where
from gfjax.reports.training import basis_line, results_table, seeds_table
from gfjax.results.runs import RunResults, label
from gfjax.results.telemetry import RunSample

_DASHES = ("-", "--", ":", "-.")
Row = dict[str, Any]  # of metrics.csv


def run_page(
    results: RunResults,
    model: str,
    plans: dict[str, Plan],
    summaries: dict[str, list[tuple[str, str, str]]],
    rows: list[Row],
    samples: dict[str, RunSample],
) -> Page:
    """`model` describes it in words. Each arm's summary is its plan's, with any loss scale."""
    shown = {}
    for name, (seed, step, layers, plan) in samples.items():
        arm, steps = results.arms[name], results.config["arms"][name]["train"]["steps"]
        when = "after training" if step > steps else f"step {step}"
        first = arm.diverged_in[results.seeds.index(seed)]
        caption = f": seed {seed}, {when}" + (f". Inf or NaN{where(first)}" if first else "")
        time = min((step - 1) / steps, 1)
        shown[name] = ranges.describe(name, layers, plan, time, caption, arm.status == "diverged")
    tables = {"results": results_table(results)}
    if seeds := seeds_table(results):
        tables["seeds"] = seeds
    if units := units_table(results.arms):
        tables["units"] = units
    tall = 1.0 + 0.32 * len(results.arms)
    legend = 0.25 * math.ceil(len(results.arms) / _legend_columns(results))
    drawings = [
        *(draw_sweep(results, i, points) for i, points in enumerate(results.sweeps.values(), 1)),
        *draw_learned(results),
        *draw_trade_offs(results),
        Drawing("differences", tall, lambda figure: _differences(figure, results)),
        Drawing("curves", 3.4 + legend, lambda figure: _curves(figure, results, rows)),
        Drawing("probes", tall, lambda figure: _probes(figure, results)),
    ]
    if results.tune:
        drawings.append(Drawing("tuning", 3.6 + legend, lambda figure: _tuning(figure, results)))
    values = {
        "basis": basis_line(results),
        "summaries": summaries,
        "model": model,
        "terms": Terms.of(results.task),
        "ranges": shown,
        "columns": how_read(results.data),
        "config": json.dumps(results.config, indent=2, ensure_ascii=False),
    }
    return Page("run", results, tables, drawings, plans, values)


def _colour(results: RunResults, name: str) -> str:
    return COLOURS[list(results.arms).index(name) % len(COLOURS)]


def _dashes(index: int) -> Any:
    return _DASHES[(index + index // len(COLOURS)) % len(_DASHES)]


def _legend(figure: Figure, lines: list[Any], results: RunResults) -> None:
    names, columns = [short(name) for name in results.arms], _legend_columns(results)
    figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)


def _legend_columns(results: RunResults) -> int:
    return min(8, 100 // (8 + max(len(short(name)) for name in results.arms)))


def _differences(figure: Figure, results: RunResults) -> None:
    axes = figure.subplots()
    names = [name for name in results.arms if name != results.baseline]
    reaches = []
    for row, name in enumerate(names):
        arm, colour = results.arms[name], _colour(results, name)
        if arm.delta.mean is None:
            note(axes, row, "diverged" if arm.status == "diverged" else "nothing to compare")
            continue
        seeds = arm.gaps(results.arms[results.baseline])
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=11, alpha=0.6)
        if arm.delta.low is not None and arm.delta.high is not None:
            axes.hlines(row, arm.delta.low, arm.delta.high, color=colour, linewidth=2)
        axes.plot(arm.delta.mean, row, "o", color=colour)
        reaches.append(arm.delta.reach)
    title = f"validation loss minus {short(results.baseline)}'s, in {Terms.of(results.task).unit}"
    reaches = [reach for reach in reaches if reach]
    if reaches and max(reaches) > 30 * min(reaches):
        linear = 10.0 ** math.floor(math.log10(max(min(reaches), max(reaches) / 1e5)))
        axes.set_xscale("symlog", linthresh=linear)
        title += f" (logarithmic beyond ±{linear:g})"
    plain_ticks(axes)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlim(axes.get_xlim())  # which a wide margin must not stretch
    axes.axvspan(-results.margin, results.margin, color="#f0f0f0", zorder=0)
    axes.set_xlabel(title)
    arm_axis(axes, names)


def _curves(figure: Figure, results: RunResults, rows: list[Row]) -> None:
    panels = {"train_loss": "Training loss", "val_loss": "Validation loss"}
    panels |= {"val_accuracy": "Validation accuracy"} if results.task == "classify" else {}
    for axes, (column, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        curves: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            if (value := row[column]) is not None:
                curves[row["arm"]][row["step"]].append(value)
        lines: list[Any] = []
        for i, name in enumerate(results.arms):
            # Only where every seed has a point: a mean of the survivors would flatter the arm.
            seeds = max(map(len, curves[name].values()), default=0)
            steps = sorted(step for step, values in curves[name].items() if len(values) == seeds)
            lines += axes.plot(
                steps,
                [statistics.fmean(curves[name][step]) for step in steps],
                color=_colour(results, name),
                linestyle=_dashes(i),
                marker="" if column == "train_loss" else "o",
                markersize=3,
                linewidth=1.4,
            )
        axes.set(title=title, xlabel="step")
        if column == "val_accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            _scale_losses(axes, results)
    _legend(figure, lines, results)


def _tuning(figure: Figure, results: RunResults) -> None:
    panels = figure.subplots(1, len(results.tune), sharey=True, squeeze=False)[0]
    for axes, (key, values) in zip(panels, results.tune.items(), strict=True):
        values = sorted(values) if all(type(v) in (int, float) for v in values) else values
        places = range(len(values))  # evenly spaced, since a list may hold a zero or a word
        lines: list[Any] = []
        for i, (name, arm) in enumerate(results.arms.items()):
            colour, losses = _colour(results, name), []
            for place, value in enumerate(values):
                tried = [trial.loss for trial in arm.tuning if trial.values.get(key) == value]
                losses.append(min((loss for loss in tried if loss is not None), default=math.nan))
                if tried and math.isnan(losses[-1]):
                    top = 0.97 - 0.04 * (i % len(COLOURS))
                    axes.plot(place, top, "x", color=colour, transform=axes.get_xaxis_transform())
                elif arm.tuned and arm.tuned.get(key) == value:
                    axes.plot(place, losses[-1], "o", color=colour, fillstyle="none", markersize=11)
            lines += axes.plot(
                places, losses, "o", color=colour, linestyle=_dashes(i), markersize=4
            )
        axes.set_xlabel(key)
        axes.set_xticks(places, map(label, values))
    panels[0].set_ylabel(f"loss, in {Terms.of(results.task).unit}")
    losses = [trial.loss for arm in results.arms.values() for trial in arm.tuning if trial.loss]
    if losses and 0 < 3 * min(losses) < max(losses):  # or one that blows up flattens the others
        panels[0].set_yscale("log")
    _legend(figure, lines, results)


def _scale_losses(axes: Axes, results: RunResults) -> None:
    curves: list[Any] = [line.get_ydata() for line in axes.lines]
    own = curves[list(results.arms).index(results.baseline)]
    lowest = min((min(curve) for curve in curves if len(curve)), default=0)
    axes.set_ylabel(Terms.of(results.task).unit)
    if len(own) and 0 < 30 * lowest < own[0]:
        axes.set_yscale("log")
    # An arm that blows up would flatten all the others.
    if len(own) and lowest > 0 and max(max(curve, default=0) for curve in curves) > 3 * own[0]:
        top = axes.set_ylim(0.9 * lowest, 2 * own[0])[1]
        pairs = zip(results.arms, curves, strict=True)
        if hidden := [short(name) for name, curve in pairs if len(curve) and curve[-1] > top]:
            which = hidden[0] if len(hidden) == 1 else f"{len(hidden)} arms"
            style: dict[str, Any] = {"ha": "right", "va": "top", "style": "italic"}
            axes.annotate(f"↑ ending above: {which}", (0.98, 0.98), xycoords=axes, **style)


def _probes(figure: Figure, results: RunResults) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, key, pattern in ((left, "distance", ".1e"), (right, "gradient_sqnr_db", ".1f")):
        for row, (name, arm) in enumerate(results.arms.items()):
            if (value := getattr(arm, key)) is None or (key == "distance" and value == 0):
                note(axes, row, "as float32" if arm.distance == 0 else "no finite value")
                continue
            axes.plot(value, row, "o", color=_colour(results, name))
            text = format(value, pattern)
            axes.annotate(text, (value, row), (7, 0), textcoords="offset points", va="center")
        axes.margins(x=0.2)
    if any(arm.distance for arm in results.arms.values()):
        left.set_xscale("log")
        left.xaxis.set_major_locator(LogLocator(numticks=6))
        plain_ticks(left)
    terms = Terms.of(results.task)
    unit = terms.unit if terms.is_nats else "mean squared difference"
    left.set(title=f"{terms.distance_title} (lower is closer)", xlabel=unit)
    right.set(title="Gradient signal to noise (higher is closer)", xlabel="dB")
    arm_axis(left, list(results.arms))
    right.grid(axis="y", visible=False)
