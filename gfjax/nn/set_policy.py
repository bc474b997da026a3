"""`set_policy`: gives each layer of a model its precision."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.nn.base import Layer, PrecisionState
from gfjax.policy import Plan, PolicyLike, Rounders, as_policy
from gfjax.rounding.rounder import with_key


def set_policy(
    model: nnx.Module, policy: PolicyLike | None, *, time: Any = 0.0, key: jax.Array | None = None
) -> None:
    """Gives each `gf.nn` layer in a model the precision that a policy names for it.

    Formats are data, so a jitted step is not compiled again when only they change.

    Args:
        model: Any NNX module. It is changed in place.
        policy: A `Policy`, a `Precision` or a bare format. None takes all rounding out again.
        time: step / steps. It may be traced.
        key: For stochastic rounding; it may be traced. Pass a fresh one at each step.

    >>> model = gf.models.Transformer(vocab=9, layers=5, width=8, heads=2, context=4,
    ...                               rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(model, gf.Policy.golden())
    >>> model(jnp.zeros((1, 4), int)).shape
    (1, 4, 9)
    """
    layers = layers_of(model)
    if policy is None:
        for layer in layers.values():
            layer.rounding = None
        return
    _check_reach(model, layers)
    rounders = Plan.of(as_policy(policy), list(layers)).rounders(time)
    install(layers, with_key(rounders, key))


def layers_of(model: nnx.Module) -> dict[str, Layer]:
    """A model's layers by dotted path, in the order in which they were built."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"expected a Flax NNX module, not {type(model).__name__}")
    found = [(dotted(path), m) for path, m in nnx.iter_modules(model) if isinstance(m, Layer)]
    return dict(sorted(found, key=lambda item: item[1]._birth.tick))


def install(layers: Mapping[str, Layer], rounders: Mapping[str, Rounders]) -> None:
    for path, layer in layers.items():
        layer.rounding = PrecisionState(rounders[path])


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _check_reach(model: nnx.Module, layers: Mapping[str, Layer]) -> None:
    """Nothing may compute in another precision than the policy says without the user knowing."""
    if not layers:
        raise GfjaxError(
            f"{type(model).__name__} has no gf.nn layers, so a policy would change nothing; "
            "build it from gf.nn.Linear and the others"
        )
    for path, layer in layers.items():
        dtype = getattr(layer, "dtype", None)
        if dtype is not None and jnp.dtype(dtype).itemsize < 4:
            raise GfjaxError(
                f"layer {path or type(layer).__name__!r} computes in {jnp.dtype(dtype).name}, "
                "which would round on top of the policy; build it with dtype=jnp.float32"
            )
    foreign = [
        dotted(path) or type(module).__name__
        for path, module in nnx.iter_modules(model)
        if not isinstance(module, Layer)
        and any(isinstance(value, nnx.Param) for value in vars(module).values())
    ]
    if foreign:
        warnings.warn(
            f"the policy does not reach {', '.join(foreign)}: only gf.nn layers are rounded",
            stacklevel=3,
        )
