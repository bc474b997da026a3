"""Which row of `gfjax chips` a device's own matmul follows, told from its results alone."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.adders.chips import CHIPS
from gfjax.formats import get_format
from gfjax.testing.data import random_on_grid
from gfjax.testing.reference import differ, dot_exact

Multiply = Callable[[np.ndarray, np.ndarray, str], ArrayLike]  # of x, w and their format
_DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
FORMATS = tuple(_DTYPES)
_SIDE = 128  # large enough that a compiler takes the matrix units
_TERMS = 64  # two of the longest chunks, and too few for a library to split the sum


def on_device(x: np.ndarray, w: np.ndarray, format: str) -> jax.Array:
    """The device's own low-precision matmul, with float32 results."""
    left, right = (jnp.asarray(each.astype(jnp.dtype(_DTYPES[format]))) for each in (x, w))
    # HIGH is TF32. For FP8, the default lets the unit keep its own total for the whole sum.
    precision = lax.Precision.HIGH if format == "tf32" else lax.Precision.DEFAULT
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.cache
def telling_operands(format: str) -> tuple[np.ndarray, np.ndarray]:
    """Matrices whose product's diagonal changes with the chunk, the alignment and the total.

    Their terms spread over many binades, so that most are cut, and a cut depends on which other
    terms share the chunk. Half of the sums have one sign, so that the total soon leads.
    """
    elements = get_format(format)
    x, w = (random_on_grid((_SIDE, _TERMS), format, scale=1, seed=seed) for seed in (0, 1))
    reach = min(elements.as_float.max_exponent - 1, 10)
    steps = np.random.PCG64(0).random_raw((2, _SIDE, _TERMS)) % np.uint64(reach + 1)
    x, w = ((each * 2.0**step).astype(np.float32) for each, step in zip((x, w), steps, strict=True))
    x[::2], w[::2] = np.abs(x[::2]), np.abs(w[::2])
    return x, w.T


@functools.cache
def _diagonal(format: str, chip: str, taken_as: str) -> np.ndarray:
    x, w = telling_operands(format)
    pairs = zip(x.tolist(), w.T.tolist(), strict=True)
    return np.array([dot_exact(a, b, chip, formats=taken_as) for a, b in pairs], np.float32)


def matching_adders(format: str, multiply: Multiply = on_device) -> list[str]:
    """The chips whose results for these operands are all the device's, bit for bit.

    A compiler may widen FP8 operands to 16 bits, and the name then says so.
    """
    actual = np.diagonal(np.asarray(multiply(*telling_operands(format), format)))
    for taken_as in (format, "fp16") if get_format(format).bits == 8 else (format,):
        chips = [row.chip for row in CHIPS if taken_as in row.operands]
        if found := [c for c in chips if not differ(actual, _diagonal(format, c, taken_as)).any()]:
            return [chip if taken_as == format else f"{chip} in {taken_as}" for chip in found]
    return []
