"""Runs the named benchmarks, or all. Exits with 1 if a "must reach" is missed.

Each is a module whose `rows()` yields timings, and notes on how a peer's results compare.
"""

import importlib
import sys

import jax
import numpy as np

from benchmarks.peers import Absent, Note
from benchmarks.timing import Row
from gfjax.cli.output import print_table

BENCHMARKS = (
    "rounding",
    "rounding_peers",
    "corners",
    "training",
    "simulate",
    "pytorch",
    "fp8",
    "learning",
    "compilations",
    "accumulators",
    "seeds",
    "depth",
    "release",
)
# These take long, and so run only when named.
WHOLE_COMMANDS = ("waits", "growth", "tables", "search", "sensitivity", "gptq")
COLUMNS = ("work", "against", "ratio", "quartiles", "must", "aim", "reached", "medians")


def cells(row: Row) -> tuple[str, ...]:
    low, high = np.percentile(row.ratios, [25, 75])
    reached = (
        "aim" if row.aim and row.reaches(row.aim) else "must" if row.reaches(row.must) else "MISSED"
    )
    return (
        row.work,
        row.baseline,
        f"{row.median:.3g}×" + " faster" * row.faster,
        f"{low:.3g} to {high:.3g}",
        *("–" if bound is None else f"{bound:.3g}" for bound in (row.must, row.aim)),
        "–" if row.must is None else reached,
        row.detail,
    )


def main(names: list[str]) -> int:
    if set(names) - {*BENCHMARKS, *WHOLE_COMMANDS}:
        sys.exit(f"choose from: {', '.join(BENCHMARKS + WHOLE_COMMANDS)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names or BENCHMARKS]
    found = [each for module in modules for each in module.rows()]
    rows, notes, absent = ([x for x in found if isinstance(x, k)] for k in (Row, Note, Absent))
    if notes:
        print_table(("peer", "work", "its results, against ours"), notes, left=range(3))
        print()
    print_table(COLUMNS, map(cells, rows), left=(0, 1, 6, 7))
    for each in absent:
        print(f"Could not run {each.peer}: {each.reason}")
    return int(not all(row.reaches(row.must) for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
