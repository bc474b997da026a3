"""Times a whole command, and finds its peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import Row

ROOT = Path(__file__).parents[1]


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: bytes

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.gigabytes:.2f} GB"


def cost_of(*arguments: object, cache: Path, tree: Path = ROOT) -> Cost:
    """Of Python with these arguments, and the gfjax of this tree."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=tree,
            env=os.environ | {"GFJAX_CACHE": str(cache)},
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise RuntimeError(errors.read().decode())
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(time.perf_counter() - began, usage.ru_maxrss * unit / 1e9, output)


def memory_row(work: str, ours: Cost, baseline: str, theirs: Cost, must: float) -> Row:
    detail = f"{ours.gigabytes:.3g} GB against {theirs.gigabytes:.3g} GB"
    ratio = np.array([ours.gigabytes / theirs.gigabytes])
    return Row(f"{work}, peak memory", baseline, ratio, must, None, detail)


def cost_of_run(cache: Path, out: Path, *overrides: str, tree: Path = ROOT) -> Cost:
    return cost_of(
        "-m", "gfjax", "run", "quickstart", *overrides, "--out", out, cache=cache, tree=tree
    )
