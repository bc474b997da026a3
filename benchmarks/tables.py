"""How the time and memory of a run on a CSV file grow with its rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import cost_of
from benchmarks.timing import Row

SIZES = (100_000, 1_000_000)
_BLOCK = 10_000  # rows written at a time, since a command's peak memory begins at its parent's
_CONFIG = """
task: regress
data: {path: table.csv, target: price, ignore: [id]}
train: {telemetry_every: 0}
seeds: 1
arms: {fp32: fp32}
"""


def _write(path: Path, count: int) -> None:
    """An id, 20 columns of numbers, one of 100 words, and the target."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print("id", *(f"x{i}" for i in range(20)), "city", "price", sep=",", file=file)
        for first in range(0, count, _BLOCK):
            ids, x = np.arange(first, first + _BLOCK), rng.normal(size=(_BLOCK, 20))
            block = np.column_stack([ids, x, ids % 100, 200_000 + 30_000 * x[:, 0]])
            np.savetxt(file, block, "house%d," + "%.6g," * 20 + "city%d,%.2f")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, costs = Path(name), []
        (folder / "config.yaml").write_text(_CONFIG)
        for i, count in enumerate((SIZES[0], *SIZES)):  # the first fills the cache
            _write(folder / "table.csv", count)
            command = "-m", "gfjax", "run", folder / "config.yaml", "--out", folder / str(i)
            costs.append(cost_of(*command, cache=folder))
    _, few, many = costs
    for what, index in (("time", 0), ("memory", 1)):
        ratio, must = np.array([many[index] / few[index]]), SIZES[1] / SIZES[0]
        work, baseline = f"a table of {SIZES[1]:,} rows, {what}", f"{SIZES[0]:,} rows"
        yield Row(work, baseline, ratio, must, None, f"{many} against {few}")
