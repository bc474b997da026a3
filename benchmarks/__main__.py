"""Runs the named benchmarks, or the usual ones. Exits with 1 if a must is missed in every try.

Each is a module whose `rows()` yields timings, and notes on how a peer's results compare.
"""

import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.peers import Finding
from benchmarks.report import print_findings, print_rows
from benchmarks.timing import Row
from benchmarks.tries import TRIES, findings_of, missed, tried_again
from gfjax.progress import Progress

BENCHMARKS = (
    "rounding",
    "rounding_peers",
    "corners",
    "training",
    "simulate",
    "pytorch",
    "fp8",
    "learning",
    "compilations",
    "accumulators",
    "compiling",
    "seeds",
    "depth",
    "release",
    "gptq",
)
ONLY_WHEN_NAMED = ("waits", "growth", "tables", "search", "sensitivity", "passes", "memory")


def measure(name: str, label: str, misses: Sequence[Row] = ()) -> list[Finding]:
    """In a new process, so that no other benchmark's threads or memory get in its way."""
    with (
        Progress(shown=True).bar(label),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(findings_of, name, misses).result()


def main(names: list[str]) -> int:
    if set(names) - {*BENCHMARKS, *ONLY_WHEN_NAMED}:
        sys.exit(f"choose from: {', '.join(BENCHMARKS + ONLY_WHEN_NAMED)}")
    print(f"jax {jax.__version__}")
    names, misses = names or list(BENCHMARKS), {}
    for place, name in enumerate(names, 1):
        found = measure(name, f"{name}, {place} of {len(names)}")
        print_findings(name, found)
        misses[name] = missed(found)
    # The repeats come last, since a busy neighbour stays for a while.
    for attempt in range(2, TRIES + 1):
        for name in [name for name in names if misses[name]]:
            title = f"{name}, try {attempt} of {TRIES}"
            again = tried_again(misses[name], measure(name, title, misses[name]))
            print_rows(title, again)
            misses[name] = missed(again)
    left: list[Row] = [row for rows in misses.values() for row in rows]
    if left:
        print_rows(f"Missed in all {TRIES} tries", left)
    else:
        print("\nEvery must that was measured is reached.")
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
