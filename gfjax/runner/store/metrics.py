"""The rows of metrics.csv, from a run that has ended or from one under way."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gfjax.results.runs import Outcome
from gfjax.runner.config.schema import Train
from gfjax.runner.model.task import CLASSIFY, Task

Row = dict[str, Any]


def validation_columns(task: Task) -> list[str]:
    return ["val_loss", "val_accuracy"] if task is CLASSIFY else ["val_loss"]


def columns_of(task: Task) -> list[str]:
    loss, *more = validation_columns(task)
    return ["arm", "seed", "step", "train_loss", loss, "lr", *more]


def measured(curve: np.ndarray, first: int = 0) -> list[tuple[int, float]]:
    """The steps after `first` that have a value, each with it. Entry 0 belongs to the next step."""
    return [(first + int(i) + 1, float(curve[i])) for i in np.flatnonzero(np.isfinite(curve))]


def rows_between(
    first: int,
    losses: Sequence[float],
    validated: Mapping[str, Mapping[int, float]],
    train: Train,
    *,
    ended: bool,
) -> list[Row]:
    """For the `losses` after the step `first`, which had a row. Each row has the mean of its own.

    `validated` has each of the validation's columns, by step.
    """
    assert train.log_every is not None and train.eval_every is not None
    last, period = first + len(losses), train.eval_every
    # A run that is reused may have been validated more often than was asked.
    asked = {
        s for s in validated["val_loss"] if s > first and (s % period == 0 or s == train.steps)
    }
    logged = range(first - first % train.log_every + train.log_every, last + 1, train.log_every)
    ends = {first, last} if ended else {first}
    steps = sorted({*ends, *logged, *asked})
    return [
        {"step": step, "train_loss": statistics.fmean(losses[before - first : step - first])}
        | {key: values.get(step) if step in asked else None for key, values in validated.items()}
        | {"lr": train.learning_rate(step - 1)}
        for before, step in itertools.pairwise(steps)
    ]


def rows_after(first: int, outcome: Outcome, train: Train, task: Task) -> list[Row]:
    curves = {"val_loss": outcome.val_losses, "val_accuracy": outcome.val_accuracies or []}
    validated = {key: dict(curves[key]) for key in validation_columns(task)}
    return rows_between(first, outcome.train_losses[first:], validated, train, ended=True)


def named(rows: list[Row], arm: str, seed: int, task: Task) -> list[Row]:
    """With all the columns, in their order."""
    return [dict.fromkeys(columns_of(task)) | {"arm": arm, "seed": seed} | row for row in rows]
