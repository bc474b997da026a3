"""An accumulator as a Pallas kernel, with the scan's bits.

On a GPU the scan launches a kernel for each term, and takes every total through memory. Here one
program keeps a tile of totals in registers and walks along the terms:

    a [batch, terms, rows] · b [batch, terms, columns]  ->  totals [batch, rows, columns]
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu, triton
from jax.typing import ArrayLike

from gfjax.adders.adder import Adder, Scheme
from gfjax.linalg.arithmetic import Arithmetic, Summation
from gfjax.rounding.bits import unsigned
from gfjax.rounding.grid import Grid, Kernel
from gfjax.rounding.kernel import round_bits
from gfjax.rounding.noise import countdown, fold_seed, noise_at


class Target(NamedTuple):
    """How one kind of device runs the kernel."""

    side: int  # of a tile; a power of two
    # About how many terms a program takes. A TPU first copies them to its small local memory. It
    # also runs programs in order, so one can go on from another's totals. A GPU does neither.
    span: int | None = None
    scalar_memory: tpu.MemorySpace | None = None
    compiler: triton.CompilerParams | tpu.CompilerParams | None = None  # None interprets


GPU = Target(32, compiler=triton.CompilerParams(num_warps=4, num_stages=1))
_IN_ORDER = tpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",))
TPU = Target(128, span=1024, scalar_memory=tpu.SMEM, compiler=_IN_ORDER)
CPU = TPU._replace(scalar_memory=None, compiler=None)


class _TileRounder(NamedTuple):
    """A `Rounder` inside a kernel, where a descriptor is scalars and a tile is part of an array."""

    grid: Grid
    seed: tuple[Array, ...]  # forked once already, as `Rounder.fold` does first
    places: Array | None
    kernel: Kernel | None = None

    def fold(self, number: ArrayLike) -> "_TileRounder":
        if self.places is None:
            return self
        return self._replace(seed=tuple(fold_seed(word, number) for word in self.seed))

    def using(self, kernel: Kernel) -> "_TileRounder":
        return self._replace(kernel=kernel)

    def round_elements(self, bits: Array, tail: Array | None = None) -> Array:
        assert self.kernel is not None
        draws = None if self.places is None else noise_at(self.places, self.seed)
        return round_bits(bits, self.grid, self.kernel, draws, tail)


def sum_in_tiles(
    kind: Arithmetic, a: Array, b: Array, adder: Adder, scheme: Scheme, first: Array, start: Array
) -> Array:
    """Σ a[k] · b[k] over the first axis. The others broadcast to the shape of `start`, all zeros.

    It stands in for the scan, whose arguments it has. `first` is the zero that `once_if` passes.
    """
    axes = range(start.ndim)
    batch = [i for i in axes if a.shape[i + 1] == b.shape[i + 1]]
    rows = [i for i in axes if a.shape[i + 1] > b.shape[i + 1]]
    columns = [i for i in axes if a.shape[i + 1] < b.shape[i + 1]]
    order = batch + rows + columns
    shape = [math.prod(start.shape[i] for i in group) for group in (batch, rows, columns)]

    def as_terms(x: Array) -> Array:
        x = x.transpose(0, *(i + 1 for i in order))
        return x.reshape(len(x), shape[0], -1).swapaxes(0, 1)

    like_totals = [start]
    if any(register and register.kernel.mode == "stochastic" for register in scheme.registers):
        like_totals.append(countdown(start.shape))
    rounders = adder.total, adder.inner, adder.product
    descriptors = [jnp.stack([*rounder.grid, *rounder.fork(1).seed]) for rounder in rounders]
    on_gpu, on_tpu, on_cpu = (functools.partial(_launch, kind, scheme, t) for t in (GPU, TPU, CPU))
    operands = [jnp.stack(descriptors), as_terms(a), as_terms(b)]
    operands += [x.transpose(order).reshape(shape) for x in like_totals]
    totals = lax.platform_dependent(*operands, cuda=on_gpu, rocm=on_gpu, tpu=on_tpu, default=on_cpu)
    return totals.reshape([start.shape[i] for i in order]).transpose(np.argsort(order))


def _launch(kind: Arithmetic, scheme: Scheme, target: Target, *operands: Array) -> Array:
    descriptors, a, b, *like_totals = operands
    (batch, count, rows), columns = a.shape, b.shape[2]
    height, width = (min(target.side, pl.next_power_of_2(size)) for size in (rows, columns))
    # A span holds whole chunks, and a TPU copies rows by the eight.
    unit = math.lcm(scheme.chunk, 8)
    span = min(count, pl.cdiv(target.span or count, unit) * unit)
    blocks = [(span, height), (span, width), *[(height, width)] * len(like_totals)]
    arrays = list(map(_pad, (a, b, *like_totals), blocks))
    tile = pl.BlockSpec((None, height, width), lambda n, i, j, s: (n, i, j))
    totals = pl.pallas_call(
        functools.partial(_kernel, kind, scheme, count),
        out_shape=jax.ShapeDtypeStruct(arrays[2].shape, jnp.float32),
        grid=(batch, pl.cdiv(rows, height), pl.cdiv(columns, width), pl.cdiv(count, span)),
        in_specs=[
            pl.BlockSpec(memory_space=target.scalar_memory),
            pl.BlockSpec((None, span, height), lambda n, i, j, s: (n, s, i)),
            pl.BlockSpec((None, span, width), lambda n, i, j, s: (n, s, j)),
            *[tile] * len(like_totals),
        ],
        out_specs=tile,
        compiler_params=target.compiler,
        interpret=target.compiler is None,
        name="gfjax_accumulate",
    )(descriptors, *arrays)
    return totals[:, :rows, :columns]


def _pad(x: Array, block: tuple[int, int]) -> Array:
    """To whole blocks. The extra terms are never added, and the extra totals are cut off."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block[0]), (0, -x.shape[2] % block[1])])


def _kernel(arithmetic: Arithmetic, scheme: Scheme, count: int, *refs: Any) -> None:
    descriptors, a, b, *tiles = refs
    zeros, totals = tiles[0][...], tiles[-1]
    places = tiles[1][...] if len(tiles) == 3 else None
    span, span_index = a.shape[0], pl.program_id(3)

    def rounder(row: int) -> _TileRounder:
        *grid, first, second = (descriptors[row, i] for i in range(descriptors.shape[1]))
        return _TileRounder(Grid(*grid), (unsigned(first), unsigned(second)), places)

    def factors(k: Array) -> tuple[Array, Array]:
        x, y = a[k - span_index * span, :], b[k - span_index * span, :]
        return jnp.broadcast_to(x[:, None], zeros.shape), jnp.broadcast_to(y[None], zeros.shape)

    total, inner, product = map(rounder, range(3))
    terms = Summation(arithmetic, scheme, factors, count, zeros, total, inner, product)
    each = pl.cdiv(span, scheme.chunk)
    end = jnp.minimum((span_index + 1) * each, pl.cdiv(count, scheme.chunk))
    so_far = zeros if span == count else jnp.where(span_index == 0, zeros, totals[...])
    totals[...] = lax.fori_loop(span_index * each, end, terms.add_run, so_far)
