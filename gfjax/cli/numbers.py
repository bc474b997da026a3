"""`gfjax formats`, `chips`, `round`, `compare` and `vectors`. What needs JAX is imported late."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gfjax as gf
from gfjax.cli.output import JsonFlag, print_table
from gfjax.errors import GfjaxError
from gfjax.files import read_array, to_json

if TYPE_CHECKING:
    from gfjax import Quantizer

_FORMAT_HELP = "A name such as gf16 or e7m8, or '{exp_bits: 6, man_bits: 9, bias: 35}'."


def _quantizer(text: str) -> "Quantizer":
    from gfjax.policy.policy import Syntax
    from gfjax.policy.yaml import parse_inline

    return Syntax().quantizer(parse_inline(text))


def _finite(value: float, pattern: str) -> str:
    return format(value, pattern) if math.isfinite(value) else "–"


def _describe(quantizer: "Quantizer") -> dict[str, Any]:
    from gfjax.formats.integer import Integer

    fmt, scale = quantizer.format, quantizer.scale
    in_blocks = scale and scale.block != "tensor"
    facts = {
        "name": str(quantizer) if scale else fmt.name,
        **fmt.layout,
        "bits": quantizer.bits_per_element(2**62) if in_blocks else fmt.bits,
        "scale": scale and str(scale),
        "smallest": fmt.smallest,
        "largest": fmt.largest,
        "digits": math.log2(2 / fmt.eps) * math.log10(2),
    }
    if not isinstance(fmt, gf.Format):
        kind = "integer" if isinstance(fmt, Integer) else type(fmt).__name__.lower()
        no_fields = dict.fromkeys(("exp_bits", "man_bits", "bias"))
        return facts | no_fields | {"specials": kind, "ratio": math.nan, "golden_pct": math.nan}
    return facts | {
        "smallest_normal": fmt.smallest_normal,
        "eps": fmt.eps,
        "ratio": fmt.exp_bits / fmt.man_bits if fmt.man_bits else math.inf,
        "phi_distance": gf.phi_distance(fmt.exp_bits, fmt.man_bits),
        "golden_pct": gf.golden_pct(fmt.exp_bits, fmt.man_bits),
    }


def formats(
    names: Annotated[list[str] | None, typer.Argument(help="Default: the catalogue.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List number formats: bits, range, precision, e/m ratio and golden percentage.

    A scaled format's bits include its scales. Its other figures are those of its elements.
    """
    from gfjax.formats.catalogue import SCALED, UNSCALED

    listed = [name for name in (*UNSCALED, *SCALED) if not name.endswith("_element")]
    every = map(gf.Quantizer, listed)
    found = list(map(_describe, map(_quantizer, names) if names else every))
    if as_json:
        print(to_json({"schema": 1, "formats": {each["name"]: each for each in found}}))
        return
    columns = ("format", "bits", "e", "m", "bias", "smallest", "largest", "digits", "e/m")
    plain = ("name", "bits", "exp_bits", "man_bits", "bias")
    rows = [
        (
            *("–" if each[key] is None else str(each[key]) for key in plain),
            f"{each['smallest']:.3g}",
            format(each["largest"], ".6g" if each["largest"] < 1e6 else ".3g"),
            f"{each['digits']:.1f}",
            _finite(each["ratio"], ".3f"),
            _finite(each["golden_pct"], ".1f"),
            each["specials"],
            each["scale"] or "",
        )
        for each in found
    ]
    print_table((*columns, "golden %", "specials", "scale"), rows, left=(0, 10, 11))


def chips(as_json: JsonFlag = False) -> None:
    """List the tensor cores that `accumulator` can name, and how each one adds."""
    from gfjax.adders.amd import AMD_CHIPS
    from gfjax.adders.chips import ALIASES, CHIPS

    every = (*CHIPS, *AMD_CHIPS)
    if as_json:
        print(to_json({"schema": 1, "chips": [row._asdict() for row in every], "aliases": ALIASES}))
        return
    rows = [
        (
            row.chip,
            ", ".join(row.operands) + (" (also MX)" if row.mx else ""),
            *(str(number or "–") for number in (row.chunk, row.align, row.lowest)),
            row.total,
            row.evidence,
            row.method,
        )
        for row in every
    ]
    columns = ("chip", "operands", "chunk", "align", "lowest exponent", "total", "evidence", "sum")
    print_table(columns, rows, left=(0, 1, 5, 6, 7))
    others = ", ".join(f"{alias} is {chip}" for alias, chip in ALIASES.items())
    print("\nNVIDIA's totals are rounded toward zero, and AMD's to nearest.")
    print(f"We have no measurements of AMD's. Other names: {others}.")


