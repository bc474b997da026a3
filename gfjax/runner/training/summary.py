"""From an experiment's stored runs to its results: each arm against the baseline, seed by seed."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gfjax.analysis.statistics import Paired, is_open, paired, seeds_needed, verdict
from gfjax.data.dataset import as_arrays, outputs_of
from gfjax.reports.training import finding, mean_of, remarks
from gfjax.results.runs import (
    MARGIN,
    Delta,
    Environment,
    Outcome,
    Probe,
    RunRecord,
    RunResults,
    TrainedArm,
)
from gfjax.runner.model.architecture import Architecture
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.task import CLASSIFY, LANGUAGE
from gfjax.runner.store.runs import Manifest
from gfjax.runner.training.stopping import margin_of
from gfjax.runner.training.tuning import Choice

Runs = list[RunRecord | None]  # by seed; None if not finished
_RESOLVE = (0.1, 0.01, 0.001)  # as multiples of `Example.loss_unit`


def summarise(
    experiment: Experiment,
    manifest: Manifest,
    baseline: str,
    records: dict[str, Runs],
    choices: dict[str, Choice],
    probes: dict[str, list[Probe]],
    sizes: Sequence[float] | None,
    constant: float | None,
    initial_losses: dict[str, float | None],
) -> RunResults:
    architecture = experiment.architecture(outputs_of(manifest["data"]))
    unit = experiment.example.loss_unit
    by_baseline = [run.val_loss if run else None for run in records[baseline]]
    losses = [loss for loss in by_baseline if loss is not None]
    margin = margin_of(experiment, by_baseline)
    rule = functools.partial(
        paired, margin=margin, max_seeds=experiment.max_seeds, comparisons=experiment.comparisons
    )
    sizes = [unit * size for size in _RESOLVE] if sizes is None else sizes
    has_learned = None
    if losses and constant is not None:
        # A model that ignores its inputs may beat the constant by up to 1% by chance.
        has_learned = statistics.fmean(losses) < constant - MARGIN * abs(constant)
    arms, by_seed = {}, TrainedArm.model_fields.keys() & Outcome.model_fields.keys() - {"status"}
    for name, runs in records.items():
        own = experiment.arms[name]
        arm = Arm.of(own.plan.policy, architecture, own.train)  # with the true vocabulary
        difference, gaps = _difference(records[baseline], runs, rule)
        judged = difference.verdict
        if judged == "equivalent" and has_learned is False:  # no margin then shows it harmless
            judged = verdict(difference.low, difference.high, margin=-math.inf)
        has_failed = _has_diverged(runs) or _has_diverged(records[baseline])
        is_undecided = difference.mean is None or is_open(difference, margin)
        wanted = sizes if difference.verdict and gaps and name != baseline else ()
        lists: dict[str, Any] = {key: [getattr(run, key, None) for run in runs] for key in by_seed}
        arms[name] = TrainedArm(
            status="diverged" if _has_diverged(runs) else "ok" if all(runs) else "incomplete",
            delta=Delta.of(difference),
            verdict=judged,
            equivalent=judged == "equivalent",
            open=is_undecided and not has_failed and name != baseline,
            **(choices[name]._asdict() if name in choices else {}),
            seeds_needed={f"{size:g}": seeds_needed(gaps, size) for size in wanted},
            kl=mean_of([probe.kl for probe in probes[name]]),
            output_mse=mean_of([probe.output_mse for probe in probes[name]]),
            gradient_sqnr_db=mean_of([probe.gradient_sqnr_db for probe in probes[name]]),
            bits=arm.bits(architecture),
            **arm.silicon(experiment.memory),
            initial_loss=initial_losses.get(name),
            weight_bytes=arm.weight_bytes(architecture.shapes.params),
            **lists,
            warnings=arm.plan.warnings(),
            runs=manifest["runs"][name],
        )
        if experiment.task is CLASSIFY:
            arms[name].accuracy = [run.accuracy if run else None for run in runs]
            arms[name].accuracy_delta = Delta.of(
                _difference(records[baseline], runs, rule, "accuracy")[0]
            )
    finished = [run for runs in records.values() for run in runs if run]
    environments = [Environment(versions=run.versions, device=run.device) for run in finished]
    results = RunResults(
        name=manifest["name"],
        task=experiment.task.name,
        baseline=baseline,
        seeds=list(experiment.seeds[: max(map(len, records.values()))]),
        max_seeds=experiment.max_seeds,
        comparisons=experiment.comparisons,
        tune=experiment.tune,
        margin=margin,
        energy_per=experiment.task.counts,
        memory=experiment.memory,
        constant_loss=constant,
        beats_constant=has_learned,
        remarks=remarks(arms),
        arms=arms,
        sweeps=manifest["sweeps"],
        data=manifest["data"],
        config=manifest["config"],
        environments=list({repr(each): each for each in environments}.values()),
    )
    results.finding = finding(results, unit)
    return results


def _has_diverged(runs: Runs) -> bool:
    """An arm has no runs if it diverged at every point of `tune`."""
    return not runs or any(run and run.status == "diverged" for run in runs)


def _difference(
    baseline: Runs, runs: Runs, rule: Callable[..., Paired], of: str = "val_loss"
) -> tuple[Paired, list[float]]:
    """Over the seeds that both sides have finished. Any divergence leaves no figure."""
    if _has_diverged(runs):
        return Paired(None, None, None, "diverged"), []
    losses = ([getattr(run, of, None) for run in side] for side in (baseline, runs))
    pairs = [(a, b) for a, b in zip(*losses, strict=False) if a is not None and b is not None]
    if not pairs or _has_diverged(baseline):
        return Paired(None, None, None, None), []
    return rule(*zip(*pairs, strict=True)), [b - a for a, b in pairs]


def constant_loss(architecture: Architecture, held_out: np.ndarray) -> float | None:
    """A constant prediction's. Beside a baseline that is no better, any format looks safe."""
    if architecture.task is LANGUAGE:
        return None
    targets, shape = as_arrays(held_out)[1], architecture.outputs(2).shape[1:]
    losses_of, means = jax.jit(architecture.losses_of), []
    for constant in _constants(targets, math.prod(shape)):
        outputs = np.broadcast_to(
            constant.astype(np.float32).reshape(shape), (len(targets), *shape)
        )
        means.append(np.mean(np.asarray(losses_of(outputs, targets), np.float64)))
    lowest = min(filter(math.isfinite, means), default=None)
    return None if lowest is None else float(lowest) * architecture.example.loss_unit


def _constants(targets: np.ndarray, outputs: int) -> list[np.ndarray]:
    """A few to try, among which is the best for `classify` and `regress`."""
    size = targets[0].size
    if size == outputs:
        return [np.zeros(outputs), targets.mean(0, np.float64), np.median(targets, axis=0)]
    if size == 1 and targets.dtype.kind == "i":
        shares = np.bincount(targets.ravel(), minlength=outputs) / len(targets)
        return [np.log(np.maximum(shares, 1e-30))]
    return [np.zeros(outputs)]
