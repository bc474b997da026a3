"""The runs of a folder: their ids, which hash all that determines them, and their files."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, cast

import numpy as np

from gfjax.data.dataset import Facts, outputs_of
from gfjax.errors import GfjaxError
from gfjax.files import PathLike, fingerprint, read_array, replacing
from gfjax.optim.resolved import Resolved
from gfjax.policy import Precision
from gfjax.policy.export import roles_as_data
from gfjax.results.runs import Point, RunRecord, Sweeps
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.experiment import Experiment
from gfjax.runner.model.task import LANGUAGE
from gfjax.runner.store.checkpoints import Checkpoints
from gfjax.runner.store.corrections import arm_corrections, experiment_corrections
from gfjax.runner.store.folder import NUMERICS_VERSION, Folder, read_remade, write_json

T = TypeVar("T")
Ids = dict[str, list[str]]  # of runs, by arm and seed
Outcomes = Callable[[str], RunRecord | None]  # by id, as `RunStore.outcome` gives them
OUTSIDE_IDS = ("log_every", "checkpoint_every", "telemetry_every")  # of the training settings
_HASHED_FACTS = (
    *("sha256", "train_tokens", "eval_tokens", "bos"),
    *("train_examples", "eval_examples", "outputs", "target_sha256", "tuning"),
)


class Traced(TypedDict):
    """Hashes. Those of two traces can be compared only if their `tracer` is the same."""

    model: str  # with its initialisation
    computation: str
    tracer: str
    modules: dict[str, str]  # the source of each that the factory imported, by name


class TuningRuns(TypedDict):
    """The ids for one of an arm's candidates."""

    values: Point
    trials: list[str]  # the runs that try it
    runs: list[str]  # the arm's runs if it is chosen


class Manifest(TypedDict):
    """What the last command asked for."""

    name: str
    config: dict[str, Any]  # resolved
    model: str  # its `source_identity`
    traced: NotRequired[Traced]  # for a factory, or a loss of the user's own
    data: Facts
    runs: Ids  # for all seeds that may be run. An arm that is tuned has them in `tuning`.
    tuning: NotRequired[dict[str, list[TuningRuns]]]
    sweeps: Sweeps
    corrections: NotRequired[dict[str, list[str]]]  # those in each arm's ids


class RunStore(Folder):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "run", ("results.json", "metrics.csv", "report.html"))
        # Results that `renew` has kept find their runs where they always were.
        is_kept = (self.manifest() or {}).get("kept")
        self._root = self.path.resolve().parent if is_kept else self.path

    def experiment(self) -> Manifest:
        manifest = self.manifest()
        if manifest is None or "runs" not in manifest:
            raise GfjaxError(
                f"{self.path} holds no experiment; name the folder that `gfjax run` wrote"
            )
        return cast(Manifest, manifest)

    def begin(self, manifest: Manifest, held_out: np.ndarray) -> None:
        """Records an experiment, with its held-out examples so that probes need no data."""
        name = _digest(held_out)
        with replacing(self.path / "held-out" / f"{name}.npy") as scratch:
            np.save(scratch, held_out)
        self.record({**manifest, "held_out": name}, without=["traced", "tuning"])

    def held_out(self) -> np.ndarray:
        path = self._root / "held-out" / f"{(self.manifest() or {})['held_out']}.npy"
        windows = np.array(read_array(path))
        if _digest(windows) != path.stem:
            raise GfjaxError(f"{path} is damaged; `gfjax run` with the same config restores it")
        return windows

    def run_folder(self, run: str) -> Path:
        return self._root / "runs" / run

    def run_names(self) -> set[str]:
        return {path.parent.name for path in (self._root / "runs").glob("*/run.json")}

    def checkpoints(self, run: str) -> Checkpoints:
        return Checkpoints(self.run_folder(run))

    def outcome(self, run: str) -> RunRecord | None:
        """A run's record, or None if it has not ended."""
        stored = read_remade(self.run_folder(run) / "run.json")
        return RunRecord.model_validate(stored) if stored else None

    def save_outcome(self, run: str, record: dict[str, object]) -> None:
        write_json(self.run_folder(run) / "run.json", record)

    def probe_path(self, run: str, ids: Sequence[str]) -> Path:
        """That of the first of these ids that is stored, or else of the last."""
        paths = [self.run_folder(run) / "probes" / f"{probe}.json" for probe in ids]
        return next(filter(read_remade, paths), paths[-1])

    def save_sample(self, run: str, step: int, layers: Mapping[str, object]) -> None:
        path = self.run_folder(run) / "telemetry" / f"{step}.json"
        write_json(path, {"step": step, "layers": layers}, indent=None)

    def has_samples(self, run: str) -> bool:
        return any(self.run_folder(run).glob("telemetry/*.json"))

    def last_sample(self, run: str) -> dict[str, Any] | None:
        paths = [p for p in self.run_folder(run).glob("telemetry/*.json") if p.stem.isdecimal()]
        return read_remade(max(paths, key=lambda path: int(path.stem))) if paths else None


