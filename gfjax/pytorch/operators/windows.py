"""Operators over neighbourhoods: convolution, pooling, resizing and sampling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.pytorch.operators.layers import EXACT
from gfjax.pytorch.operators.shapes import along
from gfjax.pytorch.operators.table import Ints, Result, aten


def _each(values: Ints, rank: int) -> np.ndarray:
    """One number stands for all the axes."""
    return np.broadcast_to(values, rank)


@aten("convolution")
def convolution(
    out: Result,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> jax.Array:
    rank = x.ndim - 2
    steps, spacing, gaps = _each(stride, rank), _each([1], rank), _each(dilation, rank)
    before = after = _each(padding, rank)
    if is_transposed:
        _, features, *window = weight.shape
        weight = weight.reshape(groups, -1, features, *window).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * features, -1, *window), range(2, x.ndim))
        before = gaps * (np.array(window) - 1) - before
        after, steps, spacing = before + _each(output_padding, rank), spacing, steps
    y = lax.conv_general_dilated(
        out.cast(x),
        out.cast(weight),
        steps.tolist(),
        list(zip(before.tolist(), after.tolist(), strict=True)),
        spacing.tolist(),
        gaps.tolist(),
        feature_group_count=groups,
        precision=EXACT,
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


class _Windows:
    """Those of a pooling. The result's shape says how far they reach, whatever the `ceil_mode`."""

    def __init__(self, rank: int, out: Result, x: jax.Array, *settings: Ints) -> None:
        size, stride, padding, dilation = settings
        self.size, self.stride = _each(size, rank), _each(stride or size, rank)
        self.before, self.dilation = _each(padding, rank), _each(dilation, rank)
        self.lengths, self.counts = np.array(x.shape[-rank:]), np.array(out.shape[-rank:])
        reach = (self.counts - 1) * self.stride + (self.size - 1) * self.dilation + 1
        after = np.maximum(reach - self.lengths - self.before, 0)
        self._others = x.ndim - rank
        self._edges = [(0, 0)] * self._others + np.stack([self.before, after], 1).tolist()

    def reduce(self, x: jax.Array, start: float, combine: Callable[..., jax.Array]) -> jax.Array:
        size, stride, dilation = (
            [1] * self._others + each.tolist() for each in (self.size, self.stride, self.dilation)
        )
        first = np.array(start, x.dtype)
        return lax.reduce_window(x, first, combine, size, stride, self._edges, None, dilation)

    def places(self) -> np.ndarray:
        """[windows..., elements]: their numbers in a flattened channel, or -1 in the padding."""
        numbers = np.arange(self.lengths.prod()).reshape(self.lengths)
        padded = np.pad(numbers, self._edges[self._others :], constant_values=-1)
        starts = [np.arange(n) * step for n, step in zip(self.counts, self.stride, strict=True)]
        offsets = (np.array(each) * self.dilation for each in np.ndindex(*self.size))
        return np.stack([padded[np.ix_(*map(np.add, starts, each))] for each in offsets], -1)


def _largest(x: jax.Array, places: np.ndarray) -> list[jax.Array]:
    """The largest element of each window, and its place."""
    flat = lax.collapse(x, x.ndim - places.ndim + 1, x.ndim)
    first = np.take_along_axis(places, (places >= 0).argmax(-1, keepdims=True), -1)
    places = np.where(places < 0, first, places)
    windows = flat[..., places]
    best = windows.argmax(-1, keepdims=True)
    found = (windows, jnp.broadcast_to(places, windows.shape))
    return [jnp.take_along_axis(each, best, -1)[..., 0] for each in found]


def _max_pool(rank: int, out: Result, x: jax.Array, *settings: Any) -> Sequence[jax.Array | None]:
    windows = _Windows(rank, out, x, *settings[:4])
    is_plain = jnp.issubdtype(x.dtype, jnp.floating) and (windows.dilation == 1).all()
    if is_plain and not out.uses(1):  # JAX has a derivative for no other
        return [windows.reduce(x, -np.inf, lax.max), None]
    return _largest(x, windows.places())


def _average_pool(rank: int, out: Result, x: jax.Array, *settings: Any) -> jax.Array:
    size, stride, padding, _, counts_padding, divisor = settings
    windows = _Windows(rank, out, x, size, stride, padding, [1])
    if divisor is None:
        divisor = np.ones((), np.float32)
        for axis in range(rank):
            starts = np.arange(windows.counts[axis]) * windows.stride[axis] - windows.before[axis]
            margin = windows.before[axis] if counts_padding else 0
            ends = np.minimum(starts + windows.size[axis], windows.lengths[axis] + margin)
            divisor = np.multiply.outer(divisor, ends - np.maximum(starts, -margin))
    return windows.reduce(x, 0, lax.add) / out.cast(divisor)


def _adaptive_windows(length: int, count: int) -> np.ndarray:
    """[windows, elements]: their places along one axis, filled up with -1."""
    starts, ends = np.arange(count) * length // count, -(np.arange(1, count + 1) * -length // count)
    places = starts[:, None] + np.arange((ends - starts).max())
    return np.where(places < ends[:, None], places, -1)


