"""Whether a folder's runs and weights still serve an experiment, and if not, what has changed."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from gfjax.data.dataset import Facts
from gfjax.files import fingerprint
from gfjax.results.runs import environment
from gfjax.runner.config.schema import Train, is_function
from gfjax.runner.config.seeds import read_seeds
from gfjax.runner.model.architecture import Architecture
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.store.folder import NUMERICS_VERSION, numerics_of, read_remade
from gfjax.runner.store.runs import OUTSIDE_IDS, Ids, Manifest, RunStore, Traced, run_ids

_PLACES = ("path", "url", "sha256", "factory", "pretrained")  # what counts is what they hold
# JAX's settings that show in the trace of any model.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)


def choose_runs(store: RunStore, experiment: Experiment, data: Facts) -> Ids:
    """Their ids, by arm and seed. A stored run that was only validated more often serves."""
    ids = {name: run_ids(experiment, data, arm) for name, arm in experiment.arms.items()}
    stored, wanted = store.run_names(), {run for runs in ids.values() for run in runs}
    periods = set() if wanted <= stored else _eval_periods(store, stored - wanted)
    for name, arm in experiment.arms.items():
        for period in sorted(each for each in periods if _covers(each, arm.train)):
            train = arm.train.model_copy(update={"eval_every": period})
            others = run_ids(experiment, data, dataclasses.replace(arm, train=train))
            ids[name] = [
                other if own not in stored and store.outcome(other) else own
                for own, other in zip(ids[name], others, strict=True)
            ]
    return ids


def _eval_periods(store: RunStore, runs: set[str]) -> set[int]:
    records = filter(None, (read_remade(store.run_folder(run) / "run.json") for run in runs))
    arms = (arm for record in records for arm in record["config"]["arms"].values())
    return {arm["train"]["eval_every"] for arm in arms}


def _covers(period: int, train: Train) -> bool:
    """Every run is validated after its last step."""
    assert train.eval_every is not None
    return train.eval_every >= train.steps or train.eval_every % period == 0


def reuse_notes(store: RunStore, experiment: Experiment, new: Manifest) -> Iterator[str]:
    """Sentences for the user, from before the folder's last experiment makes way for this one."""
    old, stored = store.manifest() or {}, store.run_names()
    # `renew` explains another numerics version.
    earlier = old.get("runs", {}) if numerics_of(old) == NUMERICS_VERSION else {}
    by_cause: dict[str, list[str]] = {}
    for name in filter(earlier.__contains__, new["runs"]):
        before = _by_purpose(old, name)
        pairs = ((before.get(purpose), run) for purpose, run in _by_purpose(new, name).items())
        lost = (was for was, run in pairs if was not in (None, run) and run not in stored)
        if any(store.run_folder(str(was)).exists() for was in lost):
            by_cause.setdefault("; ".join(_changes(old, new, name)), []).append(name)
    for cause, names in by_cause.items():
        yield f"Training {_arms(names)} again: {cause or 'the device or the libraries changed'}."
    unwatched = [
        name
        for name, runs in new["runs"].items()
        if experiment.arms[name].train.telemetry_every
        and any(run in stored and not store.has_samples(run) for run in runs)
    ]
    if unwatched:
        yield (
            f"Stored runs of {_arms(unwatched)} have no telemetry, so the report lacks their range "
            "plots. To get those, train in another folder."
        )


def _by_purpose(manifest: Mapping[str, Any], arm: str) -> dict[object, str]:
    """An arm's runs by seed, or if it is tuned, a trial for each of its candidates."""
    if points := manifest.get("tuning", {}).get(arm):
        return {fingerprint(point["values"]): point["trials"][0] for point in points}
    seeds, _ = read_seeds(manifest["config"])
    return dict(zip(seeds, manifest["runs"][arm], strict=True))


