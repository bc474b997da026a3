"""The two rounding primitives and their rules.

`gfjax_round` rounds a value and passes tangents through. `gfjax_round_cotangent` is the
identity, and its transpose is `gfjax_round`. Both take a `Rounder`'s words as an operand.

`mapped` has an entry for each `vmap` axis, which lead the array: whether the words have that
axis too. Each example is rounded as if alone, with the noise of its own elements' places.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gfjax.rounding.binding import define, vary_together
from gfjax.rounding.bits import to_bits, to_float
from gfjax.rounding.grid import Kernel
from gfjax.rounding.rounder import Rounder

Kernels = tuple[Kernel, ...]
Mapped = tuple[bool, ...]


def round_value(x: jax.Array, rounder: Rounder | None) -> jax.Array:
    """Rounds a float32 or float64 array. No rounder, no rounding."""
    return x if rounder is None else _bind(round_p, x, rounder.words, rounder.kernels, ())


def round_cotangent(x: jax.Array, rounder: Rounder | None) -> jax.Array:
    """Returns x, and rounds the cotangent that comes back to it."""
    return x if rounder is None else _bind(cotangent_p, x, rounder.words, rounder.kernels, ())


def round_both(x: jax.Array, rounder: Rounder | None) -> jax.Array:
    """Rounds x, and the cotangent that comes back to the result."""
    if rounder is None:
        return x
    return round_cotangent(round_value(x, rounder), rounder.fork(1))


def pass_tangent(x: jax.Array, tangent: jax.Array, rounder: Rounder) -> jax.Array:
    """The gradient rule: the tangent of the rounded x."""
    if not rounder.clips:
        return tangent
    limit = to_float(rounder.grid.clip).astype(x.dtype)
    return jnp.where(jnp.abs(x) > limit, jnp.zeros_like(tangent), tangent)


def map_examples(function: Any, mapped: Mapped, arrays: int = 1) -> Any:
    """Maps `function(*arrays, rounder)` over the leading `vmap` axes."""
    for has_words in reversed(mapped):
        function = jax.vmap(function, (0,) * arrays + (0 if has_words else None,))
    return function


def _bind(primitive: Primitive, x: Any, words: Any, kernels: Kernels, mapped: Mapped) -> jax.Array:
    return primitive.bind(*vary_together(x, words), kernels=kernels, mapped=mapped)


def _round(x: jax.Array, words: jax.Array, *, kernels: Kernels, mapped: Mapped) -> jax.Array:
    return map_examples(lambda x, rounder: rounder.apply(x), mapped)(x, Rounder(words, kernels))


def _round_on_cpu(x: jax.Array, words: jax.Array, *, kernels: Kernels, mapped: Mapped) -> jax.Array:
    """The same, fenced against two habits of XLA's CPU backend.

    It fuses roundings with reshapes into loops that it cannot vectorise. A conditional stops
    that, and skips rounding to float32; it is folded away where the format is a constant.
    It also recomputes cheap operations for each user, which along a residual stream costs the
    square of the depth. It will not recompute a division, and LLVM later removes this one.
    """
    if x.dtype != jnp.float32 or any(mapped):
        return _round(x, words, kernels=kernels, mapped=mapped)

    def round_once(x: jax.Array) -> jax.Array:
        bits = to_bits(_round(x, words, kernels=kernels, mapped=mapped))
        return to_float(lax.div(bits, ((bits & 1) >> 1) + 1))

    return lax.cond(Rounder(words, kernels).keeps_float32, lambda x: x, round_once, x)


def _identity(x: jax.Array, words: jax.Array, *, kernels: Kernels, mapped: Mapped) -> jax.Array:
    return x


def _round_jvp(tangent: Any, x: Any, words: Any, *, kernels: Kernels, mapped: Mapped) -> Any:
    return map_examples(pass_tangent, mapped, 2)(x, tangent, Rounder(words, kernels))


def _cotangent_jvp(tangent: Any, x: Any, words: Any, **params: Any) -> Any:
    return _bind(cotangent_p, tangent, words, **params)


def _round_transpose(cotangent: Any, x: Any, words: Any, **params: Any) -> list[Any]:
    return [cotangent, None]


def _cotangent_transpose(cotangent: Any, x: Any, words: Any, **params: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    return [_bind(round_p, cotangent, words, **params), None]


def _batch(
    primitive: Primitive, axis: Any, operands: Any, dims: Any, *, kernels: Kernels, mapped: Mapped
) -> tuple[jax.Array, int | None]:
    (x, words), (x_dim, words_dim) = operands, dims
    if x_dim is None and words_dim is None:
        return _bind(primitive, x, words, kernels, mapped), None
    if words_dim is not None:
        words = jnp.moveaxis(words, words_dim, 0)
    x = batching.bdim_at_front(x, x_dim, axis.size, axis.explicit_mesh_axis)
    return _bind(primitive, x, words, kernels, (words_dim is not None, *mapped)), 0


round_p = define("gfjax_round", _round, ("kernels", "mapped"))
cotangent_p = define("gfjax_round_cotangent", _identity, ("kernels", "mapped"))
mlir.register_lowering(round_p, mlir.lower_fun(_round_on_cpu, False), platform="cpu")

for _primitive, _jvp, _transpose in (
    (round_p, _round_jvp, _round_transpose),
    (cotangent_p, _cotangent_jvp, _cotangent_transpose),
):
    _primitive.def_abstract_eval(lambda x, words, **_: x.update(weak_type=False))
    ad.defjvp(_primitive, _jvp, None)
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
