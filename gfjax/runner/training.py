"""The training loop of one run: one arm with one seed."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gfjax.runner.architecture import Architecture, Weights
from gfjax.runner.arm import Arm
from gfjax.runner.checkpoints import Checkpoints
from gfjax.runner.data import Corpus
from gfjax.runner.evaluation import Evaluator
from gfjax.runner.optimizer import optimizer_facts
from gfjax.runner.step import (
    MAX_STEPS_A_CALL,
    TrainState,
    initial_state,
    step_arguments,
    train_step,
)


def train_run(
    architecture: Architecture,
    corpus: Corpus,
    arm: Arm,
    seed: int,
    initial: Weights,
    checkpoints: Checkpoints,
    on_progress: Callable[[int, float], None],
) -> dict[str, Any]:
    """Trains from the latest checkpoint, or from the start, and returns the run's outcome."""
    train, steps = arm.train, arm.train.steps
    assert train.eval_every is not None
    evaluator = Evaluator(architecture, corpus.held_out, train.batch, seed)
    ends = arm.phase_ends()
    phases = [arm.precisions(start / steps) for start in [0, *ends]]

    initial = initial._replace(histories=arm.histories(architecture))
    state = initial_state(arm.method, initial, phases[0].stores, train, seed)
    # Entry i of each curve belongs to step i + 1. NaN stands for "not measured".
    curves = {"train_loss": np.full(steps, np.nan), "val_loss": np.full(steps, np.nan)}

    def snapshot() -> dict[str, Any]:
        return {"weights": state.weights, "optimizer": state.optimizer, "curves": curves}

    step, saved = checkpoints.latest(snapshot())
    if saved is not None:
        curves = saved.pop("curves")
        state = state._replace(**jax.device_put(saved))

    while step < steps:
        phase = bisect.bisect(ends, step)
        periods = (train.eval_every, train.checkpoint_every)
        end = min(step + MAX_STEPS_A_CALL, ends[phase], *(step // n * n + n for n in periods))
        batches = [corpus.batch(seed, i, train.batch) for i in range(step, end)]
        arguments = step_arguments(train, batches, seed, step)
        state, padded = train_step(architecture, arm.method, state, phases[phase], *arguments)
        losses = np.asarray(padded)[: end - step]
        if not np.isfinite(losses).all():
            good = int(np.argmin(np.isfinite(losses)))
            curves["train_loss"][step : step + good] = losses[:good]
            return _outcome(curves, state, diverged_at=step + good + 1)
        curves["train_loss"][step:end] = losses
        step = end
        if step % train.eval_every == 0 or step == steps:
            loss = evaluator.loss(state.weights, phases[bisect.bisect(ends, step)])
            if step == steps and not math.isfinite(loss):
                return _outcome(curves, state, diverged_at=step)
            curves["val_loss"][step - 1] = loss
        if step % train.checkpoint_every == 0 and step < steps:
            checkpoints.save(step, snapshot())
        on_progress(step, float(losses[-1]))
    checkpoints.save_weights(state.weights.params)
    return _outcome(curves, state, diverged_at=None)


def _outcome(
    curves: dict[str, np.ndarray], state: TrainState, diverged_at: int | None
) -> dict[str, Any]:
    train, val = curves["train_loss"], curves["val_loss"]
    return {
        "status": "diverged" if diverged_at else "ok",
        "diverged_at": diverged_at,
        "val_loss": None if diverged_at else float(val[-1]),
        **optimizer_facts(state.optimizer),
        "train_losses": train[np.isfinite(train)].tolist(),
        "val_losses": [[int(i) + 1, float(val[i])] for i in np.flatnonzero(np.isfinite(val))],
    }