@aten("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(out: Result, x: jax.Array, size: Ints) -> jax.Array:
    for axis in range(x.ndim - len(size), x.ndim):
        places = _adaptive_windows(x.shape[axis], out.shape[axis])
        inside = (places >= 0).reshape(*places.shape, *[1] * (x.ndim - axis - 1))
        total = jnp.where(inside, x[along(x, axis, places)], 0).sum(axis + 1)
        x = total / out.cast(inside.sum(1))
    return x


@aten("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(out: Result, x: jax.Array, size: Ints) -> list[jax.Array]:
    places = np.zeros(1, int)
    for length, count in zip(x.shape[-len(size) :], size, strict=True):
        own = _adaptive_windows(length, count)
        own = np.where(own < 0, own[:, :1], own)
        places = places[..., None, :, None] * length + own[:, None, :]
        places = places.reshape(*places.shape[:-2], -1)
    return _largest(x, places)


for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))


@aten("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
@aten("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec")
@aten("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
@aten("upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec")
def resize(out: Result, x: jax.Array, size: Ints | None, *options: Any) -> jax.Array:
    """Every mode is linear and works axis by axis, so PyTorch's own kernel gives the weights."""
    for axis in range(2, x.ndim):
        places, weights = _taps(out, x.shape, axis, size, options)
        terms = [x[along(x, axis, tap)] for tap in places.T]
        if (weights != 1).any():
            factors = weights.T.reshape(len(terms), -1, *[1] * (x.ndim - axis - 1))
            terms = [term * factor for term, factor in zip(terms, factors, strict=True)]
        x = functools.reduce(jnp.add, terms)
    return x


def _taps(
    out: Result, shape: Sequence[int], axis: int, size: Ints | None, options: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """[results, taps]: the places along one axis that each result is a sum over, and their weights.

    It resizes combs whose teeth are too far apart for a result to meet two. A comb of ones gives a
    tap's weight, and one of the teeth's numbers gives the weight times the number.
    """
    import torch

    (*flags, factors), length, count = options, shape[axis], out.shape[axis]
    period = min(length, 4 * math.ceil(length / count) + 4)
    tooth, phase = np.divmod(np.arange(length), period)
    combs = phase == np.arange(period)[:, None]
    probes = torch.tensor(np.stack([combs, combs * tooth]), dtype=torch.float32)

    def only_here(own: float, other: float) -> list[Any]:
        return [own if i == axis else other for i in range(2, len(shape))]

    probes = probes.reshape(2, period, *only_here(length, 1)).expand(
        2, period, *only_here(length, 2)
    )
    size, factors = size and only_here(count, 2), factors and only_here(factors[axis - 2], 1.0)
    resized = out.node.target(probes.contiguous(), size, *flags, factors).movedim(axis, 2)
    weights, numbered = resized.reshape(2, period, count, -1)[..., 0].mT.numpy()
    teeth = np.rint(numbered / np.where(weights == 0, 1, weights)).astype(int)
    places = teeth * period + np.arange(period)
    order = np.argsort(weights == 0, kind="stable")[:, : np.count_nonzero(weights, 1).max()]
    places, weights = (np.take_along_axis(each, order, 1) for each in (places, weights))
    return np.where(weights == 0, places[:, :1], places), weights


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    out: Result, x: jax.Array, grid: jax.Array, mode: int, padding: int, align_corners: bool
) -> jax.Array:
    """By number, the modes are bilinear, nearest, bicubic; the paddings zeros, border, mirror."""

    def inside(place: jax.Array, length: int) -> jax.Array:
        if padding == 2:
            low, span = (0.0, length - 1) if align_corners else (-0.5, length)
            turned = jnp.abs(place - low) % max(2 * span, 1)
            place = low + jnp.where(turned > span, 2 * span - turned, turned)
        return jnp.clip(place, 0, length - 1) if padding else place

    def taps(unit: jax.Array, length: int) -> list[tuple[jax.Array, jax.Array]]:
        place = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
        if mode == 2:
            near = [jnp.floor(place) + offset for offset in (-1, 0, 1, 2)]
            return [(inside(each, length), _cubic(jnp.abs(place - each))) for each in near]
        place = inside(place, length)
        if mode == 1:
            return [(jnp.round(place), jnp.ones_like(place))]
        low = jnp.floor(place)
        return [(low, low + 1 - place), (low + 1, place - low)]

    def sample(image: jax.Array, points: jax.Array) -> jax.Array:
        axes = [taps(points[..., -i], length) for i, length in enumerate(image.shape[1:], 1)]
        terms = []
        for corner in itertools.product(*axes):
            at = image.at[(slice(None), *(place.astype(int) for place, _ in corner))]
            values = at.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            terms.append(values * functools.reduce(jnp.multiply, (w for _, w in corner)))
        return functools.reduce(jnp.add, terms)

    return jax.vmap(sample)(x, grid)


def _cubic(distance: jax.Array, a: float = -0.75) -> jax.Array:
    """Keys' cubic convolution kernel, with PyTorch's parameter."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return jnp.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))
