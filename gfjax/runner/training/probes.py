"""What is measured of fixed weights: the held-out loss, probes, and a step's telemetry."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.instrumentation import Tallies, first_nonfinite, in_use, measure
from gfjax.analysis.probes import sqnr_db
from gfjax.compiler import RUNS_ONCE
from gfjax.data.dataset import WEIGHT, as_arrays
from gfjax.nn.base import saved_for_backward
from gfjax.optim.resolved import Precisions
from gfjax.policy import Rounders
from gfjax.results.runs import Location, Probe
from gfjax.results.telemetry import Sample, as_sample
from gfjax.rounding.blocks import Axes
from gfjax.rounding.rounder import Rounder
from gfjax.runner.devices import Placement, on_host
from gfjax.runner.model.architecture import Architecture, Weights
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.task import CLASSIFY, Task
from gfjax.runner.training.formats import with_formats
from gfjax.runner.training.step import (
    TrainState,
    evaluate_batch,
    for_step,
    initial_state,
    step_arguments,
    stored_weights,
    train_step,
)

KL_TOKENS, KL_LOGITS = 4096, 2**25  # the most of each that a probe compares
_MOST_TRIES = 24  # a dynamic loss scale halves at each
_SETTLING = 3  # passes that fill delayed histories, in which early ones lose the small gradients


@dataclasses.dataclass(frozen=True)
class Probed:
    """What some weights give under one precision."""

    outputs: list[np.ndarray]
    gradient: np.ndarray

    def against(self, reference: "Probed", task: Task) -> Probe:
        distance, db = self.distance_from(reference, task)
        kl, mse = (distance, None) if task.has_logits else (None, distance)
        return Probe(kl=kl, output_mse=mse, gradient_sqnr_db=db)

    def distance_from(self, reference: "Probed", task: Task) -> tuple[float, float]:
        """That of the outputs, and the gradient's signal-to-noise ratio in dB."""
        distances = np.concatenate(list(map(task.distances, reference.outputs, self.outputs)))
        return float(distances.mean()), sqnr_db(reference.gradient, self.gradient)


