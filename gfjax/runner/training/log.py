"""`Log`: gives each row of metrics.csv to `on_log` and its like, once, as training reaches it."""

from collections.abc import Callable, Mapping

import numpy as np

from gfjax.results.runs import Outcome
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.metrics import (
    Row,
    measured,
    named,
    rows_after,
    rows_between,
    validation_columns,
)

Sink = Callable[[Row], object]


class Log:
    """A sink that raises gets no more rows. Its error waits in `failure`, and training goes on."""

    def __init__(
        self,
        experiment: Experiment,
        ids: Mapping[str, list[str]],
        sinks: Mapping[str, Sink],
        say: Callable[[str], None],
    ) -> None:
        self._experiment, self._sinks, self._say = experiment, dict(sinks), say
        self.failure: Exception | None = None
        # For each run, the last step that was given of each arm and seed that it serves.
        self._given: dict[str, dict[tuple[str, int], int]] = {}
        for arm, runs in ids.items():
            for seed, run in zip(experiment.seeds, runs, strict=True):
                self._given.setdefault(run, {})[arm, seed] = 0

    def is_feeding(self, sink: str) -> bool:
        return sink in self._sinks

    def wants(self, run: str) -> bool:
        return bool(self._sinks) and run in self._given

    def reach(self, run: str, step: int, curves: Mapping[str, np.ndarray]) -> None:
        """Entry i of each curve belongs to step i + 1."""

        def rows(arm: str, first: int) -> list[Row]:
            columns = validation_columns(self._experiment.task)
            validated = {key: dict(measured(curves[key][first:step], first)) for key in columns}
            losses = curves["train_loss"][first:step].tolist()
            train = self._experiment.arms[arm].train
            return rows_between(first, losses, validated, train, ended=False)

        self._give(run, rows)

    def end(self, run: str, outcome: Outcome) -> None:
        arms, task = self._experiment.arms, self._experiment.task
        self._give(run, lambda arm, first: rows_after(first, outcome, arms[arm].train, task))
        del self._given[run]

    def _give(self, run: str, rows: Callable[[str, int], list[Row]]) -> None:
        if not self._sinks:
            return
        for (arm, seed), first in self._given[run].items():
            for row in named(rows(arm, first), arm, seed, self._experiment.task):
                self._given[run][arm, seed] = row["step"]
                self._feed(row)

    def _feed(self, row: Row) -> None:
        for name, sink in list(self._sinks.items()):
            try:
                sink(dict(row))
            except Exception as error:
                error.add_note(f"{name} failed, but the runs and their results are stored")
                self._say(f"{name} raised {error!r}, and gets no more rows. Training goes on.")
                self.failure = self.failure or error
                del self._sinks[name]
