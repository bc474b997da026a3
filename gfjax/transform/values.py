"""What the transform knows about each value: where it comes from, and which entries are masked."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.rounding.blocks import Axes
from gfjax.transform.jaxprs import dtype_of, is_inexact

Address = tuple[int, ...]  # an equation's number in each jaxpr on the way to it
Arrays = list[jax.Array]
CLOSED_OVER = -2


class Kind(enum.IntEnum):
    """What a value is to the model. A result has the last kind that is among its operands.

    An embedding and a chosen expert are both a weight's elements, picked by data. So the two kinds
    between weights and activations wait for a matmul, where the other operand tells them apart.
    """

    CONSTANT = enum.auto()
    POSITION = enum.auto()  # computed from integer or boolean inputs
    WEIGHT = enum.auto()
    MASKED = enum.auto()  # a whole matrix of weights that data has picked, masked or scaled
    LOOKED_UP = enum.auto()  # rows of weights that data has picked, or spread over examples
    ACTIVATION = enum.auto()
    TANGENT = enum.auto()  # these two arise in custom derivative rules
    COTANGENT = enum.auto()

    @property
    def from_weights(self) -> bool:
        return Kind.WEIGHT <= self <= Kind.LOOKED_UP


class Origin(NamedTuple):
    kind: Kind
    # The number of its weight. For other kinds, that of the one input that it is made from, with
    # no matmul on the way; or CLOSED_OVER.
    leaf: int = -1
    row: int | None = None  # the place that it was cut from, if the leaf stacks layers
    loops: tuple[Address, ...] = ()  # the scans with whose iteration it changes
    # For each of its axes, the leaf's that it is: None if unknown, and ~axis if reversed.
    axes: tuple[int | None, ...] = ()
    stack_axis: int | None = 0  # the leaf's axis that `row` and `loops` run along, as in `axes`
    is_whole: bool = False  # it is the leaf, or one layer of it, with no value changed
    is_spread: bool = False  # a broadcast has repeated its elements
    is_mask: bool = False  # booleans, converted to numbers
    lookups: frozenset[Address] = frozenset()  # where data picked the weights that it comes from
    factors: str = ""  # for an elementwise product that a sum would make a matmul: of what
    # In a dry run, the operations on constants and positions that have given these floats.
    steps: frozenset[Address] = frozenset()

    def in_leaf(self, axes: Axes) -> Axes | None:
        """These axes of the value as the leaf's own, if it is the leaf, whole and unchanged."""
        if not self.is_whole or None in self.axes:
            return None
        return Axes(*(tuple(self.axes[i] for i in each) for each in axes))  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Value:
    array: jax.Array
    origin: Origin = dataclasses.field(metadata={"static": True})
    masked: jax.Array | None = None  # True where an attention mask has put a huge negative number

    @property
    def kind(self) -> Kind:
        return self.origin.kind

    @property
    def is_data(self) -> bool:
        """Whether it is a floating-point value that depends on more than positions."""
        return self.kind > Kind.POSITION and is_inexact(self.array)


def arrays(values: Sequence[Value]) -> Arrays:
    return [value.array for value in values]


def tagged(results: Sequence[jax.Array], origins: Sequence[Origin]) -> list[Value]:
    return [Value(x, origin) for x, origin in zip(results, origins, strict=True)]


def origin_of_input(x: object, leaf: int) -> Origin:
    return Origin(Kind.ACTIVATION, leaf) if is_inexact(x) else Origin(Kind.POSITION)


def origin_of_constant(x: jax.Array) -> Origin:
    """For what a function closes over. A row of integers may be tokens."""
    if isinstance(x, jax.core.Tracer) or (jnp.issubdtype(dtype_of(x), jnp.integer) and np.ndim(x)):
        return origin_of_input(x, CLOSED_OVER)
    return Origin(Kind.CONSTANT, CLOSED_OVER if np.ndim(x) > 1 else -1)
