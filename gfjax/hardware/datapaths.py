"""The circuits of each kind of unit."""

import functools
from dataclasses import replace
from typing import NamedTuple

from gfjax.formats import Format
from gfjax.formats.integer import Integer
from gfjax.hardware.circuit import ONE, Circuit, Number, Register, clog2, decoded
from gfjax.hardware.units import Operand, Unit, common_block
from gfjax.rounding.quantizer import FLOAT32, Quantizer

HEADROOM = 16  # an exact total holds 2^16 of the largest products


class Design(NamedTuple):
    dot: Circuit
    second: Circuit | None = None  # it takes the total, and rounds it or promotes it
    register: Register | None = None  # the layout of an exact total

    @property
    def circuits(self) -> list[Circuit]:
        return [self.dot, self.second] if self.second else [self.dot]


@functools.lru_cache(maxsize=256)
def design_of(unit: Unit) -> Design:
    dot = Circuit("dot", unit.lanes)
    if unit.adder == "exact":
        register, second = _exact(dot, unit), Circuit("dot_round")
        with second.copies(0):  # it works once for a whole sum
            total = second.decode("value", second.port("total", register.bits), register)
            second.encode("result", total, FLOAT32)
        return Design(dot, second, register)
    if unit.promotes_inside:
        _promote(dot, unit, _block_sum(dot, unit))
        return Design(dot)
    builders = {"aligned": _aligned, "integer": _integer, "rounded": _rounded}
    builders.get(unit.adder, _in_turn)(dot, unit)
    if not unit.promote:
        return Design(dot)
    second = Circuit("dot_promote")
    with second.copies(unit.lanes / unit.promote, "promotion"):
        _promote(second, unit, _finished_total(second, unit))
    return Design(dot, second)


def _products(dot: Circuit, unit: Unit, *, normal: bool = False) -> Number:
    """With `normal`, an integer has the exponent of its leading one."""
    with dot.each_lane():
        numbers = []
        for port, operand in unit.operands.items():
            x = dot.decode(f"{port}_number", dot.port(port, operand.format.bits), operand.format)
            if normal and operand.is_integer:
                x = dot.normalise(f"{port}_normal", x)
            numbers.append(x)
        return dot.multiply("products", *numbers)


def _scale(circuit: Circuit, unit: Unit, operands: dict[str, Operand], name: str) -> Number | None:
    """The product of these operands' block scales."""
    if not operands:
        return None
    for port, operand in unit.operands.items():
        circuit.port(f"{port}_scale", operand.scale_bits)
    scales = [
        circuit.decode(f"{port}_{name}", f"{port}_scale", operand.scale_format)
        for port, operand in operands.items()
    ]
    return circuit.multiply(name, *scales) if len(scales) == 2 else scales[0]


def _term_scale(dot: Circuit, unit: Unit) -> Number | None:
    """A chunk that spans several blocks needs one for each."""
    blocks = unit.lanes / (common_block(unit.scaled_terms) or unit.lanes)
    with dot.copies(max(blocks, 1), "scales"):
        return _scale(dot, unit, unit.scaled_terms, "gain")


def _addend(circuit: Circuit, total: Quantizer) -> Number:
    return circuit.decode("c_number", circuit.port("c", total.format.bits), total.format)


def _aligned_sum(dot: Circuit, unit: Unit, *, with_c: bool) -> Number:
    products, scale = _products(dot, unit, normal=True), _term_scale(dot, unit) or ONE
    c = _addend(dot, unit.total) if with_c else None
    return dot.aligned_sum("chunk", products, scale, c, unit.align, unit.lowest)


def _aligned(dot: Circuit, unit: Unit) -> None:
    dot.encode("result", _aligned_sum(dot, unit, with_c=True), unit.total, within_float32=True)


def _integers(unit: Unit) -> tuple[Register, Register]:
    assert isinstance(unit.a.format, Integer) and isinstance(unit.b.format, Integer)
    return Register.of(unit.a.format), Register.of(unit.b.format)


def _integer(dot: Circuit, unit: Unit) -> None:
    width, saturates = unit.total.format.bits, unit.total.overflow == "saturate"
    dot.integer_sum("result", *_integers(unit), dot.port("c", width), width, saturates=saturates)


def _register_for(unit: Unit, room: int) -> Register:
    """It holds any sum of 2^room bare products."""
    if unit.a.is_integer and unit.b.is_integer:
        a, b = _integers(unit)
        product = a.width + b.width if a.signed or b.signed else a.width + b.width + 1
        return Register(product + room, a.finest + b.finest)
    return _holding(_products(Circuit(""), unit), room)


def _holding(terms: Number, room: int) -> Register:
    width = terms.top - terms.finest + room + 1
    return Register(width, terms.finest, flags=2 if terms.special else 0)


