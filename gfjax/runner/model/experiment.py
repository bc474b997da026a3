"""Reads a config into an `Experiment`, checking all that can be checked without a corpus."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from flax import nnx

from gfjax.analysis.statistics import MARGIN
from gfjax.data.arrays import Arrays
from gfjax.data.dataset import ArrayFacts, Example, Facts
from gfjax.data.schema import Data
from gfjax.errors import GfjaxError, located, nearest, unknown
from gfjax.files import PathLike, as_path, bundled
from gfjax.hardware import Memory
from gfjax.policy import Policy
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from gfjax.policy.syntax import check_keys
from gfjax.policy.yaml import MAX_DEPTH, read_yaml
from gfjax.results.costs import read_memory
from gfjax.results.runs import Point, Sweeps
from gfjax.runner.config.overrides import apply_override
from gfjax.runner.config.schema import (
    ARRAY_KEYS,
    TABLE_LAYERS,
    TEXT_KEYS,
    Mesh,
    Model,
    Train,
    foreign_options,
    is_function,
    positive,
)
from gfjax.runner.config.seeds import SEED_KEYS, read_seeds, seeds_as_data
from gfjax.runner.config.sweeps import expand
from gfjax.runner.config.tune import Tune, points_of, read_tune, setting
from gfjax.runner.model.architecture import Architecture
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.functions import anchored_function, name_for
from gfjax.runner.model.sources import Source, anchored, source_of
from gfjax.runner.model.task import LANGUAGE, TASKS, Task, task_of
from gfjax.sections import Section, read_section

ConfigLike = PathLike | Mapping[str, object]
KEYS = (
    *("data", "model", "train", "mesh", *SEED_KEYS, "tune"),
    *("formats", "arms", "margin", "memory", "task"),
)
MAX_RUNS = 100_000


class Candidate(NamedTuple):
    """An arm at one of the points that `tune` tries."""

    values: Point
    arm: Arm


@dataclasses.dataclass(frozen=True)
class Experiment:
    name: str
    source: str  # what error messages call the config
    task: Task
    data: Data
    arrays: Arrays | None  # unless the task is `language`, or the experiment a stored one
    example: Example  # for a corpus, with a made-up vocabulary
    model: Model
    origin: Source
    mesh: Mesh
    syntax: Syntax  # which knows the config's own formats
    seeds: tuple[int, ...]  # all that may be run
    max_seeds: int | None  # None if every arm runs them all
    train: Train  # before any arm changes it
    own_settings: dict[str, dict[str, object]]  # each arm's changes to that
    arms: dict[str, Arm]  # one that is still to be tuned has its first candidate
    tune: Tune
    candidates: dict[str, list[Candidate]]  # of the arms that are still to be tuned
    batches: frozenset[int]  # the sizes of every arm and candidate
    sweeps: Sweeps
    margin: float | None  # by default it follows the loss, unless that is in nats
    memory: Memory  # the constants behind `energy`

    @property
    def comparisons(self) -> int:
        """How many intervals share the 5%."""
        return max(len(self.arms) - 1, 1) if self.max_seeds else 1

    def variants(self) -> list[tuple[str, Arm]]:
        """The arms and all their candidates, each with the arm's name."""
        tried = [(name, arm) for name, each in self.candidates.items() for _, arm in each]
        return [*self.arms.items(), *tried]

    def architecture(self, outputs: int, *other_batches: int) -> Architecture:
        batches = self.batches.union(other_batches)
        sizes = tuple(sorted(batches)) if self.origin.is_factory or self.task.own else ()
        return Architecture.of(
            self.origin, self.task, self.example._replace(outputs=outputs), sizes
        )

    def as_data(self) -> dict[str, Any]:
        """The resolved config: every default and format spelt out. It reads back as a config.

        Until the arms are tuned, their settings stay as given, since defaults follow tuned ones.
        """
        foreign = ARRAY_KEYS if self.task is LANGUAGE else TEXT_KEYS
        tuning: dict[str, object] = {}
        trains = {name: arm.train.model_dump(exclude_none=True) for name, arm in self.arms.items()}
        if self.candidates:
            tuning = {"train": self.train.model_dump(exclude_none=True), "tune": self.tune}
            trains = self.own_settings
        return {
            **({} if self.task is LANGUAGE else {"task": self.task.name}),
            "data": self.data.model_dump(exclude_none=True, exclude=foreign["data"]),
            "model": self.model.model_dump(exclude_none=True, exclude=foreign["model"]),
            **({"mesh": self.mesh.model_dump()} if self.mesh.data > 1 else {}),
            **seeds_as_data(self.seeds, self.max_seeds),
            **tuning,
            **({"margin": self.margin} if self.margin != _default_margin(self.task) else {}),
            **({"memory": dataclasses.asdict(self.memory)} if self.memory != Memory() else {}),
            "arms": {
                name: {"policy": policy_as_data(arm.plan.policy), "train": trains[name]}
                for name, arm in self.arms.items()
            },
        }


