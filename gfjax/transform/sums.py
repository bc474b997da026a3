"""The operations that hold a sum, forward or backward, each rewritten to use an adder."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.adders.adder import Adder
from gfjax.linalg.dot import stretch, sum_over
from gfjax.linalg.indexing import gathered, patches, scattered
from gfjax.linalg.sums import add_rows, cumulative_sum
from gfjax.rounding.binding import however_sharded
from gfjax.transform.jaxprs import by_parts, is_inexact, is_real, shape_of
from gfjax.transform.scope import Scope
from gfjax.transform.values import Arrays, Kind, Origin, Value, arrays

Params = Mapping[str, Any]
_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_BROADCASTING = ("add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "complex")


def is_sum(eqn: JaxprEqn) -> bool:
    """Whether it adds up floating-point terms in the forward pass."""
    name = eqn.primitive.name
    if name not in _FORWARD or not all(is_inexact(var.aval) for var in eqn.outvars):
        return False
    return name not in ("reduce", "reduce_window") or _only_adds(eqn.params["jaxpr"])


def _only_adds(closed: Any) -> bool:
    """Whether a reduction's function adds each operand's two values, and does no more."""
    jaxpr = getattr(closed, "jaxpr", closed)
    added = {eqn.outvars[0]: eqn.invars for eqn in jaxpr.eqns if eqn.primitive.name == "add"}
    count = len(jaxpr.outvars)
    pairs = zip(jaxpr.outvars, jaxpr.invars[:count], jaxpr.invars[count:], strict=True)
    return len(added) == count and all(added.get(y) in ([a, b], [b, a]) for y, a, b in pairs)


def accumulated(scope: Scope, eqn: JaxprEqn, operands: list[Value], adder: Adder) -> Arrays | None:
    """The equation's results, or None if it sums nothing in either pass."""
    name, given = eqn.primitive.name, arrays(operands)
    own = scope.own_noise(adder, -1)
    if is_sum(eqn):
        rule, count = _FORWARD[name], len(eqn.outvars)  # a reduction may take several arrays
        return [_apply(rule, eqn, i, own, given[i::count]) for i in range(count)]
    if repeats(eqn, [value.origin for value in operands]):
        return [_apply(_BACKWARD[name], eqn, 0, own, given)]
    return None


def stretched(scope: Scope, eqn: JaxprEqn, operands: list[Value], adder: Adder) -> Arrays:
    """The operands, with any broadcast that the equation implies made through the adder."""
    if eqn.primitive.name not in _BROADCASTING:
        return arrays(operands)
    shape = shape_of(eqn.outvars[0])

    def whole(i: int, x: jax.Array) -> jax.Array:
        if np.shape(x) == shape:
            return x
        return by_parts(lambda part: stretch(part, shape, scope.own_noise(adder, -1 - i)), x)

    return [whole(i, v.array) if v.is_data else v.array for i, v in enumerate(operands)]


def _apply(
    rule: Callable[..., jax.Array], eqn: JaxprEqn, result: int, adder: Adder, given: Arrays
) -> jax.Array:
    def function(adder: Adder, *operands: jax.Array) -> jax.Array:
        return by_parts(functools.partial(rule, eqn.params, adder), *operands)

    if eqn.primitive.name in ("reduce_sum", "broadcast_in_dim"):  # `dot` knows its sharding
        return function(adder, *given)
    return however_sharded(function, eqn.outvars[result].aval.sharding)(adder, *given)  # type: ignore[attr-defined]


def repeats(eqn: JaxprEqn, origins: Sequence[Origin]) -> bool:
    """Whether an element may be used twice, so that its gradient is a sum."""
    name, params = eqn.primitive.name, eqn.params
    if name not in _BACKWARD or origins[0].kind <= Kind.POSITION:
        return False
    if not is_inexact(eqn.outvars[0].aval):
        return False
    if name == "gather":
        return not params["unique_indices"]
    if name == "dynamic_slice":  # one row of a table, which a `vmap` outside makes a gather
        by_data = any(index.kind > Kind.CONSTANT for index in origins[1:])
        return by_data and origins[0].kind == Kind.WEIGHT
    if name in ("reduce_window_max", "reduce_window_min"):
        spans = np.subtract(params["window_dimensions"], 1) * params["window_dilation"]
        return is_real(eqn.outvars[0].aval) and bool((spans >= params["window_strides"]).any())
    return True


