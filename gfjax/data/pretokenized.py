"""Files that hold tokens already: .npy, and the .bin of nanoGPT and llm.c. They are mapped."""

import contextlib
import math
import re
import warnings

import numpy as np

from gfjax.data.kinds import BIN, JSON_LINES, NPY, PARQUET, File
from gfjax.errors import GfjaxError
from gfjax.files import blocks_of, read_array

MAX_VOCAB = 2**20
_SAMPLE = 2**16  # bytes
# llm.c's header is 256 int32: a date that says what follows, a version, and the count of tokens.
_HEADER = 1024  # bytes
_DTYPES: dict[int, np.dtype] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
_SAVE = "save the tokens as one row of integers with numpy.save"
_SET = "set data.dtype or `dtype=`"
_USUAL = np.dtype("<u2")
_COMMON = list(map(np.dtype, ["<u2", "u1", ">u2", "<u4", ">u4", "<u8", "<f4", ">f4", "<f8"]))
_MOST = 0.99  # of the tokens; the others may be special ones, far beyond the vocabulary
_NEARLY_ALL = 63_000  # of uint16's values
_CHANCE = 16  # bits
_DECISIVE = 0.6  # a reading this much shorter leaves no doubt


def stored_tokens(
    files: list[File], field: str | None, dtype: str | None, name: str
) -> np.ndarray | None:
    """None if the files hold text. A setting that they have no use for is refused."""
    if field is not None and not any(file.kind in (JSON_LINES, PARQUET) for file in files):
        raise GfjaxError(
            f"`field` picks a column of JSON Lines or Parquet, and {name} is neither; leave it out"
        )
    file = next((file for file in files if file.kind in (NPY, BIN)), None)
    if file is None:
        if dtype is not None:
            raise GfjaxError("`dtype` is for a .bin file of tokens, and this is text; leave it out")
        return None
    if len(files) > 1:
        raise GfjaxError(
            f"{file.name} holds tokens, and is one of {len(files)} files; name one file of tokens, "
            "or join them into one"
        )
    if not file.path.stat().st_size:
        return np.zeros(0, np.uint16)
    stated = None if dtype is None else _dtype_named(dtype)
    tokens = _bin(file, stated) if file.kind == BIN else _npy(file)
    if stated is not None and tokens.dtype != stated:
        raise GfjaxError(
            f"the header of {file.name} says {tokens.dtype}, not {dtype}; leave `dtype` out"
        )
    return tokens


def _dtype_named(name: str) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(name).kind in "iuf":
            return np.dtype(name)
    raise GfjaxError(
        f"dtype is {name!r}; give NumPy's name for the tokens' type, such as uint8, uint32, "
        "float32, or '>u2' for big-endian uint16"
    )


def _npy(file: File) -> np.ndarray:
    tokens = read_array(file.path)
    if tokens.size and (tokens.ndim != 1 or tokens.dtype.kind not in "iu"):
        raise GfjaxError(f"{file.name} holds {tokens.dtype} of shape {tokens.shape}; {_SAVE}")
    return tokens.reshape(-1)


def _bin(file: File, stated: np.dtype | None) -> np.ndarray:
    start, size = next(blocks_of(file.path, _SAMPLE)), file.path.stat().st_size
    date, count = (int.from_bytes(start[at : at + 4], "little") for at in (0, 8))
    if date in _DTYPES:
        if size != (expected := _HEADER + count * _DTYPES[date].itemsize):
            raise GfjaxError(
                f"{file.name} has {size:,} bytes, and its llm.c header calls for {expected:,}; "
                "fetch it again"
            )
        return np.memmap(file.path, np.uint8, "r")[_HEADER:].view(_DTYPES[date])
    if date // 10_000 == 2024 and not any(start[_HEADER // 2 : _HEADER]):
        raise GfjaxError(
            f"{file.name} has the header of llm.c's weights, tokenizer or questions; name a file "
            "of tokens"
        )
    if stated is None:
        if fault := _fault(start, size):
            raise GfjaxError(f"{file.name} is not uint16 tokens, as nanoGPT saves them: {fault}")
        return np.memmap(file.path, _USUAL, "r")
    if size % stated.itemsize:
        raise GfjaxError(
            f"{file.name} has {size:,} bytes, which are no whole number of {stated}; fetch it "
            "again, or correct data.dtype or `dtype=`"
        )
    likeliest = _likeliest(start, stated)
    if _bits(start, likeliest) < _DECISIVE * _bits(start, stated):
        warnings.warn(
            f"{file.name} is read as {stated}, as asked, but it looks like {likeliest}",
            stacklevel=1,
        )
    return np.memmap(file.path, stated, "r")


def _fault(start: bytes, size: int) -> str | None:
    """A bare array does not say what it is, but other content shows."""
    # The sample may end within a character.
    if not re.search("[\0-\b\ufffd]", start.decode(errors="replace")[:-1]):
        return f"it is text; end its name in .txt, or if each byte is a token, {_SET} to uint8"
    if size % 2:
        return f"its {size:,} bytes are an odd number; fetch it again, or {_SET} to uint8"
    if (likeliest := _likeliest(start, _USUAL)) != _USUAL:
        return f"it looks like {likeliest}; {_SET} to '{likeliest}', or to the type that it has"
    if np.quantile(np.frombuffer(start, _USUAL), _MOST) > _NEARLY_ALL:
        return f"its bytes take all values, so it may be of any type; {_SET} to the one that it has"
    return None


def _likeliest(start: bytes, presumed: np.dtype) -> np.dtype:
    """The type that explains the bytes most briefly, if that is by more than chance."""
    best = min(_COMMON, key=lambda dtype: _bits(start, dtype))
    return best if _bits(start, best) + _CHANCE < _bits(start, presumed) else presumed


def _bits(start: bytes, dtype: np.dtype) -> float:
    """What the tokens take in a vocabulary of just their size. A wrong type inflates it."""
    values = np.frombuffer(start, dtype, len(start) // dtype.itemsize)
    with np.errstate(all="ignore"):
        sizes = np.abs(values.astype(np.float64))
    # Integers that are read as floats come out huge or tiny.
    if not sizes.size or not ((sizes == 0) | ((sizes > 2.0**-40) & (sizes < MAX_VOCAB))).all():
        return math.inf
    return len(start) / dtype.itemsize * math.log2(1 + np.quantile(sizes, _MOST))
