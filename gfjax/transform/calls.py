"""Traces one call of anything: a function, a Flax NNX module with its state, an Equinox module."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from gfjax.errors import GfjaxError
from gfjax.policy.paths import dotted, key_names, leaf_paths
from gfjax.transform.jaxprs import is_inexact
from gfjax.transform.values import Kind, Origin, Value, origin_of_input

Argnums = int | Sequence[int]


class Call(NamedTuple):
    """A traced call. `finish(outputs, update)` builds its result, and may write state back."""

    jaxpr: ClosedJaxpr
    operands: list[Value]
    weights: dict[int, str]  # the path of each operand that is a weight
    finish: Callable[[list[jax.Array], bool], object]
    inputs: dict[int, str]  # what the caller would call each other operand that is a matrix
    doubts: tuple[str, ...]
    # From other operands, the argument that holds the weights, or a tuple of those that do.
    weight_arguments: Callable[[Sequence[jax.Array]], object]

    def with_weights(self, operands: Sequence[Any], weights: Mapping[str, Any]) -> list[Any]:
        """The operands, with these weights in their places."""
        new = {leaf: weights[path] for leaf, path in self.weights.items() if path in weights}
        return [jnp.asarray(new[i]) if i in new else x for i, x in enumerate(operands)]


def _is_array(x: object) -> bool:
    numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return numeric or isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def _from_tensor(x: Any) -> object:
    """A PyTorch tensor is an array too. This does not import PyTorch."""
    if "torch" not in sys.modules or not isinstance(x, sys.modules["torch"].Tensor):
        return x
    return (x.float() if x.is_floating_point() else x).numpy(force=True)


def _is_node(x: object) -> bool:
    """Whether it is an NNX object, whose state may change. This does not import Flax."""
    return "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Pytree)


def _variables(nodes: Mapping[int, object]) -> tuple[object, dict[tuple[Any, ...], object]]:
    """The NNX graph of these objects, and their variables by path."""
    if not nodes:
        return None, {}
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(nodes)
    return graph, dict(nnx.to_flat_state(state))


def _holds_arrays(x: object) -> bool:
    return any(_is_node(leaf) or _is_array(leaf) for leaf in jax.tree.leaves(x, is_leaf=_is_node))


def _unbound(function: Any, args: Sequence[object]) -> tuple[Callable[..., object], list[object]]:
    """A plain function and its arguments. A module becomes the first of them."""
    if not callable(function):
        raise TypeError(f"expected a function or a module, not {type(function).__name__}")
    if _is_node(owner := getattr(function, "__self__", None)):
        return function.__func__, [owner, *args]
    return (operator.call, [function, *args]) if _holds_arrays(function) else (function, [*args])


def _checked(argnums: Argnums, count: int) -> list[int]:
    if not count:
        raise GfjaxError("pass the weights as the first argument, by position")
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(type(n) is int and -count <= n < count for n in numbers):
        raise GfjaxError(
            f"weight_argnums numbers the positional arguments, from 0 to {count - 1}, with a "
            f"module as the first; got {argnums!r}"
        )
    return sorted({n % count for n in numbers})


def _hidden_module(function: Any) -> tuple[str, ...]:
    """A warning for a module inside `jax.vmap` or the like, whose weights are out of sight."""
    inner = inspect.unwrap(function)
    inner = inner.func if isinstance(inner, functools.partial) else inner
    if inner is function or not _holds_arrays(getattr(inner, "__self__", inner)):
        return ()
    return (
        "the function wraps a module and hides its weights, so its input is taken for them; "
        "simulate the module and wrap that, as in jax.vmap(gf.simulate(module, policy))",
    )


def _names(args: Sequence[object], numbers: Sequence[int]) -> list[str | None]:
    """The path of each leaf in these arguments. Where two would clash, the later names its own."""
    names: list[str | None] = []
    for number, arg in enumerate(args):
        paths = leaf_paths(arg, is_leaf=_is_node)
        if any(name is not None for name in names) and ("" in paths or set(paths) & set(names)):
            paths = [f"arg{number}.{path}".rstrip(".") for path in paths]
        names += paths if number in numbers else [None] * len(paths)
    return names


def trace(
    function: object, args: Sequence[object], kwargs: Mapping[str, object], argnums: Argnums = 0
) -> Call:
    """Traces the call as a pure function of its arrays and its NNX variables.

    What is not an array, such as `train=True`, stays a Python value.
    """
    call, args = _unbound(function, args)
    numbers = _checked(argnums, len(args))
    args = [jnp.asarray(x) if i in numbers and type(x) is float else x for i, x in enumerate(args)]
    keyed, structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=_is_node)
    leaves, owned = (
        [_from_tensor(leaf) for _, leaf in keyed],
        dict(enumerate(_names(args, numbers))),
    )
    places = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]
    nodes = {i: leaf for i, leaf in enumerate(leaves) if _is_node(leaf)}
    graph, variables = _variables(nodes)
    nnx: Any = sys.modules.get("flax.nnx")
    traced: dict[str, Any] = {}  # what `finish` needs to know of the result

    def rebuilt(arrays: list[jax.Array], held: list[object]) -> tuple[Any, Mapping[int, object]]:
        """(args, kwargs) with other values, and the copies of their NNX objects."""
        given, copies = dict(zip(places, arrays, strict=True)), {}
        if nodes:
            state = nnx.from_flat_state(zip(variables, held, strict=True))
            copies = nnx.merge(graph, state, copy=True)
        whole = [copies.get(i, given.get(i, leaf)) for i, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, whole), copies

    def weight_arguments(operands: Sequence[jax.Array]) -> object:
        (args, _), _ = rebuilt(*jax.tree.unflatten(jax.tree.structure(inputs), operands))
        return tuple(args[n] for n in numbers) if numbers[1:] else args[numbers[0]]

    def pure(arrays: list[jax.Array], held: list[object]) -> tuple[list[jax.Array], list[object]]:
        before = dict(zip(variables, map(jax.tree.leaves, held), strict=True))
        (args, kwargs), copies = rebuilt(arrays, held)
        traced["leaves"], traced["structure"] = jax.tree.flatten(call(*args, **kwargs))
        changed = {
            path: variable
            for path, variable in _variables(copies)[1].items()
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
        }
        traced["changed"] = list(changed)
        return list(filter(_is_array, traced["leaves"])), list(changed.values())

    inputs = [leaves[i] for i in places], list(variables.values())
    jaxpr, shapes = jax.make_jaxpr(pure, return_shape=True)(*inputs)

    def finish(results: list[jax.Array], update: bool) -> object:
        arrays, changed = jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))
        if changed and update:
            nnx.update(nodes, nnx.from_flat_state(zip(traced["changed"], changed, strict=True)))
        found = iter(arrays)
        result = [next(found) if _is_array(leaf) else leaf for leaf in traced["leaves"]]
        return jax.tree.unflatten(traced["structure"], result)

    paths = [owned.get(i) for i in places]
    sources = list(places)
    for (i, *keys), variable in variables.items():
        is_weight = owned.get(i) is not None and isinstance(variable, nnx.Param)
        for inner in leaf_paths(variable):
            sources.append(i)
            paths.append(
                dotted([k for k in (owned[i], *keys, inner) if k != ""]) if is_weight else None
            )
    arrays = jax.tree.leaves(inputs)
    weights = {
        i: path for i, path in enumerate(paths) if path is not None and is_inexact(arrays[i])
    }
    operands = [Value(x, origin_of_input(x, i)) for i, x in enumerate(arrays)]
    for i in weights:
        axes = tuple(range(len(np.shape(arrays[i]))))
        operands[i] = Value(arrays[i], Origin(Kind.WEIGHT, i, axes=axes, is_whole=True))
    others = {
        i: "argument " + dotted(key_names(keyed[source][0][1:]))
        for i, source in enumerate(sources)
        if i not in weights and len(np.shape(arrays[i])) > 1
    }
    doubts = _hidden_module(function) if call is function and _is_array(args[0]) else ()
    return Call(jaxpr, operands, weights, finish, others, doubts, weight_arguments)
