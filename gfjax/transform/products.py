"""Matmuls and convolutions, each turned into gfjax's own product."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.linalg.dot import dot
from gfjax.linalg.spec import Dot, DotRounders
from gfjax.policy import Rounders
from gfjax.policy.carriers import CARRIERS
from gfjax.policy.cost import Work
from gfjax.policy.precision import SHORTHANDS
from gfjax.rounding.blocks import Axes
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.rounding.quantize import as_floats
from gfjax.transform.jaxprs import dtype_of, shape_of, widen_dtype
from gfjax.transform.origins import origin_of_product, roles_of
from gfjax.transform.ragged import Groups, Rounding
from gfjax.transform.scope import Matmul, Scope
from gfjax.transform.values import Kind, Value


class ObservedProduct(NamedTuple):
    """A matmul that has just run, with the means to run it again under other rounders."""

    result: jax.Array
    operands: tuple[jax.Array, ...]
    multiply: Callable[..., jax.Array]  # of (rounders, *operands); equal for equal matmuls
    features: tuple[tuple[int, ...], ...]  # the result's feature axes, in each way to read it
    own_noise: Callable[[Rounders], Rounders] = lambda rounders: rounders


# It takes the layers that a matmul stands for, and the index of the one that is running, which a
# scan traces. What it returns takes the result's place.
Observer = Callable[[Sequence[str], int | jax.Array, ObservedProduct], jax.Array]


class Observing(abc.ABC):
    """A resolver that is shown each matmul."""

    @abc.abstractmethod
    def on_product(self, scope: Scope, matmul: Matmul, found: ObservedProduct) -> jax.Array: ...


def product(scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> Value:
    """Runs one matmul or convolution. Each operand takes the role that its origin gives it."""
    operands, groups = operands[:2], [value.array for value in operands[2:]]
    origins = [value.origin for value in operands]
    left, right = roles_of(*origins)
    matmul = Matmul(Work._make((*sizes_of(eqn), left, right, "")), origins, _summed_axes(eqn))
    rounders = scope.own_noise(scope.resolver.for_product(scope, matmul))
    larger = int(np.size(operands[1].array) > np.size(operands[0].array))
    origin = origin_of_product(origins, (left, right), larger)
    kind = origin.kind
    if isinstance(own := eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        scope.resolver.on_note(f"a matmul asks for the algorithm {own}; the policy takes its place")

    arrays = [as_floats(value.array) for value in operands]
    dtype = np.promote_types(arrays[0].dtype, arrays[1].dtype)
    if dtype == np.float32:
        compute = {role: getattr(rounders, role) for role in SHORTHANDS["compute"]}
        idle = [role for role, rounder in compute.items() if rounder and rounder.does_nothing]
        rounders = rounders._replace(**dict.fromkeys(idle))
    lhs, rhs = (
        # In a backward rule, this is where the cotangent of a layer's result comes back.
        round_value(x.astype(dtype), rounders.outputs if role == "gradients" else None)
        for x, role in zip(arrays, (left, right), strict=True)
    )
    params = tuple(eqn.params.items())
    multiply = _Multiply(eqn.primitive.name, params, left, right, kind == Kind.TANGENT)
    y = multiply(rounders, lhs, rhs, *groups)
    if isinstance(scope.resolver, Observing):
        features = _feature_axes(eqn, left, right)
        found = ObservedProduct(y, (lhs, rhs, *groups), multiply, features, scope.own_noise)
        y = scope.resolver.on_product(scope, matmul, found)
    if kind != Kind.COTANGENT and rounders.outputs:
        rounding: Rounding = round_cotangent if kind == Kind.TANGENT else round_both
        if groups:
            spec, experts = _groups_of(eqn.params, lhs.ndim, rhs.ndim, *groups)
            rounding = experts.one_by_one(rounding, spec.out) if experts else rounding
        y = rounding(y, rounders.outputs)
    return Value(y.astype(widen_dtype(dtype_of(eqn.outvars[0].aval))), origin)


@dataclasses.dataclass(frozen=True)
class _Multiply:
    """An equation's product, as a function of the rounders and the operands."""

    primitive: str
    params: tuple[tuple[str, Any], ...]
    left: str
    right: str
    tangent: bool

    def __call__(
        self, rounders: Rounders, lhs: jax.Array, rhs: jax.Array, *groups: jax.Array
    ) -> jax.Array:
        roles = _operand_rounders(rounders, self.left, self.right)
        if self.primitive != "dot_general":  # a learnable rounder needs the operand's own shape
            if roles.lhs and roles.lhs.learnable:
                lhs, roles = round_value(lhs, roles.lhs), roles._replace(lhs=None)
            if roles.rhs and roles.rhs.learnable:
                rhs, roles = round_value(rhs, roles.rhs), roles._replace(rhs=None)
        return _MULTIPLY[self.primitive](lhs, rhs, roles, dict(self.params), self.tangent, *groups)


