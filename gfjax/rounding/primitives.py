"""The two rounding primitives and their rules.

`gfjax_round` rounds a value and passes tangents through. `gfjax_round_cotangent` is the
identity, and its transpose is `gfjax_round`. Both take a `Rounder`'s descriptor as an operand.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gfjax.errors import GfjaxError, warn_of
from gfjax.rounding.binding import (
    ArrayFunction,
    computed_once,
    define,
    however_sharded,
    vary_together,
)
from gfjax.rounding.bits import Int32, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.grid import Kernel
from gfjax.rounding.learned import whole_widths
from gfjax.rounding.rounder import Ints, Rounder, needs_key, without_taps
from gfjax.rounding.taps import watch

_LN2 = math.log(2)
Mapped = tuple[bool, ...]
Cotangents = list[Array | None]
Dims = Sequence[int | None]  # where each operand has the axis of a `vmap`


class RoundingSpec(NamedTuple):
    """The static part of a rounding."""

    kernels: tuple[Kernel, ...]
    fused: bool  # its neighbours are elementwise, so on a CPU it may share their loop
    axes: Axes | None  # for scales, counted without the `vmap` axes
    # An entry for each `vmap` axis, which lead the array: whether the descriptor has it too.
    # Each example is rounded as if alone, with the noise of its own elements' places.
    mapped: Mapped = ()


def round_value(
    x: Array, rounder: Rounder | None, *, fused: bool = False, axes: Axes | None = None
) -> Array:
    """Rounds a float32 or float64 array. No rounder, no rounding."""
    if rounder is None:
        return x
    rounder.refuse_experts()
    x = watch(x, rounder, axes)
    if rounder.learnable:
        return round_learnable(axes, x, without_taps(rounder))
    return _bind(round_p, x, rounder.descriptor, RoundingSpec(rounder.kernels, fused, axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_learnable(axes: Axes | None, x: Array, rounder: Rounder) -> Array:
    return rounder.apply(x, axes)


@round_learnable.defjvp
def _learnable_jvp(axes: Axes | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """LSQ's derivative for the scale, and Kuzmin et al.'s for the widths."""
    (x, rounder), (dx, d_rounder) = primals, tangents
    q = round_learnable(axes, x, rounder)
    x, result, rounder = lax.stop_gradient((x, q, rounder))
    given = rounder.pick(lambda kernel: bool(kernel.scale and kernel.scale.is_given))
    scale = jnp.where(given, rounder.learnable.scale, 1).astype(x.dtype)
    d_log_scale = d_rounder.learnable.scale.astype(x.dtype) / scale

    def each(shared: Array) -> Array:
        """Arithmetic on scales comes before this, so that no element needs a division."""
        return jnp.broadcast_to(shared, x.shape)

    def scaled(bits: Int32) -> Array:
        return each(to_float(jnp.asarray(bits)).astype(x.dtype) * scale)

    # The format's largest value, times its own scale, may land an ulp or two short of the amax.
    beyond = rounder.reach(x, each(scale)) > scaled(rounder.grid.largest + 4)
    if any(kernel.span for kernel in rounder.kernels):
        beyond |= rounder.switch(lambda own: own.is_off_span(x, axes))
    error = jnp.where(given, jnp.where(beyond, 0, result - x), 0)
    by_scale = jnp.where(given, jnp.where(beyond, result, error), 0)
    is_subnormal = jnp.abs(x) < scaled(rounder.grid.smallest_normal)
    binades = (1 << whole_widths(rounder.learnable.widths)[0]).astype(x.dtype)
    d_exp, d_man = d_rounder.learnable.widths.astype(x.dtype)
    # Each term is a slope times one tangent, so that the backward pass is one fused sum each.
    by_widths = error * (-_LN2 * d_man) + jnp.where(is_subnormal, error, 0) * (
        -(_LN2**2) * binades * d_exp
    )
    return q, pass_tangent(x, dx, rounder, axes) + by_scale * each(d_log_scale) + by_widths


def round_cotangent(
    x: Array, rounder: Rounder | None, *, fused: bool = False, axes: Axes | None = None
) -> Array:
    """Returns x, and rounds the cotangent that comes back to it."""
    if rounder is None:
        return x
    rounder = rounder.as_second()
    rounder.refuse_experts()
    if (own := rounder.learnable) and (np.ndim(own.scale) or np.ndim(own.zero)):
        raise GfjaxError(
            "an array of scales is for a forward value, not for a gradient; give it to `weights` "
            "or `activations`, or use one number"
        )
    x = _bind(cotangent_p, x, rounder.descriptor, RoundingSpec(rounder.kernels, fused, axes))
    return watch(x, rounder, axes, cotangent=True)


def round_both(x: Array, rounder: Rounder | None, *, fused: bool = False) -> Array:
    """Rounds x, and the cotangent that comes back to the result."""
    if rounder is None:
        return x
    return round_cotangent(round_value(x, rounder, fused=fused), rounder.fork(1), fused=fused)


def pass_tangent(x: Array, tangent: Array, rounder: Rounder, axes: Axes | None) -> Array:
    """The tangent of the rounded x, by the quantizer's gradient estimator."""
    for estimator in rounder.estimators:
        tangent = estimator(x, tangent, rounder, axes)
    return tangent


