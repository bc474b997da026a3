"""Examples in arrays `x` and `y`: their checks, their split, and the batches that a seed draws."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gfjax.data.archives import read_arrays
from gfjax.data.dataset import STANDARD_Y, ArrayFacts
from gfjax.data.download import check_sha256, fetch
from gfjax.data.kinds import CSV, PARQUET, File
from gfjax.data.moments import column_moments, pooled, stored
from gfjax.data.schema import Data
from gfjax.data.tables import EncodedTable
from gfjax.data.tokens import release
from gfjax.errors import GfjaxError, located

MAX_CLASSES = 2**20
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


class Arrays:
    """A `Dataset`. `outputs` is the config's, if it says how many the model has.

    Inputs become float32, or int32 if they are `tokens`.
    """

    def __init__(self, data: Data, task: str, outputs: int | None, tokens: bool = False) -> None:
        file = _file(data)
        found, self._table = _read(file, data, task)
        self.has_own_split = "y_val" in found
        # The first of each has the training rows, and the last the held-out ones.
        inputs = {key: x[:, None] if x.ndim == 1 else x for key, x in found.items() if "x" in key}
        targets = {key: y for key, y in found.items() if "y" in key}
        self.has_integers = all(x.dtype.kind in "iu" for x in inputs.values())
        self._xs = [
            _Column(key, x, np.int32 if tokens else np.float32) for key, x in inputs.items()
        ]
        with located(file.name):
            self._ys, outputs = _targets(targets, task, outputs)
            sha256 = _hash(itertools.chain(*zip(self._xs, self._ys, strict=True)))
            held = _held_out(found, data)
        x, y = self._xs[0], self._ys[0]
        left_out = held[:0] if self.has_own_split else held
        # Training example i is the row i, plus one for each held-out row that comes before it.
        self._skips = left_out - np.arange(len(left_out))
        mean, variance = column_moments(x.blocks(), left_out)
        shape = x.shape
        if self._table and self._table.has_words.any():  # one-hot features stay 0 and 1
            mean, variance = self._table.by_feature(mean, 0), self._table.by_feature(variance, 1)
            shape, sha256 = mean.shape, self._table.with_encoding(sha256)
        fields: list[tuple] = [("x", x.dtype, shape), ("y", y.dtype, y.shape)]
        fitting = max(_SCORED_BYTES // np.dtype(fields).itemsize, 1)
        count = min(data.eval_examples or min(_SCORED, fitting), len(held))
        overall_mean, overall_std = pooled(mean, variance)
        self.facts: ArrayFacts = {
            "source": file.name,
            "sha256": sha256,
            "shape": list(shape),
            "dtype": x.dtype.name,
            "mean": overall_mean,
            "std": overall_std,
            "target_shape": list(y.shape),
            "target_dtype": y.dtype.name,
            "outputs": outputs,
            "train_examples": len(found["y"]) - len(left_out),
            "held_out_examples": len(held),
            "eval_examples": count,
        }
        if len(shape) == 1:
            self.facts["feature_moments"] = stored(mean, variance)
        if self._table:
            self.facts["table"] = self._table.facts
        if task == "regress":
            # In float64, since float32 would lose what varies in targets that lie far from zero.
            self._ys = [_Column(key, values, np.float64) for key, values in targets.items()]
            self.facts["target_moments"] = stored(*column_moments(self._ys[0].blocks(), left_out))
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
        rows = chosen + self._skips.searchsorted(chosen, "right")
        return self._records(self._xs[0], self._ys[0], rows)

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


def _file(data: Data) -> File:
    if data.url is not None and data.sha256 is not None:
        return File(fetch(data.url, data.sha256), data.url)
    if data.path is None:
        raise GfjaxError(
            "this task needs data.path: a table, or a file that numpy.savez wrote with arrays "
            "`x` and `y`"
        )
    if data.sha256 is not None:
        check_sha256(Path(data.path), data.sha256, data.path)
    return File(Path(data.path), data.path)


def _read(file: File, data: Data, task: str) -> tuple[dict[str, np.ndarray], EncodedTable | None]:
    if data.target is not None:
        table = EncodedTable(file, data, task, functools.partial(_split, data=data))
        return {"x": table.x, "y": table.y}, table
    if file.named_kind in (CSV, PARQUET) and not file.path.is_dir():
        raise GfjaxError(f"{file.name} is a table; name the column to predict in data.target")
    return read_arrays(file.path, file.name), None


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


def _held_out(found: dict[str, np.ndarray], data: Data) -> np.ndarray:
    if "y_val" not in found:
        return _split(len(found["y"]), data)
    if data.val_fraction != Data().val_fraction:
        raise GfjaxError("it has x_val and y_val, so leave data.val_fraction out")
    return np.arange(len(found["y_val"]))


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
