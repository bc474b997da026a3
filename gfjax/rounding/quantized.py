"""`QuantizedArray`: an array as hardware would store it."""

from typing import Any, NamedTuple

import jax

from gfjax.rounding.codec import ZeroPointScales, decode, decode_scaled
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale


class QuantizedArray(NamedTuple):
    """Its parts are as `encode_scaled` gives them. A given scale stays in the quantizer."""

    codes: jax.Array
    scales: Any
    zeros: jax.Array | None  # the codes that stand for 0
    quantizer: Quantizer
    axis: int  # that scale blocks run along

    def decode(self) -> jax.Array:
        """The float32 values."""
        scale = self.quantizer.scale
        if scale is None:
            return decode(self.codes, self.quantizer.format)
        if isinstance(scale, GivenScale):
            zero = 0 if scale.zero is None else scale.zero
            return (decode(self.codes, self.quantizer.format) - zero) * scale.value
        scales = self.scales if self.zeros is None else ZeroPointScales(self.scales, self.zeros)
        return decode_scaled(self.codes, scales, self.quantizer, axis=self.axis)
