"""`Alignment`: an aligned accumulator, resolved against the formats of one matmul's operands."""

import math
from typing import NamedTuple

from gfjax.adders.accumulator import Accumulator, check_promote
from gfjax.adders.chips import ChipRow, rows_of
from gfjax.errors import GfjaxError
from gfjax.formats import Format
from gfjax.rounding.grid import Kernel, kernel_of
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import Scale

NO_FLOOR = -500  # below the exponent of any product


class Operand(NamedTuple):
    """What an aligned sum needs to know of an operand's format."""

    floor: int  # the exponent that its subnormal numbers have
    digits: int  # of its significand, in bits
    moderate: bool  # its products lie far from both ends of float32's range
    scale: Scale | None

    @staticmethod
    def of(quantizer: Quantizer) -> "Operand":
        if quantizer.learnable:
            raise GfjaxError(
                f"an aligned adder applies scales after its sum, but {quantizer} has a scale that "
                "is an array or gets a gradient, which is multiplied in before; use one fixed "
                "number, or scale='channel'"
            )
        fmt, scale = quantizer.format, kernel_of(quantizer).scale
        moderate = fmt.smallest >= 2.0**-45 and fmt.largest <= 2.0**45 and not _in_exponents(scale)
        return Operand(_floor(fmt), fmt.man_bits + 1, moderate, scale)

    @property
    def scaled_inside(self) -> bool:
        """Whether its scales move the terms' exponents, as MX hardware has them do."""
        return _in_exponents(self.scale)


def _floor(fmt: Format) -> int:
    has_subnormals = fmt.subnormal_limit > fmt.smallest
    return math.frexp(fmt.subnormal_limit)[1] - 1 if has_subnormals else NO_FLOOR


def _block_length(scale: Scale | None) -> int | None:
    return scale.block[-1] if scale and isinstance(scale.block, tuple) else None


def _in_exponents(scale: Scale | None) -> bool:
    return bool(scale and scale.format is None and _block_length(scale))


class Alignment(NamedTuple):
    """All that selects the program of one aligned matmul."""

    chunk: int
    align: int
    promote: int | None
    lowest: int  # the lowest exponent that terms are aligned to
    kernel: Kernel  # the total's
    total: Quantizer | None  # a chip's. Any other is run-time data.
    operands: tuple[Operand, Operand]


def chip_row(chip: str, left: Quantizer, right: Quantizer) -> ChipRow:
    """The row for a matmul with these operands."""
    rows = rows_of(chip)
    for row in rows:
        if row.takes(left.format, right.format):
            return row
    widest = max(left.format.bits, right.format.bits)
    nearest = rows[-1] if widest <= 8 and len(rows[-1].operands) > 1 else rows[0]
    kinds = ", ".join("/".join(row.operands) for row in rows)
    raise GfjaxError(
        f"{chip} has no tensor core for {left} × {right}: both operands must be of one of the "
        f"kinds {kinds}. Set their formats, as in matmul={rows[0].operands[0]!r}, or spell out an "
        f"adder like the chip's: {nearest.spelled_out()}"
    )


def alignment_of(accumulator: Accumulator, left: Quantizer, right: Quantizer) -> Alignment:
    """It refuses operands that the accumulator cannot take."""
    row = chip_row(accumulator.chip, left, right) if accumulator.chip else None
    adder = row or accumulator
    assert adder.align is not None
    found = Alignment(
        chunk=adder.chunk,
        align=adder.align,
        promote=accumulator.promote,
        lowest=row.lowest if row and row.lowest else NO_FLOOR,
        kernel=kernel_of(adder.format),
        total=row.format if row else None,
        operands=(Operand.of(left), Operand.of(right)),
    )
    check_promote(found.promote, found.chunk)
    _check_blocks(found, row, (left, right))
    return found


def _check_blocks(found: Alignment, row: ChipRow | None, operands: tuple[Quantizer, ...]) -> None:
    """A scale that the adder cannot apply itself must stay the same between two promotions."""
    takes_mx = row is None or row.mx
    lengths = {
        str(q): length
        for q in operands
        if (length := _block_length(q.scale)) and not (takes_mx and _in_exponents(q.scale))
    }
    common = math.gcd(*lengths.values())
    if not lengths or (found.promote and common % found.promote == 0):
        return
    if fitting := [n for n in range(found.chunk, common + 1, found.chunk) if common % n == 0]:
        fix = f"use promote={min(fitting, key=lambda n: abs(n - (found.promote or common)))}"
        fix += f", or spell out the adder: {row.spelled_out()}" if row and _all_mx(found) else ""
    elif row:
        fix = f"use blocks of a multiple of {row.chunk}, which is the chunk of {row.chip}"
    else:
        fix = f"use chunk={math.gcd(common, found.chunk)} and promote={common}"
    raise GfjaxError(
        f"the block scales of {' and '.join(lengths)} can only multiply the total as it is "
        f"promoted, so `promote` must divide the block of {common}; {fix}"
    )


def _all_mx(found: Alignment) -> bool:
    return all(each.scaled_inside or not _block_length(each.scale) for each in found.operands)


def spelled_out(accumulator: Accumulator, left: Quantizer, right: Quantizer) -> Accumulator:
    """The adder of one matmul, with a chip's name replaced by what it stands for."""
    found = alignment_of(accumulator, left, right)
    total = found.total or accumulator.format
    return Accumulator(total, chunk=found.chunk, align=found.align, promote=found.promote)
