"""`gfjax export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gfjax.cli.calling import call
from gfjax.cli.options import (
    Bos,
    Calibration,
    CalibrationField,
    CalibrationRule,
    CalibrationTokens,
    Context,
    Dtype,
    Revision,
)
from gfjax.cli.output import JsonFlag
from gfjax.files import to_json


def export_weights(
    model: Annotated[
        str, Argument(metavar="MODEL|RUN_FOLDER", help="A pretrained model, or a fine-tune.")
    ],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    policy: Annotated[str | None, Option(help="As for eval. Default: the arm's own.")] = None,
    packed: Annotated[
        bool,
        Option(
            "--packed", help="Write real codes and scales, as compressed-tensors lays them out."
        ),
    ] = False,
    arm: Annotated[str | None, Option(help="For a fine-tune: which arm.")] = None,
    seed: Annotated[int | None, Option(help="Of that arm. Default: the first.")] = None,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = None,
    calibration_field: CalibrationField = None,
    calibration_dtype: Dtype = None,
    calibration_rule: CalibrationRule = None,
    context: Context = None,
    bos: Bos = None,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a Hugging Face folder whose weights are rounded, with the policy beside them."""
    facts = call("export", locals())
    lines = [f"Wrote the weights to {out}", *facts["notes"]]
    print(to_json(facts) if as_json else "\n".join(lines))
