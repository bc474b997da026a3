"""The loss of a constant prediction. Beside a baseline that is no better, any format looks safe."""

import math

import jax
import numpy as np

from gfjax.data.dataset import as_arrays
from gfjax.results.runs import MARGIN
from gfjax.runner.model.architecture import Architecture
from gfjax.runner.model.task import LANGUAGE


def constant_loss(architecture: Architecture, held_out: np.ndarray) -> float | None:
    """The lowest of a few constants', among which is the best for `classify` and `regress`."""
    if architecture.task is LANGUAGE:
        return None
    targets, shape = as_arrays(held_out)[1], architecture.outputs(2).shape[1:]
    losses_of, means = jax.jit(architecture.losses_of), []
    for constant in _constants(targets, math.prod(shape)):
        outputs = np.broadcast_to(
            constant.astype(np.float32).reshape(shape), (len(targets), *shape)
        )
        means.append(np.mean(np.asarray(losses_of(outputs, targets), np.float64)))
    lowest = min(filter(math.isfinite, means), default=None)
    return None if lowest is None else float(lowest) * architecture.example.loss_unit


def beats_constant(loss: float, constant: float) -> bool:
    """By more than 1%, which a model that ignores its inputs may reach by chance."""
    return loss < constant - MARGIN * abs(constant)


def _constants(targets: np.ndarray, outputs: int) -> list[np.ndarray]:
    size = targets[0].size
    if size == outputs:
        return [np.zeros(outputs), targets.mean(0, np.float64), np.median(targets, axis=0)]
    if size == 1 and targets.dtype.kind == "i":
        shares = np.bincount(targets.ravel(), minlength=outputs) / len(targets)
        return [np.log(np.maximum(shares, 1e-30))]
    return [np.zeros(outputs)]
