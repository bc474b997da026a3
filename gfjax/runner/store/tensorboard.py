"""The rows of metrics.csv as TensorBoard's event files, with one run for each arm and seed.

Every command gives all rows of a run again, so it starts a new file, which replaces the earlier.
"""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gfjax.errors import GfjaxError
from gfjax.files import PathLike, as_path, fingerprint, write_file
from gfjax.runner.store.folder import locked

_FILE = "events.out.tfevents.{}.gfjax"
_OWNER = ".gfjax.experiment"  # it holds a hash of the path of the output folder
_DIGITS = 10
_LONGEST_NAME = 48  # characters, each of up to four bytes


class EventWriter:
    """Call it with each row. Then `finish` it.

    It keeps no file open, and several commands may write to one folder at once.
    """

    def __init__(self, folder: PathLike) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
        except ImportError as error:
            raise GfjaxError(
                f"event files need tensorboard ({error}); install gfjax with its `tensorboard` "
                "extra: pip install '.[tensorboard]'"
            ) from None
        self._folder, self._event = as_path(folder).absolute(), Event
        self._files: dict[Path, Path] = {}  # by the run's folder
        with self._writing():
            pass

    @staticmethod
    def of(logs: PathLike, out: Path) -> "EventWriter":
        """In a folder of `logs` that is named after an output folder, and is that one's alone."""
        name, owner = out.resolve().name, fingerprint(str(out.resolve()))
        apart = as_path(logs) / f"{name[:_LONGEST_NAME]}~{owner}"
        if not apart.exists() and (writer := EventWriter(as_path(logs) / name))._claim(owner):
            return writer
        return EventWriter(apart)

    def _claim(self, owner: str) -> bool:
        """Whether the folder is this owner's. Event files with no mark may be another's."""
        mark = self._folder / _OWNER
        with self._writing():
            if not mark.exists() and not any(map(_our_files, self._folder.iterdir())):
                write_file(mark, owner)
            return mark.exists() and mark.read_bytes() == owner.encode()

    def __call__(self, row: Mapping[str, Any]) -> None:
        event = self._event(step=row["step"], wall_time=time.time())
        for tag, value in row.items():
            if tag not in ("arm", "seed", "step") and value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        run = self._folder / _run_name(row["arm"], row["seed"])
        with self._writing():
            if run not in self._files:
                self._files[run] = self._new_file(run)
            # A command that has begun a newer file gives this row too.
            if self._files[run] in _our_files(run)[-1:]:
                _append(self._files[run], event)

    def _new_file(self, run: Path) -> Path:
        run.mkdir(exist_ok=True)
        number = 0
        if earlier := _our_files(run):
            *older, last = earlier
            for path in older:
                path.unlink()
            last.write_bytes(b"")  # a running reader would wait forever for a deleted file
            number = int(last.suffixes[-2][1:]) + 1
        path = run / _FILE.format(str(number).zfill(_DIGITS))
        _append(path, self._event(file_version="brain.Event:2"))
        # START makes a running reader forget what it has from an earlier file.
        _append(path, self._event(session_log={"status": "START"}))
        return path

    def finish(self, runs: Iterable[tuple[str, int]]) -> None:
        """Drops our files of any arm and seed but `runs`, which are those of all shards."""
        names = {_run_name(arm, seed) for arm, seed in runs}
        with self._writing():
            for folder in list(self._folder.iterdir()):
                if folder.name not in names and (files := _our_files(folder)):
                    for path in files:
                        path.unlink()
                    with contextlib.suppress(OSError):  # it holds something else too
                        folder.rmdir()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with locked(self._folder, lambda: None):
                yield
        except OSError as error:
            raise GfjaxError(
                f"cannot write event files in {self._folder}: {error.strerror or error}; "
                "choose another folder for TensorBoard"
            ) from None


def _our_files(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob(_FILE.format("[0-9]" * _DIGITS)))


def _append(path: Path, event: Any) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())


def _run_name(arm: str, seed: int) -> str:
    """One folder's name. An arm's name that some file system would change gets its hash."""
    safe = re.sub(r"[^\w.+=,() -]|^\.", "_", arm)[:_LONGEST_NAME]
    safe = safe.replace("tfevents", "tf_events")  # TensorBoard would take it for an event file
    is_kept = safe == arm == arm.lower() and arm.isascii()
    return f"{safe}-seed{seed}" if is_kept else f"{safe}~{fingerprint(arm)}-seed{seed}"
