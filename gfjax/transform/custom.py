"""Functions with a `custom_jvp` or `custom_vjp` rule. The rule is kept, and transformed in turn.

JAX traces a rule late, maybe after the caller's trace has ended. So a rule cannot close over its
rounders, which may be traced: they reach it as an argument, its `Context`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from gfjax.transform.control import Body, Run
from gfjax.transform.jaxprs import as_function, is_inexact
from gfjax.transform.scope import CustomRounders, Resolver, Scope
from gfjax.transform.values import Arrays, Kind, Origin, Value, arrays, tagged

Context = tuple[CustomRounders, jax.Array | np.uint32]  # and the noise's salt
Function = Callable[[Context, list[Value]], Arrays]
Enter = Callable[[Context, int], Scope]  # for the primal (0), forward (1) or backward (2) rule
Wrap = Callable[[Function, Run, Enter, JaxprEqn], Function]


def _custom(
    wrap: Wrap, run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]
) -> list[Value]:
    rounders = scope.resolver.for_custom_call(scope)
    if rounders is None:
        inner = dataclasses.replace(scope, custom_call=scope.custom_call or scope.address)
        return run(inner, eqn.params["call_jaxpr"], operands)
    address, body, exact = scope.address, Body(run), scope.keeps_constants

    def enter(context: Context, part: int) -> Scope:
        return Scope(Resolver(*context[0]), (*address, part), salt=context[1], exact=exact)

    def primal(context: Context, given: list[Value]) -> Arrays:
        return body(enter(context, 0), eqn.params["call_jaxpr"], given)

    context = (rounders, scope.salt)
    # Under differentiation the primal may never run, and only it records the results' origins.
    jax.eval_shape(primal, context, operands)
    return tagged(wrap(primal, run, enter, eqn)(context, operands), body.origins)


def _partial(eqn: JaxprEqn, active: Sequence[int], given: Arrays) -> Callable[..., Arrays]:
    """The equation as a function of the operands at the `active` indices alone."""

    def function(*changed: jax.Array) -> Arrays:
        replaced = dict(zip(active, changed, strict=True))
        return as_function(eqn)(*(replaced.get(i, x) for i, x in enumerate(given)))

    return function


def _no_tangent(x: jax.Array) -> np.ndarray:
    return np.zeros(np.shape(x), jax.dtypes.float0)


def _with_jvp(primal: Function, run: Run, enter: Enter, eqn: JaxprEqn) -> Function:
    def rule(primals: Any, tangents: Any) -> tuple[Arrays, list[Any]]:
        (context, given), dots = primals, arrays(tangents[1])
        active = [
            i for i, dot in enumerate(dots) if type(dot) is not SymbolicZero and is_inexact(dot)
        ]

        def original(xs: Arrays, ts: Arrays) -> tuple[Arrays, Arrays]:
            ys, y_dots = jax.jvp(_partial(eqn, active, xs), [xs[i] for i in active], ts)
            return ys, [dot for y, dot in zip(ys, y_dots, strict=True) if is_inexact(y)]

        avals = [atom.aval for atom in eqn.invars]
        jaxpr = jax.make_jaxpr(original)(avals, [avals[i] for i in active])
        linear = [Value(dots[i], Origin(Kind.TANGENT)) for i in active]
        results = iter(arrays(run(enter(context, 1), jaxpr, given + linear)))
        ys = [next(results) for _ in eqn.outvars]
        return ys, [next(results) if is_inexact(y) else _no_tangent(y) for y in ys]

    function = jax.custom_jvp(primal)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(primal: Function, run: Run, enter: Enter, eqn: JaxprEqn) -> Function:
    avals = [atom.aval for atom in eqn.invars]
    results: list[Any] = [var.aval for var in eqn.outvars]
    active = [
        i for i, aval in enumerate(avals) if i >= eqn.params["num_consts"] and is_inexact(aval)
    ]
    seen: dict[str, Any] = {}  # the structures that `forward` finds and `backward` needs

    def forward(context: Context, given: list[Value]) -> tuple[Arrays, object]:
        def original(xs: Arrays) -> object:
            return jax.vjp(_partial(eqn, active, xs), *(xs[i] for i in active))

        jaxpr, (_, pullback) = jax.make_jaxpr(original, return_shape=True)(avals)
        kept = jax.tree.unflatten(jax.tree.structure(pullback), jaxpr.out_avals[len(results) :])
        seen.update(pullback=kept, operands=jax.tree.structure((context, given)))
        values = run(enter(context, 1), jaxpr, given)
        return arrays(values[: len(results)]), (context, values[len(results) :])

    def backward(residuals: tuple[Context, list[Value]], cotangents: Arrays) -> tuple[None, object]:
        def original(pullback: Callable[..., object], real: Arrays) -> object:
            rest = iter(real)
            return pullback([next(rest) if is_inexact(y) else _no_tangent(y) for y in results])

        jaxpr = jax.make_jaxpr(original)(seen["pullback"], list(filter(is_inexact, results)))
        context, kept = residuals
        linear = [Value(x, Origin(Kind.COTANGENT)) for x in cotangents if is_inexact(x)]
        grads = dict(zip(active, arrays(run(enter(context, 2), jaxpr, kept + linear)), strict=True))
        _, given = jax.tree.unflatten(seen["operands"], [None] * seen["operands"].num_leaves)
        return None, [dataclasses.replace(v, array=grads.get(i)) for i, v in enumerate(given)]

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward)
    return function


CUSTOM = {
    "custom_jvp_call": functools.partial(_custom, _with_jvp),
    "custom_vjp_call": functools.partial(_custom, _with_vjp),
}
