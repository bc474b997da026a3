"""Sums of products, one term at a time, as an `Accumulator` defines them.

A look at the operands chooses between the two kinds of `arithmetic`. A scan over the terms runs
it, or on request the Pallas kernel in `tiled.py`.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.adders.adder import Adder, Scheme
from gfjax.errors import check_choice
from gfjax.linalg.arithmetic import Arithmetic, Exact, Quick, Summation
from gfjax.rounding.binding import once_if, vary_together
from gfjax.rounding.bits import IMPLICIT, MAGNITUDE, MANTISSA, ONE, to_bits, to_float

SWITCH = "GFJAX_ACCUMULATOR"
_forced = contextvars.ContextVar(SWITCH, default="")
# These launch kernels at each turn of a loop, so there XLA is given several terms to fuse.
_LAUNCHING, _FUSED_TERMS = ("cuda", "rocm"), 16


def wants_tiles() -> bool:
    """The kernel is no device's default until it has been found right, and faster, there."""
    choice = _forced.get() or os.environ.get(SWITCH) or "scan"
    check_choice(SWITCH, choice, ("scan", "pallas"))
    return choice == "pallas"


@contextlib.contextmanager
def running_as(choice: str) -> Iterator[None]:
    """Overrides the environment for what is traced inside, so that one process can run both."""
    token = _forced.set(choice)
    try:
        yield
    finally:
        _forced.reset(token)


def accumulate(
    a: Array, b: Array, adder: Adder, scheme: Scheme, tiled: bool, initial: Array | None
) -> Array:
    """Σ a[k] · b[k] over the first axis, from `initial` or zero. The other axes broadcast."""
    zeros = jnp.zeros(jnp.broadcast_shapes(a.shape[1:], b.shape[1:]), jnp.float32)
    start = zeros if initial is None else jnp.broadcast_to(initial, zeros.shape)
    if not len(a):
        return start
    # Unseen by XLA, which would take 0 + x for x, though x may be -0.
    start = vary_together(lax.optimization_barrier(start), a, adder.total.descriptor)[0]
    loop = _scan
    if tiled and initial is None and _fits_tiles(a, b):
        from gfjax.linalg.tiled import sum_in_tiles as loop  # Pallas is slow to import
    quick, exact = (functools.partial(loop, kind, a, b, adder, scheme) for kind in (Quick, Exact))
    if not all(register.shortcut for register in scheme.registers if register):
        return exact(jnp.int32(0), start)
    quick_holds = products_exact(a, b) & _cannot_overflow(a, b, adder, scheme, initial)
    if initial is not None:  # its last place must be a normal number, as the products' are
        size = to_bits(initial) & MAGNITUDE
        quick_holds &= ((size == 0) | (size >= (127 - 100 + 23) << 23)).all()
    return once_if(~quick_holds, exact, once_if(quick_holds, quick, start))


def _scan(
    kind: Arithmetic, a: Array, b: Array, adder: Adder, scheme: Scheme, first: Array, start: Array
) -> Array:
    def factors(k: Array) -> tuple[Array, Array]:
        x, y = (lax.dynamic_index_in_dim(each, k, keepdims=False) for each in (a, b))
        return x, y

    zeros = vary_together(lax.optimization_barrier(jnp.zeros_like(start)), start)[0]
    terms = Summation(kind, scheme, factors, len(a), zeros, adder.total, adder.inner, adder.product)
    runs = -(-len(a) // scheme.chunk)

    def one_by_one() -> Array:
        return lax.fori_loop(first, jnp.int32(runs), terms.add_run, start)

    def unrolled() -> Array:
        add_run = terms._replace(unroll=_FUSED_TERMS).add_run
        together = _FUSED_TERMS if scheme.chunk == 1 else 1
        return lax.fori_loop(
            np.int32(0), np.int32(runs), lambda i, x: add_run(first + i, x), start, unroll=together
        )

    return lax.platform_dependent(**dict.fromkeys(_LAUNCHING, unrolled), default=one_by_one)


def _fits_tiles(a: Array, b: Array) -> bool:
    """The kernel needs known sizes, and is written for neither a mesh nor `shard_map`."""
    known = all(isinstance(size, int) and size > 0 for size in a.shape + b.shape)
    meshes = [jax.typeof(x).sharding.mesh for x in (a, b)]
    return known and not any(mesh.size > 1 or mesh.manual_axes for mesh in meshes)


def _cannot_overflow(
    a: Array, b: Array, adder: Adder, scheme: Scheme, initial: Array | None
) -> Array:
    """For the registers that round by magic. Each of three roundings at most doubles a term."""
    a_top, b_top = (jnp.abs(x).max(tuple(range(1, x.ndim)), initial=0) for x in (a, b))
    bound = 8 * (a_top * b_top + to_float(adder.product.grid.smallest)).sum()
    bound += 0 if initial is None else 2 * jnp.abs(initial).max(initial=0)
    registers = zip((adder.total, adder.inner, adder.product), scheme.registers, strict=True)
    limits = [r.grid.largest for r, how in registers if how and how.shortcut == "magic"]
    magic_limit = jnp.int32((127 + 103) << 23)
    return bound < to_float(functools.reduce(jnp.minimum, limits, magic_limit))


def products_exact(a: Array, b: Array) -> Array:
    """Whether every product is exactly a float32, far from both ends of its range."""

    def survey(x: Array) -> tuple[Array, Array, Array]:
        """The most mantissa bits in use, and the lowest and highest exponent."""
        size = to_bits(x) & MAGNITUDE
        significand = (size & MANTISSA) | IMPLICIT
        last_bit = jnp.min(significand & -significand, initial=IMPLICIT)
        lowest = jnp.min(jnp.where(size == 0, ONE, size), initial=ONE)
        mantissa_bits, low = lax.clz(last_bit) - 8, (lowest >> 23) - 127
        return mantissa_bits, low, (jnp.max(size, initial=0) >> 23) - 127

    (a_bits, a_low, a_high), (b_bits, b_low, b_high) = survey(a), survey(b)
    fits = (a_bits + b_bits <= 22) | (a_bits == 0) | (b_bits == 0)
    above_subnormals = a_low - a_bits + b_low - b_bits >= -100
    below_overflow = (a_high + b_high <= 64) & (jnp.maximum(a_high, b_high) < 128)
    return fits & above_subnormals & below_overflow