def _arms(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{len(names)} arms"


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], arm: str) -> Iterator[str]:
    was, now = (_settings(each["config"], arm) for each in (old, new))
    keys = [key for key in was | now if was.get(key) != now.get(key)]
    for key in keys:
        yield f"{key} was {was.get(key, 'unset')} and is {now.get(key, 'unset')}"
    if keys == ["train.eval_every"]:
        yield "no finished run has a validation loss at each of the new steps"
    if "task" not in keys and old["data"]["sha256"] != new["data"]["sha256"]:
        yield "the data changed"
    elif not any(key.startswith(("model.", "task")) for key in keys):
        yield from _model_changes(old, new)
    if old["data"].get("bos") != new["data"].get("bos"):
        yield "the token that starts each window (BOS) changed"
    if old["config"]["arms"][arm]["policy"] != new["config"]["arms"][arm]["policy"]:
        yield "the policy changed"
    elif not keys:
        known = old.get("corrections", {}).get(arm, [])
        yield from (f"in this gfjax, {x}" for x in new["corrections"][arm] if x not in known)


def _model_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    was, now = old.get("traced"), new.get("traced")
    if is_function(new["config"].get("task", "")):
        if was and now and was["model"] != now["model"] and _batches(old) == _batches(new):
            yield "the loss or the model changed"
    elif now is None or "factory" not in old["config"]["model"]:
        if old["model"] != new["model"]:
            yield "the model changed"
    elif was is None:
        yield "an earlier gfjax stored the runs, without the hash of what the factory computes"
    elif was["model"] != now["model"] and _batches(old) == _batches(new):
        part = "initial weights" if was["computation"] == now["computation"] else "computation"
        why = "" if was["tracer"] == now["tracer"] else ", under other versions or settings of JAX"
        yield f"the {part} of the factory's model changed{why}"


def _batches(manifest: Mapping[str, Any]) -> set[int]:
    """The sizes that a factory's model was traced with."""
    config = manifest["config"]
    tuned = config.get("tune", {}).get("train.batch", ())
    return {_train(config, arm)["batch"] for arm in config["arms"]}.union(tuned)


def _train(config: Mapping[str, Any], arm: str) -> dict[str, Any]:
    return config.get("train", {}) | config["arms"][arm]["train"]


def _settings(config: Mapping[str, Any], arm: str) -> dict[str, object]:
    """Those that bear on a run's id, by their dotted keys."""
    sections = {name: config.get(name, {}) for name in ("data", "model", "mesh")}
    sections["train"] = _train(config, arm)
    task = config.get("task", "language")
    return {"task": "a loss of your own" if is_function(task) else task} | {
        f"{section}.{key}": value
        for section, values in sections.items()
        for key, value in values.items()
        if key not in (*OUTSIDE_IDS, *_PLACES)
    }


def traced(architecture: Architecture) -> Traced:
    settings = [str(jax.config.values.get(name)) for name in _SETTINGS]
    return {
        "model": fingerprint(list(map(architecture.identity, architecture.batches))),
        "computation": fingerprint(list(map(architecture.computation, architecture.batches))),
        "tracer": fingerprint([environment()["versions"], jax.default_backend(), settings]),
        "modules": architecture.source.module_hashes(),
    }


def is_unchanged(architecture: Architecture, source_identity: str, then: Traced | None) -> bool:
    """Whether stored weights mean to this model what they did to the one that was trained."""
    same_source = architecture.source_identity == source_identity
    if then is None:
        return same_source
    now = traced(architecture)
    if now["model"] == then["model"]:
        return True
    same_modules = all(then["modules"].get(name, x) == x for name, x in now["modules"].items())
    # With the same code, only the initial values or the libraries can have changed.
    is_explained = now["computation"] == then["computation"] or now["tracer"] != then["tracer"]
    if not (same_source and same_modules and is_explained):
        return False
    functions = filter(None, (architecture.source.factory, architecture.task.own))
    unsure = [f"{function.name}()" for function in functions if function.project is None]
    if unsure and now["computation"] != then["computation"]:
        warnings.warn(
            f"the trace of {' and '.join(unsure)} is not the one that was trained. Other versions "
            "or settings of JAX may explain that; make sure that what it calls is unchanged",
            stacklevel=1,
        )
    return True
