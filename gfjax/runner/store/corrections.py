"""Corrections that changed the bits of some runs only. Their names enter the ids of just those.

A name is part of stored ids, so it never changes. It also tells the user why a run is repeated.
"""

from collections.abc import Callable, Iterable

from jax.extend.core import JaxprEqn

from gfjax.formats.integer import UnsignedInteger
from gfjax.optim.resolved import Resolved
from gfjax.policy import Precision
from gfjax.runner.model.architecture import DecoderArchitecture, FactoryArchitecture
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.learned import LEARNED_ROLES, learned_at
from gfjax.runner.model.task import REGRESS
from gfjax.transform.complex_products import COMPLEX_PRODUCTS
from gfjax.transform.jaxprs import is_complex


def _precisions(arm: Resolved, layers: Iterable[str]) -> list[Precision]:
    given = {precision for layer in layers for precision in arm.plan.layers[layer]}
    return [Precision(**precision.changes) for precision in given]


def _is_decoder(arm: Resolved) -> bool:
    return isinstance(arm, Arm) and isinstance(arm.architecture, DecoderArchitecture)


def _equations(arm: Resolved) -> list[JaxprEqn]:
    """Those of a factory's model."""
    if isinstance(arm, Arm) and isinstance(arm.architecture, FactoryArchitecture):
        return arm.architecture.equations
    return []


def _sums_anew(arm: Resolved) -> bool:
    """A decoder had only one sum that the accumulator missed: the gradient of a look-up."""
    layers, evidence = list(arm.plan.layers), arm.plan.evidence
    if evidence and _is_decoder(arm):
        layers = [layer for layer in layers if "embeddings" in evidence.roles[layer]]
    return any(p.accumulator and p.accumulator.sums_reductions for p in _precisions(arm, layers))


def _rounds_constants(arm: Resolved) -> bool:
    """A decoder's layers leave their constants in float32, but for the mask of a softmax."""
    layers = list(arm.plan.layers)
    if _is_decoder(arm):
        layers = [layer for layer in layers if layer.endswith(".softmax")]
    return any(precision.arithmetic for precision in _precisions(arm, layers))


def _learns_unsigned_scale(arm: Resolved) -> bool:
    operands = (q for p in _precisions(arm, arm.plan.layers) for q in (p.weights, p.activations))
    learned = (q for q in operands if q and q.scale and q.scale.is_learned)
    return any(isinstance(q.format, UnsignedInteger) for q in learned)


def _learns_two_ranges(arm: Resolved) -> bool:
    if not isinstance(arm, Arm):
        return False
    places = (place for start in arm.plan.starts for place in learned_at(arm.plan, start))
    return any(operand not in LEARNED_ROLES for _, operand in places)


def _has_ragged_dot(arm: Resolved) -> bool:
    """Under any policy, since even float32's sums take another order."""
    return any(eqn.primitive.name == "ragged_dot_general" for eqn in _equations(arm))


def _has_complex_product(arm: Resolved) -> bool:
    products = (eqn for eqn in _equations(arm) if eqn.primitive.name in COMPLEX_PRODUCTS)
    return any(is_complex(eqn.outvars[0].aval) for eqn in products)


def _standardises_anew(experiment: Experiment) -> bool:
    """Images keep their one mean, which came from the training rows if `x_val` was given."""
    if experiment.arrays is None or experiment.origin.is_factory:
        return False
    return len(experiment.example.inputs.shape) == 1 or not experiment.arrays.has_own_split


_OF_ARMS: dict[str, Callable[[Resolved], bool]] = {
    "`accumulator` acts in every sum": _sums_anew,
    "`arithmetic` rounds operations on constants": _rounds_constants,
    "a learned scale of uintN has a zero point": _learns_unsigned_scale,
    "each operand of a matmul learns its own range": _learns_two_ranges,
    "each expert of a ragged dot is a matmul of its own": _has_ragged_dot,
    "a complex matmul is rounded as a real one": _has_complex_product,
}
_OF_EXPERIMENTS: dict[str, Callable[[Experiment], bool]] = {
    "targets are standardised": lambda experiment: experiment.task is REGRESS,
    "inputs are standardised by the training rows": _standardises_anew,
}


def arm_corrections(arm: Resolved) -> list[str]:
    """They bear on its probes too."""
    return [name for name, applies in _OF_ARMS.items() if applies(arm)]


def corrections_by_arm(experiment: Experiment) -> dict[str, list[str]]:
    shared = experiment_corrections(experiment)
    return {name: shared + arm_corrections(arm) for name, arm in experiment.arms.items()}


def experiment_corrections(experiment: Experiment) -> list[str]:
    return [name for name, applies in _OF_EXPERIMENTS.items() if applies(experiment)]
