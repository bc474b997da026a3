"""Functions with a derivative rule of their own. The rule is kept, and transformed in turn.

Rules are traced late, maybe after the caller's trace has ended, so all that they need of the
precision reaches them as an argument.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from gfjax.transform.control import Body, Run, arrays, tagged
from gfjax.transform.jaxprs import as_function
from gfjax.transform.scope import Guide, Scope
from gfjax.transform.values import Kind, Origin, Value, is_inexact


def _custom(wrap: Any, run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    sealed = scope.guide.seal(scope)
    if sealed is None:
        inner = dataclasses.replace(scope, sealed=scope.sealed or scope.address)
        return run(inner, eqn.params["call_jaxpr"], operands)
    address, body = scope.address, Body(run)

    def enter(data: Any, part: int) -> Scope:
        return Scope(Guide(*data[0]), (*address, part), salt=data[1])

    def primal(data: Any, given: list[Value]) -> list[Any]:
        return body(enter(data, 0), eqn.params["call_jaxpr"], given)

    data = (sealed, scope.salt)
    # The rule may be all that runs, so the results' origins are found apart.
    jax.eval_shape(primal, data, operands)
    return tagged(wrap(primal, run, enter, eqn)(data, operands), body.origins)


def _partly(eqn: JaxprEqn, moving: Sequence[int], given: Sequence[Any]) -> Callable[..., list[Any]]:
    """The equation as a function of the operands at these places."""

    def function(*moved: Any) -> list[Any]:
        replaced = dict(zip(moving, moved, strict=True))
        return as_function(eqn)(*(replaced.get(i, x) for i, x in enumerate(given)))

    return function


def _no_tangent(x: Any) -> Any:
    return np.zeros(np.shape(x), jax.dtypes.float0)


def _with_jvp(primal: Any, run: Run, enter: Any, eqn: JaxprEqn) -> Any:
    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (data, given), dots = primals, arrays(tangents[1])
        moving = [
            i for i, dot in enumerate(dots) if type(dot) is not SymbolicZero and is_inexact(dot)
        ]

        def original(xs: list[Any], ts: list[Any]) -> tuple[list[Any], list[Any]]:
            ys, y_dots = jax.jvp(_partly(eqn, moving, xs), [xs[i] for i in moving], ts)
            return ys, [dot for y, dot in zip(ys, y_dots, strict=True) if is_inexact(y)]

        avals = [atom.aval for atom in eqn.invars]
        jaxpr = jax.make_jaxpr(original)(avals, [avals[i] for i in moving])
        linear = [Value(dots[i], Origin(Kind.TANGENT)) for i in moving]
        results = iter(arrays(run(enter(data, 1), jaxpr, given + linear)))
        ys = [next(results) for _ in eqn.outvars]
        return ys, [next(results) if is_inexact(y) else _no_tangent(y) for y in ys]

    function = jax.custom_jvp(primal)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(primal: Any, run: Run, enter: Any, eqn: JaxprEqn) -> Any:
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    results: list[Any] = [var.aval for var in eqn.outvars]
    moving = [
        i for i, aval in enumerate(avals) if i >= eqn.params["num_consts"] and is_inexact(aval)
    ]
    seen: dict[str, Any] = {}

    def forward(data: Any, given: list[Value]) -> tuple[list[Any], Any]:
        def original(xs: list[Any]) -> Any:
            return jax.vjp(_partly(eqn, moving, xs), *(xs[i] for i in moving))

        jaxpr, (_, pullback) = jax.make_jaxpr(original, return_shape=True)(avals)
        kept = jax.tree.unflatten(jax.tree.structure(pullback), jaxpr.out_avals[len(results) :])
        seen.update(pullback=kept, operands=jax.tree.structure((data, given)))
        values = run(enter(data, 1), jaxpr, given)
        return arrays(values[: len(results)]), (data, values[len(results) :])

    def backward(residuals: Any, cotangents: list[Any]) -> Any:
        def original(pullback: Any, real: list[Any]) -> Any:
            rest = iter(real)
            return pullback([next(rest) if is_inexact(y) else _no_tangent(y) for y in results])

        jaxpr = jax.make_jaxpr(original)(seen["pullback"], list(filter(is_inexact, results)))
        data, kept = residuals
        linear = [Value(x, Origin(Kind.COTANGENT)) for x in cotangents if is_inexact(x)]
        found = dict(zip(moving, arrays(run(enter(data, 2), jaxpr, kept + linear)), strict=True))
        _, given = jax.tree.unflatten(seen["operands"], [None] * seen["operands"].num_leaves)
        return None, [dataclasses.replace(v, array=found.get(i)) for i, v in enumerate(given)]

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward)
    return function


CUSTOM = {
    "custom_jvp_call": functools.partial(_custom, _with_jvp),
    "custom_vjp_call": functools.partial(_custom, _with_vjp),
}
