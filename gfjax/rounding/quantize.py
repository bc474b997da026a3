"""`quantize` and `quantize_gradient`."""

import jax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.rounding.inputs import as_floats
from gfjax.rounding.primitives import round_cotangent, round_value
from gfjax.rounding.quantizer import Quantizer, QuantizerLike
from gfjax.rounding.rounder import Rounder, with_key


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
        axis: An axis of x. Formats without a scale round every element alike, whichever it is.

    Returns:
        Float32 values on the format's grid; float64 for float64 input in JAX's x64 mode.

    >>> float(gf.quantize(3.14159265, "gf16"))
    3.140625
    >>> float(jax.grad(lambda x: gf.quantize(x, "gf16"))(3.14159265))
    1.0
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow, gradient=gradient)
    rounder = with_key(Rounder.of(quantizer), key)
    return round_value(_along(as_floats(x, rounder), axis), rounder)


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
    return round_cotangent(_along(as_floats(x), axis), with_key(Rounder.of(quantizer), key))


def _along(x: jax.Array, axis: int) -> jax.Array:
    rank = max(x.ndim, 1)
    if not -rank <= axis < rank:
        raise GfjaxError(f"axis must be from {-rank} to {rank - 1} for shape {x.shape}; got {axis}")
    return x
