"""Floats with no sign bit, in which scales are stored."""

from dataclasses import dataclass

from gfjax.formats.floats import LAYOUT_KEYS, Format
from gfjax.formats.protocol import Layout


@dataclass(frozen=True, init=False, repr=False)
class Unsigned(Format):
    """The magnitudes of the `Format` with the same arguments, under the same codes."""

    signed = False

    @property
    def layout(self) -> Layout:
        return super().layout | {"signed": False}

    @property
    def as_float(self) -> Format:
        return Format(**{key: getattr(self, key) for key in LAYOUT_KEYS})

    def code_fields(self, code: int) -> str:
        return self.as_float.code_fields(code).removeprefix("0 ")


# These names mean something only as a scale's format, so a user may give them to other formats.
UNSIGNED = {"ue5m3": Unsigned(5, 3, specials="nan").named("ue5m3")}
