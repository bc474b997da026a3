"""The documents of a corpus, as a stream.

A text file is one, and so is each record, unless the records are the lines of a text.
"""

import codecs
import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gfjax.data.kinds import PARQUET, TEXT, File
from gfjax.errors import GfjaxError, nearest
from gfjax.files import decoded

PIECE = 2**20  # bytes. A long text is tokenized piece by piece, so run ids depend on it.
Document = Iterable[str]  # its text, in the pieces that a file of it is read in
_ROWS = 256  # of a Parquet table, at a time
# Run ids depend on these.
_JUDGED_ROWS, _LONGEST_LINE = 1000, 2**16
_FEW = 0.05  # of the rows, which may be unlike the others


def documents_of(files: list[File], field: str | None) -> Iterator[Document]:
    """Without those that are blank."""
    field = "text" if field is None else field
    for are_texts, group in itertools.groupby(files, lambda file: file.kind == TEXT):
        alike = list(group)
        for document in map(_pieces, alike) if are_texts else _recorded(alike, field):
            pieces, start = iter(document), []
            for piece in pieces:
                start.append(piece)
                if piece.strip():
                    yield itertools.chain(start, pieces)
                    break


def _recorded(files: Iterable[File], field: str) -> Iterator[Document]:
    """Lines that follow each other are one document, even across files."""
    rows = (row for file in files for row in _rows(file, field))
    for are_lines, group in itertools.groupby(rows, lambda row: row[1]):
        texts = (text for text, _ in group)
        if are_lines:
            yield _in_pieces(_with_line_ends(texts))
        else:
            yield from ((text,) if len(text) < PIECE else _in_pieces([text]) for text in texts)


def _rows(file: File, field: str) -> Iterator[tuple[str, bool]]:
    """Each record's text, and whether that is a line of a running text, and so no document."""
    # The first rows show whether a file holds lines: they end as lines do, or many are blank.
    texts, start, others = _texts(file, field), [], 0
    for text in itertools.islice(texts, _JUDGED_ROWS):
        start.append(text)
        others += not _is_one_line(text)
        if others > _FEW * _JUDGED_ROWS:
            break
    filled = [text for text in start if text.strip()]
    ends = [text.endswith("\n") for text in filled]
    # A text's last line may have no end.
    have_ends = any(ends) and ends[:-1].count(False) <= _FEW * len(filled)
    have_gaps = len(start) - len(filled) >= max(5, _FEW * len(start))
    holds_lines = (have_ends or have_gaps) and others <= _FEW * len(filled)
    for text in itertools.chain(start, texts):
        if text or not have_ends:  # where rows bring their line ends, an empty one is no line
            yield text, holds_lines and _is_one_line(text)


def _is_one_line(text: str) -> bool:
    return len(text) <= _LONGEST_LINE and "\n" not in text[:-1]


def _with_line_ends(lines: Iterable[str]) -> Iterator[str]:
    gap = ""
    for line in lines:
        yield gap + line
        gap = "" if line.endswith("\n") else "\n"


def _texts(file: File, field: str) -> Iterator[str]:
    """Each record's, as a text file of it would be read."""
    for place, record in records_of(file, [field]):
        if fault := _fault(record, field):
            raise GfjaxError(f"{file.name}: {place}{fault}")
        yield record[field].lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def records_of(file: File, fields: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each with its line or row. Of a table, only these columns are read."""
    if file.kind == PARQUET:
        return ((f"row {number}", record) for number, record in _parquet(file, fields))
    return ((f"line {number}", record) for number, record in _json_lines(file))


def joined(documents: Iterable[Document]) -> Document:
    """One document, with a blank line between each two of these."""

    def texts() -> Iterator[str]:
        for index, document in enumerate(documents):
            if index:
                yield "\n\n"
            yield from document

    return _in_pieces(texts())


def _in_pieces(texts: Iterable[str]) -> Document:
    """Their whole text, cut where a file of it would be."""
    blocks = _evenly(map(str.encode, texts))
    blocks = itertools.chain(blocks, [b""])  # which ends the text, as in `decoded`
    return map(codecs.getincrementaldecoder("utf-8")().decode, blocks)


def _evenly(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, `PIECE` at a time."""
    held = bytearray()
    for block in blocks:
        held += block
        while len(held) >= PIECE:
            yield bytes(held[:PIECE])
            del held[:PIECE]
    if held:
        yield bytes(held)


def _pieces(file: File) -> Iterator[str]:
    blocks = _evenly(file.blocks())
    block = next(blocks, b"")
    file.check_signature(block, file.kind)
    pieces = decoded(itertools.chain([block], blocks), file.name)
    file.check_structure(first := next(pieces))
    return itertools.chain([first], pieces)


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Unlike `splitlines`, it leaves U+2028 and its like alone: a JSON string may hold them."""
    begun: list[str] = []
    for piece in pieces:
        first, *others = piece.split("\n")
        begun.append(first)
        if others:
            yield "".join(begun)
            begun = [others.pop()]
            yield from others
    yield "".join(begun)


def _json_lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(_pieces(file)), 1):
        # Files that were joined with `cat` keep their byte-order marks.
        if not (line := line.lstrip("\ufeff")) or line.isspace():
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 column", "column")
            raise GfjaxError(
                f"{file.name}: line {number} is not JSON ({cause}); mend or remove it, so that "
                "each line is one whole record"
            ) from None


def _parquet(file: File, fields: Sequence[str]) -> Iterator[tuple[int, Any]]:
    with file.parquet() as table:
        # With none of those columns all are read, so that the error can name them.
        columns = [field for field in fields if field in table.schema_arrow.names] or None
        batches = table.iter_batches(_ROWS, columns=columns, use_threads=False)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)


def _fault(record: object, field: str) -> str | None:
    """What keeps a record from giving a document, and the fix."""
    if not isinstance(record, dict) or not record:
        return f' is {reprlib.repr(record)}, not a record; write each line as {{"{field}": "..."}}'
    if field not in record:
        fix = f"add it, or set data.field or `field=` to one of {nearest(field, record, 12)}"
        return f" has no field {field!r}; {fix}"
    if not isinstance(value := record[field], str):
        shown = "null" if value is None else reprlib.repr(value)
        fix = "mend or remove the record, or name another field"
        return f": the field {field!r} is {shown}, not a string; {fix}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = value[error.start]
        return f": the field {field!r} holds {half!r}, half of a surrogate pair; mend or remove it"
    return None
