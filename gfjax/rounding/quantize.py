"""`quantize` and `quantize_gradient`, and how their inputs become float arrays."""

import math
import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.rounding.binding import ArrayFunction
from gfjax.rounding.bits import split_float64
from gfjax.rounding.blocks import Axes, rotate
from gfjax.rounding.primitives import round_cotangent, round_value
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, Slope
from gfjax.rounding.rounder import Rounder, refuse_stateful, with_key
from gfjax.rounding.scale import ScaleLike


def quantize(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    gradient: str | Slope | None = None,
    key: jax.Array | None = None,
    axis: int = -1,
    scale: ScaleLike | None = None,
    zero: ArrayLike | None = None,
) -> jax.Array:
    """Rounds x to the values of a format, with a straight-through gradient.

    The result is q(x), a neighbour of x in the format, or q(x / s) · s with a scale s. It stays
    in a float array, which is known as fake quantization. The derivative dq/dx is taken to be 1.

    Args:
        x: Real floating-point values. Float64 is rounded once, never by way of float32.
        fmt: A name, a `Format` or a `Quantizer`.
        rounding, overflow, gradient: As for `Quantizer`. By default the quantizer's own.
        key: A `jax.random` key, which stochastic rounding needs.
        axis: The axis that scale blocks run along. Tiles run across the last of the others.
        scale: As for `Quantizer`. An array broadcasts against x, and gets a gradient.
        zero: As for `Quantizer`: the zero point of `uintN` under a given scale.

    Returns:
        Float32 values on the format's grid; float64 for float64 input in JAX's x64 mode.

    >>> float(gf.quantize(3.14159265, "gf16"))
    3.140625
    >>> float(jax.grad(lambda x: gf.quantize(x, "gf16"))(3.14159265))
    1.0
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow, gradient=gradient, scale=scale)
    rounder = _rounder(Quantizer(quantizer, zero=zero), key)
    return _round(round_value, as_floats(x, rounder), rounder, axis)


def quantize_gradient(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    gradient: str | Slope | None = None,
    key: jax.Array | None = None,
    axis: int = -1,
    scale: ScaleLike | None = None,
) -> jax.Array:
    """Returns x, and rounds the cotangent that comes back to it.

    With y = quantize_gradient(x), y = x and ∂L/∂x = q(∂L/∂y). Only reverse mode rounds:
    `jax.jvp` leaves tangents as they are.

    Args:
        x: Real floating-point values.
        fmt: The cotangent's format: a name, a `Format` or a `Quantizer`.
        rounding, overflow, key, axis: As for `quantize`.
        gradient: The estimator for the cotangent's rounding, which only a second derivative uses.
        scale: As for `Quantizer`, but no array.

    >>> float(jax.grad(lambda x: 3.14159265 * gf.quantize_gradient(x, "gf16"))(1.0))
    3.140625
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow, gradient=gradient, scale=scale)
    x = as_floats(x)
    rotated = _round(round_cotangent, x, _rounder(quantizer, key), axis)
    # Rotating there and back moves the last bits, so only the derivative takes that way.
    return _value_of(x, rotated) if quantizer.hadamard else rotated


@jax.custom_jvp
def _value_of(x: jax.Array, derivative_of: jax.Array) -> jax.Array:
    return x


_value_of.defjvps(None, lambda tangent, *_: tangent)


def _round(function: ArrayFunction, x: jax.Array, rounder: Rounder, axis: int) -> jax.Array:
    axes, size = Axes.of(check_axis(x, axis).ndim, axis), rounder.kernel.hadamard
    if size is None:
        return function(x, rounder, axes=axes)
    if not x.ndim or x.shape[axis] % size:
        raise GfjaxError(
            f"hadamard={size} needs an axis whose length is a multiple of it; got shape {x.shape}"
        )
    rotated = function(rotate(x, size, *axes.along), rounder, axes=axes)
    return rotate(rotated, size, *axes.along, back=True)


def _rounder(quantizer: Quantizer, key: jax.Array | None) -> Rounder:
    if quantizer.kahan:
        raise GfjaxError("kahan carries a remainder between updates: give it to the `params` role")
    rounder = Rounder.of(quantizer)
    refuse_stateful(rounder, "a function of one array")
    return with_key(rounder, key)


def as_floats(x: Any, rounder: Rounder | None = None) -> jax.Array:
    """x as a float32 array, or as float64 if it is that and JAX's x64 mode is on.

    Without x64, float64 data from the host has to become float32 here. It gets there through
    the `rounder` that it is about to meet, so that it is still rounded only once.
    """
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        x = _from_python(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize > 8:
        raise TypeError(
            f"expected real floating-point values of at most 64 bits, not {x.dtype}; "
            "convert them with .astype('float32')"
        )
    if not isinstance(x, jax.Array):
        x = np.asarray(x, x.dtype.newbyteorder("=") if x.dtype.kind == "f" else None)
    if x.dtype.itemsize < 4:
        # Without the barrier, XLA drops a cast down that is followed by a cast up.
        return lax.optimization_barrier(jnp.asarray(x)).astype(jnp.float32)
    if x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) and rounder is not None:
        return rounder.narrow(*split_float64(x))
    return jnp.asarray(x)


def check_axis(x: jax.Array, axis: int) -> jax.Array:
    rank = max(x.ndim, 1)
    if not -rank <= axis < rank:
        raise GfjaxError(f"axis must be from {-rank} to {rank - 1} for shape {x.shape}; got {axis}")
    return x


def _from_python(x: object) -> jax.Array | np.ndarray:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        return jnp.asarray(x)
    array = np.asarray(x)
    if isinstance(x, numbers.Rational | list | tuple) and array.dtype.kind in "iuO":
        return np.vectorize(to_odd_float, otypes=[np.float64])(array.astype(object))
    return array


def to_odd_float(value: numbers.Rational | float) -> float:
    """An exact number as a float64 that every format rounds as it would the number itself."""
    if isinstance(value, float):
        return value
    exact = Fraction(value)
    # Far beyond float32's range, every magnitude rounds alike.
    size = min(max(abs(exact), Fraction(2) ** -1000), Fraction(2) ** 1000) if exact else exact
    near = float(size)
    if near != size and not np.float64(near).view(np.int64) & 1:
        near = math.nextafter(near, math.inf if size > near else 0.0)
    return -near if exact < 0 else near
