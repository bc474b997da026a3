"""Measuring a rounding: taps on a forward and a backward pass, and events to count.

A tap brings its measurements out as the gradient of a dummy input, its sink.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gfjax.rounding.binding import vary_together
from gfjax.rounding.bits import INF, MAGNITUDE, to_bits
from gfjax.rounding.blocks import Axes
from gfjax.rounding.rounder import Measure, Rounder, Tap


class _Reading(NamedTuple):
    """The static part of a measurement. It must not hold the sinks, which are traced."""

    measure: Measure
    axes: Axes | None
    of_cotangent: bool
    dtype: DTypeLike


def watch(
    x: Array, rounder: Rounder | None, axes: Axes | None, *, cotangent: bool = False
) -> Array:
    """Returns x. If the rounder has a tap, that measures x, or the cotangent that comes back."""
    tap: Tap | None = rounder.tap if rounder else None
    if rounder is None or tap is None:
        return x
    if tap.label is not None and not cotangent:
        tap.measure(x, rounder, axes)
    if (sink := tap.backward if cotangent else tap.forward) is None:
        return x
    x, sink, descriptor = vary_together(x, sink, rounder.descriptor)
    without_sinks = dataclasses.replace(tap, forward=None, backward=None)
    plain = dataclasses.replace(rounder, descriptor=descriptor, tap=without_sinks)
    return _watch(_Reading(tap.measure, axes, cotangent, sink.dtype), x, sink, plain)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watch(how: _Reading, x: Array, sink: Array, rounder: Rounder) -> Array:
    return x


def _forward(
    how: _Reading, x: Array, sink: Array, rounder: Rounder
) -> tuple[Array, Rounder | Array]:
    return x, rounder if how.of_cotangent else how.measure(x, rounder, how.axes)


def _backward(how: _Reading, kept: Rounder | Array, g: Array) -> tuple[Array, Array, None]:
    measured = how.measure(g, kept, how.axes) if isinstance(kept, Rounder) else kept
    return g, lax.convert_element_type(measured, how.dtype), None


_watch.defvjp(_forward, _backward)


class Events(NamedTuple):
    """Masks over the elements that meet the format: after scaling, where there is a scale."""

    size: jax.Array  # their magnitudes, as float32 bits
    overflow: jax.Array  # finite, and beyond what rounds to the largest value
    underflow: jax.Array  # not zero, and rounded to zero
    subnormal: jax.Array  # rounded to a subnormal value


@functools.partial(jax.jit, static_argnums=2)
def events(x: jax.Array, rounder: Rounder, axes: Axes | None = None) -> Events:
    def run(rounder: Rounder) -> Events:
        bits, grid = to_bits(x.astype(jnp.float32)), rounder.grid
        scaled = rounder.scale_down(bits, axes)
        size = jnp.where(bits & INF == INF, bits, scaled) & MAGNITUDE  # a scale hides no NaN
        rounded = rounder.round_elements(scaled) & MAGNITUDE
        half_step = (jnp.int32(MAGNITUDE) >> grid.kept_bits) >> 1
        beyond = (size > grid.largest + half_step) | (rounded >= INF)
        return Events(
            size,
            overflow=beyond & (size < INF),
            underflow=(bits & MAGNITUDE != 0) & (rounded == 0),
            subnormal=(rounded != 0) & (rounded < grid.smallest_normal),
        )

    return rounder.switch(run)
