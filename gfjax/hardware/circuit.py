"""`Circuit`: instances of the modules in `rtl/`, with their widths. It is priced, or printed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gfjax.formats import Format, NumberFormat
from gfjax.formats.integer import Integer
from gfjax.formats.tapered import Posit, Takum
from gfjax.rounding.quantizer import Quantizer


class Number(NamedTuple):
    """A wire of {nan, inf, zero, sign, exponent, significand}, and what is known of its values.

    A finite one is ±significand · 2^(exponent + base), where both fields are unsigned.
    """

    wire: str
    exp_bits: int
    digits: int
    base: int
    highest: int  # exponent
    finest: int  # each value is a multiple of 2^finest
    top: int  # and less than 2^top in size
    precision: int  # the most digits that a value needs
    slack: int = 0  # the most leading zeros of a significand that is not zero
    special: bool = False  # it may be Inf or NaN

    @property
    def bits(self) -> int:
        return 4 + self.exp_bits + self.digits

    @property
    def lead(self) -> int:
        """With `exponent`, this is the power of two of the top digit."""
        return self.base + self.digits - 1


ONE = Number("6'b000001", 1, 1, 0, 0, 0, 1, 1)
ZERO = ONE._replace(wire="6'b001000")


class Register(NamedTuple):
    """The layout of an integer or fixed-point code, whose last bit is worth 2^finest."""

    width: int
    finest: int
    signed: bool = True
    flags: int = 0  # the bits above it, for Inf and NaN

    @staticmethod
    def of(format: Integer) -> "Register":
        return Register(format.width, -format.point, format.twos_complement)

    @property
    def bits(self) -> int:
        return self.flags + self.width


class Instance(NamedTuple):
    module: str
    parameters: dict[str, Any]
    inputs: dict[str, str]
    output: tuple[str, str]  # the port and its wire
    bits: int  # of that wire
    base: int | None  # if it carries a `Number`
    copies: float  # a fraction stands for one that several units share.
    in_lane: bool
    part: str | None  # of the area, if it is not the module's own


def steps_for(most: int) -> int:
    """The bits that hold 0 to `most`."""
    return max(most.bit_length(), 1)


def clog2(count: int) -> int:
    return (count - 1).bit_length()


class Circuit:
    """One combinational module. Each method adds an instance, and takes its output's name first."""

    def __init__(self, name: str, lanes: int = 1) -> None:
        self.name, self.lanes = name, lanes
        self.inputs: dict[str, int] = {}
        self.instances: list[Instance] = []
        self._count, self._in_lane = 1.0, False
        self._part: str | None = None

    @contextmanager
    def copies(self, count: float, part: str | None = None) -> Iterator[None]:
        """What is added inside counts so many times, and toward this part of the area."""
        before = self._count, self._part
        self._count, self._part = self._count * count, part or self._part
        yield
        self._count, self._part = before

    @contextmanager
    def each_lane(self) -> Iterator[None]:
        """The last wire that is added inside is a bus, with a slice for each lane."""
        self._in_lane = self.lanes > 1
        with self.copies(self.lanes):
            yield
        self._in_lane = False

    def port(self, name: str, bits: int) -> str:
        """Declares an input, and gives the current lane's slice of it."""
        self.inputs[name] = bits * self.lanes if self._in_lane else bits
        return f"{name}[i*{bits}+:{bits}]" if self._in_lane else name

    def place(
        self, module: str, parameters: dict[str, Any], carried: Number | int, **ports: str
    ) -> None:
        """The last of the ports is the output: a number, or a code of so many bits."""
        *inputs, output = ports.items()
        base = carried.base if isinstance(carried, Number) else None
        bits = carried.bits if isinstance(carried, Number) else carried
        where = self._count, self._in_lane, self._part
        instance = Instance(module, parameters, dict(inputs), output, bits, base, *where)
        self.instances.append(instance)

    def decode(self, name: str, code: str, format: NumberFormat | Register | None) -> Number:
        """None stands for e8m0."""
        module, parameters, number = _decoder(name, format)
        self.place(module, parameters, number, code=code, number=name)
        return number

    def multiply(self, name: str, x: Number, y: Number) -> Number:
        highest = x.highest + y.highest
        by_power_of_two = 1 in (x.precision, y.precision)
        product = Number(
            name,
            exp_bits=steps_for(highest),
            digits=x.digits + y.digits,
            base=x.base + y.base,
            highest=highest,
            finest=x.finest + y.finest,
            top=x.top + y.top,
            precision=x.precision + y.precision - by_power_of_two,
            slack=x.slack + y.slack + 1,
            special=x.special or y.special,
        )
        parameters = _widths(x, "X_") | _widths(y, "Y_") | {"EXP": product.exp_bits}
        self.place("dot_multiply", parameters, product, x=x.wire, y=y.wire, product=name)
        return product

    def normalise(self, name: str, x: Number) -> Number:
        """It drops the last digits, where they are sure to be zero."""
        if not x.slack:
            return x
        steps, digits = steps_for(x.slack), min(x.digits, x.precision)
        highest = x.highest + 2**steps - 1
        base = x.base - (2**steps - 1) + x.digits - digits
        normal = x._replace(wire=name, exp_bits=steps_for(highest), digits=digits)
        normal = normal._replace(base=base, highest=highest, slack=0)
        parameters = _widths(x) | {"STEPS": steps} | _widths(normal, "OUT_")
        self.place("dot_normalise", parameters, normal, number=x.wire, normal=name)
        return normal

    def add(self, name: str, x: Number, y: Number, total: Quantizer) -> Number:
        """A sum that is ready to be rounded to `total`, which is y's format."""
        x = self.normalise("addend", x)
        floor, digits = min(x.lead, y.lead), max(x.digits, y.digits) + 4
        highest = max(x.highest + x.lead, y.highest + y.lead) - floor
        result = _sum(name, digits, floor - (digits - 2), highest, x.special or y.special)
        parameters = _widths(x, "X_") | _widths(y, "Y_")
        parameters |= {"X_OFFSET": x.lead - floor, "Y_OFFSET": y.lead - floor}
        parameters |= {"EXP": result.exp_bits, "DOWNWARD": total.rounding == "down"}
        self.place("dot_add", parameters, result, x=x.wire, y=y.wire, sum=name)
        return result

    def aligned_sum(
        self,
        name: str,
        products: Number,
        scale: Number,
        c: Number | None,
        align: int,
        lowest: int | None,
    ) -> Number:
        origin = products.lead - 1 + scale.base
        c = c or ZERO._replace(base=origin)
        floor = min(origin, c.lead)
        least = 0 if lowest is None else max(lowest - floor, 0)
        tops = origin + scale.highest + products.highest, c.lead + c.highest
        digits, highest = align + clog2(4 * self.lanes + 2), max(max(tops) - floor, least)
        special = products.special or scale.special or c.special
        result = _sum(name, digits, floor - align, highest, special)
        parameters = {"LANES": self.lanes, "ALIGN": align} | _widths(products)
        parameters |= _widths(c, "C_") | _widths(scale, "SCALE_")
        parameters |= {"OFFSET": origin - floor, "C_OFFSET": c.lead - floor, "LOWEST": least}
        parameters |= {"SUM_EXP": result.exp_bits}
        ports = {"products": products.wire, "scale": scale.wire, "c": c.wire, "sum": name}
        self.place("dot_aligned_sum", parameters, result, **ports)
        return result

    def exact_sum(self, name: str, terms: Number, lanes: int, c: str, total: Register) -> None:
        parameters = {"LANES": lanes} | _widths(terms)
        parameters |= {"DROP": terms.finest - terms.base, "TERM": terms.top - terms.finest}
        parameters |= {"WIDTH": total.width, "FLAGS": total.flags}
        self.place("dot_exact_sum", parameters, total.bits, products=terms.wire, c=c, result=name)

    def integer_sum(
        self, name: str, a: Register, b: Register, c: str, width: int, *, saturates: bool = False
    ) -> None:
        """Of the lanes of the ports a and b."""
        parameters = {"LANES": self.lanes, "A_BITS": a.width, "A_SIGNED": a.signed}
        parameters |= {"B_BITS": b.width, "B_SIGNED": b.signed}
        parameters |= {"WIDTH": width, "SATURATES": saturates}
        ports = {port: self.port(port, self.lanes * x.width) for port, x in (("a", a), ("b", b))}
        self.place("dot_integer_sum", parameters, width, **ports, c=c, result=name)

    def encode(
        self, name: str, x: Number, total: Quantizer, *, within_float32: bool = False
    ) -> None:
        """Rounds to a code. With `within_float32`, 2^128 and more count as Inf."""
        x, format = self.normalise(f"{x.wire}_normal", x), total.format
        own: dict[str, Any]
        if isinstance(format, Format):
            module, bias, least_bits = "dot_round_float", format.bias, format.exp_bits
            own = {"OUT_EXP": format.exp_bits, "MAN": format.man_bits}
            own |= {"SUBNORMALS": format.subnormals, "SPECIALS": format.specials}
            own |= {"SATURATES": total.overflow == "saturate"}
        else:  # A takum or a codebook has no module, and is priced as a posit.
            module, bias, least_bits = "dot_round_posit", 0, 1
            own = {"WIDTH": format.bits, "ES": format.exp_bits if isinstance(format, Posit) else 2}
        offset = x.lead + bias
        field = max(steps_for(max(-offset, offset + x.highest + 1)), least_bits) + 1
        infinite = 128 + bias if within_float32 and x.top > 128 else 0
        parameters = _widths(x) | {"OFFSET": offset, "FIELD": field, "INFINITE": infinite}
        parameters |= own | {"MODE": total.rounding}
        self.place(module, parameters, format.bits, number=x.wire, code=name)

    def round(
        self, name: str, x: Number, total: Quantizer, *, within_float32: bool = False
    ) -> Number:
        """To a code, and back to a number."""
        self.encode(f"{name}_code", x, total, within_float32=within_float32)
        return self.decode(name, f"{name}_code", total.format)


