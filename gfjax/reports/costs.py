"""What every kind of report says of its arms' costs, and which arms are worth theirs."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gfjax.reports.tables import ReportTable, Terms, cell, listed
from gfjax.results.costs import Costs
from gfjax.results.runs import Delta, RunResults
from gfjax.results.scores import EvalResults, SearchResults

WithArms = RunResults | EvalResults | SearchResults
MEASURES = {"kl": "KL", "loss": "Δ loss", "damage": "damage"}
_ENERGY_UNITS = ("pJ", "nJ", "µJ", "mJ", "J")


def figure(value: float | None) -> str:
    """To three digits or more, with no exponent."""
    return cell(value, ",.0f" if value and value >= 100 else ".3g")


class Axis(NamedTuple):
    """One kind of cost, in the unit that a report shows it in."""

    name: str
    column: str
    label: str
    of: Callable[[Costs], float | None]


AREA = Axis("area", "area", "area, in transistors for a multiply-add", lambda arm: arm.area)
SIZE = Axis(
    "size", "MB", "size of the weights, in MB", lambda a: a.weight_bytes and a.weight_bytes / 1e6
)


def energy_axis(results: WithArms) -> Axis:
    """In the unit that suits the least of the arms."""
    least = min(filter(None, (arm.energy for arm in results.arms.values())), default=1)
    power = min(max(int(math.log10(least) // 3), 0), len(_ENERGY_UNITS) - 1)
    unit, each = _ENERGY_UNITS[power], results.energy_per
    label = f"energy, in {unit} per {each}"
    return Axis("energy", f"{unit}/{each}", label, lambda a: a.energy and a.energy / 1000**power)


def axes_of(results: WithArms) -> list[Axis]:
    """Those that the results have. Training from scratch ships no weights, and has no size."""
    axes = [AREA, energy_axis(results)]
    if not isinstance(results, RunResults) or results.is_fine_tune:
        axes.append(SIZE)
    return [axis for axis in axes if all(map(axis.of, results.arms.values()))]


def cost_cells(results: WithArms) -> dict[str, dict[str, str]]:
    """By arm, its part of a row."""
    arms: Mapping[str, Costs] = results.arms
    columns = {axis.column: axis.of for axis in axes_of(results) if axis is not SIZE}
    if any(len(arm.units) > 1 for arm in arms.values()):
        columns |= {"units": lambda arm: len(arm.units), "their sum": lambda a: a.area_of_units}
    return {
        name: {column: figure(of(arm)) for column, of in columns.items()}
        for name, arm in arms.items()
    }


def cost_record(arm: Costs) -> dict[str, object]:
    units = "; ".join(unit.name for unit in arm.units) or None
    return {
        "area": arm.area,
        "energy": arm.energy,
        "units": units,
        "area_of_units": arm.area_of_units,
    }


def units_table(arms: Mapping[str, Costs]) -> ReportTable | None:
    """Each distinct unit once, the largest first."""
    users: dict[tuple[float, str], list[str]] = {}
    for name, arm in arms.items():
        for unit in arm.units:
            users.setdefault((unit.area, unit.name), []).append(name)
    rows, records = [], []
    for (area, title), names in sorted(users.items(), reverse=True):
        rows.append({"unit priced": title, "area": figure(area), "used by": listed(names)})
        records += [{"unit": title, "area": area, "arm": name} for name in names]
    return ReportTable.of(rows, records, ("unit priced", "used by")) if rows else None


class Harms(NamedTuple):
    """The other side of the trade: what each arm loses."""

    name: str
    label: str
    by_arm: dict[str, Delta]  # without the arms that have no figure

    @staticmethod
    def of(results: WithArms) -> "Harms":
        terms = Terms.of("language" if isinstance(results, EvalResults) else results.task)
        if isinstance(results, SearchResults):
            name = MEASURES[results.measure]
            unit = "nats" if terms.is_nats else terms.unit
            label = f"{name} against the baseline"
            label += "" if results.measure == "damage" else f", in {unit}"
            found = {n: Delta(mean=arm.degradation) for n, arm in results.arms.items()}
        else:
            name, label = "loss", f"Δ loss, in {terms.unit}"
            found = {n: arm.delta for n, arm in results.arms.items()}
        return Harms(name, label, {n: d for n, d in found.items() if d.mean is not None})

    def points(self, results: WithArms, axis: Axis) -> dict[str, tuple[float, float]]:
        """By arm, its cost and its harm."""
        return {
            name: (axis.of(results.arms[name]) or 0, delta.mean or 0)
            for name, delta in self.by_arm.items()
        }


def unbeaten(points: Mapping[str, tuple[float, float]]) -> list[str]:
    """The Pareto front, the cheapest first: no other is lower in one and as low in the other."""
    front: list[str] = []
    for name in sorted(points, key=points.__getitem__):
        if not front or points[name] == points[front[-1]] or points[name][1] < points[front[-1]][1]:
            front.append(name)
    return front


def cost_lines(results: WithArms) -> list[str]:
    """What the columns mean, and the Pareto fronts."""
    harms, axes = Harms.of(results), axes_of(results)
    lines = ["Area is in transistors for a multiply-add."] if AREA in axes else []
    fronts: dict[frozenset[str], list[str]] = {}
    for axis in axes if len(harms.by_arm) > 1 else ():
        fronts.setdefault(frozenset(unbeaten(harms.points(results, axis))), []).append(axis.name)
    for front, costs in fronts.items():
        names = listed([name for name in results.arms if name in front])
        lines.append(f"No other beats {names} in both {harms.name} and {' or '.join(costs)}.")
    return [" ".join(lines)] if lines else []
