"""Evaluates a jaxpr, equation by equation, under the precisions that a resolver gives."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from gfjax.policy import Rounders
from gfjax.transform.complex_products import COMPLEX_PRODUCTS, as_real_product
from gfjax.transform.control import CONTROL
from gfjax.transform.elementwise import as_written, operation
from gfjax.transform.jaxprs import JaxprLike, is_complex, is_inexact, opened, widen, widen_dtype
from gfjax.transform.origins import roles_of
from gfjax.transform.primitives import (
    PLAIN,
    PRODUCTS,
    SCALED_PRODUCTS,
    describe,
    gives_floats,
    has_halves,
    is_learnable_rounding,
    is_plain,
)
from gfjax.transform.products import product, with_scales_applied
from gfjax.transform.scope import Resolver, Scope, acts_inside
from gfjax.transform.values import Arrays, Kind, Origin, Value, arrays, origin_of_constant, tagged

Result = TypeVar("Result")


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
    operands = scope.resolver.on_equation(scope, eqn, operands)
    if name in PRODUCTS and _is_product(eqn, operands):
        if not is_complex(eqn.outvars[0].aval):
            return [product(scope, eqn, operands)]
        if name in COMPLEX_PRODUCTS:
            # A weight is kept as it is stored, so the other operand becomes two rows.
            doubled = int(roles_of(operands[0].origin, operands[1].origin)[1] != "weights")
            return _run_instead(as_real_product(eqn, doubled), scope, eqn, operands)
    if name in SCALED_PRODUCTS:
        return _run_instead(with_scales_applied(eqn), scope, eqn, operands)
    runs_whole = name == "jit" and not scope.resolver.elementwise and is_plain(eqn)
    if runs_whole or is_learnable_rounding(eqn):
        return as_written(scope, eqn, operands)
    if rule := CONTROL.get(name):
        return rule(run, scope, eqn, operands)
    of_positions = name in PRODUCTS and not any(value.kind > Kind.POSITION for value in operands)
    if name in PLAIN or of_positions:
        params = {k: _widened(v) for k, v in eqn.params.items()} if has_halves(eqn) else eqn.params
        return operation(scope, eqn, operands, params)
    if gives_floats(eqn):
        scope.resolver.on_unreached(describe(eqn))
    return as_written(scope, eqn, operands)


def _run_instead(
    function: Callable[..., jax.Array], scope: Scope, eqn: JaxprEqn, operands: list[Value]
) -> list[Value]:
    return run(scope, jax.make_jaxpr(function)(*(atom.aval for atom in eqn.invars)), operands)


def _is_product(eqn: JaxprEqn, operands: list[Value]) -> bool:
    """Integers need no rounding, and nor do RoPE's angles: positions times rates, with no sum."""
    if not all(is_inexact(v.array) for v in operands[:2]):
        return False
    if eqn.primitive.name != "dot_general" or any(value.is_data for value in operands):
        return True
    summed = eqn.params["dimension_numbers"][0][0]
    return any(jax.typeof(operands[0].array).shape[axis] > 1 for axis in summed)


def _widened(param: object) -> object:
    """The combining function of a scatter or a reduction, for float32."""
    if not isinstance(param, Jaxpr):
        return param
    scope = Scope(Resolver({}, Rounders()))
    avals: list[Any] = [var.aval for var in param.invars]

    def combine(*given: jax.Array) -> Arrays:
        return arrays(run(scope, param, tagged(given, [Origin(Kind.CONSTANT)] * len(given))))

    return jax.make_jaxpr(combine)(*(a.update(dtype=widen_dtype(a.dtype)) for a in avals)).jaxpr
