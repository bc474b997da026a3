"""PyTorch's tensors and types, as NumPy's and JAX's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.errors import GfjaxError

Tensor = Any  # PyTorch is optional, so its types have no names here
Module = Any
Node = Any


def numpy_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise GfjaxError(f"JAX has no type like {dtype}; convert such tensors to float32")
    return np.dtype(getattr(jnp, name))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy, aligned so that JAX can take its memory over on a CPU."""
    import torch

    dtype = numpy_dtype(tensor.dtype)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def narrowed(x: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """In one of JAX's types, which by default have 32 bits. No integer may lose its value."""
    x = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype)
    with np.errstate(over="ignore"):
        result = x.astype(dtype, copy=False)
    if dtype == np.int32 and x.dtype == np.int64 and (result != x).any():
        raise GfjaxError(
            f"the integer {x[result != x].flat[0]} needs more than JAX's 32 bits; "
            "call jax.config.update('jax_enable_x64', True) first"
        )
    return result
