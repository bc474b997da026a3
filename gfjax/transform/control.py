"""Equations that hold jaxprs, rebuilt through JAX's public functions around transformed bodies."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from gfjax.transform.constants import inside_jit
from gfjax.transform.jaxprs import JaxprLike, as_function, is_inexact, opened, scan_counts
from gfjax.transform.scope import CustomRounders, Resolver, Scope
from gfjax.transform.values import Address, Arrays, Kind, Origin, Value, arrays, tagged

Run = Callable[[Scope, JaxprLike, Sequence[Value]], list[Value]]  # the interpreter
_BODIES = ("jaxpr", "call_jaxpr", "call")
Context = tuple[CustomRounders, jax.Array | np.uint32]  # and the noise's salt
Function = Callable[[Context, list[Value]], Arrays]
Enter = Callable[[Context, int], Scope]  # for the primal (0), forward (1) or backward (2) rule


class Body:
    """Runs jaxprs on bare arrays, for a JAX function to trace, and keeps the results' origins."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.origins: list[Origin] = []

    def __call__(self, scope: Scope, jaxpr: JaxprLike, operands: Sequence[Value]) -> Arrays:
        results = self._run(scope, jaxpr, operands)
        found = [value.origin for value in results]
        across_branches = zip(self.origins or found, found, strict=True)
        self.origins = [max(pair, key=lambda origin: origin.kind) for pair in across_branches]
        return arrays(results)


def _carried(
    jaxpr: JaxprLike, fixed: int, values: Sequence[Value], loop: Address | None, count: int
) -> list[Origin]:
    """The origins that a loop's state has in every iteration. It follows the `fixed` values."""
    inner = opened(jaxpr)[0]
    origins, state = [], values[fixed : fixed + count]
    lookups = frozenset().union(*(v.origin.lookups for v in values if v.kind > Kind.MASKED))
    floats = [v for v in values if is_inexact(v.array) and jnp.ndim(v.array)]
    meets_data = len(floats) > 1 and any(v.kind != Kind.WEIGHT for v in floats)
    for value, before, after in zip(state, inner.invars[fixed:], inner.outvars, strict=False):
        if before is after or value.kind > Kind.ACTIVATION:
            origins.append(value.origin)
        elif value.kind.from_weights and not meets_data:  # as an iteration that normalises it
            origins.append(value.origin._replace(axes=(), is_whole=False))
        elif is_inexact(value.array):
            origins.append(Origin(Kind.ACTIVATION, lookups=lookups))
        elif value.kind == Kind.CONSTANT and loop is not None:  # a counter
            origins.append(value.origin._replace(loops=(*value.origin.loops, loop)))
        else:
            origins.append(Origin(Kind.POSITION))
    return origins


def _sliced(origin: Origin, loop: Address) -> Origin:
    """That of the part of a stack that one iteration of a scan takes."""
    if origin.kind != Kind.CONSTANT and not origin.kind.from_weights:
        return origin
    is_outermost = not origin.loops and origin.row is None
    axis = next(iter(origin.axes), None) if is_outermost else origin.stack_axis
    return origin._replace(loops=(*origin.loops, loop), axes=origin.axes[1:], stack_axis=axis)


def _without(origin: Origin, loop: Address) -> Origin:
    if loop not in origin.loops:
        return origin
    loops = tuple(other for other in origin.loops if other != loop)
    return origin._replace(loops=loops, axes=(origin.stack_axis, *origin.axes), is_whole=False)


