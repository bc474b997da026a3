"""`Rounder`: a quantizer compiled to a choice of kernel and a vector of run-time words."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.rounding.bits import INF, split_float64, to_bits, to_float, unsigned, widen_to_float64
from gfjax.rounding.grid import Grid, Kernel, grid_of, kernel_of
from gfjax.rounding.kernel import round_bits
from gfjax.rounding.noise import noise
from gfjax.rounding.quantizer import Quantizer

Tree = TypeVar("Tree")

# The words are a Grid, then the index of the kernel in force, then two of seed.
_CHOICE = len(Grid._fields)
_SEED = _CHOICE + 1
_FORK = np.array([0] * _SEED + [0x9E3779B9, 0x6A09E667], np.uint32).view(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounder:
    """A pytree whose only leaf is `words`, so that a format is an argument of compiled code.

    There are several `kernels` only where a traced time chooses between rounding modes.
    """

    words: Any
    kernels: tuple[Kernel, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(quantizer: Quantizer) -> "Rounder":
        return Rounder.choose([quantizer], 0)

    @staticmethod
    def choose(quantizers: Sequence[Quantizer], index: Any) -> "Rounder":
        """The rounder for `quantizers[index]`, where the index may be traced."""
        kernels = tuple(dict.fromkeys(map(kernel_of, quantizers)))
        rows = [(*grid_of(q), kernels.index(kernel_of(q)), 0, 0) for q in quantizers]
        table = np.array(rows, np.int32)
        return Rounder(table[0] if len(set(rows)) == 1 else jnp.asarray(table)[index], kernels)

    @property
    def stochastic(self) -> bool:
        return any(kernel.mode == "stochastic" for kernel in self.kernels)

    @property
    def clips(self) -> bool:
        return any(kernel.clips for kernel in self.kernels)

    @property
    def grid(self) -> Grid:
        return Grid(*(self.words[i] for i in range(_CHOICE)))

    @property
    def keeps_float32(self) -> jax.Array:
        """Whether every float32 comes through unchanged."""
        grid = self.grid
        return (grid.smallest == 1) & (grid.largest == INF - 1) & (grid.overflow == INF)

    def fork(self, stream: int) -> "Rounder":
        """The same rounding with other noise. Forks add: fork(1).fork(2) is fork(3)."""
        if not self.stochastic:
            return self
        return Rounder(self.words + _FORK * np.int32(stream), self.kernels)

    def apply(self, x: jax.Array) -> jax.Array:
        """Rounds float32 or float64 values. It has no derivative: see `primitives.py`."""
        if x.dtype == jnp.float64:
            return widen_to_float64(self.apply_to_bits(*split_float64(x)))
        return self.apply_to_bits(to_bits(x), None)

    @jax.jit
    def apply_to_bits(self, bits: jax.Array, tail: jax.Array | None) -> jax.Array:
        draws = noise(bits.shape, unsigned(self.words[_SEED:])) if self.stochastic else None
        branches = [
            functools.partial(round_bits, bits, self.grid, kernel, draws, tail)
            for kernel in self.kernels
        ]
        return to_float(lax.switch(self.words[_CHOICE], branches))


def _is_rounder(node: object) -> bool:
    return isinstance(node, Rounder)


def with_key(tree: Tree, key: jax.Array | None) -> Tree:
    """Gives each stochastic `Rounder` in a pytree a seed of its own, drawn from `key`."""
    rounders, structure = jax.tree.flatten(tree, is_leaf=_is_rounder)
    if not any(rounder.stochastic for rounder in rounders):
        return tree
    if key is None:
        raise GfjaxError("stochastic rounding needs a key; pass key=jax.random.key(0), say")
    seeds = to_bits(jax.random.bits(key, (len(rounders), 2), jnp.uint32))
    seeded = [
        Rounder(jnp.concatenate([r.words[:_SEED], seeds[i]]), r.kernels) if r.stochastic else r
        for i, r in enumerate(rounders)
    ]
    return jax.tree.unflatten(structure, seeded)
