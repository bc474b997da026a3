"""`UserFunction`: a factory or a loss, which a config names or which Python hands over itself.

One that is handed over gets a name such as `<factory __main__:make>`, which is all that is stored.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gfjax.display import full_repr
from gfjax.errors import GfjaxError, nearest
from gfjax.files import as_path, fingerprint, sha256_of
from gfjax.runner.model.imports import Project

_handed_over: dict[str, Callable[..., Any]] = {}  # the latest of each name
_by_folder: dict[Path, dict[str, Callable[..., Any]]] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction:
    """Each command loads its own, since the code or the values that it reads may have changed."""

    call: Callable[..., Any]
    name: str
    sources: list[str]  # hashes, which cover only some of its code
    project: Project | None = None

    def importing(self) -> contextlib.AbstractContextManager[None]:
        return self.project.importing() if self.project else contextlib.nullcontext()


def name_for(role: str, function: Callable[..., Any]) -> str:
    """By which `load_function` finds it again, while this process lives."""
    plain = _unwrapped(function)
    own = getattr(plain, "__qualname__", type(plain).__name__)
    arguments = "" if plain is function else "(...)"
    name = f"<{role} {getattr(plain, '__module__', '')}:{own}{arguments}>"
    _handed_over[name] = function
    return name


def remember_functions(folder: Path) -> None:
    """As those that trained it. Each lambda of a loop has the same name."""
    _by_folder[folder.resolve()] = dict(_handed_over)


def recall_functions(folder: Path) -> None:
    _handed_over.update(_by_folder.get(folder.resolve(), {}))


def anchored_function(name: str, folder: Path) -> str:
    """With a whole path, if its file lies beside the config, or here."""
    if name.startswith("<"):
        return name
    module, function = name.rsplit(":", 1)
    file = as_path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    found = next((base / file for base in (folder, Path()) if (base / file).is_file()), None)
    return f"{found.absolute()}:{function}" if found else name


def load_function(given: str) -> UserFunction:
    if given.startswith("<"):
        return _from_python(given)
    module_name, name = given.rsplit(":", 1)
    project = Project(Path(module_name).parent if module_name.endswith(".py") else None)
    try:
        module = project.load(module_name)
    except (ImportError, SyntaxError, TypeError) as error:
        raise GfjaxError(
            f"cannot import {module_name!r} ({error}); put it beside the config, or install it"
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise GfjaxError(
            f"{module_name} has no function {name!r}; did you mean {nearest(name, dir(module))}?"
        )
    return UserFunction(function, name, sorted(map(sha256_of, _own_files(module))), project)


def _from_python(given: str) -> UserFunction:
    """In a later process it is looked for where it was defined, which may be the notebook."""
    module, _, name = given[:-1].partition(" ")[2].partition(":")
    function = _handed_over.get(given)
    if function is None and module != "__main__" and re.fullmatch(r"\w[\w.]*", module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    function = function or getattr(sys.modules.get(module), name, None)
    if not callable(function):
        raise GfjaxError(
            f"{name} was handed over from Python, and this process does not have it. Call "
            "gf.runner.run with it again, which reuses the runs; or move it to a file, and name "
            "it as file.py:function. gf.runner.table needs no model"
        )
    sources = [fingerprint(_bound_values(function))]
    with contextlib.suppress(OSError, TypeError):  # Python does not have every function's text
        sources.append(fingerprint(inspect.getsource(_unwrapped(function))))
    return UserFunction(function, name.removesuffix("(...)").rpartition(".")[2], sources)


def _bound_values(function: Callable[..., Any]) -> list[str]:
    """A partial's arguments or a closure's variables, as far as their names and reprs show them."""
    values: list[object] = []
    if isinstance(function, functools.partial):
        values = [
            *_bound_values(function.func),
            *function.args,
            *function.keywords,
            *function.keywords.values(),
        ]
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values = [
                *(cell.cell_contents for cell in function.__closure__ or ()),
                function.__defaults__,
            ]
    return [re.sub("0x[0-9a-f]+", "", full_repr(getattr(x, "__name__", x))) for x in values]


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _own_files(module: ModuleType) -> set[Path]:
    """A module's file, and those in or below its folder that it draws on, but for libraries.

    Stored folders hold the hash of just these files, so the rule must stay as it is.
    """
    if (file := getattr(module, "__file__", None)) is None:
        return set()
    found, waiting = {Path(file)}, [module]
    folder, libraries = Path(file).parent, {"site-packages", "dist-packages", "gfjax"}
    while waiting:
        for value in list(vars(waiting.pop()).values()):
            source = inspect.getmodule(value)
            path = Path(getattr(source, "__file__", None) or "")
            if not source or path in found or not path.is_relative_to(folder) or not path.is_file():
                continue
            parts = path.relative_to(folder).parts
            package = str(getattr(source, "__name__", "")).partition(".")[0]
            if package not in sys.stdlib_module_names and not libraries & set(parts):
                found.add(path)
                waiting.append(source)
    return found
