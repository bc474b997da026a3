"""The vectors of a unit's testbench, with answers from the exact reference."""

import math
from fractions import Fraction

import numpy as np

from gfjax.adders.accumulator import Accumulator
from gfjax.formats import get_format
from gfjax.hardware.cases import Draws, Port, Span
from gfjax.hardware.circuit import Register
from gfjax.hardware.datapaths import design_of, total_register
from gfjax.hardware.units import Operand, Unit
from gfjax.testing.reference import round_exact
from gfjax.testing.sums import dot_exact, multiply_add_exact

Columns = dict[str, list[int]]  # by port, with a code for each vector. The last is `result`.
_FP32 = Port(get_format("fp32"))


def vectors_of(unit: Unit, count: int, seed: int) -> dict[str, Columns]:
    """For each module. It drops those whose answer is a NaN that the total has no code for."""
    design, draws = design_of(unit), Draws(count, seed)
    with np.errstate(all="ignore"):
        if design.register:
            return _exact(unit, design.register, draws)
        found = {"dot": _rounded(unit, draws)}
        if design.second:
            found[design.second.name] = _promoted(unit, draws)
        return found


def _scale_port(operand: Operand) -> Port:
    return Port(operand.scale_format)


def _sum_of_spans(ports: list[Port]) -> Span:
    return sum(port.span[0] for port in ports), sum(port.span[1] for port in ports)


def _scales(
    unit: Unit, operands: dict[str, Operand], draws: Draws, exponents: np.ndarray
) -> tuple[Columns, dict[str, list[float]]]:
    """The codes for both scale ports, and the values of those that these operands use."""
    if not operands:
        return {}, {}
    ports = {name: _scale_port(x) for name, x in operands.items()}
    codes = dict(zip(ports, draws.scales(list(ports.values()), exponents), strict=True))
    values = {name: port.values(codes[name]).ravel().tolist() for name, port in ports.items()}
    unused = np.zeros_like(exponents)
    columns = {f"{name}_scale": codes.get(name, unused).ravel().tolist() for name in unit.operands}
    return columns, values


def _packed(codes: np.ndarray, bits: int) -> list[int]:
    """Lane 0 is in the lowest bits."""
    return [int("".join(f"{code:0{bits}b}" for code in row[::-1]), 2) for row in codes.tolist()]


class _Chunks:
    """The operands and the scales of `dot`, aimed at a total of this range and precision."""

    def __init__(self, unit: Unit, draws: Draws, total: Span, digits: int) -> None:
        ports = [Port(x.format) for x in unit.operands.values()]
        scaled = unit.scaled if unit.promotes_inside else unit.scaled_terms
        bare, gain = _sum_of_spans(ports), _sum_of_spans(list(map(_scale_port, scaled.values())))
        self.targets = draws.targets(total, (bare[0] + gain[0], bare[1] + gain[1]))
        own, gains = draws.split(self.targets, bare, gain)
        window = unit.align if unit.adder == "aligned" else digits
        codes = draws.operands(ports[0], ports[1], unit.lanes, own, window)
        a, b = (port.values(each) for port, each in zip(ports, codes, strict=True))
        self.a, self.b = a.tolist(), b.tolist()
        self.columns, self.scales = _scales(unit, scaled, draws, gains)
        for name, port, each in zip("ab", ports, codes, strict=True):
            self.columns[name] = _packed(each, port.bits)
        self.sums = ((a * b).sum(1) * np.prod(list(self.scales.values()), 0))[:, None]

    def scale(self, row: int, operands: dict[str, Operand]) -> float:
        return math.prod(self.scales[name][row] for name in operands)


def _with_answers(columns: Columns, answers: list[float], port: Port) -> Columns:
    kept = [i for i, answer in enumerate(answers) if port.holds(answer)]
    inputs = {name: [each[i] for i in kept] for name, each in columns.items()}
    return inputs | {"result": port.codes(np.array(answers)[kept]).tolist()}


