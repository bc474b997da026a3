"""Runs `torch.export` on a module for one shape of its inputs, and words what goes wrong."""

import dataclasses
import functools
import operator
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.pytorch.operators import OPERATORS
from gfjax.pytorch.tensors import Module, Node, Tensor

ROOT = "module"  # the attribute that holds the user's module in the one that is exported
STATIC_SHAPES = "compute every case and choose with torch.where, or import a submodule instead"
_ARRAY = object()  # the place of an array among other leaves


class Signature(NamedTuple):
    """A call's arguments, with the shapes and types of the arrays in place of their values."""

    structure: Any
    leaves: tuple[tuple[type, object], ...]  # with their types, since 1 == 1.0 == True
    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, arguments: object) -> tuple[Self, list[jax.Array]]:
        leaves, structure = jax.tree.flatten(arguments)
        others, arrays = _split(leaves, lambda x: isinstance(x, jax.Array | np.ndarray))
        for x in others:
            if type(x).__hash__ is None or type(x).__name__.endswith("Cache"):
                raise GfjaxError(
                    f"an argument is a {type(x).__name__}, whose contents cannot be traced; "
                    "pass arrays and plain values, alone or in tuples, lists and dicts"
                )
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        return cls(structure, tuple((type(x), x) for x in others), shapes), arrays

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return _joined(self.structure, [x for _, x in self.leaves], tensors)


def _split(leaves: Sequence[Any], is_array: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    return [_ARRAY if is_array(x) else x for x in leaves], list(filter(is_array, leaves))


def _joined(structure: Any, others: Sequence[object], arrays: Sequence[object]) -> Any:
    given = iter(arrays)
    return jax.tree.unflatten(structure, [next(given) if x is _ARRAY else x for x in others])


class Exported(NamedTuple):
    module: Module
    program: Any  # it takes the arrays of the call, and gives a tuple of tensors
    result: Callable[[Sequence[jax.Array]], Any]  # puts those in the structure that `forward` gives


def export(module: Module, signature: Signature) -> Exported:
    import torch

    found: dict[str, Any] = {}

    class Flat(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            args, kwargs = signature.filled(tensors)
            leaves, structure = jax.tree.flatten(_plain(getattr(self, ROOT)(*args, **kwargs)))
            others, outputs = _split(leaves, torch.is_tensor)
            found["result"] = functools.partial(_joined, structure, others)
            found["has_gradient"] = any(x.requires_grad for x in outputs)
            return tuple(outputs)

    flat = Flat()
    flat.add_module(ROOT, module)
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
            warnings.filterwarnings("ignore", category=FutureWarning)  # about PyTorch's own code
            examples = tuple(_example(module, x) for x in signature.arrays)
            program = torch.export.export(flat, examples, strict=False)
            if found["has_gradient"]:
                _detach_after_no_grad(program.graph_module)
            program = program.run_decompositions(_decompositions())
    except GfjaxError:
        raise
    except Exception as error:
        raise _refusal(module, error) from error
    return Exported(module, program, found["result"])


def _example(module: Module, x: jax.ShapeDtypeStruct) -> Tensor:
    """JAX's int32 stands for PyTorch's int64, and its floats for those of the module."""
    import torch

    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    dtype = torch.int64 if x.dtype == np.int32 else getattr(torch, x.dtype.name)
    if jnp.issubdtype(x.dtype, jnp.floating):
        dtype = weight.dtype
    return torch.empty(x.shape, dtype=dtype, device=weight.device)


def _plain(output: Any) -> Any:
    """In containers that JAX knows. A KV cache is left out, since no later call could take it."""
    import torch

    def is_cache(x: object) -> bool:
        return type(x).__name__.endswith("Cache")

    if isinstance(output, Mapping):
        return {key: _plain(x) for key, x in output.items() if not is_cache(x)}
    if dataclasses.is_dataclass(output):
        return _plain({f.name: getattr(output, f.name) for f in dataclasses.fields(output)})
    if isinstance(output, tuple | list):
        items = list(map(_plain, output))
        if hasattr(output, "_make"):
            return output._make(items)
        return items if isinstance(output, list) else tuple(items)
    if output is None or is_cache(output):
        return None
    if isinstance(output, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise GfjaxError("forward returns a tensor's .item(); return the tensor itself")
    if not isinstance(output, torch.Tensor | int | float | str):
        raise GfjaxError(
            f"forward returns a {type(output).__name__}; wrap the module in one that returns "
            "tensors, alone or in tuples, lists, dicts and dataclasses"
        )
    return output


def _detach_after_no_grad(traced: Any) -> None:
    """Decomposing inlines each `torch.no_grad()` block, which would let gradients through it."""
    import torch

    graph = traced.graph
    for block in list(graph.nodes):
        if str(block.target) != "wrap_with_set_grad_enabled" or block.args[0]:
            continue
        for result in [user for user in block.users if user.target is operator.getitem]:
            value, users = result.meta.get("val"), list(result.users)
            if torch.is_tensor(value) and value.is_floating_point():
                with graph.inserting_after(result):
                    detached = graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta.update(result.meta)
                for user in users:
                    if user.op != "output":
                        user.replace_input_with(result, detached)
    traced.recompile()


def _decompositions() -> dict[Any, Any]:
    """PyTorch's way down to Core ATen, but for the operators that we have ourselves."""
    import torch

    table = torch.export.default_decompositions().materialize()
    return {target: rule for target, rule in table.items() if operator_for(target) is None}


def operator_for(target: object) -> Callable[..., Any] | None:
    """The table lists an operator with all its overloads, or some of them one by one."""
    name = str(target).removeprefix("aten.")
    return OPERATORS.get(name) or OPERATORS.get(name.rpartition(".")[0])


def path_of(node: Node) -> str:
    """That of the innermost submodule that was running."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else ""
    return path.removeprefix(ROOT).removeprefix(".")


def described(modules: Mapping[str, Module], path: str) -> str:
    name = type(modules.get(path, modules[""])).__name__
    return f"{path} ({name})" if path else name


def _refusal(module: Module, error: Exception) -> GfjaxError:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    modules = dict(module.named_modules())
    paths = {id(each): path for path, each in modules.items()}
    running = (id(f.f_locals.get("self")) for f, _ in traceback.walk_tb(error.__traceback__))
    path = ["", *(paths[each] for each in running if each in paths)][-1]
    where, inner = described(modules, path), modules[path]
    if not isinstance(error, GuardOnDataDependentSymNode):
        cause = str(error).strip().partition("\n")[0]
        return GfjaxError(
            f"torch.export cannot trace {where}: {type(error).__name__}: {cause}. Check that the "
            "module itself runs on such arguments; if it does, import a submodule instead"
        )
    way_out = STATIC_SHAPES
    if hasattr(module, "set_experts_implementation") and "Experts" in type(inner).__name__:
        way_out = "call module.set_experts_implementation('grouped_mm') first"
    elif inner.training:
        way_out = f"call module.eval() first. If that does not help, {way_out}"
    return GfjaxError(
        f"the control flow of {where} depends on the data, which a JAX function cannot; {way_out}"
    )
