"""The closed form of area: how many of each kind of cell a module in `rtl/` has, in each part."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from gfjax.hardware.circuit import Instance, clog2

# tests/hardware/fit.py fits all but the first two to Yosys's counts.
TRANSISTORS = {
    "gate": 2.0,  # half a NAND's, since synthesis merges many into their neighbours
    "rom": 1.0,  # a bit
    "xor": 4.0,
    "mux": 16.6,
    "signed_mux": 6.7,  # in a shifter that extends a sign
    "full_adder": 37.7,
    "carry": 47.0,  # a bit of a two-input adder, with its carry logic
    "counter": 43.0,  # a bit of a total that lies above its terms
    "rounder": 3.1,  # a bit of a float's code, as it is rounded and chosen
}

Cells = Counter[tuple[str, str]]  # by part and kind
Parameters = dict[str, Any]


def cells(part: str, **counts: float) -> Cells:
    return Counter({(part, kind): count for kind, count in counts.items()})


def cells_in(instance: Instance) -> Cells:
    return _MODULES[instance.module](instance.parameters)


def _negation(part: str, bits: int) -> Cells:
    return cells(part, xor=bits, gate=2 * bits)


def _shifter(part: str, digits: int, width: int, steps: int, *, signed: bool = False) -> Cells:
    """It spreads so many digits over a window. A stage needs only a gate where one input is 0."""
    muxes = gates = 0
    live = min(digits, width)
    for step in range(min(steps, clog2(width))):
        both, live = max(live - 2**step, 0), min(live + 2**step, width)
        muxes, gates = muxes + both, gates + live - both
    return cells(part, signed_mux=muxes + gates) if signed else cells(part, mux=muxes, gate=gates)


def _times(count: int, each: Cells) -> Cells:
    return Counter({key: count * own for key, own in each.items()})


def _decode_float(p: Parameters) -> Cells:
    passes = 1 + (p["SPECIALS"] != "finite") / 2 + (p["SUBNORMALS"] == "flush")
    return cells("decoders", gate=passes * (p["EXP"] + p["MAN"]))


def _decode_integer(p: Parameters) -> Cells:
    return cells("decoders", gate=p["WIDTH"]) + _negation("decoders", p["SIGNED"] * p["WIDTH"])


def _decode_posit(p: Parameters) -> Cells:
    body = p["WIDTH"] - 1
    regime = cells("decoders", gate=2 * body, xor=body) + _shifter("decoders", body, body, body)
    return _negation("decoders", body) + regime


def _decode_takum(p: Parameters) -> Cells:
    body, man = p["WIDTH"] - 1, p["WIDTH"] - 5
    exponent = cells("decoders", gate=body + 14, xor=17, carry=7)
    return _negation("decoders", body) + _shifter("decoders", man, man + 7, 3) + exponent


def _multiply(p: Parameters) -> Cells:
    x, y = p["X_DIGITS"], p["Y_DIGITS"]
    adders, carries = ((x - 1) * (y - 2), x + y - 2) if min(x, y) > 1 else (0, 0)
    array = cells("multipliers", gate=x * y, full_adder=adders, carry=carries)
    return array + cells("exponents", gate=8, xor=1, carry=min(p["X_EXP"], p["Y_EXP"]) - 1)


def _normalise(p: Parameters) -> Cells:
    digits, steps = p["DIGITS"], p["STEPS"]
    exponent = cells("exponents", carry=min(p["EXP"] - 1, steps))
    return (
        _shifter("normaliser", digits, digits, steps)
        + cells("normaliser", gate=2**steps)
        + exponent
    )


def _add(p: Parameters) -> Cells:
    width, exp = max(p["X_DIGITS"], p["Y_DIGITS"]) + 3, p["EXP"]
    swap = cells("shifters", mux=2 * min(p["X_DIGITS"], p["Y_DIGITS"]), gate=2 * width)
    adder = cells("adders", xor=width, carry=width, gate=width) + _negation("adders", width)
    exponents = cells("exponents", carry=exp, mux=exp, xor=exp) + _negation("exponents", exp)
    return swap + _shifter("shifters", width, width, exp) + adder + exponents


def _aligned_sum(p: Parameters) -> Cells:
    lanes, term, exp, top = p["LANES"], p["ALIGN"] + 2, p["EXP"], p["SUM_EXP"]
    total, has_c = term + clog2(lanes) + 1, p["C_DIGITS"] > 1
    lane = _shifter("shifters", p["DIGITS"], term, term) + cells("adders", xor=term)
    lane += cells("exponents", carry=exp, gate=exp + 6)
    compare = cells("exponents", mux=exp, gate=4 * exp) + cells("adders", full_adder=term + 1)
    shared = cells("adders", carry=total, gate=total) + _negation("adders", total)
    addend = _shifter("shifters", p["C_DIGITS"], term - 1, term) + cells("adders", xor=term)
    addend += cells("exponents", carry=3 * top, mux=top, gate=6 * top)
    scale = cells("scales", carry=p["SCALE_EXP"] - 1)
    return _times(lanes, lane) + _times(lanes - 1, compare) + shared + _times(has_c, addend) + scale


def _total(width: int, term: int) -> Cells:
    return cells("adders", carry=min(term, width), counter=max(width - term, 0))


def _exact_sum(p: Parameters) -> Cells:
    lanes, term, digits = p["LANES"], p["TERM"] + 1, p["DIGITS"]
    lane = _negation("adders", digits) + _shifter("shifters", digits, term, p["EXP"], signed=True)
    tree = cells("adders", full_adder=(lanes - 1) * term, gate=p["WIDTH"] * (p["FLAGS"] > 0))
    return _times(lanes, lane) + tree + _total(p["WIDTH"], term + clog2(lanes))


def _integer_sum(p: Parameters) -> Cells:
    """A total that wraps needs no bit above its own."""
    lanes, a, b, width = p["LANES"], p["A_BITS"], p["B_BITS"], p["WIDTH"]
    chunk = a + b + clog2(lanes) if p["SATURATES"] else min(a + b + clog2(lanes), width)
    products = sum(min(a, max(chunk - row, 0)) for row in range(b))
    adders = max(lanes * products - chunk, 0)
    array = cells("multipliers", gate=lanes * products, full_adder=adders)
    return (
        array + _total(max(width, chunk), chunk) + cells("adders", gate=2 * width * p["SATURATES"])
    )


def _round_float(p: Parameters) -> Cells:
    kept, bits = p["MAN"] + 3, p["MAN"] + p["FIELD"]
    rounder = cells("normaliser", rounder=bits, gate=max(p["DIGITS"] - kept, 0))
    if p["SUBNORMALS"] != "gradual":
        return rounder
    digits = min(p["DIGITS"], kept)
    sticky = cells("normaliser", gate=kept + 3 * p["FIELD"])
    return rounder + _shifter("normaliser", digits, kept, kept) + sticky


def _round_posit(p: Parameters) -> Cells:
    kept = p["WIDTH"] + 1
    rounder = cells("normaliser", xor=2 * kept + p["FIELD"], gate=7 * kept + p["DIGITS"])
    return rounder + _shifter("normaliser", kept, kept, kept)


_MODULES: dict[str, Callable[[Parameters], Cells]] = {
    "dot_decode_float": _decode_float,
    "dot_decode_e8m0": lambda p: cells("decoders", gate=8),
    "dot_decode_integer": _decode_integer,
    "dot_decode_posit": _decode_posit,
    "dot_decode_takum": _decode_takum,
    "lookup": lambda p: cells("decoders", rom=p["BITS"]),
    "dot_multiply": _multiply,
    "dot_normalise": _normalise,
    "dot_add": _add,
    "dot_aligned_sum": _aligned_sum,
    "dot_exact_sum": _exact_sum,
    "dot_integer_sum": _integer_sum,
    "dot_round_float": _round_float,
    "dot_round_posit": _round_posit,
}
