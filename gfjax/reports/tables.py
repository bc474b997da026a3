"""What reports are written with: a table for the terminal, the page and exports; and phrases."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gfjax.analysis.statistics import verdict
from gfjax.results.runs import Location, TrainedArm
from gfjax.results.scores import ScoredArm

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-"}  # no option of \\, and no ligature
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "Δ": r"$\Delta$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "≈": r"$\approx$",
        "–": "--",
    }
)
_FORMULA = re.compile(r"\s*[=+@-](?!\d*\.?\d+(e[+-]?\d+)?$)")  # but not a signed number
MOST_NAMED = 6  # more arms than this are counted


class ReportTable(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int]  # the columns that hold text
    records: Sequence[Mapping[str, object]]  # with every digit

    @staticmethod
    def of(
        rows: Sequence[Mapping[str, str]],
        records: Sequence[Mapping[str, object]],
        text: Collection[str],
    ) -> "ReportTable":
        """From rows that name each cell's column. The columns in `text` hold no numbers."""
        left = [i for i, column in enumerate(rows[0]) if column in text]
        return ReportTable(list(rows[0]), [list(row.values()) for row in rows], left, records)

    def as_csv(self) -> str:
        keys = list(dict.fromkeys(key for record in self.records for key in record))
        rows = ([record.get(key) for key in keys] for record in self.records)
        return csv_text(itertools.chain([keys], rows))

    def as_latex(self) -> str:
        """A `tabular` that needs the booktabs package."""

        def line(cells: Sequence[str], text: Sequence[int]) -> str:
            escaped = [cell.translate(_LATEX) for cell in cells]
            signed = (c if i in text else c.replace("{-}", "$-$") for i, c in enumerate(escaped))
            return " & ".join(signed) + r" \\"

        every = range(len(self.columns))
        sides = "".join("l" if i in self.left else "r" for i in every)
        head = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(self.columns, every)]
        body = [line(row, self.left) for row in self.rows]
        return "\n".join([*head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


class Terms(NamedTuple):
    """A task's units, and what its probes measure of the outputs."""

    unit: str  # of the loss
    is_nats: bool = False

    @staticmethod
    def of(task: str) -> "Terms":
        if task in ("language", "classify"):
            return Terms(f"nats per {'token' if task == 'language' else 'example'}", True)
        if task == "regress":
            return Terms("mean squared error")
        name = re.findall(r"\w+", task.rpartition(":")[2])[-1]
        return Terms(f"the units of {'your loss' if name == 'lambda' else f'{name}()'}")

    def amount(self, figure: str) -> str:
        return f"{figure} {'' if self.is_nats else 'in '}{self.unit}"

    @property
    def distance(self) -> str:
        return "KL" if self.is_nats else "output MSE"

    @property
    def distance_title(self) -> str:
        return f"{self.distance[0].upper()}{self.distance[1:]} from float32"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def shown_verdict(arm: TrainedArm | ScoredArm) -> str:
    return verdict(arm.delta.low, arm.delta.high, arm.equivalent) or arm.verdict or "–"


def cell(value: float | None, pattern: str) -> str:
    return "–" if value is None else format(value, pattern)


def span(low: float | None, high: float | None, pattern: str) -> str:
    return "–" if low is None else f"{low:{pattern}} to {high:{pattern}}"


def listed(names: list[str]) -> str:
    if len(names) > MOST_NAMED:
        return f"{len(names)} arms"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def inconclusive(names: list[str], baseline: str, margin: float, samples: str) -> str:
    subject = "is inconclusive: its" if len(names) == 1 else "are inconclusive: each one's"
    return (
        f"{listed(names)} {subject} interval against {baseline} holds both zero and differences "
        f"above the margin of {margin:g}. More {samples} would narrow it."
    )


def where(first: Location | None) -> str:
    return f", beginning in the {first['role']} of {first['layer']}" if first else ""
