"""An operand as a tensor core is given it: rounded elements, with their scales apart."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from gfjax.adders.scheme import Factor, is_mx
from gfjax.errors import GfjaxError
from gfjax.linalg.spec import Dot
from gfjax.rounding.bits import NAN, to_bits, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale
from gfjax.rounding.scaling import PowersOfTwo, Shifted, Spread, spread

Part = Callable[[Array, Rounder, Spread], Array]  # of an array's bits, as int32 of the same shape


def split_scales(x: Array, rounder: Rounder | None, scale: Scale, spec: Dot, side: int) -> Factor:
    """Rounds a scaled operand. Each array of the result has the shape of x."""
    if rounder is None or scale not in [kernel.scale for kernel in rounder.kernels]:
        raise GfjaxError(
            "an aligned adder applies scales after its sum, but at another time or depth this "
            "layer learns a scale, which is multiplied in before; use one of the two throughout"
        )

    def found(part: Part) -> Array:
        def run(bits: Array, axes: Axes, narrowed: Rounder) -> Array:
            if narrowed.kernel.scale != scale:  # it is never chosen with this adder
                return bits
            blocks, _, scales = narrowed.find_scales(bits, axes)
            return part(bits, narrowed, spread(scales, blocks))

        def per_example(x: Array, own: Rounder, axes: Axes) -> Array:
            return own.switch(functools.partial(run, to_bits(x), axes))

        return spec.per_example(per_example, side, (x,), rounder)

    elements = to_float(found(_elements))
    if is_mx(scale):
        return Factor(elements, shifts=found(_exponents))
    return Factor(elements, scales=to_float(found(_scales)))


def _elements(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    elements = rounder.scaled_elements(bits, scales)
    own = scales.scales if isinstance(scales, Shifted) else scales
    if isinstance(own, PowersOfTwo):  # whose last code makes its whole block NaN
        return jnp.where(own.codes == 255, NAN, elements)
    return elements


def _exponents(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    own = scales.scales if isinstance(scales, Shifted) else scales
    assert isinstance(own, PowersOfTwo)
    return own.codes - 127


def _scales(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    return scales.multiply(to_bits(jnp.ones_like(bits, jnp.float32)))
