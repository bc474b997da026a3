"""The report's figures, as SVG."""

import io
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gfjax.runner.results import MetricRow

# Okabe and Ito's palette, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#555555", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#882255", "#999933", "#332288"),
)
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, so any script works
    "text.parse_math": False,  # a $ in an arm's name is a $
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}
_PLAIN = "{x:g}"
Results = dict[str, Any]


def draw_all(results: Results, rows: list[MetricRow]) -> dict[str, str]:
    tall = 1.0 + 0.32 * len(results["arms"])
    legend = 0.25 * math.ceil(len(results["arms"]) / _legend_columns(results))
    return {
        "differences": _svg("differences", tall, lambda figure: _differences(figure, results)),
        "curves": _svg("curves", 3.4 + legend, lambda figure: _curves(figure, results, rows)),
        "probes": _svg("probes", tall, lambda figure: _probes(figure, results)),
    }


def _svg(name: str, height: float, draw: Callable[[Figure], None]) -> str:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9.5, height), layout="constrained")
        draw(figure)
        text = io.StringIO()
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _colour(results: Results, name: str) -> str:
    return COLOURS[list(results["arms"]).index(name) % len(COLOURS)]


def _short(name: str) -> str:
    return name if len(name) <= 36 else f"{name[:20]}…{name[-15:]}"


def _legend_columns(results: Results) -> int:
    return min(8, 100 // (8 + max(len(_short(name)) for name in results["arms"])))


def _arm_axis(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _note(axes: Axes, row: int, text: str) -> None:
    where = axes.get_yaxis_transform()
    axes.text(0.01, row, text, transform=where, va="center", color="#777777", style="italic")


def _differences(figure: Figure, results: Results) -> None:
    axes = figure.subplots()
    base = results["arms"][results["baseline"]]["val_loss"]
    names = [name for name in results["arms"] if name != results["baseline"]]
    reaches = []
    for row, name in enumerate(names):
        arm, colour = results["arms"][name], _colour(results, name)
        if arm["delta"]["mean"] is None:
            _note(axes, row, "diverged" if arm["status"] == "diverged" else "nothing to compare")
            continue
        seeds = [b - a for a, b in zip(base, arm["val_loss"], strict=True) if None not in (a, b)]
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=11, alpha=0.6)
        if arm["delta"]["low"] is not None:
            axes.hlines(row, arm["delta"]["low"], arm["delta"]["high"], color=colour, linewidth=2)
        axes.plot(arm["delta"]["mean"], row, "o", color=colour)
        reaches.append(max(abs(value or 0) for value in arm["delta"].values()))
    label = f"validation loss minus {_short(results['baseline'])}'s, in nats per token"
    reaches = [reach for reach in reaches if reach]
    if reaches and max(reaches) > 30 * min(reaches):
        linear = 10.0 ** math.floor(math.log10(max(min(reaches), max(reaches) / 1e5)))
        axes.set_xscale("symlog", linthresh=linear)
        axes.xaxis.set_minor_locator(NullLocator())
        label += f" (logarithmic beyond ±{linear:g})"
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel(label)
    _arm_axis(axes, names)


def _curves(figure: Figure, results: Results, rows: list[MetricRow]) -> None:
    panels = {"train_loss": "Training loss", "val_loss": "Validation loss"}
    lines: list[Any] = []
    for axes, (column, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        curves: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            if (value := getattr(row, column)) is not None:
                curves[row.arm][row.step].append(value)
        lines = []
        for i, name in enumerate(results["arms"]):
            # Only where every seed has a point: a mean of the survivors would flatter the arm.
            seeds = max(map(len, curves[name].values()), default=0)
            points = {
                s: statistics.fmean(v) for s, v in sorted(curves[name].items()) if len(v) == seeds
            }
            lines += axes.plot(
                list(points),
                list(points.values()),
                color=_colour(results, name),
                linestyle=_DASHES[(i + i // len(COLOURS)) % len(_DASHES)],
                marker="o" if column == "val_loss" else "",
                markersize=3,
                linewidth=1.4,
            )
        axes.set(title=title, xlabel="step", ylabel="nats per token")
    labels = [_short(name) for name in results["arms"]]
    figure.legend(
        lines, labels, loc="outside lower center", ncols=_legend_columns(results), frameon=False
    )


def _probes(figure: Figure, results: Results) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, key, pattern in ((left, "kl", ".1e"), (right, "gradient_sqnr_db", ".1f")):
        for row, (name, arm) in enumerate(results["arms"].items()):
            if arm[key] is None or (key == "kl" and arm[key] == 0):
                _note(axes, row, "as float32" if arm["kl"] == 0 else "no finite value")
                continue
            axes.plot(arm[key], row, "o", color=_colour(results, name))
            axes.annotate(
                format(arm[key], pattern),
                (arm[key], row),
                (7, 0),
                textcoords="offset points",
                va="center",
            )
        axes.margins(x=0.2)
    if any(arm["kl"] for arm in results["arms"].values()):
        left.set_xscale("log")
        left.xaxis.set_major_formatter(_PLAIN)
        left.xaxis.set_minor_locator(NullLocator())
    left.set(title="KL from float32 (lower is closer)", xlabel="nats per token")
    right.set(title="Gradient signal to noise (higher is closer)", xlabel="dB")
    _arm_axis(left, list(results["arms"]))
    right.grid(axis="y", visible=False)
