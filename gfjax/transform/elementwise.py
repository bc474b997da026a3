"""Every operation that is neither a matmul nor control flow: rounding its result, and its sums.

Few formats hold the huge negative number that an attention mask puts in place of -Inf. So masked
entries are followed through these operations, and one that the format cannot hold keeps its value.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gfjax.policy.precision import CACHED
from gfjax.rounding.primitives import round_both, round_cotangent, round_value
from gfjax.rounding.rounder import Rounder
from gfjax.transform.jaxprs import as_function, by_parts, is_real, narrow, widen, widen_dtype
from gfjax.transform.origins import follow
from gfjax.transform.primitives import PASS, RESHAPE, computes
from gfjax.transform.scope import Scope
from gfjax.transform.sums import accumulated, stretched
from gfjax.transform.values import Arrays, Kind, Value, arrays

_ROUND = {Kind.TANGENT: round_cotangent, Kind.COTANGENT: round_value}
# `checkpoint_name`s, from gf.nn.Attention
CACHE_MARKS = {f"cached {role}": role for role in CACHED}
_MASK_SIZE = 1e4  # the least magnitude that is in use for a masked entry, which is BERT's
_SURE_SIZE = 1e9  # from here on, an entry is masked whatever lies beside it


def operation(
    scope: Scope, eqn: JaxprEqn, operands: list[Value], params: Mapping[str, object]
) -> list[Value]:
    """Runs one equation, under the `arithmetic` and `accumulator` roles."""
    origin = follow(scope, eqn, [value.origin for value in operands])
    if eqn.primitive.name == "name" and (role := CACHE_MARKS.get(eqn.params["name"])):
        rounder = scope.own_noise(getattr(scope.resolver.for_operation(scope, role), role))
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
        marks = [jnp.abs(y) >= _MASK_SIZE if may_mask and is_real(y) else None for y in results]
    else:
        marks = list(_masked_entries(eqn, operands, results))
    if rounders.arithmetic is not None and computes(eqn):
        results = [
            _rounded(y, masked, scope.own_noise(rounders.arithmetic, i), origin.kind)
            for i, (y, masked) in enumerate(zip(results, marks, strict=True))
        ]
    pairs = zip(results, marks, strict=True)
    return [Value(y, origin, None if is_constant else masked) for y, masked in pairs]


def as_written(scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    origin = follow(scope, eqn, [value.origin for value in operands])
    given = [narrow(x, atom.aval) for x, atom in zip(arrays(operands), eqn.invars, strict=True)]
    return [Value(widen(result), origin) for result in as_function(eqn)(*given)]


def _rounded(y: jax.Array, masked: jax.Array | None, rounder: Rounder, kind: Kind) -> jax.Array:
    streams = iter((0, 2))  # each part of a complex number draws noise of its own

    def real(x: jax.Array) -> jax.Array:
        wide = x.astype(np.promote_types(x.dtype, np.float32))
        rounded = _ROUND.get(kind, round_both)(wide, rounder.fork(next(streams)), fused=True)
        if masked is not None:
            is_held = jnp.isfinite(wide) & (jnp.abs(rounded - wide) <= jnp.abs(wide) / 2)
            rounded = jnp.where(masked & ~is_held, wide, rounded)
        return rounded.astype(x.dtype)

    return by_parts(real, y) if jnp.issubdtype(y.dtype, jnp.inexact) else y


def _bind(eqn: JaxprEqn, given: Arrays, params: Mapping[str, object]) -> Arrays:
    if eqn.primitive.name == "bitcast_convert_type":  # it is about the bits, so the type must stay
        return [widen(eqn.primitive.bind(narrow(given[0], eqn.invars[0].aval), **params))]
    results = eqn.primitive.bind(*given, **{k: widen_dtype(v) for k, v in params.items()})
    return list(results) if eqn.primitive.multiple_results else [results]


def with_mask_marked(value: Value) -> Value:
    """For an argument that is added to something. Only its values can tell that it is a mask."""
    x = value.array
    if not is_real(x) or (value.kind == Kind.WEIGHT and np.ndim(x) < 2):  # that is a bias
        return value
    xp = jnp if isinstance(x, jax.core.Tracer) else np
    x = xp.asarray(x, np.float32)
    is_mask = (x == 0).any() & ((x == 0) | (x <= -_MASK_SIZE)).all()
    masked = x <= -xp.where(is_mask, _MASK_SIZE, _SURE_SIZE)
    return Value(value.array, value.origin, masked) if xp is jnp or masked.any() else value


def _masked_entries(
    eqn: JaxprEqn, operands: Sequence[Value], results: Arrays
) -> Sequence[jax.Array | None]:
    """For each result a boolean array, or None if no entry can be masked."""
    name, marks = eqn.primitive.name, [value.masked for value in operands]
    is_linear = any(value.kind > Kind.ACTIVATION for value in operands)  # a derivative must stay so
    if is_linear or not all(map(is_real, results)):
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
        found = functools.reduce(jnp.logical_or, [mark for mark in marks if mark is not None])
        if name in ("max", "min"):
            found = found & (results[0] <= -_MASK_SIZE)
        return [jnp.broadcast_to(found, np.shape(result)) for result in results]
    if name == "select_n" or name in RESHAPE:  # the same operation moves the marks
        moved = eqn.primitive.bind(*map(_mark_or_index, operands, marks), **eqn.params)
        return list(moved) if eqn.primitive.multiple_results else [moved]
    return [None] * len(results)


def _mark_or_index(value: Value, mark: jax.Array | None) -> jax.Array:
    if not is_real(value.array):
        return value.array
    return jnp.zeros_like(value.array, bool) if mark is None else mark