@dataclasses.dataclass(frozen=True)
class Evaluator:
    architecture: Architecture
    examples: np.ndarray
    batch: int
    seed: int
    placement: Placement = dataclasses.field(default_factory=Placement)

    def _batch(self, start: int) -> np.ndarray:
        """Always a whole batch, so that there is one program: the last one wraps round."""
        return self.examples.take(range(start, start + self.batch), axis=0, mode="wrap")

    def _passes(
        self, weights: Weights, precisions: Precisions, count: int, *, outputs: bool
    ) -> Iterator[list[np.ndarray]]:
        """The losses of the first `count` examples and perhaps their outputs, batch by batch."""
        for start in range(0, count, self.batch):
            batch = self.placement.batch(as_arrays(self._batch(start)))
            arguments = (precisions.rounders, batch, np.int32(self.seed), np.int32(start))
            found = evaluate_batch(self.architecture, weights, *arguments)
            yield [x[: count - start] for x in on_host(found if outputs else found[:1])]

    def scores(self, weights: Weights, precisions: Precisions) -> dict[str, float]:
        """The mean loss, and a classifier's accuracy, by their columns in metrics.csv."""
        classifies, losses, guesses = self.architecture.task is CLASSIFY, [], []
        for own, *logits in self._passes(
            weights, precisions, len(self.examples), outputs=classifies
        ):
            losses.append(own)
            guesses += [each.argmax(1) for each in logits]
        with np.errstate(invalid="ignore"):
            loss = float(np.concatenate(losses).mean(dtype=np.float64))
        scores = {"val_loss": loss * self.architecture.example.loss_unit}
        if classifies:
            right = float(np.mean(np.concatenate(guesses) == self.examples["y"]))
            scores["val_accuracy"] = right if math.isfinite(scores["val_loss"]) else math.nan
        return scores

    @property
    def first_batch(self) -> np.ndarray:
        return self._batch(0)

    def settled(self, weights: Weights, arm: Arm) -> TrainState:
        """Under the arm's last precision, once its delayed scales and loss scale have settled."""
        precisions = arm.precisions(1.0)
        weights = weights._replace(histories=arm.histories())
        # A training step gives the gradient, with no further program to compile.
        arguments = step_arguments(arm.train, [self.first_batch], self.seed, 0)
        state = initial_state(arm.method, weights, precisions.stores, arm.train, self.seed)
        for tries in range(_MOST_TRIES):
            state, _ = train_step(self.architecture, arm.method, state, precisions, *arguments)
            again = weights._replace(histories=state.weights.histories)
            state = state._replace(
                weights=stored_weights(again, precisions.stores, np.int32(self.seed))
            )
            is_dynamic = arm.train.loss_scale == "dynamic"
            overflows = is_dynamic and not np.isfinite(_gradient(state)).all()
            if not overflows and (not weights.histories or tries >= _SETTLING):
                break
        return state

    def probe(self, weights: Weights, arm: Arm) -> Probed:
        state, precisions = self.settled(weights, arm), arm.precisions(1.0)
        example = self.architecture.example
        predictions = min(KL_TOKENS, KL_LOGITS // example.outputs)
        each = example.targets.size if self.architecture.task.has_logits else 1
        count = min(len(self.examples), max(predictions // each, 1))
        passes = self._passes(state.weights, precisions, count, outputs=True)
        outputs = [own for _, own in passes]
        if WEIGHT in (self.examples.dtype.names or ()):
            is_scored = np.split(self.examples[WEIGHT][:count] > 0, range(0, count, self.batch)[1:])
            outputs = [own[rows] for own, rows in zip(outputs, is_scored, strict=True)]
        if moments := example.target_moments:  # the mean would cancel in every difference
            outputs = [own.reshape(len(own), -1) * moments.std for own in outputs]
        return Probed(outputs, _gradient(state))


def _gradient(state: TrainState) -> np.ndarray:
    return np.concatenate(jax.tree.leaves(on_host(state.gradient)), axis=None)


class NextStep(NamedTuple):
    """What the next step meets. Watching it is a program of its own, and changes nothing."""

    weights: Weights
    precisions: Precisions
    batch: Any
    scale: jax.Array | np.float32
    seed: np.int32
    step: np.int32

    @staticmethod
    def of(
        arm: Arm, state: TrainState, precisions: Precisions, batch: Any, seed: int, step: int
    ) -> "NextStep":
        scale = state.optimizer.scale if arm.method.scales_loss else np.float32(1)
        counts = np.int32(seed), np.int32(step)
        return NextStep(state.weights, precisions._replace(stores={}), batch, scale, *counts)


def watch_step(architecture: Architecture, given: NextStep, **how: Any) -> Tallies:
    def loss(rounders: Mapping[str, Rounders]) -> tuple[jax.Array, None]:
        model = architecture.model(given.weights, training=True)
        return given.scale * architecture.losses(model, rounders, given.batch)[0].mean(), None

    rounders = for_step(given.precisions, given.seed, given.step).rounders
    return measure(loss, with_formats(rounders, given.weights.formats) or {}, **how)[0]


_tally_step = jax.jit(watch_step, static_argnums=0)


def _any_nonfinite(x: jax.Array, rounder: Rounder, axes: Axes | None) -> jax.Array:
    found = ~jnp.isfinite(rounder.apply(x.astype(jnp.float32), axes)).all()
    return saved_for_backward(found.astype(jnp.float32)[None])


@functools.partial(jax.jit, static_argnums=(0, 2), compiler_options=RUNS_ONCE)
def _check_step(architecture: Architecture, given: NextStep, backward: bool) -> Tallies:
    return watch_step(architecture, given, backward=backward, gauge=_any_nonfinite, size=1)


def _by_layer(architecture: Architecture, arm: Arm, vectors: Tallies) -> Tallies:
    unstacked = architecture.stacking.unstack(on_host(vectors))
    return in_use(unstacked, arm.plan)


def sample_step(architecture: Architecture, arm: Arm, given: NextStep) -> Sample:
    return as_sample(_by_layer(architecture, arm, _tally_step(architecture, given)))


def first_nonfinite_in(architecture: Architecture, arm: Arm, given: NextStep) -> Location | None:
    """What telemetry would find, by far smaller programs. The forward pass's often suffices."""
    for backward in (False, True):
        flags = _by_layer(architecture, arm, _check_step(architecture, given, backward))
        layers = {k: {role: {"nonfinite": x} for role, x in v.items()} for k, v in flags.items()}
        if found := first_nonfinite(layers):
            return found
    return None
