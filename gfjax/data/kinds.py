"""What a file of data is. Its suffix picks the reader, and its first bytes must agree."""

import csv
import dataclasses
import functools
import json
import re
from pathlib import Path, PurePath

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
    JSON_LINES: (
        None,
        ".jsonl .ndjson .json",
        "end its name in .jsonl, before any .gz or the like",
    ),
    "JSON": (None, "", "save one record to a line in a .jsonl file, as `jq -c '.[]'` does"),
    CSV: (None, ".csv .tsv", f"{_EXTRACT}. {_TABLES}"),
}
_BY_SUFFIX = {suffix: kind for kind, (_, ends, _) in _KINDS.items() for suffix in ends.split()}
_LFS = re.compile(rb"(\xef\xbb\xbf)?version \S+/spec/v1\s+oid sha256:")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_START = re.compile(rf"[\s\[]*\{{\s*{_STRING}\s*:|\s*\[\s*{_STRING}\s*[,\]]")
_TEXT_COLUMNS = {"text", "content", "sentence"}


@dataclasses.dataclass(frozen=True)
class File:
    path: Path
    name: str  # the user's for it, or its URL

    @functools.cached_property
    def _named(self) -> PurePath:
        is_url = self.name.lower().startswith(("http://", "https://"))
        return PurePath(re.split("[?#]", self.name)[0] if is_url else self.name)

    @functools.cached_property
    def compression(self) -> str | None:
        kind = _BY_SUFFIX.get(self._named.suffix.lower())
        return kind if kind in (GZIP, XZ, ZSTD) else None

    @functools.cached_property
    def unpacked(self) -> PurePath:
        """Its name without the suffix of a compression."""
        return self._named.with_suffix("") if self.compression else self._named

    @property
    def named_kind(self) -> str:
        return _BY_SUFFIX.get(self.unpacked.suffix.lower(), TEXT)

    @functools.cached_property
    def kind(self) -> str:
        """One that has a reader. Any other is refused."""
        start = self.start()
        if _signed(start) == NPY:  # whatever its name
            return NPY
        kind = self.named_kind
        if kind not in (TEXT, JSON_LINES, PARQUET, NPY, BIN):
            raise self._mistaken(kind, TEXT)
        self.check_signature(start, self.compression or kind)
        if self.compression and kind not in (TEXT, JSON_LINES):
            raise GfjaxError(f"{self.name} is {self.compression}, and {kind} cannot be; unpack it")
        return kind

    def start(self) -> bytes:
        """Its first bytes, unless they show that it only stands for the file."""
        is_pipe = self.path.is_fifo() or self.path.is_char_device()  # which is read only once
        start = b"" if is_pipe else next(blocks_of(self.path, 512), b"")
        if _LFS.match(start):
            raise GfjaxError(
                f"{self.name} is a Git LFS pointer, not the file itself; fetch that with "
                "`git lfs pull`"
            )
        return start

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
