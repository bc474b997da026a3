"""Which units have Verilog, and what they leave to the hardware around them."""

import math
from dataclasses import replace

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.aligned import MAX_CHUNK
from gfjax.adders.amd import AmdChip
from gfjax.errors import GfjaxError
from gfjax.formats import Format, get_format
from gfjax.formats.integer import Integer
from gfjax.formats.tapered import Posit, Tapered
from gfjax.hardware.circuit import decoded
from gfjax.hardware.units import ALIGN, LANES, Operand, Unit, common_block
from gfjax.policy.precision import Precision
from gfjax.rounding.quantizer import FLOAT32, Quantizer, to_nearest


def buildable_unit(precision: Precision) -> Unit:
    """That of its forward matmul, or a refusal that names the nearest unit with Verilog."""
    operands = precision.operands()
    unit = Unit.of(precision.accumulator, operands["activations"], operands["weights"])
    causes, nearest = [], unit
    while obstacle := _obstacle(nearest):
        cause, nearest = obstacle
        causes.append(cause)
    if causes:
        raise GfjaxError(
            f"there is no Verilog for {unit}: {causes[0]}. "
            f"The nearest unit that can be built is {_precision_of(nearest)!r}"
        )
    return unit


def _precision_of(unit: Unit) -> Precision:
    adder = unit.accumulator
    if unit.promote and unit.adder == "aligned":
        adder = Accumulator(adder.name or adder.format, **adder.options, promote=unit.promote)
    return Precision(activations=unit.a.quantizer, weights=unit.b.quantizer, accumulator=adder)


def _as_aligned(unit: Unit, lanes: int) -> Unit:
    aligned = Unit(unit.a, unit.b, "aligned", lanes, unit.total, ALIGN)
    return replace(aligned, promote=common_block(aligned.factors) or unit.promote)


def _has_inexact_values(operand: Operand) -> bool:
    """Whether an element times its scale may be no float32."""
    if operand.scale_format is None:
        return False
    return decoded(operand.format).precision + decoded(operand.scale_format).precision > 24


def _obstacle(unit: Unit) -> tuple[str, Unit] | None:
    """One reason why it cannot be built, and a unit without that."""
    for port, operand in unit.operands.items():
        if not isinstance(operand.format, Format | Integer | Tapered):
            bf16 = Operand(get_format("bf16"))
            unpacked = replace(unit, a=bf16) if port == "a" else replace(unit, b=bf16)
            if not unpacked.scaled and not unit.chip:
                unpacked = replace(unpacked, promote=None)
            return "a codebook has no arithmetic of its own", unpacked
    if unit.total.rounding == "stochastic":
        total = to_nearest(unit.total)
        return "stochastic rounding has no one right answer", replace(unit, total=total)
    if not isinstance(unit.total.format, Format | Integer | Posit):
        return "a total is a float, an integer or a posit", replace(unit, total=FLOAT32)
    if isinstance(unit.chip, AmdChip):
        return "AMD's adders have rules of their own", _as_aligned(unit, unit.lanes)
    if unit.adder in ("sequential", "tree") and unit.lanes > 1:
        return "it rounds inside a chunk", _as_aligned(unit, unit.lanes)
    if unit.product:
        return "it rounds each product", replace(unit, product=None)
    if any(map(_has_inexact_values, unit.scaled_terms.values())):
        return "its scaled operands are rounded to float32", _as_aligned(unit, LANES)
    if unit.lanes > MAX_CHUNK:
        lanes = math.gcd(unit.promote or MAX_CHUNK, MAX_CHUNK)
        return f"a unit has at most {MAX_CHUNK} lanes", replace(unit, lanes=lanes)
    if (block := math.gcd(common_block(unit.scaled) or 0, unit.promote or 0)) % unit.lanes:
        shorter = replace(unit, lanes=math.gcd(block, unit.lanes), chip=None, lowest=None)
        return f"its chunk must divide the block of {block}", shorter
    return None


def left_outside(precision: Precision) -> list[str]:
    """Sentences on what the simulator does, and `dot` does not."""
    operands = [precision.operands()[role] for role in ("activations", "weights")]
    scales = [q.scale for q in operands if q.scale and not _is_one(q)]
    notes = []
    if any(not isinstance(scale.block, tuple) or scale.two_level for scale in scales):
        notes.append(
            "Scales for a whole tensor or channel are applied outside. The unit takes them as 1."
        )
    if any(q.zero_point_bits for q in operands):
        notes.append("Zero points are applied outside. The unit takes them as 0.")
    if any(q.hadamard for q in operands):
        notes.append("The Hadamard transform is applied outside, before the operands are rounded.")
    return notes


def _is_one(quantizer: Quantizer) -> bool:
    return quantizer.scale == Quantizer(quantizer.format, scale=1).scale
