"""A config as a search's target: its damage is the loss after training, less its first arm's."""

import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gfjax.data.dataset import outputs_of
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.files import fingerprint
from gfjax.policy import Policy
from gfjax.policy.export import policy_as_data
from gfjax.results.runs import Outcome, RunResults
from gfjax.runner.devices import complete
from gfjax.runner.model.architecture import Weights
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.checkpoints import Checkpoints
from gfjax.runner.store.journal import read_measured, write_measured
from gfjax.runner.store.runs import schedule_of, setting_of, training_of
from gfjax.runner.training.loop import TrainingRun, drive
from gfjax.runner.training.probes import Evaluator, Probed
from gfjax.runner.training.worker import prepare
from gfjax.search.algorithm import Effort
from gfjax.search.target import SearchTarget

_PROBED_BATCHES = 2
_SEEDS_FOR_AUTO = 5  # a bound needs a number that is fixed beforehand


class Trained(SearchTarget):
    """The search trains with a seed of its own, and the config's seeds verify."""

    measure, training = "loss", True
    passes = 3 + _PROBED_BATCHES

    def __init__(self, experiment: Experiment, folder: Path, run: Callable[..., object]) -> None:
        """`run` is the command, which verifies."""
        if experiment.tune:
            raise GfjaxError(
                "a search or a scan trains every schedule with the same settings, so it cannot "
                "`tune`; add the override tune=null, and set the values in `train`"
            )
        if experiment.max_seeds:
            seeds = experiment.seeds[:_SEEDS_FOR_AUTO]
            experiment = dataclasses.replace(experiment, seeds=seeds, max_seeds=None)
        self._experiment, self._folder, self._run = experiment, folder, run
        self._dataset, self._placement = prepare(experiment)
        batch = experiment.train.batch
        self._architecture = experiment.architecture(outputs_of(self._dataset.facts), batch)
        self._first = next(iter(experiment.arms))
        self._seed = next(seed for seed in itertools.count() if seed not in experiment.seeds)
        self.name, self.syntax = experiment.name, experiment.syntax
        self.task = experiment.task.name
        outputs = (
            "KL from float32" if experiment.task.has_logits else "outputs' squared relative error"
        )
        self.probed = (
            f"On the baseline's final weights: the {outputs}, plus the gradient's squared "
            "relative error"
        )
        self.params = self._architecture.shapes.params
        self.workload = self._architecture.workload(batch)
        self.examples = self._architecture.examples_in(batch)
        self.energy_per, self.memory = experiment.task.counts, experiment.memory
        self.identity = setting_of(experiment, self._dataset.facts, batch) | {
            "baseline": training_of(experiment.arms[self._first]),
            "train": training_of(self.resolve(Policy()))["train"],
            "seeds": experiment.seeds,
        }
        if self._architecture.is_traced:
            own_batch = experiment.arms[self._first].train.batch
            self.identity["baseline's model"] = self._architecture.identity(own_batch)
        self.seen = f"training runs with seed {self._seed}"
        self.unseen = f"paired runs with {counted(len(experiment.seeds), 'other seed')}"

    @property
    def effort(self) -> Effort:
        return Effort(6, 0, (1 / 8, 8))

    def resolve(self, policy: Policy) -> Arm:
        arm = Arm.of(policy, self._architecture, self._experiment.train)
        return dataclasses.replace(arm, among=self.among)

    def _loss(self, arm: Arm, folder: Path) -> float:
        """Inf if it diverges. Its checkpoints let it resume."""
        outcome = read_measured(folder / "outcome.json")
        if outcome is None:
            arm = dataclasses.replace(arm, train=arm.train.model_copy(update={"vmap_seeds": None}))
            where = (self._seed, self._placement, Checkpoints(folder))
            training = TrainingRun(
                self._architecture, self._dataset, arm, *where, lambda *_: None, None
            )
            initial = self._architecture.initial_weights(self._seed)
            runs, ended = {self._seed: training.train(initial)}, dict[int, Outcome]()
            complete([drive(self._architecture, arm, runs, ended.__setitem__)])
            outcome = {"val_loss": ended[self._seed].val_loss}
            write_measured(folder / "outcome.json", outcome)
        return math.inf if outcome["val_loss"] is None else outcome["val_loss"]

    def _trial_folder(self, arm: Arm, *more: str) -> Path:
        program = list(map(schedule_of, self.among))
        name = fingerprint([self.identity, training_of(arm), program, more])
        return self._folder / "trials" / name

    def _baseline(self) -> tuple[float, Path]:
        """Its loss, and the folder that keeps its weights."""
        arm = dataclasses.replace(self._experiment.arms[self._first], among=self.among)
        folder = self._trial_folder(arm, "baseline")
        loss = self._loss(arm, folder)
        if loss == math.inf:
            raise GfjaxError(
                f"the baseline, {self._first}, diverged, so there is nothing to compare with; "
                "lower train.lr, or put another arm first"
            )
        return loss, folder

    @functools.cached_property
    def _probing(self) -> tuple[Evaluator, Weights, Probed]:
        _, folder = self._baseline()
        batch = self._experiment.train.batch
        examples = self._dataset.held_out[: _PROBED_BATCHES * batch]
        evaluator = Evaluator(self._architecture, examples, batch, self._seed)
        weights = Checkpoints(folder).weights(self._architecture.shapes)
        weights = self._architecture.stacked(weights)
        return evaluator, weights, evaluator.probe(weights, self.resolve(Policy()))

    def probe(self, policy: Policy) -> float:
        evaluator, weights, reference = self._probing
        probed = evaluator.probe(weights, self.resolve(policy))
        distance, sqnr_db = probed.distance_from(reference, self._architecture.task)
        if not self._architecture.task.has_logits:  # so that the targets' unit plays no part
            distance /= float(np.square(np.concatenate(reference.outputs), dtype=float).mean()) or 1
        return distance + 10 ** min(-sqnr_db / 10, 300)

    def trial(self, policy: Policy) -> float:
        baseline, _ = self._baseline()
        arm = self.resolve(policy)
        folder = self._trial_folder(arm)
        loss = self._loss(arm, folder)
        shutil.rmtree(folder)
        return loss - baseline

    def leave_evidence(self, policy: Policy) -> None:
        self.verify(policy)  # whose runs are stored by now

    def verify(self, policy: Policy) -> list[float]:
        """An ordinary experiment, with the programs and the bits that `gfjax run` has."""
        config, name = self._experiment.as_data(), "found" if self._first != "found" else "new"
        train = self._experiment.train.model_dump(exclude_none=True)
        arms = {
            self._first: config["arms"][self._first],
            name: {"policy": policy_as_data(policy), "train": train},
        }
        for arm in arms.values():
            arm["train"]["telemetry_every"] = 0
        results = self._run(config | {"arms": arms}, self._folder / "verification", progress=False)
        losses = [arm.val_loss for arm in RunResults.model_validate(results).arms.values()]
        pairs = zip(*losses, strict=True)
        return [math.inf if None in pair else pair[1] - pair[0] for pair in pairs]
