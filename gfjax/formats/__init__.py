"""Which numbers a format holds, the catalogue of names, and the golden-ratio measures."""

from gfjax.formats.catalogue import FormatLike, get_format
from gfjax.formats.floats import CATALOGUE, Format
from gfjax.formats.golden import auto_select_format, golden_pct, phi_distance
from gfjax.formats.protocol import NumberFormat
from gfjax.formats.tables import Codebook

__all__ = [
    "CATALOGUE",
    "Codebook",
    "Format",
    "FormatLike",
    "NumberFormat",
    "auto_select_format",
    "get_format",
    "golden_pct",
    "phi_distance",
]
