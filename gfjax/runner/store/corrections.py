"""Corrections that changed the bits of some runs only. Their names enter the ids of just those.

A name is part of stored ids, so it never changes. It also tells the user why a run is repeated.
"""

from collections.abc import Iterable

from gfjax.formats.integer import UnsignedInteger
from gfjax.optim.resolved import Resolved
from gfjax.policy import Plan, Precision
from gfjax.runner.model.architecture import DecoderArchitecture, FactoryArchitecture
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.learned import LEARNED_ROLES, learned_at
from gfjax.runner.model.task import REGRESS
from gfjax.transform.complex_products import COMPLEX_PRODUCTS
from gfjax.transform.jaxprs import is_complex


def _precisions(plan: Plan, layers: Iterable[str]) -> list[Precision]:
    given = {precision for layer in layers for precision in plan.layers[layer]}
    return [Precision(**precision.changes) for precision in given]


def arm_corrections(arm: Resolved) -> list[str]:
    """They bear on its probes too."""
    plan, architecture = arm.plan, arm.architecture if isinstance(arm, Arm) else None
    with_sums = with_constants = everywhere = _precisions(plan, plan.layers)
    if isinstance(architecture, DecoderArchitecture) and plan.evidence:
        # A decoder had only one sum that the accumulator missed: the gradient of a look-up.
        lookups = [layer for layer in plan.layers if "embeddings" in plan.evidence.roles[layer]]
        with_sums = _precisions(plan, lookups)
        # Its layers leave their constants in float32, but for the mask of a softmax.
        softmaxes = [layer for layer in plan.layers if layer.endswith(".softmax")]
        with_constants = _precisions(plan, softmaxes)
    accumulators = [p.accumulator for p in with_sums if p.accumulator]
    operands = (q for p in everywhere for q in (p.weights, p.activations))
    learned = [q.format for q in operands if q and q.scale and q.scale.is_learned]
    unsigned = [format for format in learned if isinstance(format, UnsignedInteger)]
    starts = plan.starts if architecture else ()
    ranges = {operand for start in starts for _, operand in learned_at(plan, start)}
    # These count under any policy, since even float32's sums take another order.
    equations = architecture.equations if isinstance(architecture, FactoryArchitecture) else []
    primitives = {eqn.primitive.name for eqn in equations}
    products = [eqn.outvars[0].aval for eqn in equations if eqn.primitive.name in COMPLEX_PRODUCTS]
    applies = {
        "`accumulator` acts in every sum": any(each.sums_reductions for each in accumulators),
        "`arithmetic` rounds operations on constants": any(p.arithmetic for p in with_constants),
        "a learned scale of uintN has a zero point": bool(unsigned),
        "each operand of a matmul learns its own range": not ranges.issubset(LEARNED_ROLES),
        "each expert of a ragged dot is a matmul of its own": "ragged_dot_general" in primitives,
        "a complex matmul is rounded as a real one": any(map(is_complex, products)),
    }
    return [name for name in applies if applies[name]]


def corrections_by_arm(experiment: Experiment) -> dict[str, list[str]]:
    shared = experiment_corrections(experiment)
    return {name: shared + arm_corrections(arm) for name, arm in experiment.arms.items()}


def experiment_corrections(experiment: Experiment) -> list[str]:
    names = ["targets are standardised"] if experiment.task is REGRESS else []
    if experiment.arrays and not experiment.origin.is_factory:
        # Images keep their one mean, which came from the training rows if `x_val` was given.
        is_image = len(experiment.example.inputs.shape) != 1
        if not (is_image and experiment.arrays.has_own_split):
            names.append("inputs are standardised by the training rows")
    return names