def map_examples(function: ArrayFunction, mapped: Mapped, arrays: int = 1) -> ArrayFunction:
    """Maps `function(*arrays, rounder)` over the leading `vmap` axes."""
    for has_descriptor in reversed(mapped):
        function = jax.vmap(function, (0,) * arrays + (0 if has_descriptor else None,))
    return function


def warn_of_shared_noise(rounders: object, examples: int) -> None:
    """For a `vmap` over the values and not over the key."""
    if examples > 1 and needs_key(rounders):
        message = (
            "all the examples of this vmap share one key, and so one noise, whose errors do not "
            "average out; map over jax.random.split(key, n) too, or put the vmap inside the "
            "simulated function"
        )
        warn_of([message])


def _bind(primitive: Primitive, x: Array, descriptor: Ints, spec: RoundingSpec) -> Array:
    return primitive.bind(*vary_together(x, descriptor), spec=spec)


def _round(x: Array, descriptor: Array, *, spec: RoundingSpec) -> Array:
    rounder = Rounder(descriptor, spec.kernels)
    function = map_examples(lambda x, r: r.apply(x, spec.axes), spec.mapped)
    if rounder.scaled:
        function = however_sharded(function, jax.typeof(x).sharding)
    return function(x, rounder)


def _round_on_cpu(x: Array, descriptor: Array, *, spec: RoundingSpec) -> Array:
    """The same, fenced against two habits of XLA's CPU backend.

    It fuses roundings with reshapes into loops that it cannot vectorise. A conditional stops
    that, and skips rounding to float32; it is folded away where the format is a constant.
    It also recomputes cheap operations for each user, which along a residual stream costs the
    square of the depth.
    """
    rounder = Rounder(descriptor, spec.kernels)
    if x.dtype != jnp.float32 or any(spec.mapped) or rounder.scaled:
        return _round(x, descriptor, spec=spec)

    def round_once(x: Array) -> Array:
        return computed_once(_round(x, descriptor, spec=spec))

    if spec.fused:
        return round_once(x)
    return lax.cond(rounder.keeps_float32, lambda x: x, round_once, x)


def _identity(x: Array, descriptor: Array, *, spec: RoundingSpec) -> Array:
    return x


def _round_jvp(tangent: Array, x: Array, descriptor: Array, *, spec: RoundingSpec) -> Array:
    rule = functools.partial(pass_tangent, axes=spec.axes)
    return map_examples(rule, spec.mapped, 2)(x, tangent, Rounder(descriptor, spec.kernels))


def _cotangent_jvp(tangent: Array, x: Array, descriptor: Array, *, spec: RoundingSpec) -> Array:
    return _bind(cotangent_p, tangent, descriptor, spec)


def _round_transpose(g: Array, x: object, descriptor: Array, *, spec: RoundingSpec) -> Cotangents:
    return [g, None]


def _cotangent_transpose(
    g: Array, x: object, descriptor: Array, *, spec: RoundingSpec
) -> Cotangents:
    return [None if type(g) is ad.Zero else _bind(round_p, g, descriptor, spec), None]


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Array], dims: Dims, *, spec: RoundingSpec
) -> tuple[Array, int | None]:
    (x, descriptor), (x_dim, words_dim) = operands, dims
    if x_dim is None and words_dim is None:
        return _bind(primitive, x, descriptor, spec), None
    if words_dim is not None:
        descriptor = jnp.moveaxis(descriptor, words_dim, 0)
    else:
        warn_of_shared_noise(Rounder(descriptor, spec.kernels), axis.size)
    x = batching.bdim_at_front(x, x_dim, axis.size, axis.explicit_mesh_axis)
    spec = spec._replace(mapped=(words_dim is not None, *spec.mapped))
    return _bind(primitive, x, descriptor, spec), 0


round_p = define("gfjax_round", _round, ("spec",))
cotangent_p = define("gfjax_round_cotangent", _identity, ("spec",))
mlir.register_lowering(round_p, mlir.lower_fun(_round_on_cpu, False), platform="cpu")

for _primitive, _jvp, _transpose in (
    (round_p, _round_jvp, _round_transpose),
    (cotangent_p, _cotangent_jvp, _cotangent_transpose),
):
    _primitive.def_abstract_eval(lambda x, descriptor, **_: x.update(weak_type=False))
    ad.defjvp(_primitive, _jvp, None)
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