def _digest(windows: np.ndarray) -> str:
    return hashlib.sha256(repr(windows.shape).encode() + windows.tobytes()).hexdigest()[:16]


@functools.lru_cache(maxsize=1024)
def _canonical(precision: Precision) -> dict[str, object]:
    """Without names, and without roles that change nothing."""
    return roles_as_data(Precision(**precision.changes), named=False)


def _named(resolved: Resolved, layers: Mapping[str, T]) -> dict[str, T]:
    """By the names that ids have for them."""
    if not isinstance(resolved, Arm):
        return dict(layers)
    return {resolved.architecture.name_in_ids(layer): x for layer, x in layers.items()}


def _if_any(key: str, corrections: Sequence[str]) -> dict[str, object]:
    return {key: sorted(corrections)} if corrections else {}


def setting_of(experiment: Experiment, data: Facts, batch: int) -> dict[str, object]:
    """What all runs of an experiment with this batch size have in common."""
    model, task = experiment.architecture(outputs_of(data)).identity(batch), experiment.task
    setting: dict[str, object] = {
        "numerics": NUMERICS_VERSION,
        "data": {key: value for key, value in data.items() if key in _HASHED_FACTS},
        "model": [model, experiment.model.context] if task is LANGUAGE else model,
    }
    if task is not LANGUAGE:
        setting["task"] = "own" if task.own else task.name  # an own loss is in the model's hash
    setting |= _if_any("corrected setting", experiment_corrections(experiment))
    return setting | ({"mesh": experiment.mesh.model_dump()} if experiment.mesh.data > 1 else {})


def schedule_of(resolved: Resolved) -> dict[str, object]:
    schedule: dict[str, object] = {}
    for name, plan in ("compute", resolved.plan), ("storage", resolved.storage.plan):
        layers = {path: list(map(_canonical, row)) for path, row in plan.layers.items()}
        schedule[name] = {"starts": plan.starts, "layers": _named(resolved, layers)}
    return schedule


def training_of(arm: Arm) -> dict[str, object]:
    without = {*OUTSIDE_IDS, "tensor_cores"}
    facts = {"train": arm.train.model_dump(exclude=without, exclude_none=True)} | schedule_of(arm)
    facts |= _if_any("corrected", arm_corrections(arm))
    carriers = [
        {path: sorted((sorted(pair), name) for pair, name in own.tables[0]) for path, own in found}
        for found in (_named(arm, arm.carriers(start)).items() for start in arm.plan.starts)
    ]
    return facts | ({"tensor_cores": carriers} if any(carriers) else {})


def run_ids(experiment: Experiment, data: Facts, arm: Arm) -> list[str]:
    """By seed."""
    facts = setting_of(experiment, data, arm.train.batch) | training_of(arm)
    return [fingerprint(facts | {"seed": seed}) for seed in experiment.seeds]


def probe_id(arm: Arm, numerics: int, corrections: Sequence[str]) -> str:
    """Names a probe of some weights under the arm's last precision."""
    last = [
        {path: _canonical(row[-1]) for path, row in _named(arm, plan.layers).items()}
        for plan in (arm.plan, arm.storage.plan)
    ]
    facts = {"numerics": numerics, "layers": last, "scale": arm.train.loss_scale}
    return fingerprint(facts | _if_any("corrected", corrections))
