"""A search's stored measurements, which are made again if their content has changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gfjax.files import fingerprint, json_safe
from gfjax.runner.store.folder import read_remade, write_json


def write_measured(path: Path, figures: Mapping[str, object]) -> None:
    figures = json_safe(dict(figures))
    write_json(path, {**figures, "checksum": fingerprint(figures)}, indent=None)


def read_measured(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged. Earlier releases stored no checksum."""
    if (stored := read_remade(path)) is None:
        return None
    figures = {key: value for key, value in stored.items() if key not in ("schema", "checksum")}
    return figures if stored.get("checksum") in (None, fingerprint(figures)) else None
