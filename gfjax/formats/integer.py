"""`Integer`: evenly spaced values, coded in two's complement."""

from dataclasses import dataclass
from typing import Any

from gfjax.errors import GfjaxError
from gfjax.formats.format import Format


@dataclass(frozen=True, init=False, repr=False)
class Integer(Format):
    """The values k / 2^point, for |k| ≤ 2^(bits - 1) - 1. `lopsided` adds k = -2^(bits - 1).

    Its magnitudes are those of a float with one exponent bit, so the same kernel rounds to it.
    It has no -0.
    """

    lopsided: bool = False

    def __init__(self, bits: int, *, point: int = 0, lopsided: bool = False) -> None:
        if not 2 <= bits <= 25:
            raise GfjaxError(
                f"cannot simulate {bits}-bit integers: every value must be a float32, "
                "so they have 2 to 25 bits"
            )
        vars(self)["lopsided"] = lopsided
        super().__init__(1, bits - 2, bias=3 - bits + point, specials="finite")

    @property
    def layout(self) -> dict[str, Any]:
        return {"bits": self.bits, "point": self.bias + self.bits - 3, "lopsided": self.lopsided}

    @property
    def signed_zero(self) -> bool:
        return False

    def __repr__(self) -> str:
        return super().__repr__().replace("Format", "Integer", 1)
