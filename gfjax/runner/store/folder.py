"""An output folder: whose it is, which of its files are ours, and who may write there now."""

import contextlib
import errno
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from gfjax.errors import GfjaxError
from gfjax.files import SCHEMA, PathLike, as_path, reading, to_json, write_file
from gfjax.reports.tables import listed
from gfjax.results.scores import as_dict

if TYPE_CHECKING:
    from gfjax.reports.html.page import Page

# Raise it with any change that moves a bit of a training run, so that old runs never mix with new.
NUMERICS_VERSION = 2
MANIFEST = "experiment.json"
EXPORT = "export/"
PATIENCE_SECONDS = 15  # with a lock that a dead process may have left


class Damaged(GfjaxError):
    """A stored file that does not read back."""


def json_text(data: Mapping[str, object], *, indent: int | None = 1) -> str:
    return to_json({"schema": SCHEMA, **data}, indent=indent) + "\n"


def write_json(path: Path, data: Mapping[str, object], *, indent: int | None = 1) -> None:
    write_file(path, json_text(data, indent=indent))


def read_json(path: Path) -> dict[str, Any] | None:
    """One of our files, or None if it is not there."""
    if not path.exists():
        return None
    with reading(path):
        content = path.read_bytes()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict) or "schema" not in data:
        raise Damaged(f"{path} is damaged, or is not gfjax's; move it away and run again")
    if data["schema"] != SCHEMA:
        raise GfjaxError(
            f"{path} has schema {data['schema']!r}, and this gfjax reads schema {SCHEMA}; "
            "upgrade gfjax, or choose another folder"
        )
    return data


def read_remade(path: Path) -> dict[str, Any] | None:
    """A file that can be made again, so that a damaged one counts as missing."""
    with contextlib.suppress(Damaged):
        return read_json(path)
    return None


def numerics_of(manifest: Mapping[str, Any]) -> int:
    return manifest.get("numerics", 1)


