"""`tune`: the runs that try each arm's candidates, and the choice that follows from them.

They have seeds of their own, and hold out a part of the training data. So the comparison's seeds
and held-out data play no part in the choice, and its runs are those of an untuned config.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

from gfjax.data.dataset import Facts
from gfjax.results.runs import Point, Trial, label
from gfjax.runner.config.tune import Tune
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.reuse import choose_runs
from gfjax.runner.store.runs import Ids, Manifest, Outcomes, RunStore, TuningRuns

NOT_CHOSEN = ""  # stands for the id of a run whose settings are not known yet
_SEEDS, _FIRST_SEED = 2, 1_000_000


def described(values: Point) -> str:
    return ", ".join(f"{key}={label(value)}" for key, value in values.items())


def _name(arm: str, values: Point) -> str:
    return f"{arm} at {described(values)}"


def _with_every_candidate(experiment: Experiment) -> Experiment:
    arms = {
        _name(name, values): arm
        for name, candidates in experiment.candidates.items()
        for values, arm in candidates
    }
    return dataclasses.replace(experiment, arms=arms, candidates={})


def trials_of(experiment: Experiment) -> Experiment:
    """The experiment that tuning runs, with an arm for each candidate."""
    every = _with_every_candidate(experiment)
    arms = {
        name: dataclasses.replace(arm, train=arm.train.model_copy(update={"telemetry_every": 0}))
        for name, arm in every.arms.items()
    }
    unused = (seed for seed in itertools.count(_FIRST_SEED) if seed not in experiment.seeds)
    seeds = tuple(itertools.islice(unused, _SEEDS))
    return dataclasses.replace(every, arms=arms, seeds=seeds, max_seeds=None)


def tuning_runs(
    store: RunStore, experiment: Experiment, data: Facts, tuning_data: Facts
) -> dict[str, list[TuningRuns]]:
    trials = choose_runs(store, trials_of(experiment), tuning_data)
    runs = choose_runs(store, _with_every_candidate(experiment), data)
    return {
        name: [
            TuningRuns(values=each, trials=trials[_name(name, each)], runs=runs[_name(name, each)])
            for each, _ in candidates
        ]
        for name, candidates in experiment.candidates.items()
    }


def trial_ids(manifest: Manifest, arms: Collection[str]) -> Ids:
    """For these arms, by the names that `trials_of` gives."""
    return {
        _name(name, point["values"]): point["trials"]
        for name in arms
        for point in manifest["tuning"].get(name, ())
    }


class Choice(NamedTuple):
    """Under the names that `TrainedArm` has."""

    tuned: Point | None  # None until every trial has ended, or if all diverged
    tuning: list[Trial]
    tuned_at_edge: list[str]


def choose(manifest: Manifest, outcome: Outcomes) -> dict[str, Choice]:
    """For each arm that is tuned, the lowest mean loss. Of equal ones, the first."""
    choices = {}
    for name, points in manifest.get("tuning", {}).items():
        trials = list(filter(None, (_trial(point, outcome) for point in points)))
        losses = {i: trial.loss for i, trial in enumerate(trials) if trial.loss is not None}
        if losses and len(trials) == len(points):
            best = trials[min(losses, key=losses.__getitem__)].values
            choices[name] = Choice(best, trials, _at_edge(best, manifest["config"]["tune"]))
        else:
            choices[name] = Choice(None, trials, [])
    return choices


def _trial(point: TuningRuns, outcome: Outcomes) -> Trial | None:
    outcomes = list(filter(None, map(outcome, point["trials"])))
    if len(outcomes) < len(point["trials"]):
        return None
    losses = [run.val_loss for run in outcomes if run.val_loss is not None]
    loss = statistics.fmean(losses) if len(losses) == len(outcomes) else None
    return Trial(values=point["values"], loss=loss)


def _at_edge(best: Point, tune: Tune) -> list[str]:
    def ends(values: list[Any]) -> list[float]:
        numbers = sorted(value for value in values if type(value) in (int, float))
        return numbers[:1] + numbers[-1:]

    return [key for key, value in best.items() if value in ends(tune[key])]


def as_chosen(
    experiment: Experiment, manifest: Manifest, choices: dict[str, Choice]
) -> tuple[Experiment, Ids]:
    """With each arm at its best values. One that diverged at all of them has no runs."""
    arms, ids = dict(experiment.arms), dict(manifest["runs"])
    for name, choice in choices.items():
        points = manifest["tuning"][name]
        if choice.tuned is not None:
            best = [point["values"] for point in points].index(choice.tuned)
            arms[name], ids[name] = experiment.candidates[name][best].arm, points[best]["runs"]
        elif len(choice.tuning) < len(points):
            ids[name] = [NOT_CHOSEN] * len(experiment.seeds)
    return dataclasses.replace(experiment, arms=arms, candidates={}), ids
