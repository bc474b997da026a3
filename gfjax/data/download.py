"""Downloads, checked against their SHA-256 and kept in the user's cache."""

import http.client
import string
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from gfjax.data.kinds import File
from gfjax.data.schema import Data
from gfjax.errors import GfjaxError
from gfjax.files import cache_folder, replacing, sha256_of
from gfjax.progress import inner_bar

TIMEOUT_SECONDS = 30  # of silence
LONGEST = 3600  # seconds
SLOWEST = 10_000  # bytes a second, on average: a server that only drips is given up on too


def source_files(data: Data, files_at: Callable[[Path], list[File]]) -> list[File]:
    """The download of `data.url`, or the files at `data.path`, checked against `data.sha256`."""
    if data.url is not None and data.sha256 is not None:
        return [File(fetch(data.url, data.sha256), data.url)]
    files = files_at(Path(str(data.path)))
    if data.sha256 is not None:
        if len(files) > 1:
            raise GfjaxError(f"sha256 checks one file, and {data.path} names more; leave it out")
        _check_sha256(files[0].path, data.sha256, files[0].name)
    return files


def _check_sha256(path: Path, expected: str, name: str) -> None:
    found = sha256_of(path)
    if found != expected.lower():
        raise GfjaxError(
            f"{name} has SHA-256 {found}, not {expected}; "
            "if the file is whole, and the one you want, correct data.sha256"
        )


def fetch(url: str, sha256: str) -> Path:
    """The cached copy of a URL. $GFJAX_CACHE moves the cache."""
    if not url.lower().startswith(("http://", "https://")):
        raise GfjaxError(f"the url {url!r} must begin with https:// or http://; or use data.path")
    path = cache_folder() / sha256.lower()
    if not path.is_file() or sha256_of(path) != path.name:
        with replacing(path) as scratch:
            _download(url, scratch)
            _check_sha256(scratch, sha256, url)
    return path


def _download(url: str, path: Path) -> None:
    address, began = quote(url, safe=string.punctuation), time.monotonic()
    try:
        with (
            urlopen(address, timeout=TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
            inner_bar("downloading kB", response.length and response.length // 1000) as advance,
        ):
            while piece := response.read1(2**20):
                file.write(piece)
                advance(file.tell() // 1000, "")
                if time.monotonic() - began > min(TIMEOUT_SECONDS + file.tell() / SLOWEST, LONGEST):
                    raise TimeoutError(f"too slow: {file.tell():,} bytes have come so far")
            if response.length:  # of the bytes that the server announced, those that never came
                raise http.client.IncompleteRead(b"", response.length)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "it was cut short" if isinstance(error, http.client.IncompleteRead) else error
        raise GfjaxError(
            f"could not download {url} ({cause}); repeat the command, or fetch it another way "
            "and pass data.path=FILE"
        ) from None
