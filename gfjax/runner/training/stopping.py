"""`seeds: auto`: how many seeds each arm gets.

An arm stops at the first seed after which it is no longer open. That depends on nothing but its
runs and the baseline's in seed order, so not on who trained them, or on what else is stored.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gfjax.analysis.sequential import FIRST_LOOK
from gfjax.analysis.statistics import MARGIN, is_open, paired
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.runs import Ids, Outcomes


def margin_of(experiment: Experiment, baseline: Sequence[float | None]) -> float:
    """By default 1% of the baseline's loss, as 0.01 nats are 1% of a perplexity.

    Automatic seeds take the first three losses, so that the margin stays put as more come.
    """
    if experiment.margin:
        return experiment.margin
    counted = baseline[:FIRST_LOOK] if experiment.max_seeds else baseline
    unit = experiment.example.loss_unit
    loss = statistics.fmean([each for each in counted if each is not None] or [0]) / unit
    return unit * (float(f"{MARGIN * abs(loss):.2g}") or MARGIN)


class Due(NamedTuple):
    runs: Ids  # each arm's, up to where it stops or needs a run
    lacking: list[str]  # those of them that have not ended
    open: list[str]  # the arms that wait for those


class Stopping:
    """Follows the arms in `ids`, of which the first is the baseline."""

    def __init__(self, experiment: Experiment, ids: Ids, outcome: Outcomes) -> None:
        self._experiment, self._ids, self._outcome = experiment, ids, outcome
        self._baseline = next(iter(ids))
        self._counts = dict.fromkeys(ids, 1)
        self._losses: dict[str, float | None] = {}  # of runs that have ended

    def due(self) -> Due:
        """By the runs that the folder holds now."""
        waiting = [name for name in self._ids if self._advance(name)]
        counts = self._counts | {self._baseline: max(self._counts.values())}
        runs = {name: self._ids[name][:count] for name, count in counts.items()}
        lacking = [run for own in runs.values() for run in own if not self._has_ended(run)]
        return Due(runs, lacking, [name for name in waiting if name != self._baseline])

    def _has_ended(self, run: str) -> bool:
        if run not in self._losses and (outcome := self._outcome(run)):
            self._losses[run] = outcome.val_loss
        return run in self._losses

    def _advance(self, name: str) -> bool:
        """Whether the arm then waits for a run. Against itself, the baseline stops at three."""
        experiment = self._experiment
        while self._ids[name] and self._ids[self._baseline]:  # tuning may leave either none
            count = self._counts[name]
            sides = [self._ids[each][:count] for each in (self._baseline, name)]
            if not all(self._has_ended(side[-1]) for side in sides):
                return True
            baseline, own = ([self._losses[run] for run in side] for side in sides)
            margin = margin_of(experiment, baseline)
            difference = paired(baseline, own, margin, experiment.max_seeds, experiment.comparisons)
            if count == experiment.max_seeds or not is_open(difference, margin):
                break
            self._counts[name] += 1
        return False
