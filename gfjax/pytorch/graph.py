"""An exported graph as a JAX function: each node runs its operator from the table.

PyTorch has recorded the shape and the type of every result, so each one is checked against them.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.errors import GfjaxError, located
from gfjax.pytorch.exporting import ROOT, STATIC_SHAPES, Exported, described, operator_for, path_of
from gfjax.pytorch.operators import Result
from gfjax.pytorch.tensors import Node, narrowed, numpy_dtype, to_numpy
from gfjax.transform.jaxprs import is_half
from gfjax.transform.model import named_layer

# A result's own type and shape say all that matters of these arguments.
_IGNORED = ("dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class Graph:
    def __init__(self, exported: Exported, keys: Mapping[str, str]) -> None:
        """`keys` has the key in `params` of each attribute of the module that is there."""
        self._module, program = exported.module, exported.program
        self.__name__ = type(self._module).__name__
        self._graph, uses = program.graph, collections.Counter(keys.values())
        self._tied = {name for name, key in keys.items() if uses[key] > 1}
        self._modules = dict(self._module.named_modules(remove_duplicate=False))
        self._own_types = {numpy_dtype(p.dtype) for p in self._module.parameters()}
        self._inputs: list[Node] = []
        self._params: dict[Node, str] = {}
        self._buffers: set[Node] = set()
        self._constants: dict[Node, Any] = {}  # as tensors
        stored, signature = {**program.state_dict, **program.constants}, program.graph_signature
        nodes = self._graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, signature.input_specs, strict=True):
            if spec.kind.name == "USER_INPUT":
                self._inputs.append(node)
            elif key := keys.get(str(spec.target).removeprefix(f"{ROOT}.")):
                self._params[node] = key
                if spec.kind.name == "BUFFER":
                    self._buffers.add(node)
            else:
                self._constants[node] = stored.get(spec.target)
        self._outputs = []
        for node, spec in zip(_outputs_of(self._graph), signature.output_specs, strict=True):
            if spec.kind.name == "USER_OUTPUT":
                self._outputs.append(node)
            elif spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                path, _, name = spec.target.removeprefix(f"{ROOT}.").rpartition(".")
                raise GfjaxError(
                    f"{described(self._modules, path)} changes its {name} as it runs, which a JAX "
                    "function cannot; call module.eval() first, or move that update out of forward"
                )
        self._constants |= self._folded()

    def _folded(self) -> dict[Node, Any]:
        """The constants that PyTorch itself computes, since JAX's could differ.

        They are integers that come from floats, which turn on a last bit as T5's buckets
        int(8 log(n / 8) / log 16) do; what comes from float64; and what the table lacks.
        """
        import torch

        constant, computed = set(self._constants), dict(self._constants)
        folded: dict[Node, Any] = {}

        def value(node: Node) -> Any:
            if node not in computed:
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
                computed[node] = node.target(*args, **kwargs)
            return computed[node]

        for node in _needed(self._graph, self._outputs, ()):
            sources, result = node.all_input_nodes, node.meta.get("val")
            if node.op != "call_function" or _is_random(node) or not constant.issuperset(sources):
                continue
            constant.add(node)
            if not torch.is_tensor(result) or not _is_static(result):
                continue
            types = {getattr(each.meta.get("val"), "dtype", torch.int64) for each in sources}
            from_floats = any(t.is_floating_point for t in types) or folded.keys() & sources
            is_double = torch.float64 in types and np.dtype(float) not in self._own_types
            is_decided = from_floats and not (result.is_floating_point() or result.is_complex())
            if is_decided or is_double or self._operator(node) is None:
                with torch.no_grad():
                    folded[node] = value(node)
        return folded

    def __call__(self, params: Mapping[str, jax.Array], inputs: Sequence[jax.Array]) -> list[Any]:
        weights = {key: jnp.asarray(x) for key, x in params.items()}
        given: dict[Node, Any] = dict(zip(self._inputs, inputs, strict=True))
        for node, key in self._params.items():
            given[node] = lax.stop_gradient(weights[key]) if node in self._buffers else weights[key]
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return self._run(self._graph, given, self._outputs)

    def _run(self, graph: Any, given: Mapping[Node, Any], outputs: Sequence[Node]) -> list[Any]:
        known: dict[Node, Any] = {}
        for node in _needed(graph, outputs, self._constants):
            with self._inside(node):
                if node in given:
                    known[node] = self._checked(given[node], node.meta["val"])
                elif node in self._constants:
                    array = narrowed(to_numpy(self._constants[node]))
                    known[node] = self._checked(array, node.meta["val"])
                elif node.op == "get_attr":
                    known[node] = operator.attrgetter(node.target)(graph.owning_module).graph
                else:
                    known[node] = self._compute(node, known)
        return [known[node] for node in outputs]

    @contextlib.contextmanager
    def _inside(self, node: Node) -> Iterator[None]:
        path = path_of(node)
        with located(described(self._modules, path)), self._naming(path):
            yield

    def _naming(self, path: str) -> contextlib.AbstractContextManager[None]:
        """A layer goes by its weight's key, so one whose weight is tied or derived is marked."""
        submodule = self._modules.get(path)
        is_derived = hasattr(submodule, "parametrizations") or hasattr(submodule, "weight_v")
        if path and (is_derived or f"{path}.weight" in self._tied):
            return named_layer(path)
        return contextlib.nullcontext()

    def _operator(self, node: Node) -> Callable[..., Any] | None:
        if node.target is operator.getitem:
            return lambda _, results, index: results[index]
        return self._cond if str(node.target) == "cond" else operator_for(node.target)

    def _compute(self, node: Node, known: Mapping[Node, Any]) -> Any:
        import torch

        value = node.meta.get("val")
        if not _is_static(value):
            raise GfjaxError(
                f"the result of {node.target} has a size or is a Python number that depends on the "
                f"data, which in a JAX function it cannot; {STATIC_SHAPES}"
            )
        if (function := self._operator(node)) is None:
            raise GfjaxError(_lacking(node))
        args, kwargs = torch.fx.node.map_arg(_arguments(node), known.__getitem__)
        first = value[0] if isinstance(value, tuple | list) else value
        result = Result(tuple(first.shape), self._dtype(first.dtype), node, self._dtype)
        return self._checked(function(result, *args, **kwargs), value)

    def _cond(self, _: Result, which: jax.Array, true: Any, false: Any, operands: Any) -> Any:
        def branch(graph: Any) -> list[Any]:
            given = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
            return self._run(graph, given, _outputs_of(graph))

        branches = (functools.partial(branch, graph) for graph in (true, false))
        return lax.cond(jnp.reshape(which, ()), *branches)

    def _dtype(self, given: Any) -> np.dtype:
        """A module that is stored in 16 bits computes in float32, as it would under `simulate`."""
        dtype = numpy_dtype(given)
        if is_half(dtype) and dtype in self._own_types:
            return np.dtype(np.float32)
        return jax.dtypes.canonicalize_dtype(dtype)

    def _checked(self, x: Any, expected: Any) -> Any:
        if isinstance(expected, tuple | list):  # a result that nothing uses may be None
            pairs = zip(x, expected, strict=True)
            return [None if each is None else self._checked(each, e) for each, e in pairs]
        if x.shape != tuple(expected.shape):
            raise GfjaxError(
                f"gfjax computed the shape {x.shape} where PyTorch has {tuple(expected.shape)}; "
                "this is a fault in gfjax, so please report it"
            )
        return jnp.asarray(x).astype(self._dtype(expected.dtype))


