"""Corrections that changed the bits of some runs only. Their names enter the ids of just those.

A name is part of stored ids, so it never changes. It also tells the user why a run is repeated.
"""

from collections.abc import Callable

from gfjax.formats.integer import UnsignedInteger
from gfjax.policy import Precision
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.task import REGRESS


def _sums_reductions(precision: Precision) -> bool:
    return precision.accumulator is not None and precision.accumulator.sums_reductions


def _learns_unsigned_scale(precision: Precision) -> bool:
    operands = filter(None, (precision.weights, precision.activations))
    return any(
        isinstance(q.format, UnsignedInteger) and q.scale and q.scale.is_learned for q in operands
    )


def _standardises_anew(experiment: Experiment) -> bool:
    """Images keep their one mean, which came from the training rows if `x_val` was given."""
    if experiment.arrays is None or experiment.origin.is_factory:
        return False
    return len(experiment.example.inputs.shape) == 1 or not experiment.arrays.has_own_split


_OF_PRECISIONS: dict[str, Callable[[Precision], bool]] = {
    "`accumulator` acts in every sum": _sums_reductions,
    "`arithmetic` rounds operations on constants": lambda p: p.arithmetic is not None,
    "a learned scale of uintN has a zero point": _learns_unsigned_scale,
}
_OF_EXPERIMENTS: dict[str, Callable[[Experiment], bool]] = {
    "targets are standardised": lambda experiment: experiment.task is REGRESS,
    "inputs are standardised by the training rows": _standardises_anew,
}


def arm_corrections(arm: Arm) -> list[str]:
    """They bear on its probes too."""
    given = {precision for row in arm.plan.layers.values() for precision in row}
    acting = [Precision(**precision.changes) for precision in given]
    return [name for name, applies in _OF_PRECISIONS.items() if any(map(applies, acting))]


def corrections_by_arm(experiment: Experiment) -> dict[str, list[str]]:
    shared = experiment_corrections(experiment)
    return {name: shared + arm_corrections(arm) for name, arm in experiment.arms.items()}


def experiment_corrections(experiment: Experiment) -> list[str]:
    return [name for name, applies in _OF_EXPERIMENTS.items() if applies(experiment)]
