"""The closed form of area: how many of each kind of cell a module in `rtl/` has."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gfjax.hardware.circuit import Instance, clog2

Counts = dict[str, float]
Parameters = dict[str, Any]


class Cell(NamedTuple):
    part: str
    transistors: float


# `python -m benchmarks.silicon fit` fits the transistors to Yosys's counts.
CELLS = {
    "code bit": Cell("decoders", 6.0),
    "negated bit": Cell("decoders", 30.0),
    "tapered mux": Cell("decoders", 14.0),
    "rom bit": Cell("decoders", 1.0),
    "partial product": Cell("multipliers", 44.0),
    "integer partial product": Cell("multipliers", 44.0),
    "exponent bit": Cell("exponents", 36.0),
    "compared bit": Cell("exponents", 36.0),
    "shifter mux": Cell("shifters", 12.0),
    "shifter gate": Cell("shifters", 6.0),
    "term bit": Cell("adders", 50.0),
    "fixed term bit": Cell("adders", 40.0),
    "carry bit": Cell("adders", 45.0),
    "addend bit": Cell("adders", 120.0),
    "normaliser mux": Cell("normaliser", 14.0),
    "rounded bit": Cell("normaliser", 50.0),
}


def counts_of(instance: Instance) -> Counts:
    return _MODULES[instance.module](instance.parameters)


def _shifter(digits: int, width: int, steps: int) -> tuple[int, int]:
    """The multiplexers and the plain gates that spread so many digits over a window."""
    muxes = gates = 0
    live = min(digits, width)
    for step in range(min(steps, clog2(width))):
        both, live = max(live - 2**step, 0), min(live + 2**step, width)
        muxes, gates = muxes + both, gates + live - both
    return muxes, gates


def _full_shifter(width: int, steps: int) -> float:
    """In multiplexers, of which a plain gate is half."""
    muxes, gates = _shifter(width, width, steps)
    return muxes + gates / 2


def _decode_integer(p: Parameters) -> Counts:
    return {"code bit": p["WIDTH"], "negated bit": p["SIGNED"] * (p["WIDTH"] - 1)}


def _decode_tapered(width: int, steps: int) -> Counts:
    muxes = _full_shifter(width - 1, steps)
    return {"code bit": width, "negated bit": width - 2, "tapered mux": muxes}


def _multiply(p: Parameters) -> Counts:
    x, y = p["X_DIGITS"], p["Y_DIGITS"]
    array = 0 if 1 in (x, y) else (x - 0.5) * (y - 0.5)
    return {"partial product": array, "exponent bit": min(p["X_EXP"], p["Y_EXP"]) - 0.5}


def _normalise(p: Parameters) -> Counts:
    muxes = _full_shifter(p["DIGITS"], p["STEPS"])
    return {"normaliser mux": muxes, "exponent bit": min(p["EXP"], p["STEPS"])}


def _add(p: Parameters) -> Counts:
    width = max(p["X_DIGITS"], p["Y_DIGITS"]) + 3
    muxes = _full_shifter(width, p["EXP"]) + p["X_DIGITS"] + p["Y_DIGITS"]
    return {"addend bit": width, "shifter mux": muxes, "exponent bit": 3 * p["EXP"]}


def _aligned_sum(p: Parameters) -> Counts:
    lanes, term = p["LANES"], p["ALIGN"] + 2
    muxes, gates = _shifter(p["DIGITS"], term, term)
    c_muxes, c_gates = _shifter(p["C_DIGITS"], term - 1, term) if p["C_DIGITS"] > 1 else (0, 0)
    return {
        "compared bit": (lanes - 1) * p["EXP"] + p["SUM_EXP"],
        "exponent bit": lanes * p["EXP"] + 3 * p["SUM_EXP"],
        "shifter mux": lanes * muxes + c_muxes,
        "shifter gate": lanes * gates + c_gates,
        "term bit": lanes * (term + 1),
        "carry bit": 2 * (term + clog2(lanes)),
    }


def _exact_sum(p: Parameters) -> Counts:
    lanes, term = p["LANES"], p["TERM"] + 1
    muxes, gates = _shifter(p["DIGITS"], term, p["EXP"])
    return {
        "negated bit": lanes * p["DIGITS"],
        "shifter mux": lanes * (muxes + gates),
        "fixed term bit": (lanes - 1) * term,
        "carry bit": p["WIDTH"],
    }


def _integer_sum(p: Parameters) -> Counts:
    products = p["LANES"] * p["A_BITS"] * p["B_BITS"]
    return {"integer partial product": products, "carry bit": p["WIDTH"] * (1 + p["SATURATES"] / 4)}


def _round(p: Parameters, kept: int, shifts: bool) -> Counts:
    muxes = _full_shifter(kept, kept) if shifts else 0
    return {"normaliser mux": muxes, "rounded bit": kept + p["FIELD"]}


_MODULES: dict[str, Callable[[Parameters], Counts]] = {
    "dot_decode_float": lambda p: {"code bit": p["EXP"] + p["MAN"]},
    "dot_decode_e8m0": lambda p: {"code bit": 4},
    "dot_decode_integer": _decode_integer,
    "dot_decode_posit": lambda p: _decode_tapered(p["WIDTH"], clog2(p["WIDTH"] - 1)),
    "dot_decode_takum": lambda p: _decode_tapered(p["WIDTH"] + 2, 3),
    "lookup": lambda p: {"rom bit": p["BITS"]},
    "dot_multiply": _multiply,
    "dot_normalise": _normalise,
    "dot_add": _add,
    "dot_aligned_sum": _aligned_sum,
    "dot_exact_sum": _exact_sum,
    "dot_integer_sum": _integer_sum,
    "dot_round_float": lambda p: _round(p, p["MAN"] + 3, p["SUBNORMALS"] == "gradual"),
    "dot_round_posit": lambda p: _round(p, p["WIDTH"] + 1, True),
}
