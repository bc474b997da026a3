"""`gfjax search` and `gfjax sensitivity`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gfjax.cli.calling import call, print_results, warn
from gfjax.cli.options import (
    Bos,
    CalibrationField,
    CalibrationRule,
    CalibrationTokens,
    Context,
    Dtype,
    Export,
    Field,
    MemoryOption,
    Out,
    Overrides,
)
from gfjax.cli.output import JsonFlag

Subject = Annotated[
    str, Argument(metavar="CONFIG|MODEL", help="A config; or with --text, a pretrained model.")
]
Formats = Annotated[
    list[str] | None,
    Option(help="Candidates, as in mxfp8,gf16,fp32. Default: a ladder from 4 to 32 bits."),
]
Text = Annotated[Path | None, Option(help="For a pretrained model: a text file or corpus.")]
Tokens = Annotated[int | None, Option(help="How many of its tokens, at most. Default: 6144.")]
ScanKind = Annotated[
    str,
    Option(
        help="direct: measure every layer in every format. gradient: estimate from one backward "
        "pass. estimate: from the formats' noise."
    ),
]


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
    max_mb: Annotated[
        float | None,
        Option(metavar="SIZE", help="Or a size in MB, within which to find the least damage."),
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
        str | None,
        Option(help="What to minimise: bits (the default), weight-bytes, area or energy."),
    ] = None,
    memory: MemoryOption = None,
    calibration: Annotated[
        Path | None, Option(help="Other text, with which narrow weights are rounded by GPTQ.")
    ] = None,
    calibration_tokens: CalibrationTokens = None,
    calibration_field: CalibrationField = None,
    calibration_dtype: Dtype = None,
    calibration_rule: CalibrationRule = None,
    out: Out = None,
    export: Export = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the cheapest schedule within a budget. Status 1 means that none is."""
    overrides, formats = _sorted_words(overrides, formats)
    results = call("search", locals())
    warn(list(results["arms"])[-1], results["warnings"])
    print_results(results, as_json)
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
    print_results(call("sensitivity", locals()), as_json)