def round_values(
    values: Annotated[list[str], typer.Argument(help="Such as 3.14, -1e-20, 1/3, 0x1.8p3 or pi.")],
    fmt: Annotated[str, typer.Option("--format", help=_FORMAT_HELP)] = "gf16",
    rounding: Annotated[str | None, typer.Option(help="Default: to nearest.")] = None,
    overflow: Annotated[str | None, typer.Option(help="nonfinite or saturate.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how values round: their bits, their neighbours and the error."""
    from gfjax.analysis.explain import explain_rounding, parse_number

    quantizer = gf.Quantizer(_quantizer(fmt), rounding=rounding, overflow=overflow)
    for text in values:
        if text.startswith("--"):
            raise GfjaxError(f"no such option: {text}; see `gfjax round --help`")
    found: list[dict[str, Any]] = [
        {"input": text} | explain_rounding(parse_number(text), quantizer) for text in values
    ]
    if as_json:
        print(to_json({"schema": 1, "format": str(quantizer), "values": found}))
        return
    for i, each in enumerate(found):
        if i:
            print()
        print(f"{each['input']} in {quantizer}")
        points = {"rounded": each, "below": each["below"], "above": each["above"]}
        rows = [(name, repr(p["value"]), p["hex"], p["fields"]) for name, p in points.items() if p]
        print_table(("", "value", "hex", "sign exponent mantissa"), rows, left=(0, 3))
        if math.isfinite(each["error"]):
            print(f"error {each['error']:+.6g}, relative {each['rel_error']:.6g}")


def compare(
    reference: Annotated[Path, typer.Argument(help="A .npy file with the right values.")],
    actual: Annotated[Path, typer.Argument(help="A .npy file of the same shape.")],
    threshold: Annotated[float, typer.Option(help="Relative errors above it are listed.")] = 0.01,
    fmt: Annotated[str | None, typer.Option("--format", help="Also count its ulps.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two arrays, and show the values around the worst pair."""
    arrays = read_array(reference), read_array(actual)
    try:
        result = gf.compare(*arrays, threshold=threshold, format=fmt and _quantizer(fmt))
    except (TypeError, GfjaxError) as error:
        raise GfjaxError(f"{reference} against {actual}: {error}") from None
    print(to_json({"schema": 1, **dataclasses.asdict(result)}) if as_json else result)


def vectors(
    op: Annotated[
        str, typer.Option(help="round: from float32. mac: a · b + c. dot: a chunk's sum.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    fmt: Annotated[str, typer.Option("--format", help=_FORMAT_HELP)] = "gf16",
    accumulator: Annotated[
        str | None,
        typer.Option(help="c's format, '{format: gf20, product: gf16}', int32, exact or a chip."),
    ] = None,
    rounding: Annotated[str | None, typer.Option(help="Of the result. Default: nearest.")] = None,
    overflow: Annotated[str | None, typer.Option(help="nonfinite or saturate.")] = None,
    count: Annotated[int, typer.Option(help="Random cases, after the directed ones.")] = 1000,
    seed: Annotated[int, typer.Option(help="For the random cases.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write hex test vectors that Verilog's $readmemh reads, with the exact answers."""
    from gfjax.policy.policy import Syntax
    from gfjax.policy.yaml import parse_inline
    from gfjax.testing.vectors import write_vectors

    quantizer = _quantizer(fmt)
    adder = Syntax().accumulator(parse_inline(accumulator)) if accumulator else None
    result = gf.Quantizer(
        adder.format if adder else quantizer, rounding=rounding, overflow=overflow
    )
    if adder and adder.name and (rounding or overflow):
        raise GfjaxError(f"{adder.name} has its own rounding; leave out --rounding and --overflow")
    if adder and not adder.name:
        adder = gf.Accumulator(result, **adder.options)
    manifest = write_vectors(out, op, quantizer if adder else result, adder, count=count, seed=seed)
    if as_json:
        print(to_json(manifest))
        return
    rows = [
        (name, str(start), str(end - start)) for name, (start, end) in manifest["groups"].items()
    ]
    print_table(("cases", "from index", "count"), rows)
    what = f"cases of {manifest['terms']} terms to" if "terms" in manifest else "lines to each of"
    print(f"\nWrote {manifest['count']} {what} {', '.join(manifest['files'])} in {out}")
