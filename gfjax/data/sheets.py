"""The cells of a CSV, TSV or Parquet file, as text: its header, and the rows below that."""

import array
import contextlib
import csv
import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import charset_normalizer

from gfjax.data.cells import END, Cells
from gfjax.data.kinds import CSV, PARQUET, File
from gfjax.display import counted
from gfjax.errors import GfjaxError, located, nearest

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 2**33, 50_000_000, 100_000
_TOP = 100  # the rows among which the header is looked for
_CHUNK = 2**18  # cells handled at a time
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DIALECTS: list[dict[str, Any]] = [
    {"delimiter": separator, "quotechar": quote, "skipinitialspace": True}
    for quote in "\"'"
    for separator in ",;\t|"
]
Rows = Iterator[tuple[int, Sequence[str]]]  # each with its number in the file, from 1


def read_sheet(file: File, targets: Sequence[str]) -> tuple[list[Cells], str | None]:
    """Its columns, and its separator, if it is no Parquet. The header is the row with a target."""
    if file.named_kind == PARQUET:
        with file.parquet() as table, located(file.name):
            _check_limit(table.metadata.num_rows, MAX_ROWS, "it has", "rows")
            names = table.schema_arrow.names
            batches = table.iter_batches(max(_CHUNK // len(names), 1))
            texts = (zip(*map(_as_text, batch.columns), strict=True) for batch in batches)
            return _columns(names, enumerate(itertools.chain.from_iterable(texts), 1)), None
    file.check_signature(file.start(), file.compression or CSV)
    content = _content(file)
    with located(file.name):
        encoding = _encoding(content)
        dialect, first = _find_header(_lines(content, encoding), targets)
        rows = _csv_rows(_lines(content, encoding), dialect, first)
        return _columns(next(rows)[1], rows), dialect["delimiter"]


def folded(name: str) -> str:
    """Names match in any letter case, and with any spaces around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _check_limit(count: int, limit: int, subject: str, unit: str) -> None:
    if count > limit:
        raise GfjaxError(
            f"{subject} more than {limit:,} {unit}, the limit of a table; use a part of it, or "
            "save it as x.npy and y.npy, which are read in place"
        )


def _content(file: File) -> bytes:
    subject, content, lines = f"{file.name}: it has", io.BytesIO(), 0
    _check_limit(file.path.stat().st_size, MAX_BYTES, subject, "bytes")
    for block in file.blocks():
        content.write(block)
        lines += block.count(b"\n")
        _check_limit(content.tell(), MAX_BYTES, subject, "bytes")
        _check_limit(lines - _TOP, MAX_ROWS, subject, "rows")
    return content.getvalue()


def _encoding(content: bytes) -> str:
    """A threshold of infinity accepts any text that decodes, however unlike prose it is."""
    found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf"))
    if (best := found.best()) is None:
        raise GfjaxError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return best.encoding


def _lines(content: bytes, encoding: str) -> Iterator[str]:
    lines = io.TextIOWrapper(io.BytesIO(content), encoding)
    return (line.replace(END, "").lstrip("\ufeff") for line in lines)


def _csv_rows(
    lines: Iterable[str], dialect: dict[str, Any], first: int = 1, *, strict: bool = True
) -> Rows:
    """From the line `first` on."""
    reader = csv.reader(itertools.islice(lines, first - 1, None), strict=strict, **dialect)
    number = first
    try:
        for row in reader:
            yield number, row
            number = first + reader.line_num
    except csv.Error as error:
        raise GfjaxError(
            f"row {number} is not valid CSV ({error}); close its quotes, and double any quote "
            "inside a cell"
        ) from None


def _find_header(lines: Iterable[str], targets: Sequence[str]) -> tuple[dict[str, Any], int]:
    """Its dialect and its line. Of the rows that name a target it is the fullest: no title."""
    top, wanted = list(itertools.islice(lines, _TOP)), set(map(folded, targets))
    found, likely = [], set[str]()
    for dialect in _DIALECTS:
        with contextlib.suppress(GfjaxError):  # in the wrong dialect, a cell may be endless
            for number, row in _csv_rows(top, dialect, strict=False):
                names = list(filter(None, map(folded, row)))
                if not wanted.isdisjoint(names):
                    found.append((len(names), dialect, number))
                elif number <= 5:
                    likely.update(cell[:80] for cell in row[:500])
    if not "".join(top).strip():
        raise GfjaxError("it is empty; export the table again")
    if not found:
        raise GfjaxError(
            f"none of its first {_TOP} rows names the target {targets[0]!r}; did you mean "
            f"{nearest(targets[0], sorted(likely))}? A table needs a header that names its "
            "columns, with commas, semicolons, tabs or bars between them"
        )
    return max(found, key=lambda each: each[0])[1:]


def _as_text(column: Any) -> list[str]:
    """A Parquet column's cells, so that a table means the same in either kind of file."""
    try:
        cells = column.cast("string").to_pylist()
    except (NotImplementedError, ValueError):  # lists and the like, which may yet be ignored
        cells = [None] * len(column)
    return [(cell or "").replace(END, "") for cell in cells]


def _columns(header: Sequence[str], rows: Rows) -> list[Cells]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    _check_limit(len(names), MAX_COLUMNS, "it has", "columns")
    filled, numbers = _filled_rows(rows, len(names)), array.array("q")
    pieces: list[list[str]] = [[] for _ in names]
    while chunk := list(itertools.islice(filled, max(_CHUNK // len(names), 1))):
        numbers.extend(number for number, _ in chunk)
        for piece, cells in zip(pieces, zip(*(row for _, row in chunk), strict=True), strict=True):
            piece.append(unicodedata.normalize("NFC", END.join(map(str.strip, cells))))
    if not numbers:
        raise GfjaxError("it has no rows below its header; export the table again")
    return [Cells(name, END.join(own), numbers) for name, own in zip(names, pieces, strict=True)]


def _filled_rows(rows: Rows, width: int) -> Rows:
    """Empty rows are dropped, and empty cells may follow the last column."""
    for number, row in rows:
        if not any(map(str.strip, row)):
            continue
        if len(row) < width or any(map(str.strip, row[width:])):
            raise GfjaxError(
                f"row {number}, which begins {row[0]!r:.40}, has {counted(len(row), 'cell')}, and "
                f"the header has {width}; give it one for each column, with quotes round any "
                "that holds the separator, or delete the row"
            )
        yield number, row[:width]
