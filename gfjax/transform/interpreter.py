"""Evaluates a jaxpr, equation by equation, under the precisions that a resolver gives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from gfjax.policy import Rounders
from gfjax.transform.complex_products import COMPLEX_PRODUCTS, as_real_product
from gfjax.transform.control import CONTROL
from gfjax.transform.custom import CUSTOM
from gfjax.transform.elementwise import operation
from gfjax.transform.jaxprs import (
    JaxprLike,
    as_function,
    dtype_of,
    equations,
    is_complex,
    is_half,
    is_inexact,
    is_learnable_rounding,
    narrow,
    opened,
    widen,
    widen_dtype,
)
from gfjax.transform.origins import follow, roles_of
from gfjax.transform.primitives import COMPARE, COMPUTE, EXACT, PRODUCTS, SCALED_PRODUCTS
from gfjax.transform.products import product, sizes_of, with_scales_applied
from gfjax.transform.scope import Resolver, Scope, acts_inside
from gfjax.transform.values import Arrays, Kind, Origin, Value, arrays, origin_of_constant, tagged

Result = TypeVar("Result")
_PLAIN = COMPUTE | EXACT | COMPARE
_PLAIN_OR_JIT = _PLAIN | {"jit"}
_NEVER_PLAIN = PRODUCTS | {"name"}


def round_inside(
    function: Callable[..., Result],
    rounders: Rounders,
    *data: object,
    positions: ArrayLike | None = None,
) -> Result:
    """`function(*data)`, with each intermediate result rounded and each sum accumulated.

    `positions` go to the function as a keyword. What depends on them alone is not rounded.
    """
    keywords = {} if positions is None else {"positions": positions}
    if not acts_inside(rounders):
        return function(*data, **keywords)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*data, **keywords)
    given = [Value(x, Origin(Kind.ACTIVATION)) for x in jax.tree.leaves(data)]
    given += [Value(x, Origin(Kind.POSITION)) for x in jax.tree.leaves(keywords)]
    results = run(Scope(Resolver({}, rounders), exact=True), jaxpr, given)
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays(results))


def run(scope: Scope, jaxpr: JaxprLike, operands: Sequence[Value]) -> list[Value]:
    inner, constants = opened(jaxpr)
    given = [Value(x, origin_of_constant(x)) for x in constants] + list(operands)
    known = {
        var: Value(widen(value.array), value.origin, value.masked)
        for var, value in zip([*inner.constvars, *inner.invars], given, strict=True)
    }

    def read(atom: Var | Literal) -> Value:
        if isinstance(atom, Literal):
            return Value(widen(atom.val), Origin(Kind.CONSTANT))
        return known[atom]

    last_use = {
        a: i for i, eqn in enumerate(inner.eqns) for a in eqn.invars if not isinstance(a, Literal)
    }
    last_use |= {atom: -1 for atom in inner.outvars if not isinstance(atom, Literal)}
    for number, eqn in enumerate(inner.eqns):
        with eqn.ctx.manager:
            results = _equation(scope.at(number), eqn, list(map(read, eqn.invars)))
        known.update(zip(eqn.outvars, results, strict=True))
        for atom in eqn.invars:  # outside `jit` these are real buffers, so free them early
            if not isinstance(atom, Literal) and last_use[atom] == number:
                known.pop(atom, None)
    return list(map(read, inner.outvars))


def _equation(scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name = eqn.primitive.name
    if has_halves := _has_halves(eqn):
        scope.resolver.on_note("float16 and bfloat16 values and casts run as float32")
    scope.resolver.on_equation(eqn)
    operands = scope.resolver.operands_for(scope, operands)
    if name in PRODUCTS and _is_product(eqn, operands):
        if not is_complex(eqn.outvars[0].aval):
            return [product(scope, eqn, operands)]
        if name in COMPLEX_PRODUCTS:
            # A weight is kept as it is stored, so the other operand becomes two rows.
            doubled = int(roles_of(operands[0].origin, operands[1].origin)[1] != "weights")
            return _run_instead(as_real_product(eqn, doubled), scope, eqn, operands)
    if name in SCALED_PRODUCTS:
        return _run_instead(with_scales_applied(eqn), scope, eqn, operands)
    if is_learnable_rounding(eqn):
        return _as_written(scope, eqn, operands)
    if name == "jit" and not scope.resolver.elementwise and _is_plain(eqn):
        return _as_written(scope, eqn, operands)
    if rule := CONTROL.get(name) or CUSTOM.get(name):
        return rule(run, scope, eqn, operands)
    of_positions = name in PRODUCTS and not any(value.kind > Kind.POSITION for value in operands)
    of_integers = name in PRODUCTS and not any(is_inexact(value.array) for value in operands)
    if of_integers and any(value.kind > Kind.CONSTANT for value in operands):
        scope.resolver.on_hidden_product(scope, _describe(eqn), math.prod(sizes_of(eqn)))
    if name in _PLAIN or of_positions:
        params = {k: _widened(v) for k, v in eqn.params.items()} if has_halves else eqn.params
        return operation(scope, eqn, operands, params)
    if _gives_floats(eqn):
        scope.resolver.on_unreached(_describe(eqn))
    return _as_written(scope, eqn, operands)


def _run_instead(
    function: Callable[..., jax.Array], scope: Scope, eqn: JaxprEqn, operands: list[Value]
) -> list[Value]:
    return run(scope, jax.make_jaxpr(function)(*(atom.aval for atom in eqn.invars)), operands)


def _gives_floats(eqn: JaxprEqn) -> bool:
    return any(is_inexact(var.aval) for var in eqn.outvars)


def _is_product(eqn: JaxprEqn, operands: list[Value]) -> bool:
    """Integers need no rounding, and nor do RoPE's angles: positions times rates, with no sum."""
    if not all(is_inexact(v.array) for v in operands[:2]):
        return False
    if eqn.primitive.name != "dot_general" or any(value.is_data for value in operands):
        return True
    summed = eqn.params["dimension_numbers"][0][0]
    return any(jax.typeof(operands[0].array).shape[axis] > 1 for axis in summed)


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether a jitted function can run whole, as it would without a policy."""
    return len(eqn.outvars) == 1 and all(
        not _has_halves(each)
        and each.primitive.name not in _NEVER_PLAIN
        and (each.primitive.name in _PLAIN_OR_JIT or not _gives_floats(each))
        for each in equations(eqn)
    )


def _has_halves(eqn: JaxprEqn) -> bool:
    return any(is_half(getattr(atom.aval, "dtype", None)) for atom in (*eqn.invars, *eqn.outvars))


def _as_written(scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    origin = follow(scope, eqn, [value.origin for value in operands])
    given = [narrow(x, atom.aval) for x, atom in zip(arrays(operands), eqn.invars, strict=True)]
    return [Value(widen(result), origin) for result in as_function(eqn)(*given)]


def _widened(param: object) -> object:
    """The combining function of a scatter or a reduction, for float32."""
    if not isinstance(param, Jaxpr):
        return param
    scope = Scope(Resolver({}, Rounders()))
    avals: list[Any] = [var.aval for var in param.invars]

    def combine(*given: jax.Array) -> Arrays:
        return arrays(run(scope, param, tagged(given, [Origin(Kind.CONSTANT)] * len(given))))

    return jax.make_jaxpr(combine)(*(a.update(dtype=widen_dtype(a.dtype)) for a in avals)).jaxpr


def _describe(eqn: JaxprEqn) -> str:
    name = eqn.primitive.name
    if name == "gfjax_dot":
        return "a matmul that has a precision of its own"
    detail = eqn.params.get("target_name") or eqn.params.get("name")
    if name in PRODUCTS:
        detail = " by ".join(str(dtype_of(atom.aval)) for atom in eqn.invars)
    return f"{name} ({detail})" if isinstance(detail, str) else name
