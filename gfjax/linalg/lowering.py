"""What the matmul primitive computes: it rotates, rounds, multiplies and sums."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from gfjax.adders.scheme import Factor, Scheme, is_mx
from gfjax.errors import GfjaxError
from gfjax.linalg.spec import Dot, DotRounders
from gfjax.policy.carriers import CARRIERS
from gfjax.rounding.bits import NAN, to_bits, to_float
from gfjax.rounding.blocks import Axes, pad_to_multiple, rotate
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale
from gfjax.rounding.scaling import PowersOfTwo, Shifted, Spread, spread

# Each carrier's operand type and precision. GPUs and TPUs narrow float32 unless told HIGHEST. HIGH
# is TF32 on the GPUs that have it, and float32 on the others.
_INPUTS: dict[str, tuple[DTypeLike, lax.Precision]] = {
    "bf16": (jnp.bfloat16, lax.Precision.DEFAULT),
    "fp16": (jnp.float16, lax.Precision.DEFAULT),
    "tf32": (jnp.float32, lax.Precision.HIGH),
}
Part = Callable[[Array, Rounder, Spread], Array]  # of an array's bits, as int32 of the same shape


def lower(lhs: jax.Array, rhs: jax.Array, *leaves: jax.Array, spec: Dot) -> jax.Array:
    if spec.mapped_rounders:  # each example has a key or a format of its own
        label = spec.mapped_rounders[0]
        sides = {"lhs": spec.lhs, "rhs": spec.rhs, "out": spec.out}
        *places, out_place = (labels.index(label) for labels in sides.values())
        sides["mapped_rounders"] = spec.mapped_rounders
        rest: dict[str, Any] = {k: tuple(a for a in v if a != label) for k, v in sides.items()}
        one = dataclasses.replace(spec, **rest, out_sharding=None)
        in_axes = (*places, *[0] * len(leaves))
        return jax.vmap(functools.partial(lower, spec=one), in_axes, out_place)(lhs, rhs, *leaves)
    rounders: DotRounders = spec.rounders.unflatten(leaves)
    left_sizes, right_sizes = ([k.hadamard for k in r.kernels] if r else [] for r in rounders[:2])
    sizes = [None, *sorted(set(filter(None, left_sizes)) & set(right_sizes))]
    branches = [functools.partial(_rounded_product, lhs, rhs, rounders, spec, n) for n in sizes]
    if len(sizes) == 1:
        return branches[0]()
    left, right = (
        r.pick(lambda kernel: sizes.index(kernel.hadamard) if kernel.hadamard in sizes else 0)
        for r in filter(None, rounders[:2])
    )
    if isinstance(left, int) and isinstance(right, int):
        return branches[left if left == right else 0]()
    return lax.switch(jnp.where(left == right, left, 0), branches)


def _rounded_product(
    lhs: jax.Array, rhs: jax.Array, rounders: DotRounders, spec: Dot, hadamard: int | None
) -> jax.Array:
    operands = [lhs, rhs]
    if hadamard:
        operands, spec = _one_summed_axis(operands, spec)
        operands = [rotate(pad_to_multiple(x, hadamard, 0), hadamard, 0) for x in operands]
    unrounded = tuple(operands)
    for side, (x, rounder) in enumerate(zip(unrounded, rounders[:2], strict=True)):
        if rounder is not None:
            operands[side] = spec.per_example(
                lambda x, r, at: r.apply(x, at if r.scaled else None), side, (x,), rounder
            )
    adder = rounders.adder
    if spec.ones and not spec.summed:
        places = sorted(range(lhs.ndim), key=lambda i: spec.out.index(spec.lhs[i]))
        shape = spec.shape(spec.out, lhs.shape, rhs.shape)
        kept = sorted(map(spec.out.index, spec.lhs))
        return lax.broadcast_in_dim(lhs.transpose(places), shape, kept)
    if adder is None or spec.tangent:
        return _on_device(operands, spec, rounders)
    check_float32(lhs)

    def factor(side: int, scale: Scale | None) -> Factor:
        if scale is None:
            return Factor(operands[side])
        return split_scales(unrounded[side], rounders[:2][side], scale, spec, side)

    def summed(scheme: Scheme | None) -> jax.Array:
        if scheme is None:
            return _on_device(operands, spec, rounders)
        scheme = scheme.for_sums() if spec.ones else scheme
        a, b = map(factor, (0, 1), scheme.scales)
        a = jax.tree.map(lambda x: _as_terms(x, spec, 0), a)
        b = jax.tree.map(lambda x: _as_terms(x, spec, 1), b)
        return scheme.dot(a, b, adder.registers, rounders.initial)

    return lax.switch(adder.choice, [functools.partial(summed, s) for s in adder.resolved()])


def check_float32(x: jax.Array) -> None:
    if x.dtype != jnp.float32:
        raise GfjaxError(
            "an accumulator takes float32 operands; convert them with .astype('float32')"
        )


def _one_summed_axis(operands: list[jax.Array], spec: Dot) -> tuple[list[jax.Array], Dot]:
    """The same product with its summed axes merged, row-major, into the first of each operand."""
    merged = (max(0, *spec.lhs, *spec.rhs, 0) + 1,)
    arrays, labels = [], []
    for side, x in enumerate(operands):
        along = spec.axes(side).along
        x = jnp.moveaxis(x, along, range(len(along)))
        arrays.append(x.reshape(math.prod(x.shape[: len(along)]), *x.shape[len(along) :]))
        labels.append(merged + tuple(a for a in spec.labels(side) if a in spec.out))
    return arrays, dataclasses.replace(spec, lhs=labels[0], rhs=labels[1])


def _as_terms(x: jax.Array, spec: Dot, side: int) -> jax.Array:
    """An operand with its summed axes merged into the first, and then the result's axes."""
    labels = spec.labels(side)
    sizes = dict(zip(labels, x.shape, strict=True))
    x = x.transpose([labels.index(label) for label in (*spec.summed, *spec.out) if label in sizes])
    count = math.prod(sizes[label] for label in spec.summed)
    return x.reshape(count, *(sizes.get(label, 1) for label in spec.out))


