"""`gfjax eval`."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gfjax.cli.calling import call, print_results, shell_command
from gfjax.cli.options import (
    Bos,
    Calibration,
    CalibrationField,
    CalibrationRule,
    CalibrationTokens,
    Context,
    Dtype,
    Export,
    Field,
    Margin,
    MemoryOption,
    Revision,
)
from gfjax.cli.output import JsonFlag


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
    calibration_rule: CalibrationRule = None,
    memory: MemoryOption = None,
    ranges: Annotated[
        bool | None,
        Option("--ranges", help="Plot each policy's values in the report, not only the worst's."),
    ] = None,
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
    again = shell_command(["eval", model], kept | {"tokens": "auto"})
    print_results(call("evaluate", options), as_json, again)
