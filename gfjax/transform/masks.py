"""Follows attention masks through elementwise operations.

Few formats hold the huge negative number that a mask puts in place of -Inf. So a masked entry that
would overflow keeps its value.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gfjax.transform.jaxprs import is_real
from gfjax.transform.primitives import PASS, RESHAPE
from gfjax.transform.values import Arrays, Kind, Value

MASK_SIZE = 1e4  # the least magnitude that is in use for a masked entry, which is BERT's
_SURE_SIZE = 1e9  # from here on, an entry is masked whatever lies beside it


def with_mask_marked(value: Value) -> Value:
    """For an argument that is added to something. Only its values can tell that it is a mask."""
    x = value.array
    if not is_real(x) or (value.kind == Kind.WEIGHT and np.ndim(x) < 2):  # that is a bias
        return value
    xp = jnp if isinstance(x, jax.core.Tracer) else np
    x = xp.asarray(x, np.float32)
    is_mask = (x == 0).any() & ((x == 0) | (x <= -MASK_SIZE)).all()
    masked = x <= -xp.where(is_mask, MASK_SIZE, _SURE_SIZE)
    return Value(value.array, value.origin, masked) if xp is jnp or masked.any() else value


def sparing(masked: jax.Array, x: jax.Array, rounded: jax.Array) -> jax.Array:
    """The rounded x, but for masked entries that the format cannot hold."""
    is_held = jnp.isfinite(x) & (jnp.abs(rounded - x) <= jnp.abs(x) / 2)
    return jnp.where(masked & ~is_held, x, rounded)


def masked_entries(
    eqn: JaxprEqn, operands: Sequence[Value], results: Arrays
) -> Sequence[jax.Array | None]:
    """For each result a boolean array, or None if no entry can be masked."""
    name, marks = eqn.primitive.name, [value.masked for value in operands]
    is_linear = any(value.kind > Kind.ACTIVATION for value in operands)  # a derivative must stay so
    if is_linear or not all(map(is_real, results)):
        return [None] * len(results)
    for i, value in enumerate(operands):
        x = value.array
        if value.is_data or not is_real(x) or marks[i] is not None:
            continue
        if not isinstance(x, jax.core.Tracer) and not (np.abs(x) >= MASK_SIZE).any():
            continue
        if name == "select_n" or (name in ("add", "sub") and np.size(x) > 1):
            marks[i] = x >= MASK_SIZE if (name, i) == ("sub", 1) else x <= -MASK_SIZE
        elif name == "mul":  # by a mask of ones and zeros
            marks[i] = (results[0] <= -MASK_SIZE) & (jnp.abs(results[0]) == jnp.abs(x))
    if all(mark is None for mark in marks):
        return [None] * len(results)
    if name in ("add", "sub", "mul", "div") or name in PASS:
        found = functools.reduce(jnp.logical_or, [mark for mark in marks if mark is not None])
        if name in ("max", "min"):
            found = found & (results[0] <= -MASK_SIZE)
        return [jnp.broadcast_to(found, np.shape(result)) for result in results]
    if name == "select_n" or name in RESHAPE:  # the same operation moves the marks
        moved = eqn.primitive.bind(*map(_mark_or_index, operands, marks), **eqn.params)
        return list(moved) if eqn.primitive.multiple_results else [moved]
    return [None] * len(results)


def _mark_or_index(value: Value, mark: jax.Array | None) -> jax.Array:
    if not is_real(value.array):
        return value.array
    return jnp.zeros_like(value.array, bool) if mark is None else mark
