"""The commands of the runner, which is imported late, to keep `--help` quick."""

import contextlib
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from gfjax.cli.output import JsonFlag, print_table
from gfjax.files import to_json

Config = Annotated[str, Argument(help="A YAML file, or a bundled name such as quickstart.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes, such as train.steps=100.")
]
Export = Annotated[
    list[str] | None,
    Option(help="Also write tables as csv or tex, and figures as svg or pdf, to export/."),
]
Margin = Annotated[
    float | None,
    Option(help="A loss difference that does not matter. Default: the config's, or 0.01 nats."),
]
Subject = Annotated[
    str, Argument(metavar="CONFIG|MODEL", help="A config; or with --text, a pretrained model.")
]
Formats = Annotated[
    list[str] | None,
    Option(help="Candidates, as in mxfp8,gf16,fp32. Default: a ladder from 4 to 32 bits."),
]
Text = Annotated[Path | None, Option(help="For a pretrained model: a text file or corpus.")]
Field = Annotated[str | None, Option(help="Its column, in JSON Lines or Parquet. Default: text.")]
Tokens = Annotated[int | None, Option(help="How many of its tokens, at most. Default: 6144.")]
Context = Annotated[int | None, Option(help="Tokens in a window. Default: 256.")]
ScanKind = Annotated[
    str,
    Option(
        help="direct: measure every layer in every format. gradient: estimate from one backward "
        "pass. estimate: from the formats' noise."
    ),
]
Bos = Annotated[
    bool | None,
    Option(
        "--bos/--no-bos",
        help="Whether each window starts with the BOS token. Default: if the tokenizer adds one.",
    ),
]
Dtype = Annotated[str | None, Option(help="Its tokens' type, for a .bin file with no header.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
Calibration = Annotated[
    Path | None, Option(help="Other text, for `rounding: gptq` and `scale: calibrated`.")
]
CalibrationTokens = Annotated[
    int | None, Option(help="How many of its tokens. Default: 4096, or all of a shorter text.")
]
CalibrationField = Annotated[str | None, Option(help="Its column. Default: text.")]
Out = Annotated[Path | None, Option(help="Where to write. Default: in runs/.")]
_CLI_ONLY = ("as_json", "coordinator", "process")


def _call(name: str, options: dict[str, Any]) -> dict[str, Any]:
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


def _command(words: Sequence[str], options: Mapping[str, Any]) -> str:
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


def _print_results(results: Any, as_json: bool, again: str = "", *, seeds: bool = False) -> None:
    from gfjax.reports.display import view_of
    from gfjax.reports.training import seeds_table

    if as_json:
        print(to_json(results))
        return
    table, *sentences = view_of(results.typed, again)
    assert not isinstance(table, str)
    print_table(*table)
    if seeds and (needed := seeds_table(results.typed)):
        print()
        print_table(*needed[:3])
    print(*sentences, sep="\n")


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
    results = _call("run", options)
    if devices.is_first():
        kept = {key: options[key] for key in ("out", "margin", "tensorboard")}
        again = _command(["run", config, *with_auto_seeds(overrides or ())], kept)
        _print_results(results, as_json, again)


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
    _print_results(_call("report", locals()), as_json, seeds=bool(resolve))


def evaluate(
    model: Annotated[str, Argument(help="A Hugging Face name, or a local folder.")],
    text: Annotated[Path, Option(help="The text file or corpus to score.")],
    field: Field = None,
    dtype: Dtype = None,
    policies: Annotated[
        list[str] | None,
        Option(
            "--policy",
            help="Written as an arm is: gf16, '{matmul: mxfp8}' or a YAML file. Repeat it. "
            "NAME=POLICY gives it a name.",
        ),
    ] = None,
    tokens: Annotated[
        str,
        Option(
            metavar="N|auto",
            help="At most so many, from the text's start. auto adds windows until each policy "
            "has its verdict.",
        ),
    ] = "4096",
    context: Context = None,
    out: Annotated[Path | None, Option(help="A folder for results.json and report.html.")] = None,
    margin: Margin = None,
    export: Export = None,
    bos: Bos = None,
    revision: Revision = None,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = None,
    calibration_field: CalibrationField = None,
    calibration_dtype: Dtype = None,
    sample: Annotated[
        str | None, Option(metavar="PROMPT", help="Print how each policy continues this.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a pretrained model under each policy, against float32."""
    policies = policies or []
    options = dict(locals())
    with contextlib.suppress(ValueError):  # `evaluate` refuses any word but auto
        options["tokens"] = int(tokens)
    kept = {key: x for key, x in options.items() if key not in ("model", "as_json")}
    again = _command(["eval", model], kept | {"tokens": "auto"})
    _print_results(_call("evaluate", options), as_json, again)


def export_weights(
    model: Annotated[
        str, Argument(metavar="MODEL|RUN_FOLDER", help="A pretrained model, or a fine-tune.")
    ],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    policy: Annotated[str | None, Option(help="As for eval. Default: the arm's own.")] = None,
    arm: Annotated[str | None, Option(help="For a fine-tune: which arm.")] = None,
    seed: Annotated[int | None, Option(help="Of that arm. Default: the first.")] = None,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = None,
    calibration_field: CalibrationField = None,
    calibration_dtype: Dtype = None,
    context: Context = None,
    bos: Bos = None,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a Hugging Face folder whose weights are rounded, with the policy beside them."""
    facts = _call("export", locals())
    lines = [f"Wrote the weights to {out}", *facts["notes"]]
    print(to_json(facts) if as_json else "\n".join(lines))


def warn(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {name}: {warning}", file=sys.stderr)


def _sorted_words(
    words: list[str] | None, formats: list[str] | None
) -> tuple[list[str] | None, list[str] | None]:
    """Overrides and formats. In `--formats e4m3 gf16`, the second name arrives as an override."""
    if not (words and formats):
        return words, formats
    return [word for word in words if "=" in word], formats + [w for w in words if "=" not in w]


def search(
    subject: Subject,
    overrides: Overrides = None,
    max_loss: Annotated[
        float | None, Option(help="For a config: how far the loss may exceed the first arm's.")
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="For a pretrained model: the KL from float32 to allow.")
    ] = None,
    text: Text = None,
    field: Field = None,
    dtype: Dtype = None,
    bos: Bos = None,
    formats: Formats = None,
    role: Annotated[
        str | None,
        Option(
            help="The role or shorthand to set. Default: matmul, or for the cost weight-bytes, "
            "weights and embeddings."
        ),
    ] = None,
    tokens: Tokens = None,
    context: Context = None,
    scan: ScanKind = "auto",
    cost: Annotated[
        str, Option(help="What to minimise: bits, or weight-bytes for the model's size.")
    ] = "bits",
    out: Out = None,
    export: Export = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the schedule with the fewest bits within a budget. Status 1 means that none is."""
    overrides, formats = _sorted_words(overrides, formats)
    results = _call("search", locals())
    warn(list(results["arms"])[-1], results["warnings"])
    _print_results(results, as_json)
    raise Exit(0 if results["met"] else 1)


def sensitivity(
    subject: Subject,
    overrides: Overrides = None,
    text: Text = None,
    field: Field = None,
    dtype: Dtype = None,
    bos: Bos = None,
    formats: Formats = None,
    roles: Annotated[
        list[str] | None, Option("--role", help="One or several. Default: weights,activations.")
    ] = None,
    tokens: Tokens = None,
    context: Context = None,
    scan: ScanKind = "auto",
    out: Out = None,
    export: Export = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the damage that each layer alone does, in each role and format."""
    overrides, formats = _sorted_words(overrides, formats)
    _print_results(_call("sensitivity", locals()), as_json)
