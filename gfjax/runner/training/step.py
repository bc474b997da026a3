"""The compiled programs: training steps and evaluation.

Formats, seeds and optimizer settings are arguments, so runs that differ only in those share
the programs. Several steps run in one call, because XLA on a CPU maps its scratch memory afresh
for each call. Their number is an argument too, so no bit depends on where the calls fall.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from gfjax import nn
from gfjax.compiler import COMPILER, LOOP_COMPILER
from gfjax.data.dataset import as_arrays
from gfjax.optim.loss_scale import GROWTH_INTERVAL, INITIAL_SCALE, scaled
from gfjax.optim.resolved import Precisions
from gfjax.optim.storage import StorageByLeaf
from gfjax.optim.stored import rounded_params, stored
from gfjax.policy import Rounders
from gfjax.rounding.rounder import needs_key, with_key
from gfjax.runner.config.schema import Train
from gfjax.runner.model.architecture import Architecture, Params, Weights
from gfjax.runner.model.arm import OptimizerSpec
from gfjax.runner.model.stacking import is_stacked
from gfjax.runner.training.formats import FORMAT_LR, moved, with_formats

T = TypeVar("T")
_MOST_STEPS, _MOST_BYTES = 25, 2**26  # in one call; the bytes are those of its batches
_TRAINING, _EVALUATION, _INITIAL, _STORING = range(4)


def optimizer_settings(train: Train) -> dict[str, np.float32]:
    names = ("clip", "beta1", "beta2", "eps", "momentum", "weight_decay")
    settings = {name: getattr(train, name) or 0 for name in names}
    dynamic = train.loss_scale == "dynamic"
    settings["scale"] = INITIAL_SCALE if dynamic else train.loss_scale or 1
    settings["scale_factor"] = 2 if dynamic else 1
    settings["format_rate"] = (train.format_lr or FORMAT_LR) / train.lr
    return {name: np.float32(value) for name, value in settings.items()}


def _matrices(params: Params) -> dict[str, bool]:
    return {path: x.ndim > (2 if is_stacked(path) else 1) for path, x in params.items()}


def build_optimizer(
    method: OptimizerSpec, lr: ArrayLike, settings: Mapping[str, Any], stores: StorageByLeaf
) -> optax.GradientTransformation:
    if method.optimizer == "adamw":
        direction = optax.scale_by_adam(settings["beta1"], settings["beta2"], settings["eps"])
    else:
        direction = optax.trace(settings["momentum"])
    tx = optax.chain(
        optax.clip_by_global_norm(jnp.where(settings["clip"] > 0, settings["clip"], jnp.inf)),
        direction,
        optax.add_decayed_weights(settings["weight_decay"], mask=_matrices),
        optax.scale_by_learning_rate(lr),
    )
    if stores:
        tx = stored(tx, lambda count: stores, method.compensated)
    if method.scales_loss:
        tx = scaled(tx, settings["scale"], settings["scale_factor"], GROWTH_INTERVAL)
    return tx


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    gradient: Params  # of the last step, before clipping. The probes read it.


_Carry = tuple[jax.Array, TrainState, jax.Array]  # the steps taken, the state and the losses


def _seeded(tree: T, seed: ArrayLike, use: int, count: ArrayLike) -> T:
    """Noise depends on the seed, its use, and the step or batch."""
    if not needs_key(tree):
        return tree
    key = jax.random.fold_in(jax.random.key(seed), 2**31 + use)  # clear of nnx.Rngs's counts
    return with_key(tree, jax.random.fold_in(key, count))


def for_step(precisions: Precisions, seed: ArrayLike, step: ArrayLike) -> Precisions:
    """Seeded, so that the passes draw the same noise whether or not the stores are there."""
    rounders, stores = precisions
    return Precisions(
        _seeded(rounders, seed, _TRAINING, step), _seeded(stores, seed, _STORING, step)
    )


@jax.jit
def stored_weights(weights: Weights, stores: StorageByLeaf, seed: jax.Array) -> Weights:
    """As the `params` role stores them, in buffers of their own, since training consumes them."""
    params = rounded_params(weights.params, _seeded(stores, seed, _INITIAL, 0))
    return jax.tree.map(jnp.copy, weights._replace(params=params))


@functools.partial(jax.jit, static_argnums=0)
def _fresh_optimizer(
    method: OptimizerSpec, params: Params, stores: StorageByLeaf, settings: Mapping[str, ArrayLike]
) -> tuple[optax.OptState, Params]:
    state = build_optimizer(method, 0.0, settings, _seeded(stores, 0, _INITIAL, 1)).init(params)
    return state, optax.tree.zeros_like(params)


def initial_state(
    method: OptimizerSpec, weights: Weights, stores: StorageByLeaf, train: Train, seed: int
) -> TrainState:
    weights = stored_weights(weights, stores, np.int32(seed))
    return TrainState(
        weights, *_fresh_optimizer(method, weights.params, stores, optimizer_settings(train))
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, compiler_options=LOOP_COMPILER)
def train_step(
    architecture: Architecture,
    method: OptimizerSpec,
    state: TrainState,
    precisions: Precisions,
    settings: Mapping[str, jax.Array],
    batches: Any,
    rates: jax.Array,
    seed: jax.Array,
    first: jax.Array,
    count: jax.Array,
) -> tuple[TrainState, jax.Array]:
    """Takes `count` steps and returns their losses. It stops at the first that is not finite."""

    def step(carry: _Carry) -> _Carry:
        i, state, losses = carry
        rounders, stores = for_step(precisions, seed, first + i)
        scale = state.optimizer.scale if method.scales_loss else 1
        batch = jax.tree.map(lambda x: x[i], batches)

        def scaled_loss(trained: Any) -> tuple[jax.Array, jax.Array]:
            own = with_formats(rounders, trained["formats"].get_value())
            loss = architecture.losses(trained["model"], own, batch)[0].mean()
            return loss * scale, loss

        model, formats = architecture.model(state.weights, training=True), state.weights.formats
        trained = nnx.Dict(model=model, formats=nnx.Param(formats))
        (_, loss), grads = nn.value_and_grad(scaled_loss, has_aux=True)(trained)
        found: Any = grads
        gradient, params = architecture.by_path(found["model"]), state.weights.params
        rate, slopes = rates[i] * settings["format_rate"], found["formats"].get_value()
        formats = {name: moved(own, slopes[name] / scale, rate) for name, own in formats.items()}
        optimizer = build_optimizer(method, rates[i], settings, stores)
        with jax.numpy_dtype_promotion("standard"):  # Adam raises its decays to an integer count
            updates, moments = optimizer.update(gradient, state.optimizer, params)
        if method.scales_loss:  # a gradient that is not finite only skips the step
            gradient = optax.tree.scale(1 / scale, gradient)
        else:
            loss = jnp.where(jnp.isfinite(optax.tree.norm(gradient)), loss, jnp.nan)
        weights = architecture.weights_of(model)._replace(
            params=optax.apply_updates(params, updates), formats=formats
        )
        return (
            i + 1,
            TrainState(weights, moments, gradient),
            lax.dynamic_update_index_in_dim(losses, loss, i, 0),
        )

    def goes_on(carry: _Carry) -> jax.Array:
        i, _, losses = carry
        return (i < count) & jnp.isfinite(losses).all()

    return lax.while_loop(goes_on, step, (jnp.int32(0), state, jnp.zeros_like(rates)))[1:]


def steps_a_call(batch_bytes: int) -> int:
    return min(max(_MOST_BYTES // batch_bytes, 1), _MOST_STEPS)


def step_arguments(
    train: Train, batches: list[np.ndarray], seed: int, first: int
) -> tuple[Any, ...]:
    """`train_step`'s arguments after the precisions, for a step on each of these batches."""
    one = batches[0] if batches[0].dtype.names else batches[0].astype(np.int32)
    padded = np.zeros((steps_a_call(one.nbytes), *one.shape), one.dtype)
    padded[: len(batches)] = batches
    rates = np.array([train.learning_rate(first + i) for i in range(len(padded))], np.float32)
    counts = np.int32(seed), np.int32(first), np.int32(len(batches))
    return optimizer_settings(train), as_arrays(padded), rates, *counts


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER)
def evaluate_batch(
    architecture: Architecture,
    weights: Weights,
    rounders: Mapping[str, Rounders] | None,
    batch: Any,
    seed: jax.Array,
    index: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Each token's or example's loss, and the outputs."""
    rounders = with_formats(_seeded(rounders, seed, _EVALUATION, index), weights.formats)
    return architecture.losses(architecture.model(weights, training=False), rounders, batch)
