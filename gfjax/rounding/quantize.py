"""`quantize` and `quantize_gradient`."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.rounding.blocks import Axes
from gfjax.rounding.hadamard import rotate
from gfjax.rounding.inputs import as_floats, check_axis
from gfjax.rounding.primitives import round_cotangent, round_value
from gfjax.rounding.quantizer import Quantizer, QuantizerLike
from gfjax.rounding.rounder import Rounder, refuse_delayed, with_key


def quantize(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    gradient: str | None = None,
    key: jax.Array | None = None,
    axis: int = -1,
) -> jax.Array:
    """Rounds x to the values of a format, with a straight-through gradient.

    Args:
        x: Real floating-point values. Float64 is rounded once, never by way of float32.
        fmt: A name, a `Format` or a `Quantizer`.
        rounding, overflow, gradient: As for `Quantizer`. Left out, they are the quantizer's own.
        key: A `jax.random` key, which stochastic rounding needs.
        axis: The axis that scale blocks run along. Tiles run across the last of the others.

    Returns:
        Float32 values on the format's grid; float64 for float64 input in JAX's x64 mode.

    >>> float(gf.quantize(3.14159265, "gf16"))
    3.140625
    >>> float(jax.grad(lambda x: gf.quantize(x, "gf16"))(3.14159265))
    1.0
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow, gradient=gradient)
    rounder = _rounder(quantizer, key)
    return _round(round_value, as_floats(x, rounder), rounder, axis)


def quantize_gradient(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    gradient: str | None = None,
    key: jax.Array | None = None,
    axis: int = -1,
) -> jax.Array:
    """Returns x, and rounds the cotangent that comes back to it. Arguments are `quantize`'s.

    Only reverse mode rounds: `jax.jvp` leaves tangents as they are.

    >>> float(jax.grad(lambda x: 3.14159265 * gf.quantize_gradient(x, "gf16"))(1.0))
    3.140625
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow, gradient=gradient)
    x = as_floats(x)
    turned = _round(round_cotangent, x, _rounder(quantizer, key), axis)
    # Turning there and back moves the last bits, so only the derivative takes that way.
    return _value_of(x, turned) if quantizer.hadamard else turned


@jax.custom_jvp
def _value_of(x: jax.Array, derivative_of: jax.Array) -> jax.Array:
    return x


_value_of.defjvps(None, lambda tangent, *_: tangent)


def _round(
    function: Callable[..., jax.Array], x: jax.Array, rounder: Rounder, axis: int
) -> jax.Array:
    axes, size = Axes.of(check_axis(x, axis).ndim, axis), rounder.kernel.hadamard
    if size is None:
        return function(x, rounder, axes=axes)
    if not x.ndim or x.shape[axis] % size:
        raise GfjaxError(
            f"hadamard={size} needs an axis whose length is a multiple of it; got shape {x.shape}"
        )
    turned = function(rotate(x, size, *axes.along), rounder, axes=axes)
    return rotate(turned, size, *axes.along, back=True)


def _rounder(quantizer: Quantizer, key: jax.Array | None) -> Rounder:
    if quantizer.kahan:
        raise GfjaxError("kahan carries a remainder between updates: give it to the `params` role")
    rounder = Rounder.of(quantizer)
    refuse_delayed(rounder, "a function of one array")
    return with_key(rounder, key)
