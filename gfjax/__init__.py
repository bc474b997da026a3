"""gfjax: if these layers computed in that number format, what would it cost in accuracy?"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gfjax import analysis, ops
from gfjax.analysis import compare
from gfjax.errors import GfjaxError
from gfjax.formats import Format, auto_select_format, get_format, golden_pct, phi_distance
from gfjax.linalg import einsum, matmul
from gfjax.policy import Accumulator, Policy, Precision, Rule
from gfjax.rounding import (
    Quantizer,
    Scale,
    decode,
    decode_scaled,
    encode,
    encode_scaled,
    quantize,
    quantize_gradient,
)
from gfjax.transform import plan, simulate

if TYPE_CHECKING:
    from gfjax import models, nn, optim, runner, testing  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "Format",
    "GfjaxError",
    "Policy",
    "Precision",
    "Quantizer",
    "Rule",
    "Scale",
    "analysis",
    "auto_select_format",
    "compare",
    "decode",
    "decode_scaled",
    "einsum",
    "encode",
    "encode_scaled",
    "get_format",
    "golden_pct",
    "matmul",
    "ops",
    "phi_distance",
    "plan",
    "quantize",
    "quantize_gradient",
    "simulate",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use: they bring in Flax, Optax, Orbax or Matplotlib.
    if name in ("models", "nn", "optim", "runner", "testing"):
        return importlib.import_module(f"gfjax.{name}")
    raise AttributeError(f"module 'gfjax' has no attribute {name!r}")
