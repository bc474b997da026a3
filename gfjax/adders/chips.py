"""The adders of NVIDIA's tensor cores.

The parameters are from Khattak and Mikaitis, 2025, Accurate Models of NVIDIA Tensor Cores,
arXiv:2512.07004. See also Xie et al., 2025, MMA-Sim, arXiv:2511.10909.
"""

from typing import ClassVar, NamedTuple

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.aligned import AlignedScheme, check_blocks, check_promote
from gfjax.adders.alignment import NO_FLOOR, Operand
from gfjax.adders.scheme import Scheme, block_length, is_mx
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.rounding.grid import kernel_of
from gfjax.rounding.quantizer import Quantizer


class ChipRow(NamedTuple):
    """How one chip sums the products of one kind of operand."""

    chip: str
    operands: tuple[str, ...]  # each of the two may have any of these formats
    chunk: int
    align: int | None
    total: str  # its format
    lowest: int | None  # terms are never aligned to a lower exponent
    evidence: str
    mx: bool = False  # the unit applies e8m0 block scales itself
    method: str = "fused"  # the total is one more aligned term; `amd.py` has the others
    rounding: str = "toward_zero"  # of the total

    @property
    def format(self) -> Quantizer:
        return Quantizer(self.total, rounding=self.rounding)

    def takes(self, *formats: NumberFormat) -> bool:
        return all(format in map(get_format, self.operands) for format in formats)

    def as_python(self) -> str:
        """The settings that come nearest to it. For NVIDIA's chips they give the same bits."""
        if self.align is None:
            return f"gf.Accumulator({self.total!r}, chunk={self.chunk}, tree=True)"
        total = f"gf.Quantizer({self.total!r}, rounding={self.rounding!r})"
        return f"gf.Accumulator({total}, chunk={self.chunk}, align={self.align})"


_FP8 = ("e4m3", "e5m2")
_MEASURED, _BUT_CHUNK, _PAPERS = "measured", "measured; chunk from the papers", "the papers"
CHIPS = (
    ChipRow("v100", ("fp16",), 4, 23, "fp32", None, _MEASURED),
    ChipRow("a100", ("fp16",), 8, 24, "fp32", -132, _MEASURED),
    ChipRow("a100", ("bf16",), 8, 24, "fp32", -132, _MEASURED),
    ChipRow("a100", ("tf32",), 4, 24, "fp32", -132, _MEASURED),
    ChipRow("ada", ("fp16",), 8, 24, "fp32", -132, _MEASURED),
    ChipRow("ada", ("bf16",), 8, 24, "fp32", -132, _MEASURED),
    ChipRow("ada", ("tf32",), 4, 24, "fp32", -132, _MEASURED),
    ChipRow("ada", _FP8, 16, 13, "e8m13", -132, _MEASURED),
    ChipRow("h100", ("fp16",), 16, 25, "fp32", -133, _MEASURED),
    ChipRow("h100", ("bf16",), 16, 25, "fp32", -133, _MEASURED),
    ChipRow("h100", ("tf32",), 8, 25, "fp32", -133, _BUT_CHUNK),
    ChipRow("h100", _FP8, 32, 13, "e8m13", -133, _MEASURED),
    ChipRow("b200", ("fp16",), 16, 25, "fp32", -133, _MEASURED),
    ChipRow("b200", ("bf16",), 16, 25, "fp32", -133, _MEASURED),
    ChipRow("b200", ("tf32",), 8, 25, "fp32", -133, _BUT_CHUNK),
    ChipRow("b200", _FP8, 32, 25, "fp32", -133, _PAPERS, mx=True),
)
ALIASES = {"a2": "a100", "l40s": "ada", "h200": "h100"}


class Chip(Accumulator):
    """It picks a row for each matmul from the operands' formats. Its one option is `promote`."""

    names = {row.chip: row.chip for row in CHIPS} | ALIASES
    table: ClassVar[tuple[ChipRow, ...]] = CHIPS
    takes_elements = True
    sums_reductions = False

    @property
    def rows(self) -> list[ChipRow]:
        return [row for row in self.table if row.chip == self.name]

    def check(self) -> None:
        if stray := [name for name in self.options if name != "promote"]:
            raise GfjaxError(
                f"{self.name} has its own `{stray[0]}`; leave that out, or spell out an adder "
                f"like the chip's: {self.rows[-1].as_python()}"
            )
        chunks = [row.chunk for row in self.rows]
        if self.promote and all(self.promote % chunk for chunk in chunks):
            check_promote(self.promote, max(chunks))

    def row_for(self, left: Quantizer, right: Quantizer) -> ChipRow:
        rows = self.rows
        for row in rows:
            if row.takes(left.format, right.format):
                check_promote(self.promote, row.chunk)
                return row
        widest = max(left.format.bits, right.format.bits)
        nearest = rows[-1] if widest <= 8 and len(rows[-1].operands) > 1 else rows[0]
        kinds = ", ".join("/".join(row.operands) for row in rows)
        raise GfjaxError(
            f"{self.name} has no tensor core for {left} × {right}: both operands must be of one of "
            f"the kinds {kinds}. Set their formats, as in matmul={rows[0].operands[0]!r}, or spell "
            f"out an adder like the chip's: {nearest.as_python()}"
        )

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        row = self.row_for(left, right)
        assert row.align is not None
        total, lowest = row.format, row.lowest or NO_FLOOR
        kernel, operands = kernel_of(total), (Operand.of(left), Operand.of(right))
        how = AlignedScheme(row.chunk, row.align, self.promote, kernel, operands, lowest, total)
        outside = [q for q in (left, right) if not (row.mx and is_mx(q.scale))]
        all_mx = all(is_mx(q.scale) for q in outside if block_length(q.scale))
        other_fix = f", or spell out the adder: {row.as_python()}" if all_mx else ""
        check_blocks(row.chunk, self.promote, outside, self.name, other_fix)
        return how

    def spelled_out(self, left: Quantizer, right: Quantizer) -> Accumulator:
        self.scheme(left, right)  # for its refusals
        row = self.row_for(left, right)
        return Accumulator(row.format, chunk=row.chunk, align=row.align, promote=self.promote)
