"""Trains the runs that a folder lacks, sharing them out with any other command at work there."""

import contextlib
import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gfjax.data.corpus import load_corpus
from gfjax.data.dataset import Dataset, outputs_of
from gfjax.errors import GfjaxError, located
from gfjax.files import write_file
from gfjax.models.memory import available
from gfjax.policy.cost import multiply_adds
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.progress import Progress
from gfjax.reports.tables import listed
from gfjax.results.runs import Outcome, environment, final_numbers
from gfjax.runner.config.seeds import SEED_KEYS
from gfjax.runner.devices import Placement, Steps, complete, on_first, width_for
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.learned import final_policy
from gfjax.runner.model.task import CLASSIFY, LANGUAGE, Task
from gfjax.runner.store.folder import locked
from gfjax.runner.store.metrics import Curves, Log
from gfjax.runner.store.runs import Ids, RunStore
from gfjax.runner.training.loop import TrainingRun, drive, lane_of
from gfjax.runner.training.stopping import Stopping

# Parameters, gradients and moments; and the copy of them that lets a divergence be traced.
_COPIES = {"adamw": 8, "sgd": 6}


def prepare(experiment: Experiment) -> tuple[Dataset, Placement]:
    """Reads the data, and checks what depends on it or on the machine."""
    with located(experiment.source):
        placement = Placement(experiment.mesh)
        for name, arm in experiment.variants():
            with located(f"arms.{name}"):
                arm.check_loss_scale()
        with located("data"):
            context, checkpoint = experiment.model.context, experiment.origin.checkpoint
            dataset: Dataset = experiment.arrays or load_corpus(
                experiment.data, context, checkpoint
            )
        outputs = experiment.architecture(outputs_of(dataset.facts)).checked_outputs()
        may_classify = outputs > 1 and experiment.model.outputs != 1
        if experiment.arrays and (may_classify or experiment.task is CLASSIFY):
            experiment.arrays.check_labels(outputs)
        _check_memory(experiment, outputs_of(dataset.facts))
    return dataset, placement


def _check_memory(experiment: Experiment, outputs: int) -> None:
    """It counts only what is certain, so a model that passes may still run out."""
    architecture, mesh, limit = experiment.architecture(outputs), experiment.mesh, available()
    count = sum(math.prod(x.shape) for x in architecture.shapes.params.values())
    trains = (arm.train for _, arm in experiment.variants())
    for batch, seeds, optimizer in {(t.batch, t.vmap_seeds or 1, t.optimizer) for t in trains}:
        state = 4 * _COPIES[optimizer] * count / (mesh.data if mesh.shard_params else 1)
        # One map of attention. Where that is too much, even tracing the model would not fit.
        kept = 4 * batch * architecture.sequence_length**2
        if state + kept / mesh.data < limit:
            works = [work for row in architecture.workload(batch).values() for work in row]
            kept = 4 * sum(w.count * w.rows * w.columns for w in works)
            if experiment.origin.is_factory:  # a stack computes its operands again
                kept += 4 * sum(w.count * w.rows * w.summed for w in works)
        if (needed := seeds * (state + kept / mesh.data)) > limit:
            shorter = "model.context" if experiment.task is LANGUAGE else "the number of patches"
            raise GfjaxError(
                f"training needs about {needed / 1e9:,.1f} GB of memory or more: "
                f"{seeds * state / 1e9:,.1f} GB for {count:,} parameters and their state, and the "
                f"rest for activations. The device has {limit / 1e9:,.1f} GB. Lower model.width, "
                f"model.layers, {shorter} or train.batch, or spread the run over a `mesh`"
            )


class Job(NamedTuple):
    """Runs of one arm that train together: one, unless its seeds are batched."""

    arm: str
    runs: dict[int, str]  # by seed


def jobs_of(experiment: Experiment, ids: Ids) -> list[Job]:
    """Seed by seed, so that an experiment stopped early still has pairs."""
    jobs: dict[tuple[str, int], Job] = {}
    taken, seen = Counter[tuple[str, int]](), set()
    for i, seed in enumerate(experiment.seeds):
        for name, runs in ids.items():
            if runs and (run := runs[i]) not in seen:
                seen.add(run)
                lane = name, lane_of(experiment.arms[name], seed)
                jobs.setdefault((name, taken[lane]), Job(name, {})).runs[seed] = run
                taken[lane] += 1
    return list(jobs.values())


def _ending(outcome: Outcome, task: Task) -> str:
    if outcome.status != "ok":
        return f"diverged at step {outcome.diverged_at}"
    loss = f"val loss {outcome.val_loss:{'.4f' if task.has_logits else '#.5g'}}"
    return loss if outcome.accuracy is None else f"{loss}, accuracy {outcome.accuracy:.1%}"


