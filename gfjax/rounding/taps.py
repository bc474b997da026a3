"""Brings measurements out of a forward and a backward pass, as the gradient of a dummy input."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from gfjax.rounding.binding import vary_together
from gfjax.rounding.blocks import Axes

if TYPE_CHECKING:
    from gfjax.rounding.rounder import Rounder

Measure = Callable[[jax.Array, "Rounder", Axes | None], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """A sink's cotangent is what `measure` makes of each array that a rounder is given."""

    forward: Any  # the sink for values, or None
    backward: Any  # the sink for cotangents
    measure: Measure = dataclasses.field(metadata={"static": True})

    @staticmethod
    def choose(taps: Sequence["Tap | None"], index: Any) -> "Tap | None":
        some = next(filter(None, taps), None)
        if some is None or len(taps) == 1:
            return some
        whole = [tap or jax.tree.map(jnp.zeros_like, some) for tap in taps]
        return jax.tree.map(lambda *sinks: jnp.stack(sinks)[index], *whole)


def watch(
    x: jax.Array, rounder: "Rounder | None", axes: Axes | None, *, cotangent: bool = False
) -> jax.Array:
    """Returns x. If the rounder has a tap, that measures x, or the cotangent that comes back."""
    if rounder is None or (tap := rounder.tap) is None:
        return x
    if (sink := tap.backward if cotangent else tap.forward) is None:
        return x
    x, sink, words = vary_together(x, sink, rounder.words)
    plain = dataclasses.replace(rounder, words=words, tap=None)
    measure = tap.measure  # the closure must not hold the sinks, which are traced
    return _watch(lambda x, r: measure(x, r, axes), cotangent, sink.dtype, x, sink, plain)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _watch(measure: Any, cotangent: bool, dtype: Any, x: Any, sink: Any, rounder: Any) -> Any:
    return x


def _forward(measure: Any, cotangent: bool, dtype: Any, x: Any, sink: Any, rounder: Any) -> Any:
    return x, rounder if cotangent else measure(x, rounder)


def _backward(measure: Any, cotangent: bool, dtype: Any, kept: Any, g: Any) -> Any:
    return g, lax.convert_element_type(measure(g, kept) if cotangent else kept, dtype), None


_watch.defvjp(_forward, _backward)
