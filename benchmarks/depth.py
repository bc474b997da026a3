"""What a deep model waits for, beside a shallow one: its step to compile, and a whole short run."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import cost_of_run
from benchmarks.compiling import compiler
from benchmarks.timing import Row, race, versus

SHALLOW, DEEP = 6, 48  # under `golden`, whose format changes with depth


def short_run(layers: int) -> None:
    """With validation, telemetry, probes and the report."""
    settings = f"model.layers={layers}", "train.steps=2", "train.telemetry_every=2", "seeds=1"
    with tempfile.TemporaryDirectory() as name:
        cost_of_run(Path(name), Path(name, "out"), "arms={fp32: fp32, golden: golden}", *settings)


def rows() -> Iterator[Row]:
    for work, make, rounds, must, aim in (
        ("compiling the step", lambda n: compiler(n, "golden"), 5, 1.5, 1.1),
        ("a run of 2 steps, cache empty", lambda n: functools.partial(short_run, n), 3, 2, 1.3),
    ):
        t = race({"deep": make(DEEP), "shallow": make(SHALLOW)}, rounds, warm_up=0)
        work = f"{work}, {DEEP} layers"
        yield versus(work, t["deep"], f"{SHALLOW} layers", t["shallow"], must, aim)
