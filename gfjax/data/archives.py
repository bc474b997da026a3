"""Opens the arrays `x`, `y`, `x_val` and `y_val`: in an .npz file, or as .npy files in a folder."""

import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from gfjax.data.kinds import File
from gfjax.errors import GfjaxError, located
from gfjax.files import cache_folder, read_array, reading

IN_MEMORY = 2**26  # bytes. A larger array is unpacked to disk, and memory-mapped.
_SAVE = "save the examples with numpy.savez(path, x=inputs, y=targets)"


def read_arrays(path: Path, name: str) -> dict[str, np.ndarray]:
    """They hold numbers, and their shapes agree. `name` is the user's for the file, or its URL."""
    if path.is_dir():
        with located(name):
            wanted = _wanted([file.stem for file in path.glob("*.npy")])
        arrays = {key: read_array(_real(path / f"{key}.npy")) for key in wanted}
    else:
        _real(path, name)
        with reading(path), located(name):
            arrays = _unpacked(path)
    with located(name):
        _check(arrays)
    return arrays


def _real(path: Path, name: str | None = None) -> Path:
    """Once it is known to be no Git LFS pointer."""
    File(path, name or str(path)).start()
    return path


def _unpacked(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = _wanted([member.removesuffix(".npy") for member in archive.namelist()])
            return {key: _member(archive, key) for key in keys}
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise GfjaxError(
            f"this task takes arrays, and this is not a whole .npz file ({error}); {_SAVE}"
        ) from None


def _member(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    member = archive.getinfo(f"{key}.npy")
    try:
        if member.file_size <= IN_MEMORY:
            with archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as scratch:
            # The map outlives the file's name, and the space is free again when the command ends.
            return np.lib.format.open_memmap(archive.extract(member, scratch), mode="r")
    except ValueError as error:
        raise GfjaxError(
            f"{key} is not an array of numbers ({error}). gfjax loads no pickle: give all "
            "examples one shape, and convert with numpy.asarray(..., float)"
        ) from None
    except OSError as error:
        raise GfjaxError(
            f"cannot unpack {key} into {cache_folder()}: {error.strerror}. Move that with "
            "$GFJAX_CACHE, or name a folder with x.npy and y.npy, which are read in place"
        ) from None


def _wanted(keys: Collection[str]) -> list[str]:
    has_split = "x_val" in keys or "y_val" in keys
    wanted = ["x", "y", "x_val", "y_val"] if has_split else ["x", "y"]
    if missing := [key for key in wanted if key not in keys]:
        there = ", ".join(sorted(keys)[:12]) or "none"
        raise GfjaxError(
            f"it has no array `{missing[0]}` (it has {there}); {_SAVE}, and a split of your own "
            "as x_val and y_val"
        )
    others = sorted(key for key in keys if re.match(r"(?i)[xy]_?(val|test|dev)", key))
    if others and not has_split:
        unread = (
            f"gfjax does not read {' or '.join(others)}, and holds out a part of x; to validate "
            "on your own split, name it x_val and y_val"
        )
        if any("test" not in key.lower() for key in others):
            raise GfjaxError(unread)
        warnings.warn(unread, stacklevel=1)  # a test set is meant to stay unread
    return wanted


def _check(arrays: dict[str, np.ndarray]) -> None:
    for key, x in arrays.items():
        if x.dtype.kind not in "biuf":
            raise GfjaxError(
                f"{key} holds {x.dtype}; convert it to real numbers, as "
                f"numpy.unique({key}, return_inverse=True) does for names"
            )
        if not x.ndim or not x.size:
            raise GfjaxError(f"{key} has the shape {x.shape}; it needs a row for each example")
        if x.shape[1:] != (own := arrays[key[0]].shape[1:]):
            raise GfjaxError(
                f"a row of {key} has the shape {x.shape[1:]}, and one of {key[0]} {own}; "
                "make them the same"
            )
        inputs = key.replace("y", "x")
        if len(x) != (rows := len(arrays[inputs])):
            raise GfjaxError(
                f"{inputs} has {rows} rows and {key} has {len(x)}, so row {min(rows, len(x))} has "
                "no partner; give each example one row in both"
            )
