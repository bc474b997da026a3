"""The table of operators, and what each is told about the result that PyTorch expects."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.pytorch.tensors import Node, narrowed

Function = TypeVar("Function", bound=Callable[..., Any])
Operand = jax.Array | bool | int | float | complex
Ints = list[int]
OPERATORS: dict[str, Callable[..., Any]] = {}


class Result(NamedTuple):
    """Of an operator with several results, the shape and the type are the first one's."""

    shape: tuple[int, ...]
    dtype: np.dtype
    node: Node
    dtype_for: Callable[[Any], np.dtype]  # the type that stands for one of PyTorch's

    def cast(self, x: Operand) -> jax.Array:
        return cast(x, self.dtype)

    def uses(self, index: int) -> bool:
        """Whether the graph goes on to use this one of the results."""
        return any(user.args[1] == index and user.users for user in self.node.users)

    def example(self, index: int) -> Any:
        """An argument as PyTorch traced it, with its type and strides."""
        argument = self.node.args[index]
        return argument.meta["val"] if hasattr(argument, "meta") else argument


def cast(x: Operand, dtype: np.dtype) -> jax.Array:
    if not isinstance(x, jax.Array):
        return jnp.asarray(narrowed(x, dtype))
    if jnp.iscomplexobj(x) and jnp.issubdtype(dtype, jnp.floating):
        x = x.real
    return x.astype(dtype)


def aten(names: str) -> Callable[[Function], Function]:
    """Enters a function under names such as `add`, for all its overloads, or `max.dim`.

    It gets every argument of the schema, defaults included, but for `dtype`, `device` and the like.
    """

    def enter(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return enter
