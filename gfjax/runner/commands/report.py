"""`report` and `load_model`: from a folder of runs to its probes, results and page, or a model."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from flax import nnx

from gfjax.analysis.sequential import FIRST_LOOK
from gfjax.data.dataset import outputs_of
from gfjax.errors import GfjaxError, unknown
from gfjax.files import PathLike
from gfjax.policy import Policy
from gfjax.progress import Progress
from gfjax.reports.display import shown
from gfjax.reports.tables import csv_text
from gfjax.results.runs import Probe, RunRecord, RunResults, final_numbers
from gfjax.results.telemetry import RunSample
from gfjax.runner.config.schema import export_kinds, positive
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment, load_config
from gfjax.runner.model.functions import recall_functions
from gfjax.runner.model.learned import final_policy, learned_at
from gfjax.runner.store.corrections import arm_corrections
from gfjax.runner.store.folder import NUMERICS_VERSION, numerics_of, read_remade, write_json
from gfjax.runner.store.metrics import columns_of, metric_rows
from gfjax.runner.store.reuse import is_unchanged
from gfjax.runner.store.runs import Manifest, Outcomes, RunStore, probe_id
from gfjax.runner.training.initial import initial_losses
from gfjax.runner.training.learning import formats_from
from gfjax.runner.training.probes import Evaluator
from gfjax.runner.training.stopping import Stopping
from gfjax.runner.training.summary import constant_loss, summarise
from gfjax.runner.training.tuning import Choice, as_chosen, choose


def report(
    folder: PathLike,
    *,
    baseline: str | None = None,
    resolve: Sequence[float] | None = None,
    export: Sequence[str] = (),
    progress: bool = True,
    margin: float | None = None,
) -> dict[str, Any]:
    """Rebuilds results.json, metrics.csv and report.html from the runs that a folder holds.

    Args:
        folder: The `out` of an earlier `run`, finished or not. The data is not needed.
        baseline: The arm to compare with. By default the first.
        resolve: Differences in the loss, for each of which to say how many seeds it takes.
            By default 0.1, 0.01 and 0.001; in a regression, times the targets' variance.
        export: As for `run`.
        progress: As for `run`.
        margin: As for `run`, for this report alone. By default the one that `run` had.
            Under `seeds: auto`, neither it nor `baseline` changes which seeds each arm has.

    >>> gf.runner.report(folder)
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ... holds no experiment; name the folder that `gfjax run` wrote
    """
    sizes = None if resolve is None else [positive("`resolve=`", size) for size in resolve]
    margin = None if margin is None else positive("`margin=`", margin)
    kinds = export_kinds(export)
    store, display = RunStore(folder), Progress(progress)
    store.experiment()
    with store.held(display.say):
        experiment, _ = stored_experiment(store)
        return shown(conclude(store, experiment, baseline, margin, sizes, kinds, display))


def load_model(folder: PathLike, arm: str | None = None, *, seed: int | None = None) -> nnx.Module:
    """A run's trained model, as an NNX module that computes in float32, whichever arm it is.

    The arm's formats are not applied, and its weights are the stored ones, before the role
    `weights` rounds them. To score what the arm computes, give it the arm's policy with
    `gf.nn.set_policy` or `gf.simulate`. `run` has an example. It takes features as the data has
    them, and a regression's predicts in the targets' own units.

    Args:
        folder: The `out` of an earlier `run`. Nothing in it is changed.
        arm: By default the first.
        seed: By default the first.

    >>> gf.runner.load_model(folder, "gf16")
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ... holds no experiment; name the folder that `gfjax run` wrote
    """
    store = RunStore(folder)
    experiment, manifest, run, _ = finished_run(store, arm, seed)
    architecture = experiment.architecture(outputs_of(manifest["data"]))
    weights = store.checkpoints(run).weights(architecture.shapes)
    return architecture.users_model(jax.device_put(weights))


def finished_run(
    store: RunStore, arm: str | None, seed: int | None
) -> tuple[Experiment, Manifest, str, RunRecord]:
    """With its id. By default, the first arm's first."""
    experiment, manifest, _ = _as_it_stands(*stored_experiment(store), store.outcome)
    arm = next(iter(experiment.arms)) if arm is None else arm
    seed = experiment.seeds[0] if seed is None else seed
    if arm not in experiment.arms:
        raise unknown("arm", arm, experiment.arms)
    if not (runs := manifest["runs"][arm]):
        raise GfjaxError(f"{arm} has no final weights: it diverged at every point of `tune`")
    if seed not in (seeds := list(experiment.seeds[: len(runs)])):
        raise GfjaxError(f"there is no seed {seed!r} of {arm}; choose from {seeds}")
    run = runs[seeds.index(seed)]
    if (outcome := store.outcome(run)) is None or outcome.status != "ok":
        cause = "diverged" if outcome else "is unfinished; run the config again"
        raise GfjaxError(f"{arm} has no final weights for seed {seed}: that run {cause}")
    return experiment, manifest, run, outcome


def stored_experiment(store: RunStore) -> tuple[Experiment, Manifest]:
    """The folder's last experiment, and its manifest."""
    manifest = store.experiment()
    recall_functions(store.path)
    experiment = load_config(manifest["config"], facts=manifest["data"])
    architecture = experiment.architecture(outputs_of(manifest["data"]))
    if not is_unchanged(architecture, manifest["model"], manifest.get("traced")):
        loss = f", or the loss {experiment.task.own.name}()," if experiment.task.own else ""
        raise GfjaxError(
            f"{experiment.origin.description}{loss} has changed since {store.path} was trained; "
            "restore it, or run the config again"
        )
    return experiment, manifest


