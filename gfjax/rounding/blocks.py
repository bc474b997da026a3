"""Blocks of an array: the elements that share a scale, or that one Hadamard transform mixes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.rounding.bits import to_bits, to_float

Tree = TypeVar("Tree")


class Axes(NamedTuple):
    """Blocks run `along` some axes, and tiles `across` others. Several count as one, row-major."""

    along: tuple[int, ...]
    across: tuple[int, ...]

    @staticmethod
    def of(rank: int, axis: int = -1) -> "Axes":
        """Along one axis, and across the last of the others."""
        along = (axis % rank,) if rank else ()
        return Axes(along, tuple(i for i in range(rank) if i not in along)[-1:])


class Blocks:
    """Cuts arrays of one shape into blocks. Zeros fill a last block that is too short."""

    def __init__(self, shape: tuple[int, ...], block: str | tuple[int, ...], axes: Axes) -> None:
        self._order = list(range(len(shape)))
        self._transposed = self._merged = shape
        sizes: dict[int, int] = {}
        if not isinstance(block, str):
            groups = [axes.across, axes.along][-len(block) :]
            places = [group[0] for group in groups if len(group) == 1]
            if len(places) < len(groups):  # bring each group's axes together, at the end
                rest = [i for i in self._order if not any(i in group for group in groups)]
                self._order = rest + [i for group in groups for i in group]
                self._transposed = tuple(shape[i] for i in self._order)
                lengths = [math.prod(shape[i] for i in group) for group in groups]
                self._merged = (*self._transposed[: len(rest)], *lengths)
                places = list(range(len(rest), len(self._merged)))
            sizes = dict(zip(places, block, strict=True))
        self._padding = [(0, -n % sizes.get(i, 1)) for i, n in enumerate(self._merged)]
        self._sizes = sizes  # of the blocks, by axis
        self.shape = self._split_shape(self._merged)
        within = tuple(axis + n for n, axis in enumerate(sorted(sizes), 1))
        named = {"tensor": tuple(self._order), "channel": axes.along}
        # The axes of `split`'s result over which a scale is shared.
        self.within = named[block] if isinstance(block, str) else within

    def _split_shape(self, merged: tuple[int, ...]) -> tuple[int, ...]:
        split: list[int] = []
        for axis, length in enumerate(merged):
            size = self._sizes.get(axis)
            split += [-(-length // size), size] if size else [length]
        return tuple(split)

    def split(self, x: jax.Array, fill: float = 0) -> jax.Array:
        x = x.transpose(self._order).reshape(self._merged)
        if any(n for _, n in self._padding):
            x = jnp.pad(x, self._padding, constant_values=fill)
        return x.reshape(self.shape)

    def reduce(
        self, function: Callable[[jax.Array, tuple[int, ...]], Tree], bits: jax.Array
    ) -> Tree:
        """`function(split(bits), within)`, for one that keeps the axes that it reduces.

        Last blocks that are too short go apart, since XLA would copy all that it pads.
        """

        def in_parts(x: jax.Array, ragged: list[tuple[int, int]]) -> Tree:
            if not ragged:
                return function(to_bits(x.reshape(self._split_shape(x.shape))), self.within)
            (axis, place), size = ragged[0], self._sizes[ragged[0][0]]
            cut = x.shape[axis] - x.shape[axis] % size
            last = pad_to_multiple(lax.slice_in_dim(x, cut, None, axis=axis), size, axis)
            parts = [lax.slice_in_dim(x, 0, cut, axis=axis), last] if cut else [last]
            reduced = (in_parts(part, ragged[1:]) for part in parts)
            return jax.tree.map(lambda *each: jnp.concatenate(each, place - 1), *reduced)

        places = zip(sorted(self._sizes), self.within, strict=False)
        ragged = [(axis, place) for axis, place in places if self._padding[axis][1]]
        return in_parts(to_float(bits).transpose(self._order).reshape(self._merged), ragged)

    def spread(self, shared: jax.Array) -> jax.Array:
        """Gives each element its block's value. In the array's own shape, XLA works in place."""
        return self.join(jnp.broadcast_to(shared, self.shape))

    def join(self, x: jax.Array) -> jax.Array:
        x = x.reshape([n + more for n, (_, more) in zip(self._merged, self._padding, strict=True)])
        x = x[tuple(slice(n) for n in self._merged)]
        return x.reshape(self._transposed).transpose(np.argsort(self._order).tolist())


@functools.cache
def hadamard_matrix(size: int) -> np.ndarray:
    """diag(signs) · H / √size, with Sylvester's H. The signs are fixed, and gfjax's own."""
    index = np.arange(size)
    parity = np.bitwise_count(index[:, None] & index) + np.random.PCG64(0).random_raw((size, 1))
    return np.where(parity % 2, -1, 1) / math.sqrt(size)


def rotate(x: jax.Array, size: int, axis: int, *, back: bool = False) -> jax.Array:
    """The random Hadamard transform, which spreads an outlier over its neighbours.

    It rotates each run of `size` elements along an axis, whose length must be a multiple of it.
    """
    blocks = Blocks(x.shape, (size,), Axes((axis,), ()))
    rotation = (hadamard_matrix(size).T if back else hadamard_matrix(size)).astype(x.dtype)
    rotated = jnp.tensordot(
        blocks.split(x), rotation, (blocks.within, (0,)), precision=lax.Precision.HIGHEST
    )
    return blocks.join(jnp.moveaxis(rotated, -1, blocks.within[0]))


def pad_to_multiple(x: jax.Array, size: int, axis: int) -> jax.Array:
    padding = [(0, -n % size if i == axis else 0, 0) for i, n in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding) if x.shape[axis] % size else x


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(n in (1, wanted) for n, wanted in pairs)
