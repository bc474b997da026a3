"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
Field = Annotated[str | None, Option(help="Its column, in JSON Lines or Parquet. Default: text.")]
Context = Annotated[int | None, Option(help="Tokens in a window. Default: 256.")]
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
CalibrationRule = Annotated[
    str | None,
    Option(
        metavar="max|mse|PERCENTILE",
        help="What the largest value of a `scale: calibrated` format stands for. Default: max.",
    ),
]
MemoryOption = Annotated[
    str | None, Option(help="The constants behind energy, as in '{dram: 80, batch: 1}'.")
]
Out = Annotated[Path | None, Option(help="Where to write. Default: in runs/.")]
