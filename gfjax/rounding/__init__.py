"""Rounding: the bit kernels, the JAX primitives, and the codes of a format."""

from gfjax.rounding.codec import decode, encode
from gfjax.rounding.quantize import quantize, quantize_gradient
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer
from gfjax.rounding.rounder import Rounder

__all__ = [
    "Quantizer",
    "QuantizerLike",
    "Rounder",
    "as_quantizer",
    "decode",
    "encode",
    "quantize",
    "quantize_gradient",
]
