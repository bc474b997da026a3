"""What gfjax's primitives have in common: registration, and types under `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from gfjax.rounding.bits import Int32

ArrayFunction = Callable[..., jax.Array]
STRIP = 2**19  # elements


def define(name: str, lowering: ArrayFunction, static: tuple[str, ...]) -> Primitive:
    """A primitive that runs `lowering`, which is ordinary JAX code, on every platform."""
    primitive = Primitive(name)
    primitive.def_impl(jax.jit(lowering, static_argnames=static))
    mlir.register_lowering(primitive, mlir.lower_fun(lowering, multiple_results=False))
    return primitive


def vary_together(*operands: Any) -> list[Any]:
    """Makes operands vary over the same `shard_map` axes, as JAX's own primitives do.

    The cast's transpose is the sum over devices that a replicated operand's gradient needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [
        lax.pcast(x, names, to="varying") if names else x
        for x, names in zip(operands, missing, strict=True)
    ]


def however_sharded(function: ArrayFunction, sharding: NamedSharding) -> ArrayFunction:
    """Leaves sharding inside to the compiler, since blocks and loops cut across shards."""
    if not sharding.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=sharding)


def computed_once(x: jax.Array) -> jax.Array:
    """The same x, which XLA will neither rearrange nor compute again for each of its users.

    On a CPU it does that with any cheap operation, barriers or no. It does not with a division,
    and LLVM later removes this one.
    """
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.div(bits, ((bits & 1) >> 1) + 1), x.dtype)


def once_if(condition: jax.Array, function: ArrayFunction, x: jax.Array) -> jax.Array:
    """`function(0, x)` if the condition holds, else x, in x's own buffer.

    It loops once or never, since on a CPU XLA runs a conditional on one thread, and copies.
    What does not depend on the zero or on x may be hoisted, and so computed in any case.
    """
    return lax.fori_loop(np.int32(0), condition.astype(np.int32), function, x)


def written_out(x: jax.Array) -> jax.Array:
    """The same x, which on a CPU ends one loop and starts another. A barrier does not do that."""

    def through_a_loop(x: jax.Array) -> jax.Array:
        return once_if(lax.optimization_barrier(jnp.array(False)), lambda _, x: -x, x)

    return lax.platform_dependent(x, cpu=through_a_loop, default=lambda x: x)


def in_strips(function: ArrayFunction, out: jax.Array, *others: Any, zero: Int32 = 0) -> jax.Array:
    """`function(out, *others)` in out's own buffer, by strips whose scratch fits a CPU's cache.

    The others have out's length along each axis where that is not 1. The last strip may overlap
    the one before, and so meet results. `zero` is the index of any loop around this one.
    """
    size = max(x.size for x in jax.tree.leaves((out, others)))
    fine_enough = [axis for axis, length in enumerate(out.shape) if size / length <= STRIP]
    axis = fine_enough[0] if fine_enough else int(np.argmax(out.shape))
    length = out.shape[axis]
    height = min(max(STRIP * length // size, 1), length)

    def loop(zero: jax.Array, out: jax.Array, others: Any) -> jax.Array:
        def step(index: jax.Array, out: jax.Array) -> jax.Array:
            def strip(x: jax.Array) -> jax.Array:
                is_whole = height == length
                return x if is_whole else lax.dynamic_slice_in_dim(x, index * height, height, axis)

            result = function(*jax.tree.map(strip, (out, *others)))
            return lax.dynamic_update_slice_in_dim(out, result, index * height, axis)

        return lax.fori_loop(zero, np.int32(-(-length // height)), step, out)

    return however_sharded(loop, jax.typeof(out).sharding)(jnp.int32(zero), out, others)
