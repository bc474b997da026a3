"""The training loop of one run: one arm with one seed."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gfjax.runner.architecture import Architecture, Params
from gfjax.runner.checkpoints import Checkpoints
from gfjax.runner.config import Arm
from gfjax.runner.data import Corpus
from gfjax.runner.evaluation import Evaluator
from gfjax.runner.step import MAX_STEPS_A_CALL, initial_state, step_arguments, train_step


def train_run(
    architecture: Architecture,
    corpus: Corpus,
    arm: Arm,
    seed: int,
    initial_params: Params,
    checkpoints: Checkpoints,
    on_progress: Callable[[int, float], None],
) -> dict[str, Any]:
    """Trains from the latest checkpoint, or from the start, and returns the run's outcome."""
    train, steps = arm.train, arm.train.steps
    assert train.eval_every is not None
    evaluator = Evaluator(architecture, corpus.held_out, train, seed)
    phase_ends = arm.plan.phase_ends(steps)
    phases = [jax.device_put(arm.plan.rounders(start)) for start in arm.plan.starts]

    state = initial_state(initial_params)
    # Entry i of each curve belongs to step i + 1. NaN stands for "not measured".
    curves = {"train_loss": np.full(steps, np.nan), "val_loss": np.full(steps, np.nan)}

    def snapshot() -> dict[str, Any]:
        return {"params": state.params, "optimizer": state.optimizer, "curves": curves}

    step, saved = checkpoints.latest(snapshot())
    if saved is not None:
        curves = saved.pop("curves")
        state = state._replace(**jax.device_put(saved))

    while step < steps:
        phase = arm.plan.phase(step / steps)
        periods = (train.eval_every, train.checkpoint_every)
        end = min(step + MAX_STEPS_A_CALL, phase_ends[phase], *(step // n * n + n for n in periods))
        batches = [corpus.batch(seed, i, train.batch) for i in range(step, end)]
        arguments = step_arguments(train, batches, seed, step)
        state, padded = train_step(architecture, state, phases[phase], *arguments)
        losses = np.asarray(padded)[: end - step]
        if not np.isfinite(losses).all():
            good = int(np.argmin(np.isfinite(losses)))
            curves["train_loss"][step : step + good] = losses[:good]
            return _outcome(curves, diverged_at=step + good + 1)
        curves["train_loss"][step:end] = losses
        step = end
        if step % train.eval_every == 0 or step == steps:
            loss = evaluator.loss(state.params, phases[arm.plan.phase(step / steps)])
            if step == steps and not math.isfinite(loss):
                return _outcome(curves, diverged_at=step)
            curves["val_loss"][step - 1] = loss
        if step % train.checkpoint_every == 0 and step < steps:
            checkpoints.save(step, snapshot())
        on_progress(step, float(losses[-1]))
    checkpoints.save_weights(state.params)
    return _outcome(curves, diverged_at=None)


def _outcome(curves: dict[str, np.ndarray], diverged_at: int | None) -> dict[str, Any]:
    train, val = curves["train_loss"], curves["val_loss"]
    return {
        "status": "diverged" if diverged_at else "ok",
        "diverged_at": diverged_at,
        "val_loss": None if diverged_at else float(val[-1]),
        "train_losses": train[np.isfinite(train)].tolist(),
        "val_losses": [[int(i) + 1, float(val[i])] for i in np.flatnonzero(np.isfinite(val))],
    }
