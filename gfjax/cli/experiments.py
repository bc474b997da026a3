"""`gfjax run`, `plan` and `report`. The runner is imported late, to keep `--help` quick."""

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
    print(f"\n{results['finding']}")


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

    plans = {name: arm.plan for name, arm in load_config(config, overrides or ()).arms.items()}
    if as_json:
        print(to_json({"schema": 1, "arms": {name: p.as_data() for name, p in plans.items()}}))
        return
    rows = [
        ("" if i else name, *row) for name, p in plans.items() for i, row in enumerate(p.summary())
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
