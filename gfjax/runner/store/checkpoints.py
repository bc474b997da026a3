"""A run's checkpoints and final weights, through Orbax. Each appears whole or not at all.

Their arrays are NumPy's, by the names that users know: nothing here is stacked.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from gfjax.runner.devices import is_first, on_first
from gfjax.runner.model.architecture import Weights
from gfjax.runner.model.calling import ARGUMENTS
from gfjax.runner.store.folder import Damaged

T = TypeVar("T")
NamedArrays = dict[str, np.ndarray]
_CHECKSUM = "gfjax sha256"  # beside the arrays, since Orbax does not notice every changed byte


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder.absolute()
        self._steps, self._weights = self._folder / "checkpoints", self._folder / "weights"

    def _saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._steps.glob("*") if path.name.isdecimal())

    def save(self, step: int, tree: object) -> None:
        on_first(self._save_step, step, _numbered(tree))

    def _save_step(self, step: int, arrays: NamedArrays) -> None:
        _save(self._steps / str(step), arrays)
        for old in [saved for saved in self._saved_steps() if saved < step][:-1]:
            shutil.rmtree(self._steps / str(old))

    def latest(self, snapshot: Callable[[], T]) -> tuple[int, T | None]:
        """The last step that is saved and whole, and its tree, like `snapshot()`; or (0, None)."""
        for step in reversed(on_first(self._saved_steps)):
            path, like = self._steps / str(step), snapshot()
            if (arrays := on_first(_load, path, _numbered(like))) is not None:
                leaves = [arrays[key] for key in _numbered(like)]
                return step, jax.tree.unflatten(jax.tree.structure(like), leaves)
            if (
                is_first()
            ):  # it stays until the run gets there again, in case only the reading failed
                warnings.warn(f"{path} is damaged, so the run goes on from before it", stacklevel=1)
        return 0, None

    def discard(self) -> None:
        """Removes what only an unfinished run needs."""
        shutil.rmtree(self._steps, ignore_errors=True)

    def save_weights(self, weights: Weights) -> None:
        on_first(_save, self._weights, weights.params | weights.rest)

    def weights(self, like: Weights) -> Weights:
        """The final weights, on the host and without the histories of delayed scaling."""
        found = _load(self._weights, like.params | like.rest) or self._with_new_streams(like)
        if found is None:
            raise Damaged(
                f"{self._weights} is missing or damaged; delete {self._folder} to train that "
                "run again"
            )
        params, rest = ({path: found[path] for path in part} for part in (like.params, like.rest))
        return Weights(params, rest, {}, {})

    def _with_new_streams(self, like: Weights) -> dict[str, Any] | None:
        """Runs on text that an earlier release stored have no random streams for their call."""
        rest = {path: x for path, x in like.rest.items() if not path.startswith(ARGUMENTS)}
        found = _load(self._weights, like.params | rest)
        return found and {path: np.zeros(x.shape, x.dtype) for path, x in like.rest.items()} | found


def _numbered(tree: object) -> NamedArrays:
    return {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(tree))}


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax logs a traceback for each array of a failure, which we report once."""
    import orbax.checkpoint as ocp  # slow to import, and a finished experiment has no need of it

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    loggers = {name: logging.getLogger(name).level for name in ("absl", "asyncio")}
    try:
        for name in loggers:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        for name, level in loggers.items():
            logging.getLogger(name).setLevel(level)


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """Through a link if need be: Orbax reads brackets as a pattern, and a backslash as a slash."""
    if not re.search(r"[\[\\]", path.as_posix()):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "run")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


def _nonempty(arrays: NamedArrays) -> NamedArrays:
    """Orbax refuses an array of size zero, whose shape is all there is to it."""
    return {key: x for key, x in arrays.items() if np.size(x)}


def _checksum(arrays: NamedArrays) -> np.ndarray:
    digest = hashlib.sha256()
    for key in sorted(arrays):
        digest.update(np.asarray(arrays[key]).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _save(path: Path, arrays: NamedArrays) -> None:
    """NumPy arrays carry no device with them, so the checkpoint opens anywhere."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _checkpointer() as checkpointer, _plainly_named(path) as plain:
            checkpointer.save(plain, _nonempty(arrays) | {_CHECKSUM: _checksum(arrays)}, force=True)
    except ValueError as error:  # which is what TensorStore makes of a write that failed
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise


def _load(path: Path, like: Mapping[str, np.ndarray | jax.Array]) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    empty = {key: np.empty(x.shape, x.dtype) for key, x in like.items()}
    with _checkpointer() as checkpointer, _plainly_named(path) as plain:
        try:
            wanted = _nonempty(empty) | {_CHECKSUM: np.empty(32, np.uint8)}
            arrays = empty | checkpointer.restore(plain, wanted)
        except (PermissionError, MemoryError):
            raise
        except Exception:  # what Orbax raises depends on which of its files is harmed
            return None
    return arrays if np.array_equal(arrays.pop(_CHECKSUM), _checksum(arrays)) else None
