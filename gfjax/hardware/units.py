"""`Unit`: the hardware that multiplies one chunk of two operands, and adds it to a total."""

import math
from dataclasses import dataclass, replace

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.aligned import Aligned
from gfjax.adders.chips import Chip
from gfjax.adders.exact import ExactAdder
from gfjax.adders.integer import IntegerAdder
from gfjax.adders.scheme import block_length, is_mx
from gfjax.adders.sequential import Sequential
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.formats import Codebook, Format, NumberFormat
from gfjax.formats.integer import Integer
from gfjax.policy.precision import Precision, PrecisionLike, as_precision
from gfjax.rounding.quantizer import FLOAT32, Quantizer, QuantizerLike, as_quantizer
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
    def scale_format(self) -> Format | None:
        """None for e8m0, and where there is no scale."""
        return self.scale.format if self.scale else None

    @property
    def scale_bits(self) -> int:
        return self.scale_format.bits if self.scale_format else 8

    @property
    def quantizer(self) -> Quantizer:
        """One that a `Precision` takes, and that has this operand."""
        bare = "channel" if self.format.needs_scale else None
        return Quantizer(self.format, scale=self.scale or bare)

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
    chip: Chip | None = None

    @staticmethod
    def of(accumulator: Accumulator | None, left: Quantizer, right: Quantizer) -> "Unit":
        """It refuses what the simulator refuses."""
        a, b = Operand.of(left), Operand.of(right)
        if accumulator is None:
            return _standard(a, b)
        adder = accumulator.spelled_out(left, right)
        unit = Unit(a, b, "sequential", adder.chunk, adder.format, promote=adder.promote)
        if isinstance(accumulator, Chip):
            row = accumulator.row_for(left, right)
            method = {"exact": "rounded", "tree": "tree"}.get(row.method, "aligned")
            unit = replace(unit, adder=method, lanes=row.chunk, total=row.format)
            return replace(unit, align=row.align or 0, lowest=row.lowest, chip=accumulator)
        if isinstance(adder, Aligned):
            return replace(unit, adder="aligned", align=adder.align or 0)
        if isinstance(adder, IntegerAdder):
            return _promoting_each_block(replace(unit, adder="integer"))
        if isinstance(adder, ExactAdder):
            return replace(unit, adder="exact")
        if isinstance(adder, Sequential):
            unit = replace(unit, inner=adder.inner, product=adder.product)
            return replace(unit, adder="tree") if adder.tree else unit
        raise GfjaxError(f"gfjax has no hardware for the adder {adder}, and so no price")

    @property
    def accumulator(self) -> Accumulator:
        """The adder of one step, which does not promote."""
        if self.chip:
            return Accumulator(str(self.chip.name))
        if self.adder == "aligned":
            return Accumulator(self.total, chunk=self.lanes, align=self.align)
        if self.adder in ("integer", "exact"):
            return Accumulator("exact" if self.adder == "exact" else self.total, chunk=self.lanes)
        is_tree = self.adder == "tree"
        return Accumulator(
            self.total, chunk=self.lanes, inner=self.inner, product=self.product, tree=is_tree
        )

    @property
    def operands(self) -> dict[str, Operand]:
        return {"a": self.a, "b": self.b}

    @property
    def scaled(self) -> dict[str, Operand]:
        """By port, the operands that have block scales."""
        return {port: x for port, x in self.operands.items() if x.scale}

    @property
    def factors(self) -> dict[str, Operand]:
        """Those whose scales multiply the total as it is promoted."""
        if self.adder == "aligned":
            return {port: x for port, x in self.scaled.items() if not is_mx(x.scale)}
        return self.scaled if self.adder == "integer" or self.chip else {}

    @property
    def scaled_terms(self) -> dict[str, Operand]:
        """Those whose scales multiply the terms."""
        return {port: x for port, x in self.scaled.items() if port not in self.factors}

    @property
    def rounds_factor(self) -> bool:
        """Whether the factors' product is rounded to float32. An MX scale's is not."""
        return not any(is_mx(x.scale) for x in self.factors.values())

    @property
    def promotes_inside(self) -> bool:
        """Whether each chunk is scaled and promoted, so that the total is the float32 one."""
        has_module = self.adder in ("aligned", "integer")
        return has_module and bool(self.factors) and self.promote == self.lanes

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
        if self.promote:
            parts.append(f"promoted every {self.promote} terms")
        return ", ".join(parts) + (f" ({self.chip.name})" if self.chip else "")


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


def as_operand(format: QuantizerLike) -> Quantizer:
    """An integer needs no scale here, since a unit takes its codes."""
    quantizer = as_quantizer(format)
    is_bare = quantizer.format.needs_scale and not quantizer.scale
    return Quantizer(quantizer, scale=1) if is_bare else quantizer


def read_precision(given: PrecisionLike) -> Precision:
    """As `as_precision`, but it takes a bare integer format too."""
    is_format = not isinstance(given, Precision | Accumulator | None)
    return as_precision(as_operand(given) if is_format else given)  # type: ignore[arg-type]
