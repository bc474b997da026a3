"""`Resolved`: a policy's plans for a model's layers and for its parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from gfjax.optim.sizes import parts_of
from gfjax.optim.storage import Storage, StorageByLeaf
from gfjax.policy import Plan, Rounders


class Precisions(NamedTuple):
    """An arm at one time, as data. Without rounders, there is no rounding in the program."""

    rounders: Mapping[str, Rounders] | None
    stores: StorageByLeaf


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

    def weight_bytes(self, params: object) -> int:
        return sum(part.bytes for part in parts_of(params, self.plan, self.storage))

    def precisions(self, time: float) -> Precisions:
        rounders, stores = self._on_host(time)
        # Layers with one precision get one copy of it.
        put = jax.device_put({id(each): each for each in rounders.values()})
        return Precisions({k: put[id(v)] for k, v in rounders.items()}, jax.device_put(stores))
