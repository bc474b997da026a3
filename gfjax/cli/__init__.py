"""The `gfjax` command: argument parsing and printing, nothing else."""

import sys
import warnings
from typing import Annotated

import typer

from gfjax import __version__
from gfjax.cli import device, experiments, numbers
from gfjax.cli.output import stdout_for_results
from gfjax.errors import GfjaxError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(experiments.run)
app.command()(experiments.plan)
app.command()(experiments.report)
app.command("eval")(experiments.evaluate)
app.command("export")(experiments.export_weights)
app.command()(experiments.search)
app.command()(experiments.sensitivity)
app.command()(numbers.formats)
app.command()(numbers.chips)
# A negative number looks like an option.
app.command("round", context_settings={"ignore_unknown_options": True})(numbers.round_values)
app.command()(numbers.compare)
app.command()(numbers.vectors)
app.command()(device.selftest)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gfjax {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """What would a number format cost a model in accuracy? Try: gfjax run quickstart"""


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks a character is no reason to fail
            stream.reconfigure(errors="backslashreplace")
    try:
        with (
            stdout_for_results(until_exit=arguments is None),
            warnings.catch_warnings(),  # which puts `showwarning` back
        ):
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            app(arguments, prog_name="gfjax")
    except GfjaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {_explain(error)}", file=sys.stderr)
        sys.exit(2)


def _explain(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    if type(error) in (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError):
        return f"{where}{error.strerror}; choose another path"
    return (
        f"{where}{error.strerror or error}. If the disk is full, make room and repeat the "
        "command, which resumes"
    )
