"""A table as examples: which columns are features and targets, and how each is encoded."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from gfjax.data.cells import COMMA, DATES, END, POINT, WORDS, Cells
from gfjax.data.dataset import ArrayFacts, ColumnFacts, Facts, TableFacts
from gfjax.data.kinds import File
from gfjax.data.schema import Data
from gfjax.data.sheets import MAX_COLUMNS, folded, read_sheet
from gfjax.display import counted
from gfjax.errors import GfjaxError, located, unknown

_ROW_NAMES = ("", "__index_level_0__")  # what pandas and R call the index that they save


class EncodedTable:
    """In `x`, a word is its place in the column's `words`, or -1. `encoded` makes that one-hot.

    `held_out` gives the held-out rows of so many. A word that only they have gets no feature.
    """

    def __init__(
        self, file: File, data: Data, task: str, held_out: Callable[[int], np.ndarray]
    ) -> None:
        assert data.target is not None
        sheet, separator = read_sheet(file, data.target)
        rows = sheet[0].rows
        with located(file.name):
            features, targets, ignored = _roles(sheet, data.target, data.ignore or [])
            self._kinds = _kinds([*features, *targets], separator)
            self._is_training = np.ones(len(rows), bool)
            self._is_training[held_out(len(rows))] = False
            self._are_totals: list[bool] = []
            self.x, columns = np.empty((len(rows), len(features)), np.float32), []
            for i, cells in enumerate(features):
                self.x[:, i], column = self._feature(cells)
                columns.append(column)
            self.y, target_columns = self._targets(targets, task)
            if 2 * sum(self._are_totals) > len(self._are_totals):
                raise GfjaxError(f"row {rows[-1]} holds the totals of those above; delete it")
            self.widths = [len(c["words"]) if "words" in c else 1 for c in columns]
            if sum(self.widths) > MAX_COLUMNS:
                raise GfjaxError(
                    f"its words make {sum(self.widths):,} features, above the limit of "
                    f"{MAX_COLUMNS:,}; add columns of many words to data.ignore"
                )
        self.facts = TableFacts(features=columns, targets=target_columns, ignored=ignored)
        self.has_words = np.array(["words" in column for column in columns])
        self._starts = np.cumsum([0, *self.widths[:-1]])

    def encoded(self, x: np.ndarray) -> np.ndarray:
        """Rows of `x` as the model takes them."""
        features = np.zeros((len(x), sum(self.widths)), x.dtype)
        features[:, self._starts[~self.has_words]] = x[:, ~self.has_words]
        rows, columns = np.nonzero(self.has_words & (x >= 0))
        features[rows, self._starts[columns] + x[rows, columns].astype(int)] = 1
        return features

    def by_feature(self, by_column: np.ndarray, for_words: float) -> np.ndarray:
        return np.repeat(np.where(self.has_words, for_words, by_column), self.widths)

    def with_encoding(self, sha256: str) -> str:
        """The hash of `x` and `y`, with what tells a word's place from a number."""
        encoding = sha256, self.widths, self.has_words.tolist()
        return hashlib.sha256(repr(encoding).encode()).hexdigest()

    def _numbers(self, cells: Cells) -> tuple[np.ndarray, ColumnFacts]:
        values = cells.numbers(self._kinds[cells])
        if len(values) > 10 and values[:-1].any():
            self._are_totals.append(bool(np.isclose(values[:-1].sum(), values[-1], 1e-3, 0)))
        return values, {"name": cells.name, "kind": self._kinds[cells]}

    def _feature(self, cells: Cells) -> tuple[np.ndarray, ColumnFacts]:
        if self._kinds[cells] != WORDS:
            return self._numbers(cells)
        words, places = cells.words()
        is_seen = np.bincount(places[self._is_training], minlength=len(words)) > 0
        seen = [word for word, kept in zip(words, is_seen, strict=True) if kept]
        codes = np.where(is_seen, is_seen.cumsum() - 1, -1)[places]
        return codes, {"name": cells.name, "kind": WORDS, "words": seen}

    def _targets(self, targets: list[Cells], task: str) -> tuple[np.ndarray, list[ColumnFacts]]:
        of_words = [cells for cells in targets if self._kinds[cells] == WORDS]
        if of_words and task == "regress":
            of_words[0].refuse(0, "; `regress` takes plain numbers, and labels need `classify`")
        if of_words or task == "classify":
            if len(targets) > 1:
                raise GfjaxError("labels are one column, so name only one in data.target")
            return self._labels(targets[0])
        values, columns = zip(*map(self._numbers, targets), strict=True)
        return (np.stack(values, 1) if len(values) > 1 else values[0]), list(columns)

    def _labels(self, cells: Cells) -> tuple[np.ndarray, list[ColumnFacts]]:
        """Numbered from 0, in alphabetical or numerical order."""
        if self._kinds[cells] in (WORDS, DATES):
            labels, places = cells.words()
        else:
            values = cells.numbers(self._kinds[cells])
            if (is_fraction := values != np.rint(values)).any():
                cells.refuse(int(is_fraction.argmax()), ", which is no label; use `task: regress`")
            distinct, places = np.unique(values, return_inverse=True)
            labels = [str(int(value)) for value in distinct]
            cells.check_count(len(labels), "use `task: regress`")
        if len(labels) < 2:
            cells.refuse(0, ", as every row does; there must be two classes or more")
        return places, [{"name": cells.name, "kind": "labels", "words": labels}]