def _widths(number: Number, prefix: str = "") -> dict[str, Any]:
    return {f"{prefix}EXP": number.exp_bits, f"{prefix}DIGITS": number.digits}


def _sum(name: str, digits: int, base: int, highest: int, special: bool) -> Number:
    top = base + highest + digits
    return Number(
        name, steps_for(highest), digits, base, highest, base, top, digits, digits - 1, special
    )


Decoder = tuple[str, dict[str, Any], Number]  # the module, its parameters and its output


def decoded(format: NumberFormat | Register | None) -> Number:
    """What is known of a format's values."""
    return _decoder("", format)[2]


def _decoder(name: str, format: NumberFormat | Register | None) -> Decoder:
    if format is None:
        return "dot_decode_e8m0", {}, Number(name, 8, 1, -127, 254, -127, 128, 1, special=True)
    if isinstance(format, Format):
        return _float_decoder(name, format)
    if isinstance(format, Integer):
        return _integer_decoder(name, Register.of(format))
    if isinstance(format, Register):
        return _integer_decoder(name, format)
    if isinstance(format, Posit):
        return _posit_decoder(name, format.bits, format.exp_bits)
    if isinstance(format, Takum):
        digits, finest = format.bits - 4, -255 - max(format.bits - 12, 0)
        number = Number(name, 9, digits, -255 - digits, 510, finest, 255, digits, special=True)
        return "dot_decode_takum", {"WIDTH": format.bits}, number
    return _lookup(name, format)


