"""`Resolved`: a policy's plans for a model's layers and for its parameters, and their size."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from gfjax.optim.storage import Storage, StorageByLeaf
from gfjax.policy import Plan, Rounders
from gfjax.policy.cost import stored_bytes
from gfjax.policy.evidence import WeightUse
from gfjax.policy.paths import leaf_paths
from gfjax.rounding.quantizer import FLOAT32, Quantizer


class Precisions(NamedTuple):
    """An arm at one time, as data. Without rounders, there is no rounding in the program."""

    rounders: Mapping[str, Rounders] | None
    stores: StorageByLeaf


class Copy(NamedTuple):
    """A parameter as one use needs it: matrices [across, along] in a format."""

    across: int
    along: int
    quantizer: Quantizer | None
    role: str
    is_smoothed: bool = False

    def is_same(self, other: "Copy") -> bool:
        """Whether both have the same values, whatever the parameter holds."""
        quantizer = self.quantizer or FLOAT32
        if quantizer != (other.quantizer or FLOAT32):
            return False
        if self.role == other.role:
            return True
        if self.is_smoothed or other.is_smoothed:
            return False
        if quantizer.scale and (self.across, self.along) != (other.across, other.along):
            return False
        is_rounded_again = "params" in (self.role, other.role)
        return not quantizer.scale if is_rounded_again else quantizer.rounding != "stochastic"


class Part(NamedTuple):
    """A parameter, or one layer's slice of a stacked one."""

    path: str
    size: int
    stored_as: str  # its name in the plan of the stored roles
    layers: list[str]  # that multiply by it, and that look it up
    copies: list[Copy]  # two for a tied table whose uses need different values

    @property
    def bytes(self) -> int:
        return sum(stored_bytes(self.size, *copy[:3]) for copy in self.copies)


@dataclasses.dataclass(frozen=True)
class Resolved:
    plan: Plan
    storage: Storage
    # Others whose program it is to share: see `Plan.at`.
    among: Sequence["Resolved"] = dataclasses.field(default=(), kw_only=True)

    def _on_host(self, time: float) -> tuple[dict[str, Rounders], StorageByLeaf]:
        return (
            self.plan.rounders(time, among=[other.plan for other in self.among]),
            self.storage.at(time, [other.storage for other in self.among]),
        )

    def parts(self, params: object) -> Iterator[Part]:
        """At the end of training. Each use takes its role's format, or else the stored one."""
        plan, storage = self.plan, self.storage
        assert plan.evidence is not None
        by_role = {"weights": plan.evidence.uses, "embeddings": plan.evidence.lookups}
        for path, x in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
            uses = {role: use for role, known in by_role.items() if (use := known.get(path))}
            names = storage.names.get(path, ())
            shape = x.shape[1:] if len(names) > 1 else x.shape  # of one layer's slice
            across, along = (1, 1, *shape)[-2:]
            count = max([1, len(names), *(len(use.layers) for use in uses.values())])
            for i in range(count):
                name = _cycled(names, i) if names else path
                kept = storage.plan.layers[name][-1].params if names else None
                stored = Copy(across, along, kept and Quantizer(kept, kahan=False), "params")
                layers = {role: _cycled(use.layers, i) for role, use in uses.items()}
                copies = [_copy(plan, layers[role], role, uses[role]) or stored for role in uses]
                if len(copies) == 2 and copies[0].is_same(copies[1]):
                    copies.pop()
                yield Part(path, x.size // count, name, [*layers.values()], copies or [stored])

    def weight_bytes(self, params: object) -> int:
        """Once their codes and scales are packed."""
        return sum(part.bytes for part in self.parts(params))

    def precisions(self, time: float) -> Precisions:
        rounders, stores = self._on_host(time)
        # Layers with one precision get one copy of it.
        put = jax.device_put({id(each): each for each in rounders.values()})
        return Precisions({k: put[id(v)] for k, v in rounders.items()}, jax.device_put(stores))


def _cycled(names: Sequence[str], i: int) -> str:
    return names[i % len(names)]


def _copy(plan: Plan, layer: str, role: str, use: WeightUse) -> Copy | None:
    if layer not in plan.layers:  # a traced table is a layer only if the policy sets `embeddings`
        return None
    changes = plan.layers[layer][-1].changes
    if role not in changes:
        return None
    is_smoothed = role == "weights" and "smooth" in changes
    return Copy(use.across, use.along, changes[role], role, is_smoothed)
