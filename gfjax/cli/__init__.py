"""The `gfjax` command: argument parsing and printing, nothing else."""

import re
import sys
import warnings
from typing import Annotated

import typer

from gfjax import __version__
from gfjax.cli import device, evaluate, experiments, export, hardware, numbers, searches
from gfjax.cli.output import stdout_for_results
from gfjax.errors import GfjaxError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(experiments.run)
app.command()(experiments.plan)
app.command()(experiments.report)
app.command("eval")(evaluate.evaluate)
app.command("export")(export.export_weights)
app.command()(searches.search)
app.command()(searches.sensitivity)
app.command()(numbers.formats)
app.command()(numbers.chips)
# A negative number looks like an option.
app.command("round", context_settings={"ignore_unknown_options": True})(numbers.round_values)
app.command()(numbers.compare)
app.command()(numbers.vectors)
app.command()(hardware.rtl)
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
            warnings.showwarning = lambda text, *_, **__: _tell("warning", text)
            app(arguments, prog_name="gfjax")
    except GfjaxError as error:
        _tell("error", error)
        sys.exit(2)
    except OSError as error:
        _tell("error", _explain(error))
        sys.exit(2)


def _tell(kind: str, message: object) -> None:
    """With a flag in the place of each argument that has one: see errors.py."""
    commands = typer.main.get_group(app).commands.values()
    parameters = [each for command in commands for each in command.params]
    parameters.sort(key=lambda each: each.param_type_name == "option")  # which so take precedence
    options = {each.name: each for each in parameters}

    def flag(argument: re.Match[str]) -> str:
        option, value = options.get(argument[1]), argument[2].strip('"')
        if option is None:
            return argument[0]
        if option.secondary_opts and value == "False":
            return option.secondary_opts[0]
        return option.opts[0] if value in ("", "True") else f"{option.opts[0]} {value}"

    text = re.sub(r"`(\w+)=([^`]*)`", flag, str(message))
    print(f"{kind}: {text}", file=sys.stderr)


def _explain(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    if type(error) in (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError):
        return f"{where}{error.strerror}; choose another path"
    return (
        f"{where}{error.strerror or error}. If the disk is full, make room and repeat the "
        "command, which resumes"
    )
