"""The rows of metrics.csv, from a run that has ended or from one under way."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gfjax.results.runs import Outcome, RunRecord
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.task import CLASSIFY, Task

Row = dict[str, Any]
Curves = dict[str, np.ndarray]  # entry i belongs to step i + 1, and NaN stands for "not measured"


def validation_columns(task: Task) -> list[str]:
    return ["val_loss", "val_accuracy"] if task is CLASSIFY else ["val_loss"]


def columns_of(task: Task) -> list[str]:
    loss, *more = validation_columns(task)
    return ["arm", "seed", "step", "train_loss", loss, "lr", *more]


def measured(curve: np.ndarray, first: int = 0) -> list[tuple[int, float]]:
    """The steps after `first` that have a value, each with it. Entry 0 belongs to the next step."""
    return [(first + int(i) + 1, float(curve[i])) for i in np.flatnonzero(np.isfinite(curve))]


def _rows(
    experiment: Experiment, arm: str, seed: int, curves: Curves, first: int, until: int | None
) -> Iterator[Row]:
    """From after the step `first`, which had a row, until a step or else the run's end.

    Each has the mean training loss since the row before.
    """
    last = len(curves["train_loss"]) if until is None else until
    train, task = experiment.arms[arm].train, experiment.task
    assert train.log_every is not None and train.eval_every is not None
    validated = dict(measured(curves["val_loss"][first:last], first))
    # A run that is reused may have been validated more often than was asked.
    asked = {step for step in validated if step % train.eval_every == 0 or step == train.steps}
    logged = range(first - first % train.log_every + train.log_every, last + 1, train.log_every)
    ends = {first, last} if until is None else {first}
    for before, step in itertools.pairwise(sorted({*ends, *logged, *asked})):
        row: Row = dict.fromkeys(columns_of(task)) | {"arm": arm, "seed": seed, "step": step}
        row["train_loss"] = statistics.fmean(curves["train_loss"][before:step])
        row["lr"] = train.learning_rate(step - 1)
        if step in asked:
            row |= {key: float(curves[key][step - 1]) for key in validation_columns(task)}
        yield row


def _curves_of(outcome: Outcome) -> Curves:
    curves = {"train_loss": np.array(outcome.train_losses)}
    for key, points in ("val_loss", outcome.val_losses), ("val_accuracy", outcome.val_accuracies):
        curves[key] = np.full(len(outcome.train_losses), np.nan)
        for step, value in points or ():
            curves[key][step - 1] = value
    return curves


def metric_rows(experiment: Experiment, records: dict[str, list[RunRecord | None]]) -> list[Row]:
    rows: list[Row] = []
    for arm, runs in records.items():
        for seed, run in zip(experiment.seeds, runs, strict=False):
            if run is not None:
                rows += _rows(experiment, arm, seed, _curves_of(run), 0, None)
    return rows


class Log:
    """Gives each row to `on_log` and its like, once, as training reaches it.

    A sink that raises gets no more rows. Its error waits in `failure`, and training goes on.
    """

    def __init__(
        self,
        experiment: Experiment,
        sinks: Mapping[str, Callable[[Row], object]],
        say: Callable[[str], None],
    ) -> None:
        self._experiment, self._sinks, self._say = experiment, dict(sinks), say
        self.failure: Exception | None = None
        # For each run, the last step that was given of each arm and seed that it serves.
        self._given: dict[str, dict[tuple[str, int], int]] = {}
        self._expected: set[tuple[str, int]] = set()

    def expect(self, ids: Mapping[str, list[str]]) -> None:
        """Only these runs, and those of earlier calls, have rows."""
        for arm, runs in ids.items():
            for seed, run in zip(self._experiment.seeds, runs, strict=False):
                if (arm, seed) not in self._expected:
                    self._expected.add((arm, seed))
                    self._given.setdefault(run, {})[arm, seed] = 0

    def is_feeding(self, sink: str) -> bool:
        return sink in self._sinks

    def wants(self, run: str) -> bool:
        return bool(self._sinks) and run in self._given

    def reach(self, run: str, step: int | None, curves: Curves) -> None:
        """Gives the rows until this step, or without one, all those of a run that has ended."""
        if not self.wants(run):
            return
        for (arm, seed), first in self._given[run].items():
            for row in _rows(self._experiment, arm, seed, curves, first, step):
                self._given[run][arm, seed] = row["step"]
                self._feed(row)

    def end(self, run: str, outcome: Outcome) -> None:
        self.reach(run, None, _curves_of(outcome))
        self._given.pop(run, None)

    def _feed(self, row: Row) -> None:
        for name, sink in list(self._sinks.items()):
            try:
                sink(dict(row))
            except Exception as error:
                error.add_note(f"{name} failed, but the runs and their results are stored")
                self._say(f"{name} raised {error!r}, and gets no more rows. Training goes on.")
                self.failure = self.failure or error
                del self._sinks[name]
