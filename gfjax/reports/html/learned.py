"""What a run learned: each layer's widths and range over time."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from gfjax.reports.html.page import Drawing, short
from gfjax.results.runs import FormatCurve, RunResults

Curves = dict[str, FormatCurve]  # by layer
_MOST_ARMS = 8


def draw_learned(results: RunResults) -> list[Drawing]:
    """For each arm's first seed that has any, a figure for each role."""
    drawings = []
    found = {name: next(filter(None, arm.learned), None) for name, arm in results.arms.items()}
    shown = [(name, learned) for name, learned in found.items() if learned][:_MOST_ARMS]
    for number, (name, learned) in enumerate(shown, 1):
        for role in dict.fromkeys(role for row in learned.values() for role in row):
            curves = {layer: row[role] for layer, row in learned.items() if role in row}
            draw = functools.partial(_draw, curves, f"{short(name)}: {role}")
            drawings.append(Drawing(f"learned-{number}-{role}", 1.9 + 0.19 * len(curves), draw))
    return drawings


def _draw(curves: Curves, title: str, figure: Figure) -> None:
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
    _panel(panels[-1], steps, ranges, lasts, LogNorm(), "largest value")
    if splits:
        widths = [(curve.bits, round(curve.man_bits[-1])) for curve in curves.values()]
        lasts = [f"e{bits - 1 - m}m{m}" if bits else "" for bits, m in widths]
        _panel(panels[0], steps, exponents, lasts, Normalize(1, 7), "exponent bits")
    panels[0].set_yticks(range(len(curves)), map(short, curves), size=8)
    panels[0].invert_yaxis()
    figure.suptitle(title, x=0.01, ha="left", size=10.5)


def _panel(
    axes: Axes, steps: list[int], values: np.ndarray, lasts: list[str], norm: Normalize, label: str
) -> None:
    """With each row's last value written beside it."""
    mesh = axes.pcolormesh(steps, range(len(values)), values, norm=norm, shading="nearest")
    mesh.set_rasterized(True)
    ticks = list(norm.inverse(np.linspace(0, 1, 7)))
    for row, text in enumerate(lasts):
        axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", size=8)
    bar = axes.figure.colorbar(mesh, ax=axes, location="top", label=label, aspect=40)
    bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    bar.minorticks_off()
    axes.set_xlabel("step")
    axes.grid(visible=False)
