"""The results of a search or a scan in sentences and tables."""

import math
import statistics

from gfjax.analysis.roles import roles_in
from gfjax.policy.precision import OPERANDS, STORED
from gfjax.reports.costs import (
    AREA,
    MEASURES,
    SIZE,
    Axis,
    cost_cells,
    cost_record,
    energy_axis,
    figure,
)
from gfjax.reports.tables import ReportTable, cell
from gfjax.results.costs import Costs
from gfjax.results.scores import SearchedArm, SearchResults, Sensitivity

_SOURCES = {"gradient": " from a backward pass", "estimate": " from the formats' noise", None: ""}


def search_finding(results: SearchResults) -> str:
    measure = MEASURES[results.measure]
    limit = f"{results.max_mb:g} MB" if results.max_mb else f"a {measure} of {results.budget:g}"
    cost = price_text(results, results)
    if results.max_mb and not results.met:
        return (
            f"Nothing fits in {limit}: the smallest schedule has {cost}. Raise the budget, or add "
            "narrower formats."
        )
    if results.degradation is None:
        return f"Nothing stays within {limit}: even the safest schedule gave Inf or NaN."
    sure = f", at most {results.bound:.2g} with 95% confidence" if results.values[1:] else ""
    where = f"On {results.unseen}" if results.unseen else "With nothing held out to verify on,"
    evidence = f"{where} its {measure} is {results.degradation:.2g}{sure}."
    if results.budget is None:
        return f"Within {limit}, the best schedule found has {cost}. {evidence} {_rival(results)}"
    closest = f"The closest schedule has {cost}. {evidence}"
    if not results.met and results.degradation <= results.budget:
        advice = "More seeds or text would narrow that."
        return f"Nothing can be shown to stay within {limit}. {closest} {advice}"
    if not results.met:
        return f"Nothing stays within {limit}. {closest} Raise the budget, or add wider formats."
    return f"A schedule of {cost} stays within {limit}. {evidence} {_rival(results)}"


def _rival(results: SearchResults) -> str:
    """The best single format that is within the budget, or may be."""
    uniform = {
        name: arm
        for name, arm in results.arms.items()
        if name in results.sensitivity.formats and _verdict(arm, results) != "no"
        if arm.degradation is not None
    }
    if not uniform:
        return "No single format is within it."
    if results.max_mb:
        name = min(uniform, key=lambda name: uniform[name].degradation or 0)
        own, other = (arm.degradation for arm in ([*results.arms.values()][-1], uniform[name]))
        return (
            f"On the search's own data it is {cell(own, '.2g')}, and {other:.2g} for {name}, the "
            "best single format that fits."
        )
    axis = searched_axis(results)
    name = min(uniform, key=lambda name: axis.of(uniform[name]) or 0)
    least = axis.of(uniform[name])
    return f"A single format needs at least {figure(least)}, as {name} has."


def calibration_lines(results: SearchResults) -> list[str]:
    if not (seen := results.calibration):
        return []
    return [
        f"The calibration took {seen.tokens:,} tokens of {seen.text}. To score or export the "
        "schedule, give it that text again."
    ]


def _verdict(arm: SearchedArm, results: SearchResults) -> str:
    if arm.verified:
        return "yes" if arm.verified.met else "no"
    if results.budget is None:
        return "yes" if (SIZE.of(arm) or 0) <= (results.max_mb or 0) else "no"
    is_within = arm.degradation is not None and arm.degradation <= results.budget
    return "not verified" if is_within else "no"


def _bits_label(results: SearchResults) -> str:
    """What its `bits` are a mean of, in the words of `eval`'s table."""
    roles = roles_in(results.role)
    if results.cost == "weight-bytes" or roles <= {*STORED}:
        return "bits/parameter"
    return "bits/operand" if roles & {*OPERANDS} else f"bits of {results.role}"


def searched_axis(results: SearchResults) -> Axis:
    """The cost that it minimised, or kept within."""
    if results.max_mb:
        return SIZE
    label = _bits_label(results)
    bits = Axis("bits", label, label, lambda arm: arm.bits)
    return {"area": AREA, "energy": energy_axis(results)}.get(results.cost, bits)