def _outputs_of(graph: Any) -> list[Node]:
    return list(graph.output_node().args[0])


def _needed(graph: Any, outputs: Sequence[Node], known: Any) -> list[Node]:
    """In running order, the nodes that lead to these outputs from those that are `known`."""
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed and node not in known:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _is_static(value: Any) -> bool:
    """Whether it is a tensor of a known shape, or several."""
    if isinstance(value, tuple | list):
        return all(_is_static(each) for each in value if each is not None)
    return hasattr(value, "shape") and all(isinstance(n, int) for n in value.shape)


def _arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """With every default filled in. Only those that the schema has by keyword stay keywords."""
    if not hasattr(node.target, "_schema"):
        return list(node.args), dict(node.kwargs)
    args, kwargs = [], {}
    for i, argument in enumerate(node.target._schema.arguments):
        name = argument.name
        if name in _IGNORED:
            continue
        by_name = node.kwargs.get(name, argument.default_value)
        if argument.kwarg_only:
            kwargs[name] = by_name
        else:
            args.append(node.args[i] if i < len(node.args) else by_name)
    return args, kwargs


def _is_random(node: Node) -> bool:
    import torch

    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _lacking(node: Node) -> str:
    if _is_random(node):
        return (
            f"it draws random numbers ({node.target}), as dropout does in training mode; "
            "call module.eval() first, or pass the noise as an argument"
        )
    return (
        f"gfjax lacks the operator {node.target}; write that step with other operators, or "
        "import the submodules around it and join them in JAX"
    )
