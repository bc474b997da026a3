"""Seeded random units, of every kind that has Verilog."""

import contextlib
import random

import gfjax as gf
from gfjax.hardware.units import as_operand
from tests.support import DETERMINISTIC

Q, A = gf.Quantizer, gf.Accumulator
KINDS = ("aligned", "fused", "aligned", "integer", "aligned", "exact", "blocks", "blocks")
NAMED = ("e4m3", "e5m2", "e2m1", "e3m2", "gf8", "gf12", "gf16", "bf16", "fp16", "dlfloat16")


def _truncating(bits, promote=None):
    total = Q(f"e8m{min(bits, 23)}", rounding="toward_zero")
    return A(total, chunk=16, align=bits, promote=promote)


_ADDERS = {  # those that experiments/silicon chose
    **dict.fromkeys(("gf16", "bf16"), _truncating(16)),
    **dict.fromkeys(("fp16", "posit16", "takum16"), _truncating(19)),
    **dict.fromkeys(("e4m3", "mxfp8"), _truncating(10)),
    "mxint8": A("int18", chunk=16),
    "nvfp4": _truncating(25, promote=16),
    "int8": A("int20", chunk=16),
}
# The units of the manual's two tables.
STANDARD = {name: gf.Precision(matmul=as_operand(name)) for name in _ADDERS}
STUDY = {name: gf.Precision(matmul=as_operand(name), accumulator=x) for name, x in _ADDERS.items()}


def random_float(rng, exp_bits, man_bits):
    while True:
        e, m = rng.randint(*exp_bits), rng.randint(*man_bits)
        with contextlib.suppress(gf.GfjaxError):
            return gf.Format(
                e,
                m,
                bias=2 ** (e - 1) - 1 + rng.choice([0, 0, 1, -3, 9]),
                subnormals=rng.choice(["gradual", "gradual", "flush", "none"]),
                specials=rng.choice(["ieee", "ieee", "nan", "fnuz", "finite"]),
            )


def random_integer(rng):
    name = rng.choice(["int{}", "int{}", "int{}_full", "uint{}"]).format(rng.randint(2, 10))
    return Q(name, scale=1)


def random_posit(rng):
    return f"posit{rng.randint(4, 16)}e{rng.randint(0, 3)}"


def random_operand(rng):
    return rng.choice(
        [
            lambda: Q(rng.choice(NAMED)),
            lambda: Q(random_float(rng, (1, 8), (0, 10))),
            lambda: Q(random_float(rng, (2, 6), (0, 7))),
            lambda: Q(random_posit(rng)),
            lambda: Q(f"takum{rng.randint(8, 16)}"),
            lambda: random_integer(rng),
        ]
    )()


def random_total(rng):
    format = rng.choice(["fp32", "fp32", "fp16", random_posit(rng), *[None] * 3])
    format = format or random_float(rng, (3, 8), (0, 23))
    return Q(format, rounding=rng.choice(DETERMINISTIC), overflow=rng.choice([None, "saturate"]))


def random_blocks(rng, lanes):
    """MX or NVFP4 operands, with any adder that takes them."""
    name = rng.choice(["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "mxint8", "nvfp4", "nvfp4"])
    lanes = max(n for n in (1, 2, 4, 8, 16, 32) if n <= lanes)
    scale = Q(name).scale
    block = lanes * rng.choice([1, 1, 2])
    a = Q(name, scale=gf.Scale(block, scale.format))
    promote = block if scale.format else None
    aligned = A(random_total(rng), chunk=lanes, align=rng.randint(4, 29), promote=promote)
    choices = [aligned, A("fp32", chunk=lanes, align=25, promote=promote)]
    choices += [A("int32", chunk=lanes)] * 3 if name == "mxint8" else []
    choices.append(rng.choice([A("exact", chunk=lanes), A(random_total(rng))]))
    b = rng.choice([a, a, a, Q("e4m3")]) if name != "mxint8" else a
    return a, b, rng.choice(choices)


def random_precision(seed, lanes=(1, 2, 3, 4, 5, 8, 16, 32)):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    chunk = rng.choice(lanes)
    draw = random_integer if kind == "integer" else random_operand
    a = draw(rng)
    b = a if rng.random() < 0.5 else draw(rng)
    if kind == "blocks":
        a, b, adder = random_blocks(rng, chunk)
    elif kind == "integer":
        total = Q(f"int{rng.randint(8, 32)}", overflow=rng.choice(["saturate", "wrap"]))
        adder = A(total, chunk=chunk)
    elif kind == "exact":
        adder = A("exact", chunk=min(chunk, 4))
    elif kind == "fused":
        adder = A(random_total(rng))
    else:
        adder = A(random_total(rng), chunk=chunk, align=rng.randint(0, 29))
    return gf.Precision(activations=a, weights=b, accumulator=adder)


def fitted_precisions():
    """Those that `area` is fitted to. Small ones are quick to synthesise, so they are the most."""
    small = [random_precision(seed, lanes=(1, 2, 3, 4, 6, 8)) for seed in range(1000, 1128)]
    large = [random_precision(seed, lanes=(16, 16, 32)) for seed in range(2000, 2016)]
    wide = [
        gf.Precision(matmul="fp32", accumulator="fp32"),
        gf.Precision(matmul="tf32", accumulator="a100"),
        gf.Precision(matmul="e8m15", accumulator=A("fp32", chunk=2, align=29)),
        gf.Precision(matmul="e2m1", accumulator=A("fp32", chunk=32, align=13)),
        gf.Precision(matmul="e4m3", accumulator=A("exact", chunk=16)),
        gf.Precision(matmul="gf16", accumulator=A("exact", chunk=8)),
        gf.Precision(matmul=Q("int16", scale=1), accumulator=A("int32", chunk=4)),
    ]
    return small + large + wide
