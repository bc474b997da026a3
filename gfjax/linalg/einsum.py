"""`matmul` and `einsum`: subscripts and broadcasting, turned into the matmul primitive."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.linalg.dot import dot, dot_from
from gfjax.linalg.spec import Dot, DotRounders, Labels
from gfjax.policy import PrecisionLike, Rounders
from gfjax.policy.evidence import matmul_roles
from gfjax.policy.rounders import for_one_call
from gfjax.rounding.primitives import round_both
from gfjax.rounding.quantize import as_floats


def matmul(
    x: ArrayLike,
    w: ArrayLike,
    precision: PrecisionLike | None,
    key: jax.Array | None = None,
    *,
    initial: ArrayLike | None = None,
) -> jax.Array:
    """`jnp.matmul(x, w)` as hardware with this precision computes it.

    x takes the `activations` role, w `weights` and the result `outputs`. The two backward
    matmuls round their own operands, the cotangent with `gradients`. Each matmul's scale
    blocks run along its own summed axes. Without an `accumulator`, products and sums are float32
    on every device.

    Args:
        x: The left operand, of shape [..., rows, summed], or a vector.
        w: The right operand, of shape [..., summed, columns], or a vector.
        precision: A `Precision`, a bare format, or None for float32.
        key: A `jax.random` key, which stochastic rounding needs.
        initial: What the total starts at, in place of zero. It broadcasts to the result, and is
            not rounded beforehand. Its gradient is the result's cotangent.

    >>> x, w = jnp.array([[1.1, 2.2]]), jnp.array([[3.3], [4.4]])
    >>> gf.matmul(x, w, gf.Precision(matmul="e4m3")).tolist()  # 1.125 · 3.25 + 2.25 · 4.5
    [[13.78125]]
    >>> gf.matmul(x, w, gf.Precision(matmul="e4m3", accumulator="h100"), initial=4096.0).tolist()
    [[4109.5]]
    """
    if np.ndim(x) == 0 or np.ndim(w) == 0:
        raise GfjaxError("matmul needs operands with at least one axis; use * for a scalar")
    rows = "i" if np.ndim(x) > 1 else ""
    columns = "k" if np.ndim(w) > 1 else ""
    if np.shape(x)[-1] != np.shape(w)[-1 - len(columns)]:
        raise GfjaxError(
            f"cannot multiply shapes {np.shape(x)} and {np.shape(w)}: the summed axes differ"
        )
    subscripts = f"...{rows}j,...j{columns}->...{rows}{columns}"
    return einsum(subscripts, x, w, precision, key, initial=initial)


def einsum(
    subscripts: str,
    x: ArrayLike,
    w: ArrayLike,
    precision: PrecisionLike | None,
    key: jax.Array | None = None,
    *,
    initial: ArrayLike | None = None,
) -> jax.Array:
    """`jnp.einsum(subscripts, x, w)`, rounded as in `matmul`.

    Args:
        subscripts: NumPy's notation for two operands, with no letter twice in one of them.
        x: The operand that takes the `activations` role.
        w: The operand that takes the `weights` role.
        precision, key, initial: As for `matmul`.

    >>> gf.einsum("btd,df->btf", jnp.ones((2, 3, 4)), jnp.ones((4, 5)), "gf16").shape
    (2, 3, 5)
    """
    rounders = for_one_call(precision, key, matmul_roles("activations", "weights"))
    return round_both(contract(subscripts, x, w, rounders, initial=initial), rounders.outputs)


def contract(
    subscripts: str,
    x: ArrayLike,
    w: ArrayLike,
    rounders: Rounders,
    initial: ArrayLike | None = None,
) -> jax.Array:
    """The product with rounded operands. Its result is not rounded."""
    lhs, rhs = as_floats(x, rounders.activations), as_floats(w, rounders.weights)
    dtype = np.promote_types(lhs.dtype, rhs.dtype)
    left, right, out = _parse(subscripts, lhs.ndim, rhs.ndim)
    sizes: dict[int, int] = {}
    for label, size in zip(left + right, lhs.shape + rhs.shape, strict=True):
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            raise GfjaxError(
                f"shapes {lhs.shape} and {rhs.shape} do not fit {subscripts!r}: "
                f"one axis has both {sizes[label]} and {size} elements"
            )
    summed = [label for label in sizes if label not in out]
    lhs, left = _fit(lhs.astype(dtype), left, sizes, summed)
    rhs, right = _fit(rhs.astype(dtype), right, sizes, summed)
    spec = Dot(left, right, out)
    if rounders.smooth:
        lhs, rhs = rounders.smooth.operands(lhs, spec.axes(0).along, rhs, spec.axes(1).along)
    if initial is not None:
        start = jnp.asarray(initial, dtype) if isinstance(initial, int | float) else initial
        return dot_from(as_floats(start), lhs, rhs, DotRounders.of(rounders), spec)
    return dot(lhs, rhs, DotRounders.of(rounders), spec)


def _fit(
    x: jax.Array, labels: Labels, sizes: dict[int, int], summed: list[int]
) -> tuple[jax.Array, Labels]:
    """Drops the axes that broadcast, and adds any summed axis that x lacks."""
    stretched = [axis for axis, label in enumerate(labels) if x.shape[axis] != sizes[label]]
    kept = tuple(label for axis, label in enumerate(labels) if axis not in stretched)
    missing = tuple(label for label in summed if label not in kept)
    return lax.broadcast(lax.squeeze(x, stretched), [sizes[a] for a in missing]), missing + kept


def _parse(subscripts: str, lhs_rank: int, rhs_rank: int) -> tuple[Labels, Labels, Labels]:
    """Labels are the letters' code points, and small numbers for the axes of an ellipsis."""
    term = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
    match = re.fullmatch(f"{term},{term}(?:->{term})?", subscripts.replace(" ", ""))
    if not match:
        raise GfjaxError(f"expected subscripts for two operands, as in 'ij,jk->ik': {subscripts!r}")

    def expand(text: str, extra: int) -> Labels:
        before, dots, after = text.partition("...")
        if len(set(before + after)) < len(before + after):
            raise GfjaxError(f"{text!r} repeats a letter; take the diagonal first")
        return (*map(ord, before), *range(extra if dots else 0, 0, -1), *map(ord, after))

    operands, widest = [], 0
    for text, rank in ((match[1], lhs_rank), (match[2], rhs_rank)):
        extra = rank - len(text.replace("...", ""))
        if extra < 0 or (extra and "..." not in text):
            raise GfjaxError(f"{text!r} in {subscripts!r} does not fit an array of {rank} axes")
        operands.append(expand(text, extra))
        widest = max(widest, extra)
    letters = (match[1] + match[2]).replace(".", "")
    once = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    result = "..." + once if match[3] is None else match[3]
    if strange := set(result) - set(letters) - {"."}:
        raise GfjaxError(f"{min(strange)!r} in the result of {subscripts!r} is in no operand")
    return operands[0], operands[1], expand(result, widest)
