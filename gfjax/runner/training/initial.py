"""A fine-tune's loss before training: what each arm's formats do to the checkpoint as it is."""

import functools

import numpy as np

from gfjax.data.dataset import as_arrays, outputs_of
from gfjax.progress import Progress
from gfjax.runner.model.architecture import Weights
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.journal import read_measured, write_measured
from gfjax.runner.store.runs import Manifest, RunStore
from gfjax.runner.training.learning import Learning, formats_from
from gfjax.runner.training.probes import Evaluator, NextStep
from gfjax.runner.training.step import stored_weights


def initial_losses(
    experiment: Experiment, manifest: Manifest, store: RunStore, display: Progress
) -> dict[str, float | None]:
    """By arm, once its first run has ended, with which it is stored. Only for a fine-tune."""
    if experiment.origin.checkpoint is None:
        return {}
    architecture, seed = experiment.architecture(outputs_of(manifest["data"])), experiment.seeds[0]
    weights = functools.cache(lambda: architecture.initial_weights(seed))
    ended = {
        name: own[0] for name, own in manifest["runs"].items() if own and store.outcome(own[0])
    }
    losses = {}
    with display.bar("loss before training", len(ended)) as advance:
        for done, (name, run) in enumerate(ended.items()):
            advance(done, name)
            arm, path = experiment.arms[name], store.probe_path(run, ["initial"])
            if read_measured(path) is None:
                evaluator = Evaluator(architecture, store.held_out(), arm.train.batch, seed)
                write_measured(path, {"loss": _loss(evaluator, weights(), arm)})
            losses[name] = (read_measured(path) or {}).get("loss")
    return losses


def _loss(evaluator: Evaluator, weights: Weights, arm: Arm) -> float:
    """In the arm's final precision, as its `val_loss` is."""
    precisions = arm.precisions(1.0)
    weights = _with_learned_formats(evaluator, weights, arm)
    if arm.histories():
        weights = evaluator.settled(weights, arm).weights
    else:
        weights = stored_weights(weights, precisions.stores, np.int32(evaluator.seed))
    return evaluator.scores(weights, precisions)["val_loss"]


def _with_learned_formats(evaluator: Evaluator, weights: Weights, arm: Arm) -> Weights:
    """Each starts as it does in training, but from a held-out batch."""
    learning = Learning(evaluator.architecture, arm)
    weights = weights._replace(formats=formats_from(evaluator.architecture, arm, {}))
    for step in (0, *arm.phase_ends()[:-1]) if learning.places else ():
        batch, counts = as_arrays(evaluator.first_batch), map(np.int32, (evaluator.seed, step))
        given = NextStep(weights, arm.precisions(1.0), batch, np.float32(1), *counts)
        weights = weights._replace(formats=learning.started(given, step))
    return weights
