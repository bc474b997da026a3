"""`run` and `report`: from a config to a folder of runs, and from that to the answer."""

import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gfjax.errors import GfjaxError, located, unknown
from gfjax.files import strict, write_text
from gfjax.policy import Policy
from gfjax.runner.arm import Arm
from gfjax.runner.config import ConfigLike, Experiment, load_config
from gfjax.runner.data import Corpus, load_corpus
from gfjax.runner.evaluation import Evaluator
from gfjax.runner.identity import probe_id, run_id
from gfjax.runner.progress import Progress
from gfjax.runner.results import metric_rows, metrics_csv, summarise
from gfjax.runner.store import SCHEMA, Store, environment, read_json, write_json
from gfjax.runner.training import Run

PathLike = str | os.PathLike[str]


def run(
    config: ConfigLike,
    out: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """Trains every arm with every seed, and writes results.json, metrics.csv and report.html.

    Runs that the folder already holds are reused, and unfinished ones resume.

    Args:
        config: A YAML file, the name of a bundled config, or a dict.
        out: The folder to write to. By default `runs/` and the config's name.
        overrides: Changes such as `"train.steps=100"`.
        progress: Whether to show progress on standard error.

    Returns:
        What results.json holds.

    >>> config = {
    ...     "model": {"layers": 1, "width": 16, "heads": 2, "context": 8},
    ...     "train": {"steps": 4, "telemetry_every": 0},
    ...     "arms": {"fp32": "fp32", "gf16": "gf16"},
    ... }
    >>> gf.runner.run(config, out=folder, progress=False)["arms"]["gf16"]["bits"]
    16.0
    """
    experiment = load_config(config, overrides)
    with located(f"{experiment.source}: data"):
        corpus = load_corpus(
            experiment.data, experiment.model.context, experiment.origin.checkpoint
        )
    store = Store(Path("runs", experiment.name) if out is None else Path(out).expanduser())
    ids = {
        name: [run_id(experiment, corpus.facts, arm, seed) for seed in experiment.seeds]
        for name, arm in experiment.arms.items()
    }
    manifest = {
        "name": experiment.name,
        "config": experiment.as_data(),
        "model": experiment.architecture(corpus.facts["vocab"]).identity,
        "data": corpus.facts,
        "runs": ids,
    }
    display = Progress(progress)
    with store.held(lambda: display.say(f"Waiting for another command on {store.folder}")):
        store.begin(manifest, corpus.held_out)
        _train_missing(experiment, corpus, ids, store, display)
        return _conclude(store, None, display)


def report(
    folder: PathLike, *, baseline: str | None = None, progress: bool = True
) -> dict[str, Any]:
    """Rebuilds results.json, metrics.csv and report.html from the runs that a folder holds.

    Args:
        folder: The `out` of an earlier `run`, finished or not. The corpus is not needed.
        baseline: The arm to compare with. By default the first.

    >>> gf.runner.report(folder)
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ... holds no experiment; name the folder that `gfjax run` wrote
    """
    store, display = Store(Path(folder).expanduser()), Progress(progress)
    if store.manifest() is None:
        raise GfjaxError(f"{folder} holds no experiment; name the folder that `gfjax run` wrote")
    with store.held(lambda: display.say(f"Waiting for another command on {store.folder}")):
        return _conclude(store, baseline, display)


def _train_missing(
    experiment: Experiment,
    corpus: Corpus,
    ids: dict[str, list[str]],
    store: Store,
    display: Progress,
) -> None:
    # Seed by seed, so that an experiment stopped early still has pairs.
    missing: dict[str, tuple[str, int]] = {}
    for i, seed in enumerate(experiment.seeds):
        for name in experiment.arms:
            if read_json(store.record_path(ids[name][i])) is None:
                missing.setdefault(ids[name][i], (name, seed))
    if stored := len({run for runs in ids.values() for run in runs}) - len(missing):
        display.say(f"Reusing {stored} stored run(s); {len(missing)} to train.")
    architecture = experiment.architecture(corpus.facts["vocab"])
    initial_weights = functools.lru_cache(1)(architecture.initial_weights)
    config = experiment.as_data()
    with display.bar("all runs", len(missing)) as advance_all:
        for done, (run, (name, seed)) in enumerate(missing.items(), 1):
            arm, checkpoints, began = (
                experiment.arms[name],
                store.checkpoints(run),
                time.monotonic(),
            )
            with display.bar(f"{name}, seed {seed}", arm.train.steps) as advance:
                advance(0, "compiling")
                outcome = Run(
                    architecture,
                    corpus,
                    arm,
                    seed,
                    checkpoints,
                    lambda step, loss: advance(step, f"loss {loss:.3f}"),
                    functools.partial(store.save_sample, run),
                ).train(initial_weights(seed))
            own = config | {"seeds": [seed], "arms": {name: config["arms"][name]}}
            record = {"config": own, "data": corpus.facts, **environment(), **outcome}
            write_json(store.record_path(run), record)
            checkpoints.discard()
            ending = (
                f"val loss {outcome['val_loss']:.4f}"
                if outcome["status"] == "ok"
                else f"diverged at step {outcome['diverged_at']}"
            )
            seconds = time.monotonic() - began
            display.say(f"[{done}/{len(missing)}] {name}, seed {seed}: {ending} ({seconds:.1f} s)")
            advance_all(done, "")


def _probe_all(
    experiment: Experiment, manifest: dict[str, Any], baseline: str, store: Store, display: Progress
) -> dict[str, list[dict[str, Any]]]:
    """Each arm's probes of the baseline's final weights, for the seeds that have such weights."""
    architecture = experiment.architecture(manifest["data"]["vocab"])
    train = experiment.arms[baseline].train
    float32 = Arm.of(Policy(), architecture, train.model_copy(update={"loss_scale": None}))
    windows = store.held_out(manifest)
    probes: dict[str, list[dict[str, Any]]] = {name: [] for name in experiment.arms}
    with display.bar("probes", len(experiment.seeds)) as advance:
        for done, (seed, run) in enumerate(
            zip(experiment.seeds, manifest["runs"][baseline], strict=True)
        ):
            if (read_json(store.record_path(run)) or {}).get("status") != "ok":
                continue
            evaluator = Evaluator(architecture, windows, train.batch, seed)
            paths = {
                name: store.probe_path(run, probe_id(arm)) for name, arm in experiment.arms.items()
            }
            if not all(path.exists() for path in paths.values()):
                weights = store.checkpoints(run).weights(architecture.shapes)
                reference = evaluator.probe(weights, float32)
            for name, path in paths.items():
                advance(done, name)
                if not path.exists():
                    probed = evaluator.probe(weights, experiment.arms[name])
                    write_json(path, probed.distance_from(reference))
                probes[name].append(read_json(path) or {})
    return probes


def _samples(store: Store, results: dict[str, Any]) -> dict[str, tuple[int, dict[str, Any]]]:
    """For each arm a seed and its last telemetry: one that diverged, or else the first."""
    found = {}
    for name, arm in results["arms"].items():
        i = next((i for i, step in enumerate(arm["diverged_at"]) if step), 0)
        if sample := store.last_sample(arm["runs"][i]):
            found[name] = (results["seeds"][i], sample)
    return found


def _conclude(store: Store, baseline: str | None, display: Progress) -> dict[str, Any]:
    from gfjax.runner.page import render_run  # Matplotlib is slow to import

    manifest = store.manifest()
    assert manifest is not None
    experiment = load_config(manifest["config"])
    if experiment.architecture(manifest["data"]["vocab"]).identity != manifest["model"]:
        raise GfjaxError(
            f"{experiment.origin.description} has changed since {store.folder} was trained; "
            "restore it, or run the config again"
        )
    baseline = next(iter(experiment.arms)) if baseline is None else baseline
    if baseline not in experiment.arms:
        raise unknown("arm", baseline, experiment.arms)
    records = {
        name: [read_json(store.record_path(run)) for run in runs]
        for name, runs in manifest["runs"].items()
    }
    probes = _probe_all(experiment, manifest, baseline, store, display)
    results = strict(
        {"schema": SCHEMA, **summarise(experiment, manifest, baseline, records, probes)}
    )
    rows = metric_rows(experiment, records)
    write_json(store.folder / "results.json", results)
    write_text(store.folder / "metrics.csv", metrics_csv(rows))
    write_text(
        store.folder / "report.html",
        render_run(experiment, results, rows, _samples(store, results)),
    )
    display.say(f"Wrote results.json, metrics.csv and report.html in {store.folder}")
    return results
