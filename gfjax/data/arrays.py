"""Examples in arrays `x` and `y`: their files, their split, and the batches that a seed draws."""

import copy
import hashlib
import itertools
import math
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from gfjax.data.dataset import STANDARD_Y, ArrayFacts, StoredMoments
from gfjax.data.download import source_files
from gfjax.data.kinds import CSV, PARQUET, File
from gfjax.data.schema import Data
from gfjax.data.tables import EncodedTable
from gfjax.data.tokens import release
from gfjax.errors import GfjaxError, located
from gfjax.files import cache_folder, read_array, reading

MAX_CLASSES = 2**20
IN_MEMORY = 2**26  # bytes. A larger array is unpacked to disk, and memory-mapped.
_SAVE = "save the examples with numpy.savez(path, x=inputs, y=targets)"
_BLOCK = 2**22  # numbers handled at a time, so that a memory-mapped array stays on disk
_SCORED, _SCORED_BYTES = 10_000, 2**27  # of the held-out examples, by default


class _Column:
    """One of the user's arrays, which is converted a few rows at a time."""

    def __init__(self, name: str, values: np.ndarray, dtype: type) -> None:
        self.name, self.values, self.dtype = name, values, np.dtype(dtype)
        self.shape = values.shape[1:]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            found = self.values[rows].astype(self.dtype, order="C")
        release(self.values)
        return found

    def refuse(self, is_wrong: np.ndarray, first: int, problem: str) -> None:
        """At the first of these flags that is set. They begin with the row `first`."""
        if is_wrong.any():
            row, *within = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            value = self.values[first + row][tuple(within)]
            raise GfjaxError(f"row {first + row} of {self.name} holds {value}{problem}")

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each with its first row. Values that the conversion would lose are refused."""
        count = max(_BLOCK // math.prod(self.shape), 1)
        for first in range(0, len(self.values), count):
            block = self[first : first + count]
            if self.dtype.kind == "f":
                fix = "; fill that value in with a finite float32, or leave the row out"
                self.refuse(~np.isfinite(block), first, fix)
            elif not np.can_cast(self.values.dtype, self.dtype):
                lost = block != self.values[first : first + count]
                self.refuse(lost, first, f", which is no int32; save {self.name} as floats")
            yield first, block

    def moments(self, left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean and variance, without the rows in `left_out`, which is sorted."""
        # Sums are of the differences from one row, so that a constant has a variance of exactly 0.
        origin, count, total, squares = None, 0, np.zeros(()), np.zeros(())
        for first, block in self.blocks():
            start, end = left_out.searchsorted([first, first + len(block)])
            rows = np.delete(block.reshape(len(block), -1), left_out[start:end] - first, axis=0)
            if len(rows):
                origin = rows[0].astype(np.float64) if origin is None else origin
                differences = rows - origin
                count, total = count + len(rows), total + differences.sum(0)
                squares = squares + np.square(differences, out=differences).sum(0)
        assert origin is not None
        return origin + total / count, np.maximum(squares / count - np.square(total / count), 0)


