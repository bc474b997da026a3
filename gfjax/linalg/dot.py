"""The matmul primitive. Every product that gfjax simulates goes through it.

A backward matmul is the same primitive with the result and one operand changing places, so it
rounds its own operands afresh. `vmap` adds a label, so the gradient of a weight that examples
share is one matmul with the sum over examples inside it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from gfjax.errors import GfjaxError
from gfjax.rounding import Rounder
from gfjax.rounding.binding import define, vary_together
from gfjax.rounding.primitives import map_examples, pass_tangent

Labels = tuple[int, ...]


class DotRounders(NamedTuple):
    lhs: Rounder | None
    rhs: Rounder | None
    cotangent: Rounder | None


@dataclasses.dataclass(frozen=True)
class Dot:
    """The static part of a product. Axes are labelled as in `einsum`, each in two places or three.

    Negative labels come from `vmap`. They lead each array, the outermost first.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    rounders: Any = None  # the tree structure of the DotRounders, whose leaves are operands
    mapped_words: Labels = ()  # the vmap labels that those leaves have too
    out_sharding: NamedSharding | None = None

    def labels(self, side: int) -> Labels:
        return self.rhs if side else self.lhs


def dot(lhs: jax.Array, rhs: jax.Array, rounders: DotRounders, spec: Dot) -> jax.Array:
    """The product of two arrays of one dtype, each rounded first."""
    words, structure = jax.tree.flatten(rounders)
    spec = dataclasses.replace(spec, rounders=structure)
    return dot_p.bind(*vary_together(lhs, rhs, *words), spec=spec)


def _per_example(function: Any, spec: Dot, side: int, arrays: tuple[Any, ...], rounder: Any) -> Any:
    """Applies `function(*arrays, rounder)` to each example of one operand, as if it were alone.

    Examples that the product sums over are not set apart: they are one batch.
    """
    labels = spec.labels(side)
    apart = [label for label in labels if label < 0 and label in spec.out]
    axes, front = [labels.index(label) for label in apart], range(len(apart))
    mapped = map_examples(function, tuple(a in spec.mapped_words for a in apart), len(arrays))
    return jnp.moveaxis(
        mapped(*(jnp.moveaxis(x, axes, front) for x in arrays), rounder), front, axes
    )


def _lower(lhs: jax.Array, rhs: jax.Array, *words: jax.Array, spec: Dot) -> jax.Array:
    operands = [lhs, rhs]
    for side, rounder in enumerate(spec.rounders.unflatten(words)[:2]):
        if rounder is not None:
            operands[side] = _per_example(
                lambda x, r: r.apply(x), spec, side, (operands[side],), rounder
            )
    return _product(operands[0], operands[1], spec)


def _product(lhs: jax.Array, rhs: jax.Array, spec: Dot) -> jax.Array:
    left, right = spec.lhs, spec.rhs
    own = [label for label in spec.out if (label in left) != (label in right)]
    if own and own[0] in right:  # this order spares a transpose of the result
        lhs, rhs, left, right = rhs, lhs, right, left
    batch = [label for label in spec.out if label in left and label in right]
    summed = [label for label in spec.lhs if label not in spec.out]
    order = batch + [label for label in (*left, *right) if label in own]
    sharding = spec.out_sharding
    if sharding is not None:
        mesh_axes = dict(zip(spec.out, sharding.spec, strict=True))
        sharding = sharding.update(spec=PartitionSpec(*(mesh_axes[label] for label in order)))
    result = lax.dot_general(
        lhs,
        rhs,
        tuple(
            tuple([side.index(a) for a in axes] for side in (left, right))
            for axes in (summed, batch)
        ),  # type: ignore[arg-type]
        # GPUs and TPUs multiply in less than float32 unless told otherwise.
        precision=lax.Precision.HIGHEST,
        out_sharding=sharding,
    )
    return lax.transpose(result, [order.index(label) for label in spec.out])


def _abstract(lhs: Any, rhs: Any, *words: Any, spec: Dot) -> Any:
    sizes = dict(zip(spec.lhs + spec.rhs, lhs.shape + rhs.shape, strict=True))
    sharding = spec.out_sharding or _infer_sharding(lhs, rhs, spec)
    return lhs.update(shape=tuple(sizes[a] for a in spec.out), sharding=sharding, weak_type=False)


def _infer_sharding(lhs: Any, rhs: Any, spec: Dot) -> NamedSharding:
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


def _jvp(primals: Any, tangents: Any, *, spec: Dot) -> tuple[jax.Array, Any]:
    rounders = spec.rounders.unflatten(primals[2:])
    terms = []
    for side, role in enumerate(("lhs", "rhs")):
        if type(tangents[side]) is ad.Zero:
            continue
        operands = list(primals[:2])
        operands[side] = tangents[side]
        if rounders[side] is not None and rounders[side].clips:
            arrays = (primals[side], tangents[side])
            operands[side] = _per_example(pass_tangent, spec, side, arrays, rounders[side])
        terms.append(dot(operands[0], operands[1], rounders._replace(**{role: None}), spec))
    result = dot_p.bind(*primals, spec=spec)
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *words: Any, spec: Dot) -> list[Any]:
    results: list[Any] = [None] * (2 + len(words))
    if type(cotangent) is ad.Zero:
        return results
    side = 0 if ad.is_undefined_primal(lhs) else 1
    linear, other = (rhs, lhs) if side else (lhs, rhs)
    rounders = spec.rounders.unflatten(words)
    # An operand that came from the host has no mesh of its own.
    mesh = jax.typeof(cotangent).sharding.mesh
    sharding = NamedSharding(mesh, linear.aval.sharding.spec) if mesh.explicit_axes else None
    backward = Dot(
        spec.out,
        spec.labels(1 - side),
        spec.labels(side),
        mapped_words=spec.mapped_words,
        out_sharding=sharding,
    )
    # Streams 0 to 3 are left to the layer; each operand here gets one of its own.
    fresh = DotRounders(
        rounders.cotangent and rounders.cotangent.fork(4 + side),
        rounders[1 - side] and rounders[1 - side].fork(6 + side),
        rounders.cotangent and rounders.cotangent.fork(8 + 8 * side),
    )
    results[side] = dot(cotangent, other, fresh, backward)
    return results


def _batch(axis: Any, operands: Any, dims: Any, *, spec: Dot) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return dot_p.bind(*operands, spec=spec), None
    # With a key or a format for each example, nothing is shared between them.
    apart = any(dim is not None for dim in dims[2:])
    has_axis = [apart or dim is not None for dim in dims]
    operands = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if has else x
        for x, dim, has in zip(operands, dims, has_axis, strict=True)
    ]
    new = (min(0, *spec.lhs, *spec.rhs, 0) - 1,)
    sharding = spec.out_sharding
    spec = dataclasses.replace(
        spec,
        lhs=new * has_axis[0] + spec.lhs,
        rhs=new * has_axis[1] + spec.rhs,
        out=new + spec.out,
        mapped_words=new * apart + spec.mapped_words,
        out_sharding=sharding
        and sharding.update(spec=PartitionSpec(axis.explicit_mesh_axis, *sharding.spec)),
    )
    return dot_p.bind(*vary_together(*operands), spec=spec), 0


dot_p = define("gfjax_dot", _lower, ("spec",))
dot_p.def_abstract_eval(_abstract)
ad.primitive_jvps[dot_p] = _jvp
ad.primitive_transposes[dot_p] = _transpose
batching.fancy_primitive_batchers[dot_p] = _batch
