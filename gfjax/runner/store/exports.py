"""An export's folder, which appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gfjax.errors import GfjaxError
from gfjax.runner.store.folder import locked

_SCRATCH = ".unfinished-export"


def check_free(target: Path) -> None:
    """What a killed export has left does not count."""
    is_empty = target.is_dir() and all(path.name == _SCRATCH for path in target.iterdir())
    if os.path.lexists(target) and not is_empty:
        raise GfjaxError(
            f"{target} exists, and an export overwrites nothing; choose another `out=`"
        )


@contextlib.contextmanager
def filling(target: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files the target gets if the block ends well.

    A folder that exists stays the same folder, with its mode and owner, and the scratch lies in it.
    """
    target = target.resolve()
    scratch = target / _SCRATCH if target.exists() else target.parent / f".{target.name}{_SCRATCH}"
    with locked(scratch, None) as is_ours:
        if not is_ours:
            raise GfjaxError(
                f"another export is writing to {target}; choose another `out=`, or if it was "
                f"killed, delete {scratch}"
            )
        try:
            files = scratch / "files"
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            yield files
            check_free(target)
            if target.exists():
                _move_files(files, target)
            else:
                files.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    """Nothing loads a folder without config.json, so that comes last."""
    with contextlib.ExitStack() as undo:
        for file in sorted(source.iterdir(), key=lambda file: file.name == "config.json"):
            undo.callback(file.rename(target / file.name).unlink)
        undo.pop_all()
