"""Finds the tables that a program looks up, which the role `embeddings` rounds."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from gfjax.policy.paths import parent
from gfjax.rounding.blocks import Axes
from gfjax.transform.calls import Call
from gfjax.transform.jaxprs import is_real, shape_of
from gfjax.transform.scope import Matmul
from gfjax.transform.values import Address, Kind, Origin

# Nothing but its name tells a table that is added to activations from a bias.
_POSITIONS = re.compile(r"(pos(?!t)|wpe)(?!.*\.(b|bias)$)", re.IGNORECASE)


class Lookup(NamedTuple):
    """An operand from which rows are picked."""

    side: int
    origin: Origin
    axes: Axes  # each row lies `along`


class Lookups:
    """Hears a dry run, and notes where parameters are looked up."""

    def __init__(self, call: Call) -> None:
        self.picked: dict[Address, Lookup] = {}
        self.added: dict[int, Lookup] = {}  # tables of positions, by leaf: they are rounded whole
        self.tables: dict[int, Lookup] = {}  # each one's first look-up
        self.names: dict[int, str] = {}  # they are layers only for a policy that sets `embeddings`
        self._paths, self._given = call.weights, call.operands

    def note_operation(self, address: Address, eqn: JaxprEqn, origins: Sequence[Origin]) -> None:
        name = eqn.primitive.name
        if name == "add":
            self._note_added(*origins)
            self._note_added(*reversed(origins))
        elif name in ("gather", "dynamic_slice") and origins[0].kind == Kind.WEIGHT:
            shape, sizes = shape_of(eqn.invars[0]), eqn.params["slice_sizes"]
            by_data = name == "gather" or any(o.kind > Kind.CONSTANT for o in origins[1:])
            across = tuple(axis for axis, n in enumerate(sizes) if n == 1 and shape[axis] > 1)
            along = tuple(axis for axis in range(len(shape)) if axis not in across)
            are_rows = sum(n > 1 for n in sizes) < 2  # whole matrices are experts
            if by_data and across and along and are_rows and self._is_table(origins[0]):
                self.picked[address] = Lookup(0, origins[0], Axes(along, across))

    def note_matmul(self, address: Address, matmul: Matmul) -> None:
        """A product with a one-hot matrix picks rows."""
        for side in matmul.weight_sides:
            table, other = matmul.origins[side], matmul.origins[1 - side]
            summed, kept = matmul.axes[side]
            is_one_hot = other.is_mask and other.kind <= Kind.POSITION
            if is_one_hot and len(summed) == 1 and kept and self._is_table(table):
                self.picked[address] = Lookup(side, table, Axes(kept, summed))

    def _note_added(self, table: Origin, other: Origin) -> None:
        if table.kind not in (Kind.WEIGHT, Kind.MASKED) or other.kind <= Kind.MASKED:
            return
        is_named = _POSITIONS.search(self._paths[table.leaf])
        if (is_named or other.kind == Kind.LOOKED_UP) and self._is_table(table):
            leaf = self._given[table.leaf]
            *across, along = range(np.ndim(leaf.array))
            self.added[table.leaf] = Lookup(0, leaf.origin, Axes((along,), tuple(across)))

    def _is_table(self, origin: Origin) -> bool:
        x = self._given[origin.leaf].array
        return np.ndim(x) > 1 and is_real(x) and x.dtype.itemsize > 1

    def settle(self, in_matmuls: Collection[int]) -> None:
        """Leaves each table one place to be rounded, which no other matmul comes after."""
        self.added = {leaf: each for leaf, each in self.added.items() if leaf not in in_matmuls}
        self.picked = {at: x for at, x in self.picked.items() if x.origin.leaf not in self.added}
        for lookup in (*self.picked.values(), *self.added.values()):
            self.tables.setdefault(lookup.origin.leaf, lookup)
        # As for a matmul, the final key stays in a table's name only if it must.
        paths = {leaf: self._paths[leaf] for leaf in {*in_matmuls, *self.tables}}
        counts = collections.Counter(map(parent, paths.values()))
        short = {leaf: parent(path) for leaf, path in paths.items() if counts[parent(path)] == 1}
        self.names = {leaf: short.get(leaf) or paths[leaf] or "weight" for leaf in self.tables}
