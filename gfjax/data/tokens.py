"""Text as tokens. Those of a long text go to a file in the cache, which is memory-mapped."""

import contextlib
import io
import itertools
import json
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

import numpy as np

from gfjax.data.documents import PIECE, Document, documents_of, joined
from gfjax.data.kinds import TEXT, File
from gfjax.errors import GfjaxError
from gfjax.files import cache_folder, fingerprint, replacing, sha256_of, write_file
from gfjax.models.pretrained import AnyCheckpoint

LONG = 2**24  # characters
_VERSION = 2  # of the way from files to tokens, which is part of a cached file's name
_AT_ONCE = 16  # a document of up to so many pieces is tokenized whole. Run ids depend on it.
Tokens = tuple[np.ndarray, str | None]  # and, where they are characters, their alphabet
Passage = str | int | np.ndarray  # text that is tokenized at once, or tokens


def tokens_of_passages(passages: Iterable[Passage], checkpoint: AnyCheckpoint | None) -> Tokens:
    """By a pretrained model's tokenizer, or each character's index in the sorted alphabet."""
    alphabet, dtype = _write(passages, checkpoint, file := io.BytesIO())
    return np.frombuffer(file.getbuffer(), dtype), alphabet


def tokens_of_files(
    files: list[File], field: str | None, checkpoint: AnyCheckpoint | None
) -> Tokens:
    documents, eos = _kept_apart(files, field, checkpoint)
    settings = [field or "text", checkpoint and checkpoint.tokenizer_sha256, eos]
    return tokens_kept_for(files, settings, _passages(documents, eos), checkpoint)


def tokens_kept_for(
    files: list[File],
    settings: Sequence[object],
    passages: Iterator[Passage],
    checkpoint: AnyCheckpoint | None,
) -> Tokens:
    """Of passages that depend on nothing but these files and settings."""
    if pipe := next((file for file in files if file.path.is_fifo()), None):
        raise GfjaxError(f"{pipe.name} is a pipe, and a run reads its corpus again; name a file")
    contents = [(sha256_of(file.path), file.kind, file.compression) for file in files]
    name = fingerprint([_VERSION, contents, *settings])
    tokens, facts = (cache_folder() / "tokens" / f"{name}.{end}" for end in ("bin", "json"))
    with contextlib.suppress(OSError, ValueError):  # a missing or damaged cache is made again
        alphabet, dtype, sha256 = json.loads(facts.read_bytes())
        if sha256 == sha256_of(tokens):
            return np.memmap(tokens, dtype, "r"), alphabet
    # Only reading tells how long a compressed text is.
    start: list[Passage] = []
    length = 0
    while length <= LONG:
        if (passage := next(passages, None)) is None:
            return tokens_of_passages(start, checkpoint)
        start.append(passage)
        length += len(passage) if isinstance(passage, str) else np.size(passage)
    with replacing(tokens) as scratch, scratch.open("wb") as file:
        alphabet, dtype = _write(itertools.chain(start, passages), checkpoint, file)
    write_file(facts, json.dumps([alphabet, dtype, sha256_of(tokens)]))
    return np.memmap(tokens, dtype, "r"), alphabet


def first_tokens(
    files: list[File], field: str | None, checkpoint: AnyCheckpoint, count: int
) -> np.ndarray:
    """Up to `count`. No more is read than they need."""
    documents, eos = _kept_apart(files, field, checkpoint)
    found: list[int] = []
    for index, document in enumerate(documents):
        if index and eos is not None:
            found.append(eos)
        found += _beginning(checkpoint, iter(document), count - len(found)).tolist()
        if len(found) >= count:
            break
    return np.array(found, np.int32)


def release(tokens: object) -> None:
    """Gives back the pages of a memory-mapped array that have been read so far."""
    while isinstance(tokens, np.ndarray):
        tokens = tokens.base
    if isinstance(tokens, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        tokens.madvise(mmap.MADV_DONTNEED)


def _kept_apart(
    files: list[File], field: str | None, checkpoint: AnyCheckpoint | None
) -> tuple[Iterable[Document], int | None]:
    """The documents and the token between them. Without such a token, they are joined into one."""
    documents = documents_of(files, field)
    if len(files) == 1 and files[0].kind == TEXT:
        return documents, None
    eos = checkpoint.eos if checkpoint else None
    return ([joined(documents)] if eos is None else documents), eos


def _passages(documents: Iterable[Document], eos: int | None) -> Iterator[Passage]:
    for index, document in enumerate(documents):
        if index and eos is not None:
            yield eos
        pieces = iter(document)
        start = list(itertools.islice(pieces, _AT_ONCE + 2))
        if len(start) <= _AT_ONCE + 1:  # the last piece only ends the text
            yield "".join(start)
        else:
            yield from _by_lines(itertools.chain(start, pieces))


def _write(
    passages: Iterable[Passage], checkpoint: AnyCheckpoint | None, file: BinaryIO
) -> tuple[str | None, str]:
    """Writes the tokens, and returns their alphabet and their dtype."""
    if not checkpoint:
        return _write_characters(map(str, passages), file)
    for passage in passages:
        tokens = checkpoint.tokenize(passage) if isinstance(passage, str) else passage
        file.write(np.asarray(tokens, np.int32).tobytes())
    return None, np.dtype(np.int32).str


def _write_characters(texts: Iterable[str], file: BinaryIO) -> tuple[str, str]:
    """No character has an index until all are known. A copy spares unpacking and parsing twice."""
    is_seen, folder = np.zeros(sys.maxunicode + 1, bool), str(cache_folder())
    with SpooledTemporaryFile(4 * LONG, "w+", encoding="utf-8", newline="", dir=folder) as copy:
        for text in texts:
            copy.write(text)
            is_seen[_code_points(text)] = True
        indices = (is_seen.cumsum() - 1).astype(np.min_scalar_type(is_seen.sum()))
        copy.seek(0)
        while text := copy.read(PIECE):
            file.write(indices[_code_points(text)].data)
    return "".join(map(chr, np.flatnonzero(is_seen))), indices.dtype.str


def _beginning(checkpoint: AnyCheckpoint, pieces: Iterator[str], tokens: int) -> np.ndarray:
    """Only the start is tokenized, with a margin, since a cut can change the last few tokens."""
    text, size = "", 8 * tokens + 4096
    while True:
        while len(text) <= size and (piece := next(pieces, None)) is not None:
            text += piece
        found = checkpoint.tokenize(text[:size])
        if len(found) >= tokens + 256 or len(text) <= size:
            return found[:tokens]
        size *= 4


def _by_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut after line ends, where that least disturbs a tokenizer."""
    rest = ""
    for piece in pieces:
        cut = piece.rfind("\n") + 1 or len(piece)
        yield rest + piece[:cut]
        rest = piece[cut:]
    yield rest


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
