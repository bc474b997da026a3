"""`Adder`: an accumulator compiled to a choice of program and run-time descriptors."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.alignment import Alignment, alignment_of
from gfjax.errors import GfjaxError
from gfjax.rounding.bits import Int32
from gfjax.rounding.grid import Kernel, kernel_of, suits_magic
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Ints, Rounder, choose_among

OPERANDS = ("weights", "activations", "gradients")
Roles = tuple[str, str]  # of a matmul's operands
NO_ROLES = ("", "")  # nothing rounds the terms of a reduction

# How a run of terms joins the total. `linalg.arithmetic.JOINS` has the function for each.
Join = Literal["term_by_term", "partial_sum"]


class Register(NamedTuple):
    """How one of an adder's values is rounded."""

    kernel: Kernel
    # What may stand in for exact integer arithmetic, on operands that are narrow and of moderate
    # size. `native`: float32's own rounding. `magic`: adding and subtracting a large constant.
    # `odd`: the kernel, after rounding to odd in float32.
    shortcut: str | None
    # The addend has this format too, so that rounding first to float32 does no harm.
    double_rounding_safe: bool


class Scheme(NamedTuple):
    """What about an accumulator selects a program."""

    join: Join
    chunk: int  # the number of terms in a run
    total: Register
    inner: Register
    product: Register | None

    @property
    def registers(self) -> tuple[Register | None, ...]:
        return self.total, self.inner, self.product


def _compile_register(quantizer: Quantizer, addend: Quantizer | None) -> Register:
    fmt, kernel, shortcut = quantizer.format, kernel_of(quantizer), None
    ordinary = 1 <= fmt.man_bits <= 21 and not kernel.needs_subnormal_path
    if quantizer == FLOAT32:
        shortcut = "native"
    elif ordinary and kernel.mode not in ("stochastic", "down"):
        shortcut = "magic" if suits_magic(quantizer) else "odd"
    alike = addend is not None and addend.format == fmt
    return Register(kernel, shortcut, shortcut == "magic" and alike and fmt.man_bits <= 10)


def _scheme(accumulator: Accumulator) -> Scheme:
    chunk, inner, product = accumulator.chunk, accumulator.inner, accumulator.product
    return Scheme(
        "partial_sum" if chunk > 1 else "term_by_term",
        chunk,
        _compile_register(accumulator.format, inner if chunk > 1 else product),
        _compile_register(inner, product),
        _compile_register(product, None) if product else None,
    )


class Alignments(NamedTuple):
    """An aligned accumulator in one layer, for each pair of roles that could meet in a matmul.

    A pair that cannot work has the reason, which is raised only if the two do meet.
    """

    by_roles: tuple[tuple[Roles, Alignment | str], ...]
    chip: bool

    @staticmethod
    def of(accumulator: Accumulator, operands: Mapping[str, Quantizer]) -> "Alignments":
        formats = {**operands, "": FLOAT32}

        def resolve(roles: Roles) -> Alignment | str:
            try:
                return alignment_of(accumulator, formats[roles[0]], formats[roles[1]])
            except GfjaxError as refusal:
                return f"{' @ '.join(role or 'fp32' for role in roles)}: {refusal}"

        pairs = itertools.product(formats, formats)
        return Alignments(tuple((p, resolve(p)) for p in pairs), accumulator.chip is not None)

    def between(self, roles: Roles) -> Alignment:
        left, right = (role if role in OPERANDS else "" for role in roles)
        if isinstance(found := dict(self.by_roles)[left, right], str):
            raise GfjaxError(found)
        return found

    def without_weights(self) -> "Alignments":
        table = dict(self.by_roles)

        def like(role: str) -> str:
            return "activations" if role == "weights" else role

        return self._replace(by_roles=tuple((p, table[like(p[0]), like(p[1])]) for p in table))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adder:
    """A pytree, like a `Rounder`. A scheme of None stands for the device's own float32 sum."""

    total: Rounder
    inner: Rounder
    product: Rounder
    choice: Ints
    schemes: tuple[Scheme | Alignments | None, ...] = dataclasses.field(metadata={"static": True})
    roles: Roles = dataclasses.field(default=NO_ROLES, metadata={"static": True})

    @staticmethod
    def of(accumulator: Accumulator | None, operands: Mapping[str, Quantizer]) -> "Adder":
        """For a layer whose operands have these formats, by role."""
        parts = (getattr(accumulator, name, None) for name in ("format", "inner", "product"))
        total, inner, product = (Rounder.of(part or FLOAT32) for part in parts)
        scheme: Scheme | Alignments | None = None
        if accumulator:
            aligned = accumulator.aligned
            scheme = Alignments.of(accumulator, operands) if aligned else _scheme(accumulator)
        return Adder(total, inner, product, np.zeros((), np.int32), (scheme,))

    @staticmethod
    def choose(adders: Sequence["Adder"], index: Int32) -> "Adder":
        """`adders[index]`, where the index may be traced."""
        schemes, choice = choose_among([(adder.schemes, adder.choice) for adder in adders], index)
        total, inner, product = (
            Rounder.choose([getattr(adder, name) for adder in adders], index)
            for name in ("total", "inner", "product")
        )
        return Adder(total, inner, product, choice, schemes)

    def between(self, left: str, right: str) -> "Adder":
        """For the matmul whose operands take these roles."""
        return dataclasses.replace(self, roles=(left, right))

    def transposed(self, side: int) -> "Adder":
        """For the backward matmul that gives this operand's gradient."""
        return self if self.roles == NO_ROLES else self.between("gradients", self.roles[1 - side])

    def resolved(self) -> list[Scheme | Alignment | None]:
        """This matmul's scheme, for each choice. It refuses operands that one cannot take."""
        return [s.between(self.roles) if isinstance(s, Alignments) else s for s in self.schemes]

    def without_weights(self) -> "Adder":
        """For a layer in which an activation stands in the weight's place."""
        schemes = (s.without_weights() if isinstance(s, Alignments) else s for s in self.schemes)
        return dataclasses.replace(self, schemes=tuple(schemes))

    def for_reductions(self) -> "Adder | None":
        """For sums that are no matmul, which a chip leaves in float32."""
        schemes = tuple(None if isinstance(s, Alignments) and s.chip else s for s in self.schemes)
        return dataclasses.replace(self, schemes=schemes) if any(schemes) else None
