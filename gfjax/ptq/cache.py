"""GPTQ's weights, kept for later commands in a folder of bounded size.

A file's name holds a hash of its content. Commands that run at once need no lock: a file appears
whole, a mapped one outlives its removal, and whatever is missing is made again.
"""

import contextlib
import hashlib
import io
import os
from pathlib import Path

import numpy as np

from gfjax.errors import GfjaxError
from gfjax.files import cache_folder, fingerprint, read_array, sha256_of, write_file

_MOST_BYTES = 2**31


class GptqCache(dict[str, np.ndarray]):
    """By path, the weights of one model, text and policy, which `key` stands for.

    They are memory-mapped, unless they could not be stored. A damaged one is left out.
    """

    def __init__(self, key: str) -> None:
        self._folder = cache_folder() / "gptq" / key
        for file in self._folder.glob("*.*.npy"):
            path = file.name.rsplit(".", 2)[0]
            with contextlib.suppress(GfjaxError, OSError):  # a cache may be read-only
                if file == self._file(path, sha256_of(file)):
                    super().__setitem__(path, read_array(file))
                    os.utime(file)
                else:
                    file.unlink()

    def _file(self, path: str, sha256: str) -> Path:
        return self._folder / f"{path}.{fingerprint([self._folder.name, path, sha256])}.npy"

    def __setitem__(self, path: str, weight: np.ndarray) -> None:
        content = io.BytesIO()
        np.save(content, weight)
        file = self._file(path, hashlib.sha256(content.getbuffer()).hexdigest())
        with contextlib.suppress(GfjaxError, OSError):
            write_file(file, content.getvalue())
            weight = read_array(file)
        super().__setitem__(path, weight)
        self._make_room()

    def _make_room(self) -> None:
        """Removes the other entries that were used longest ago. This one stays, however large."""
        found = []
        for folder, _, names in os.walk(self._folder.parent):
            for file in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another command has removed it
                    facts = file.stat()
                    found.append((facts.st_mtime_ns, facts.st_size, file))
        excess = sum(size for _, size, _ in found) - _MOST_BYTES
        for _, size, file in sorted(found):
            if excess > 0 and file.parent != self._folder:
                excess -= size
                with contextlib.suppress(OSError):
                    file.unlink()
                    file.parent.rmdir()  # which only an empty folder allows
