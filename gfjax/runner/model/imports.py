"""Imports the user's own modules as they are on disk now, whatever this process imported before."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from gfjax.files import sha256_of

Files = dict[str, Path]  # by the module's name

_brought_in: set[str] = set()  # the top-level packages that factories have imported
_first_seen: dict[Path, str] = {}  # the hash of each module's file, since it was last imported


class Project:
    """A factory's code, for one command. Making one forgets the modules that may be out of date.

    What the caller imported stays, with any values set on it, until its files change.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        importlib.invalidate_caches()
        packages = _users_packages()
        edited = {top for top, files in packages.items() if _is_edited(files)}
        for top, files in packages.items():
            is_inside = [self._holds(path) for path in files.values()]
            is_hidden = not all(is_inside) and self._shadows(top)
            may_use_edited = bool(edited) and any(is_inside)
            if top in _brought_in | edited or is_hidden or may_use_edited:
                _forget(top, files)
        _brought_in.clear()

    def _holds(self, path: Path) -> bool:
        return self._folder is not None and path.is_relative_to(self._folder.resolve())

    def _shadows(self, top: str) -> bool:
        """A folder with no `__init__.py` takes the place only of another such folder."""
        spec = PathFinder.find_spec(top, [str(self._folder)]) if self._folder else None
        return spec is not None and bool(spec.origin or not _file_of(sys.modules.get(top)))

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """For whatever runs the user's code, since a function may import too."""
        before, finder = set(sys.modules), _SourceFinder()
        folders = [str(self._folder)] if self._folder else []
        sys.path[:0] = folders
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            for folder in folders:
                sys.path.remove(folder)
            _brought_in.update(sys.modules.keys() - before)

    def load(self, name: str) -> ModuleType:
        """A file is imported under a name of its own, so as to take no other module's place."""
        with self.importing():
            if not name.endswith(".py"):
                return importlib.import_module(name)
            alias = f"_gfjax_factory_{Path(name).stem.replace('.', '_')}"
            loader = _SourceLoader(alias, name)
            spec = importlib.util.spec_from_file_location(alias, name, loader=loader)
            assert spec is not None
            module = sys.modules[alias] = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
            return module

    def hashes(self) -> dict[str, str]:
        """Of the source of each of its modules that is imported so far, by name."""
        return {
            name: _first_seen[path]
            for top, files in _users_packages().items()
            for name, path in files.items()
            if path in _first_seen and (top in _brought_in or self._holds(path))
        }


class _SourceLoader(SourceFileLoader):
    """Python takes bytecode for current after an edit of the same length in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        _first_seen[Path(self.path).resolve()] = sha256_of(Path(self.path))
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        is_source = spec and type(spec.loader) is SourceFileLoader
        if spec and spec.origin and is_source and not _is_library(spec.origin):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec


def _file_of(module: object) -> str | None:
    """Without waking a module that loads lazily."""
    file = inspect.getattr_static(module, "__file__", None)
    return file if isinstance(file, str) else None


@functools.cache
def _is_library(file: str) -> bool:
    """Native code counts too, since it cannot be imported twice."""
    path, roots = Path(file), (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.suffix != ".py" or any(map(path.is_relative_to, roots))


def _users_packages() -> dict[str, Files]:
    """The imported packages and lone modules that are no library's, by their top-level names."""
    packages: dict[str, Files] = {}
    libraries = {"__main__", "__mp_main__"}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if top in libraries or (file := _file_of(module)) is None:
            continue
        if _is_library(file):
            libraries.add(top)
        else:
            packages.setdefault(top, {})[name] = Path(file).resolve()
    return {top: files for top, files in packages.items() if top not in libraries}


def _is_edited(files: Files) -> bool:
    """Of a module that is seen for the first time, only its bytecode's age can tell."""
    edited = False
    for name, path in files.items():
        if not path.is_file():
            continue
        if path not in _first_seen:
            bytecode = Path(getattr(sys.modules[name], "__cached__", None) or path)
            edited |= bytecode.is_file() and bytecode.stat().st_mtime < path.stat().st_mtime
        sha256 = sha256_of(path)
        edited |= _first_seen.setdefault(path, sha256) != sha256
    return edited


def _forget(top: str, files: Files) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == top]:
        del sys.modules[name]
    for path in files.values():
        _first_seen.pop(path, None)
