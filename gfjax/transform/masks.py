"""Follows attention masks. Their stand-in for -Inf must not be rounded: few formats hold it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.transform.values import Kind, Value, is_real
from gfjax.transform.vocabulary import PASS, RESHAPE

_HUGE = 1e4  # the smallest stand-in that is in use is BERT's


def masked_entries(eqn: JaxprEqn, operands: Sequence[Value], results: Sequence[Any]) -> list[Any]:
    """For each result a boolean array, or None if no entry can be masked."""
    name, marks = eqn.primitive.name, [value.masked for value in operands]
    if any(value.kind > Kind.ACTIVATION for value in operands):  # a derivative must stay linear
        return [None] * len(results)
    for i, value in enumerate(operands):
        if value.is_data or not is_real(value.array) or marks[i] is not None:
            continue
        if (
            not isinstance(value.array, jax.core.Tracer)
            and not (np.abs(value.array) >= _HUGE).any()
        ):
            continue
        if name == "select_n" or (name in ("add", "sub") and np.size(value.array) > 1):
            marks[i] = value.array >= _HUGE if (name, i) == ("sub", 1) else value.array <= -_HUGE
        elif name == "mul":  # by a mask of ones and zeros
            marks[i] = (results[0] <= -_HUGE) & (jnp.abs(results[0]) == jnp.abs(value.array))
    if all(mark is None for mark in marks):
        return [None] * len(results)
    if name in ("add", "sub", "mul", "div") or name in PASS:
        found = functools.reduce(lax.bitwise_or, [mark for mark in marks if mark is not None])
        if name in ("max", "min"):
            found &= results[0] <= -_HUGE
        return [jnp.broadcast_to(found, np.shape(result)) for result in results]
    if name == "select_n" or name in RESHAPE:
        shadows = [
            (jnp.zeros_like(v.array, bool) if mark is None else mark)
            if is_real(v.array)
            else v.array
            for v, mark in zip(operands, marks, strict=True)
        ]
        moved = eqn.primitive.bind(*shadows, **eqn.params)
        return list(moved) if eqn.primitive.multiple_results else [moved]
    return [None] * len(results)
