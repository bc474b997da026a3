"""A regression is trained on standardised targets. Here its results get the targets' own units."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from gfjax.data.dataset import Moments


def weighted_by_variance(
    losses: jax.Array, outputs: jax.Array, targets: jax.Array, moments: Moments
) -> jax.Array:
    """In the value, each target counts by its variance. In the gradient, all count alike."""
    variances = np.square([moments.std])
    weights = (variances / variances.mean()).astype(np.float32)
    errors = outputs.astype(jnp.float32).reshape(len(losses), -1) - targets.reshape(len(losses), -1)
    weighted = (jnp.square(errors) * weights).mean(1)
    return lax.stop_gradient(weighted) + (losses - lax.stop_gradient(losses))


def predict_in_own_units(model: nnx.Module, moments: Moments) -> None:
    """By a subclass, since a wrapper would rename the layers that policies refer to."""
    model.__class__ = _in_own_units(type(model), moments)


@functools.lru_cache(32)
def _in_own_units(kind: Any, moments: Moments) -> Any:
    mean, std = np.array(moments, np.float32)

    @functools.wraps(kind.__call__)
    def predict(self: nnx.Module, *args: object, **kwargs: object) -> jax.Array:
        outputs = kind.__call__(self, *args, **kwargs)
        rows = outputs.astype(jnp.float32).reshape(-1, len(mean))
        return (rows * std[None] + mean[None]).reshape(outputs.shape)

    return type(kind)(kind.__name__, (kind,), {"__call__": predict, "__module__": kind.__module__})
