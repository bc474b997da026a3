"""The compiled programs: training steps and evaluation.

Formats, seeds and optimizer settings are arguments, so runs that differ only in those share
the programs. Several steps run in one call, because XLA on a CPU maps its scratch memory afresh
for each call. Their number is an argument too, so no bit depends on where the calls fall.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gfjax.policy import Rounders
from gfjax.rounding.rounder import with_key
from gfjax.runner.architecture import Architecture, Params
from gfjax.runner.settings import Train

MAX_STEPS_A_CALL = 25
# LLVM keeps to 256 bits unless asked, even on a CPU that has 512. Other devices ignore it.
_COMPILER = {"xla_cpu_prefer_vector_width": 512}
Precisions = Mapping[str, Rounders] | None


class TrainState(NamedTuple):
    params: Params
    optimizer: Any
    gradient: Params  # of the last step, before clipping. The probes read it.


def _optimizer(lr: Any, settings: Mapping[str, Any]) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(jnp.where(settings["clip"] > 0, settings["clip"], jnp.inf)),
        optax.adamw(
            lr,
            b1=settings["beta1"],
            b2=settings["beta2"],
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            mask=lambda params: {path: value.ndim > 1 for path, value in params.items()},
        ),
    )


def _settings(train: Train) -> dict[str, np.float32]:
    names = ("clip", "beta1", "beta2", "eps", "weight_decay")
    return {name: np.float32(getattr(train, name)) for name in names}


@jax.jit
def initial_state(params: Params) -> TrainState:
    """A state with buffers of its own, since training consumes them."""
    optimizer = _optimizer(0.0, _settings(Train())).init(params)
    return TrainState(jax.tree.map(jnp.copy, params), optimizer, optax.tree.zeros_like(params))


def _forward(
    architecture: Architecture, params: Params, precisions: Precisions, windows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits = architecture.model(params, precisions)(windows[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:])
    return losses, logits


def _seeded(precisions: Precisions, seed: Any, stream: int, count: Any) -> Precisions:
    """Noise depends on the seed, its use (0 to train, 1 to evaluate) and the step or batch."""
    if not any(
        r is not None and r.stochastic for layer in (precisions or {}).values() for r in layer
    ):
        return precisions
    key = jax.random.fold_in(jax.random.key(seed), 2**31 + stream)  # clear of nnx.Rngs's counts
    return with_key(precisions, jax.random.fold_in(key, count))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1, compiler_options=_COMPILER)
def train_step(
    architecture: Architecture,
    state: TrainState,
    precisions: Precisions,
    settings: Mapping[str, jax.Array],
    batches: jax.Array,
    rates: jax.Array,
    seed: jax.Array,
    first: jax.Array,
    count: jax.Array,
) -> tuple[TrainState, jax.Array]:
    """Takes `count` steps and returns their losses. It stops at the first that is not finite."""

    def step(carry: Any) -> Any:
        i, state, losses = carry
        seeded = _seeded(precisions, seed, 0, first + i)
        loss, gradient = jax.value_and_grad(
            lambda params: _forward(architecture, params, seeded, batches[i])[0].mean()
        )(state.params)
        optimizer = _optimizer(rates[i], settings)
        with jax.numpy_dtype_promotion("standard"):  # Adam raises its decays to an integer count
            updates, moments = optimizer.update(gradient, state.optimizer, state.params)
        loss = jnp.where(jnp.isfinite(optax.tree.norm(gradient)), loss, jnp.nan)
        state = TrainState(optax.apply_updates(state.params, updates), moments, gradient)
        return i + 1, state, losses.at[i].set(loss)

    def goes_on(carry: Any) -> jax.Array:
        i, _, losses = carry
        return (i < count) & jnp.isfinite(losses).all()

    return lax.while_loop(goes_on, step, (jnp.int32(0), state, jnp.zeros_like(rates)))[1:]


def step_arguments(
    train: Train, batches: list[np.ndarray], seed: int, first: int
) -> tuple[Any, ...]:
    """`train_step`'s arguments after the precisions, for a step on each of these batches."""
    padded = np.zeros((MAX_STEPS_A_CALL, *batches[0].shape), np.int32)
    padded[: len(batches)] = batches
    rates = np.array([train.learning_rate(first + i) for i in range(len(padded))], np.float32)
    return _settings(train), padded, rates, np.int32(seed), np.int32(first), np.int32(len(batches))


@functools.partial(jax.jit, static_argnums=0, compiler_options=_COMPILER)
def evaluate_batch(
    architecture: Architecture,
    params: Params,
    precisions: Precisions,
    windows: jax.Array,
    seed: jax.Array,
    index: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and the logits."""
    return _forward(architecture, params, _seeded(precisions, seed, 1, index), windows)
