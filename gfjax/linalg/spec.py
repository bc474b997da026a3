"""The static and the run-time description of one product."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from gfjax.adders.adder import Adder
from gfjax.policy.carriers import Carriers
from gfjax.policy.rounders import Reuse, Rounders
from gfjax.rounding.binding import ArrayFunction
from gfjax.rounding.blocks import Axes
from gfjax.rounding.primitives import map_examples
from gfjax.rounding.rounder import Rounder

Labels = tuple[int, ...]
Shape = tuple[int, ...]


class OwnPrecision(NamedTuple):
    """That of the backward matmul which gives one operand's gradient."""

    cotangent: Rounder | None
    other: Rounder | None
    adder: Adder | None
    result: Rounder | None


class DotRounders(NamedTuple):
    lhs: Rounder | None = None
    rhs: Rounder | None = None
    cotangent: Rounder | None = None
    adder: Adder | None = None
    carriers: Carriers | None = None
    reuse: Reuse | None = None
    lhs_grad: OwnPrecision | None = None
    rhs_grad: OwnPrecision | None = None
    initial: jax.Array | None = None  # the adder's first total; see `dot_from`

    @staticmethod
    def of(rounders: Rounders, left: str = "activations", right: str = "weights") -> "DotRounders":
        """For operands that take these roles."""

        def adder(of: Rounders) -> Adder | None:
            return of.accumulator and of.accumulator.between(left, right)

        def gradient(role: str, other: str) -> OwnPrecision | None:
            own = rounders.weight_grad if role == "weights" else rounders.input_grad
            if own is None:
                return None
            return OwnPrecision(own.gradients, getattr(own, other), adder(own), own.outputs)

        operands = getattr(rounders, left, None), getattr(rounders, right, None)
        forward = DotRounders(*operands, rounders.gradients, adder(rounders), rounders.carriers)
        if {left, right} - {"activations", "weights"}:  # it is part of a custom derivative rule
            return forward
        return forward._replace(
            reuse=rounders.reuse, lhs_grad=gradient(left, right), rhs_grad=gradient(right, left)
        )

    @property
    def grads(self) -> tuple[OwnPrecision | None, OwnPrecision | None]:
        return self.lhs_grad, self.rhs_grad


@dataclasses.dataclass(frozen=True)
class Dot:
    """Axes are labelled as in `einsum`, each in two places or three.

    Negative labels come from `vmap`. They lead each array, the outermost first.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    ones: bool = False  # the right operand is all ones: this is a sum, or a broadcast
    tangent: bool = False  # forward mode does not model the hardware, so the adder waits
    rounders: Any = None  # the tree structure of the DotRounders, whose leaves are operands
    mapped_rounders: Labels = ()  # the vmap labels that those leaves have too
    out_sharding: NamedSharding | None = None

    @property
    def hashed_as(self) -> tuple[object, ...]:
        """In the run id of a model that holds it. Stored ids have a last field that is False."""
        return *(getattr(self, each.name) for each in dataclasses.fields(self)), False

    def labels(self, side: int) -> Labels:
        return self.rhs if side else self.lhs

    @property
    def summed(self) -> Labels:
        """In the order in which their terms are taken."""
        return tuple(label for label in self.lhs if label not in self.out)

    def shape(self, labels: Iterable[int], lhs: Shape, rhs: Shape) -> Shape:
        """The lengths of these axes, for operands of these shapes."""
        lengths = dict(zip(self.lhs + self.rhs, lhs + rhs, strict=True))
        return tuple(lengths[label] for label in labels)

    def sizes(self, lhs: Shape, rhs: Shape) -> tuple[int, ...]:
        """(batch, rows, summed, columns), for operands of these shapes."""
        left, right, out = set(self.lhs), set(self.rhs), set(self.out)
        groups = (left & right & out, left - right, left - out, right - left)
        return tuple(math.prod(self.shape(group, lhs, rhs)) for group in groups)

    def axes(self, side: int, labels: Labels | None = None) -> Axes:
        """An operand's scale blocks run along the summed axes, and tiles across its own."""
        labels = self.labels(side) if labels is None else labels
        own = [i for i, label in enumerate(labels) if label not in self.labels(1 - side)]
        return Axes(tuple(map(labels.index, self.summed)), tuple(own))

    def per_example(
        self, function: ArrayFunction, side: int, arrays: tuple[jax.Array, ...], rounder: Rounder
    ) -> jax.Array:
        """Applies `function(*arrays, rounder, axes)` to each example of an operand, as if alone.

        Examples that the product sums over are not set apart: they are one batch.
        """
        labels = self.labels(side)
        apart = [label for label in labels if label < 0 and label in self.out]
        axes = self.axes(side, tuple(label for label in labels if label not in apart))
        places, front = [labels.index(label) for label in apart], range(len(apart))
        own_rounder = tuple(label in self.mapped_rounders for label in apart)
        mapped = map_examples(lambda *given: function(*given, axes), own_rounder, len(arrays))
        result = mapped(*(jnp.moveaxis(x, places, front) for x in arrays), rounder)
        return jnp.moveaxis(result, front, places)
