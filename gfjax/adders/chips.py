"""The adders of NVIDIA's tensor cores, as a table.

The parameters are from Khattak and Mikaitis, 2025, Accurate Models of NVIDIA Tensor Cores,
arXiv:2512.07004. See also Xie et al., 2025, MMA-Sim, arXiv:2511.10909.
"""

from typing import NamedTuple

from gfjax.formats import Format, get_format
from gfjax.rounding.quantizer import Quantizer


class ChipRow(NamedTuple):
    """How one chip sums the products of one kind of operand."""

    chip: str
    operands: tuple[str, ...]  # each of the two may have any of these formats
    chunk: int
    align: int
    total: str  # its format, which is rounded toward zero
    lowest: int | None  # terms are never aligned to a lower exponent
    evidence: str
    mx: bool = False  # the unit applies e8m0 block scales itself

    @property
    def format(self) -> Quantizer:
        return Quantizer(self.total, rounding="toward_zero")

    def takes(self, *formats: Format) -> bool:
        return all(fmt in map(get_format, self.operands) for fmt in formats)

    def spelled_out(self) -> str:
        total = f"gf.Quantizer({self.total!r}, rounding='toward_zero')"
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
CHIP_NAMES = (*dict.fromkeys(row.chip for row in CHIPS), *ALIASES)


def find_chip(name: object) -> str | None:
    """The name under which the table has this chip."""
    key = name.strip().lower() if isinstance(name, str) else ""
    return ALIASES.get(key, key) if key in CHIP_NAMES else None


def rows_of(chip: str) -> list[ChipRow]:
    return [row for row in CHIPS if row.chip == chip]
