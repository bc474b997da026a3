"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import hashlib
import io
import itertools
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gfjax.errors import GfjaxError, nearest

PathLike = str | os.PathLike[str]
SCHEMA = 1  # of every JSON file that gfjax stores
# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def as_path(given: PathLike) -> Path:
    """With `~` filled in. A name such as `~notes.txt`, which is nobody's home, stays as it is."""
    if "\0" in os.fspath(given):
        raise GfjaxError(f"the path {given!r} holds a NUL character; remove it")
    return Path(os.path.expanduser(given))  # noqa: PTH111, for Path's own raises an error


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
    return "".join(text_pieces(path))


def text_pieces(path: Path, size: int = 2**22) -> Iterator[str]:
    """`read_text`, from this many bytes at a time."""
    return decoded(blocks_of(path, max(size, 4)), str(path))


def blocks_of(path: Path, size: int) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        while block := file.read(size):
            yield block


def decoded(blocks: Iterable[bytes], name: str) -> Iterator[str]:
    """The text of each block, as `read_text` has it, and last what the decoder held back."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    encoding = next((known for mark, known in _MARKS if first.startswith(mark)), "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    lines, begun = 0, False
    for raw in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line = lines + error.object.count(b"\n", 0, error.start) + 1
            raise GfjaxError(
                f"{name}: line {line} is not valid {encoding.upper()} text; save the file as UTF-8"
            ) from None
        except UnicodeError:
            raise GfjaxError(f"{name}: it is not valid text; save it as UTF-8") from None
        if "\0" in text:
            raise GfjaxError(
                f"{name}: it holds NUL bytes, so it is binary, or UTF-16 without a byte-order "
                "mark; save it as UTF-8 text"
            )
        text = text if begun else text.lstrip("\ufeff")
        lines, begun = lines + text.count("\n"), begun or bool(text)
        yield text


def cache_folder() -> Path:
    """For downloads, the tokens of long texts and compiled code. All of it can be made again.

    A new one is private, since tokens and weights give away what they were made from.
    """
    import platformdirs

    folder = Path(os.environ.get("GFJAX_CACHE") or platformdirs.user_cache_dir("gfjax"))
    with suppress(OSError):  # whoever writes there reports it
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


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
    """Yields a scratch path that takes the place and the mode of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # it is new, or the file system has no modes
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        # A path that is not valid text may have found its way in.
        scratch.write_bytes(
            content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        )


def json_safe(data: Any) -> Any:
    """The same data as JSON holds it, with None for what is not finite."""
    data = data._asdict() if hasattr(data, "_asdict") else data
    if isinstance(data, dict):
        return {key: json_safe(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [json_safe(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def fingerprint(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def to_json(data: object, *, indent: int | None = 1) -> str:
    return json.dumps(json_safe(data), indent=indent, allow_nan=False)
