"""The area and the energy of a whole model's matmuls."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gfjax.errors import GfjaxError, check_count
from gfjax.hardware.pricing import Cost, cost, cost_of
from gfjax.hardware.units import priced_unit
from gfjax.policy.cost import Work, Workload, role_bits
from gfjax.policy.plan import matmuls_of
from gfjax.policy.precision import Precision


@dataclass(frozen=True)
class Memory:
    """What it costs to move a byte. The defaults are Horowitz's, at 45 nm.

    Each matmul reads its activations from SRAM once, and writes its result there once.

    Args:
        sram: pJ for a byte to or from SRAM.
        dram: pJ for a byte of the weights, which come from DRAM.
        batch: The tokens or examples that share one read of the weights.

    >>> gf.hardware.Memory(batch=1)
    Memory(sram=1.25, dram=160.0, batch=1)
    """

    sram: float = 1.25
    dram: float = 160.0
    batch: int = 256

    def __post_init__(self) -> None:
        for name in ("sram", "dram"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (is_number and 0 <= value < math.inf):
                raise GfjaxError(f"{name} is pJ for a byte, and so 0 or more; got {value!r}")
        check_count("batch", self.batch)


USUAL_MEMORY = Memory()


class Price(NamedTuple):
    area: float  # in transistors: the mean over the multiply-adds
    energy: float  # in pJ, for one token or example of the forward pass
    units: dict[str, float]  # the area of each distinct one, largest first


@functools.lru_cache(maxsize=4096)
def _costs(precision: Precision, left: str, right: str, training: bool) -> tuple[Cost, ...]:
    """Of the forward matmul between these roles, and in training of the two backward ones."""
    matmuls = matmuls_of(precision, Work(1, 1, 1, 1, left, right), training)
    roles = (left, right), ("gradients", right), ("gradients", left)
    return tuple(
        cost_of(priced_unit(accumulator, x, y, own))
        for (_, accumulator, x, y), own in zip(matmuls, roles, strict=False)
    )


def work_area(work: Work, precision: Precision, *, training: bool) -> float:
    """The mean over its multiply-adds."""
    costs = _costs(precision, work.left, work.right, training)
    return sum(each.area for each in costs) / len(costs)


def work_energy(
    work: Work, precision: Precision, examples: float, memory: Memory = USUAL_MEMORY
) -> float:
    """In pJ, for one of the tokens or examples of its forward pass."""
    left, right = (float(bits) / 8 for bits in work.operand_bits(precision))
    result = float(role_bits(precision, "outputs", work.columns)) / 8
    moved = (
        (work.left, work.rows * work.summed * left),
        (work.right, work.summed * work.columns * right),
        ("outputs", work.rows * work.columns * result),
    )
    per_byte = {"weights": memory.dram / memory.batch}
    traffic = sum(size * per_byte.get(role, memory.sram / examples) for role, size in moved)
    (forward,) = _costs(precision, work.left, work.right, False)
    return work.multiply_adds * forward.energy / examples + work.count * traffic


def price(
    workload: Workload,
    layers: Mapping[str, Sequence[Precision]],
    durations: Sequence[float],
    *,
    training: bool,
    examples: float,
    memory: Memory = USUAL_MEMORY,
) -> Price:
    """For layers that have each of their precisions for that long, on so many tokens or examples.

    With no matmul, the area is float32's.
    """
    areas, shares, energies = [], [], []
    units: dict[str, float] = {}
    for path, works in workload.items():
        for precision, duration in zip(layers[path], durations, strict=True):
            for work in works if duration else ():
                shares.append(work.multiply_adds * duration)
                areas.append(work_area(work, precision, training=training))
                energies.append(duration * work_energy(work, precision, examples, memory))
                costs = _costs(precision, work.left, work.right, training)
                units |= {each.unit: each.area for each in costs}
    if not any(shares):
        return Price(cost(Precision()).area, 0.0, {})
    least = min(areas)  # the mean of equal areas is then that very number
    excess = math.fsum(share * (area - least) for share, area in zip(shares, areas, strict=True))
    largest_first = dict(sorted(units.items(), key=lambda item: (-item[1], item[0])))
    return Price(least + excess / sum(shares), math.fsum(energies) / sum(durations), largest_first)
