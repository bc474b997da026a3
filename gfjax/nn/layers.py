"""Flax's layers, with rounding. Arguments and parameter names are Flax's."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from gfjax.linalg.dot import stretch
from gfjax.nn.base import Layer
from gfjax.policy import Rounders
from gfjax.rounding.blocks import Axes
from gfjax.rounding.primitives import round_value
from gfjax.rounding.quantize import as_floats
from gfjax.transform import round_inside
from gfjax.transform.model import MARK, OWNER
from gfjax.transform.scope import acts_inside

Placement = jax.NamedSharding | jax.P | None
ROWS = Axes(along=(1,), across=(0,))  # of a table
Statistics = tuple[jax.Array | None, jax.Array]  # the mean, if one is taken, and the variance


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
            with jax.default_matmul_precision("highest"):  # or a GPU or TPU narrows the operands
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
            with jax.default_matmul_precision("highest"), jax.named_scope(MARK + OWNER):
                return super().attend(query, out_sharding)
        y = self.contract("...i,oi->...o", query, self.embedding[...])
        return self.round_output(_placed(y, out_sharding), stream=2)


def _axes(given: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({int(axis) % rank for axis in np.atleast_1d(given)}))


class _Norm(Layer):
    """Flax computes it, unless the policy sets `arithmetic` or `accumulator`.

    Then it takes two passes, the mean and then the variance about it, as a narrow format needs.
    """

    _centred, _roles = True, frozenset({"outputs", "arithmetic", "accumulator"})
    # Flax's constructors set these.
    epsilon: float
    reduction_axes: int | Sequence[int]
    feature_axes: int | Sequence[int]
    axis_name: str | None
    axis_index_groups: Sequence[Sequence[int]] | None

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if not self._rounds_inside:
            return self._as_flax(x, mask=mask)
        return self.round_output(self._run(x, None, mask)[0])

    def statistics(self, x: jax.Array, *, mask: jax.Array | None = None) -> Statistics:
        """The mean and the variance about it, by the two passes. RMSNorm's mean is zero."""
        mean, variance = self._run(x, None, mask)[1]
        axes = self._layout(x.ndim)[0]
        mean = jnp.zeros_like(variance) if mean is None else mean
        return mean.squeeze(axes), variance.squeeze(axes)

    @property
    def _rounds_inside(self) -> bool:
        return self.rounders is not None and acts_inside(self.rounders)

    def _as_flax(self, x: jax.Array, **options: object) -> jax.Array:
        x = x if self.rounders is None else as_floats(x)
        return self.round_output(super().__call__(x, **options))

    def _layout(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes that are averaged over, and those of the features."""
        return _axes(self.reduction_axes, rank), _axes(self.feature_axes, rank)

    def _along_features(self, variable: nnx.Variable | None, x: jax.Array) -> jax.Array | None:
        features = self._layout(x.ndim)[1]
        shape = [n if axis in features else 1 for axis, n in enumerate(x.shape)]
        return None if variable is None else variable[...].astype(x.dtype).reshape(shape)

    def _run(
        self, x: jax.Array, known: Statistics | None, mask: jax.Array | None
    ) -> tuple[jax.Array, Statistics]:
        x = as_floats(x)
        scale = self._along_features(getattr(self, "scale", None), x)
        bias = self._along_features(getattr(self, "bias", None), x)
        mask = None if mask is None else jnp.broadcast_to(mask, x.shape)
        rounders = self.rounders or Rounders()
        return round_inside(self._normalise, rounders, x, scale, bias, known, positions=mask)

    def _normalise(
        self,
        x: jax.Array,
        scale: jax.Array | None,
        bias: jax.Array | None,
        known: Statistics | None,
        positions: jax.Array | None = None,
    ) -> tuple[jax.Array, Statistics]:
        average = functools.partial(self._average, mask=positions)
        mean = known[0] if known else average(x) if self._centred else None
        centred = x if mean is None else x - mean
        variance = known[1] if known else average(centred * centred)
        y = centred * lax.rsqrt(variance + self.epsilon)
        y = y if scale is None else y * scale
        return y if bias is None else y + bias, (mean, variance)

    def _average(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        axes = self._layout(x.ndim)[0]
        if mask is None:
            mean = x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)
        else:
            count = mask.astype(x.dtype).sum(axes, keepdims=True)
            mean = jnp.where(mask, x, 0).sum(axes, keepdims=True) / count
        if self.axis_name is None:
            return mean
        return lax.pmean(mean, self.axis_name, axis_index_groups=self.axis_index_groups)


class LayerNorm(_Norm, nnx.LayerNorm):
    """`nnx.LayerNorm`: (x - mean) / √(variance + ε) · scale + bias, over the features.

    Args:
        num_features: The size of the feature axis.
        rngs: The random streams that initialise the parameters.
        **kwargs: As for `nnx.LayerNorm`, such as `epsilon` and `use_bias`.

    References:
        Ba, Kiros and Hinton, "Layer Normalization", 2016, arXiv:1607.06450.

    >>> gf.nn.LayerNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """


class RMSNorm(_Norm, nnx.RMSNorm):
    """`nnx.RMSNorm`: x / √(mean(x²) + ε) · scale, over the features.

    Args:
        num_features: The size of the feature axis.
        rngs: The random streams that initialise the parameters.
        **kwargs: As for `nnx.RMSNorm`, such as `epsilon` and `use_scale`.

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019, arXiv:1910.07467.

    >>> gf.nn.RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([2.0, -2.0])).tolist()
    [1.0, -1.0]
    """

    _centred = False


class OffsetRMSNorm(RMSNorm):
    """Gemma's: it multiplies by 1 + scale, so that `params` rounds the checkpoint's values."""

    @property
    def _rounds_inside(self) -> bool:
        return True  # Flax has no such norm

    def _along_features(self, variable: nnx.Variable | None, x: jax.Array) -> jax.Array | None:
        scale = super()._along_features(variable, x)
        return None if scale is None else 1 + scale


class BatchNorm(_Norm, nnx.BatchNorm):
    """`nnx.BatchNorm`: normalises each feature over the batch. Running statistics stay float32.

    It computes (x - mean) / √(variance + ε) · scale + bias, with the batch's statistics in
    training and the running ones in evaluation.

    Args:
        num_features: The size of the feature axis.
        rngs: The random streams that initialise the parameters.
        **kwargs: As for `nnx.BatchNorm`, such as `momentum` and `use_running_average`.

    References:
        Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift", 2015, arXiv:1502.03167.

    >>> gf.nn.BatchNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([[1.0], [3.0]])).tolist()
    [[-1.0], [1.0]]
    """

    def __call__(  # type: ignore[override]
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        running = self.use_running_average if use_running_average is None else use_running_average
        if running is None or not self._rounds_inside:
            return self._as_flax(x, use_running_average=running, mask=mask)
        x, kept = as_floats(x), (self.mean, self.var)
        known: Any = tuple(self._along_features(each, x) for each in kept) if running else None
        y, statistics = self._run(x, known, mask)
        if not running:
            found: Any = lax.stop_gradient(statistics)
            for variable, new in zip(kept, found, strict=True):
                old = variable[...]
                decayed = self.momentum * old
                variable[...] = decayed + (1 - self.momentum) * jnp.reshape(new, old.shape)
        return self.round_output(y)

    def _layout(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        features = _axes(self.axis, rank)
        return tuple(axis for axis in range(rank) if axis not in features), features
