"""Rounding: the bit kernels, the JAX primitives, scales, and the codes of a format."""

from gfjax.rounding.codec import decode, encode
from gfjax.rounding.quantize import quantize, quantize_gradient
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale
from gfjax.rounding.scaled_codec import decode_scaled, encode_scaled

__all__ = [
    "Quantizer",
    "QuantizerLike",
    "Rounder",
    "Scale",
    "as_quantizer",
    "decode",
    "decode_scaled",
    "encode",
    "encode_scaled",
    "quantize",
    "quantize_gradient",
]
