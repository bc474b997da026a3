"""Every operation that is neither a matmul nor control flow: rounding its result, and its sums."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gfjax.policy.precision import CACHED
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.rounding.rounder import Rounder
from gfjax.transform.jaxprs import by_parts, is_real, narrow, widen, widen_dtype
from gfjax.transform.masks import MASK_SIZE, masked_entries, sparing
from gfjax.transform.origins import follow
from gfjax.transform.primitives import computes
from gfjax.transform.scope import Scope
from gfjax.transform.sums import accumulated, stretched
from gfjax.transform.values import Arrays, Kind, Value, arrays

_ROUND = {Kind.TANGENT: round_cotangent, Kind.COTANGENT: round_value}
# `checkpoint_name`s, from gf.nn.Attention
CACHE_MARKS = {f"cached {role}": role for role in CACHED}


def operation(
    scope: Scope, eqn: JaxprEqn, operands: list[Value], params: Mapping[str, object]
) -> list[Value]:
    """Runs one equation, under the `arithmetic` and `accumulator` roles."""
    origin = follow(scope, eqn, [value.origin for value in operands])
    if eqn.primitive.name == "name" and (role := CACHE_MARKS.get(eqn.params["name"])):
        scope.resolver.on_role(scope, role)
        rounder = scope.own_noise(getattr(scope.resolver.for_cache(scope, role), role))
        return [Value(round_value(operands[0].array, rounder), origin)]
    if not scope.resolver.needs_values and len(eqn.outvars) == 1:
        for atom, value in zip(eqn.invars, operands, strict=True):
            if atom.aval == eqn.outvars[0].aval and isinstance(value.array, jax.core.Tracer):
                return [Value(value.array, origin)]  # it has the result's type, and costs no bind
    is_constant, given = origin.kind <= Kind.POSITION, arrays(operands)
    if not scope.resolver.elementwise or (is_constant and scope.keeps_constants):
        return [Value(result, origin) for result in _bind(eqn, given, params)]
    rounders, results = scope.resolver.for_operation(scope), None
    if (adder := rounders.reductions) is not None:
        results = accumulated(scope, eqn, operands, adder)
        given = stretched(scope, eqn, operands, adder)
    results = results or _bind(eqn, given, params)
    if is_constant:  # its masked entries are found again where it meets data
        may_mask = scope.resolver.may_mask(scope)
        marks = [jnp.abs(y) >= MASK_SIZE if may_mask and is_real(y) else None for y in results]
    else:
        marks = list(masked_entries(eqn, operands, results))
    if rounders.arithmetic is not None and computes(eqn):
        results = [
            _rounded(y, masked, scope.own_noise(rounders.arithmetic, i), origin.kind)
            for i, (y, masked) in enumerate(zip(results, marks, strict=True))
        ]
    pairs = zip(results, marks, strict=True)
    return [Value(y, origin, None if is_constant else masked) for y, masked in pairs]


def _rounded(y: jax.Array, masked: jax.Array | None, rounder: Rounder, kind: Kind) -> jax.Array:
    streams = iter((0, 2))  # each part of a complex number draws noise of its own

    def real(x: jax.Array) -> jax.Array:
        wide = x.astype(np.promote_types(x.dtype, np.float32))
        rounded = _ROUND.get(kind, round_both)(wide, rounder.fork(next(streams)), fused=True)
        return (rounded if masked is None else sparing(masked, wide, rounded)).astype(x.dtype)

    return by_parts(real, y) if jnp.issubdtype(y.dtype, jnp.inexact) else y


def _bind(eqn: JaxprEqn, given: Arrays, params: Mapping[str, object]) -> Arrays:
    if eqn.primitive.name == "bitcast_convert_type":  # it is about the bits, so the type must stay
        return [widen(eqn.primitive.bind(narrow(given[0], eqn.invars[0].aval), **params))]
    results = eqn.primitive.bind(*given, **{k: widen_dtype(v) for k, v in params.items()})
    return list(results) if eqn.primitive.multiple_results else [results]