def _roles(
    columns: list[Cells], targets: Sequence[str], ignore: Sequence[str]
) -> tuple[list[Cells], list[Cells], list[str]]:
    """The features, the targets, and the names of the columns that are left out."""
    names = [cells.name for cells in columns]
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(folded(name), []).append(place)

    def find(name: str) -> list[int]:
        if folded(name) not in places:
            raise unknown("column", name, names, f"It has {_listed(names)}.")
        alike = places[folded(name)]
        return [place for place in alike if names[place] == name] or alike

    for name in targets:
        if len(find(name)) > 1:
            raise GfjaxError(f"{len(find(name))} columns are named {name!r}; rename all but one")
    chosen = [find(name)[0] for name in targets]
    ignored = {place for name in ignore for place in find(name)}
    if len({*chosen} - ignored) < len(chosen):
        raise GfjaxError("data.target and data.ignore name a target twice; name it once")
    for place in (place for name in _ROW_NAMES for place in places.get(name, [])):
        if place and not names[place] and columns[place].text.strip(END):
            raise GfjaxError(f"column {place + 1} has values and no name; name it in the header")
        ignored.add(place)
    taken = ignored.union(chosen)
    if not (features := [cells for place, cells in enumerate(columns) if place not in taken]):
        raise GfjaxError("no column is left as a feature; check its separator, and data.ignore")
    left_out = [names[place] or f"the unnamed column {place + 1}" for place in sorted(ignored)]
    return features, [columns[place] for place in chosen], left_out


def _kinds(columns: list[Cells], separator: str | None) -> dict[Cells, str]:
    """Where commas separate the cells, a point is a decimal mark unless the file shows another."""
    certain = {cells.kinds[0] for cells in columns if len(cells.kinds) == 1}
    has_points = separator in (",", None) and certain & {POINT, COMMA} != {COMMA}
    return {
        cells: cells.kind({POINT} if has_points and "," not in cells.text else certain)
        for cells in columns
    }


def how_read(facts: Facts) -> list[str]:
    """If the data is a table: what was made of each column, in a line for each kind."""
    return list(_described(cast(ArrayFacts, facts)["table"])) if "table" in facts else []


def _described(table: TableFacts) -> Iterator[str]:
    for role, columns in (("Features", table["features"]), ("Target", table["targets"])):
        for kind in (POINT, COMMA, DATES):
            if names := [column["name"] for column in columns if column["kind"] == kind]:
                unit = ", in days since 1970" if kind == DATES else ""
                yield f"{role} read as {kind}{unit}: {_listed(names, 100)}"
        for column in columns:
            if words := column.get("words"):
                unit = "one-hot word" if column["kind"] == WORDS else "label"
                name = _listed([column["name"]])
                yield f"{role} read as {counted(len(words), unit)}: {name} ({_listed(words)})"
    if table["ignored"]:
        yield f"Ignored: {_listed(table['ignored'], 100)}"


def _listed(names: Sequence[str], most: int = 8) -> str:
    """Control characters are escaped, so that a cell cannot drive the terminal."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
