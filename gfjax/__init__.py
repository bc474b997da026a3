"""gfjax: if these layers computed in that number format, what would it cost in accuracy?"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gfjax import analysis, ops
from gfjax.analysis import compare
from gfjax.errors import GfjaxError
from gfjax.formats import Format, auto_select_format, get_format, golden_pct, phi_distance
from gfjax.linalg import einsum, matmul
from gfjax.policy import Policy, Precision, Rule
from gfjax.rounding import Quantizer, decode, encode, quantize, quantize_gradient

if TYPE_CHECKING:
    from gfjax import models, nn, runner, testing  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Format",
    "GfjaxError",
    "Policy",
    "Precision",
    "Quantizer",
    "Rule",
    "analysis",
    "auto_select_format",
    "compare",
    "decode",
    "einsum",
    "encode",
    "get_format",
    "golden_pct",
    "matmul",
    "ops",
    "phi_distance",
    "quantize",
    "quantize_gradient",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use: they bring in Flax, Orbax or Matplotlib.
    if name in ("models", "nn", "runner", "testing"):
        return importlib.import_module(f"gfjax.{name}")
    raise AttributeError(f"module 'gfjax' has no attribute {name!r}")
