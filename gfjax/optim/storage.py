"""`Storage`: the `params` and `optimizer` roles, resolved for each leaf of the parameters."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.policy import Plan, PolicyLike, Precision, as_policy
from gfjax.policy.paths import block_indices, block_keys, leaf_paths, lineage, parent
from gfjax.policy.policy import WHOLE
from gfjax.policy.precision import STORED, ByField
from gfjax.rounding.quantizer import FLOAT32
from gfjax.rounding.rounder import Rounder, choose_row, stack_rows
from gfjax.transform.jaxprs import is_real

_COMES_FIRST = re.compile(
    r"(?<!un)embed(?!_out)|wte|wpe|stem|input|position|(?<![a-z])pre(?![a-z])", re.IGNORECASE
)
_COMES_LAST = re.compile(r"head|out|final|norm|ln_f|unembed|logits|classifier", re.IGNORECASE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StorageRounders:
    """One layer's `params` and `optimizer` roles as data, or with a row for each of a stack's."""

    params: Rounder
    optimizer: Rounder
    kahan: np.ndarray | jax.Array  # whether updates use Kahan summation
    counted: np.ndarray | jax.Array  # whether it counts in `StoredState`'s shares
    fields: dict[str, Rounder]  # of the optimizer's state, where they have formats of their own
    axis: int = dataclasses.field(default=0, metadata={"static": True})  # of a stack's layers

    @staticmethod
    def of(precision: Precision, *, counted: bool = True) -> "StorageRounders":
        params, state = precision.params or FLOAT32, precision.optimizer or FLOAT32
        optimizer, fields = (FLOAT32, state.formats) if isinstance(state, ByField) else (state, ())
        own = {name: Rounder.of(quantizer) for name, quantizer in fields}
        flags = np.array(params.kahan), np.array(counted)
        return StorageRounders(Rounder.of(params), Rounder.of(optimizer), *flags, own)

    @staticmethod
    def choose(options: Sequence["StorageRounders"], index: int | jax.Array) -> "StorageRounders":
        names = {name for each in options for name in each.fields}
        return StorageRounders(
            Rounder.choose([each.params for each in options], index),
            Rounder.choose([each.optimizer for each in options], index),
            choose_row([each.kahan for each in options], index),
            choose_row([each.counted for each in options], index),
            {name: Rounder.choose([each.state(name) for each in options], index) for name in names},
        )

    @staticmethod
    def stack(rows: Sequence["StorageRounders | None"], axis: int = 0) -> "StorageRounders":
        """None stands for a layer that no rule rounds."""
        distinct = {id(row): row or StorageRounders.of(Precision(), counted=False) for row in rows}
        alike = {
            key: StorageRounders.choose([*distinct.values()], i) for i, key in enumerate(distinct)
        }
        return dataclasses.replace(stack_rows([alike[id(row)] for row in rows]), axis=axis)

    def state(self, field: str) -> Rounder:
        return self.fields.get(field, self.optimizer)

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape of the stack, which is () for one layer."""
        return np.shape(self.kahan)


StorageByLeaf = dict[str, StorageRounders]  # by leaf


