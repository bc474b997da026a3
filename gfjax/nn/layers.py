"""Flax's `Linear` and `Embed`, with rounding. Arguments and parameter names are Flax's."""

import copy
from contextlib import AbstractContextManager

import jax
from flax import nnx

from gfjax.linalg.dot import stretch
from gfjax.nn.base import Layer
from gfjax.policy import Rounders
from gfjax.rounding.blocks import Axes
from gfjax.rounding.primitives import round_value
from gfjax.rounding.quantize import as_floats
from gfjax.transform import round_inside
from gfjax.transform.names import OWNER, marked

Placement = jax.NamedSharding | jax.P | None
ROWS = Axes(along=(1,), across=(0,))  # of a table


def float32_products() -> AbstractContextManager[object]:
    """For a layer with no policy. A GPU or TPU would otherwise narrow its operands."""
    return jax.default_matmul_precision("highest")


def _placed(y: jax.Array, sharding: Placement) -> jax.Array:
    return y if sharding is None else jax.sharding.reshard(y, sharding)


class Linear(Layer, nnx.Linear):
    """`nnx.Linear`: x · kernel + bias. The bias joins the float32 sum before `outputs` rounds it.

    The input takes the `activations` role and the kernel `weights`. In the backward pass, the
    cotangent of the result takes `gradients`.

    Args:
        in_features, out_features: The kernel's shape.
        rngs: The random streams that initialise the parameters.
        **kwargs: As for `nnx.Linear`, such as `use_bias` and `kernel_init`.

    >>> layer = gf.nn.Linear(4, 2, rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(layer, "e4m3")
    >>> y = layer(jnp.ones((3, 4)))
    >>> bool((y == gf.quantize(y, "e4m3")).all())
    True
    """

    _right_role, _weight = "weights", ("kernel", 0)

    def __call__(self, inputs: jax.Array, out_sharding: Placement = None) -> jax.Array:
        if self.rounders is None:
            with float32_products():
                return super().__call__(inputs, out_sharding)
        y = self.contract("...i,io->...o", inputs, self.kernel[...])
        if self.bias is not None:
            y += stretch(self.bias[...].astype(y.dtype), y.shape, self.rounders.fold(0).reductions)
        return self.round_output(_placed(y, out_sharding))


class Embed(Layer, nnx.Embed):
    """`nnx.Embed`. A look-up takes the table in `embeddings`, and `attend` in `weights`.

    Args:
        num_embeddings, features: The table's shape.
        rngs: The random streams that initialise the table.
        **kwargs: As for `nnx.Embed`, such as `embedding_init`.

    >>> gf.nn.Embed(10, 4, rngs=nnx.Rngs(0))(jnp.array([1, 2])).shape
    (2, 4)
    """

    _right_role, _weight = "weights", ("embedding", 1)
    _roles = frozenset({"outputs", "residual", "embeddings", "accumulator"})

    def __call__(self, inputs: jax.Array, out_sharding: Placement = None) -> jax.Array:
        table = self.embedding[...]
        if self.rounders is None:
            return self._look_up(table, inputs, out_sharding)
        if rounder := self.rounders.embeddings:
            table = round_value(as_floats(table), rounder, axes=ROWS)
        if self.rounders.reductions is None:
            return self.round_residual(as_floats(self._look_up(table, inputs, out_sharding)))

        def look_up(table: jax.Array, positions: jax.Array) -> jax.Array:
            return Embed._look_up(self, table, positions, out_sharding)

        summing = Rounders(accumulator=self.rounders.accumulator)  # for the table's gradient
        rows = round_inside(look_up, summing, as_floats(table), positions=inputs)
        return self.round_residual(rows)

    def _look_up(self, table: jax.Array, inputs: jax.Array, out_sharding: Placement) -> jax.Array:
        """Flax's own, in this table."""
        twin = copy.copy(self)
        vars(twin)["embedding"] = table
        return nnx.Embed.__call__(twin, inputs, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Placement = None) -> jax.Array:
        """query · tableᵀ, as in a tied head. The table takes the `weights` role."""
        if self.rounders is None:
            with float32_products(), marked(OWNER):
                return super().attend(query, out_sharding)
        y = self.contract("...i,oi->...o", query, self.embedding[...])
        return self.round_output(_placed(y, out_sharding), stream=2)
