"""Flax's `Linear` and `Embed`, with rounding. Arguments and parameter names are Flax's."""

from typing import Any

import jax
from flax import nnx

from gfjax.linalg.sums import stretch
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

    _right = "weights"

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if self.rounders is None:
            return super().__call__(inputs, out_sharding)
        y = self.contract("...i,io->...o", inputs, self.kernel[...])
        if self.bias is not None:
            y += stretch(self.bias[...].astype(y.dtype), y.shape, self.rounders.fold(0).accumulator)
        return self.round_output(_placed(y, out_sharding))


class Embed(Layer, nnx.Embed):
    """`nnx.Embed`. A look-up is no matmul, so only `outputs` rounds it; `attend` is one.

    >>> gf.nn.Embed(10, 4, rngs=nnx.Rngs(0))(jnp.array([1, 2])).shape
    (2, 4)
    """

    _right = "weights"

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        y = super().__call__(inputs, out_sharding)
        return y if self.rounders is None else self.round_output(as_floats(y))

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        if self.rounders is None:
            return super().attend(query, out_sharding)
        y = self.contract("...i,oi->...o", query, self.embedding[...])
        return self.round_output(_placed(y, out_sharding), stream=2)