def _scan(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    params, (fixed, carried), body = eqn.params, scan_counts(eqn), Body(run)
    state, stacks = operands[fixed : fixed + carried], operands[fixed + carried :]
    origins = _carried(params["jaxpr"], fixed, operands, scope.address, carried)
    origins += [_sliced(value.origin, scope.address) for value in stacks]

    def step(carry: Arrays, inputs: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        iteration, slices = inputs
        given = operands[:fixed] + tagged(carry + slices, origins)
        loops = {**scope.loops, scope.address: (params["length"], iteration)}
        inner = dataclasses.replace(scope.salted(iteration), loops=loops)
        results = body(inner, params["jaxpr"], given)
        return results[:carried], results[carried:]

    xs = jnp.arange(params["length"], dtype=jnp.int32), arrays(stacks)
    last, ys = lax.scan(step, arrays(state), xs, reverse=params["reverse"], unroll=params["unroll"])
    return tagged([*last, *ys], [_without(origin, scope.address) for origin in body.origins])


def _while(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    params, body = eqn.params, Body(run)
    tests, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    origins = _carried(params["body_jaxpr"], fixed - tests, operands[tests:], None, len(operands))

    def goes_on(state: tuple[jax.Array, Arrays]) -> jax.Array:
        given = operands[:tests] + tagged(state[1], origins)
        return run(scope.at(0).salted(state[0]), params["cond_jaxpr"], given)[0].array

    def step(state: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        given = operands[tests:fixed] + tagged(state[1], origins)
        return state[0] + 1, body(scope.at(1).salted(state[0]), params["body_jaxpr"], given)

    _, results = lax.while_loop(goes_on, step, (jnp.int32(0), arrays(operands[fixed:])))
    return tagged(results, body.origins)


def _cond(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    body = Body(run)
    branches = [
        lambda number=number, jaxpr=jaxpr: body(scope.at(number), jaxpr, operands[1:])
        for number, jaxpr in enumerate(eqn.params["branches"])
    ]
    if platforms := eqn.params.get("branches_platforms"):
        named = {
            p: f for names, f in zip(platforms, branches, strict=True) for p in names or ["default"]
        }
        return tagged(lax.platform_dependent(**named), body.origins)
    return tagged(lax.switch(operands[0].array, branches), body.origins)


def _remat(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    params, body = eqn.params, Body(run)
    again = jax.checkpoint(
        lambda given: body(scope, params["jaxpr"], given),
        prevent_cse=params["prevent_cse"] is not False,
        policy=params["policy"],
    )
    return tagged(again(operands), body.origins)


def _shard_map(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    params, body = eqn.params, Body(run)
    axes = params["newly_manual_axes"]

    def on_shard(*given: jax.Array) -> tuple[jax.Array, ...]:
        inner = scope
        if axes and scope.resolver.stochastic:
            inner = scope.salted(lax.axis_index(tuple(sorted(axes, key=str))))
        return tuple(body(inner, params["jaxpr"], tagged(given, [v.origin for v in operands])))

    mapped = jax.shard_map(
        on_shard,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=axes,
        check_vma=params["check_vma"],
    )
    return tagged(mapped(*arrays(operands)), body.origins)


def _call(run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return run(scope, next(eqn.params[key] for key in _BODIES if key in eqn.params), operands)


def _custom(
    wrap: Callable[..., Function], run: Run, scope: Scope, eqn: JaxprEqn, operands: list[Value]
) -> list[Value]:
    """A function with a derivative rule of its own. The rule is kept, and transformed in turn.

    JAX traces a rule late, maybe after the caller's trace has ended. So a rule cannot close over
    its rounders, which may be traced: they reach it as an argument, its `Context`.
    """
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


CONTROL: dict[str, Callable[[Run, Scope, JaxprEqn, list[Value]], list[Value]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    **dict.fromkeys(("remat2", "checkpoint"), _remat),
    "jit": lambda run, scope, eqn, operands: _call(run, inside_jit(scope, eqn), eqn, operands),
    **dict.fromkeys(("closed_call", "core_call", "eval_jaxpr"), _call),
    # Their rules and kernels promise the result of their bodies.
    **dict.fromkeys(("custom_vmap_call", "composite"), _call),
    "custom_jvp_call": functools.partial(_custom, _with_jvp),
    "custom_vjp_call": functools.partial(_custom, _with_vjp),
}
