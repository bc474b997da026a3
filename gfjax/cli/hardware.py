"""`gfjax rtl`. What needs JAX is imported late."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gfjax as gf
from gfjax.cli.output import JsonFlag, print_table
from gfjax.errors import located
from gfjax.files import as_path, to_json

if TYPE_CHECKING:
    from gfjax import Precision, Quantizer

_FORMAT_HELP = (
    "Of both operands: a name such as gf16, int8 or mxfp8, or '{exp_bits: 6, man_bits: 9}'."
)
_ADDER_HELP = (
    "A total's format, '{format: fp32, chunk: 16, align: 25}', int32, exact or a chip. "
    "Default: 16 lanes, aligned at 25 bits into fp32, or into int32."
)


def _precision(fmt: str, weights: str | None, accumulator: str | None) -> "Precision":
    from gfjax.hardware.units import as_operand
    from gfjax.policy.policy import Syntax
    from gfjax.policy.yaml import parse_inline

    def operand(flag: str, text: str) -> "Quantizer":
        with located(flag):
            return as_operand(Syntax().quantizer(parse_inline(text)))

    a = operand("--format", fmt)
    b = a if weights is None else operand("--weights", weights)
    with located("--accumulator"):
        adder = None if accumulator is None else Syntax().accumulator(parse_inline(accumulator))
    return gf.Precision(activations=a, weights=b, accumulator=adder)


def rtl(
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    fmt: Annotated[str, typer.Option("--format", help=_FORMAT_HELP)] = "gf16",
    weights: Annotated[str | None, typer.Option(help="The format of b, if it differs.")] = None,
    accumulator: Annotated[str | None, typer.Option(help=_ADDER_HELP)] = None,
    count: Annotated[int, typer.Option(help="Vectors, with the hard cases among them.")] = 3000,
    seed: Annotated[int, typer.Option(help="For the vectors.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write a dot-product unit in Verilog, with a testbench and its vectors, and price it."""
    from gfjax.hardware.bundle import write_unit

    precision, out = _precision(fmt, weights, accumulator), as_path(out)
    unit = write_unit(out, precision, count=count, seed=seed)
    folder = shlex.quote(str(out.absolute() if str(out).startswith("-") else out))
    command = f"cd {folder} && iverilog -o testbench.vvp dot.v testbench.v && vvp testbench.vvp"
    if as_json:
        print(to_json(unit | {"command": command}))
        return
    area, lanes = unit["area"], unit["lanes"]
    print(unit["unit"], end="\n\n")
    rows = [(name, f"{x:,.0f}", f"{x / area:.0%}") for name, x in unit["parts"].items()]
    print_table(("part", "transistors", "share"), rows)
    print(
        f"\nOne multiply-add has an area of {area:,.0f} transistors and an energy of "
        f"{unit['energy']:.3g} pJ. The whole unit has {area * lanes:,.0f} transistors."
    )
    if (priced := gf.hardware.cost(precision).unit) != unit["unit"]:
        print(f"In a model these weights are unpacked, and priced as {priced}.")
    for note in unit["outside"]:
        print(note)
    print(f"\nWrote dot.v, testbench.v and {unit['vectors']['dot']:,} vectors. To check them:")
    print(f"  {command}")
