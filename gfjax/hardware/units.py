"""`Unit`: the hardware that multiplies one chunk of two operands, and adds it to a total."""

import math
from dataclasses import dataclass, replace

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.aligned import Aligned
from gfjax.adders.chips import Chip
from gfjax.adders.scheme import block_length, is_mx
from gfjax.adders.sequential import Sequential
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.formats import Codebook, NumberFormat
from gfjax.formats.integer import Integer
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import Scale

LANES, ALIGN = 16, 25  # of the unit that stands in where there is no accumulator


@dataclass(frozen=True)
class Operand:
    """All of a quantizer that its unit sees: no rounding, and no scale for a tensor or channel."""

    format: NumberFormat
    scale: Scale | None = None  # of a block

    @staticmethod
    def of(quantizer: Quantizer) -> "Operand":
        scale, length = quantizer.scale, block_length(quantizer.scale)
        return Operand(quantizer.format, Scale(length, scale.format) if scale and length else None)

    @property
    def is_integer(self) -> bool:
        return isinstance(self.format, Integer)

    @property
    def scale_bits(self) -> int:
        return self.scale.format.bits if self.scale and self.scale.format else 8

    def __str__(self) -> str:
        return str(Quantizer(self.format, scale=self.scale))


@dataclass(frozen=True)
class Unit:
    a: Operand
    b: Operand
    adder: str  # aligned, integer, exact, sequential or tree; or rounded, for one exact chunk
    lanes: int
    total: Quantizer = FLOAT32
    align: int = 0
    lowest: int | None = None  # the lowest exponent that terms are aligned to
    promote: int | None = None  # after so many terms, the total moves on to a float32 one
    inner: Quantizer = FLOAT32
    product: Quantizer | None = None
    chip: str | None = None  # if its adder is only like that chip's

    @staticmethod
    def of(accumulator: Accumulator | None, left: Quantizer, right: Quantizer) -> "Unit":
        """It refuses what the simulator refuses."""
        a, b = Operand.of(left), Operand.of(right)
        if accumulator is None:
            return _standard(a, b)
        adder = accumulator.spelled_out(left, right)
        unit = Unit(a, b, "sequential", adder.chunk, adder.format, promote=adder.promote)
        if isinstance(adder, Aligned):
            assert adder.align is not None
            row = accumulator.row_for(left, right) if isinstance(accumulator, Chip) else None
            return replace(unit, adder="aligned", align=adder.align, lowest=row and row.lowest)
        if isinstance(adder, Sequential):
            return replace(unit, inner=adder.inner, product=adder.product)
        raise GfjaxError(f"gfjax has no hardware for the adder {adder}, and so no price")

    @property
    def factors(self) -> dict[str, Operand]:
        """By port, the operands whose block scales multiply the total as it is promoted."""
        if self.adder not in ("aligned", "integer"):
            return {}
        scaled = {port: x for port, x in (("a", self.a), ("b", self.b)) if x.scale}
        return {p: x for p, x in scaled.items() if self.adder == "integer" or not is_mx(x.scale)}

    @property
    def scaled_terms(self) -> dict[str, Operand]:
        """By port, the operands whose block scales multiply the terms."""
        scaled = {port: x for port, x in (("a", self.a), ("b", self.b)) if x.scale}
        return {port: x for port, x in scaled.items() if port not in self.factors}

    @property
    def promotes_inside(self) -> bool:
        """Whether each chunk is scaled and promoted, so that the total is the float32 one."""
        return bool(self.factors) and self.promote == self.lanes

    def __str__(self) -> str:
        into = f"into {self.total}"
        how = {
            "aligned": f"aligned at {self.align} bits {into}",
            "integer": into,
            "exact": "into an exact total",
            "rounded": f"summed exactly {into}",
            "tree": f"as a tree in {self.inner} {into}",
            "sequential": f"summed in {self.inner} {into}" if self.lanes > 1 else into,
        }[self.adder]
        parts = [f"{self.a} × {self.b}", counted(self.lanes, "lane"), how]
        if self.product:
            parts.insert(2, f"products in {self.product}")
        if self.lowest is not None:
            parts.append(f"exponents from {self.lowest}")
        if self.promote:
            parts.append(f"promoted every {self.promote} terms")
        return ", ".join(parts) + (f", like {self.chip}" if self.chip else "")


def _standard(a: Operand, b: Operand) -> Unit:
    if a.is_integer and b.is_integer:
        return _promoting_each_block(Unit(a, b, "integer", LANES, Quantizer("int32")))
    return _promoting_each_block(Unit(a, b, "aligned", LANES, align=ALIGN))


def _promoting_each_block(unit: Unit) -> Unit:
    return replace(unit, promote=common_block(unit.factors))


def common_block(operands: dict[str, Operand]) -> int | None:
    """The longest run of terms in which none of their scales changes."""
    return math.gcd(*(block_length(x.scale) or 0 for x in operands.values())) or None


def is_unpacked(weights: Quantizer, other: Quantizer) -> bool:
    """Whether weights are turned into the other operand's format before they are multiplied."""
    if isinstance(weights.format, Codebook):
        return True
    return isinstance(weights.format, Integer) and not isinstance(other.format, Integer)


def priced_unit(
    accumulator: Accumulator | None, left: Quantizer, right: Quantizer, roles: tuple[str, str]
) -> Unit:
    """The unit of a matmul whose operands have these roles, once its weights are unpacked."""
    if accumulator:
        accumulator.spelled_out(left, right)  # for its refusals
    if roles[1] == "weights" and is_unpacked(right, left):
        right = left
    elif roles[0] == "weights" and is_unpacked(left, right):
        left = right
    return Unit.of(accumulator, left, right)
