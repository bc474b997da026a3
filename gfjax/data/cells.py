"""What the cells of a table's column mean: numbers, dates or words."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

import numpy as np

from gfjax.errors import GfjaxError

MAX_WORDS = 10_000
END = "\0"  # between a column's cells, which as one string take a tenth of the memory
POINT, COMMA, DATES, WORDS = "numbers", "numbers with decimal commas", "dates", "words"
_SPACES = " '\u2019\u00a0\u202f"  # between thousands


def _number(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+"
    digits = rf"({whole})([{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"(?i)[-+−]?(({digits})(e[-+]?\d+)?|nan|inf|infinity)")


_PATTERNS = {
    POINT: _number(".", ","),
    COMMA: _number(",", "."),
    DATES: re.compile(r"\d{4}[-/]\d\d[-/]\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?"),
}
_TO_PYTHON = {
    POINT: str.maketrans("−", "-", f",{_SPACES}"),
    COMMA: str.maketrans("−,", "-.", f".{_SPACES}"),
    DATES: str.maketrans("/", "-", "Z"),
}
_TO_SHAPES = str.maketrans("23456789", "11111111")
# Such as $12, 12 kg, 12%, (12), 12:30, 31/01/2024, 31 Jan 2024 and Jan 31, 2024.
_ALMOST_NUMBER = re.compile(r"\W*\d[\d\W]*\w{0,8}\W?|\d+\W+\w+\W+\d[\d\W]*|\w+ \d+, \d{4}")
_FEW = 50  # as many distinct words may be categories, whatever they look like


class Cells:
    """One column's text. Patterns are tried on its few shapes, such as 11.1, not on every cell."""

    def __init__(self, name: str, text: str, rows: Sequence[int]) -> None:
        self.name, self.text, self.rows = name, text, rows  # the rows' numbers in the file

    def refuse(self, index: int, problem: str) -> NoReturn:
        cell = self.text.split(END)[index]
        holds = f"holds {cell!r:.60}" if cell else "has an empty cell"
        raise GfjaxError(f"row {self.rows[index]} {holds} in the column {self.name!r}{problem}")

    def _first(self, test: Callable[[str], object]) -> int:
        return next(i for i, cell in enumerate(self.text.split(END)) if test(cell))

    @functools.cached_property
    def kinds(self) -> list[str]:
        """Those that fit every cell: two for 12 and for 1.234, and else one."""
        shapes = Counter(self.text.translate(_TO_SHAPES).split(END))
        if "" in shapes:
            fix = "; fill it in, delete the row, or add the column to data.ignore"
            self.refuse(self._first(lambda cell: not cell), fix)
        counts = {
            kind: sum(shapes[shape] for shape in filter(pattern.fullmatch, shapes))
            for kind, pattern in _PATTERNS.items()
        }
        if kinds := [kind for kind, count in counts.items() if count == len(self.rows)]:
            return kinds
        likeliest = max(counts, key=counts.__getitem__)
        fits, distinct = _PATTERNS[likeliest].fullmatch, set(self.text.split(END))
        share = sum(1 for _ in filter(fits, distinct)) / len(distinct)
        if max(share, counts[likeliest] / len(self.rows)) >= 0.5:
            self.refuse(
                self._first(lambda cell: not fits(cell)),
                f", which otherwise holds {likeliest}; correct the cell, or delete the row. If "
                "the column holds categories, put a letter before each",
            )
        return [WORDS]

    def kind(self, others: Collection[str]) -> str:
        """Where its own cells leave the decimal mark open, that of the `others` holds."""
        if len(self.kinds) == 1 or not re.search("[.,]", self.text):
            return self.kinds[0]
        if len(marks := {POINT, COMMA}.intersection(others)) == 1:
            return marks.pop()
        self.refuse(
            self._first(re.compile("[.,]").search),
            ", which is ambiguous: nothing in the file shows whether that is a decimal mark or a "
            "thousands separator. Save the numbers without thousands separators, or with a fourth "
            "decimal",
        )

    def numbers(self, kind: str) -> np.ndarray:
        """In float64. A date is its days since 1970."""
        cells = self.text.translate(_TO_PYTHON[kind]).split(END)
        if kind == DATES:
            try:
                times = np.array(cells, "datetime64[us]")
            except ValueError as error:
                raise GfjaxError(
                    f"the column {self.name!r} holds an impossible date ({error}); correct it"
                ) from None
            return (times - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        values = np.array(cells, np.float64)
        if not (is_finite := np.abs(values) <= np.finfo(np.float32).max).all():
            self.refuse(int(is_finite.argmin()), "; put a finite float32 there, or delete the row")
        return values

    def words(self) -> tuple[list[str], np.ndarray]:
        """The distinct ones in alphabetical order, and each cell's place among them."""
        cells = self.text.split(END)
        distinct = set(cells)
        if {word.lower() for word in distinct} <= {"true", "false"}:
            cells = [cell.lower() for cell in cells]
            distinct = set(cells)
        self._check_categories(distinct)
        words = sorted(distinct, key=lambda word: (word.casefold(), word))
        self._check_spellings(words, cells)
        places = {word: place for place, word in enumerate(words)}
        return words, np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))

    def _check_spellings(self, words: list[str], cells: list[str]) -> None:
        """Each spelling of `setosa`, `Setosa` and `setosa.` would be a category of its own."""
        spellings: dict[str, str] = {}
        for word in words:
            plain = " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())
            if (other := spellings.setdefault(plain, word)) != word:
                rare, usual = sorted([word, other], key=cells.count)
                fix = "spell them alike, or make them differ by more if they are two categories"
                self.refuse(cells.index(rare), f", which also holds {usual!r:.60}; {fix}")

    def _check_categories(self, words: Collection[str]) -> None:
        count, rows = len(words), len(self.rows)
        almost = sum(1 for _ in filter(_ALMOST_NUMBER.fullmatch, words))
        if almost > count / 2 and count > min(_FEW, max(rows / 2, 2)):
            self.refuse(
                self._first(_ALMOST_NUMBER.fullmatch),
                ", which would be read as a word, as would its other cells. Write numbers with no "
                "unit, currency or brackets, and dates as 2024-01-31; or add the column to "
                "data.ignore. If it holds categories, put a letter before each",
            )
        self.check_count(count, "add it to data.ignore, or group its words")

    def check_count(self, count: int, fix: str) -> None:
        """Of its distinct values, if each is to be a category."""
        rows = len(self.rows)
        if count > min(MAX_WORDS, max(_FEW, 0.9 * rows)):
            cause = f"above the limit of {MAX_WORDS:,}" if count > MAX_WORDS else "like an id"
            raise GfjaxError(
                f"the column {self.name!r} has {count:,} distinct values in {rows:,} rows, "
                f"{cause}; {fix}"
            )