def load_config(
    config: ConfigLike,
    overrides: Sequence[str] = (),
    *,
    needs_arms: bool = True,
    facts: Facts | None = None,
    loaded: Experiment | None = None,
) -> Experiment:
    """Reads a file, a bundled config by name, or a dict.

    Stored `facts` take the place of its arrays, and a `loaded` one lends it its model and task.
    """
    if isinstance(config, Mapping):
        name, source, folder, raw = "experiment", "config", Path(), _plain(_with_names(config))
    else:
        path = _find(Path(config))
        name, source, folder, raw = path.stem, str(config), path.parent, read_yaml(path)
    with located(source):
        if not isinstance(raw, dict):
            raise GfjaxError("expected a mapping with `arms`, as in arms: {fp32: fp32, gf16: gf16}")
        # A new corpus drops the checksum of the old, and must not drop one typed beside it.
        for override in sorted(overrides, key=lambda text: text.strip().startswith("data.sha256")):
            apply_override(raw, override)
        check_keys(raw, KEYS)
        data = read_section(Data, raw.get("data"), "data")
        if data.path is not None:
            whole = (folder / as_path(data.path)).absolute()
            data = data.model_copy(update={"path": str(whole)})
        model = anchored(read_section(Model, raw.get("model"), "model"), folder)
        if data.target and not model.factory and not (raw.get("model") or {}).get("layers"):
            model = model.model_copy(update={"layers": TABLE_LAYERS})
        task_name = _task_name(raw.get("task") or LANGUAGE.name, folder)
        _check_kind(task_name, data=data, model=model)
        train = read_section(Train, raw.get("train"), "train")
        given_mesh = {"data": raw["mesh"]} if type(raw.get("mesh")) is int else raw.get("mesh")
        mesh = read_section(Mesh, given_mesh, "mesh")
        seeds, max_seeds = read_seeds(raw)
        tune = read_tune(raw["tune"]) if "tune" in raw else {}
        syntax = Syntax(folder=folder).with_formats(raw.get("formats"))
        if not needs_arms:
            raw.setdefault("arms", {"fp32": "fp32"})
        given, sweeps = expand(raw.get("arms"))
        _check_size(len(given), len(seeds), tune)
        # The loss is loaded first, since a factory keeps track of what is imported after it.
        task = loaded.task if loaded else task_of(task_name)
        margin = positive("margin", raw["margin"]) if "margin" in raw else _default_margin(task)
        with located("memory"):
            memory = read_memory(raw.get("memory"))
        origin = loaded.origin if loaded else source_of(model, on_text=task is LANGUAGE)
        arrays = None if task is LANGUAGE or facts else _arrays(data, model, task, origin)
        if task is LANGUAGE:
            # No layer's name depends on the vocabulary, so any size serves until the data is read.
            vocab = origin.checkpoint.decoder_config.vocab if origin.checkpoint else 64
            example = Example.of_text(model.context, vocab)
        else:
            known = arrays.facts if arrays else cast(ArrayFacts, facts)
            example = Example.of_arrays(known)
            train = train.for_table(known["train_examples"]) if data.target else train
        architecture = Architecture.of(origin, task, example)
        own_settings, by_arm = {}, {}
        for key, arm in given.items():
            policy, own_settings[key] = _read_arm(key, arm, syntax)
            by_arm[key] = _candidates(key, policy, own_settings[key], tune, architecture, train)
        every = [candidate for each in by_arm.values() for candidate in each]
        _check_tuned(tune, every)
        for _, variant in every:
            _check_mesh(mesh, variant.train)
        return Experiment(
            name=name,
            source=source,
            task=task,
            data=data,
            arrays=arrays,
            example=example,
            model=model,
            origin=origin,
            mesh=mesh,
            syntax=syntax,
            seeds=seeds,
            max_seeds=max_seeds,
            train=train,
            own_settings=own_settings,
            arms={key: each[0].arm for key, each in by_arm.items()},
            tune=tune,
            candidates={key: each for key, each in by_arm.items() if each[0].values},
            batches=frozenset(variant.train.batch for _, variant in every),
            sweeps=sweeps,
            margin=margin,
            memory=memory,
        )


def _arrays(data: Data, model: Model, task: Task, origin: Source) -> Arrays:
    """Integers stay such only for a model that cannot take floats, since no policy rounds them."""
    with located("data"):
        arrays = Arrays(data, task.name, model.outputs)
        if arrays.has_integers and origin.is_factory:
            try:
                Architecture.of(origin, task, Example.of_arrays(arrays.facts))
            except GfjaxError:
                return Arrays(data, task.name, model.outputs, tokens=True)
    return arrays


def _default_margin(task: Task) -> float | None:
    return MARGIN if task.has_logits else None


def _with_names(config: Mapping[str, Any]) -> dict[str, object]:
    """In place of the functions that Python hands over."""
    named, model, data = dict(config), config.get("model"), config.get("data")
    if isinstance(data, Mapping) and any(getattr(x, "ndim", 0) for x in data.values()):
        raise GfjaxError(
            "config: data: save the arrays with numpy.savez(path, x=inputs, y=targets), and give "
            "that path, so that the runs can be repeated"
        )
    if callable(task := config.get("task")):
        named["task"] = name_for("task", task)
    factory = model.get("factory") if isinstance(model, Mapping) else None
    if isinstance(model, nnx.Module) or isinstance(factory, nnx.Module):
        raise GfjaxError(
            "config: model: each seed needs a model of its own, so give a function that builds "
            "one, as in {'factory': lambda rngs: Model(rngs=rngs)}"
        )
    if callable(factory):
        named["model"] = {**config["model"], "factory": name_for("factory", factory)}
    return named


