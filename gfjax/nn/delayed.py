"""Delayed scaling: each operand's scale comes from the largest magnitudes of earlier steps."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import fp32_max_grad
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.policy import Precision, Rounders
from gfjax.policy.paths import dotted
from gfjax.policy.precision import OPERANDS
from gfjax.rounding.bits import SIGN, to_bits, to_float
from gfjax.rounding.rounder import Tap
from gfjax.rounding.scaling import largest_magnitude

# For each operand: the amax in force, then the history, newest first. A stack of layers has a row
# for each, and fills those that are shorter with UNUSED. While the history is empty, the amax in
# force is +0 before the first training step and -0 after it.
History = dict[str, jax.Array]
UNUSED = -1.0
Amaxes = dict[tuple[str, str], jax.Array]  # by layer and operand
_RECORDING: ContextVar[tuple[object, Amaxes]] = ContextVar("recording")  # a trace, and its amaxes
Result = TypeVar("Result")


class AmaxHistory(nnx.Variable):
    """The variable type that holds a layer's history for delayed scaling.

    The history holds each operand's largest magnitude (amax) in recent steps, and the largest of
    those sets the next step's scale. `set_policy` creates it and `value_and_grad` updates it, so
    there is no need to build one. Save it with the parameters.

    >>> layer = gf.nn.Linear(2, 2, rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(layer, gf.Quantizer("e4m3", scale="delayed"))
    >>> list(nnx.state(layer, gf.nn.AmaxHistory))
    ['history']
    """


class Sinks(nnx.Variable):
    """Dummy inputs, there only during `value_and_grad`, whose gradients are the step's amaxes.

    Their metadata names the layer, as `path`.
    """


def _record(sinks: Sinks, operand: str, amax: jax.Array) -> None:
    """Keeps a forward amax, which a sink misses where no cotangent comes back.

    It keeps none from inside a further transformation, such as a scan, which no value can leave.
    """
    trace, amaxes = _RECORDING.get((None, {}))
    path = sinks.get_metadata().get("path")
    if path is not None and trace and trace == get_opaque_trace_state(convention="nnx"):
        amaxes[path, operand] = jnp.maximum(amaxes.get((path, operand), amax), amax)


def empty_history(phases: Sequence[Precision], right: str) -> History:
    """For a layer with these precisions over time, whose right operand takes this role."""
    history = {}
    for operand in OPERANDS:
        quantizers = [getattr(p, right if operand == "weights" else operand) for p in phases]
        if length := max((q and q.scale and q.scale.history) or 0 for q in quantizers):
            history[operand] = jnp.zeros(1 + length, jnp.float32)
    return history


def as_maxima(zeros: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Sinks of Flax's type whose cotangents combine by maximum, where float32's would add.

    That type cannot be sliced, so a stack's sinks stay as they are until a block has its own.
    """
    return jax.tree.map(
        lambda x: x if x.ndim else lax.convert_element_type(x, fp32_max_grad), zeros
    )


def with_history(
    rounders: Rounders, history: History, sinks: Sinks | None, x: ArrayLike, y: ArrayLike
) -> Rounders:
    """The rounders for x · y, with their scales set by the history, and tapped for new amaxes.

    Where its history is empty, x or y takes its own amax, except in the first training step.
    """
    forward, changed = {"activations": x, "weights": y}, {}
    for operand, row in history.items():
        if not ((rounder := getattr(rounders, operand)) and rounder.history):
            continue
        amax = jnp.abs(row[0])
        if operand in forward:
            own = _largest(lax.stop_gradient(jnp.asarray(forward[operand])))
            if sinks is not None:
                _record(sinks, operand, own)
            amax = jnp.where(amax == 0 if sinks is None else jnp.signbit(row[0]), own, amax)
        sink = jnp.zeros(()) if sinks is None else sinks.get_value()[operand]
        tap = Tap(sink, sink, _refuse if sinks is None else _amax)
        changed[operand] = dataclasses.replace(rounder.with_amax(amax), tap=rounder.tap or tap)
    return rounders._replace(**changed)


def push_amax(row: jax.Array, amax: jax.Array) -> jax.Array:
    """The history one step later. It stands still for an amax of zero, which an idle layer has.

    While it holds Inf or NaN the old scale is kept, so neither may be its first entry.
    """
    if row.ndim > 1:
        return jax.vmap(push_amax)(row, amax)
    unused, empty = row[1:] == UNUSED, row[0] == 0
    still = (amax <= 0) | (empty & ~jnp.isfinite(amax))
    window = jnp.where(unused | still, row[1:], jnp.concatenate([amax[None], row[1:-1]]))
    top = to_float(largest_magnitude(to_bits(jnp.where(unused, 0, window))))
    old = to_float(jnp.where(empty, SIGN, to_bits(row[0])))
    in_force = jnp.where(jnp.isfinite(top) & (top > 0), top, old)
    return jnp.concatenate([in_force[None], window])


@jax.custom_batching.custom_vmap
def _largest(x: jax.Array) -> jax.Array:
    return to_float(largest_magnitude(to_bits(x.astype(jnp.float32))))


# The examples of a `vmap` share one history.
_largest.def_vmap(lambda size, batched, x: (_largest(x), False))


def _amax(x: jax.Array, rounder: object, axes: object) -> jax.Array:
    return _largest(x)


def _refuse(x: jax.Array, rounder: object, axes: object) -> jax.Array:
    raise GfjaxError(
        "this model has delayed scaling, whose history only gf.nn.value_and_grad updates; "
        "use it in place of nnx.grad or jax.grad"
    )


def value_and_grad(
    function: Callable[..., Result], *, has_aux: bool = False
) -> Callable[..., tuple[Result, nnx.State]]:
    """`nnx.value_and_grad` for a function whose first argument is the model.

    It also records each delayed operand's largest magnitude, forward and backward. Where a layer
    is used several times, the largest of them counts. Call it inside a jitted step: with delayed
    scaling, each call outside one is compiled anew.

    Args:
        function: Takes the model and any other arguments, and returns the loss.
        has_aux: Whether it returns (loss, anything else) instead.

    Returns:
        A function of the same arguments that returns (the result, the parameters' gradients).

    >>> layer = gf.nn.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(layer, gf.Quantizer("e4m3", scale="delayed"))
    >>> loss, grads = gf.nn.value_and_grad(lambda m, x: m(x).sum())(layer, jnp.array([3.0, -7.0]))
    >>> float(layer.history["activations"][0])
    7.0
    """

    @functools.wraps(function)
    def differentiated(model: nnx.Module, *args: object, **kwargs: object) -> Any:
        if not _delayed(model):
            plain = nnx.value_and_grad(lambda m, a, k: function(m, *a, **k), has_aux=has_aux)
            return plain(model, args, kwargs)
        # Cotangents combine by maximum only under `jit`. Arguments with no state stay outside it.
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_has_state)

        def whole(model: nnx.Module, nodes: dict[int, object]) -> Result:
            merged = [nodes.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, merged)
            return function(model, *args, **kwargs)

        nodes = {i: leaf for i, leaf in enumerate(leaves) if _has_state(leaf)}
        return nnx.jit(functools.partial(_step, whole, has_aux))(model, nodes)

    return differentiated


