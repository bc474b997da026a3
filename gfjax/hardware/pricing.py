"""`cost`: the area and the energy of one multiply-add."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from gfjax.display import Displayed, Rows, View
from gfjax.hardware.circuit import Circuit
from gfjax.hardware.datapaths import design_of
from gfjax.hardware.sizes import TRANSISTORS, cells_in
from gfjax.hardware.units import Unit, priced_unit, read_precision
from gfjax.policy.precision import PrecisionLike

# pJ for a transistor in one operation, at 45 nm. tests/hardware/fit.py fits them to
# Horowitz, 2014, Computing's Energy Problem, ISSCC.
ENERGIES = {"multipliers": 8.82e-5, "adders": 6.96e-5, "others": 1.12e-4}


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
    parts: dict[str, float]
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
    precision = read_precision(precision)
    operands, roles = precision.operands(), ("activations", "weights")
    left, right = (operands[role] for role in roles)
    return cost_of(priced_unit(precision.accumulator, left, right, roles))


def cost_of(unit: Unit) -> Cost:
    parts, energy = _parts_and_energy(unit)
    return Cost(sum(parts.values()), energy, dict(parts), str(unit), unit.lanes)


def areas_of(circuit: Circuit) -> Iterator[tuple[str, str, float]]:
    """Transistors, each with the part that they count toward, and their key in `ENERGIES`."""
    for instance in circuit.instances:
        for (part, kind), count in cells_in(instance).items():
            area = instance.copies * count * TRANSISTORS[kind]
            yield instance.part or part, part if part in ENERGIES else "others", area


def _zero_points(unit: Unit) -> tuple[str, str, float]:
    """A zero point multiplies the sum of the other operand's lanes, once for a whole sum."""
    pairs = (unit.a, unit.b), (unit.b, unit.a)
    bits = sum(other.format.bits for own, other in pairs if own.format.has_zero_point)
    return "zero points", "adders", unit.lanes * bits * TRANSISTORS["full_adder"]


@functools.lru_cache(maxsize=4096)
def _parts_and_energy(unit: Unit) -> tuple[dict[str, float], float]:
    areas = [each for circuit in design_of(unit).circuits for each in areas_of(circuit)]
    parts: dict[str, float] = {}
    energy = 0.0
    for part, kind, area in (*areas, _zero_points(unit)):
        parts[part] = parts.get(part, 0) + area / unit.lanes
        energy += area / unit.lanes * ENERGIES[kind]
    largest_first = sorted(parts.items(), key=lambda item: -item[1])
    return {part: area for part, area in largest_first if area}, energy
