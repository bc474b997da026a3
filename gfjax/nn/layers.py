"""Flax's own layers, with rounding. Arguments and parameter names are Flax's."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from gfjax.linalg import contract
from gfjax.nn.base import Layer
from gfjax.rounding.inputs import as_floats


def _placed(y: jax.Array, sharding: Any) -> jax.Array:
    return y if sharding is None else jax.sharding.reshard(y, sharding)


class Linear(Layer, nnx.Linear):
    """`nnx.Linear`: x · kernel + bias. The bias joins the float32 sum before `outputs` rounds it.

    >>> layer = gf.nn.Linear(4, 2, rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(layer, "e4m3")
    >>> y = layer(jnp.ones((3, 4)))
    >>> bool((y == gf.quantize(y, "e4m3")).all())
    True
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if self.rounders is None:
            return super().__call__(inputs, out_sharding)
        y = contract("...i,io->...o", inputs, self.kernel[...], self.rounders)
        if self.bias is not None:
            y += jnp.expand_dims(self.bias[...].astype(y.dtype), range(y.ndim - 1))
        return self.round_output(_placed(y, out_sharding))


class Embed(Layer, nnx.Embed):
    """`nnx.Embed`. A look-up is no matmul, so only `outputs` rounds it; `attend` is one.

    >>> gf.nn.Embed(10, 4, rngs=nnx.Rngs(0))(jnp.array([1, 2])).shape
    (2, 4)
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        y = super().__call__(inputs, out_sharding)
        return y if self.rounders is None else self.round_output(as_floats(y))

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        if self.rounders is None:
            return super().attend(query, out_sharding)
        y = contract("...i,oi->...o", query, self.embedding[...], self.rounders)
        return self.round_output(_placed(y, out_sharding), stream=2)


class _Norm(Layer):
    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        normalise = super().__call__
        if self.rounders is None:
            return normalise(x, *args, **kwargs)
        return self.round_output(normalise(as_floats(x), *args, **kwargs))


class LayerNorm(_Norm, nnx.LayerNorm):
    """`nnx.LayerNorm`: (x - mean) / √(variance + ε) · scale + bias, over the features.

    >>> gf.nn.LayerNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """


class RMSNorm(_Norm, nnx.RMSNorm):
    """`nnx.RMSNorm`: x / √(mean(x²) + ε) · scale, over the features.

    >>> gf.nn.RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([2.0, -2.0])).tolist()
    [1.0, -1.0]
    """


class BatchNorm(_Norm, nnx.BatchNorm):
    """`nnx.BatchNorm`: normalises each feature over the batch, and keeps running statistics.

    >>> gf.nn.BatchNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([[1.0], [3.0]])).tolist()
    [[-1.0], [1.0]]
    """