@dataclasses.dataclass
class Worker:
    experiment: Experiment
    dataset: Dataset
    placement: Placement
    store: RunStore
    display: Progress
    log: Log

    def __post_init__(self) -> None:
        self._architecture = self.experiment.architecture(outputs_of(self.dataset.facts))
        self._initial_weights = functools.lru_cache(1)(self._architecture.initial_weights)
        self._config, self._done, self._total = self.experiment.as_data(), 0, 0

    def finish(self, ids: Ids, share: slice = slice(None)) -> None:
        """Trains these runs, or a share of their jobs."""
        jobs = jobs_of(self.experiment, ids)[share]
        runs = [run for job in jobs for run in job.runs.values()]
        missing = self._unfinished(jobs)
        count = sum(len(job.runs) for job in missing)
        if stored := len(runs) - count:
            self.display.say(f"Reusing {stored} stored run(s); {count} to train.")
        self.log.expect(ids)
        self._complete(missing, runs)

    def finish_open(self, ids: Ids) -> None:
        """Adds a seed at a time to each arm that is still open, and to the first, the baseline.

        A job of batched seeds trains whole, since its empty lanes would cost as much.
        """
        stopping, reached = Stopping(self.experiment, ids, self.store.outcome), None
        job_of = {run: job for job in jobs_of(self.experiment, ids) for run in job.runs.values()}
        while (due := on_first(stopping.due)).runs != reached:
            runs = [run for own in due.runs.values() for run in own]
            if reached is None and (stored := len({*runs} - {*due.lacking})):
                self.display.say(f"Reusing {stored} stored run(s).")
            if due.open:
                count, most = (
                    max(len(due.runs[name]) for name in due.open),
                    len(self.experiment.seeds),
                )
                self.display.say(
                    f"Still open, at {count} of up to {most} seeds: {listed(due.open)}"
                )
            self.log.expect(due.runs)
            jobs = [job_of[run] for run in dict.fromkeys(due.lacking)]
            self._complete(self._unfinished(jobs), runs)
            reached = due.runs

    def _unfinished(self, jobs: list[Job]) -> list[Job]:
        return [job for job in on_first(lambda: list(map(self._missing, jobs))) if job.runs]

    def _complete(self, jobs: list[Job], logged: list[str]) -> None:
        """What another command is training is left for last, and then waited for."""
        self._total = self._done + sum(len(job.runs) for job in jobs)
        self._log_stored(logged)
        waiting = functools.partial(self.display.say, "Waiting for a run of another command")
        with self.display.bar("all runs", self._total) as advance:
            advance(self._done, "")

            def steps(job: Job, on_wait: Callable[[], None] | None) -> Steps:
                with contextlib.ExitStack() as locks:
                    yield from self._train(on_first(self._claim, job, locks, on_wait))
                advance(self._done, "")

            complete((steps(job, None) for job in jobs), self._width())
            complete(steps(job, waiting) for job in jobs)
        self._log_stored(logged)  # those that another command has trained meanwhile

    def _log_stored(self, runs: Iterable[str]) -> None:
        for run in filter(self.log.wants, runs):
            if outcome := self.store.outcome(run):
                self.log.end(run, outcome)

    def _width(self) -> int:
        if self.experiment.mesh.data > 1:
            return 1
        trains = (arm.train for arm in self.experiment.arms.values())
        sizes = ((t.vmap_seeds or 1, self._architecture.workload(t.batch)) for t in trains)
        return width_for(max(lanes * multiply_adds(workload) for lanes, workload in sizes))

    def _missing(self, job: Job) -> Job:
        return Job(job.arm, {s: run for s, run in job.runs.items() if not self.store.outcome(run)})

    def _claim(
        self, job: Job, locks: contextlib.ExitStack, on_wait: Callable[[], None] | None
    ) -> Job:
        # In one order for all commands, so that no two can wait for each other.
        ours = {
            seed: run
            for seed, run in sorted(self._missing(job).runs.items())
            if locks.enter_context(locked(self.store.run_folder(run), on_wait))
        }
        return self._missing(Job(job.arm, ours))

    def _train(self, job: Job) -> Steps:
        if not job.runs:
            return
        arm, began = self.experiment.arms[job.arm], time.monotonic()
        label = f"{job.arm}, seed {', '.join(map(str, job.runs))}"
        with self.display.bar(label, arm.train.steps) as advance:
            advance(0, "compiling")

            def on_progress(run: str, step: int, curves: Curves) -> None:
                advance(step, f"loss {curves['train_loss'][step - 1]:#.4g}")
                self.log.reach(run, step, curves)

            runs = {
                seed: TrainingRun(
                    self._architecture,
                    self.dataset,
                    arm,
                    seed,
                    self.placement,
                    self.store.checkpoints(run),
                    functools.partial(on_progress, run),
                    functools.partial(on_first, self.store.save_sample, run),
                ).train(self._initial_weights(seed))
                for seed, run in job.runs.items()
            }

            def on_end(seed: int, outcome: Outcome) -> None:
                on_first(self._record, job, seed, outcome, time.monotonic() - began)
                self.log.end(job.runs[seed], outcome)

            yield from drive(self._architecture, arm, runs, on_end)

    def _record(self, job: Job, seed: int, outcome: Outcome, seconds: float) -> None:
        own = {"seeds": [seed], "arms": {job.arm: self._config["arms"][job.arm]}}
        shared = {key: value for key, value in self._config.items() if key not in SEED_KEYS}
        record = {"config": shared | own, "data": self.dataset.facts, **environment()}
        if outcome.learned and outcome.status == "ok":
            policy = final_policy(
                self.experiment.arms[job.arm].plan, final_numbers(outcome.learned)
            )
            text = policy_file(policy_as_data(policy), f"What {job.arm} learned with seed {seed}")
            write_file(self.store.run_folder(job.runs[seed]) / "policy.yaml", text)
        self.store.save_outcome(job.runs[seed], record | outcome.model_dump())
        self.store.checkpoints(job.runs[seed]).discard()
        self._done += 1
        ending = _ending(outcome, self.experiment.task)
        self.display.say(
            f"[{self._done}/{self._total}] {job.arm}, seed {seed}: {ending} ({seconds:.1f} s)"
        )
