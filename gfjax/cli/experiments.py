"""The commands that take a config or its folder: `run`, `plan` and `report`."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gfjax.cli.calling import call, print_results, shell_command, warn
from gfjax.cli.options import (
    Config,
    Export,
    Margin,
    Overrides,
)
from gfjax.cli.output import JsonFlag, print_table
from gfjax.files import to_json


def run(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="Where to write. Default: runs/NAME.")] = None,
    shard: Annotated[
        str, Option(metavar="I/N", help="Train only share I of N, counted from 0.")
    ] = "0/1",
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Join other processes there. Under Slurm: auto."),
    ] = None,
    process: Annotated[
        str | None, Option(metavar="I/N", help="With --coordinator: which process this is.")
    ] = None,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="Also write metrics.csv's rows as event files.")
    ] = None,
    margin: Margin = None,
    export: Export = None,
    as_json: JsonFlag = False,
) -> None:
    """Train under each arm's formats, and show what each costs. A repeated command resumes."""
    options = dict(locals())
    from gfjax.reports.display import with_auto_seeds
    from gfjax.runner import devices

    devices.join(coordinator, process)
    results = call("run", options)
    if devices.is_first():
        kept = {key: options[key] for key in ("out", "margin", "tensorboard")}
        again = shell_command(["run", config, *with_auto_seeds(overrides or ())], kept)
        print_results(results, as_json, again)


def plan(config: Config, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Show what each arm rounds in each layer over time, without training."""
    from gfjax.runner.model.experiment import load_config

    with contextlib.redirect_stdout(sys.stderr):
        experiment = load_config(config, overrides or ())
        arms = experiment.arms
    for name, arm in arms.items():
        warn(name, arm.plan.warnings())
    if as_json:
        plans = {name: arm.plan.as_data() for name, arm in arms.items()}
        train = {name: arm.train.model_dump(exclude_none=True) for name, arm in arms.items()}
        for name, variant in experiment.variants():  # less what tuning has yet to decide
            train[name] = {k: x for k, x in train[name].items() if x == getattr(variant.train, k)}
        evidence = {name: arm.plan.evidence_as_data() for name, arm in arms.items()}
        open_choices = {"tune": experiment.tune, "max_seeds": experiment.max_seeds}
        facts = {"schema": 1, "arms": plans, "train": train, "evidence": evidence}
        print(to_json(facts | {key: x for key, x in open_choices.items() if x}))
        return
    _print_by_arm("precision", {name: arm.summary() for name, arm in arms.items()})
    print()
    _print_by_arm("matmul", {name: arm.plan.matmuls() for name, arm in arms.items()})
    print("", *(f"{n}: {text}" for n, arm in arms.items() for text in arm.plan.remarks()), sep="\n")
    for key, values in experiment.tune.items():
        print(f"Each arm takes its best {key} of {values}, unless it sets its own.")
    if experiment.max_seeds:
        print(f"Each arm gets seeds until it has its verdict, up to {experiment.max_seeds}.")
    if experiment.origin.checkpoint is None and experiment.arrays is None:
        print("The corpus was not read, so these shares take a vocabulary of 64.")


def _print_by_arm(column: str, by_arm: Mapping[str, Sequence[Sequence[str]]]) -> None:
    rows = [("" if i else name, *row) for name, own in by_arm.items() for i, row in enumerate(own)]
    print_table(("arm", "layers", "time", column), rows, left=range(4))


def report(
    folder: Annotated[Path, Argument(help="The folder that `gfjax run` wrote.")],
    baseline: Annotated[str | None, Option(help="The arm to compare with.")] = None,
    resolve: Annotated[
        list[float] | None,
        Option(metavar="SIZE", help="Say how many seeds would resolve this loss difference."),
    ] = None,
    margin: Margin = None,
    export: Export = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild the results and the report from stored runs."""
    print_results(call("report", locals()), as_json, seeds=bool(resolve))
