"""The primitive for sums that are no matmul's: cumulative ones, and sums into rows by index.

Each is linear, and its transpose is one of them again, so the adder acts in both passes. Time and
memory grow with the number of terms, however they are shared among the rows.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from gfjax.adders.adder import Adder
from gfjax.adders.scheme import Scheme
from gfjax.linalg.lowering import check_float32
from gfjax.rounding.binding import define, vary_together
from gfjax.rounding.primitives import Cotangents, Dims
from gfjax.rounding.rounder import map_rounders, without_taps


@dataclasses.dataclass(frozen=True)
class _Spec:
    kind: Literal["cumsum", "take", "add"]  # for `add`, the terms follow the totals in one array
    adder: Any = None  # its tree structure. The leaves are operands.
    tangent: bool = False  # forward mode does not model the hardware, so the adder waits
    mapped: int = 0  # how many axes of `vmap` lead every operand


def cumulative_sum(x: Array, axis: int, reverse: bool, adder: Adder) -> Array:
    """Each element is the sum up to it, with the terms in the order of travel."""
    terms = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    sums = jnp.moveaxis(_bind(terms, np.zeros(0, np.int32), adder, _Spec("cumsum")), 0, axis)
    return jnp.flip(sums, axis) if reverse else sums


def take_rows(table: Array, rows: Array, adder: Adder) -> Array:
    """`table[rows]`, with zeros for -1. The adder sums each row's gradient, in index order."""
    taken = _bind(table, rows.ravel(), adder, _Spec("take"))
    return taken.reshape(rows.shape + table.shape[1:])


def add_rows(totals: Array, rows: Array, terms: Array, adder: Adder) -> Array:
    """`totals.at[rows].add(terms)`, in index order. A term for row -1 is dropped."""
    terms = terms.reshape(rows.size, *totals.shape[1:])
    return _bind(jnp.concatenate([totals, terms]), rows.ravel(), adder, _Spec("add"))


def _bind(x: Array, rows: Array | np.ndarray, adder: Adder, spec: _Spec) -> Array:
    leaves, structure = jax.tree.flatten(without_taps(adder))
    spec = dataclasses.replace(spec, adder=structure)
    return sum_p.bind(*vary_together(x, rows, *leaves), spec=spec)


def _lower(x: Array, rows: Array, *leaves: Array, spec: _Spec) -> Array:
    if spec.mapped:
        one = dataclasses.replace(spec, mapped=spec.mapped - 1)
        return jax.vmap(functools.partial(_lower, spec=one))(x, rows, *leaves)
    if spec.kind == "take":
        return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    adder = spec.adder.unflatten(leaves)
    function = functools.partial(_cumsum if spec.kind == "cumsum" else _add, x, rows, adder)
    if spec.tangent or not x.size:
        return function(None)
    check_float32(x)
    return lax.switch(adder.choice, [functools.partial(function, s) for s in adder.resolved()])


def _cumsum(x: Array, rows: Array, adder: Adder, scheme: Scheme | None) -> Array:
    if scheme is None:
        return lax.cumsum(x, 0)
    return scheme.running_totals(x, jnp.arange(len(x)), jnp.zeros_like(x), adder.registers)


def _add(x: Array, rows: Array, adder: Adder, scheme: Scheme | None) -> Array:
    """Sorts each row's terms together, takes their running sums, and keeps each row's last."""
    totals, terms = jnp.split(x, [len(x) - len(rows)])
    if scheme is None or not (len(rows) and len(totals)):
        return totals.at[rows].add(terms, mode="drop", wrap_negative_indices=False)
    order, numbers = jnp.argsort(rows, stable=True), jnp.arange(len(rows))
    rows = rows[order]
    is_first = (numbers == 0) | (rows != jnp.roll(rows, 1))
    places = numbers - lax.cummax(jnp.where(is_first, numbers, 0))
    sums = scheme.running_totals(terms[order], places, totals[rows], adder.registers)
    last = jnp.where(jnp.roll(is_first, -1), rows, -1)
    return totals.at[last].set(sums, mode="drop", wrap_negative_indices=False)


def _abstract(x: ShapedArray, rows: ShapedArray, *leaves: ShapedArray, spec: _Spec) -> ShapedArray:
    shape, count = list(x.shape), rows.shape[-1]
    shape[spec.mapped] = count if spec.kind == "take" else shape[spec.mapped] - count
    return x.update(shape=tuple(shape), weak_type=False)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, spec: _Spec
) -> tuple[Array, Array]:
    tangent, linear = ad.instantiate_zeros(tangents[0]), dataclasses.replace(spec, tangent=True)
    return sum_p.bind(*primals, spec=spec), sum_p.bind(tangent, *primals[1:], spec=linear)


def _transpose(g: Array, x: Any, rows: Array, *leaves: Array, spec: _Spec) -> Cotangents:
    others: Cotangents = [None] * (1 + len(leaves))
    if type(g) is ad.Zero:
        return [None, *others]
    axis, adder = spec.mapped, map_rounders(lambda r: r.fork(8), spec.adder.unflatten(leaves))
    if spec.kind == "cumsum":
        back = jnp.flip(_bind(jnp.flip(g, axis), rows, adder, _Spec("cumsum", mapped=axis)), axis)
    elif spec.kind == "take":
        both = jnp.concatenate([jnp.zeros(x.aval.shape, g.dtype), g], axis)
        back = _bind(both, rows, adder, _Spec("add", mapped=axis))
    else:
        back = jnp.concatenate([g, _bind(g, rows, adder, _Spec("take", mapped=axis))], axis)
    return [back, *others]


def _batch(
    axis: Any, operands: Sequence[Array], dims: Dims, *, spec: _Spec
) -> tuple[Array, int | None]:
    (x, rows, *leaves), (x_dim, rows_dim, *leaf_dims) = operands, dims
    if all(dim is None for dim in dims):
        return sum_p.bind(*operands, spec=spec), None
    if all(dim is None for dim in leaf_dims):
        if rows_dim is None:  # the examples make each row longer
            assert x_dim is not None
            return sum_p.bind(jnp.moveaxis(x, x_dim, -1), rows, *leaves, spec=spec), x.ndim - 1
        if x_dim is None and spec.kind == "take":  # they share the table, and its gradient's sums
            rows = jnp.moveaxis(rows, rows_dim, -2)
            taken = sum_p.bind(x, lax.collapse(rows, spec.mapped), *leaves, spec=spec)
            return taken.reshape(rows.shape + x.shape[spec.mapped + 1 :]), spec.mapped
    apart = [
        batching.bdim_at_front(each, dim, axis.size, axis.explicit_mesh_axis)
        for each, dim in zip(operands, dims, strict=True)
    ]
    spec = dataclasses.replace(spec, mapped=spec.mapped + 1)
    return sum_p.bind(*vary_together(*apart), spec=spec), 0


sum_p = define("gfjax_sum", _lower, ("spec",))
sum_p.def_abstract_eval(_abstract)
ad.primitive_jvps[sum_p] = _jvp
ad.primitive_transposes[sum_p] = _transpose
batching.fancy_primitive_batchers[sum_p] = _batch
