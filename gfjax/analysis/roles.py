"""A role as an analysis names it: one role, a shorthand, or several with commas between."""

from collections.abc import Iterable
from typing import Any

from gfjax.policy import Accumulator, Precision
from gfjax.policy.cost import Work
from gfjax.policy.precision import SHORTHANDS
from gfjax.rounding.quantizer import Quantizer, to_nearest

# A format. For the role `accumulator`, also an adder, or an adder with its operands' formats.
Candidate = Quantizer | Accumulator | Precision


def roles_in(role: str) -> set[str]:
    return set(SHORTHANDS.get(role) or role.split(","))


def has_role(works: Iterable[Work], role: str) -> bool:
    """Whether a layer with these matmuls has one that the role can act on."""
    return any(role not in ("weights", "activations") or role in (w.left, w.right) for w in works)


def without_gptq(candidate: Candidate) -> Candidate:
    """Rounded to nearest instead."""
    if not isinstance(candidate, Quantizer) or candidate.rounding != "gptq":
        return candidate
    return to_nearest(candidate)


def precision_of(role: str, candidate: Candidate) -> Precision:
    given: dict[str, Any] = dict.fromkeys(role.split(","), candidate)
    if given.keys() == {"weights", "embeddings"}:  # a look-up has no inputs for GPTQ to go by
        given["embeddings"] = without_gptq(candidate)
    return candidate if isinstance(candidate, Precision) else Precision(**given)
