"""What a deep model waits for, beside a shallow one: its step to compile, and a whole short run."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.commands import cost_of_run
from benchmarks.timing import Row, race, versus
from gfjax.runner.model.experiment import load_config
from gfjax.runner.training.step import initial_state, step_arguments, train_step

SHALLOW, DEEP = 6, 48


def compiler(layers: int, policy: str = "golden") -> functools.partial[None]:
    """It starts from tracing, with nothing cached. The format of `golden` changes with depth."""
    experiment = load_config("quickstart", [f"model.layers={layers}", f"arms={{own: {policy}}}"])
    architecture, arm = experiment.architecture(64), experiment.arms["own"]
    state = initial_state(arm.method, architecture.initial_weights(0), {}, arm.train, 0)
    batch = np.zeros((arm.train.batch, experiment.model.context + 1), np.int32)
    arguments = arm.precisions(0.0), *step_arguments(arm.train, [batch], 0, 0)
    return functools.partial(_compile, architecture, arm.method, state, *arguments)


def _compile(*arguments: object) -> None:
    jax.clear_caches()
    train_step.lower(*arguments).compile()


def short_run(layers: int) -> None:
    """With validation, telemetry, probes and the report."""
    settings = f"model.layers={layers}", "train.steps=2", "train.telemetry_every=2", "seeds=1"
    with tempfile.TemporaryDirectory() as name:
        cost_of_run(Path(name), Path(name, "out"), "arms={fp32: fp32, golden: golden}", *settings)


def rows() -> Iterator[Row]:
    for work, make, rounds, must, aim in (
        ("compiling the step", compiler, 5, 1.5, 1.1),
        ("a run of 2 steps, cache empty", lambda n: functools.partial(short_run, n), 3, 2, 1.3),
    ):
        t = race({"deep": make(DEEP), "shallow": make(SHALLOW)}, rounds, warm_up=0)
        work = f"{work}, {DEEP} layers"
        yield versus(work, t["deep"], f"{SHALLOW} layers", t["shallow"], must, aim)