def _feature_axes(eqn: JaxprEqn, left: str, right: str) -> tuple[tuple[int, ...], ...]:
    """Those that the result has from the weight alone. Without one weight, from either operand."""
    if eqn.primitive.name == "conv_general_dilated":
        return ((eqn.params["dimension_numbers"].out_spec[1],),)
    if eqn.primitive.name == "ragged_dot_general":
        return ((len(shape_of(eqn.outvars[0])) - 1,),)
    spec, _ = _spec_of(eqn.params, *(len(shape_of(atom)) for atom in eqn.invars))
    sides = (1, 0) if left == right else (int(right == "weights"),)
    others = (spec.labels(1 - side) for side in sides)
    return tuple(tuple(i for i, a in enumerate(spec.out) if a not in other) for other in others)


def _operand_rounders(rounders: Rounders, left: str, right: str) -> DotRounders:
    roles = DotRounders.of(rounders, left, right)
    carriers = roles.carriers and roles.carriers.between(left, right)
    rhs = roles.rhs and (roles.rhs.as_right() if left == right else roles.rhs.fork(3))
    return roles._replace(rhs=rhs, carriers=carriers)


def sizes_of(eqn: JaxprEqn) -> tuple[int, ...]:
    """(batch, rows, summed, columns)."""
    lhs, rhs, out = map(shape_of, (*eqn.invars[:2], *eqn.outvars))
    if eqn.primitive.name != "conv_general_dilated":
        spec, groups = _spec_of(eqn.params, len(lhs), len(rhs))
        return spec.sizes(lhs, tuple(1 if i in groups else n for i, n in enumerate(rhs)))
    count = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    features = rhs[eqn.params["dimension_numbers"].rhs_spec[0]]
    return count, math.prod(out) // features, math.prod(rhs) // features, features // count


def _summed_axes(eqn: JaxprEqn) -> tuple[Axes, Axes]:
    if eqn.primitive.name == "conv_general_dilated":
        left, right, _ = eqn.params["dimension_numbers"]
        return Axes((*left[2:], left[1]), left[:1]), Axes((*right[2:], right[1]), right[:1])
    spec, groups = _spec_of(eqn.params, *(len(shape_of(atom)) for atom in eqn.invars[:2]))
    along, across = spec.axes(1)
    return spec.axes(0), Axes(along, tuple(axis for axis in across if axis not in groups))


def _spec_of(params: Mapping[str, Any], *ranks: int) -> tuple[Dot, Sequence[int]]:
    """A dot's labels, and the axis that its right operand has for the groups of a ragged one."""
    if ragged := params.get("ragged_dot_dimension_numbers"):
        return _labelled(ragged.dot_dimension_numbers, *ranks), ragged.rhs_group_dimensions
    return _labelled(params["dimension_numbers"], *ranks), ()


def _labelled(numbers: lax.DotDimensionNumbers, lhs_rank: int, rhs_rank: int) -> Dot:
    """`dot_general`'s dimension numbers as einsum labels."""
    summed, batch = numbers
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left = tuple(range(lhs_rank))
    right = tuple(int(shared.get(axis, lhs_rank + axis)) for axis in range(rhs_rank))
    own = [label for label in left + right if (label in left) != (label in right)]
    return Dot(left, right, (*map(int, batch[0]), *own))


def _matmul(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Mapping[str, Any], tangent: bool
) -> jax.Array:
    numbers, sharding = params["dimension_numbers"], params.get("out_sharding")
    if not any(roles):
        return lax.dot_general(lhs, rhs, numbers, lax.Precision.HIGHEST, out_sharding=sharding)
    spec = _labelled(numbers, lhs.ndim, rhs.ndim)
    if sharding is not None:
        whole = (*sharding.spec, *[None] * (len(spec.out) - len(sharding.spec)))
        sharding = sharding.update(spec=jax.P(*whole))
    return dot(lhs, rhs, roles, dataclasses.replace(spec, tangent=tangent, out_sharding=sharding))


def _ragged(
    lhs: jax.Array,
    rhs: jax.Array,
    roles: DotRounders,
    params: Mapping[str, Any],
    tangent: bool,
    sizes: jax.Array,
) -> jax.Array:
    spec, groups = _groups_of(params, lhs.ndim, rhs.ndim, sizes)
    spec = dataclasses.replace(spec, tangent=tangent)
    return groups.dot(lhs, rhs, roles, spec) if groups else dot(lhs, rhs, roles, spec)


