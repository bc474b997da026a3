"""Matmuls and convolutions, each turned into gfjax's own product."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.linalg.dot import dot
from gfjax.linalg.indexing import convolution_patches
from gfjax.linalg.spec import Dot, DotRounders, Labels
from gfjax.policy import Rounders
from gfjax.policy.carriers import CARRIERS
from gfjax.policy.cost import Work
from gfjax.policy.precision import SHORTHANDS
from gfjax.policy.smoothing import Smoother
from gfjax.rounding.blocks import Axes
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.rounding.quantize import as_floats
from gfjax.transform.jaxprs import dtype_of, shape_of, widen_dtype
from gfjax.transform.model import Matrices, ObservedProduct
from gfjax.transform.origins import origin_of_product, roles_of
from gfjax.transform.ragged import Groups, Rounding
from gfjax.transform.scope import Matmul, Scope
from gfjax.transform.values import Kind, Value

Params = Mapping[str, Any]
_CONVOLUTION = "conv_general_dilated"


def product(scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> Value:
    """Runs one matmul or convolution. Each operand takes the role that its origin gives it."""
    operands, groups = operands[:2], [value.array for value in operands[2:]]
    origins = [value.origin for value in operands]
    left, right = roles_of(*origins)
    work = Work._make((*sizes_of(eqn), left, right, ""))
    matmul = Matmul(work, origins, _summed_axes(eqn), eqn)
    rounders = scope.own_noise(scope.resolver.for_product(scope, matmul))
    larger = int(np.size(operands[1].array) > np.size(operands[0].array))
    origin = origin_of_product(origins, (left, right), larger)
    kind = origin.kind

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
    if scope.resolver.observer:
        features = _feature_axes(eqn, left, right)
        found = ObservedProduct(y, (lhs, rhs, *groups), multiply, features, work)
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

    def __call__(self, rounders: Rounders, /, *operands: jax.Array) -> jax.Array:
        lhs, rhs, *groups = operands
        roles, params = DotRounders.of(rounders, self.left, self.right), dict(self.params)
        if rounders.smooth and {self.left, self.right} == {"activations", "weights"}:
            lhs, rhs = self._smoothed(rounders.smooth, lhs, rhs)
        carriers = roles.carriers and roles.carriers.between(self.left, self.right)
        right = roles.rhs and (
            roles.rhs.as_right() if self.left == self.right else roles.rhs.fork(3)
        )
        roles = roles._replace(rhs=right, carriers=carriers)
        if self.primitive != "dot_general":  # a learnable rounder needs the operand's own shape
            if roles.lhs and roles.lhs.learnable:
                lhs, roles = round_value(lhs, roles.lhs), roles._replace(lhs=None)
            if roles.rhs and roles.rhs.learnable:
                rhs, roles = round_value(rhs, roles.rhs), roles._replace(rhs=None)
        if self.primitive == _CONVOLUTION:
            return _convolve(lhs, rhs, roles, params, self.tangent)
        if self.primitive == "dot_general":
            return _matmul(lhs, rhs, roles, params, self.tangent)
        spec, experts = _groups_of(params, lhs.ndim, rhs.ndim, *groups)
        spec = dataclasses.replace(spec, tangent=self.tangent)
        return experts.dot(lhs, rhs, roles, spec) if experts else dot(lhs, rhs, roles, spec)

    def _smoothed(
        self, smoother: Smoother, lhs: jax.Array, rhs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        params, shape = dict(self.params), rhs.shape
        in_rhs: tuple[int, ...]
        if self.primitive == _CONVOLUTION:  # the kernel's features say which group it takes
            left, (features, channels, *_), _ = params["dimension_numbers"]
            groups = params["feature_group_count"]
            split = groups, shape[features] // groups
            rhs = rhs.reshape(*shape[:features], *split, *shape[features + 1 :])
            in_lhs, in_rhs = left[1:2], (features, channels + (channels > features))
        else:
            spec, _ = _spec_of(params, lhs.ndim, rhs.ndim)
            in_lhs, in_rhs = spec.axes(0).along, spec.axes(1).along
        if self.right == "weights":
            lhs, rhs = smoother.operands(lhs, in_lhs, rhs, in_rhs)
        else:
            rhs, lhs = smoother.operands(rhs, in_rhs, lhs, in_lhs)
        return lhs, rhs.reshape(shape)

    def matrices(self, *operands: jax.Array) -> Matrices | None:
        (lhs, rhs, *sizes), params = operands, dict(self.params)
        side, is_convolution = int(self.right == "weights"), self.primitive == _CONVOLUTION
        if {self.left, self.right} != {"activations", "weights"} or (is_convolution and not side):
            return None
        if is_convolution:
            patches, w, _ = _patches(lhs, rhs, DotRounders(), params)
            inputs = lax.collapse(jnp.moveaxis(patches, 2, 0), 2, 4)
            return Matrices(inputs, lax.collapse(jnp.moveaxis(w, 2, 0), 1, 3), window=len(w))
        spec, groups = _spec_of(params, lhs.ndim, rhs.ndim)
        batch = [label for label in spec.out if label in spec.lhs and label in spec.rhs]
        if sizes and not (side and groups and lhs.ndim == 2):
            return None
        x = _arranged(operands[1 - side], spec.labels(1 - side), batch, spec.summed)
        experts = [spec.rhs[axis] for axis in groups]
        w = _arranged(operands[side], spec.labels(side), batch + experts, spec.summed)
        return Matrices(x, w.swapaxes(1, 2), sizes[0] if sizes else None)


def _arranged(x: jax.Array, labels: Labels, leading: Sequence[int], summed: Labels) -> jax.Array:
    """With three axes: the leading ones, the operand's own, and the summed ones."""
    own = [label for label in labels if label not in (*leading, *summed)]
    groups = [[labels.index(label) for label in group] for group in (leading, own, summed)]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose(*itertools.chain(*groups)).reshape(shape)


