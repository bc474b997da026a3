"""`Rounders`: a layer's precision as run-time data."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gfjax.adders.adder import Adder
from gfjax.errors import GfjaxError, warn_of
from gfjax.policy.carriers import Carriers
from gfjax.policy.evidence import acting_roles, requests
from gfjax.policy.precision import (
    BACKWARD_MATMULS,
    ROLES,
    SHORTHANDS,
    STORED,
    Precision,
    PrecisionLike,
    as_precision,
)
from gfjax.policy.smoothing import Smoother
from gfjax.rounding.bits import Int32
from gfjax.rounding.quantizer import FLOAT32
from gfjax.rounding.rounder import (
    Ints,
    Rounder,
    choose_among,
    map_rounders,
    refuse_stateful,
    with_key,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reuse:
    """Whether backward matmuls take the forward's rounded operands, as a pytree."""

    choice: Ints
    options: tuple[bool, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(reuses: bool) -> "Reuse":
        return Reuse(np.zeros((), np.int32), (reuses,))

    @staticmethod
    def choose(flags: Sequence["Reuse"], index: Int32) -> "Reuse":
        options, choice = choose_among([(each.options, each.choice) for each in flags], index)
        return Reuse(choice, options)

    def split(self, rounder: Rounder) -> tuple[Rounder, Rounder | None]:
        """What rounds an operand once for all three matmuls, and what rounds it in each."""
        if all(self.options):
            return rounder, None
        plain = Rounder.of(FLOAT32)
        choice = jnp.asarray(self.choice)
        once = Rounder.choose([rounder if flag else plain for flag in self.options], choice)
        each = Rounder.choose([plain if flag else rounder for flag in self.options], choice)
        return once, each


_KEPT_AS_FLOAT32 = (*SHORTHANDS["compute"], "accumulator")  # so that formats share a program
_UNSET: dict[str, Any] = {
    "accumulator": Adder.of(None, {}),
    "carriers": Carriers.of(Precision()),
    "reuse": Reuse.of(False),
    "smooth": Smoother(np.ones((), np.float32)),
}


class Rounders(NamedTuple):
    """A pytree with an entry for each role that acts during a pass. None costs nothing."""

    weights: Rounder | None = None
    activations: Rounder | None = None
    gradients: Rounder | None = None
    outputs: Rounder | None = None
    arithmetic: Rounder | None = None
    accumulator: Adder | None = None
    carriers: Carriers | None = None
    keys: Rounder | None = None
    values: Rounder | None = None
    residual: Rounder | None = None
    reuse: Reuse | None = None
    input_grad: "Rounders | None" = None
    weight_grad: "Rounders | None" = None
    embeddings: Rounder | None = None
    smooth: Smoother | None = None

    @staticmethod
    def of(
        precision: Precision, *, shared: bool = False, reusing: Precision | None = None
    ) -> "Rounders":
        """With `shared`, unset `compute` roles round to float32, so all formats share a program.

        A backward matmul may be `reusing` the operands that a forward one has rounded.
        """
        precision.check_whole()
        precision = precision.keeping_scales_apart()
        roles: dict[str, Any] = dict.fromkeys(SHORTHANDS["compute"] if shared else (), FLOAT32)
        changes = precision.changes
        roles |= {k: v for k, v in precision.roles.items() if k in changes or k in _KEPT_AS_FLOAT32}
        made: dict[str, Any] = {
            role: Rounder.of(value)
            for role, value in roles.items()
            if role not in (*STORED, "accumulator")
        }
        if precision.accumulator:
            made["accumulator"] = Adder.of(precision.accumulator, precision.operands(reusing))
        forward = precision if "backward" in changes else None
        for name in changes.keys() & BACKWARD_MATMULS:
            made[name] = Rounders.of(changes[name], reusing=forward)
        made["smooth"] = Smoother.of(precision.smooth)
        reuse = Reuse.of(True) if "backward" in changes else None
        return Rounders(**made, carriers=Carriers.of(precision) or None, reuse=reuse)

    @staticmethod
    def choose(options: Sequence["Rounders"], index: Int32) -> "Rounders":
        """`options[index]`, where the index may be traced."""
        chosen: dict[str, Any] = {}
        for role, row in zip(Rounders._fields, zip(*options, strict=True), strict=True):
            if any(row):
                filled = [getattr(each, role) or each._in_place_of(role) for each in options]
                chosen[role] = type(filled[0]).choose(filled, index)
        return Rounders(**chosen)

    def _in_place_of(self, role: str) -> Any:
        """What a role that is not set comes to."""
        if role in BACKWARD_MATMULS:
            operands = (None, None) if self.reuse else (self.weights, self.activations)
            return Rounders(*operands, self.gradients, accumulator=self.accumulator)
        return (role == "residual" and self.outputs) or _UNSET.get(role, Rounder.of(FLOAT32))

    def without_weights(self) -> "Rounders":
        """For a product of two activations, whose backward matmuls both give input gradients."""
        return self._replace(
            weights=self.activations and self.activations.as_right(),
            accumulator=self.accumulator and self.accumulator.without_weights(),
            carriers=self.carriers and self.carriers.between("activations", "activations"),
            input_grad=self.input_grad and self.input_grad.without_weights(),
            weight_grad=self.input_grad,
            smooth=None,
        )

    @property
    def reductions(self) -> Adder | None:
        """The adder of the sums that are no matmul."""
        return self.accumulator and self.accumulator.for_reductions()

    def fold(self, number: ArrayLike) -> "Rounders":
        """The same precision for another use, with noise of its own."""
        return map_rounders(lambda rounder: rounder.fold(number), self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kinds:
    """One layer's rounders in each block of a stack. Blocks of one kind share their program."""

    options: tuple[Rounders, ...]  # for each kind, with a row for every block
    kind: Any  # each block's
    # The stack is scanned in spans: (first block, end, the kinds among them).
    spans: tuple[tuple[int, int, tuple[int, ...]], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @staticmethod
    def of(options: Sequence[Rounders], kinds: Sequence[int]) -> "Kinds":
        """Each run of one kind is a span, unless kinds alternate and there would be many.

        Within a span a conditional picks the kind, and XLA on a CPU runs that on one thread.
        """
        cuts = [i for i in range(1, len(kinds)) if kinds[i] != kinds[i - 1]]
        ends = [0, *(cuts if len(cuts) <= len(options) else ()), len(kinds)]
        spans = tuple((a, b, tuple(sorted({*kinds[a:b]}))) for a, b in itertools.pairwise(ends))
        return Kinds(tuple(options), np.array(kinds, np.int32), spans)


def for_one_call(
    precision: PrecisionLike | None, key: jax.Array | None, roles: Collection[str]
) -> Rounders:
    """The seeded rounders for a function that keeps no state, and has a use for these roles."""
    precision = as_precision(precision)
    if precision.roles and precision.roles.keys() <= set(STORED):
        raise GfjaxError(
            f"`{next(iter(precision.roles))}` is about stored values, and a function stores none; "
            "use gf.optim.simulate, or set `compute`"
        )
    roles = acting_roles(precision, roles)
    if (asked := requests(precision)) and not any(group & set(roles) for group in asked.values()):
        message = f"`{next(iter(asked))}` rounds nothing in this function, which has a use for "
        warn_of([message + ", ".join(role for role in ROLES if role in roles)])
    rounders = Rounders.of(precision)
    refuse_stateful(rounders, "a function")
    return with_key(rounders, key)
