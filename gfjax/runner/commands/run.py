"""`run`: from a config to a folder of runs."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gfjax.data.dataset import outputs_of
from gfjax.data.tables import how_read
from gfjax.errors import GfjaxError
from gfjax.files import PathLike
from gfjax.progress import Progress
from gfjax.reports.display import run_again, shown
from gfjax.results.runs import RunResults
from gfjax.runner.commands.report import conclude
from gfjax.runner.config.schema import export_kinds, positive, read_share
from gfjax.runner.devices import heed_sigterm, is_first, on_first
from gfjax.runner.model.experiment import ConfigLike, Experiment, load_config
from gfjax.runner.model.functions import remember_functions
from gfjax.runner.store.corrections import corrections_by_arm
from gfjax.runner.store.metrics import Log
from gfjax.runner.store.reuse import choose_runs, reuse_notes, traced
from gfjax.runner.store.runs import Manifest, RunStore
from gfjax.runner.store.tensorboard import EventWriter
from gfjax.runner.training.tuning import (
    as_chosen,
    choose,
    described,
    trial_ids,
    trials_of,
    tuning_runs,
)
from gfjax.runner.training.worker import Worker, prepare


def run(
    config: ConfigLike,
    out: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    shard: str = "0/1",
    export: Sequence[str] = (),
    progress: bool = True,
    margin: float | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    tensorboard: PathLike | None = None,
) -> dict[str, Any]:
    """Trains every arm with every seed, and writes results.json, metrics.csv and report.html.

    Runs that the folder already holds are reused, and unfinished ones resume. Commands that work
    on one folder at once share its runs out.

    Args:
        config: A YAML file, the name of a bundled config, or a dict. In a dict, `task` and
            `model.factory` may be the functions themselves.
        out: The folder to write to. By default `runs/` and the config's name.
        overrides: Changes such as `"train.steps=100"`.
        shard: `"I/N"` trains only every Nth run, beginning with run I, counted from 0.
            With `seeds: auto` or `tune` it trains every Nth arm, and the baseline as it needs it.
        export: Any of `csv` and `tex` for the tables, and `svg` and `pdf` for the figures.
        progress: Whether to show progress on standard error.
        margin: The largest difference in the loss that does not matter. It takes the place of
            the config's `margin`. By default 0.01 nats, or 1% of a loss in other units.
        on_log: It gets each row of metrics.csv as a dict, as training reaches it; those of stored
            runs come at once. If it raises, the error waits until the results are written.
        tensorboard: A folder in which to write the same rows as event files.

    Returns:
        What results.json holds.

    >>> config = {
    ...     "model": {"layers": 1, "width": 16, "heads": 2, "context": 8},
    ...     "train": {"steps": 4, "telemetry_every": 0},
    ...     "arms": {"fp32": "fp32", "gf16": "gf16"},
    ... }
    >>> gf.runner.run(config, out=folder, progress=False)["arms"]["gf16"]["bits"]
    16.0
    >>> gf.runner.load_model(folder, "gf16", seed=2).head.kernel.shape[0]
    16
    """
    (index, count), kinds = read_share("`shard=`", shard), export_kinds(export)
    if on_log is not None and not callable(on_log):
        raise GfjaxError(f"`on_log=` is a function of one row, such as print; got {on_log!r}")
    heed_sigterm()
    display = Progress(progress)
    with display.bar("reading the config and the model"):
        experiment = load_config(config, overrides)
    if margin is not None:
        experiment = dataclasses.replace(experiment, margin=positive("`margin=`", margin))
    store = on_first(RunStore, Path("runs", experiment.name) if out is None else out)
    events = None if tensorboard is None else EventWriter.of(tensorboard, store.path)
    for name, arm in experiment.arms.items():
        display.warn(name, arm.plan)
    with display.bar("reading the data"):
        dataset, placement = prepare(experiment)
    for line in how_read(dataset.facts):
        display.say(line)
    architecture = experiment.architecture(outputs_of(dataset.facts))
    ids = on_first(choose_runs, store, experiment, dataset.facts)
    manifest: Manifest = {
        "name": experiment.name,
        "config": experiment.as_data(),
        "model": architecture.source_identity,
        "data": dataset.facts,
        "runs": ids | {name: [] for name in experiment.candidates},
        "sweeps": experiment.sweeps,
        "corrections": corrections_by_arm(experiment),
    }
    if architecture.is_traced:
        manifest["traced"] = traced(architecture)
    if experiment.tune:
        tuning_data = dataset.for_tuning()
        facts = dataset.facts, tuning_data.facts
        manifest["tuning"] = on_first(tuning_runs, store, experiment, *facts)

    def begin() -> None:
        with store.held(display.say):
            for note in reuse_notes(store, experiment, manifest):
                display.say(note)
            store.renew(display.say)
            store.begin(manifest, dataset.held_out)

    def end() -> RunResults:
        with store.held(display.say):
            store.begin(manifest, dataset.held_out)  # another config may have begun meanwhile
            stored = load_config(manifest["config"], facts=dataset.facts, loaded=experiment)
            return conclude(store, stored, None, None, None, kinds, display)

    on_first(begin)
    remember_functions(store.path)
    given = {"on_log": on_log, "tensorboard": events} if is_first() else {}
    sinks = {name: sink for name, sink in given.items() if sink is not None}
    is_adaptive = bool(experiment.max_seeds or experiment.tune)
    names = _arms_of_shard(experiment, index, count) if is_adaptive else list(experiment.arms)
    chosen = experiment
    if experiment.tune:
        trials = trials_of(experiment)
        tuner = Worker(trials, tuning_data, placement, store, display, Log(trials, {}, display.say))
        tuner.finish(trial_ids(manifest, names))
        choices = on_first(choose, manifest, store.outcome)
        chosen, ids = as_chosen(experiment, manifest, choices)
        for name in names:
            if name in choices and (values := choices[name].tuned):
                display.say(f"Tuned {name}: {described(values)}")
    log = Log(chosen, sinks, display.say)
    worker = Worker(chosen, dataset, placement, store, display, log)
    ids = {name: ids[name] for name in names}
    if experiment.max_seeds:
        worker.finish_open(ids)
    else:
        worker.finish(ids, slice(None) if is_adaptive else slice(index, None, count))
    results = on_first(end)
    # Another shard may have begun runs since, which these results do not name.
    may_grow = is_adaptive and any(arm.status == "incomplete" for arm in results.arms.values())
    if events and log.is_feeding("tensorboard") and not may_grow:
        events.finish(_runs_with_rows(results))
    if log.failure:
        raise log.failure
    return shown(results, run_again(config, out, overrides, margin))


def _arms_of_shard(experiment: Experiment, index: int, count: int) -> list[str]:
    """Which runs an arm needs depends on its earlier ones, so a shard takes whole arms.

    All shards have the baseline, and so none depends on another. Spare ones help with an arm.
    """
    baseline, *others = experiment.arms
    return [baseline, *others[index % max(len(others), 1) :: count]]


def _runs_with_rows(results: RunResults) -> list[tuple[str, int]]:
    return [
        (name, seed)
        for name, arm in results.arms.items()
        for seed, step in zip(results.seeds, arm.diverged_at, strict=False)
        if step != 1
    ]