def _float_decoder(name: str, format: Format) -> Decoder:
    man = format.man_bits
    number = Number(
        name,
        exp_bits=format.exp_bits,
        digits=man + 1,
        base=-format.bias - man,
        highest=format.max_exponent + format.bias,
        finest=format.min_exponent - man,
        top=format.max_exponent + 1,
        precision=man + 1,
        slack=man if format.subnormals == "gradual" else 0,
        special=format.specials != "finite",
    )
    parameters = {"EXP": format.exp_bits, "MAN": man, "SIGNED": format.signed}
    kinds = {"SUBNORMALS": format.subnormals, "SPECIALS": format.specials}
    return "dot_decode_float", parameters | kinds, number


def _integer_decoder(name: str, code: Register) -> Decoder:
    width, finest = code.width, code.finest
    precision = width - code.signed
    number = Number(
        name, 1, width, finest, 0, finest, finest + width, precision, width - 1, code.flags > 0
    )
    parameters = {"WIDTH": width, "SIGNED": code.signed, "FLAGS": code.flags}
    return "dot_decode_integer", parameters, number


def _posit_decoder(name: str, width: int, es: int) -> Decoder:
    exp_bits, digits = clog2(width - 1) + es + 1, max(width - es - 2, 1)
    bias, reach = 2 ** (exp_bits - 1), (width - 2) << es
    base = -bias - (digits - 1)
    number = Number(name, exp_bits, digits, base, bias + reach, -reach, reach + 1, digits)
    return "dot_decode_posit", {"WIDTH": width, "ES": es}, number._replace(special=True)


def _lookup(name: str, format: NumberFormat) -> Decoder:
    """A ROM of a table's values. It has a price, and no module."""
    values = format.table.values
    fractions, exponents = np.frexp(values[values != 0])
    used = int(np.bitwise_or.reduce(np.abs(fractions * 2**24).astype(np.int32)))
    digits = 25 - (used & -used).bit_length()
    top, base = int(exponents.max()), int(exponents.min()) - digits
    highest = top - digits - base
    number = Number(name, steps_for(highest), digits, base, highest, base, top, digits)
    return "lookup", {"BITS": len(values) * number.bits}, number
