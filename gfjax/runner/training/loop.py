"""The training loop of one run, and `drive`, which takes its steps alone or with other seeds'."""

import bisect
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.instrumentation import first_nonfinite
from gfjax.compiler import LOOP_COMPILER
from gfjax.data.dataset import Dataset, as_arrays
from gfjax.optim import LossScaleState, StoredState
from gfjax.optim.resolved import Precisions
from gfjax.policy.paths import parent
from gfjax.results.runs import Location, Outcome
from gfjax.results.telemetry import Sample
from gfjax.runner.devices import Placement, Steps, on_host
from gfjax.runner.model.architecture import Architecture, Params, Weights
from gfjax.runner.model.arm import Arm, OptimizerSpec
from gfjax.runner.store.checkpoints import Checkpoints
from gfjax.runner.store.metrics import Curves, measured, validation_columns
from gfjax.runner.training.learning import Learning, formats_from
from gfjax.runner.training.probes import Evaluator, NextStep, first_nonfinite_in, sample_step
from gfjax.runner.training.step import (
    TrainState,
    initial_state,
    step_arguments,
    steps_a_call,
    train_step,
)

T = TypeVar("T")


class Request(NamedTuple):
    phase: int  # runs of one arm have the same precisions in the same phase
    state: TrainState
    precisions: Precisions
    arguments: tuple[Any, ...]  # from `step_arguments`


Answer = tuple[TrainState, jax.Array]
Training = Generator[Request, Answer, Outcome]


def lane_of(arm: Arm, seed: int) -> int:
    """A seed always has the same place in a batch of one size, so its bits need no others."""
    return seed % (arm.train.vmap_seeds or 1)


def drive(
    architecture: Architecture,
    arm: Arm,
    runs: Mapping[int, Training],
    on_end: Callable[[int, Outcome], None],
) -> Steps:
    """Trains one arm's runs, given by seed and each in its own lane."""
    requests: dict[int, Request] = {}
    answers: dict[int, Any] = dict.fromkeys(runs)
    while answers:
        for seed in list(answers):
            try:
                requests[seed] = runs[seed].send(answers.pop(seed))
            except StopIteration as end:
                on_end(seed, end.value)
        phase = min((request.phase for request in requests.values()), default=None)
        due = {seed: requests.pop(seed) for seed in list(requests) if requests[seed].phase == phase}
        answers = (yield functools.partial(answer, architecture, arm, due)) if due else {}


def answer(architecture: Architecture, arm: Arm, due: dict[int, Request]) -> dict[int, Answer]:
    seed, some = next(iter(due.items()))
    if arm.train.vmap_seeds is None:
        given = (some.state, some.precisions, *some.arguments)
        return {seed: train_step(architecture, arm.method, *given)}
    lanes = [(some.state, *some.arguments[:-1], np.int32(0))] * arm.train.vmap_seeds  # all idle
    for seed, request in due.items():
        lanes[lane_of(arm, seed)] = (request.state, *request.arguments)
    answers = _train_lanes(architecture, arm.method, some.precisions, lanes)
    return {seed: answers[lane_of(arm, seed)] for seed in due}


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=LOOP_COMPILER)
def _train_lanes(
    architecture: Architecture,
    method: OptimizerSpec,
    precisions: Precisions,
    lanes: Sequence[tuple[object, ...]],
) -> list[Answer]:
    def one(state: TrainState, *arguments: object) -> Answer:
        # Not the jitted function, since compiler options are for the outermost one alone.
        return inspect.unwrap(train_step)(architecture, method, state, precisions, *arguments)

    stacked = jax.vmap(one)(*jax.tree.map(lambda *each: jnp.stack(each), *lanes))
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(lanes))]


