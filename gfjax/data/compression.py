"""The bytes inside a file that may be compressed, as a stream."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from gfjax.data.kinds import GZIP, XZ, ZSTD, File
from gfjax.errors import GfjaxError
from gfjax.files import blocks_of

_FEED = 2**13  # bytes at a time: few, since they can unpack to thousands of times as many
# The libraries' file objects would pass over a zstd frame that is cut off, a later xz stream that
# is damaged, and a gzip file of no bytes.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    GZIP: lambda: zlib.decompressobj(wbits=16 + zlib.MAX_WBITS),
    XZ: lzma.LZMADecompressor,
    ZSTD: lambda: zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj(),
}


def unpacked(file: File) -> Iterator[bytes]:
    """All its frames in turn, of which parallel compressors and `cat` make many."""
    if not file.compression:
        yield from blocks_of(file.path, 2**20)
        return
    new_frame = _DECOMPRESSORS[file.compression]
    frame, lines = new_frame(), 0
    try:
        for packed in blocks_of(file.path, _FEED):
            # Zeros may pad a frame.
            while packed := packed.lstrip(b"\0") if frame.eof else packed:
                frame = new_frame() if frame.eof else frame
                block = frame.decompress(packed)
                lines += block.count(b"\n")
                yield block
                packed = frame.unused_data if frame.eof else b""
    except (zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise GfjaxError(
            f"{file.name} is damaged at line {lines + 1} or later, or not {file.compression} "
            f"({error}); fetch it again, or correct its suffix"
        ) from None
    if not frame.eof:
        raise GfjaxError(f"{file.name} is cut off at line {lines + 1}; fetch or copy it again")