def _groups_of(
    params: Mapping[str, Any], lhs_rank: int, rhs_rank: int, sizes: jax.Array
) -> tuple[Dot, Groups | None]:
    """A ragged dot's labels and groups. Along a batch axis, groups change nothing."""
    if params["group_offset"] is not None:
        raise GfjaxError("a ragged dot with a group_offset cannot be simulated; leave that out")
    spec, group_axes = _spec_of(params, lhs_rank, rhs_rank)
    (ragged,) = params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
    batch = [label for label in spec.out if label in spec.lhs and label in spec.rhs]
    if ragged in batch:
        return spec, None
    alike = spec.summed if ragged in spec.summed else [a for a in spec.lhs if a not in spec.rhs]
    leading = [*batch, *alike[: alike.index(ragged)]]  # the axes that `sizes` may have too
    label = spec.rhs[group_axes[0]] if group_axes else lhs_rank + rhs_rank
    out = tuple(a for a in spec.out if a != label) if group_axes else (label, *spec.out)
    groups = Groups(jnp.asarray(sizes), tuple(leading[: sizes.ndim - 1]), label, ragged)
    return dataclasses.replace(spec, out=out), groups


def with_scales_applied(eqn: JaxprEqn) -> Callable[..., jax.Array]:
    """A product of block-scaled operands, as an ordinary one of their values."""
    numbers = eqn.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))

    def values(x: jax.Array, scales: jax.Array) -> jax.Array:
        scales = scales.astype(jnp.float32)
        for axis, (length, blocks) in enumerate(zip(x.shape, scales.shape, strict=True)):
            scales = jnp.repeat(scales, length // blocks, axis) if length > blocks else scales
        return x.astype(jnp.float32) * scales

    def function(lhs: jax.Array, rhs: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        return lax.dot_general(values(lhs, left), values(rhs, right), numbers)

    return function


def _convolve(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Mapping[str, Any], tangent: bool
) -> jax.Array:
    kernels = [kernel for rounder in roles[:3] if rounder for kernel in rounder.kernels]
    as_matmul = functools.partial(_as_matmul, lhs, rhs, roles, params, tangent)
    in_blocks = any(k.hadamard or (k.scale and k.scale.block != "tensor") for k in kernels)
    if roles.adder or in_blocks or any(roles.grads):
        return as_matmul()
    native = functools.partial(_native_convolution, lhs, rhs, roles, params)
    if not roles.carriers:
        return native()
    # Only as matmuls can the three passes each take a carrier of their own.
    return lax.platform_dependent(**dict.fromkeys(CARRIERS, as_matmul), default=native)


def _native_convolution(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Mapping[str, Any]
) -> jax.Array:
    """XLA's own serves all passes, where no rounding depends on which axis is summed."""
    exact = {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": lhs.dtype}
    lhs, rhs = round_value(lhs, roles.lhs), round_value(rhs, roles.rhs)
    y = lax.conv_general_dilated_p.bind(lhs, rhs, **{**params, **exact})
    return round_cotangent(y, roles.cotangent)


def _as_matmul(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Mapping[str, Any], tangent: bool
) -> jax.Array:
    """A matmul over patches. Terms run over the window, row-major, and then over channels."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    x = lhs.transpose(numbers.lhs_spec[0], *numbers.lhs_spec[2:], numbers.lhs_spec[1])
    if (count := params["batch_group_count"]) > 1:  # they become groups of features
        x = jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2)
        x, groups = x.reshape(*x.shape[:-2], -1), count
    w = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    pads = [(*pad, n - 1) for pad, n in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
    windows = []
    for place in itertools.product(*map(range, w.shape[:-2])):
        spread = np.array(params["rhs_dilation"], int)
        start, end = place * spread, x.shape[1:-1] - (np.subtract(w.shape[:-2], place) - 1) * spread
        cut = map(slice, start, np.maximum(end, 0), params["window_strides"])
        windows.append(x[:, *cut])
    patches = jnp.stack(windows, -2)
    places = patches.shape[:-2]
    patches = patches.reshape(math.prod(places), len(windows), groups, w.shape[-2])
    w = w.reshape(len(windows), w.shape[-2], groups, w.shape[-1] // groups)
    y = dot(patches, w, roles, Dot((0, 1, 2, 3), (1, 3, 2, 4), (0, 2, 4), tangent=tangent))
    order = (numbers.out_spec[0], *numbers.out_spec[2:], numbers.out_spec[1])
    return y.reshape(*places, math.prod(y.shape[1:])).transpose(np.argsort(order).tolist())


_MULTIPLY: dict[str, Callable[..., jax.Array]] = {
    "dot_general": _matmul,
    "ragged_dot_general": _ragged,
    "conv_general_dilated": _convolve,
}
