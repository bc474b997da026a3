"""How a command calls the runner, which is imported late, to keep `--help` quick."""

import contextlib
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gfjax.cli.output import print_table
from gfjax.display import Rows
from gfjax.files import to_json

_CLI_ONLY = ("as_json", "coordinator", "process")


def call(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Calls the runner's function, whose arguments have the names of the command's parameters.

    What the user's own code prints goes to standard error. Compiled code is kept for later
    commands, which the library leaves to its caller.
    """
    from gfjax import runner
    from gfjax.compiler import keep_compiled_code

    keep_compiled_code()
    given = {key: x for key, x in options.items() if x is not None and key not in _CLI_ONLY}
    with contextlib.redirect_stdout(sys.stderr):
        return getattr(runner, name)(**given)


def shell_command(words: Sequence[str], options: Mapping[str, Any]) -> str:
    """As a shell takes it. Each option is under its parameter's name, and None if not given."""
    words = ["gfjax", *words]
    for name, given in options.items():
        flag = "policy" if name == "policies" else name.replace("_", "-")
        if isinstance(given, bool):
            words.append(f"--{flag}" if given else f"--no-{flag}")
        elif given is not None:
            for value in given if isinstance(given, list) else [given]:
                words += [f"--{flag}", str(value)]
    return shlex.join(words)


def print_results(results: Any, as_json: bool, again: str = "", *, seeds: bool = False) -> None:
    from gfjax.reports.display import view_of
    from gfjax.reports.training import seeds_table

    if as_json:
        print(to_json(results))
        return
    view = list(view_of(results.typed, again))
    if seeds and (needed := seeds_table(results.typed)):
        view[1:1] = ["", Rows(*needed[:3])]
    for part in view:
        if isinstance(part, str):
            print(part)
        else:
            print_table(*part)


def warn(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {name}: {warning}", file=sys.stderr)
