"""gfjax: if these layers computed in that number format, what would it cost in accuracy?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gfjax import analysis, hardware, models, nn, ops, optim, runner, testing  # noqa: F401
    from gfjax.analysis import compare
    from gfjax.errors import GfjaxError, PolicyWarning
    from gfjax.formats import (
        Codebook,
        Format,
        auto_select_format,
        get_format,
        golden_pct,
        phi_distance,
    )
    from gfjax.linalg import einsum, matmul
    from gfjax.policy import Accumulator, Policy, Precision, Rule
    from gfjax.ptq.quantize import calibrate, quantize_model
    from gfjax.pytorch import from_torch
    from gfjax.rounding.codec import decode, decode_scaled, encode, encode_scaled
    from gfjax.rounding.learned import LearnedFormat
    from gfjax.rounding.quantize import quantize, quantize_gradient
    from gfjax.rounding.quantizer import Quantizer
    from gfjax.rounding.scale import Scale
    from gfjax.transform import plan, simulate

__version__ = "0.2.0"

__all__ = [
    "Accumulator",
    "Codebook",
    "Format",
    "GfjaxError",
    "LearnedFormat",
    "Policy",
    "PolicyWarning",
    "Precision",
    "Quantizer",
    "Rule",
    "Scale",
    "analysis",
    "auto_select_format",
    "calibrate",
    "compare",
    "decode",
    "decode_scaled",
    "einsum",
    "encode",
    "encode_scaled",
    "from_torch",
    "get_format",
    "golden_pct",
    "hardware",
    "matmul",
    "ops",
    "phi_distance",
    "plan",
    "quantize",
    "quantize_gradient",
    "quantize_model",
    "simulate",
]

# Each name loads on first use, so that `gfjax --help` waits for no JAX, and rounding for no Flax.
_MODULES = ("analysis", "hardware", "models", "nn", "ops", "optim", "runner", "testing")
_HOMES = (  # the lightest first
    *("errors", "formats", "rounding.scale", "rounding.quantizer", "rounding.quantize"),
    *("rounding.codec", "rounding.learned", "policy", "linalg", "transform", "analysis"),
    *("pytorch", "ptq.quantize"),
)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"gfjax.{name}")
    if name in __all__:
        for home in _HOMES:
            if callable(found := getattr(importlib.import_module(f"gfjax.{home}"), name, None)):
                globals()[name] = found
                return found
    raise AttributeError(f"module 'gfjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
