"""A file of data: what it is, and its bytes. Its suffix picks the reader, and its start agrees."""

import contextlib
import csv
import functools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import zstandard

from gfjax.errors import GfjaxError
from gfjax.files import blocks_of

TEXT, JSON_LINES, PARQUET = "plain text", "JSON Lines", "a Parquet table"
CSV = "a CSV table"
NPY, BIN = "a NumPy .npy array", "a .bin file of tokens"
GZIP, XZ, ZSTD = "compressed with gzip", "compressed with xz", "compressed with zstd"

_UNPACK = "unpack it, and name the file or the folder that comes out"
_EXTRACT = "save its records as JSON Lines (.jsonl) or Parquet, with the text in a column `text`"
_ARRAYS = (
    "for examples `x` and `y`, set `task: classify` or `task: regress`; for tokens, save them as "
    "one row of integers with numpy.save"
)
_TABLES = "To predict a column, set `task: classify` or `task: regress`, and data.target"
_NO_PICKLE = "gfjax loads no pickle, so give text, or tokens saved with numpy.save"
# Each kind's signature, its suffixes, and the fix for a file that turns out to be of it.
_KINDS = {
    GZIP: (rb"\x1f\x8b\x08", ".gz", "end its name in .gz, or unpack it"),
    XZ: (rb"\xfd7zXZ", ".xz", "end its name in .xz, or unpack it"),
    ZSTD: (rb"\x28\xb5\x2f\xfd", ".zst .zstd", "end its name in .zst, or unpack it"),
    "compressed with bzip2": (rb"BZh\d1AY&SY", "", _UNPACK),
    "a PyTorch file": (rb"PK\x03\x04.{26}[^\x00]*?data\.pkl|\x80\x02\x8a\x0al", "", _NO_PICKLE),
    "a pickle": (rb"\x80[\x04\x05]\x95.{4}\x00{4}|\x80[\x02\x03][]}]q\x00", "", _NO_PICKLE),
    "a model's weights": (rb'(GGUF|tjgg).\x00{3}|lmgg..\x00{2}|.{4}\x00{4}\{"', "", "give text"),
    "a NumPy .npz archive": (rb"PK\x03\x04.{26}[^\x00]*?\.npy", ".npz", _ARRAYS),
    "an Excel workbook": (
        rb"PK\x03\x04.{26}(\[Content_Types|xl/|docProps/)|\xd0\xcf\x11\xe0",
        ".xlsx .xls",
        "save the sheet as CSV",
    ),
    "a zip archive": (rb"PK\x03\x04", "", _UNPACK),
    "a tar archive": (rb".{257}ustar(\x00|  \x00)", "", _UNPACK),
    PARQUET: (rb"PAR1[\x00-\x08\x15]", ".parquet", "end its name in .parquet"),
    "an Arrow table": (rb"ARROW1\x00|\xff{4}", ".arrow .feather", _EXTRACT),
    "a PDF": (rb"%PDF-\d", ".pdf", "save its text as a .txt file, and name that"),
    NPY: (rb"\x93NUMPY", ".npy", "end its name in .npy"),
    BIN: (None, ".bin", ""),
    # Hugging Face's `to_json` and C4 both write JSON Lines under the name .json.
    JSON_LINES: (None, ".jsonl .ndjson .json", "end its name in .jsonl, or .jsonl.gz or the like"),
    "JSON": (None, "", "save one record to a line in a .jsonl file, as `jq -c '.[]'` does"),
    CSV: (None, ".csv .tsv", f"{_EXTRACT}. {_TABLES}"),
}
_BY_SUFFIX = {suffix: kind for kind, (_, ends, _) in _KINDS.items() for suffix in ends.split()}
_LFS = re.compile(rb"(\xef\xbb\xbf)?version \S+/spec/v1\s+oid sha256:")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_START = re.compile(rf"[\s\[]*\{{\s*{_STRING}\s*:|\s*\[\s*{_STRING}\s*[,\]]")
_TEXT_COLUMNS = {"text", "content", "sentence"}
_FEED = 2**13  # bytes at a time: few, since they can unpack to thousands of times as many
# The libraries' file objects would pass over a zstd frame that is cut off, a later xz stream that
# is damaged, and a gzip file of no bytes.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    GZIP: lambda: zlib.decompressobj(wbits=16 + zlib.MAX_WBITS),
    XZ: lzma.LZMADecompressor,
    ZSTD: lambda: zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj(),
}


