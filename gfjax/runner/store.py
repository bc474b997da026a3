"""The run store: an output folder, and the names of what is in it. docs/results.md maps it."""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.files import read_array, read_text, replacing, to_json, write_text
from gfjax.runner.checkpoints import Checkpoints

SCHEMA = 1
OUTPUTS = ("results.json", "metrics.csv", "report.html")


def fingerprint(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def write_json(path: Path, data: dict[str, Any], *, indent: int | None = 1) -> None:
    write_text(path, to_json({"schema": SCHEMA, **data}, indent=indent) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """One of our files, or None if it is not there."""
    if not path.exists():
        return None
    try:
        data = json.loads(read_text(path))
    except json.JSONDecodeError:
        data = None
    if not isinstance(data, dict) or "schema" not in data:
        raise GfjaxError(f"{path} is damaged, or is not gfjax's; move it away and run again")
    if data["schema"] != SCHEMA:
        raise GfjaxError(
            f"{path} has schema {data['schema']!r}, and this gfjax reads schema {SCHEMA}; "
            "upgrade gfjax, or choose another folder"
        )
    return data


def environment() -> dict[str, Any]:
    packages = ("gfjax", "jax", "jaxlib", "flax", "optax", "numpy")
    device = jax.devices()[0]
    return {
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in packages},
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "machine": platform.machine(),
        },
    }


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / "experiment.json"

    def manifest(self) -> dict[str, Any] | None:
        """What the last command asked for: its resolved config, and the ids of its runs."""
        manifest = read_json(self._manifest)
        if manifest is not None and not {"config", "runs"} <= manifest.keys():
            raise GfjaxError(f"{self._manifest} is not gfjax's; choose another folder")
        return manifest

    @contextmanager
    def held(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Makes the folder ours for a while. Another command on it waits its turn."""
        if self.manifest() is None:
            for name in OUTPUTS:
                if (self.folder / name).exists():
                    raise GfjaxError(
                        f"{self.folder / name} was not written by gfjax, and would be "
                        "overwritten; choose another folder with --out"
                    )
        lock = filelock.FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            on_wait()
            lock.acquire()
        except OSError as error:
            raise GfjaxError(
                f"cannot write to {self.folder}: {error.strerror}; choose another folder with --out"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, manifest: dict[str, Any], held_out: np.ndarray) -> None:
        """Records an experiment, with its held-out windows so that probes need no corpus."""
        name = hashlib.sha256(repr(held_out.shape).encode() + held_out.tobytes()).hexdigest()[:16]
        with replacing(self.folder / "held-out" / f"{name}.npy") as scratch:
            np.save(scratch, held_out)
        write_json(self._manifest, manifest | {"held_out": name})

    def held_out(self, manifest: dict[str, Any]) -> np.ndarray:
        return np.array(read_array(self.folder / "held-out" / f"{manifest['held_out']}.npy"))

    def checkpoints(self, run: str) -> Checkpoints:
        return Checkpoints(self.folder / "runs" / run)

    def record_path(self, run: str) -> Path:
        """Written last, when the run has ended."""
        return self.folder / "runs" / run / "run.json"

    def probe_path(self, run: str, probe: str) -> Path:
        return self.folder / "runs" / run / "probes" / f"{probe}.json"

    def save_sample(self, run: str, step: int, layers: dict[str, Any]) -> None:
        path = self.folder / "runs" / run / "telemetry" / f"{step}.json"
        write_json(path, {"step": step, "layers": layers}, indent=None)

    def last_sample(self, run: str) -> dict[str, Any] | None:
        paths = [
            p for p in (self.folder / "runs" / run).glob("telemetry/*.json") if p.stem.isdecimal()
        ]
        return read_json(max(paths, key=lambda path: int(path.stem))) if paths else None


def check_eval_folder(folder: Path) -> None:
    """An evaluation may replace only another evaluation's files."""
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    if taken and "windows" not in (read_json(folder / "results.json") or {}):
        raise GfjaxError(
            f"{taken[0]} was not written by `gfjax eval`, and would be overwritten; "
            "choose another folder with --out"
        )
    folder.mkdir(parents=True, exist_ok=True)