def _addends(draws: Draws, port: Port, sums: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return draws.codes(port, draws.addends(sums, targets, port.span, port.digits)).ravel()


def _rounded(unit: Unit, draws: Draws) -> Columns:
    """For `dot`, where the total is a format's code."""
    total, adder = _FP32 if unit.promotes_inside else Port(unit.total.format), unit.accumulator
    step = 1.0  # what the total's 1 is worth
    if unit.adder == "integer" and not unit.promotes_inside:
        step = unit.a.format.smallest * unit.b.format.smallest
    shift = round(math.log2(step))
    chunks = _Chunks(unit, draws, (total.span[0] + shift, total.span[1] + shift), total.digits)
    codes = _addends(draws, total, chunks.sums / step, chunks.targets - shift)
    answers = []
    for i, c in enumerate(total.values(codes).tolist()):
        given = unit, adder, chunks.a[i], chunks.b[i], chunks.scale(i, unit.scaled_terms)
        if unit.promotes_inside:
            answers.append(_promote(unit, _step(*given, 0.0), chunks.scale(i, unit.factors), c))
        else:
            answers.append(_step(*given, c * step) / step)
    return _with_answers(chunks.columns | {"c": codes.tolist()}, answers, total)


def _step(
    unit: Unit, adder: Accumulator, a: list[float], b: list[float], scale: float, c: float
) -> float:
    formats = unit.a.format, unit.b.format
    if unit.adder != "aligned" or math.isnan(scale):
        return dot_exact([x * scale for x in a], b, adder, formats=formats, initial=c)
    return dot_exact(a, b, adder, formats=formats, initial=c, shift=round(math.log2(scale)))


def _promote(unit: Unit, total: float, scale: float, c: float) -> float:
    if unit.factors:
        scale = round_exact(scale, "fp32") if unit.rounds_factor else scale
        total = multiply_add_exact(round_exact(total, "fp32"), scale, -0.0, "fp32")
    return multiply_add_exact(total, 1.0, c, "fp32")


def _promoted(unit: Unit, draws: Draws) -> Columns:
    """For `dot_promote`."""
    port, step = Port(unit.total.format), 1.0
    own = port.span
    if unit.adder == "integer":
        register = total_register(unit)
        own, step = (0, register.width - 2), 2.0**register.finest
    gain = _sum_of_spans(list(map(_scale_port, unit.factors.values())))
    targets = draws.targets(_FP32.span, (own[0] + gain[0], own[1] + gain[1]))
    exponents, gains = draws.split(targets, own, gain)
    wanted = np.ldexp(draws.significands() * draws.signs(), exponents)
    codes = port.nearest(np.trunc(wanted)) if unit.adder == "integer" else draws.codes(port, wanted)
    columns, scales = _scales(unit, unit.factors, draws, gains)
    totals = port.values(codes).ravel() * step
    factors = np.prod([np.ones_like(totals), *scales.values()], 0)
    addends = _addends(draws, _FP32, (totals * factors)[:, None], targets)
    rows = zip(totals.tolist(), factors.tolist(), _FP32.values(addends).tolist(), strict=True)
    columns |= {"total": codes.ravel().tolist(), "c": addends.tolist()}
    return _with_answers(columns, [_promote(unit, *row) for row in rows], _FP32)


def _register_code(value: float | Fraction, register: Register) -> int:
    """It cuts what lies below the last bit, and wraps."""
    if isinstance(value, float) and not math.isfinite(value):
        return (3 if math.isnan(value) else 1 if value > 0 else 2) << register.width
    half = 2 ** (register.width - 1)
    steps = int(Fraction(value) / Fraction(2) ** register.finest)
    return ((steps + half) % (2 * half) - half) % 2**register.bits


def register_value(code: int, register: Register) -> float | Fraction:
    flags, low = divmod(code, 2**register.width)
    if flags and not low:
        return (math.inf, -math.inf, math.nan)[flags - 1]
    steps = low - 2**register.width if low >> (register.width - 1) else low
    return steps * Fraction(2) ** register.finest


def _exact(unit: Unit, register: Register, draws: Draws) -> dict[str, Columns]:
    """`dot_round` takes the results of `dot`."""
    chunks = _Chunks(unit, draws, _FP32.span, _FP32.digits)
    span = register.finest, register.finest + register.width - 2
    wanted = draws.addends(chunks.sums, chunks.targets, span, _FP32.digits)
    short = np.ldexp(np.frexp(wanted)[0].astype(np.float32).astype(float), np.frexp(wanted)[1])
    wanted = np.where(draws.among("ties"), short, wanted)
    if register.flags:
        specials = np.array([math.inf, -math.inf, math.nan])[draws.whole(0, 2)]
        wanted = np.where(draws.among("specials") & draws.chance(0.2), specials, wanted)
    addends = [_register_code(value, register) for value in wanted.ravel().tolist()]
    results = []
    for i, code in enumerate(addends):
        scale, c = chunks.scale(i, unit.scaled), register_value(code, register)
        pairs = list(zip(chunks.a[i], chunks.b[i], strict=True))
        rough = sum(x * y for x, y in pairs) * scale + (c if isinstance(c, float) else 0)
        if math.isfinite(rough):
            rough = c + Fraction(scale) * sum(Fraction(x) * Fraction(y) for x, y in pairs)
        results.append(_register_code(rough, register))
    rounded = [round_exact(register_value(code, register), "fp32") for code in results]
    return {
        "dot": chunks.columns | {"c": addends, "result": results},
        "dot_round": _with_answers({"total": results}, rounded, _FP32),
    }