def _sum_from(start: jax.Array, x: jax.Array, axes: Sequence[int], adder: Adder) -> jax.Array:
    terms = jnp.moveaxis(x, sorted(axes), range(len(axes)))
    rows = jnp.zeros(terms.shape[: len(axes)], jnp.int32)
    return add_rows(jnp.full((1, *terms.shape[len(axes) :]), start), rows, terms, adder)[0]


def _windows(params: Params, adder: Adder, x: jax.Array, fill: float = 0) -> jax.Array:
    return patches(x, *(params[key] for key in _WINDOW), adder, fill)  # type: ignore[call-arg]


def _pool(params: Params, adder: Adder, x: jax.Array, *start: jax.Array) -> jax.Array:
    terms = _windows(params, adder, x)
    if start:
        return _sum_from(start[0], terms, [x.ndim], adder)
    return sum_over(terms, [x.ndim], adder)


def _extreme(sign: int, params: Params, adder: Adder, x: jax.Array) -> jax.Array:
    """The first largest element of each window takes the gradient, as in XLA."""
    terms = _windows(params, adder, x, -sign * np.inf)
    chosen = jnp.argmax(sign * lax.stop_gradient(terms), -1, keepdims=True)
    return jnp.take_along_axis(terms, chosen, -1)[..., 0]


def _gather_of(
    shape: Sequence[int],
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    mode: lax.GatherScatterMode,
) -> tuple[Callable[[jax.Array], jax.Array], dict[int, int]]:
    """A gather as `indexing` takes it."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = zip((a for a in range(len(shape)) if a not in dropped), numbers.offset_dims, strict=True)
    whole = {a: b for a, b in kept if sizes[a] == shape[a] and a not in numbers.start_index_map}
    sizes = [1 if axis in whole else n for axis, n in enumerate(sizes)]
    return lambda x: lax.gather(x, indices, numbers, sizes, mode=mode, fill_value=-1), whole


def _gather(params: Params, adder: Adder, x: jax.Array, indices: jax.Array) -> jax.Array:
    how = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    fill = np.real(params["fill_value"] or 0)
    return gathered(x, *_gather_of(x.shape, indices, *how), adder, fill)


def _slice(params: Params, adder: Adder, x: jax.Array, *starts: jax.Array) -> jax.Array:
    whole = {axis: axis for axis, n in enumerate(params["slice_sizes"]) if n == x.shape[axis]}
    sizes = [1 if axis in whole else n for axis, n in enumerate(params["slice_sizes"])]
    return gathered(x, lambda numbers: lax.dynamic_slice(numbers, starts, sizes), whole, adder)


def _scatter(
    sign: int, params: Params, adder: Adder, x: jax.Array, indices: jax.Array, terms: jax.Array
) -> jax.Array:
    """Each term goes where the transposed gather would read."""
    own = params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(*own)
    lengths = (terms.shape[axis] for axis in own.update_window_dims)
    dropped = (*own.inserted_window_dims, *own.operand_batching_dims)
    sizes = [1 if axis in dropped else next(lengths) for axis in range(x.ndim)]
    modes = lax.GatherScatterMode
    mode = modes.CLIP if params["mode"] == modes.CLIP else modes.FILL_OR_DROP
    terms = terms if sign > 0 else -terms  # a multiplication would flush subnormal numbers
    return scattered(x, terms, *_gather_of(x.shape, indices, numbers, sizes, mode), adder)


def _broadcast(params: Params, adder: Adder, x: jax.Array) -> jax.Array:
    shape = params["shape"]
    new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return stretch(lax.expand_dims(x, new), shape, adder)


def _tile(params: Params, adder: Adder, x: jax.Array) -> jax.Array:
    pairs = list(zip(params["reps"], x.shape, strict=True))
    copies = stretch(lax.expand_dims(x, range(0, 2 * x.ndim, 2)), sum(pairs, ()), adder)
    return copies.reshape([count * length for count, length in pairs])


_FORWARD: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": lambda params, adder, x: sum_over(x, params["axes"], adder),
    "reduce": lambda params, adder, x, start: _sum_from(start, x, params["dimensions"], adder),
    "cumsum": lambda params, adder, x: cumulative_sum(x, params["axis"], params["reverse"], adder),
    "reduce_window_sum": _pool,
    "reduce_window": _pool,
    "scatter-add": functools.partial(_scatter, 1),
    "scatter-sub": functools.partial(_scatter, -1),
}
# These repeat elements, so their gradients are sums.
_BACKWARD: dict[str, Callable[..., jax.Array]] = {
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "gather": _gather,
    "dynamic_slice": _slice,
    "reduce_window_max": functools.partial(_extreme, 1),
    "reduce_window_min": functools.partial(_extreme, -1),
}
