"""Gathers, scatters and sliding windows whose sums go through an adder, in both passes.

Each runs first on the elements' own numbers, which tells where every element goes. Axes that are
moved whole, such as an embedding's features, take no part in that.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.adder import NO_ROLES, Adder
from gfjax.errors import GfjaxError
from gfjax.linalg.spec import DotRounders
from gfjax.linalg.sums import add_rows, take_rows

# Moves the elements of an array whose whole axes have length 1, and gives -1 where it has none.
Move = Callable[[Array], Array]


def _numbered(shape: Sequence[int], whole: Sequence[int]) -> Array:
    shape = [1 if axis in whole else n for axis, n in enumerate(shape)]
    if math.prod(shape) >= 2**31:
        raise GfjaxError(
            f"an accumulator indexes fewer than 2^31 places, and this array has {tuple(shape)}; "
            "index a part of it at a time"
        )
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def _to_back(x: Array, axes: Sequence[int]) -> Array:
    return jnp.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))


def _from_back(x: Array, axes: Sequence[int]) -> Array:
    return jnp.moveaxis(x, range(x.ndim - len(axes), x.ndim), axes)


def _as_rows(x: Array, whole: Sequence[int]) -> Array:
    x, count = _to_back(x, whole), x.ndim - len(whole)
    return x.reshape(math.prod(x.shape[:count]), *x.shape[count:])


def gathered(
    x: Array, move: Move, whole: dict[int, int], adder: Adder, fill: float | Array = 0
) -> Array:
    """What `move` makes of x. `whole` maps axes of x to those of the result."""
    rows, after = move(_numbered(x.shape, list(whole))), list(whole.values())
    taken = take_rows(_as_rows(x, list(whole)), lax.squeeze(rows, after), adder)
    return jnp.where(rows < 0, jnp.asarray(fill, x.dtype), _from_back(taken, after))


def scattered(
    totals: Array, terms: Array, move: Move, whole: dict[int, int], adder: Adder
) -> Array:
    """Adds each term to the total that `move` would bring to its place."""
    before, after = list(whole), list(whole.values())
    rows = lax.squeeze(move(_numbered(totals.shape, before)), after)
    sums = add_rows(_as_rows(totals, before), rows, _to_back(terms, after), adder)
    return _from_back(sums.reshape(_to_back(totals, before).shape), before)


def patches(
    x: Array,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    adder: Adder,
    fill: float | Array = 0,
) -> Array:
    """The windows of `lax.reduce_window`, each one's elements row-major along a new last axis.

    Where windows overlap, the adder sums an element's gradient in the order of the windows.
    """
    pads = [(*pad, n - 1) for pad, n in zip(padding, base_dilation, strict=True)]
    offsets = np.indices(window).reshape(x.ndim, -1).T * np.array(window_dilation, int)

    def cut(numbers: Array) -> Array:
        numbers = lax.pad(numbers, np.int32(-1), pads)
        counts = np.maximum((np.subtract(numbers.shape, offsets[-1]) - 1) // strides + 1, 0)
        grid = (*map(int, counts), len(offsets))
        places = [
            lax.broadcasted_iota(jnp.int32, grid, axis) * stride
            + jnp.broadcast_to(offsets[:, axis].astype(np.int32), grid)
            for axis, stride in enumerate(strides)
        ]
        return numbers[tuple(places)]

    plain = [a for a in range(x.ndim) if (window[a], strides[a], pads[a]) == (1, 1, (0, 0, 0))]
    return gathered(x, cut, {axis: axis for axis in plain}, adder, fill)


def convolution_patches(
    x: Array, window: Sequence[int], params: Mapping[str, Any], rounders: DotRounders
) -> Array:
    """From [batch, ..., channels] to [batch, ..., window, channels], by a convolution's params."""
    strides, spread = params["window_strides"], np.array(params["rhs_dilation"], int)
    padding, dilation = ((0, 0), *params["padding"], (0, 0)), (1, *params["lhs_dilation"], 1)
    adder = rounders.lhs_grad.adder if rounders.lhs_grad else rounders.adder
    if math.prod(window) > 1 and (adder := adder and adder.between(*NO_ROLES).for_reductions()):
        how = (1, *window, 1), (1, *strides, 1), padding, dilation, (1, *spread, 1)
        return patches(x, *how, adder).swapaxes(-1, -2)
    pads = [(low, high, n - 1) for (low, high), n in zip(padding, dilation, strict=True)]
    x, slices = lax.pad(x, np.zeros((), x.dtype), pads), []
    for place in itertools.product(*map(range, window)):
        start, end = place * spread, x.shape[1:-1] - (np.subtract(window, place) - 1) * spread
        slices.append(x[:, *map(slice, start, np.maximum(end, 0), strides)])
    return jnp.stack(slices, -2)