def price_text(results: SearchResults, point: Costs) -> str:
    axis = searched_axis(results)
    if results.cost == "area":
        return f"{figure(point.area)} transistors a multiply-add"
    if results.cost == "energy":
        return f"{figure(axis.of(point))} {axis.column}"
    size = f" a parameter ({SIZE.of(point):.4g} MB)" if point.weight_bytes else ""
    return f"{point.bits:.3g} bits{size}"


def search_table(results: SearchResults) -> ReportTable:
    key, rows, records = results.measure, [], []
    pattern = "+.4g" if key == "loss" else ".2e"
    axis, costs = searched_axis(results), cost_cells(results)
    for name, arm in sorted(results.arms.items(), key=lambda item: axis.of(item[1]) or 0):
        seen, within = arm.degradation, _verdict(arm, results)
        unseen, bound = (own.degradation, own.bound) if (own := arm.verified) else (None, None)
        shown = "Inf or NaN" if seen is None else format(seen, pattern)
        row = {"schedule": name, _bits_label(results): f"{arm.bits:.4g}"}
        row |= {"MB": f"{arm.weight_bytes / 1e6:.4g}"} if arm.weight_bytes else {}
        row |= costs[name] | {MEASURES[key]: shown}
        row |= {"unseen": cell(unseen, pattern), "95% bound": cell(bound, pattern)}
        rows.append(row | {"within budget": within})
        figures = {"bits": arm.bits, key: seen, "unseen": unseen, "bound": bound}
        figures |= {"weight_bytes": arm.weight_bytes} if arm.weight_bytes else {}
        records.append({"schedule": name, **figures, "within": within, **cost_record(arm)})
    apart = {_bits_label(results), "MB", *costs[name]} - {axis.column}
    return ReportTable.of(rows, records, ("schedule", "within budget"), costs=apart)


def sensitivity_table(sensitivity: Sensitivity) -> ReportTable:
    """An estimate is marked with ≈."""
    rows, records, formats = [], [], sensitivity.formats
    for role, scan in sensitivity.roles.items():
        for layer, values in scan.damage.items():
            cells = list(zip(formats, values, scan.measured[layer], strict=True))
            rows.append((layer, role, *(degradation_text(d, known, 1) for _, d, known in cells)))
            records += [
                {"layer": layer, "role": role, "format": name, "damage": d, "measured": known}
                for name, d, known in cells
            ]
    return ReportTable(("layer", "role", *formats), rows, (0, 1), records)


def degradation_text(value: float | None, measured: bool, places: int) -> str:
    if value is None:
        return "NaN" if measured else "–"
    text = f"{value:.{places}e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"
    return text if measured else f"≈{text}"


def sensitivity_finding(sensitivity: Sensitivity) -> str:
    """Layers are ranked by a geometric mean over the formats, which no one of them dominates."""

    def level(values: list[float | None]) -> float:
        return statistics.fmean(math.log(max(1e3 if d is None else d, 1e-15)) for d in values)

    sentences = []
    for role, scan in sensitivity.roles.items():
        worst = max(scan.damage, key=lambda layer: level(scan.damage[layer]))
        sentences.append(f"For {role}, the most sensitive layer is {worst}.")
    return " ".join(sentences)


def estimate_notes(sensitivity: Sensitivity) -> list[str]:
    notes = []
    for role, scan in sensitivity.roles.items():
        if not (check := scan.check):
            continue
        drawn, worst = check.count + check.below_noise, check.largest_factor
        note = (
            f"For {role}, {drawn} estimates{_SOURCES.get(scan.scan)} were drawn at random and "
            "then measured."
        )
        if check.below_noise:
            note += f" Float32's own noise hides {check.below_noise} of them."
        if check.count:
            median = cell(check.median_factor, ".3g")
            note += " The others" if check.below_noise else " They"
            note += f" were off by a factor of {median} at the median, "
            note += "and one gave Inf or NaN." if worst is None else f"and {worst:.3g} at most."
        notes.append(note)
    return notes
