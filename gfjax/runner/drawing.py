"""What all figures share: their style, and the way to SVG."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#555555", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#882255", "#999933", "#332288"),
)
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


def svg(name: str, height: float, draw: Callable[[Figure], None]) -> str:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9.5, height), layout="constrained")
        draw(figure)
        text = io.StringIO()
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def short(name: str) -> str:
    return name if len(name) <= 36 else f"{name[:20]}…{name[-15:]}"


def arm_axis(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [short(name) for name in names])
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def note(axes: Axes, row: int, text: str) -> None:
    where = axes.get_yaxis_transform()
    axes.text(0.01, row, text, transform=where, va="center", color="#777777", style="italic")
