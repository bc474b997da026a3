"""`gfjax run`, `plan`, `report` and `eval`. The runner is imported late, to keep `--help` quick."""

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
        _warn(name, arm.plan.warnings())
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


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a local folder.")],
    text: Annotated[Path, typer.Option(help="The text file to score.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="Written as an arm is: gf16, '{matmul: mxfp8}' or a YAML file. Repeat it."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many, from the start of the text.")] = 4096,
    context: Annotated[int | None, typer.Option(help="Tokens in a window. Default: 256.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for results.json and report.html.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a pretrained model under each policy, against float32."""
    from gfjax import runner
    from gfjax.runner.scores import EVAL_COLUMNS, eval_rows

    results = runner.evaluate(model, text, policy or (), out, tokens=tokens, context=context)
    for name, arm in results["arms"].items():
        _warn(name, arm["warnings"])
    if as_json:
        print(to_json(results))
        return
    print_table(EVAL_COLUMNS, eval_rows(results), left=(0, EVAL_COLUMNS.index("verdict")))
    print(f"\n{results['finding']}")


def _warn(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {name}: {warning}", file=sys.stderr)
