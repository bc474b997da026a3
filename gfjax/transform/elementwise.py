"""Every operation that is neither a matmul nor control flow."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.linalg.sums import stretch, sum_over
from gfjax.policy.adder import Adder
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.transform.halves import narrow, widen, widen_dtype
from gfjax.transform.masks import masked_entries
from gfjax.transform.scope import Scope
from gfjax.transform.values import Kind, Origin, Value, is_real, join
from gfjax.transform.vocabulary import COMPUTE

_ROUND: Any = {Kind.TANGENT: round_cotangent, Kind.COTANGENT: round_value}


def operation(scope: Scope, eqn: JaxprEqn, operands: list[Value], params: Any) -> list[Value]:
    origin = origin_of_result(scope, operands, looks_up=eqn.primitive.name == "gather")
    origin = _with_row(eqn, operands, origin)
    if not scope.guide.elementwise or origin.kind <= Kind.POSITION:
        return [Value(result, origin) for result in _bind(eqn, operands, params)]
    rounders = scope.guide.current(scope)
    results = None
    if rounders.accumulator is not None:
        results = _accumulating(scope, eqn, operands, rounders.accumulator)
    results = results or _bind(eqn, operands, params)
    values: list[Value] = []
    for y, masked in zip(results, masked_entries(eqn, operands, results), strict=True):
        if rounders.arithmetic is not None and eqn.primitive.name in COMPUTE and is_real(y):
            rounder = scope.own_noise(rounders.arithmetic, len(values))
            wide = y.astype(np.promote_types(y.dtype, np.float32))
            rounded = _ROUND.get(origin.kind, round_both)(wide, rounder, fused=True).astype(y.dtype)
            y = rounded if masked is None else jnp.where(masked, y, rounded)
        values.append(Value(y, origin, masked))
    return values


def origin_of_result(scope: Scope, operands: list[Value], *, looks_up: bool) -> Origin:
    origin = join(operands, looks_up=looks_up)
    if origin.kind > Kind.WEIGHT:
        for value in operands:
            if value.kind == Kind.WEIGHT:
                scope.guide.used(scope, value.origin)
    return origin


def _with_row(eqn: JaxprEqn, operands: list[Value], origin: Origin) -> Origin:
    """Notes `stack[i]`, by which a Python loop takes its layers from one array."""
    if origin.kind != Kind.WEIGHT or origin.row is not None or eqn.primitive.name != "slice":
        return origin
    before, after = np.shape(operands[0].array), eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    if len(before) > 1 and before[0] > 1 and after == (1, *before[1:]):
        return origin._replace(row=int(eqn.params["start_indices"][0]))
    return origin


def _bind(eqn: JaxprEqn, operands: list[Value], params: Any) -> list[Any]:
    arrays = [value.array for value in operands]
    if eqn.primitive.name == "bitcast_convert_type":  # it is about the bits, so the type must stay
        return [widen(eqn.primitive.bind(narrow(arrays[0], eqn.invars[0].aval), **params))]
    results = eqn.primitive.bind(*arrays, **{k: widen_dtype(v) for k, v in params.items()})
    return list(results) if eqn.primitive.multiple_results else [results]


def _accumulating(
    scope: Scope, eqn: JaxprEqn, operands: list[Value], adder: Adder
) -> list[Any] | None:
    """Sums go through the adder, and so do broadcasts, which are the backward pass's sums."""
    if not eqn.outvars or not any(value.is_data for value in operands):
        return None
    name, x, shape = (
        eqn.primitive.name,
        operands[0].array,
        getattr(eqn.outvars[0].aval, "shape", ()),
    )
    if name == "reduce_sum":
        return [sum_over(x, eqn.params["axes"], scope.own_noise(adder, -1))]
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shape)) if axis not in eqn.params["broadcast_dimensions"]]
        return [stretch(lax.expand_dims(x, new), shape, scope.own_noise(adder, -1))]
    if name in ("add", "sub", "mul", "div"):
        whole = [
            Value(stretch(v.array, shape, scope.own_noise(adder, -1 - i)), v.origin)
            if v.is_data
            else v
            for i, v in enumerate(operands)
        ]
        return _bind(eqn, whole, eqn.params)
    return None
