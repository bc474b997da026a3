"""An estimate of the memory that a model takes, to refuse what cannot fit before it starts."""

import math

from gfjax.errors import GfjaxError
from gfjax.models.memory import available
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.task import LANGUAGE

# Parameters, gradients and moments; and the copy of them that lets a divergence be traced.
_COPIES = {"adamw": 8, "sgd": 6}


def check_memory(experiment: Experiment, outputs: int) -> None:
    """It counts only what is certain, so a model that passes may still run out."""
    architecture, mesh, limit = experiment.architecture(outputs), experiment.mesh, available()
    count = sum(math.prod(x.shape) for x in architecture.shapes.params.values())
    trains = (arm.train for arm in experiment.arms.values())
    for batch, seeds, optimizer in {(t.batch, t.vmap_seeds or 1, t.optimizer) for t in trains}:
        state = 4 * _COPIES[optimizer] * count / (mesh.data if mesh.shard_params else 1)
        # One map of attention. Where that is too much, even tracing the model would not fit.
        kept = 4 * batch * architecture.sequence_length**2
        if state + kept / mesh.data < limit:
            works = [work for row in architecture.workload(batch).values() for work in row]
            kept = 4 * sum(w.count * w.rows * w.columns for w in works)
            if experiment.origin.is_factory:  # a stack computes its operands again
                kept += 4 * sum(w.count * w.rows * w.summed for w in works)
        if (needed := seeds * (state + kept / mesh.data)) > limit:
            shorter = "model.context" if experiment.task is LANGUAGE else "the number of patches"
            raise GfjaxError(
                f"training needs about {needed / 1e9:,.1f} GB of memory or more: "
                f"{seeds * state / 1e9:,.1f} GB for {count:,} parameters and their state, and the "
                f"rest for activations. The device has {limit / 1e9:,.1f} GB. Lower model.width, "
                f"model.layers, {shorter} or train.batch, or spread the run over a `mesh`"
            )