def _on_device(operands: list[jax.Array], spec: Dot, rounders: DotRounders) -> jax.Array:
    """The device's own matmul: on its tensor cores, if they are asked for and hold the operands."""
    carriers, plain = rounders.carriers, functools.partial(_native, operands, spec, None)
    both_rounded = rounders.lhs and rounders.rhs and operands[0].dtype == jnp.float32
    if not (carriers and both_rounded and any(carriers.options)):
        return plain()

    def on(platform: str) -> jax.Array:
        options = [each if each in CARRIERS[platform] else None for each in carriers.options]
        branches = [functools.partial(_native, operands, spec, each) for each in options]
        return lax.switch(carriers.choice, branches) if len(set(options)) > 1 else branches[0]()

    return lax.platform_dependent(**{p: functools.partial(on, p) for p in CARRIERS}, default=plain)


def _native(operands: list[jax.Array], spec: Dot, carrier: str | None) -> jax.Array:
    (lhs, rhs), left, right = operands, spec.lhs, spec.rhs
    own = [label for label in spec.out if (label in left) != (label in right)]
    if own and own[0] in right:  # this order spares a transpose of the result
        lhs, rhs, left, right = rhs, lhs, right, left
    batch = [label for label in spec.out if label in left and label in right]
    order = batch + [label for label in (*left, *right) if label in own]
    sharding = spec.out_sharding
    if sharding is not None:
        mesh_axes = dict(zip(spec.out, sharding.spec, strict=True))
        sharding = sharding.update(spec=PartitionSpec(*(mesh_axes[label] for label in order)))
    numbers: Any = tuple(
        tuple([side.index(a) for a in axes] for side in (left, right))
        for axes in (spec.summed, batch)
    )
    dtype, precision = _INPUTS[carrier] if carrier else (lhs.dtype, lax.Precision.HIGHEST)
    result = lax.dot_general(
        lhs.astype(dtype), rhs.astype(dtype), numbers, precision, lhs.dtype, out_sharding=sharding
    )
    return lax.transpose(result, [order.index(label) for label in spec.out])


def split_scales(x: Array, rounder: Rounder | None, scale: Scale, spec: Dot, side: int) -> Factor:
    """A scaled operand as a tensor core is given it: rounded elements, with their scales apart."""
    if rounder is None or scale not in [kernel.scale for kernel in rounder.kernels]:
        raise GfjaxError(
            "an integer or aligned adder applies scales after its sum, but at another time or "
            "depth this layer learns a scale, which is multiplied in before; use one of the two "
            "throughout"
        )

    def found(part: Part) -> Array:
        def run(bits: Array, axes: Axes, narrowed: Rounder) -> Array:
            if narrowed.kernel.scale != scale:  # it is never chosen with this adder
                return bits
            blocks, _, scales = narrowed.find_scales(bits, axes)
            return part(bits, narrowed, spread(scales, blocks))

        def per_example(x: Array, own: Rounder, axes: Axes) -> Array:
            return own.switch(functools.partial(run, to_bits(x), axes))

        return spec.per_example(per_example, side, (x,), rounder)

    elements = to_float(found(_elements))
    if is_mx(scale):
        return Factor(elements, shifts=found(_exponents))
    return Factor(elements, scales=to_float(found(_scales)))


def _elements(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    elements = rounder.scaled_elements(bits, scales)
    own = scales.scales if isinstance(scales, Shifted) else scales
    if isinstance(own, PowersOfTwo):  # whose last code makes its whole block NaN
        return jnp.where(own.codes == 255, NAN, elements)
    return elements


def _exponents(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    own = scales.scales if isinstance(scales, Shifted) else scales
    assert isinstance(own, PowersOfTwo)
    return own.codes - 127


def _scales(bits: Array, rounder: Rounder, scales: Spread) -> Array:
    return scales.multiply(to_bits(jnp.ones_like(bits, jnp.float32)))
