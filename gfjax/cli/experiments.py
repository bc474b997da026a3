"""`gfjax run`, `plan` and `report`. The runner is imported late, to keep `--help` quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gfjax.cli.output import JsonFlag, print_table
from gfjax.files import to_json

Config = Annotated[str, typer.Argument(help="A YAML file, or a bundled name such as quickstart.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as train.steps=100."),
]


def _print_results(results: dict[str, Any], as_json: bool) -> None:
    from gfjax.runner.wording import COLUMNS, table_rows

    if as_json:
        print(to_json(results))
        return
    print_table(COLUMNS, table_rows(results), left=(0, COLUMNS.index("verdict")))
    print("", results["finding"], *results["remarks"], sep="\n")


def run(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Where to write. Default: runs/NAME.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train under each arm's formats, and show what each costs. A repeated command resumes."""
    from gfjax import runner

    _print_results(runner.run(config, out, overrides=overrides or ()), as_json)


def plan(config: Config, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Show each arm's format for each layer over time, without training."""
    from gfjax.runner.config import load_config

    arms = load_config(config, overrides or ()).arms
    for name, arm in arms.items():
        for warning in arm.plan.warnings():
            print(f"warning: {name}: {warning}", file=sys.stderr)
    if as_json:
        plans = {name: arm.plan.as_data() for name, arm in arms.items()}
        train = {name: arm.train.model_dump(exclude_none=True) for name, arm in arms.items()}
        print(to_json({"schema": 1, "arms": plans, "train": train}))
        return
    rows = [
        ("" if i else name, *row)
        for name, arm in arms.items()
        for i, row in enumerate(arm.summary())
    ]
    print_table(("arm", "layers", "time", "precision"), rows, left=range(4))


def report(
    folder: Annotated[Path, typer.Argument(help="The folder that `gfjax run` wrote.")],
    baseline: Annotated[str | None, typer.Option(help="The arm to compare with.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild the results and the report from stored runs."""
    from gfjax import runner

    _print_results(runner.report(folder, baseline=baseline), as_json)