class Arrays:
    """A `Dataset`. `outputs` is the config's, if it says how many the model has.

    Inputs become float32, or int32 if they are `tokens`.
    """

    def __init__(self, data: Data, task: str, outputs: int | None, tokens: bool = False) -> None:
        if data.path is None and data.url is None:
            raise GfjaxError(
                "this task needs data.path: a table, or a file that numpy.savez wrote with arrays "
                "`x` and `y`"
            )
        (file,) = source_files(data, lambda path: [File(path, data.path)])
        self._table: EncodedTable | None = None
        if data.target is not None:
            self._table = EncodedTable(file, data, task, lambda rows: _split(rows, data))
        elif file.named_kind in (CSV, PARQUET) and not file.path.is_dir():
            raise GfjaxError(f"{file.name} is a table; name the column to predict in data.target")
        found = {"x": self._table.x, "y": self._table.y} if self._table else read_arrays(file)
        self.has_own_split = "y_val" in found
        # The first of each has the training rows, and the last the held-out ones.
        inputs = {key: x[:, None] if x.ndim == 1 else x for key, x in found.items() if "x" in key}
        targets = {key: y for key, y in found.items() if "y" in key}
        self.has_integers = all(x.dtype.kind in "iu" for x in inputs.values())
        dtype = np.int32 if tokens else np.float32
        self._xs = [_Column(key, x, dtype) for key, x in inputs.items()]
        with located(file.name):
            self._ys, outputs = _targets(targets, task, outputs)
            sha256 = _hash(itertools.chain(*zip(self._xs, self._ys, strict=True)))
            if not self.has_own_split:
                held = left_out = _split(len(found["y"]), data)
            elif data.val_fraction == Data().val_fraction:
                held, left_out = np.arange(len(found["y_val"])), np.arange(0)
            else:
                raise GfjaxError("it has x_val and y_val, so leave data.val_fraction out")
        x, y = self._xs[0], self._ys[0]
        # Training example i is the row i, plus one for each held-out row that comes before it.
        self._skips = left_out - np.arange(len(left_out))
        mean, variance = x.moments(left_out)
        shape = x.shape
        if self._table and self._table.has_words.any():  # one-hot features stay 0 and 1
            mean, variance = self._table.by_feature(mean, 0), self._table.by_feature(variance, 1)
            shape, sha256 = mean.shape, self._table.with_encoding(sha256)
        fields: list[tuple] = [("x", x.dtype, shape), ("y", y.dtype, y.shape)]
        fitting = max(_SCORED_BYTES // np.dtype(fields).itemsize, 1)
        count = min(data.eval_examples or min(_SCORED, fitting), len(held))
        std = math.sqrt(mean.var() + variance.mean()) or 1  # of all columns together
        places = 3 - math.floor(math.log10(std))  # to a thousandth of that
        self.facts: ArrayFacts = {
            "source": file.name,
            "sha256": sha256,
            "shape": list(shape),
            "dtype": x.dtype.name,
            "mean": round(float(mean.mean()), places),
            "std": round(std, places),
            "target_shape": list(y.shape),
            "target_dtype": y.dtype.name,
            "outputs": outputs,
            "train_examples": len(found["y"]) - len(left_out),
            "held_out_examples": len(held),
            "eval_examples": count,
        }
        if len(shape) == 1:
            self.facts["feature_moments"] = _stored(mean, variance)
        if self._table:
            self.facts["table"] = self._table.facts
        if task == "regress":
            # In float64, since float32 would lose what varies in targets that lie far from zero.
            self._ys = [_Column(key, values, np.float64) for key, values in targets.items()]
            self.facts["target_moments"] = _stored(*self._ys[0].moments(left_out))
            self.facts["target_sha256"] = _hash(self._ys)
            fields.append((STANDARD_Y, np.float32, y.shape))
        self._record = np.dtype(fields)
        scored = held[_one_of_each_stretch(len(held), count)]
        # Shuffled, since a probe reads only the first few, and the file may be sorted by class.
        scored = scored[np.random.PCG64(1).random_raw(len(scored)).argsort(kind="stable")]
        self.held_out = self._records(self._xs[-1], self._ys[-1], scored)

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        """Drawn with replacement, so that it depends on nothing but the seed and the step."""
        draws = np.random.PCG64([seed, step]).random_raw(size)
        chosen = (draws % np.uint64(self.facts["train_examples"])).astype(np.int64)
        return self._records(self._xs[0], self._ys[0], self._rows(chosen))

    def _rows(self, training_examples: np.ndarray) -> np.ndarray:
        return training_examples + self._skips.searchsorted(training_examples, "right")

    def for_tuning(self) -> "Arrays":
        """It keeps the standardisation of all training rows, and so the same model."""
        total = self.facts["train_examples"]
        if total < 2:
            raise GfjaxError("`tune` holds out some training examples, and there is only one")
        size = max(min(self.facts["held_out_examples"], total // 5), 1)
        held = self._rows(_one_of_each_stretch(total, size))
        scored = held[_one_of_each_stretch(size, min(size, len(self.held_out)))]
        left_out = np.union1d(self._skips + np.arange(len(self._skips)), held)
        tuning = copy.copy(self)
        tuning._skips = left_out - np.arange(len(left_out))
        tuning.held_out = self._records(self._xs[0], self._ys[0], scored)
        tuning.facts = facts = self.facts.copy()
        facts["train_examples"], facts["eval_examples"] = total - size, len(scored)
        facts["held_out_examples"] = facts["tuning"] = size
        return tuning

    def _records(self, x: _Column, y: _Column, rows: np.ndarray) -> np.ndarray:
        records, moments = np.empty(len(rows), self._record), self.facts.get("target_moments")
        for i in range(0, len(rows), 256):  # since the system maps many pages round each row
            part, inputs, targets = records[i : i + 256], x[rows[i : i + 256]], y[rows[i : i + 256]]
            part["x"] = self._table.encoded(inputs) if self._table else inputs
            part["y"] = targets
            if moments:
                standard = (targets.reshape(len(part), -1) - moments["mean"]) / moments["std"]
                part[STANDARD_Y] = standard.reshape(targets.shape)
        return records

    def check_labels(self, classes: int) -> None:
        """If the targets are labels: against the outputs that a model turns out to give."""
        with located(self.facts["source"]):
            for y in self._ys:
                if y.dtype.kind != "f" and math.prod(y.shape) == 1:
                    _check_below(y, classes, f"the model gives {classes} outputs")


def read_arrays(file: File) -> dict[str, np.ndarray]:
    """From an .npz file, or a folder of .npy files. They hold numbers, and their shapes agree."""
    if file.path.is_dir():
        with located(file.name):
            wanted = _names_to_read([each.stem for each in file.path.glob("*.npy")])
        arrays = {}
        for key in wanted:
            File(path := file.path / f"{key}.npy").start()  # which refuses a Git LFS pointer
            arrays[key] = read_array(path)
    else:
        file.start()
        with reading(file.path), located(file.name):
            arrays = _unpacked(file.path)
    with located(file.name):
        _check_shapes(arrays)
    return arrays


def _unpacked(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = _names_to_read([member.removesuffix(".npy") for member in archive.namelist()])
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


def _names_to_read(keys: Collection[str]) -> list[str]:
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


def _check_shapes(arrays: dict[str, np.ndarray]) -> None:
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


def _stored(mean: np.ndarray, variance: np.ndarray) -> StoredMoments:
    """A column that is constant in float32 is only shifted."""
    std = np.sqrt(variance)
    return {"mean": mean.tolist(), "std": np.where(std < np.finfo("f").tiny, 1, std).tolist()}


def _hash(columns: Iterable[_Column]) -> str:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(repr((column.values.shape, column.dtype.name)).encode())
        for _, block in column.blocks():
            digest.update(block.data)
    return digest.hexdigest()


def _targets(
    found: dict[str, np.ndarray], task: str, outputs: int | None
) -> tuple[list[_Column], int]:
    """And how many outputs a model needs for them."""
    size = math.prod(found["y"].shape[1:])
    if task == "classify":
        columns = [_labels(name, y) for name, y in found.items()]
        return columns, _classes(columns, outputs or (size if size > 1 else None))
    is_whole = task != "regress" and all(y.dtype.kind in "iub" for y in found.values())
    columns = [_Column(name, y, np.int32 if is_whole else np.float32) for name, y in found.items()]
    if task == "regress" and outputs not in (None, size):
        raise GfjaxError(f"an example has {size} target(s), not {outputs}; leave model.outputs out")
    if is_whole and size == 1 and outputs != 1:
        try:
            outputs = _classes([_labels(name, y) for name, y in found.items()], outputs)
        except GfjaxError as error:
            raise GfjaxError(
                f"{error}. If these are no labels, set model.outputs to 1, or save y as floats"
            ) from None
    return columns, outputs or size


def _labels(name: str, y: np.ndarray) -> _Column:
    """From a row of labels, a column of them, or one-hot rows."""
    if y.ndim > 2:
        raise GfjaxError(
            f"{name} has the shape {y.shape}, and `classify` takes one label for each example; "
            "for more, give a loss of your own as the task"
        )
    given, parts = _Column(name, y, np.float64), []
    for first, block in given.blocks():
        if given.shape in ((), (1,)):
            fix = ", which is no whole number; number the classes, or use `task: regress`"
            given.refuse(block != np.rint(block), first, fix)
            fix = f", and labels go from 0 to at most {MAX_CLASSES - 1}; renumber the classes"
            given.refuse((block < 0) | (block >= MAX_CLASSES), first, f"{fix}, or drop that row")
            parts.append(block.ravel().astype(np.int32))
            continue
        is_one_hot = ((block == 1).sum(1) == 1) & ((block != 0).sum(1) == 1)
        if not is_one_hot.all():
            raise GfjaxError(
                f"row {first + is_one_hot.argmin()} of {name} is not one-hot; give each example "
                "one label. For soft or several labels, give a loss of your own as the task"
            )
        parts.append(block.argmax(1).astype(np.int32))
    return _Column(name, np.concatenate(parts), np.int32)


def _classes(columns: list[_Column], given: int | None) -> int:
    """Without a `given` number, a stray label such as 255 must not pass for many empty classes."""
    used = np.unique(columns[0].values)
    classes = given or int(used[-1]) + 1
    if not given and classes > 2 * len(used):
        raise GfjaxError(
            f"row {columns[0].values.argmax()} of y holds the label {used[-1]}, but only "
            f"{len(used)} classes occur; number them from 0, or set model.outputs to {classes}"
        )
    for labels in columns:
        _check_below(labels, classes, f"there are {classes} classes (model.outputs)")
    if classes < 2:
        raise GfjaxError("every label in y is 0, and there must be two classes or more")
    return classes


def _check_below(labels: _Column, classes: int, reason: str) -> None:
    fix = f"number the labels from 0 to {classes - 1}, or give the model more outputs"
    labels.refuse((labels.values < 0) | (labels.values >= classes), 0, f", but {reason}; {fix}")


def _split(total: int, data: Data) -> np.ndarray:
    """The held-out rows. They are spread over the file, which may be sorted by class."""
    count = round(total * data.val_fraction)
    if not 0 < count < total:
        raise GfjaxError(
            f"of its {total} examples, a data.val_fraction of {data.val_fraction:g} holds out "
            f"{count}; change that, or use more examples"
        )
    return _one_of_each_stretch(total, count)


def _one_of_each_stretch(total: int, count: int) -> np.ndarray:
    """Of `count` equal stretches. A fixed draw picks it, so that no period in the rows counts."""
    edges = np.arange(count + 1) * total // count
    draws = np.random.PCG64(0).random_raw(count)
    return edges[:-1] + (draws % np.diff(edges).astype(np.uint64)).astype(np.int64)