def _fixed_sum(dot: Circuit, unit: Unit, name: str, c: str, register: Register) -> None:
    if unit.a.is_integer and unit.b.is_integer:
        dot.integer_sum(name, *_integers(unit), c, register.width)
    else:
        dot.exact_sum(name, _products(dot, unit), unit.lanes, c, register)


def _exact_chunk(dot: Circuit, unit: Unit) -> Number:
    """The exact sum of the bare products."""
    register = _register_for(unit, clog2(unit.lanes))
    _fixed_sum(dot, unit, "chunk_code", f"{register.bits}'d0", register)
    return dot.decode("chunk", "chunk_code", register)


def _exact(dot: Circuit, unit: Unit) -> Register:
    scale = _term_scale(dot, unit)
    if scale is None:
        register = _register_for(unit, max(HEADROOM, clog2(unit.lanes)))
        _fixed_sum(dot, unit, "result", dot.port("c", register.bits), register)
        return register
    chunk = _exact_chunk(dot, unit)
    with dot.copies(1, "scales"):
        scaled = dot.multiply("scaled", chunk, scale)
    register = _holding(scaled, HEADROOM)
    dot.exact_sum("result", scaled, 1, dot.port("c", register.bits), register)
    return register


def _rounded(dot: Circuit, unit: Unit) -> None:
    """An exact sum that is rounded at once, priced as a window with room for each of its terms."""
    product = decoded(unit.a.format).digits + decoded(unit.b.format).digits
    _aligned(dot, replace(unit, align=unit.lanes * product + decoded(unit.total.format).digits))


def _in_turn(dot: Circuit, unit: Unit) -> None:
    """Each sum is rounded. With one lane and exact products, it is the fused multiply-add."""
    term, scale = _products(dot, unit), _term_scale(dot, unit)
    if scale:
        with dot.copies(unit.lanes, "scales"):
            term = dot.multiply("scaled", term, scale)
    if unit.product:
        with dot.copies(unit.lanes):
            term = dot.round("product", term, unit.product)
    if unit.lanes > 1:
        with dot.copies(unit.lanes - 1):
            so_far = dot.decode("so_far", "so_far_code", unit.inner.format)
            dot.encode("part", dot.add("inner", term, so_far, unit.inner), unit.inner)
        term = dot.decode("chunk", "part", unit.inner.format)
    _accumulate(dot, term, unit.total)


def _accumulate(circuit: Circuit, term: Number, total: Quantizer) -> None:
    circuit.encode("result", circuit.add("unrounded", term, _addend(circuit, total), total), total)


def _block_sum(dot: Circuit, unit: Unit) -> Number:
    """The total of one chunk from zero. Where that loses no bit, it is a fixed-point sum."""
    total = unit.total.format
    register = _register_for(unit, clog2(unit.lanes))
    if unit.adder == "integer":
        if register.width <= total.bits:
            return _exact_chunk(dot, unit)
        saturates = unit.total.overflow == "saturate"
        zero = f"{total.bits}'d0"
        dot.integer_sum("chunk_code", *_integers(unit), zero, total.bits, saturates=saturates)
        return dot.decode("chunk", "chunk_code", register._replace(width=total.bits))
    terms = _products(Circuit(""), unit)
    is_lossless = (
        isinstance(total, Format)
        and not (unit.scaled_terms or terms.special)
        and terms.top - 2 - unit.align <= terms.finest
        and register.width <= total.man_bits + 2
        and total.min_exponent < terms.finest
        and terms.finest + register.width <= total.max_exponent
    )
    if is_lossless:
        return _exact_chunk(dot, unit)
    chunk = _aligned_sum(dot, unit, with_c=False)
    return dot.round("total", chunk, unit.total, within_float32=True)


def total_register(unit: Unit) -> Register:
    """The low bits of an integer total, which hold all that it can reach before it is promoted."""
    assert unit.promote
    register = _register_for(unit, clog2(unit.promote))
    return register._replace(width=min(register.width, unit.total.format.bits))


def _finished_total(second: Circuit, unit: Unit) -> Number:
    code = second.port("total", unit.total.format.bits)
    if unit.adder != "integer":
        return second.decode("value", code, unit.total.format)
    register = total_register(unit)
    return second.decode("value", f"{code}[{register.width - 1}:0]", register)


def _promote(circuit: Circuit, unit: Unit, total: Number) -> None:
    """c + total · (a_scale · b_scale), with each step in float32."""

    def as_float32(x: Number) -> Number:
        fits = x.precision <= 24 and x.finest >= -149 and x.top <= 128
        return x if fits else circuit.round(f"{x.wire}_float", x, FLOAT32)

    with circuit.copies(1, "scales"):
        if scale := _scale(circuit, unit, unit.factors, "factor"):
            scale = as_float32(scale) if unit.rounds_factor else scale
            total = as_float32(circuit.multiply("scaled", as_float32(total), scale))
    with circuit.copies(1, "promotion"):
        _accumulate(circuit, total, FLOAT32)
