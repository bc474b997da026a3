"""What reports are written with: a table for the terminal, the page and exports; and phrases."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gfjax.display import Rows
from gfjax.results.runs import Delta, Location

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
        "µ": r"$\mu$",
        "–": "--",
    }
)
_FORMULA = re.compile(r"\s*[=+@-](?!\d*\.?\d+(e[+-]?\d+)?$)")  # but not a signed number
MOST_NAMED = 6  # more arms than this are counted
_WIDEST = 110  # characters


class ReportTable(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int]  # the columns that hold text
    records: Sequence[Mapping[str, object]]  # with every digit
    footnote: str = ""  # for LaTeX, where the table stands alone
    costs: Collection[str] = ()  # the columns that a wide table shows apart

    @staticmethod
    def of(
        rows: Sequence[Mapping[str, str]],
        records: Sequence[Mapping[str, object]],
        text: Collection[str],
        footnote: str = "",
        costs: Collection[str] = (),
    ) -> "ReportTable":
        """From rows that name each cell's column. The columns in `text` hold no numbers."""
        left = [i for i, column in enumerate(rows[0]) if column in text]
        cells = [list(row.values()) for row in rows]
        return ReportTable(list(rows[0]), cells, left, records, footnote, costs)

    def parts(self) -> list[Rows]:
        """Itself, or if that is too wide to read, its accuracy and then its costs."""
        widths = (max(map(len, cells)) + 2 for cells in zip(self.columns, *self.rows, strict=True))
        apart = [i for i, column in enumerate(self.columns) if column in self.costs]
        every = range(len(self.columns))
        if not apart or sum(widths) <= _WIDEST:
            return [self._with_columns(every)]
        return [self._with_columns(c) for c in ([i for i in every if i not in apart], [0, *apart])]

    def _with_columns(self, kept: Sequence[int]) -> Rows:
        columns, *rows = ([row[i] for i in kept] for row in (self.columns, *self.rows))
        return Rows(columns, rows, [place for place, i in enumerate(kept) if i in self.left])

    def as_csv(self) -> str:
        keys = list(dict.fromkeys(key for record in self.records for key in record))
        rows = ([record.get(key) for key in keys] for record in self.records)
        return csv_text(itertools.chain([keys], rows))

    def as_latex(self) -> str:
        """A `tabular` for each part. It needs the booktabs package."""
        first, *others = self.parts()
        return "\n\\medskip\n".join([_tabular(first, self.footnote), *map(_tabular, others)])


def _tabular(table: Rows, footnote: str = "") -> str:
    def line(cells: Sequence[str], text: Collection[int]) -> str:
        escaped = [cell.translate(_LATEX) for cell in cells]
        signed = (c if i in text else c.replace("{-}", "$-$") for i, c in enumerate(escaped))
        return " & ".join(signed) + r" \\"

    every = range(len(table.columns))
    sides = "".join("l" if i in table.left else "r" for i in every)
    head = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(table.columns, every)]
    body = [line(row, table.left) for row in table.rows]
    foot = [r"\bottomrule"]
    if footnote:
        foot.append(rf"\multicolumn{{{len(sides)}}}{{l}}{{{footnote.translate(_LATEX)}}}")
    return "\n".join([*head, r"\midrule", *body, *foot, r"\end{tabular}", ""])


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


def cell(value: float | None, pattern: str) -> str:
    return "–" if value is None else format(value, pattern)


def span(low: float | None, high: float | None, pattern: str) -> str:
    return "–" if low is None else f"{low:{pattern}} to {high:{pattern}}"


def listed(names: list[str]) -> str:
    if len(names) > MOST_NAMED:
        return f"{len(names)} arms"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def margin_note(margin: float, terms: Terms, *, is_sequential: bool) -> str:
    together = " The intervals hold together, at 95%." if is_sequential else ""
    return f"The margin is {terms.amount(f'{margin:g}')}.{together}"


def equivalent(names: list[str], baseline: str, margin: float) -> str:
    return (
        f"{listed(names)} {'is' if len(names) == 1 else 'are'} equivalent to {baseline}: "
        f"any difference is within the margin of {margin:g}."
    )


def inconclusive(names: list[str], baseline: str, margin: float, samples: str) -> str:
    """After a fixed number of `seeds` or `tokens`."""
    subject = "is inconclusive: its" if len(names) == 1 else "are inconclusive: each one's"
    return (
        f"{listed(names)} {subject} interval against {baseline} holds both zero and differences "
        f"beyond the margin of {margin:g}. To narrow it, {samples}=auto adds {samples} as needed."
    )


def still_open(deltas: Mapping[str, Delta], baseline: str, margin: float, when: str) -> str:
    """What is known of the arms that were open when no more could be measured."""
    either = (
        f"{when}, {listed(list(deltas))} may still be either within the margin of {margin:g} or "
        "beyond it"
    )
    known = {n: (d.low, d.high) for n, d in deltas.items() if not (d.low is None or d.high is None)}
    if not known:
        return f"{either}."
    if len(known) > MOST_NAMED:
        known = {"each": (min(a for a, _ in known.values()), max(b for _, b in known.values()))}
    ranges = [f"{name} differs by {span(*ends, '+.2g')}" for name, ends in known.items()]
    return f"{either}: against {baseline}, {listed(ranges)}."


def by_chance(intervals: int) -> list[str]:
    """Of intervals that each stand alone, where they are many."""
    if intervals <= MOST_NAMED:
        return []
    return [
        f"Each interval stands alone: if none of the {intervals} arms differed, chance alone would "
        f"give up to {intervals / 20:g} findings of worse or better, on average."
    ]


def where(first: Location | None) -> str:
    return f", beginning in the {first['role']} of {first['layer']}" if first else ""
