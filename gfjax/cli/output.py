"""Tables and JSON on standard output. Users' text is never read as markup."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
_UNLIMITED = 10_000


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int] = (0,)
) -> None:
    """Columns in `left` hold text. Only a table without numbers wraps to fit a terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, column in enumerate(columns):
        table.add_column(column, justify="left" if i in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=_UNLIMITED)
    if console.is_terminal and len(left) == len(columns):
        console = Console()
    console.print(table)


@contextlib.contextmanager
def stdout_for_results(*, until_exit: bool) -> Iterator[None]:
    """What native libraries print, as SciPy's solver and Gloo do, goes to standard error."""
    given = sys.stdout
    encoding, errors = given.encoding, given.errors
    given.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    if given is sys.__stdout__:
        sys.stdout = os.fdopen(ours, "w", 1, encoding, errors, closefd=False)
    try:
        yield
    finally:
        if not until_exit:
            sys.stdout.flush()
            given.flush()
            sys.stdout = given
            ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)  # C's own buffers
            os.dup2(ours, 1)
            os.close(ours)