@dataclasses.dataclass
class TrainingRun:
    architecture: Architecture
    dataset: Dataset
    arm: Arm
    seed: int
    placement: Placement
    checkpoints: Checkpoints
    on_progress: Callable[[int, Curves], None]
    on_sample: Callable[[int, Sample], None] | None  # without it, there is no telemetry at all

    def __post_init__(self) -> None:
        self._ends = self.arm.phase_ends()
        self._learning = Learning(self.architecture, self.arm)
        self._in_phase = functools.cache(self._new_precisions)

    def _new_precisions(self, phase: int, training: bool) -> Precisions:
        time = [0, *self._ends][phase] / self.arm.train.steps
        return self.placement.everywhere(self.arm.precisions(time, training=training))

    def _precisions(self, step: int, *, training: bool = True) -> Precisions:
        return self._in_phase(bisect.bisect(self._ends, step), training)

    def _unstacked(self, tree: T) -> T:
        return self.architecture.stacking.unstack(on_host(tree))

    def _culprit(self, state: TrainState, step: int) -> Location | None:
        """The layer and role that first went non-finite, if a rounding or a stored weight did."""
        if self.on_sample is None:
            return None
        sample = self._sample(state, step) if self.arm.train.telemetry_every else None
        for path, x in self._unstacked(state.weights.params).items():
            if not np.isfinite(x).all():
                return {"layer": parent(path) or path, "role": "params"}
        if sample is not None:
            return first_nonfinite(sample)
        return first_nonfinite_in(self.architecture, self.arm, self._next(state, step))

    def _batch(self, step: int) -> np.ndarray:
        return self.dataset.batch(self.seed, step, self.arm.train.batch)

    def _evaluator(self, examples: np.ndarray) -> Evaluator:
        size = self.arm.train.batch
        return Evaluator(self.architecture, examples, size, self.seed, self.placement)

    def _advance(
        self, state: TrainState, step: int, end: int
    ) -> Generator[Request, Answer, tuple[TrainState, np.ndarray]]:
        """Consumes the state after `step` steps, and gives that after `end`."""
        batches = list(map(self._batch, range(step, end)))
        settings, padded, *rest = step_arguments(self.arm.train, batches, self.seed, step)
        arguments = (settings, self.placement.batch(padded, axis=1), *rest)
        phase = bisect.bisect(self._ends, step)
        state, losses = yield Request(phase, state, self._precisions(step), arguments)
        own_units = np.asarray(on_host(losses), np.float64) * self.architecture.example.loss_unit
        return self.placement.state(state), own_units[: end - step]

    def _next(self, state: TrainState, step: int) -> NextStep:
        batch = self.placement.batch(as_arrays(self._batch(step)))
        return NextStep.of(self.arm, state, self._precisions(step), batch, self.seed, step)

    def _sample(self, state: TrainState, step: int) -> Sample:
        """Telemetry of the step that follows."""
        if self.on_sample is None:
            return {}
        sample = sample_step(self.architecture, self.arm, self._next(state, step))
        self.on_sample(step + 1, sample)
        return sample

    def _with_formats_ready(self, state: TrainState, step: int, curves: Curves) -> TrainState:
        """Starts those that are learned from this step on, or at the end decides them."""
        if not self._learning.places:
            return state
        formats, steps = state.weights.formats, self.arm.train.steps
        if step == steps:
            batch = self._evaluator(self._batch(step))
            precisions = self._precisions(step, training=False)

            def loss(formats: Params) -> float:
                placed = self.placement.everywhere(formats)
                return batch.scores(state.weights._replace(formats=placed), precisions)["val_loss"]

            formats = self._learning.decided(formats, loss)
        elif step in (0, *self._ends):
            formats = self._learning.started(self._next(state, step), step)
        self._learning.record(curves, formats, step)
        return state._replace(
            weights=state.weights._replace(formats=self.placement.everywhere(formats))
        )

    def _next_stop(self, step: int) -> int:
        train = self.arm.train
        recording = self._learning.period if self._learning.places else 0
        periods = filter(
            None, (train.eval_every, train.checkpoint_every, train.telemetry_every, recording)
        )
        phase_end = self._ends[bisect.bisect(self._ends, step)]
        most = steps_a_call(train.batch * self.dataset.held_out[:1].nbytes)
        return min(step + most, phase_end, *(step // n * n + n for n in periods))

    def train(self, initial: Weights) -> Training:
        """Trains from the latest checkpoint, or from the start. `drive` runs it."""
        train, steps = self.arm.train, self.arm.train.steps
        assert train.eval_every is not None
        evaluator = self._evaluator(self.dataset.held_out)
        formats = formats_from(self.architecture, self.arm, {})
        initial = initial._replace(histories=self.arm.histories(), formats=formats)
        state = initial_state(
            self.arm.method, initial, self.arm.precisions(0.0).stores, train, self.seed
        )
        curves = {
            key: np.full(steps, np.nan)
            for key in ("train_loss", *validation_columns(self.architecture.task))
        }
        curves |= self._learning.empty_curves()

        def snapshot() -> dict[str, Any]:
            weights, optimizer = self._unstacked((state.weights, state.optimizer))
            return {"weights": weights, "optimizer": optimizer, "curves": curves}

        step, saved = self.checkpoints.latest(snapshot)
        if saved is not None:
            curves = saved.pop("curves")
            state = state._replace(**{k: self.architecture.stacked(v) for k, v in saved.items()})
        state = self.placement.state(state)

        while step < steps:
            state = self._with_formats_ready(state, step, curves)
            end, before = self._next_stop(step), self.placement.state(_copy(state))
            state, losses = yield from self._advance(state, step, end)
            good = int(np.argmin(np.append(np.isfinite(losses), False)))
            curves["train_loss"][step : step + good] = losses[:good]
            if step + good < end:  # back to just before it went wrong, to see where
                state = (yield from self._advance(before, step, step + good))[0] if good else before
                culprit = self._culprit(state, step + good)
                return self._outcome(curves, state, step + good + 1, culprit)
            if (step := end) == steps:
                state = self._with_formats_ready(state, step, curves)
            if step % train.eval_every == 0 or step == steps:
                scores = evaluator.scores(state.weights, self._precisions(step, training=False))
                if step == steps and not math.isfinite(scores["val_loss"]):
                    return self._outcome(curves, state, step, self._culprit(state, step))
                for key, score in scores.items():
                    curves[key][step - 1] = score
            if train.telemetry_every and (step % train.telemetry_every == 0 or step == steps):
                self._sample(state, step)
            if step % train.checkpoint_every == 0 and step < steps:
                self.checkpoints.save(step, snapshot())
            self.on_progress(step, curves)
        self.checkpoints.save_weights(self._unstacked(state.weights))
        return self._outcome(curves, state, None, None)

    def _outcome(
        self, curves: Curves, state: TrainState, at: int | None, where: Location | None
    ) -> Outcome:
        train, val = curves["train_loss"], curves["val_loss"]
        outcome = Outcome(
            status="diverged" if at else "ok",
            diverged_at=at,
            diverged_in=where,
            val_loss=None if at else float(val[-1]),
            train_losses=train[np.isfinite(train)].tolist(),
            val_losses=measured(val),
            val_accuracies=measured(curves["val_accuracy"]) if "val_accuracy" in curves else None,
            learned=self._learning.outcome(curves),
        )
        optimizer = state.optimizer
        if isinstance(optimizer, LossScaleState):
            outcome.skipped_steps = int(optimizer.skipped)
            outcome.loss_scale = float(optimizer.scale)
            optimizer = optimizer.inner
        if isinstance(optimizer, StoredState):
            outcome.underflow = {field: float(x) for field, x in optimizer.underflow.items()}
            outcome.stalled = float(optimizer.stalled)
        return outcome


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
