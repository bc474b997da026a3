"""Every operation that is neither a matmul nor control flow: rounding its result, and its sums.

Attention masks are followed through these operations. The huge negative number that a mask puts
in place of -Inf must not be rounded, since few formats hold it.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.linalg.dot import stretch, sum_over
from gfjax.policy.adder import Adder
from gfjax.policy.precision import CACHED
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.transform.jaxprs import is_real, narrow, shape_of, widen, widen_dtype
from gfjax.transform.origins import follow
from gfjax.transform.primitives import COMPUTE, PASS, RESHAPE
from gfjax.transform.scope import Scope
from gfjax.transform.values import Arrays, Kind, Value

_ROUND = {Kind.TANGENT: round_cotangent, Kind.COTANGENT: round_value}
CACHE_MARKS = {
    f"cached {role}": role for role in CACHED
}  # `checkpoint_name`s, from gf.nn.Attention
_MASK_SIZE = 1e4  # the least magnitude that is in use for a masked entry, which is BERT's


def operation(
    scope: Scope, eqn: JaxprEqn, operands: list[Value], params: Mapping[str, object]
) -> list[Value]:
    """Runs one equation, under the `arithmetic` and `accumulator` roles."""
    origin = follow(scope, eqn, [value.origin for value in operands])
    if eqn.primitive.name == "name" and (role := CACHE_MARKS.get(eqn.params["name"])):
        scope.resolver.on_role(scope, role)
        rounder = scope.own_noise(getattr(scope.resolver.for_operation(scope), role))
        return [Value(round_value(operands[0].array, rounder), origin)]
    if not scope.resolver.needs_values and len(eqn.outvars) == 1:
        for atom, value in zip(eqn.invars, operands, strict=True):
            if atom.aval == eqn.outvars[0].aval and isinstance(value.array, jax.core.Tracer):
                return [Value(value.array, origin)]  # it has the result's type, and costs no bind
    if not scope.resolver.elementwise or origin.kind <= Kind.POSITION:
        return [Value(result, origin) for result in _bind(eqn, operands, params)]
    rounders = scope.resolver.for_operation(scope)
    results = None
    if (adder := rounders.reductions) is not None:
        results = _accumulating(scope, eqn, operands, adder)
    results = results or _bind(eqn, operands, params)
    values: list[Value] = []
    for y, masked in zip(results, _masked_entries(eqn, operands, results), strict=True):
        if rounders.arithmetic is not None and eqn.primitive.name in COMPUTE and is_real(y):
            rounder = scope.own_noise(rounders.arithmetic, len(values))
            wide = y.astype(np.promote_types(y.dtype, np.float32))
            rounded = _ROUND.get(origin.kind, round_both)(wide, rounder, fused=True).astype(y.dtype)
            y = rounded if masked is None else jnp.where(masked, y, rounded)
        values.append(Value(y, origin, masked))
    return values


def _bind(eqn: JaxprEqn, operands: list[Value], params: Mapping[str, object]) -> Arrays:
    arrays = [value.array for value in operands]
    if eqn.primitive.name == "bitcast_convert_type":  # it is about the bits, so the type must stay
        return [widen(eqn.primitive.bind(narrow(arrays[0], eqn.invars[0].aval), **params))]
    results = eqn.primitive.bind(*arrays, **{k: widen_dtype(v) for k, v in params.items()})
    return list(results) if eqn.primitive.multiple_results else [results]


def _accumulating(
    scope: Scope, eqn: JaxprEqn, operands: list[Value], adder: Adder
) -> Arrays | None:
    """Sums go through the adder, and so do broadcasts, which are the backward pass's sums."""
    if not eqn.outvars or not any(value.is_data for value in operands):
        return None
    name, x, shape = eqn.primitive.name, operands[0].array, shape_of(eqn.outvars[0])
    if name == "reduce_sum":
        return [sum_over(x, eqn.params["axes"], scope.own_noise(adder, -1))]
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shape)) if axis not in eqn.params["broadcast_dimensions"]]
        return [stretch(lax.expand_dims(x, new), shape, scope.own_noise(adder, -1))]
    if name in ("add", "sub", "mul", "div"):
        whole = list(operands)
        for i, v in enumerate(operands):
            if v.is_data:
                whole[i] = Value(stretch(v.array, shape, scope.own_noise(adder, -1 - i)), v.origin)
        return _bind(eqn, whole, eqn.params)
    return None


def _masked_entries(
    eqn: JaxprEqn, operands: Sequence[Value], results: Arrays
) -> Sequence[jax.Array | None]:
    """For each result a boolean array, or None if no entry can be masked."""
    name, marks = eqn.primitive.name, [value.masked for value in operands]
    if any(value.kind > Kind.ACTIVATION for value in operands):  # a derivative must stay linear
        return [None] * len(results)
    for i, value in enumerate(operands):
        x = value.array
        if value.is_data or not is_real(x) or marks[i] is not None:
            continue
        if not isinstance(x, jax.core.Tracer) and not (np.abs(x) >= _MASK_SIZE).any():
            continue
        if name == "select_n" or (name in ("add", "sub") and np.size(x) > 1):
            marks[i] = x >= _MASK_SIZE if (name, i) == ("sub", 1) else x <= -_MASK_SIZE
        elif name == "mul":  # by a mask of ones and zeros
            marks[i] = (results[0] <= -_MASK_SIZE) & (jnp.abs(results[0]) == jnp.abs(x))
    if all(mark is None for mark in marks):
        return [None] * len(results)
    if name in ("add", "sub", "mul", "div") or name in PASS:
        found = functools.reduce(lax.bitwise_or, [mark for mark in marks if mark is not None])
        if name in ("max", "min"):
            found &= results[0] <= -_MASK_SIZE
        return [jnp.broadcast_to(found, np.shape(result)) for result in results]
    if name == "select_n" or name in RESHAPE:  # the same operation moves the marks
        moved = eqn.primitive.bind(*map(_mark_or_index, operands, marks), **eqn.params)
        return list(moved) if eqn.primitive.multiple_results else [moved]
    return [None] * len(results)


def _mark_or_index(value: Value, mark: jax.Array | None) -> jax.Array:
    if not is_real(value.array):
        return value.array
    return jnp.zeros_like(value.array, bool) if mark is None else mark
