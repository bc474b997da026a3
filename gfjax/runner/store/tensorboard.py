"""The rows of metrics.csv as TensorBoard's event files, with one run for each arm and seed.

Every command gives all rows of a run again. Those that its file holds are passed over, and the
others are appended. A reader that is running cannot follow a file that shrinks. So where the file
goes on differently, or with a torn record, the rows that match move to a file with the next number.
"""

import contextlib
import io
import re
import struct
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
_BEFORE, _AFTER = 12, 4  # the bytes of a record around its event: a length, and two checksums


class EventWriter:
    """Call it with each row. Then `finish` it.

    It keeps no file open, and several commands may write to one folder at once.
    """

    def __init__(self, folder: PathLike) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        except ImportError as error:
            raise GfjaxError(
                f"event files need tensorboard ({error}); install gfjax with its `tensorboard` "
                "extra: pip install '.[tensorboard]'"
            ) from None
        self._folder, self._event = as_path(folder).absolute(), Event
        # START makes a running reader forget what it has from an earlier file.
        start = Event(session_log=SessionLog(status=SessionLog.START))
        self._header = _record(Event(file_version="brain.Event:2")) + _record(start)
        self._runs: dict[tuple[str, int], _RunFile] = {}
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
        event = self._event(step=row["step"])
        for tag, value in row.items():
            if tag not in ("arm", "seed", "step") and value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        if (key := (row["arm"], row["seed"])) not in self._runs:
            self._runs[key] = _RunFile(self._folder / _run_name(*key), self._header)
        if not self._runs[key].passes_over(event):
            with self._writing():
                self._runs[key].add(event)

    def finish(self, runs: Iterable[tuple[str, int]]) -> None:
        """Drops the rows beyond those given, and our files of any arm and seed but `runs`.

        Those are the runs of all shards.
        """
        names = {_run_name(arm, seed) for arm, seed in runs}
        with self._writing():
            for run in self._runs.values():
                run.drop_rest()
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


class _RunFile:
    """One run's newest event file, and how far it is known to hold this command's rows."""

    def __init__(self, folder: Path, header: bytes) -> None:
        self._folder, self._header, self._end = folder, header, len(header)
        self._path = folder / _file_name(0)

    def passes_over(self, event: Any) -> bool:
        """Whether the next record is this event, at whatever time it was written."""
        event.wall_time = time.time()
        try:
            with self._path.open("rb") as file:
                file.seek(self._end)
                stored = file.read(_BEFORE + event.ByteSize() + _AFTER)
            (event.wall_time,) = struct.unpack_from("<xd", stored, _BEFORE)  # its first field
        except (OSError, struct.error):
            return False
        if stored != _record(event):
            return False
        self._end += len(stored)
        return True

    def add(self, event: Any) -> None:
        """The caller holds the lock. Another command may have written the event meanwhile."""
        self._find_newest()
        if self.passes_over(event):
            return
        self.drop_rest()
        event.wall_time = time.time()
        with self._path.open("ab") as file:
            self._end += file.write(_record(event))

    def drop_rest(self) -> None:
        """Makes the file end with the last row that was given. The caller holds the lock."""
        files = self._find_newest()
        size = self._path.stat().st_size if files else 0
        if size == self._end:
            return
        kept = self._path.read_bytes()[len(self._header) : self._end] if size > self._end else b""
        for path in files[:-1]:
            path.unlink()
        if files:
            self._path.write_bytes(b"")  # a running reader would wait forever for a deleted file
            self._path = self._folder / _file_name(int(self._path.suffixes[-2][1:]) + 1)
        self._folder.mkdir(exist_ok=True)
        self._end = self._path.write_bytes(self._header + kept)

    def _find_newest(self) -> list[Path]:
        files = _our_files(self._folder)
        self._path = files[-1] if files else self._path
        return files


def _file_name(number: int) -> str:
    return _FILE.format(str(number).zfill(_DIGITS))


def _our_files(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob(_FILE.format("[0-9]" * _DIGITS)))


def _record(event: Any) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    RecordWriter(content).write(event.SerializeToString())
    return content.getvalue()


def _run_name(arm: str, seed: int) -> str:
    """One folder's name. An arm's name that some file system would change gets its hash."""
    safe = re.sub(r"[^\w.+=,() -]|^\.", "_", arm)[:_LONGEST_NAME]
    safe = safe.replace("tfevents", "tf_events")  # TensorBoard would take it for an event file
    is_kept = safe == arm == arm.lower() and arm.isascii()
    return f"{safe}-seed{seed}" if is_kept else f"{safe}~{fingerprint(arm)}-seed{seed}"
