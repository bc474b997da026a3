"""A miss counts only if it comes back each time that its benchmark is repeated."""

import importlib
from collections.abc import Sequence

from benchmarks.peers import Finding
from benchmarks.timing import Row

TRIES = 3


def findings_of(name: str) -> list[Finding]:
    return list(importlib.import_module(f"benchmarks.{name}").rows())


def missed(found: Sequence[Finding]) -> list[Row]:
    return [row for row in found if isinstance(row, Row) and not row.reaches(row.must)]


def tried_again(misses: Sequence[Row], found: Sequence[Finding]) -> list[Row]:
    """The new figure for each miss. One that the repeat left out stays a miss."""
    new = {(row.work, row.baseline): row for row in found if isinstance(row, Row)}
    return [new.get((row.work, row.baseline), row) for row in misses]