@contextlib.contextmanager
def locked(folder: Path, on_wait: Callable[[], None] | None) -> Iterator[bool]:
    """Whether the folder is now ours alone. If it is taken, this waits only given `on_wait`.

    The operating system drops the lock of a process that dies. Without `flock` the lock is a file's
    mere existence, which outlives a kill, so the wait for it has an end.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".gfjax.lock", fallback_to_soft=False)
    try:
        _try_for(lock)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        lock = filelock.SoftFileLock(folder / ".gfjax.busy", timeout=PATIENCE_SECONDS)
        _try_for(lock)
    if on_wait is not None and not lock.is_locked:
        on_wait()
        try:
            lock.acquire()
        except filelock.Timeout:
            raise GfjaxError(
                f"{folder} is locked, and its file system has no flock, so gfjax cannot tell "
                f"whether the command that locked it is alive. If it was killed, delete "
                f"{lock.lock_file}. Then repeat this command"
            ) from None
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _try_for(lock: filelock.BaseFileLock) -> None:
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(timeout=0)


class Folder:
    """Its manifest names the command that it belongs to, and the files which that may replace.

    Opening it changes nothing, and refuses one that could not be used.
    """

    def __init__(
        self, path: PathLike, command: str, outputs: Collection[str], either: Collection[str] = ()
    ) -> None:
        """Every result has the `outputs`, and one of `either`."""
        self.path, self._command = as_path(path), command
        self._outputs, self._either = outputs, either
        self._check_free([*outputs, *either])
        read_remade(self.path / "results.json")  # it may be from a newer gfjax

    def manifest(self) -> dict[str, Any] | None:
        manifest = read_json(self.path / MANIFEST)
        if manifest is not None and not {"command", "files"} <= manifest.keys():
            raise GfjaxError(f"{self.path / MANIFEST} is not gfjax's; choose another folder")
        if manifest is not None and manifest["command"] != self._command:
            raise GfjaxError(
                f"{self.path} was written by `gfjax {manifest['command']}`, not `gfjax "
                f"{self._command}`; repeat that command, or choose another folder"
            )
        return manifest

    def _check_free(self, names: Collection[str]) -> None:
        # Looked for first, since another command names a file in the manifest before writing it.
        there = [name for name in names if (self.path / name).exists()]
        ours = (self.manifest() or {}).get("files", ())
        for name in there:
            if name not in ours:
                raise GfjaxError(
                    f"{self.path / name} was not written by gfjax, and would be overwritten; "
                    "move it, or choose another folder with `out=`"
                )

    @contextlib.contextmanager
    def held(self, say: Callable[[str], None]) -> Iterator[None]:
        """Another command that wants the folder waits its turn."""
        with locked(self.path, lambda: say(f"Waiting for another command on {self.path}")):
            yield

    def record(
        self,
        facts: Mapping[str, object],
        names: Collection[str] = (),
        without: Collection[str] = (),
    ) -> None:
        """Adds to the manifest, less its old facts `without`. The outputs and `names` are ours."""
        self._check_free([*self._outputs, *names])
        old = self.manifest() or {}
        files = sorted({*old.get("files", ()), *self._outputs, *names})
        first = {"schema": SCHEMA, "command": self._command, "numerics": NUMERICS_VERSION}
        kept = {key: value for key, value in old.items() if key not in without}
        new = {**(kept or first), **facts, "files": files}
        if new != old:
            write_json(self.path / MANIFEST, new)

    def renew(self, say: Callable[[str], None]) -> None:
        """Before training. Results of another numerics version are kept, in a folder inside."""
        old = self.manifest()
        if old is None or (version := numerics_of(old)) == NUMERICS_VERSION:
            return
        if old.get("kept"):
            raise GfjaxError(
                f"{self.path} keeps the results of another release; choose another folder"
            )
        kept = Folder(self.path / f"numerics-{version}", self._command, ())
        names = [name for name in old["files"] if (self.path / name).exists()]
        kept.record(old | {"numerics": version, "kept": True}, old["files"])
        kept._write({name: (self.path / name).read_bytes() for name in names})
        say(
            f"{self.path} was trained with numerics version {version}. This gfjax has version "
            f"{NUMERICS_VERSION}, whose last bits differ, so it trains again and mixes no runs. "
            f"Nothing is deleted: the earlier results are in {kept.path}"
        )
        self.record({"numerics": NUMERICS_VERSION})

    def _exported_kinds(self) -> set[str]:
        """The suffixes of the exports that an earlier result left here."""
        names = (self.manifest() or {}).get("files", ())
        paths = (self.path / name for name in names if name.startswith(EXPORT))
        return {path.suffix.removeprefix(".") for path in paths if path.exists()}

    def publish(
        self, page: "Page", export: Collection[str], say: Callable[[str], None], **more: str
    ) -> None:
        """The caller holds the folder. `more` has the command's own files, by name."""
        kinds = {*export, *self._exported_kinds()}  # or they would keep the old figures
        results = json_text(as_dict(page.results))
        files = {"results.json": results, **more, "report.html": page.html()}
        exports = {EXPORT + name: content for name, content in page.exports(kinds).items()}
        self._write(files | exports)
        say(f"Wrote {listed([*files, EXPORT] if kinds else [*files])} in {self.path}")

    def _write(self, files: Mapping[str, str | bytes]) -> None:
        """Writes these files, and removes an older result's exports and one of `either`."""
        self.record({}, files)
        manifest = self.manifest() or {}
        passing = {n for n in manifest["files"] if n in self._either or n.startswith(EXPORT)}
        if stale := passing - files.keys():
            for name in stale:
                (self.path / name).unlink(missing_ok=True)
            kept = [name for name in manifest["files"] if name not in stale]
            write_json(self.path / MANIFEST, manifest | {"files": kept})
        for name, content in files.items():
            write_file(self.path / name, content)
