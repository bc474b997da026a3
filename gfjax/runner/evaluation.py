"""Measures fixed weights on the held-out windows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gfjax.analysis.probes import kl_divergence, sqnr_db
from gfjax.runner.architecture import Architecture, Params
from gfjax.runner.settings import Train
from gfjax.runner.step import Precisions, evaluate_batch, initial_state, step_arguments, train_step

KL_TOKENS = 4096


@dataclasses.dataclass(frozen=True)
class Evaluator:
    architecture: Architecture
    windows: np.ndarray
    train: Train
    seed: int

    def _batch(self, start: int) -> np.ndarray:
        """Always a whole batch, so that there is one program: the last one wraps round."""
        return self.windows.take(range(start, start + self.train.batch), axis=0, mode="wrap")

    def _outputs(self, params: Params, precisions: Precisions, count: int) -> Iterator[Any]:
        """Losses and logits for the first `count` windows, batch by batch."""
        for start in range(0, count, self.train.batch):
            arguments = (self._batch(start), np.int32(self.seed), np.int32(start))
            outputs = evaluate_batch(self.architecture, params, precisions, *arguments)
            yield [np.asarray(output)[: count - start] for output in outputs]

    def loss(self, params: Params, precisions: Precisions) -> float:
        """Nats per token."""
        losses = [losses for losses, _ in self._outputs(params, precisions, len(self.windows))]
        with np.errstate(invalid="ignore"):
            return float(np.concatenate(losses).mean(dtype=np.float64))

    def _gradient(self, params: Params, precisions: Precisions) -> np.ndarray:
        # One training step gives it, with no further program to compile.
        arguments = step_arguments(self.train, [self._batch(0)], self.seed, 0)
        state, _ = train_step(self.architecture, initial_state(params), precisions, *arguments)
        return np.concatenate([np.ravel(leaf) for leaf in jax.device_get(state.gradient).values()])

    def probe(self, params: Params, reference: Precisions, other: Precisions) -> dict[str, float]:
        """How far the predictions and the gradient move from the reference's."""
        count = min(len(self.windows), max(KL_TOKENS // (self.windows.shape[1] - 1), 1))
        sides = (self._outputs(params, precisions, count) for precisions in (reference, other))
        divergences = [kl_divergence(a[1], b[1]) for a, b in zip(*sides, strict=True)]
        gradients = (self._gradient(params, precisions) for precisions in (reference, other))
        return {
            "kl": float(np.concatenate(divergences).mean()),
            "gradient_sqnr_db": sqnr_db(*gradients),
        }
