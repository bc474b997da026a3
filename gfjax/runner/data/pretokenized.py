"""Files that hold tokens already: .npy, and the .bin of nanoGPT and llm.c. They are mapped."""

import re

import numpy as np

from gfjax.errors import GfjaxError
from gfjax.files import blocks_of, read_array
from gfjax.runner.data.kinds import BIN, NPY, File

_SAMPLE = 2**16  # bytes
# llm.c's header is 256 int32: a date that says what follows, a version, and the count of tokens.
_HEADER = 1024  # bytes
_DTYPES: dict[int, np.dtype] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
_SAVE = "save the tokens as one row of integers with numpy.save"


def stored_tokens(files: list[File]) -> np.ndarray | None:
    """None if the files hold text."""
    file = next((file for file in files if file.kind in (NPY, BIN)), None)
    if file is None:
        return None
    if len(files) > 1:
        raise GfjaxError(
            f"{file.name} holds tokens, and is one of {len(files)} files; name one file of tokens, "
            "or join them into one"
        )
    if not file.path.stat().st_size:
        return np.zeros(0, np.uint16)
    if file.kind == BIN:
        return _bin(file)
    tokens = read_array(file.path)
    if tokens.size and (tokens.ndim != 1 or tokens.dtype.kind not in "iu"):
        raise GfjaxError(f"{file.name} holds {tokens.dtype} of shape {tokens.shape}; {_SAVE}")
    return tokens.reshape(-1)


def _bin(file: File) -> np.ndarray:
    start, size = next(blocks_of(file.path, _SAMPLE)), file.path.stat().st_size
    date, count = (int.from_bytes(start[at : at + 4], "little") for at in (0, 8))
    if date in _DTYPES:
        if size != (expected := _HEADER + count * _DTYPES[date].itemsize):
            raise GfjaxError(
                f"{file.name} has {size:,} bytes, and its llm.c header calls for {expected:,}; "
                "fetch it again"
            )
        return np.memmap(file.path, np.uint8, "r")[_HEADER:].view(_DTYPES[date])
    if fault := _fault(start, size, date):
        raise GfjaxError(f"{file.name} is not uint16 tokens, as nanoGPT saves them: {fault}")
    return np.memmap(file.path, "<u2", "r")


def _fault(start: bytes, size: int, date: int) -> str | None:
    """A bare array does not say what it is, but other content shows."""
    if date // 10_000 == 2024 and not any(start[_HEADER // 2 : _HEADER]):
        return "it has the header of llm.c's weights, tokenizer or questions; name a file of tokens"
    # The sample may end within a character.
    if not re.search("[\0-\b\ufffd]", start.decode(errors="replace")[:-1]):
        return "it is text; end its name in .txt"
    if size % 2:
        return f"its {size:,} bytes are an odd number; fetch it again, or {_SAVE}"
    # In wider integers every second half is zero, or next to it.
    halves = np.frombuffer(start, "<u2")
    low, high = int(halves[::2].max()), int(halves[1::2].max(initial=0))
    if high < 16 and low > 256 * high:
        return f"its integers have 32 bits or more; {_SAVE}"
    return None
