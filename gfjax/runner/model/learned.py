"""Which formats an arm learns, and the ordinary policy that they come to."""

import glob
import itertools
from collections.abc import Mapping

import numpy as np

from gfjax.analysis.roles import precision_of
from gfjax.policy import Plan, Policy, Precision, Rule
from gfjax.policy.paths import lineage
from gfjax.rounding.learned import LearnedFormat
from gfjax.rounding.quantizer import FLOAT32, Quantizer

Place = tuple[str, str]  # a layer, and a role or the `right_of` one
Numbers = tuple[float, ...]  # the largest value, the mantissa bits, and any zero point
LEARNED_ROLES = ("weights", "activations")
_RIGHT = "right_"


def right_of(role: str) -> str:
    """Where both operands of a matmul have one role, the right one learns a range of its own."""
    return _RIGHT + role


def role_of(operand: str) -> str:
    return operand.removeprefix(_RIGHT)


def _is_learned(quantizer: object) -> bool:
    return isinstance(quantizer, Quantizer) and bool(quantizer.scale and quantizer.scale.is_learned)


def places(plan: Plan) -> list[Place]:
    """Every operand of a role that is ever learned, so that all blocks have the same."""
    assert plan.evidence is not None
    rules = plan.policy.rules
    roles = [r for r in LEARNED_ROLES if any(_is_learned(getattr(x.precision, r)) for x in rules)]
    found = []
    for layer, role in itertools.product(plan.layers, roles):
        if role in plan.evidence.roles[layer]:
            found.append((layer, role))
        if any(work.left == work.right == role for work in plan.evidence.workload.get(layer, ())):
            found.append((layer, right_of(role)))
    return found


def has_zero_points(plan: Plan) -> bool:
    quantizers = (q for rule in plan.policy.rules for q in rule.precision.roles.values())
    return any(_is_learned(q) and q.format.has_zero_point for q in quantizers)


def learned_at(plan: Plan, time: float) -> dict[Place, Quantizer]:
    phase = plan.phase(time)
    found = {
        (layer, operand): getattr(plan.layers[layer][phase], role_of(operand))
        for layer, operand in places(plan)
    }
    return {place: quantizer for place, quantizer in found.items() if _is_learned(quantizer)}


def learned_bits(quantizer: Quantizer) -> int | None:
    """The bits whose split is learned. None where only the scale is."""
    return quantizer.learnable.bits if quantizer.learnable else None


def settled(quantizer: Quantizer, largest: float, man_bits: float, zero: float = 0) -> Quantizer:
    """The ordinary quantizer that rounds as a learned one does with these numbers."""
    if (bits := learned_bits(quantizer)) is None:
        scale = np.float32(largest) / np.float32(quantizer.format.largest)
        return Quantizer(quantizer, scale=scale, zero=zero)
    format = LearnedFormat(bits - 1 - round(man_bits), round(man_bits), largest)
    return Quantizer(format, rounding=quantizer.rounding, random_bits=quantizer.random_bits)


def final_policy(plan: Plan, numbers: Mapping[Place, Numbers]) -> Policy:
    """The rules in force at the end, for all times, with what was learned in place of `learned`."""
    rules = []
    for rule in plan.policy.rules:
        kept = {k: v for k, v in rule.precision.settings.items() if not _is_learned(v)}
        if kept and rule.time[1] == 1:
            own = Precision(**kept)
            rules.append(Rule(rule.layers, own, depth=rule.depth, optional=rule.optional))
    learned = learned_at(plan, 1.0)
    # A glob covers a layer's descendants too, so those follow with rules of their own.
    for layer, role in sorted(places(plan), key=lambda place: place[0].count(".")):
        if role in LEARNED_ROLES and any((name, role) in learned for name in lineage(layer)):
            quantizer = getattr(plan.layers[layer][-1], role) or FLOAT32
            if (layer, role) in learned:
                quantizer = settled(quantizer, *numbers[layer, role])
            if (right := (layer, right_of(role))) in learned and right in numbers:
                quantizer = quantizer.with_right(settled(learned[right], *numbers[right]))
            rules.append(Rule(glob.escape(layer) or "*", precision_of(role, quantizer)))
    return Policy(*rules)
