"""The rival formats, and the search for each one's cheapest adequate adder."""

from collections.abc import Callable, Mapping

import gfjax as gf

FORMATS = {
    "GF16": gf.Quantizer("gf16"),
    "BF16": gf.Quantizer("bf16"),
    "FP16": gf.Quantizer("fp16"),
    "posit16": gf.Quantizer("posit16"),
    "takum16": gf.Quantizer("takum16"),
    "FP8": gf.Quantizer("e4m3", scale="tensor"),
    "MXFP8": gf.Quantizer("mxfp8"),
    "MXINT8": gf.Quantizer("mxint8"),
    "NVFP4": gf.Quantizer("nvfp4"),
    "INT8": gf.Quantizer("int8", scale="channel"),
}
LAYERS = ("*.attn.qkv", "*.attn.out", "*.mlp.up", "*.mlp.down")
LANES = 16
ADEQUATE = 1.1  # times the error with float32 sums
Units = Mapping[str, gf.Precision]  # by the format's name


def adders_for(name: str) -> list[gf.Accumulator]:
    """From the narrowest."""
    if "INT" in name:
        return [gf.Accumulator(f"int{bits}", chunk=LANES) for bits in (14, 16, 18, 20, 22, 24, 32)]
    promote = LANES if name == "NVFP4" else None
    return [
        gf.Accumulator(
            gf.Quantizer(f"e8m{min(align, 23)}", rounding="toward_zero"),
            chunk=LANES,
            align=align,
            promote=promote,
        )
        for align in (7, 10, 13, 16, 19, 22, 25)
    ]


def units_for(name: str) -> list[gf.Precision]:
    """From the cheapest, less those that a wider adder matches in area."""
    units = [gf.Precision(matmul=FORMATS[name], accumulator=each) for each in adders_for(name)]
    areas = [gf.hardware.cost(unit).area for unit in units]
    return [unit for i, unit in enumerate(units) if all(areas[i] < x for x in areas[i + 1 :])]


def in_linear_layers(unit: gf.Precision) -> gf.Policy:
    return gf.Policy(*(gf.Rule(layers, unit) for layers in LAYERS))


def cheapest_adequate(errors: Callable[[Units], Mapping[str, float]]) -> tuple[Units, dict]:
    """By bisection, for all the formats at once. It also gives every error that it measured."""
    own = errors({name: gf.Precision(matmul=operands) for name, operands in FORMATS.items()})
    measured = {name: {"float32 sums": error} for name, error in own.items()}
    left = {name: units_for(name) for name in FORMATS}
    best = {}
    while left := {name: units for name, units in left.items() if units}:
        tried = {name: units[len(units) // 2] for name, units in left.items()}
        for name, error in errors(tried).items():
            measured[name][str(tried[name].accumulator)] = error
            middle = len(left[name]) // 2
            if error <= ADEQUATE * own[name]:
                best[name], left[name] = tried[name], left[name][:middle]
            else:
                left[name] = left[name][middle + 1 :]
    return {name: best[name] for name in FORMATS}, measured
