"""Runs the named benchmarks, or all. Exits with 1 if a "must reach" is missed."""

import importlib
import sys

import jax
import numpy as np

from benchmarks.timing import Row
from gfjax.cli.output import print_table

BENCHMARKS = ("rounding", "training", "simulate", "accumulators")
COLUMNS = ("work", "against", "ratio", "quartiles", "must", "aim", "reached", "medians")


def cells(row: Row) -> tuple[str, ...]:
    low, high = np.percentile(row.ratios, [25, 75])
    reached = "aim" if row.reaches(row.aim) else "must" if row.reaches(row.must) else "MISSED"
    return (
        row.work,
        row.baseline,
        f"{row.median:.3g}×" + " faster" * row.faster,
        f"{low:.3g} to {high:.3g}",
        *("–" if bound is None else f"{bound:g}" for bound in (row.must, row.aim)),
        "–" if row.must is None else reached,
        row.detail,
    )


def main(names: list[str]) -> int:
    if set(names) - set(BENCHMARKS):
        sys.exit(f"choose from: {', '.join(BENCHMARKS)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names or BENCHMARKS]
    rows = [row for module in modules for row in module.rows()]
    print_table(COLUMNS, map(cells, rows), left=(0, 1, 6, 7))
    return int(not all(row.reaches(row.must) for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
