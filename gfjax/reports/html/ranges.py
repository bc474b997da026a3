"""Telemetry for a page: each tensor's exponents against its format's range."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gfjax.adders.integer import IntegerAdder
from gfjax.analysis.instrumentation import BACKWARD, FORWARD, SHARES
from gfjax.formats import NumberFormat
from gfjax.policy import Plan, Precision
from gfjax.policy.precision import BACKWARD_MATMULS
from gfjax.reports.html.page import Drawing
from gfjax.reports.tables import ReportTable
from gfjax.results.telemetry import Sample
from gfjax.rounding.quantizer import FLOAT32, Quantizer

_COLUMNS = ("layer", "role", "format", *SHARES[:3], "Inf or NaN", "SQNR dB")
_ROLES = {name: role for name, (role, _) in (FORWARD | BACKWARD).items()}
Formats = dict[tuple[str, str], Quantizer]  # by layer and role
_NEAR = 24  # binades from the values within which a limit is drawn
_MOST_ROWS = 8
_CELLS: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "none"}


def describe(
    arm: str, sample: Sample, plan: Plan, time: float, caption: str, is_broken: bool
) -> dict[str, object]:
    """What ranges.html.j2 shows of one arm."""
    phase = plan.phase(time)
    formats = {
        (layer, name): _format(plan.layers[layer][phase], _ROLES[name])
        for layer, row in sample.items()
        for name in row
    }
    names = [name for name in _ROLES if any(name in row for row in sample.values())]
    height = 2.5 * math.ceil(len(names) / 3)
    # Named after the arm: a page loses a clipping path whose twin lies in a folded figure.
    figure = Drawing(f"ranges {arm}", height, lambda f: _draw(f, sample, plan, formats, names))
    worst = ReportTable(_COLUMNS, _worst(sample, formats), (0, 1, 2), ())
    return {"figure": figure.inline(), "worst": worst, "caption": caption, "is_broken": is_broken}


def _format(precision: Precision, role: str) -> Quantizer:
    own = getattr(precision, role)
    if role == "accumulator":  # only integer totals are measured, in any of the three matmuls
        parts = filter(None, (precision, precision.input_grad, precision.weight_grad))
        adders = (part.accumulator for part in parts)
        return next((each.format for each in adders if isinstance(each, IntegerAdder)), FLOAT32)
    if role in BACKWARD_MATMULS:
        return (own or precision).gradients or FLOAT32
    return own or (role == "residual" and precision.outputs) or FLOAT32


def _worst(sample: Sample, formats: Formats) -> list[tuple[str, ...]]:
    """The tensors that lose the most to their format's range, those that overflow first."""

    def lost(place: tuple[str, str]) -> tuple[float, float]:
        facts = sample[place[0]][place[1]]
        overflow, underflow = (facts[key] / (facts["count"] or 1) for key in SHARES[:2])
        return overflow, 1 if facts.get("all_zero") else underflow

    places = sorted((p for p in formats if lost(p) > (0, 0.001)), key=lost, reverse=True)
    rows = []
    for layer, name in places[:_MOST_ROWS]:
        facts = sample[layer][name]
        shares = (f"{100 * facts[key] / facts['count']:.3g}%" for key in SHARES)
        rows.append((layer, name, str(formats[layer, name]), *shares, _sqnr(facts)))
    return rows


def _sqnr(facts: dict[str, Any]) -> str:
    if (db := facts["sqnr_db"]) is not None and math.isfinite(db):
        return f"{db:.1f}"
    return "all zero" if facts.get("all_zero") else "–"


def _draw(figure: Figure, sample: Sample, plan: Plan, formats: Formats, names: list[str]) -> None:
    panels = figure.subplots(math.ceil(len(names) / 3), min(len(names), 3), squeeze=False).ravel()
    blocks = dict(zip(plan.layers, plan.blocks, strict=True))
    for axes, name in itertools.zip_longest(panels, names):
        if name is None:
            axes.set_axis_off()
            continue
        layers = [layer for layer in plan.layers if name in sample[layer]]
        tensors = [sample[layer][name] for layer in layers]
        _panel(axes, tensors, [formats[layer, name].format for layer in layers])
        places = {blocks[layer]: i for i, layer in reversed(list(enumerate(layers)))}
        ticks = sorted(places)[:: math.ceil(len(places) / 8)]
        axes.set_xticks([places[block] for block in ticks], map(str, ticks))
        axes.set(title=name, xlabel="block")
    for axes in panels[::3]:
        axes.set_ylabel("exponent")


def _limit(format: NumberFormat, name: str) -> float:
    """An integer has no subnormal numbers."""
    return getattr(format, "smallest" if format.needs_scale and name != "largest" else name)


def _panel(axes: Axes, tensors: list[dict[str, Any]], formats: list[NumberFormat]) -> None:
    used = [each for each in tensors if each["exponents"]]
    low = min((each["lowest_exponent"] for each in used), default=0)
    high = max((each["lowest_exponent"] + len(each["exponents"]) for each in used), default=1)
    shares = np.zeros((high - low, len(tensors)))
    for column, each in enumerate(tensors):
        start, counts = each["lowest_exponent"] - low, np.array(each["exponents"])
        shares[start : start + len(counts), column] = counts / max(each["count"], 1)
    image, extent = np.ma.masked_equal(shares, 0), (0, len(tensors), low, high)
    axes.imshow(image, "Blues", LogNorm(1e-7, 1), extent=extent, **_CELLS)
    if not used:
        text = "all zero, Inf or NaN"
        axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color="#777777")
    shown = [low, high]
    for limit, style in (("largest", "-"), ("smallest_normal", "--"), ("smallest", ":")):
        levels = np.log2([_limit(each, limit) for each in formats])
        axes.stairs(levels, baseline=None, color="#c0392b", linestyle=style, linewidth=1.1)
        shown += [level for level in levels if low - _NEAR <= level <= high + _NEAR]
    # What lies far below the format's range would only squeeze the rest.
    bottom = max(min(shown), min(math.log2(each.smallest) for each in formats) - _NEAR)
    axes.set(xlim=(0, len(tensors)), ylim=(bottom - 2, max(shown) + 2))
    axes.grid(visible=False)
