"""`cost`: the area and the energy of one multiply-add."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gfjax.display import Displayed, Rows, View
from gfjax.hardware.circuit import Circuit
from gfjax.hardware.datapaths import design_of
from gfjax.hardware.sizes import CELLS, counts_of
from gfjax.hardware.units import Unit, priced_unit
from gfjax.policy.precision import PrecisionLike, as_precision

# pJ for a transistor in one operation, at 45 nm. `python -m benchmarks.silicon fit` fits them to
# Horowitz, 2014, Computing's Energy Problem, ISSCC.
ENERGIES = {"multipliers": 1.1e-4, "adders": 8e-5, "others": 1.1e-4}


@dataclass(frozen=True, repr=False)
class Cost(Displayed):
    """The price of one multiply-add: a unit's, divided by its lanes.

    Args:
        area: In transistors.
        energy: In pJ at 45 nm, without memory.
        parts: The area of each part, such as `multipliers`. They add up to `area`.
        unit: The name of the unit that was priced.
        lanes: The multiply-adds that the unit does at once.
    """

    area: float
    energy: float
    parts: Mapping[str, float]
    unit: str
    lanes: int

    def _view(self) -> View:
        rows = [(name, f"{x:,.0f}", f"{x / self.area:.0%}") for name, x in self.parts.items()]
        return [
            self.unit,
            Rows(("part", "transistors", "share"), rows, (0,)),
            f"One multiply-add takes {self.area:,.0f} transistors and {self.energy:.3g} pJ.",
        ]


def cost(precision: PrecisionLike) -> Cost:
    """The area and the energy of one multiply-add in a precision's forward matmul.

    They are estimates that rank designs. They know nothing of timing, wires or registers.

    Args:
        precision: A `Precision`, or a format. With no accumulator it is priced with 16 lanes,
            aligned at 25 bits into float32, or into int32 if both operands are integers.

    >>> areas = [gf.hardware.cost(name).area for name in ("e4m3", "bf16", "gf16", "fp16")]
    >>> areas == sorted(areas)
    True
    >>> gf.hardware.cost("gf16").unit
    'gf16 × gf16, 16 lanes, aligned at 25 bits into fp32'
    """
    precision = as_precision(precision)
    operands, roles = precision.operands(), ("activations", "weights")
    left, right = (operands[role] for role in roles)
    return cost_of(priced_unit(precision.accumulator, left, right, roles))


def cells_of(circuit: Circuit) -> Counter[tuple[str, str]]:
    """How many cells it has, by their part and their kind."""
    found: Counter[tuple[str, str]] = Counter()
    for instance in circuit.instances:
        for cell, count in counts_of(instance).items():
            found[instance.part or CELLS[cell].part, cell] += instance.count * count
    return found


def _zero_point_cells(unit: Unit) -> Counter[tuple[str, str]]:
    """A zero point multiplies the sum of the other operand's lanes, once for a whole sum."""
    pairs = (unit.a, unit.b), (unit.b, unit.a)
    bits = sum(other.format.bits for own, other in pairs if own.format.has_zero_point)
    return Counter({("zero points", "fixed term bit"): unit.lanes * bits})


def energy_class(cell: str) -> str:
    return CELLS[cell].part if CELLS[cell].part in ENERGIES else "others"


@functools.lru_cache(maxsize=4096)
def cost_of(unit: Unit) -> Cost:
    cells = sum(map(cells_of, design_of(unit).circuits), _zero_point_cells(unit))
    parts: dict[str, float] = {}
    energy = 0.0
    for (part, cell), count in cells.items():
        area = count * CELLS[cell].transistors / unit.lanes
        parts[part] = parts.get(part, 0) + area
        energy += area * ENERGIES[energy_class(cell)]
    largest_first = dict(sorted(parts.items(), key=lambda item: -item[1]))
    return Cost(sum(parts.values()), energy, largest_first, str(unit), unit.lanes)
