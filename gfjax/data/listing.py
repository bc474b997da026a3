"""The files that a path names: itself, those in a folder, or those that match a glob."""

import glob
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from gfjax.data.kinds import File
from gfjax.errors import GfjaxError
from gfjax.files import reading

# What systems and tools leave in a folder, beside hidden files. Spark writes the last three.
_LITTER = re.compile(
    r"__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|_SUCCESS|_metadata|_common_metadata", re.I
)
# What describes a data set, and is no part of it.
_NOTES = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.I,
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)


def files_at(path: Path) -> list[File]:
    """In the same order on every machine. A path that exists is never a glob."""
    # Nor is the part of it that exists, such as a config's folder.
    root = next((part for part in (path, *path.parents) if os.path.lexists(part)), path)
    pattern = path.relative_to(root)
    is_glob = re.search(r"[*?[]", str(pattern))
    if is_glob:
        names = glob.glob(str(pattern), root_dir=root, recursive=True)  # noqa: PTH207, as a shell
        seen = (name for name in names if not any(map(_LITTER.fullmatch, Path(name).parts)))
        found = {file for name in seen for file in _within(root / name)}
    elif root == path and path.is_dir():
        found = set(_within(path))
    else:
        return [File(path)]
    paths = sorted(found, key=_order)
    files = [File(file) for file in paths if not _NOTES.fullmatch(file.name)]
    if not files:
        where = "matches this glob" if is_glob else "is in this folder"
        raise GfjaxError(f"{path}: no file of a corpus {where}; check the path")
    _check_no_copies(files)
    if not is_glob:
        _check_one_corpus(path, files)
    if notes := [str(file.relative_to(root)) for file in paths if _NOTES.fullmatch(file.name)]:
        more = f" and {len(notes) - 5} more" if len(notes) > 5 else ""
        warnings.warn(f"{path}: left out of the corpus: {', '.join(notes[:5])}{more}", stacklevel=2)
    return files


def _within(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A file itself, or the files in a folder at any depth. Links are followed."""
    with reading(path):
        if not path.is_dir():
            yield path
            return
        if (real := path.resolve()) in above:
            raise GfjaxError(f"{path} links to a folder that it is in; remove the link")
        inside = list(path.iterdir())
    for entry in inside:
        if not entry.name.startswith(".") and not _LITTER.fullmatch(entry.name):
            yield from _within(entry, (*above, real))


def _order(path: Path) -> tuple[list[list[str | int]], str]:
    """By code points, but with 9 before 10, and however the system spells an accent."""
    parts = (re.split("([0-9]+)", unicodedata.normalize("NFC", part)) for part in path.parts)
    return [[int(s) if i % 2 else s for i, s in enumerate(part)] for part in parts], str(path)


def _check_no_copies(files: list[File]) -> None:
    first: dict[str, File] = {}
    for file in files:
        if (other := first.setdefault(str(file.unpacked_name), file)) is not file:
            raise GfjaxError(
                f"{other.name} and {file.name} would bring the same text twice; remove one, or "
                f"choose with a glob, such as *{file.path.suffix}"
            )


def _check_one_corpus(folder: Path, files: list[File]) -> None:
    """A script or a list of URLs beside the data would be read as text, and so would a test set."""
    by_suffix: dict[str, list[Path]] = {}
    for file in files:
        by_suffix.setdefault(file.unpacked_name.suffix.lower(), []).append(file.path)
    if len(by_suffix) > 1:
        one, other, *_ = (paths[0] for paths in sorted(by_suffix.values(), key=len, reverse=True))
        raise GfjaxError(
            f"{folder} holds files of several kinds, such as {one.relative_to(folder)} and "
            f"{other.relative_to(folder)}; name one file, or choose with a glob, such as "
            f"'{folder}/**/*{one.suffix}'"
        )
    names = [str(file.path.relative_to(folder)) for file in files]
    held_out = next((n for n in names if _HELD_OUT.search(n) and not _TRAINING.search(n)), None)
    training = next(filter(_TRAINING.search, names), None)
    if training and held_out:
        raise GfjaxError(
            f"{folder} holds several splits, such as {training} and {held_out}, which would be "
            f"mixed; name one with its path or a glob, or all with '{folder}/*'"
        )
