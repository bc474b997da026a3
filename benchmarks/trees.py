"""Earlier releases, from git, and programs that take turns in their trees and in ours."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.commands import ROOT
from benchmarks.peers import Absent, Finding

FIRST, SECOND = "5d56c1b", "9fc641b"


def beside_release(commit: str, compare: Callable[[Path], Iterator[Finding]]) -> Iterator[Finding]:
    """What `compare` finds, given a checkout of that release."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        yield Absent(commit, "it is not in this clone; try `git fetch --unshallow`")
        return
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["tar", "-x", "-C", name], input=archive.stdout, check=True)
        yield from compare(Path(name))


@contextlib.contextmanager
def stepper(tree: Path, program: str, *arguments: object) -> Iterator[Callable[[], None]]:
    """The program prints a line when it is ready, and one after its work for each that it reads."""
    command, pipe = [sys.executable, "-c", program, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, cwd=tree, stdin=pipe, stdout=pipe, bufsize=0) as process:
        assert process.stdin and process.stdout and process.stdout.readline()

        def call() -> None:
            assert process.stdin and process.stdin.write(b"\n")
            assert process.stdout and process.stdout.readline(), "the stepper has failed"

        yield call
