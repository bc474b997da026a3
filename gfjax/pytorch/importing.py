"""`from_torch`: a module's parameters, and a function that is exported for each input shape."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gfjax.errors import GfjaxError, nearest
from gfjax.pytorch.exporting import Signature, export
from gfjax.pytorch.graph import Graph
from gfjax.pytorch.tensors import Module, Tensor, narrowed, to_numpy

_SHAPES = 64  # how many exported graphs a function keeps


def from_torch(module: Module) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """A PyTorch module as a JAX function and its parameters.

    `apply(params, *args, **kwargs)` takes what the module's `forward` does, with arrays or tensors
    of any shape, and `apply(params, mapping)` means `apply(params, **mapping)`. Named outputs come
    back as a dict. Under `gf.simulate`, layers have the module's own names.

    The first call with each shape runs `torch.export`. It refuses what cannot be a pure function,
    such as dropout in training mode, and names the submodule.

    Args:
        module: A `torch.nn.Module`, usually in `eval()` mode. It is not changed.

    Returns:
        (apply, params). `params` is a flat dict with a copy of each floating-point tensor of the
        `state_dict`. A tied weight is there once, under its first name.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    tensors, keys = _state_of(module)
    params = {key: jax.device_put(narrowed(to_numpy(x))) for key, x in tensors.items()}
    shapes = {key: x.shape for key, x in params.items()}
    if transformers := sys.modules.get("transformers"):
        _register_mapping(transformers.BatchEncoding)
        _register_mapping(transformers.BatchFeature)

    @functools.lru_cache(_SHAPES)
    def compiled(signature: Signature) -> tuple[Callable[..., Any], Callable[..., Any]]:
        exported = export(module, signature)
        return jax.jit(Graph(exported, keys), inline=True), exported.result

    def apply(params: Mapping[str, jax.Array], /, *args: Any, **kwargs: Any) -> Any:
        _check_params(params, shapes)
        if len(args) == 1 and isinstance(args[0], Mapping):
            kwargs = dict(**args[0], **kwargs)
            args = ()
        given = jax.tree.map(_as_array, (args, kwargs))
        signature, arrays = Signature.of(given)
        function, result = compiled(signature)
        return result(function(dict(params), arrays))

    apply.__name__ = type(module).__name__
    return apply, params


def _state_of(module: Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The floating-point tensors by their keys, and the key for each attribute that holds one."""
    import torch

    attributes = dict(
        itertools.chain(
            module.named_parameters(remove_duplicate=False),
            module.named_buffers(remove_duplicate=False),
        )
    )
    for name, x in attributes.items():
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise GfjaxError(
                f"{name} has no values; load the module's weights, or call a lazy module once"
            )
        if type(x.data) is not torch.Tensor or x.layout != torch.strided:
            raise GfjaxError(
                f"{name} is sparse, sharded or quantized already; import the module with "
                "ordinary tensors for its weights"
            )
    held, first = set(map(_memory, attributes.values())), dict[object, str]()
    for key, x in module.state_dict(keep_vars=True).items():
        is_inexact = torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())
        if is_inexact and _memory(x) in held:
            first.setdefault(_memory(x), key)
    keys = {name: first[_memory(x)] for name, x in attributes.items() if _memory(x) in first}
    tensors = {key: attributes[name] for name, key in keys.items()}
    return {key: tensors[key] for key in first.values()}, keys


def _memory(x: Tensor) -> object:
    """Equal for tied tensors."""
    return x.data_ptr() or id(x), x.shape, x.stride(), x.dtype


def _register_mapping(kind: Any) -> None:
    """As a pytree, so that `jit` and `simulate` see a tokenizer's output as the arrays in it."""

    def flatten(mapping: Mapping[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(key), x) for key, x in mapping.items()], tuple(mapping)

    def unflatten(keys: tuple[str, ...], values: Any) -> Any:
        return kind(dict(zip(keys, values, strict=True)))

    with contextlib.suppress(ValueError):  # it is registered already
        jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _check_params(params: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(params, Mapping):
        raise GfjaxError(
            f"the first argument is the dict of parameters, as in apply(params, x); "
            f"got {type(params).__name__}"
        )
    for key in params:
        if key not in shapes:
            raise GfjaxError(
                f"the module has no parameter {key!r}, or it is tied to another; "
                f"did you mean {nearest(key, shapes)}?"
            )
    for key, shape in shapes.items():
        if key not in params:
            raise GfjaxError(f"params lacks {key!r}; start from the dict that from_torch gave")
        if np.shape(params[key]) != shape:
            raise GfjaxError(f"{key} must have the shape {shape}; got {np.shape(params[key])}")


def _as_array(x: object) -> object:
    if isinstance(x, sys.modules["torch"].Tensor):
        return narrowed(to_numpy(x))
    return narrowed(x) if isinstance(x, np.ndarray | np.number | np.bool_) else x