def _task_name(given: object, folder: Path) -> str:
    if isinstance(given, str) and is_function(given):
        return anchored_function(given, folder)
    if not isinstance(given, str) or given not in TASKS:
        hint = f"Choose from: {', '.join(TASKS)}; or name a loss of your own, as file.py:function."
        raise unknown("task", given, TASKS, hint)
    return given


def _check_kind(task: str, **sections: Section) -> None:
    """Refuses the keys that are for text in a task on arrays, and the reverse."""
    is_text = task == LANGUAGE.name
    for name, section in sections.items():
        for key in sorted((ARRAY_KEYS if is_text else TEXT_KEYS)[name] & section.model_fields_set):
            if getattr(section, key) is not None:
                fix = ", or set `task` to classify or regress" if is_text else ""
                raise GfjaxError(
                    f"{name}.{key} is for {'arrays or tables' if is_text else 'text'}, and has no "
                    f"meaning for the task {task}; leave it out{fix}"
                )


def _check_size(arms: int, seeds: int, tune: Tune) -> None:
    points = math.prod(map(len, tune.values()))
    if arms * seeds * points > MAX_RUNS:
        tuned = f" at {points:,} points of `tune`" if tune else ""
        raise GfjaxError(
            f"{arms:,} arms with {seeds:,} seeds{tuned} are more than the limit of "
            f"{MAX_RUNS:,} runs; split the experiment up"
        )


def _check_mesh(mesh: Mesh, train: Train) -> None:
    if train.batch % mesh.data:
        raise GfjaxError(
            f"mesh: {mesh.data} devices cannot share a batch of {train.batch} equally; "
            f"set train.batch={math.ceil(train.batch / mesh.data) * mesh.data}"
        )
    if train.vmap_seeds and mesh.data > 1:
        raise GfjaxError("mesh: train.vmap_seeds is for runs that fill no device; leave one out")


def _plain(value: object, depth: int = 0) -> Any:
    """A copy with the types that YAML would have given."""
    if depth > MAX_DEPTH:
        raise GfjaxError(f"the config is nested more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _find(path: Path) -> Path:
    names = bundled()
    if path.is_file() or path.suffix or len(path.parts) != 1:
        return as_path(path)
    if path.name not in names:
        here = [p.name for p in Path().glob("*.y*ml")]
        raise GfjaxError(
            f"{path} is neither a file nor a bundled config; did you mean "
            f"{nearest(path, [*names, *here])}? Bundled: {', '.join(names)}."
        )
    return names[path.name]


def _read_arm(name: str, arm: object, syntax: Syntax) -> tuple[Policy, dict[str, object]]:
    """Its policy, and its own training settings, which beat those of its policy files."""
    if not name.strip() or not name.isprintable():
        raise GfjaxError(f"arms: the name {name!r} is blank or has control characters")
    changes: object = {}
    from_files: dict[str, object] = {}
    with located(f"arms.{name}"):
        if isinstance(arm, dict) and arm.keys() & {"policy", "train"}:
            check_keys(arm, ("policy", "train", "for"))
            if "policy" not in arm:
                raise GfjaxError("with `train`, write {policy: gf16, train: {lr: 5e-4}}")
            arm, changes = arm["policy"], arm.get("train") or {}
        policy = dataclasses.replace(syntax, train=from_files).policy(arm)
    if not isinstance(changes, dict):
        keys = ", ".join(Train.model_fields)
        raise GfjaxError(f"arms.{name}.train: expected keys, such as {keys}; got {changes!r}")
    return policy, from_files | changes


def _candidates(
    name: str,
    policy: Policy,
    own: dict[str, object],
    tune: Tune,
    architecture: Architecture,
    train: Train,
) -> list[Candidate]:
    """An arm that is not tuned has one, with no values."""
    candidates = []
    for point in points_of(tune, own, train):
        changes = own | {setting(key): value for key, value in point.items()}
        foreign = foreign_options(changes.get("optimizer", train.optimizer))
        place = f"arms.{name} under `tune`: train" if point else f"arms.{name}.train"
        settings = read_section(Train, train.model_dump(exclude=set(foreign)) | changes, place)
        values = {key: getattr(settings, setting(key)) for key in point}
        with located(f"arms.{name}"):
            candidates.append(Candidate(values, Arm.of(policy, architecture, settings)))
    return candidates


def _check_tuned(tune: Tune, candidates: list[Candidate]) -> None:
    if idle := tune.keys() - {key for values, _ in candidates for key in values}:
        raise GfjaxError(
            f"tune: no arm would try {min(idle)}, since each sets it itself or has an optimizer "
            "without it; leave it out"
        )