def _as_it_stands(
    experiment: Experiment, manifest: Manifest, outcome: Outcomes
) -> tuple[Experiment, Manifest, dict[str, Choice]]:
    """With each arm at its tuned values, and with only the runs that it has or is due to have."""
    manifest = manifest.copy()
    if choices := choose(manifest, outcome):
        experiment, manifest["runs"] = as_chosen(experiment, manifest, choices)
        manifest["config"] = experiment.as_data()
    if experiment.max_seeds:
        manifest["runs"] = Stopping(experiment, manifest["runs"], outcome).due().runs
    return experiment, manifest, choices


def conclude(
    store: RunStore,
    experiment: Experiment,
    baseline: str | None,
    margin: float | None,
    resolve: Sequence[float] | None,
    export: Collection[str],
    display: Progress,
) -> RunResults:
    """The caller holds the folder, whose last experiment this is."""
    from gfjax.reports.html.run_page import run_page

    # Each is read once, or a run that another command ends meanwhile would seem an arm's last.
    outcome = functools.cache(store.outcome)
    experiment, manifest, choices = _as_it_stands(experiment, store.experiment(), outcome)
    experiment = dataclasses.replace(experiment, margin=margin or experiment.margin)
    baseline = next(iter(experiment.arms)) if baseline is None else baseline
    if baseline not in experiment.arms:
        raise unknown("arm", baseline, experiment.arms)
    records = {name: list(map(outcome, runs)) for name, runs in manifest["runs"].items()}
    probes = _probe_all(experiment, manifest, baseline, store, display)
    architecture = experiment.architecture(outputs_of(manifest["data"]))
    constant = constant_loss(architecture, store.held_out())
    before = initial_losses(experiment, manifest, store, display)
    results = summarise(
        experiment, manifest, baseline, records, choices, probes, resolve, constant, before
    )
    rows = metric_rows(experiment, records)
    plans = {name: arm.plan for name, arm in experiment.arms.items()}
    summaries = {name: arm.summary() for name, arm in experiment.arms.items()}
    samples = _samples(store, experiment, results)
    page = run_page(results, experiment.origin.description, plans, summaries, rows, samples)
    metrics = csv_text([columns_of(experiment.task), *(row.values() for row in rows)])
    store.publish(page, export, display.say, **{"metrics.csv": metrics})
    return results


def _probe_ids(manifest: Manifest, name: str, arm: Arm) -> list[str]:
    """That of the runs' own release comes first, so that a probe which it stored is kept."""
    today = arm_corrections(arm)
    then = [each for each in today if each in manifest.get("corrections", {}).get(name, [])]
    return [probe_id(arm, numerics_of(manifest), then), probe_id(arm, NUMERICS_VERSION, today)]


def _probe_all(
    experiment: Experiment, manifest: Manifest, baseline: str, store: RunStore, display: Progress
) -> dict[str, list[Probe]]:
    """Each arm's probes of the baseline's final weights, for the seeds that have such weights.

    Automatic seeds are added for the loss's noise, so probes keep to the first three.
    """
    seeds = experiment.seeds[:FIRST_LOOK] if experiment.max_seeds else experiment.seeds
    runs = {name: dict(zip(seeds, own, strict=False)) for name, own in manifest["runs"].items()}
    architecture = experiment.architecture(outputs_of(manifest["data"]))
    train = experiment.arms[baseline].train
    float32 = Arm.of(Policy(), architecture, train.model_copy(update={"loss_scale": None}))
    examples = store.held_out()
    names = {name: _probe_ids(manifest, name, arm) for name, arm in experiment.arms.items()}
    probes: dict[str, list[Probe]] = {name: [] for name in experiment.arms}
    with display.bar("probes", len(runs[baseline])) as advance:
        for done, (seed, run) in enumerate(runs[baseline].items()):
            if (outcome := store.outcome(run)) is None or outcome.status != "ok":
                continue
            evaluator = Evaluator(architecture, examples, train.batch, seed)
            paths, formats = {}, {}
            for name, arm in experiment.arms.items():
                ids, own_run = names[name], runs[name].get(seed)
                if learned_at(arm.plan, 1.0):  # it is probed with what its own run learned
                    own = store.outcome(own_run) if own_run else None
                    if own is None or own.status != "ok":
                        continue
                    ids = [f"{each}-{own_run}" for each in ids]
                    formats[name] = final_numbers(own.learned)
                paths[name] = store.probe_path(run, ids)
            if not all(map(read_remade, paths.values())):
                weights = architecture.stacked(store.checkpoints(run).weights(architecture.shapes))
                reference = evaluator.probe(weights, float32)
            for name, path in paths.items():
                advance(done, name)
                if not read_remade(path):
                    arm = experiment.arms[name]
                    numbers = formats_from(architecture, arm, formats.get(name, {}))
                    probed = evaluator.probe(weights._replace(formats=numbers), arm)
                    write_json(path, probed.against(reference, architecture.task).model_dump())
                probes[name].append(Probe.model_validate(read_remade(path)))
    return probes


def _samples(store: RunStore, experiment: Experiment, results: RunResults) -> dict[str, RunSample]:
    """Each arm's last telemetry, of a seed that diverged or else of the first."""
    found = {}
    for name, arm in results.arms.items():
        i = next((i for i, step in enumerate(arm.diverged_at) if step), 0)
        if arm.runs and (sample := store.last_sample(arm.runs[i])):
            plan = experiment.arms[name].plan
            if arm.status == "ok" and (numbers := final_numbers(arm.learned[i])):
                architecture = experiment.architecture(outputs_of(results.data))
                plan = architecture.plan(final_policy(plan, numbers))
            found[name] = RunSample(results.seeds[i], sample["step"], sample["layers"], plan)
    return found
