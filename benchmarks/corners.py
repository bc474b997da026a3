"""Rounding 4096² floats in every kind of format, scale, block, axis and mode: the worst first."""

import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gfjax as gf
from benchmarks.rounding import in_place, values
from benchmarks.timing import Row, race, versus
from benchmarks.training import Trainer

Case = tuple[gf.Quantizer, int]  # with the axis of its blocks
AXES = (0, 1)
MODES = ("nearest_away", "toward_zero", "up", "down", "odd", "stochastic")
BLOCKS = ("tensor", "channel", 16, 32, 48, 64, 128, 256, (16, 16), (128, 128))
SCALE_FORMATS = ("fp32", "bf16", "e8m0", "e4m3")
RANDOM_CASES = 16
_TRAINING = "training steps, codebook65535"


def normal_codebook(count: int) -> gf.Codebook:
    """The quantiles of a normal distribution, so that the data reaches every value."""
    quantiles = jax.scipy.special.ndtri((np.arange(count) + 0.5) / count)
    return gf.Codebook(np.asarray(quantiles)).named(f"codebook{count}")


def formats() -> list[gf.Quantizer]:
    floats = ["bf16", "e4m3", "dlfloat16", gf.Format(8, 3, bias=135, subnormals="flush")]
    integers = ["int8", "int4_full", "uint4"]
    tables = ["posit16", "takum16", "nf4_element", normal_codebook(256), normal_codebook(65535)]
    return [gf.Quantizer(each) for each in (*floats, *integers, *tables)]


def _by_design() -> Iterator[Case]:
    """Each factor varies in turn."""
    for fmt in formats():
        yield fmt, 1
        yield from ((gf.Quantizer(fmt, scale=gf.Scale(32)), axis) for axis in AXES)
    for block, name, axis in itertools.product(BLOCKS, ("int4", "uint4"), AXES):
        if axis or not (block == "tensor" or isinstance(block, tuple)):
            yield gf.Quantizer(name, scale=gf.Scale(block)), axis
    for stored, name, axis in itertools.product(SCALE_FORMATS, ("e2m1", "uint4"), AXES):
        yield gf.Quantizer(name, scale=gf.Scale(32, stored)), axis
    for mode, name in itertools.product(MODES, ("gf16", "posit16", "mxfp4")):
        yield gf.Quantizer(name, rounding=mode), 1
    for (name, stored), axis in itertools.product([("int4", "fp32"), ("e2m1", "e8m0")], AXES):
        yield gf.Quantizer(name, scale=gf.Scale(32, stored, "mse")), axis


def _at_random() -> Iterator[Case]:
    """All factors vary together."""
    rng, factors = np.random.default_rng(0), (formats(), MODES, BLOCKS, SCALE_FORMATS, AXES)
    while True:
        fmt, mode, block, stored, axis = (each[rng.integers(len(each))] for each in factors)
        if stored != "e8m0" or fmt.format.smallest >= 2.0**-95:
            yield gf.Quantizer(fmt, rounding=mode, scale=gf.Scale(block, stored)), axis


def cases() -> list[Case]:
    return list(dict.fromkeys([*_by_design(), *itertools.islice(_at_random(), RANDOM_CASES)]))


def targets(quantizer: gf.Quantizer) -> tuple[float, float]:
    """A must and an aim."""
    if quantizer.scale and quantizer.scale.is_searched:
        return 60, 15
    if isinstance(quantizer.format, gf.Codebook) and quantizer.format.bits == 16:
        return 20, 8
    if quantizer == gf.Quantizer("uint4", scale=gf.Scale(128)):  # the weights of `w4a16`
        return 3.5, 2
    return 4.5, 2


def rounding(quantizer: gf.Quantizer, axis: int) -> Callable[..., Any]:
    return lambda x, key: gf.quantize(x, quantizer, axis=axis, key=key)


def rows(only: Container[str] | None = None) -> Iterator[Row]:
    x, found = values().reshape(4096, -1), []
    limit = in_place(jnp.negative, x)
    for quantizer, axis in cases():
        work = f"round to {quantizer}" + (f", axis {axis}" if quantizer.scale else "")
        if only is None or work in only:
            ours = in_place(rounding(quantizer, axis), x, jax.random.key(0))
            t = race({"ours": ours, "limit": limit}, rounds=21)
            found.append(versus(work, t["ours"], "jnp.negative", t["limit"], *targets(quantizer)))
    yield from sorted(found, key=lambda row: row.median, reverse=True)
    if only is None or _TRAINING in only:
        yield _training()


again = rows


def _training() -> Row:
    posits = gf.decode(np.delete(np.arange(2**16), 2**15), "posit16")  # with the range to train in
    t = race({"ours": Trainer(gf.Codebook(posits)), "gf16": Trainer("gf16")}, rounds=21)
    return versus(_TRAINING, t["ours"], "gf16", t["gf16"], 3, 1.5)