class File:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)  # the user's name for it, or its URL
        is_url = self.name.lower().startswith(("http://", "https://"))
        named = PurePath(re.split("[?#]", self.name)[0] if is_url else self.name)
        outer = _BY_SUFFIX.get(named.suffix.lower())
        self.compression = outer if outer in _DECOMPRESSORS else None
        self.unpacked_name = named.with_suffix("") if self.compression else named
        self.named_kind = _BY_SUFFIX.get(self.unpacked_name.suffix.lower(), TEXT)

    @functools.cached_property
    def kind(self) -> str:
        """Its kind as a corpus. A kind that has no reader is refused."""
        start, kind = self.start(), self.named_kind
        if _signed(start) == NPY:  # whatever its name
            return NPY
        if kind not in (TEXT, JSON_LINES, PARQUET, NPY, BIN):
            raise self._mistaken(kind, TEXT)
        self.check_signature(start, self.compression or kind)
        if self.compression and kind not in (TEXT, JSON_LINES):
            raise GfjaxError(f"{self.name} is {self.compression}, and {kind} cannot be; unpack it")
        return kind

    def start(self) -> bytes:
        """Its first bytes, unless it is a Git LFS pointer, which is refused."""
        is_pipe = self.path.is_fifo() or self.path.is_char_device()  # which is read only once
        start = b"" if is_pipe else next(blocks_of(self.path, 512), b"")
        if _LFS.match(start):
            raise GfjaxError(
                f"{self.name} is a Git LFS pointer, not the file itself; fetch that with "
                "`git lfs pull`"
            )
        return start

    def blocks(self) -> Iterator[bytes]:
        """Its bytes, unpacked. Parallel compressors and `cat` make files of many frames."""
        if not self.compression:
            yield from blocks_of(self.path, 2**20)
            return
        new_frame = _DECOMPRESSORS[self.compression]
        frame, lines = new_frame(), 0
        try:
            for packed in blocks_of(self.path, _FEED):
                # Zeros may pad a frame.
                while packed := packed.lstrip(b"\0") if frame.eof else packed:
                    frame = new_frame() if frame.eof else frame
                    block = frame.decompress(packed)
                    lines += block.count(b"\n")
                    yield block
                    packed = frame.unused_data if frame.eof else b""
        except (zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise GfjaxError(
                f"{self.name} is damaged at line {lines + 1} or later, or not {self.compression} "
                f"({error}); fetch it again, or correct its suffix"
            ) from None
        if not frame.eof:
            raise GfjaxError(f"{self.name} is cut off at line {lines + 1}; fetch or copy it again")

    @contextlib.contextmanager
    def parquet(self) -> Iterator[Any]:
        """A `pyarrow.parquet.ParquetFile`. Damage that shows while it is read is refused too."""
        self.check_signature(self.start(), PARQUET)
        try:
            import pyarrow.parquet
        except ImportError:
            raise GfjaxError(
                f"{self.name} is Parquet, which needs pyarrow; install gfjax with its `parquet` "
                "extra: pip install '.[parquet]'"
            ) from None
        try:
            # With a buffer, a row group is read bit by bit, however large it is.
            with pyarrow.parquet.ParquetFile(
                self.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as table:
                yield table
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise GfjaxError(
                f"{self.name} is cut off or damaged, or not Parquet ({str(error).strip()}); "
                "fetch it again, or correct its suffix"
            ) from None

    def check_signature(self, start: bytes, expected: str) -> None:
        if (found := _signed(start)) and found != expected:
            raise self._mistaken(found, expected)

    def check_structure(self, start: str) -> None:
        """Refuses records that are named as text, and one JSON array that is named as lines."""
        if self.kind == TEXT and (found := _structure(start)):
            raise self._mistaken(found, TEXT)
        if self.kind == JSON_LINES and re.match(r"\s*(\[\s*[{\"]|\{\s*\n)", start):
            raise self._mistaken("JSON", JSON_LINES)

    def _mistaken(self, found: str, expected: str) -> GfjaxError:
        return GfjaxError(f"{self.name} is {found}, not {expected}; {_KINDS[found][2]}")


def _signed(start: bytes) -> str | None:
    marks = ((kind, mark) for kind, (mark, _, _) in _KINDS.items() if mark)
    return next((kind for kind, mark in marks if re.match(mark, start[:512], re.DOTALL)), None)


def _structure(start: str) -> str | None:
    """The kind of a text that begins so, if it is records and not prose."""
    if _JSON_START.match(start):
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(start := start.lstrip())
        except (ValueError, RecursionError):  # it goes on beyond this piece
            return "JSON"
        following = start[end:].lstrip()[:1]
        return {"": "JSON", "{": JSON_LINES, "[": JSON_LINES}.get(following)
    lines = start[:65536].splitlines(keepends=True)
    for delimiter in ",;\t":
        header, *rows = list(filter(None, csv.reader(lines, delimiter=delimiter)))[:-1] or [[]]
        has_text = len(header) > 1 and _TEXT_COLUMNS & set(map(str.lower, header))
        if has_text and rows and all(len(row) == len(header) for row in rows):
            return CSV
    return None