@dataclasses.dataclass(frozen=True)
class Storage:
    """A plan for the stored roles, and which of its names each parameter goes by."""

    plan: Plan
    names: dict[str, tuple[str, ...]]  # the plan's names for each floating-point leaf
    axes: Mapping[str, int | None] = dataclasses.field(default_factory=dict)  # as `Plan.stack_axes`

    @staticmethod
    def of(policy: PolicyLike | Plan, params: object) -> "Storage":
        leaves = dict(zip(leaf_paths(params), jax.tree.leaves(params), strict=True))
        paths = [path for path, leaf in leaves.items() if is_real(leaf)]
        if not paths:
            raise GfjaxError("the parameters hold no floating-point array, so nothing is stored")
        stored = as_policy(policy).about(STORED)  # type: ignore[arg-type]
        if isinstance(policy, Plan):
            places = {path: _place_in_plan(path, policy) for path in paths}
        else:
            places = _places_by_name(paths, any(rule.depth != WHOLE for rule in stored.rules))
        blocks = dict(place for row in places.values() for place in row)
        names = {path: tuple(name for name, _ in row) for path, row in places.items()}
        return Storage(
            Plan.of(stored, list(blocks), list(blocks.values()), stored=True),
            names,
            getattr(policy, "stack_axes", {}),
        )

    def _precisions(self, path: str) -> list[Precision]:
        return [precision for name in self.names[path] for precision in self.plan.layers[name]]

    @functools.cached_property
    def rounded(self) -> list[str]:
        """The leaves that are ever stored in anything but float32."""
        return [
            path
            for path in self.names
            if any(q != FLOAT32 for p in self._precisions(path) for q in p.roles.values())
        ]

    @functools.cached_property
    def compensated(self) -> frozenset[str]:
        """The leaves that ever use Kahan summation."""
        return frozenset(
            path
            for path in self.names
            if any(p.params and p.params.kahan for p in self._precisions(path))
        )

    def at(self, time: float | jax.Array, among: Sequence["Storage"] = ()) -> StorageByLeaf:
        """The rounders of each rounded leaf at this time, not yet seeded. See `Plan.at`."""
        rounded = {path for storage in (self, *among) for path in storage.rounded}
        if not rounded:
            return {}
        stores = self.plan.at(
            time, StorageRounders.of, StorageRounders.choose, [other.plan for other in among]
        )
        rows = {p: [stores[n] for n in names] for p, names in self.names.items() if p in rounded}
        return {p: self._stacked(p, row) if row[1:] else row[0] for p, row in rows.items()}

    def _stacked(self, path: str, rows: list[StorageRounders]) -> StorageRounders:
        axis = self.axes.get(path, 0)
        if axis is None and len({self.plan.layers[name] for name in self.names[path]}) > 1:
            raise GfjaxError(
                f"{path!r} is rearranged before its layers are taken from it, so they cannot be "
                "stored in different formats; store it with the layers along one axis"
            )
        if axis is None:
            return rows[0]
        return StorageRounders.stack(rows[:: -1 if axis < 0 else 1], max(axis, ~axis))

    @functools.cached_property
    def fields(self) -> set[str]:
        """Those of the optimizer's state that have formats of their own."""
        states = (p.optimizer for row in self.plan.layers.values() for p in row)
        return {name for each in states if isinstance(each, ByField) for name, _ in each.formats}

    def check_fields(self, known: Collection[str]) -> None:
        if strange := self.fields - set(known):
            has = f"it has {', '.join(sorted(known))}" if known else "it has none"
            raise GfjaxError(f"optimizer: the state has no field {min(strange)!r}; {has}")


def _place_in_plan(path: str, plan: Plan) -> Sequence[tuple[str, int]]:
    if path in plan.weights:
        return plan.weights[path]
    blocks = dict(zip(plan.layers, plan.blocks, strict=True))
    owner = next((name for name in [*reversed(lineage(path)), ""] if name in blocks), None)
    if owner is None:
        raise GfjaxError(f"the plan knows no parameter {path!r}; make it with these parameters")
    return [(path, blocks[owner])]


def _places_by_name(paths: list[str], needs_depth: bool) -> dict[str, Sequence[tuple[str, int]]]:
    """A pytree is sorted by name, so the order in which its layers run has to be guessed."""
    owners = {path: parent(path) or path for path in paths}
    layers = list(dict.fromkeys(owners.values()))
    keys = dict(zip(layers, block_keys(layers), strict=True))
    if needs_depth and len({key[0] for key in keys.values() if key}) != 1:
        raise GfjaxError(
            "a rule for stored values has a depth, and the parameters' names do not show one "
            "stack of numbered blocks; pass gf.plan(...) in place of the policy"
        )
    for name in layers if needs_depth else ():
        if not (keys[name] or _COMES_FIRST.search(name) or _COMES_LAST.search(name)):
            raise GfjaxError(
                f"a rule for stored values has a depth, and the name {name!r} does not show "
                "whether that comes before the blocks; pass gf.plan(...) in place of the policy"
            )
    layers.sort(key=lambda name: 1 if keys[name] else 0 if _COMES_FIRST.search(name) else 2)
    blocks = dict(zip(layers, block_indices(layers), strict=True))
    last = max(blocks.values())
    for name in layers:  # block 10 sorts before block 2, so "the one before" may not be the last
        if not keys[name] and not _COMES_FIRST.search(name):
            blocks[name] = last
    return {path: [(path, blocks[owner])] for path, owner in owners.items()}
