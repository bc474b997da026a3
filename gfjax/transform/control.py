"""Control flow, rebuilt through JAX's public functions around a transformed body."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.transform.constants import inside_jit
from gfjax.transform.jaxprs import JaxprLike, is_inexact, opened, scan_counts
from gfjax.transform.scope import Scope
from gfjax.transform.values import Address, Arrays, Kind, Origin, Value, arrays, tagged

Run = Callable[[Scope, JaxprLike, Sequence[Value]], list[Value]]  # the interpreter
_BODIES = ("jaxpr", "call_jaxpr", "call")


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
        results = body(scope.in_scan(params["length"], iteration), params["jaxpr"], given)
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
        inner = scope.on_shard(tuple(sorted(axes, key=str)))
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
}
