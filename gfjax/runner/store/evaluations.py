"""What an evaluation has measured so far, so that a repeated one resumes."""

import collections
from pathlib import Path
from typing import Any

from gfjax.runner.store.journal import read_measured, write_measured


class StoredMeasurements(collections.UserDict[str, Any]):
    """A file for each. Its key is a hash of all that it depends on."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder / "measurements"

    def __contains__(self, key: object) -> bool:
        if key not in self.data and (stored := read_measured(self._folder / f"{key}.json")):
            self.data[str(key)] = stored["value"]
        return key in self.data

    def get(self, key: str, default: Any = None) -> Any:
        return self.data[key] if key in self else default

    def __setitem__(self, key: str, value: object) -> None:
        self.data[key] = value
        write_measured(self._folder / f"{key}.json", {"value": value})
