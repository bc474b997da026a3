"""A search's stored measurements, which are made again if their content has changed."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gfjax.files import fingerprint, json_safe
from gfjax.runner.store.corrections import arm_corrections
from gfjax.runner.store.folder import read_remade, write_json
from gfjax.runner.store.runs import schedule_of
from gfjax.search.schedules import SearchSpace
from gfjax.search.target import SearchTarget, scales_of

# Raise it with any change that moves a forward pass. A config's identity has training's version.
_FORWARD_VERSION = 1


class StoredEntries(collections.UserDict[str, Any]):
    """A journal's entries, in a file that is named after all that they depend on."""

    def __init__(self, folder: Path, target: SearchTarget, space: SearchSpace) -> None:
        # The program may move the last bit of a measurement, and the reference's with it.
        program = [schedule_of(each) for each in target.among]
        facts = [_FORWARD_VERSION, target.identity, space.role, space.layers, program]
        name = fingerprint(facts + target.measured_on() + _corrections(target, space))
        self._path = folder / "measurements" / f"{name}.json"
        self.data = (read_measured(self._path) or {}).get("entries", {})

    def __setitem__(self, key: str, value: object) -> None:
        self.data[key] = value
        write_measured(self._path, {"entries": self.data})


def _corrections(target: SearchTarget, space: SearchSpace) -> list[str]:
    """As in a run's id, they keep what an earlier release measured wrongly from being reused."""
    names = {name for each in target.among for name in arm_corrections(each)}
    if any(scale.two_level for each in space.formats for scale in scales_of(each)):
        names.add("a block's scale may be subnormal")  # for runs, the numerics version says so
    return sorted(names)


def write_measured(path: Path, figures: Mapping[str, object]) -> None:
    figures = json_safe(dict(figures))
    write_json(path, {**figures, "checksum": fingerprint(figures)}, indent=None)


def read_measured(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged. Earlier releases stored no checksum."""
    if (stored := read_remade(path)) is None:
        return None
    figures = {key: value for key, value in stored.items() if key not in ("schema", "checksum")}
    return figures if stored.get("checksum") in (None, fingerprint(figures)) else None
