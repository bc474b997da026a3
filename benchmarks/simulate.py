"""A training step under `gf.simulate`, beside the same step as its author wrote it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import lax

import gfjax as gf
from benchmarks.timing import Row, race, versus
from benchmarks.training import MODEL, STEPS_A_CALL, TRAIN, VOCAB
from gfjax.policy import PolicyLike


def trainer(policy: PolicyLike | None) -> Callable[[], Any]:
    sizes = MODEL.model_dump(exclude_none=True)
    graph, params = nnx.split(gf.models.Transformer(vocab=VOCAB, **sizes, rngs=nnx.Rngs(0)))
    shape = (STEPS_A_CALL, TRAIN.batch, MODEL.context + 1)
    batches, tx = np.random.default_rng(0).integers(0, VOCAB, shape), optax.adamw(1e-3)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(state: Any, batch: jax.Array) -> Any:
        grads = jax.grad(gf.simulate(loss, policy) if policy else loss)(state[0], batch)
        updates, moments = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), None

    steps = jax.jit(lambda state, batches: lax.scan(step, state, batches)[0], donate_argnums=0)
    held = [(params, tx.init(params))]

    def call() -> Any:
        held[0] = steps(held[0], batches)
        return held[0]

    return call


def rows() -> Iterator[Row]:
    policies = {"plain": None, "gf16": "gf16", "matmul": gf.Precision(matmul="gf16")}
    trainers = {name: trainer(policy) for name, policy in policies.items()}
    t = {name: times / STEPS_A_CALL for name, times in race(trainers, rounds=61).items()}
    yield versus("simulate, gf16", t["gf16"], "the plain step", t["plain"], 1.15, 1.03)
    yield versus("simulate, matmul=gf16", t["matmul"], "the plain step", t["plain"], 1.15, 1.03)
