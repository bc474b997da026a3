"""A miss counts only if it comes back each time that its benchmark is repeated."""

import importlib
import traceback
from collections.abc import Sequence

import numpy as np

from benchmarks.peers import Finding
from benchmarks.timing import Row
from gfjax.testing.selftest import first_line

TRIES = 3


def findings_of(name: str, misses: Sequence[Row] = ()) -> list[Finding]:
    """A module with an `again` can repeat its misses alone. One that breaks has a miss for that."""
    try:
        module = importlib.import_module(f"benchmarks.{name}")
        if misses and hasattr(module, "again"):
            return list(module.again({row.work for row in misses}))
        return list(module.rows())
    except Exception as error:  # the others still run
        traceback.print_exc()
        return [Row(f"all of {name}", "–", np.array([np.nan]), 1, None, first_line(error))]


def missed(found: Sequence[Finding]) -> list[Row]:
    return [row for row in found if isinstance(row, Row) and not row.reaches(row.must)]


def tried_again(misses: Sequence[Row], found: Sequence[Finding]) -> list[Row]:
    """The new figure for each miss. One that the repeat left out stays a miss."""
    new = {(row.work, row.baseline): row for row in found if isinstance(row, Row)}
    return [new.get((row.work, row.baseline), row) for row in misses]