def _has_state(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _delayed(model: nnx.Module) -> dict[str, Any]:
    """The layers that have a history, by path."""
    return {
        dotted(path): module
        for path, module in nnx.iter_modules(model)
        if isinstance(getattr(module, "history", None), AmaxHistory)
    }


def _step(
    function: Callable[..., Any], has_aux: bool, model: nnx.Module, nodes: object
) -> tuple[Any, nnx.State]:
    def watched(
        model: nnx.Module, zeros: dict[str, dict[str, jax.Array]], nodes: object
    ) -> tuple[jax.Array, tuple[object, Amaxes]]:
        layers = _delayed(model)
        for path, sinks in zeros.items():
            layers[path].sinks = Sinks(as_maxima(sinks), path=path)
        forward: Amaxes = {}
        token = _RECORDING.set((get_opaque_trace_state(convention="nnx"), forward))
        try:
            result = function(model, nodes)
        finally:
            _RECORDING.reset(token)
        for path in zeros:
            layers[path].sinks = None
        loss, aux = result if has_aux else (result, None)
        return loss, (aux, forward)

    histories = {path: layer.history.get_value() for path, layer in _delayed(model).items()}
    zeros = jax.tree.map(lambda rows: jnp.zeros_like(rows[..., 0]), histories)
    differentiated = nnx.value_and_grad(watched, argnums=(0, 1), has_aux=True)
    (loss, (aux, forward)), (grads, amaxes) = differentiated(model, zeros, nodes)
    for (path, name), amax in forward.items():
        amaxes[path][name] = jnp.maximum(amaxes[path][name], amax)
    for path, layer in _delayed(model).items():
        layer.history.set_value(jax.tree.map(push_amax, layer.history.get_value(), amaxes[path]))
    return (loss, aux) if has_aux else loss, grads
