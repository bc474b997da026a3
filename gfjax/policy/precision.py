"""`Precision`: how one layer computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gfjax.errors import located
from gfjax.rounding import Quantizer, QuantizerLike, Rounder, as_quantizer
from gfjax.rounding.quantizer import FLOAT32


class Rounders(NamedTuple):
    """A precision as run-time data: a pytree with a `Rounder`, or None, for each role."""

    weights: Rounder | None = None
    activations: Rounder | None = None
    gradients: Rounder | None = None
    outputs: Rounder | None = None

    def without_weights(self) -> "Rounders":
        """For a product of two activations."""
        return self._replace(weights=self.activations and self.activations.fork(3))


ROLES = Rounders._fields
# The wider shorthand comes first, so that the narrower one overrides it.
SHORTHANDS = {
    "compute": ("weights", "activations", "gradients", "outputs"),
    "matmul": ("weights", "activations", "gradients"),
}


@dataclass(frozen=True, init=False)
class Precision:
    """The format of each role in a layer. An unset role stays float32.

    Args:
        compute: Shorthand for all four roles.
        matmul: Shorthand for `weights`, `activations` and `gradients`. It beats `compute`, and
            a named role beats both.
        weights: A matmul's parameter operand.
        activations: A matmul's other operands, both of them in attention.
        gradients: The cotangent operand of the two backward matmuls.
        outputs: The layer's result, and the cotangent that comes back to it.

    >>> print(gf.Precision(matmul="e4m3", gradients="e5m2"))
    weights=e4m3, activations=e4m3, gradients=e5m2
    """

    weights: Quantizer | None
    activations: Quantizer | None
    gradients: Quantizer | None
    outputs: Quantizer | None

    def __init__(
        self,
        compute: QuantizerLike | None = None,
        *,
        matmul: QuantizerLike | None = None,
        weights: QuantizerLike | None = None,
        activations: QuantizerLike | None = None,
        gradients: QuantizerLike | None = None,
        outputs: QuantizerLike | None = None,
    ) -> None:
        given = {
            "compute": compute,
            "matmul": matmul,
            "weights": weights,
            "activations": activations,
            "gradients": gradients,
            "outputs": outputs,
        }
        vars(self).update(dict.fromkeys(ROLES))
        for name, value in given.items():
            if value is not None:
                with located(name):
                    quantizer = as_quantizer(value)
                vars(self).update(dict.fromkeys(SHORTHANDS.get(name, (name,)), quantizer))

    @property
    def roles(self) -> dict[str, Any]:
        """The roles that are set."""
        return {role: value for role in ROLES if (value := getattr(self, role)) is not None}

    def __str__(self) -> str:
        names = {role: str(value) for role, value in self.roles.items()}
        for shorthand, roles in SHORTHANDS.items():
            if len(shared := {names.get(role) for role in roles}) == 1 and None not in shared:
                names = {shorthand: names[roles[0]]} | {
                    role: name for role, name in names.items() if role not in roles
                }
        if list(names) == ["compute"]:
            return names["compute"]
        return ", ".join(f"{role}={name}" for role, name in names.items()) or "fp32"


PrecisionLike = Precision | QuantizerLike


def as_precision(precision: PrecisionLike | None) -> Precision:
    """A bare format means `compute`."""
    if isinstance(precision, Precision):
        return precision
    return Precision(None if precision is None else as_quantizer(precision))


def rounders_of(precision: Precision) -> Rounders:
    """The rounders for a precision that is fixed in the program. Unset roles cost nothing."""
    return Rounders(**{role: Rounder.of(value) for role, value in precision.roles.items()})


def choose_rounders(precisions: Sequence[Precision], index: Any) -> Rounders:
    """The rounders for `precisions[index]`, as data. The index may be traced.

    An unset role rounds to float32, so that all formats share one program.
    """
    return Rounders(
        *(
            Rounder.choose([getattr(precision, role) or FLOAT32 for precision in precisions], index)
            for role in ROLES
        )
    )