def _feature_axes(eqn: JaxprEqn, left: str, right: str) -> tuple[tuple[int, ...], ...]:
    """Those that the result has from the weight alone. Without one weight, from either operand."""
    if eqn.primitive.name == _CONVOLUTION:
        return ((eqn.params["dimension_numbers"].out_spec[1],),)
    if eqn.primitive.name == "ragged_dot_general":
        return ((len(shape_of(eqn.outvars[0])) - 1,),)
    spec, _ = _spec_of(eqn.params, *(len(shape_of(atom)) for atom in eqn.invars))
    sides = (1, 0) if left == right else (int(right == "weights"),)
    others = (spec.labels(1 - side) for side in sides)
    return tuple(tuple(i for i, a in enumerate(spec.out) if a not in other) for other in others)


def sizes_of(eqn: JaxprEqn) -> tuple[int, ...]:
    """(batch, rows, summed, columns)."""
    lhs, rhs, out = map(shape_of, (*eqn.invars[:2], *eqn.outvars))
    if eqn.primitive.name != _CONVOLUTION:
        spec, groups = _spec_of(eqn.params, len(lhs), len(rhs))
        return spec.sizes(lhs, tuple(1 if i in groups else n for i, n in enumerate(rhs)))
    count = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    features = rhs[eqn.params["dimension_numbers"].rhs_spec[0]]
    return count, math.prod(out) // features, math.prod(rhs) // features, features // count


def _summed_axes(eqn: JaxprEqn) -> tuple[Axes, Axes]:
    if eqn.primitive.name == _CONVOLUTION:
        left, right, _ = eqn.params["dimension_numbers"]
        return Axes((*left[2:], left[1]), left[:1]), Axes((*right[2:], right[1]), right[:1])
    spec, groups = _spec_of(eqn.params, *(len(shape_of(atom)) for atom in eqn.invars[:2]))
    along, across = spec.axes(1)
    return spec.axes(0), Axes(along, tuple(axis for axis in across if axis not in groups))


def _spec_of(params: Params, lhs_rank: int, rhs_rank: int) -> tuple[Dot, Sequence[int]]:
    """A dot's einsum labels, and its right operand's axis for the groups of a ragged one."""
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left = tuple(range(lhs_rank))
    right = tuple(int(shared.get(axis, lhs_rank + axis)) for axis in range(rhs_rank))
    own = [label for label in left + right if (label in left) != (label in right)]
    spec = Dot(left, right, (*map(int, batch[0]), *own))
    return spec, ragged.rhs_group_dimensions if ragged else ()


def _matmul(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params, tangent: bool
) -> jax.Array:
    numbers, sharding = params["dimension_numbers"], params.get("out_sharding")
    if not any(roles):
        return lax.dot_general(lhs, rhs, numbers, lax.Precision.HIGHEST, out_sharding=sharding)
    spec, _ = _spec_of(params, lhs.ndim, rhs.ndim)
    if sharding is not None:
        whole = (*sharding.spec, *[None] * (len(spec.out) - len(sharding.spec)))
        sharding = sharding.update(spec=jax.P(*whole))
    return dot(lhs, rhs, roles, dataclasses.replace(spec, tangent=tangent, out_sharding=sharding))


def _groups_of(
    params: Params, lhs_rank: int, rhs_rank: int, sizes: jax.Array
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


def _convolve(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params, tangent: bool
) -> jax.Array:
    def as_matmul() -> jax.Array:
        """Terms run over the window, row-major, and then over channels."""
        patches, w, places = _patches(lhs, rhs, roles, params)
        y = dot(patches, w, roles, Dot((0, 1, 2, 3), (1, 3, 2, 4), (0, 2, 4), tangent=tangent))
        batch, features, *spatial = params["dimension_numbers"].out_spec
        order = np.argsort([batch, *spatial, features]).tolist()
        return y.reshape(*places, math.prod(y.shape[1:])).transpose(order)

    def native() -> jax.Array:
        """XLA's own serves all passes, where no rounding depends on which axis is summed."""
        exact = {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": lhs.dtype}
        operands = round_value(lhs, roles.lhs), round_value(rhs, roles.rhs)
        y = lax.conv_general_dilated_p.bind(*operands, **{**params, **exact})
        return round_cotangent(y, roles.cotangent)

    kernels = [kernel for rounder in roles[:3] if rounder for kernel in rounder.kernels]
    in_blocks = any(k.hadamard or (k.scale and k.scale.block != "tensor") for k in kernels)
    if roles.adder or in_blocks or any(roles.grads):
        return as_matmul()
    if not roles.carriers:
        return native()
    # Only as matmuls can the three passes each take a carrier of their own.
    return lax.platform_dependent(**dict.fromkeys(CARRIERS, as_matmul), default=native)


def _patches(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """[places, window, groups, channels], [window, channels, groups, features], and the places."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    x = lhs.transpose(numbers.lhs_spec[0], *numbers.lhs_spec[2:], numbers.lhs_spec[1])
    if (count := params["batch_group_count"]) > 1:  # they become groups of features
        x = jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2)
        x, groups = x.reshape(*x.shape[:-2], -1), count
    w = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    *window, channels, features = w.shape
    patches = convolution_patches(x, window, params, roles)
    places, size = patches.shape[:-2], math.prod(window)
    patches = patches.reshape(math.prod(places), size, groups, channels)
    return patches, w.reshape(size, channels, groups, features // groups), places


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
