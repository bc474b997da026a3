"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gfjax.errors import GfjaxError, nearest

# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def bundled(folder: str = "") -> dict[str, Path]:
    """The YAML files that ship in `configs/`, or in a folder of it, by name."""
    package = Path(__file__).parent
    # A wheel holds them inside the package, and a checkout beside it.
    configs = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted((configs / folder).glob("*.yaml"))}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to open `path` into an error that says what to do."""
    try:
        yield
    except FileNotFoundError:
        others = [p.name for p in path.parent.glob("*") if p.is_file()]
        hint = f"did you mean {nearest(path.name, others)}?" if others else "check the path"
        raise GfjaxError(f"{path}: no such file; {hint}") from None
    except IsADirectoryError:
        raise GfjaxError(f"{path}: this is a folder; name a file") from None
    except OSError as error:
        raise GfjaxError(f"{path}: cannot read it: {error.strerror}") from None


def read_text(path: Path) -> str:
    """UTF-8 text, or UTF-16 or UTF-32 with a byte-order mark. Every line ending becomes \\n."""
    with reading(path):
        raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise GfjaxError(
            f"{path}: line {line} is not valid {encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise GfjaxError(
            f"{path}: it holds NUL bytes, so it is binary, or UTF-16 without a byte-order mark; "
            "save it as UTF-8 text"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def sha256_of(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_array(path: Path) -> np.ndarray:
    """A memory-mapped .npy file. Pickles are never loaded."""
    with reading(path):
        try:
            return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise GfjaxError(
                f"{path}: not a whole .npy array of numbers ({error}); write it with numpy.save"
            ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def strict(data: Any) -> Any:
    """The same data as JSON holds it, with None for what is not finite."""
    data = data._asdict() if hasattr(data, "_asdict") else data
    if isinstance(data, dict):
        return {key: strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def to_json(data: Any, *, indent: int | None = 1) -> str:
    return json.dumps(strict(data), indent=indent, allow_nan=False)
