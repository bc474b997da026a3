"""Fits the constants of `area` and `energy`, and measures the tables of docs/hardware.md.

python -m tests.hardware.fit synthesise  # after a change to the Verilog; it rewrites fit.json
python -m tests.hardware.fit             # prints TRANSISTORS (sizes.py) and ENERGIES (pricing.py)
python -m tests.hardware.fit study       # Yosys's count and depth for each unit of the manual
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

import gfjax as gf
from gfjax.hardware.buildable import buildable_unit
from gfjax.hardware.circuit import Circuit, Register
from gfjax.hardware.datapaths import design_of
from gfjax.hardware.pricing import ENERGIES, areas_of, cost_of
from gfjax.hardware.sizes import TRANSISTORS, cells_in
from tests.hardware.tools import FOR_DELAY, run, synthesise
from tests.hardware.units import STANDARD, STUDY, fitted_precisions

DATA = Path(__file__).with_name("fit.json")


def modules(precision):
    """Each that counts toward the area, with the copies of it in a unit."""
    unit = buildable_unit(precision)
    design = design_of(unit)
    yield design.dot, 1
    if design.second and unit.promote:
        yield design.second, unit.lanes / unit.promote


def transistors(folder, precision):
    """Yosys's count for each module."""
    text = gf.hardware.verilog(precision)
    return [synthesise(folder, text, each.name).transistors for each, _ in modules(precision)]


def counted_area(precision, counts):
    shares = (share for _, share in modules(precision))
    whole = sum(count * share for count, share in zip(counts, shares, strict=True))
    return whole / buildable_unit(precision).lanes


def modelled_area(precision):
    """Of the unit that `verilog` gives, without the zero points that are outside it."""
    cost = cost_of(buildable_unit(precision))
    return cost.area - cost.parts.get("zero points", 0)


def name_of(precision):
    return str(buildable_unit(precision))


def by_kind(circuit):
    found = Counter()
    for instance in circuit.instances:
        for (_, kind), count in cells_in(instance).items():
            found[kind] += instance.copies * count
    return found


def fit_area():
    """By least squares of the relative error."""
    data = json.loads(DATA.read_text("utf-8"))["transistors"]
    names = [name for name in TRANSISTORS if name not in ("gate", "rom")]
    rows, rests = [], []
    for precision in fitted_precisions():
        counts = data[name_of(precision)]
        for (circuit, share), count in zip(modules(precision), counts, strict=True):
            cells = by_kind(circuit)
            rows.append([cells[name] / (share * count) for name in names])
            rests.append(1 - cells["gate"] * TRANSISTORS["gate"] / (share * count))
    return dict(zip(names, nnls(np.array(rows), np.array(rests))[0].tolist(), strict=True))


def horowitz():
    """His operations, built from our modules: each one's areas by class, and its pJ at 45 nm."""
    for width, add, multiply in ((8, 0.03, 0.2), (32, 0.1, 3.1)):
        yield f"int{width} add", by_class([("", "adders", width * TRANSISTORS["carry"])]), add
        circuit, operand = Circuit(""), Register(width, 0)
        circuit.integer_sum("", operand, operand, "", 2 * width)
        yield f"int{width} multiply", by_class(areas_of(circuit)), multiply
    for name, add, multiply in (("fp16", 0.4, 1.1), ("fp32", 0.9, 3.7)):
        for operation, energy in (("add", add), ("multiply", multiply)):
            circuit, total = Circuit(""), gf.Quantizer(name)
            x, y = (circuit.decode("", "", total.format) for _ in "xy")
            if operation == "add":  # subnormal numbers of the total's own format need no shift
                circuit.encode("", circuit.add("", x._replace(slack=0), y, total), total)
            else:
                circuit.encode("", circuit.multiply("", x, y), total)
            yield f"{name} {operation}", by_class(areas_of(circuit)), energy


def by_class(areas):
    areas = list(areas)
    return np.array([sum(area for _, kind, area in areas if kind == name) for name in ENERGIES])


def fit_energy():
    rows = np.array([areas / energy for _, areas, energy in horowitz()])
    return dict(zip(ENERGIES, nnls(rows, np.ones(len(rows)))[0].tolist(), strict=True))


def main(command):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if command == ["synthesise"]:
            counts = {name_of(p): transistors(folder, p) for p in fitted_precisions()}
            version = run(folder, "yosys", "-V").stdout.split()[1]
            rows = ",\n".join(
                f"  {json.dumps(k, ensure_ascii=False)}: {v}" for k, v in counts.items()
            )
            DATA.write_text(f'{{"yosys": "{version}", "transistors": {{\n{rows}\n}}}}\n', "utf-8")
        elif command == ["study"]:
            for name, precision in (*STUDY.items(), *STANDARD.items()):
                cost, text = gf.hardware.cost(precision), gf.hardware.verilog(precision)
                counted = counted_area(precision, transistors(folder, precision))
                depth = synthesise(folder, text, script=FOR_DELAY).depth
                figures = f"{cost.area:,.0f} | {cost.energy:.2f} | {counted:,.0f} | {depth}"
                print(f"| `{name}` | {figures} |", flush=True)
        else:
            print(*(f"{name}: {x:.1f}" for name, x in fit_area().items()), sep="\n")
            print("With the transistors that sizes.py has now:", fit_energy())
            for name, areas, energy in horowitz():
                print(f"{name}: {areas @ list(ENERGIES.values()):.3g} pJ, for {energy}")


if __name__ == "__main__":
    main(sys.argv[1:])
