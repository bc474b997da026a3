"""The tables that the benchmarks print."""

from collections.abc import Sequence

import numpy as np

from benchmarks.peers import Absent, Finding, Note
from benchmarks.timing import Row
from gfjax.cli.output import print_table

COLUMNS = ("work", "against", "ratio", "quartiles", "must", "aim", "reached", "medians")


def _reached(row: Row) -> str:
    if row.must is None:
        return "–"
    if not row.reaches(row.must):
        return "MISSED"
    if row.aim is None:
        return "must"
    gap = row.aim / row.median if row.faster else row.median / row.aim
    return "aim" if row.reaches(row.aim) else f"must, {gap:.2f}× from the aim"


def _cells(row: Row) -> tuple[str, ...]:
    low, high = np.percentile(row.ratios, [25, 75])
    return (
        row.work,
        row.baseline,
        f"{row.median:.3g}×" + " faster" * row.faster,
        f"{low:.3g} to {high:.3g}",
        *("–" if bound is None else f"{bound:.3g}" for bound in (row.must, row.aim)),
        _reached(row),
        row.detail,
    )


def print_rows(title: str, rows: Sequence[Row]) -> None:
    print(f"\n{title}", flush=True)
    print_table(COLUMNS, map(_cells, rows), left=(0, 1, 6, 7))


def print_findings(title: str, found: Sequence[Finding]) -> None:
    print_rows(title, [each for each in found if isinstance(each, Row)])
    if notes := [each for each in found if isinstance(each, Note)]:
        print()
        print_table(("peer", "work", "its results, against ours"), notes, left=range(3))
    for each in found:
        if isinstance(each, Absent):
            print(f"Could not run {each.peer}: {each.reason}", flush=True)
