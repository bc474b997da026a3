"""A run's checkpoints and final weights, through Orbax. Each appears whole or not at all."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.runner.architecture import Weights


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self._steps = run_folder.absolute() / "checkpoints"
        self._weights = run_folder.absolute() / "weights"

    def _saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._steps.glob("*") if path.name.isdecimal())

    def save(self, step: int, tree: Any) -> None:
        _save(self._steps / str(step), _numbered(tree))
        for old in self._saved_steps()[:-2]:
            shutil.rmtree(self._steps / str(old))

    def latest(self, like: Any) -> tuple[int, Any]:
        """The last step that was saved and its tree, or (0, None)."""
        steps = self._saved_steps()
        if not steps:
            return 0, None
        leaves = _load(self._steps / str(steps[-1]), _numbered(like))
        return steps[-1], jax.tree.unflatten(
            jax.tree.structure(like), map(leaves.get, _numbered(like))
        )

    def discard(self) -> None:
        """Removes what only an unfinished run needs."""
        shutil.rmtree(self._steps, ignore_errors=True)

    def save_weights(self, weights: Weights) -> None:
        _save(self._weights, weights.params | weights.rest)

    def weights(self, like: Weights) -> Weights:
        """The final weights, without the histories of delayed scaling."""
        found = jax.device_put(_load(self._weights, like.params | like.rest))
        params, rest = ({path: found[path] for path in part} for part in (like.params, like.rest))
        return Weights(params, rest, {})


def _numbered(tree: Any) -> dict[str, Any]:
    return {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(tree))}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and a finished experiment has no need of it

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())


def _save(path: Path, tree: Any) -> None:
    # NumPy arrays carry no device with them, so the checkpoint opens anywhere.
    _checkpointer().save(path, jax.tree.map(np.asarray, tree), force=True)


def _load(path: Path, like: Any) -> Any:
    try:
        return _checkpointer().restore(
            path, jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        )
    except (OSError, ValueError, KeyError) as error:
        run = next(parent for parent in path.parents if parent.parent.name == "runs")
        raise GfjaxError(
            f"{path} is missing or damaged ({type(error).__name__}); "
            f"delete {run} to train that run again"
        ) from error
