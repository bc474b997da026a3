"""`Adder`: a layer's accumulator compiled to a choice of program and run-time descriptors."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.integer import Peaks
from gfjax.adders.scheme import Registers, Scheme
from gfjax.errors import GfjaxError
from gfjax.rounding.bits import Int32
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Ints, Rounder, Tap, choose_among

OPERANDS = ("weights", "activations", "gradients")
Roles = tuple[str, str]  # of a matmul's operands
NO_ROLES = ("", "")  # nothing rounds the terms of a reduction


class Schemes(NamedTuple):
    """One accumulator in one layer, for each pair of roles whose formats it depends on.

    A pair that cannot work has the reason, which is raised only if the two do meet.
    """

    by_roles: tuple[tuple[Roles, Scheme | str], ...]
    sums_reductions: bool

    @staticmethod
    def of(accumulator: Accumulator, operands: Mapping[str, Quantizer]) -> "Schemes":
        formats = {**operands, "": FLOAT32} if accumulator.takes_elements else {"": FLOAT32}

        def resolve(roles: Roles) -> Scheme | str:
            try:
                return accumulator.scheme(formats[roles[0]], formats[roles[1]])
            except GfjaxError as refusal:
                return f"{' @ '.join(role or 'fp32' for role in roles)}: {refusal}"

        pairs = itertools.product(formats, formats)
        return Schemes(tuple((p, resolve(p)) for p in pairs), accumulator.sums_reductions)

    def between(self, roles: Roles) -> Scheme:
        table = dict(self.by_roles)
        left, right = (role if (role, role) in table else "" for role in roles)
        if isinstance(found := table[left, right], str):
            raise GfjaxError(found)
        return found

    def peaks(self) -> "Schemes":
        def peaks(found: Scheme | str) -> Scheme | str:
            return found if isinstance(found, str) else found.peaks() or Peaks(None)

        return self._replace(by_roles=tuple((p, peaks(found)) for p, found in self.by_roles))

    def without_weights(self) -> "Schemes":
        table = dict(self.by_roles)

        def like(role: str) -> str:
            return "activations" if role == "weights" else role

        return self._replace(by_roles=tuple((p, table[like(p[0]), like(p[1])]) for p in table))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adder:
    """A pytree, like a `Rounder`. An option of None stands for the device's own float32 sum."""

    registers: Registers
    choice: Ints
    options: tuple[Schemes | None, ...] = dataclasses.field(metadata={"static": True})
    roles: Roles = dataclasses.field(default=NO_ROLES, metadata={"static": True})

    @staticmethod
    def of(accumulator: Accumulator | None, operands: Mapping[str, Quantizer]) -> "Adder":
        """For a layer whose operands have these formats, by role."""
        parts = (
            getattr(accumulator, name, None) for name in ("total_register", "inner", "product")
        )
        registers = Registers(*(Rounder.of(part or FLOAT32) for part in parts))
        schemes = Schemes.of(accumulator, operands) if accumulator else None
        return Adder(registers, np.zeros((), np.int32), (schemes,))

    @staticmethod
    def choose(adders: Sequence["Adder"], index: Int32) -> "Adder":
        """`adders[index]`, where the index may be traced."""
        options, choice = choose_among([(adder.options, adder.choice) for adder in adders], index)
        rows = zip(*(adder.registers for adder in adders), strict=True)
        return Adder(Registers(*(Rounder.choose(row, index) for row in rows)), choice, options)

    def between(self, left: str, right: str) -> "Adder":
        """For the matmul whose operands take these roles."""
        return dataclasses.replace(self, roles=(left, right))

    def transposed(self, side: int) -> "Adder":
        """For the backward matmul that gives this operand's gradient."""
        return self if self.roles == NO_ROLES else self.between("gradients", self.roles[1 - side])

    def resolved(self) -> list[Scheme | None]:
        """This matmul's scheme, for each choice. It refuses operands that one cannot take."""
        return [each.between(self.roles) if each else None for each in self.options]

    def without_weights(self) -> "Adder":
        """For a layer in which an activation stands in the weight's place."""
        options = tuple(each and each.without_weights() for each in self.options)
        return dataclasses.replace(self, options=options)

    @property
    def has_integer_total(self) -> bool:
        found = (scheme for each in self.options if each for _, scheme in each.by_roles)
        return any(isinstance(scheme, Scheme) and scheme.peaks() for scheme in found)

    def with_tap(self, tap: Tap) -> "Adder":
        """The tap is given the `peaks` of each matmul."""
        total = dataclasses.replace(self.registers.total, tap=tap)
        return dataclasses.replace(self, registers=self.registers._replace(total=total))

    def peaks(self) -> "Adder":
        """For telemetry: one whose results are `Peaks`."""
        none = Schemes(((NO_ROLES, Peaks(None)),), sums_reductions=False)
        return dataclasses.replace(self, options=tuple((e or none).peaks() for e in self.options))

    def for_reductions(self) -> "Adder | None":
        """For sums that are no matmul."""
        options = tuple(each if each and each.sums_reductions else None for each in self.options)
        return dataclasses.replace(self, options=options) if any(options) else None
