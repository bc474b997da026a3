"""`Model`: what every analysis takes, whether `gf.nn` layers or the interpreter do the rounding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax

from gfjax.policy import Plan, Policy, Precision, Rounders
from gfjax.policy.cost import Work
from gfjax.policy.evidence import PASSES, Evidence, Purpose
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder

# A `gf.nn` layer runs its matmul in `jax.named_scope(MARK + name)`, so that a trace gives it the
# name that the layer has. The name OWNER is for a layer that uses its own weight again.
MARK, OWNER = "gfjax_layer_", "owner"
PATH_MARK = "gfjax_path_"


def named_layer(path: str) -> AbstractContextManager[None]:
    """In here, a matmul with a weight is the layer `path`, whatever the weight's own path."""
    return jax.named_scope(PATH_MARK + path.encode().hex())


class Matrices(NamedTuple):
    """A product with a weight, as a matmul for each expert or group of channels."""

    inputs: jax.Array  # [groups, rows, summed]
    weights: jax.Array  # [groups, summed, columns]
    sizes: jax.Array | None = None  # in a ragged dot, the groups take so many rows of one input
    window: int = 1  # a convolution sums over so many places, and in each over its channels


class Multiply(Protocol):
    """A product, apart from its operands. Equal products compare equal."""

    def __call__(self, rounders: Rounders, /, *operands: jax.Array) -> jax.Array: ...

    def matrices(self, *operands: jax.Array) -> Matrices | None:
        """None, unless it applies one weight to data."""


class ObservedProduct(NamedTuple):
    """A matmul that has just run, with the means to run it again under other rounders."""

    result: jax.Array
    operands: tuple[jax.Array, ...]
    multiply: Multiply
    features: tuple[tuple[int, ...], ...]  # the result's feature axes, in each way to read it
    work: Work
    weight: str | None = None  # the path of the parameter that its weight comes from
    is_picked: bool = False  # data has chosen that weight, as one of several experts
    own_noise: Callable[[Rounders], Rounders] = lambda rounders: rounders


# It takes the layers that a matmul stands for, and the index of the one that is running, which a
# scan traces. What it returns takes the result's place.
Observer = Callable[[Sequence[str], int | jax.Array, ObservedProduct], jax.Array]


class Model(Protocol):
    """One call of a model, with its layers named."""

    @property
    def evidence(self) -> Evidence:
        """Its layers and parameters, and what each gives a policy to round."""

    def plan(self, policy: Policy, purpose: Purpose = PASSES) -> Plan: ...

    def run(
        self,
        rounders: Mapping[str, Rounders],
        *,
        update: bool = True,
        observer: Observer | None = None,
    ) -> Any:
        """The result under these rounders, which are seeded.

        With `update`, a module takes the call's new state. An `observer` is shown each matmul.
        """


def stateful_rounders(precisions: Iterable[Precision]) -> list[Rounder]:
    """Those with a delayed or a learned scale, which only a training loop can serve."""
    settings = {value for precision in set(precisions) for value in precision.settings.values()}
    scales = {each: each.scale for each in settings if isinstance(each, Quantizer) and each.scale}
    return [Rounder.of(q) for q, scale in scales.items() if scale.history or scale.is_learned]
