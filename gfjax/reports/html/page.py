"""report.html, one file that needs no network and no script; and its figures."""

import dataclasses
import io
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gfjax.policy import Plan
from gfjax.reports.tables import ReportTable
from gfjax.results.scores import AnyResults

# Okabe and Ito's palette, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#555555", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#882255", "#999933", "#332288"),
)
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, so any script works
    "pdf.fonttype": 42,  # TrueType, which journals ask for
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
# Paul Tol's light palette, on which dark text stays readable.
_FILLS = ("#dddddd", "#77aadd", "#eedd88", "#44bb99", "#ffaabb", "#ee8866", "#99ddff", "#bbcc33")


@dataclasses.dataclass(frozen=True)
class Drawing:
    name: str
    height: float  # in inches
    draw: Callable[[Figure], None]
    width: float = 9.5

    def file(self, kind: str) -> bytes:
        """As `svg` or `pdf`. It holds no date, so the same figure gives the same bytes."""
        undated = ("Date", "Creator", "Format", "Type") if kind == "svg" else ("CreationDate",)
        with matplotlib.rc_context(_STYLE | {"svg.hashsalt": self.name}), warnings.catch_warnings():
            if kind == "svg":
                warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=(self.width, self.height), layout="constrained")
            self.draw(figure)
            content = io.BytesIO()
            figure.savefig(content, format=kind, metadata=dict.fromkeys(undated))
        return content.getvalue()

    def inline(self) -> str:
        text = self.file("svg").decode()
        return text[text.index("<svg") :]


def short(name: str) -> str:
    return name if len(name) <= 36 else f"{name[:20]}…{name[-15:]}"


def arm_axis(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [short(name) for name in names])
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def plain_ticks(axes: Axes) -> None:
    """Ordinary numbers and no minor ticks, even where the x axis is logarithmic."""
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def note(axes: Axes, row: int, text: str) -> None:
    where = axes.get_yaxis_transform()
    axes.text(0.01, row, text, transform=where, va="center", color="#777777", style="italic")


@dataclasses.dataclass(frozen=True)
class Page:
    template: str
    results: AnyResults
    tables: Mapping[str, ReportTable]
    drawings: Sequence[Drawing]
    plans: dict[str, Plan]
    values: Mapping[str, object]

    def exports(self, kinds: Collection[str]) -> dict[str, str | bytes]:
        """Each table and figure in the kinds asked for, by its file's name."""
        files: dict[str, str | bytes] = {}
        for kind, write in (("csv", ReportTable.as_csv), ("tex", ReportTable.as_latex)):
            if kind in kinds:
                files |= {f"{name}.{kind}": write(table) for name, table in self.tables.items()}
        for kind in sorted({"svg", "pdf"} & set(kinds)):
            files |= {f"{each.name}.{kind}": each.file(kind) for each in self.drawings}
        return files

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(str(__package__)),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template(f"{self.template}.html.j2").render(
            {"summaries": {name: plan.summary() for name, plan in self.plans.items()}}
            | {"tables": self.tables, "figures": {d.name: d.inline() for d in self.drawings}}
            | (_layer_map(self.plans) if self.plans else {})
            | {"results": self.results, **self.values}
        )


def _layer_map(plans: dict[str, Plan]) -> dict[str, object]:
    """For each arm a band for each phase, cut into stretches of layers with one precision."""
    fills = {"fp32": _FILLS[0]}
    maps = {}
    for name, plan in plans.items():
        bands = []
        for phase, (start, end) in enumerate(plan.spans):
            stretches = []
            labels = {path: str(row[phase]) for path, row in plan.layers.items()}
            for label, group in itertools.groupby(labels, labels.__getitem__):
                paths = list(group)
                fill = fills.setdefault(label, _fill(len(fills)))
                stretches.append({"label": label, "fill": fill, "paths": paths})
            bands.append({"start": start, "end": end, "stretches": stretches})
        maps[name] = bands
    blocks = [len(list(group)) for _, group in itertools.groupby(plan.blocks)]
    return {"maps": maps, "fills": fills, "blocks": blocks}


def _fill(index: int) -> str:
    return _FILLS[index] if index < len(_FILLS) else f"hsl({index * 137.5 % 360:.0f} 55% 74%)"
