"""What an arm, a policy or a schedule costs, as results hold it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gfjax.errors import GfjaxError
from gfjax.hardware.workload import Memory, price
from gfjax.policy import Plan
from gfjax.policy.cost import Workload
from gfjax.policy.syntax import check_keys
from gfjax.policy.yaml import parse_inline

MemoryLike = Memory | Mapping[str, float] | str | None


class PricedUnit(BaseModel):
    name: str
    area: float  # in transistors, for one multiply-add


class Costs(BaseModel):
    """Earlier releases stored only the first two."""

    bits: float  # of an operand; in a search by size, of a parameter
    weight_bytes: int | None = None
    area: float | None = None  # in transistors, the mean over the multiply-adds
    energy: float | None = None  # in pJ, for a token or an example of the forward pass
    units: list[PricedUnit] = []  # each distinct one

    @property
    def area_of_units(self) -> float | None:
        """What a chip with one lane of each would take."""
        return sum(unit.area for unit in self.units) if self.units else None


def silicon_of(
    plan: Plan,
    workload: Workload,
    examples: int,
    memory: Memory,
    *,
    training: bool = False,
    durations: Sequence[float] = (),
) -> dict[str, Any]:
    """`area`, `energy` and `units`, for a workload of so many tokens or examples.

    Without the `durations` of the plan's phases, the last one alone counts.
    """
    durations = durations or [0] * (len(plan.starts) - 1) + [1]
    given = workload, plan.layers, durations
    found = price(*given, training=training, examples=examples, memory=memory)
    return {
        "area": found.area,
        "energy": found.energy,
        "units": [PricedUnit(name=name, area=area) for name, area in found.units.items()],
    }


def read_memory(given: object) -> Memory:
    """From a mapping, which may be typed as YAML. None gives the defaults."""
    data = parse_inline(given) if isinstance(given, str) else given
    if data is None or isinstance(data, Memory):
        return data or Memory()
    if not isinstance(data, Mapping):
        raise GfjaxError(f"expected a mapping, such as {{dram: 80, batch: 1}}; got {given!r}")
    check_keys(dict(data), [field.name for field in dataclasses.fields(Memory)])
    return Memory(**data)
