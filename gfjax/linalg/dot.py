"""The matmul primitive. Every product that gfjax simulates goes through it.

A backward matmul is the same primitive with the result and one operand changing places, so it
rounds its own operands afresh. `vmap` adds a label, so the gradient of a weight that examples
share is one matmul with the sum over examples inside it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from gfjax.adders.adder import Adder
from gfjax.errors import GfjaxError
from gfjax.linalg.lowering import lower
from gfjax.linalg.spec import Dot, DotRounders, OwnPrecision
from gfjax.policy.rounders import Reuse
from gfjax.rounding.binding import define, however_sharded, vary_together
from gfjax.rounding.primitives import (
    Cotangents,
    Dims,
    pass_tangent,
    round_cotangent,
    round_value,
    warn_of_shared_noise,
)
from gfjax.rounding.quantizer import FLOAT32
from gfjax.rounding.rounder import Rounder, map_rounders, without_taps
from gfjax.rounding.taps import watch


def dot(lhs: Array, rhs: Array, rounders: DotRounders, spec: Dot) -> Array:
    """The product of two arrays of one dtype, each rounded first."""
    lhs, rounders = _prepared(lhs, 0, rounders, spec)
    rhs, rounders = _prepared(rhs, 1, rounders, spec)
    result = _bind(lhs, rhs, without_taps(rounders._replace(reuse=None)), spec)
    result = _with_peaks(result, lhs, rhs, rounders._replace(reuse=None), spec)
    # The cotangent is measured as the left operand's gradient takes it, or else the right one's.
    backward = [Dot(spec.out, spec.labels(1 - side), spec.labels(side)).axes(0) for side in (0, 1)]
    for own, axes in zip(rounders.grads, backward, strict=True):
        result = watch(result, own.cotangent if own else None, axes, cotangent=True)
    if all(rounders.grads):
        return result
    axes = backward[1] if rounders.lhs_grad else backward[0]
    return watch(result, rounders.cotangent, axes, cotangent=True)


def _with_peaks(result: Array, lhs: Array, rhs: Array, rounders: DotRounders, spec: Dot) -> Array:
    """Returns the result. Taps on integer adders measure the peaks of their sums, in both passes.

    They watch a twin of the product, which gets the same cotangent, and passes none on.
    """
    adders = [(own or rounders).adder for own in (None, *rounders.grads)]
    forward, *backward = (a.registers.total if a and a.has_integer_total else None for a in adders)
    if not any(total and total.tap for total in (forward, *backward)):
        return result

    def watched(x: Array, total: Rounder | None, operand: Rounder | None) -> Array:
        if total and total.tap and operand and operand.tap:  # its gradient has its padding
            tap = dataclasses.replace(total.tap, expert=operand.tap.expert)
            total = dataclasses.replace(total, tap=tap)
        return watch(lax.stop_gradient(x), total, None, cotangent=True)

    def straight_through(rounder: Rounder) -> Rounder:
        kernels = tuple(kernel._replace(estimator=None) for kernel in rounder.kernels)
        return dataclasses.replace(rounder, kernels=kernels, tap=None)

    def with_peaks(of: Any) -> Any:
        return of and of._replace(adder=(of.adder or Adder.of(None, {})).peaks())

    lhs_grad, rhs_grad = map(with_peaks, rounders.grads)
    twin = with_peaks(rounders)._replace(lhs_grad=lhs_grad, rhs_grad=rhs_grad)
    lhs, rhs = map(watched, (lhs, rhs), backward, rounders[:2])
    peaks = _bind(lhs, rhs, map_rounders(straight_through, twin), spec)
    return _sharing_cotangent(result, watch(peaks, forward, None))


@jax.custom_jvp
def _sharing_cotangent(result: Array, twin: Array) -> Array:
    return result


_sharing_cotangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _prepared(x: Array, side: int, rounders: DotRounders, spec: Dot) -> tuple[Array, DotRounders]:
    """An operand as all three matmuls get it, and what is left for them to round.

    A scale that gets a gradient is applied once, so that it comes from the forward's rounding.
    """
    rounder, own = rounders[:2][side], rounders.grads[side]
    x = watch(round_cotangent(x, own.result if own else None), rounder, spec.axes(side))
    reuse = Reuse.of(True) if rounder and rounder.learnable else rounders.reuse
    if not (reuse and rounder):
        return x, rounders
    once, each = reuse.split(without_taps(rounder))
    if rounders.carriers:  # which take only operands that have a rounder
        each = each or Rounder.of(FLOAT32)
    left = rounders._replace(rhs=each) if side else rounders._replace(lhs=each)
    return round_value(x, once, axes=spec.axes(side)), left


def _bind(lhs: Array, rhs: Array, rounders: DotRounders, spec: Dot) -> Array:
    if rounders.adder and not spec.tangent:
        rounders.adder.resolved()  # so that operands are refused while tracing
    rounders = map_rounders(lambda r: dataclasses.replace(r, learnable=None), rounders)
    leaves, structure = jax.tree.flatten(rounders)
    spec = dataclasses.replace(spec, rounders=structure)
    return dot_p.bind(*vary_together(lhs, rhs, *leaves), spec=spec)


def _lower(lhs: Array, rhs: Array, *leaves: Array, spec: Dot) -> Array:
    rounders = spec.rounders.unflatten(leaves)
    kernels = [kernel for rounder in rounders[:2] if rounder for kernel in rounder.kernels]
    if rounders.adder is None and not any(kernel.scale or kernel.hadamard for kernel in kernels):
        return lower(lhs, rhs, *leaves, spec=spec)
    sharding = _abstract(jax.typeof(lhs), jax.typeof(rhs), spec=spec).sharding
    inner = functools.partial(lower, spec=dataclasses.replace(spec, out_sharding=None))
    return however_sharded(inner, sharding)(lhs, rhs, *leaves)


def _abstract(lhs: ShapedArray, rhs: ShapedArray, *leaves: ShapedArray, spec: Dot) -> ShapedArray:
    shape = spec.shape(spec.out, lhs.shape, rhs.shape)
    sharding = spec.out_sharding or _infer_sharding(lhs, rhs, spec)
    return lhs.update(shape=shape, sharding=sharding, weak_type=False)


def _infer_sharding(lhs: ShapedArray, rhs: ShapedArray, spec: Dot) -> NamedSharding:
    """The result's explicit sharding: each axis keeps its operand's."""
    left = dict(zip(spec.lhs, lhs.sharding.spec, strict=True))
    right = dict(zip(spec.rhs, rhs.sharding.spec, strict=True))
    if any(left[label] and right[label] for label in left if label not in spec.out):
        raise GfjaxError(
            "both operands are sharded along a summed axis, so the result's sharding is "
            "ambiguous; reshard one of them, or use jax.shard_map"
        )
    mesh = rhs.sharding.mesh if lhs.sharding.mesh.empty else lhs.sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*(left.get(a) or right.get(a) for a in spec.out)))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, spec: Dot
) -> tuple[Array, Array | ad.Zero]:
    rounders = spec.rounders.unflatten(primals[2:])
    terms, tangent_spec = [], dataclasses.replace(spec, tangent=True)
    for side, role in enumerate(("lhs", "rhs")):
        if type(tangents[side]) is ad.Zero:
            continue
        operands = list(primals[:2])
        operands[side] = tangents[side]
        if rounders[side] is not None and rounders[side].estimators:
            arrays = (primals[side], tangents[side])
            operands[side] = spec.per_example(pass_tangent, side, arrays, rounders[side])
        linear = rounders._replace(**{role: None})
        terms.append(_bind(operands[0], operands[1], linear, tangent_spec))
    result = dot_p.bind(*primals, spec=spec)
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Array, lhs: Any, rhs: Any, *leaves: Array, spec: Dot) -> Cotangents:
    results: Cotangents = [None] * (2 + len(leaves))
    if type(cotangent) is ad.Zero:
        return results
    side = 0 if ad.is_undefined_primal(lhs) else 1
    linear, other = (rhs, lhs) if side else (lhs, rhs)
    rounders = spec.rounders.unflatten(leaves)
    # An operand that came from the host has no mesh of its own.
    mesh = jax.typeof(cotangent).sharding.mesh
    sharding = NamedSharding(mesh, linear.aval.sharding.spec) if mesh.explicit_axes else None
    backward = Dot(
        spec.out,
        spec.labels(1 - side),
        spec.labels(side),
        ones=spec.ones,
        mapped_rounders=spec.mapped_rounders,
        out_sharding=sharding,
    )
    own = rounders.grads[side]
    carriers = None if own else rounders.carriers
    own = own or OwnPrecision(rounders.cotangent, rounders[1 - side], rounders.adder, None)
    # Streams 0 to 3 are left to the layer; each operand here gets one of its own.
    fresh = DotRounders(
        own.cotangent and own.cotangent.fork(4 + side),
        own.other and own.other.fork(6 + side),
        own.cotangent and own.cotangent.fork(8 + 8 * side),
        map_rounders(
            lambda rounder: rounder.fork(8 + 8 * side), own.adder and own.adder.transposed(side)
        ),
        carriers and carriers.between("gradients", carriers.roles[1 - side]),
    )
    results[side] = _bind(cotangent, other, fresh, backward)
    return results


def _batch(
    axis: Any, operands: Sequence[Array], dims: Dims, *, spec: Dot
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return dot_p.bind(*operands, spec=spec), None
    # With a key or a format for each example, nothing is shared between them.
    apart = any(dim is not None for dim in dims[2:])
    if not apart:
        warn_of_shared_noise(spec.rounders.unflatten(operands[2:]), axis.size)
    has_axis = [apart or dim is not None for dim in dims]
    operands = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if has else x
        for x, dim, has in zip(operands, dims, has_axis, strict=True)
    ]
    new = (min(0, *spec.lhs, *spec.rhs, 0) - 1,)
    sharding = spec.out_sharding
    spec = dataclasses.replace(
        spec,
        lhs=new + spec.lhs if has_axis[0] else spec.lhs,
        rhs=new + spec.rhs if has_axis[1] else spec.rhs,
        out=new + spec.out,
        mapped_rounders=new + spec.mapped_rounders if apart else spec.mapped_rounders,
        out_sharding=sharding
        and sharding.update(spec=PartitionSpec(axis.explicit_mesh_axis, *sharding.spec)),
    )
    return dot_p.bind(*vary_together(*operands), spec=spec), 0


dot_p = define("gfjax_dot", _lower, ("spec",))
dot_p.def_abstract_eval(_abstract)
ad.primitive_jvps[dot_p] = _jvp
ad.primitive_transposes[dot_p] = _transpose
batching.fancy_primitive_batchers[dot_p] = _batch


def sum_over(x: Array, axes: Sequence[int], adder: Adder) -> Array:
    """The sum over these axes, as a product with ones. The terms come in row-major order."""
    labels, summed = tuple(range(x.ndim)), tuple(sorted(axes))
    kept = tuple(label for label in labels if label not in summed)
    ones = jnp.ones([x.shape[axis] for axis in summed], x.dtype)
    return dot(x, ones, DotRounders(adder=adder), Dot(labels, summed, kept, ones=True))


def stretch(x: Array, shape: Sequence[int], adder: Adder | None) -> Array:
    """Broadcasts x to a shape. It is the transpose of `sum_over`: the adder sums the cotangent."""
    x = lax.expand_dims(x, range(len(shape) - x.ndim))
    new = tuple(axis for axis, size in enumerate(shape) if x.shape[axis] != size)
    if adder is None or not new:
        return jnp.broadcast_to(x, shape)
    labels = tuple(range(len(shape)))
    kept = tuple(label for label in labels if label not in new)
    ones = jnp.ones([shape[axis] for axis in new], x.dtype)
    spec = Dot(kept, new, labels, ones=True)
    return dot(lax.squeeze(x, new), ones, DotRounders(adder=adder), spec)


def dot_from(initial: Array, lhs: Array, rhs: Array, rounders: DotRounders, spec: Dot) -> Array:
    """D = A · B + C, as a tensor core has it: the total starts at `initial`, unrounded."""
    shape = spec.shape(spec.out, lhs.shape, rhs.shape)
    try:
        initial = jnp.broadcast_to(initial, shape)
    except ValueError:
        raise GfjaxError(
            f"initial has shape {initial.shape}, which does not broadcast to the result's {shape}"
        ) from None
    if rounders.adder is None:
        return initial + dot(lhs, rhs, rounders, spec)
    if initial.dtype != jnp.float32:
        raise GfjaxError(
            "an accumulator starts at a float32; convert with initial.astype('float32')"
        )
    return _accumulated(spec, initial, lhs, rhs, rounders)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _accumulated(spec: Dot, initial: Array, lhs: Array, rhs: Array, rounders: DotRounders) -> Array:
    return dot(lhs, rhs, rounders._replace(initial=initial), spec)


@functools.partial(_accumulated.defjvp, symbolic_zeros=True)
def _accumulated_jvp(
    spec: Dot, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    """The derivative of `initial + dot(...)`, whose backward matmuls start at zero."""
    leaves, structure = jax.tree.flatten(primals)
    dots = jax.tree.leaves(tangents)
    active = [i for i, each in enumerate(dots) if type(each) is not SymbolicZero]

    def plain(*changed: Array) -> Array:
        given = dict(enumerate(leaves)) | dict(zip(active, changed, strict=True))
        initial, *rest = jax.tree.unflatten(structure, given.values())
        return initial + dot(rest[0], rest[1], rest[2], spec)

    tangent = jax.jvp(plain, [leaves[i] for i in active], [dots[i] for i in active])[1]
    return _accumulated(spec, *primals), tangent
