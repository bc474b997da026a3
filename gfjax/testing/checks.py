"""What `gfjax selftest` asks of a device: hard cases, with its answers and the right ones."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.formats import CATALOGUE, Format, NumberFormat
from gfjax.linalg import matmul
from gfjax.policy import Accumulator, Precision
from gfjax.rounding.bits import divide
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, Scale, as_quantizer
from gfjax.rounding.rounder import WORTH_TWO_KERNELS
from gfjax.testing import reference, sums
from gfjax.testing.vectors import rounding_cases

MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd")
FORMATS = (
    *(CATALOGUE[name] for name in ("gf16", "bf16", "fp16", "tf32", "e4m3", "e5m2", "e2m1")),
    CATALOGUE["dlfloat16"],
    CATALOGUE["float8_e4m3fnuz"],
    Format(6, 9, subnormals="flush"),
    Format(8, 3, bias=147),  # most of its lowest binades are subnormal in float32
)
SCALED: tuple[QuantizerLike, ...] = (
    *("mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8"),
    *(Quantizer("e4m3", scale=Scale(32, "e8m0", rule)) for rule in ("ceil", "even", "rceil")),
)
DIVIDED: tuple[QuantizerLike, ...] = (
    "nvfp4",
    Quantizer("e2m1", scale=Scale(16, "ue5m3")),
    Quantizer("e4m3", scale="tensor"),
    Quantizer("e5m2", scale="channel"),
    Quantizer("int8", scale="channel"),
)
ACCUMULATORS = (
    Accumulator("gf16"),
    Accumulator("gf16", product="gf16"),
    Accumulator("fp32"),
    Accumulator("bf16", chunk=5, inner="fp16"),
    Accumulator(Quantizer("e7m12", rounding="toward_zero"), chunk=8),
    Accumulator(Quantizer("fp16", rounding="down"), product=Quantizer("bf16", rounding="odd")),
)
_COUNT = 1024  # one length for every format, so that they share their compilations


class Case(NamedTuple):
    """Float32 answers. Each of the inputs has their shape, or that and one more axis."""

    name: str
    inputs: Mapping[str, np.ndarray]
    actual: np.ndarray | np.floating | jax.Array
    expected: np.ndarray
    tolerance: float = 0.0  # only a rate has one


def hard_inputs(format: NumberFormat) -> np.ndarray:
    """Ties, both ends of the range and the specials, each with its neighbours; then any bits."""
    groups = rounding_cases(format, 0, seed=0)
    x = np.array([x for cases in groups.values() for (x,) in cases], np.float32)
    rng = np.random.default_rng(0)
    sizes = 2.0 ** rng.uniform(np.log2(format.smallest) - 2, np.log2(format.largest), 400)
    anything = rng.integers(0, 2**32, _COUNT, np.uint32)
    anything[:2] = 0x7F800001, 0x7FFFFFFF  # the NaNs that a careless carry turns into numbers
    spread = (sizes * rng.choice([-1, 1], len(sizes))).astype(np.float32)
    return np.concatenate([x, spread, anything.view(np.float32)])[:_COUNT]


def _both_ways(
    quantizers: Sequence[Quantizer], arrays: Sequence[np.ndarray], key: jax.Array | None = None
) -> list[dict[str, np.ndarray]]:
    """Eagerly a format is data. Under `jit` it is a constant, which the compiler may fold."""

    def each(arrays: Sequence[np.ndarray], key: jax.Array | None) -> list[jax.Array]:
        return [quantize(x, q, key=key) for x, q in zip(arrays, quantizers, strict=True)]

    pairs = zip(each(arrays, key), jax.jit(each)(arrays, key), strict=True)
    return [{"eager": np.asarray(eager), "jit": np.asarray(jitted)} for eager, jitted in pairs]


def rounding(formats: Sequence[Format] = FORMATS, modes: Sequence[str] = MODES) -> Iterator[Case]:
    arrays = [hard_inputs(format) for format in formats]
    options = [(mode, None) for mode in modes] + [(modes[0], "saturate")]
    for mode, overflow in options:
        quantizers = [Quantizer(format, rounding=mode, overflow=overflow) for format in formats]
        for q, x, ways in zip(quantizers, arrays, _both_ways(quantizers, arrays), strict=True):
            expected = reference.each_exact(x, q)
            for way, actual in ways.items():
                yield Case(f"{q}, {way}", {"x": x}, actual, expected)


def narrow_inputs() -> Iterator[Case]:
    """Every 16-bit value must arrive as it is, though the device is the one to widen it."""
    for dtype in (jnp.bfloat16, jnp.float16):
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = x.astype(np.float32)
        yield Case(f"{x.dtype} input", {"x": wide}, quantize(x, "fp32"), wide)


def stochastic(formats: Sequence[Format] = FORMATS) -> Iterator[Case]:
    key, draws = jax.random.key(0), 2**16
    seed = np.asarray(jax.random.bits(key, (2,), jnp.uint32))
    quantizers = [Quantizer(format, rounding="stochastic") for format in formats]
    arrays = [hard_inputs(format) for format in formats]
    for q, x, ways in zip(quantizers, arrays, _both_ways(quantizers, arrays, key), strict=True):
        format = q.format.as_float
        inner, outer = reference.neighbours(x, format)
        inside = (np.abs(x) >= format.smallest) & (np.abs(x) <= format.largest)
        drawn = reference.stochastic_exact(np.where(inside, x, np.float32(1)), format, seed)
        for way, actual in ways.items():
            either = np.where(reference.differ(actual, outer), inner, outer)
            yield Case(f"{q}, {way}", {"x": x}, actual, np.where(inside, drawn, either))
        # A quarter of a step above 1, and above zero where the format has subnormal numbers.
        subnormal = format.smallest / 4 if format.subnormals == "gradual" else 0
        for value in filter(None, np.array([1 + format.eps / 4, subnormal], np.float32)):
            rounded = np.asarray(quantize(np.full(draws, value), q, key=key))
            rate, sigma = np.mean(rounded > value, dtype=np.float32), (3 / 16 / draws) ** 0.5
            yield Case(f"{q}, share that goes up", {"x": value}, rate, np.array(0.25), 5 * sigma)


def division() -> Iterator[Case]:
    """As scales divide. Half the quotients lie so near a tie that only a true division is right."""
    rng, count = np.random.default_rng(0), 2**14
    x, y = rng.integers(2**23, 2**24, (2, count))
    y |= 1
    for i, divisor in enumerate(y[: count // 2].tolist()):
        x[i] = (-1) ** i * pow(2, -25, divisor) % divisor  # x / y is 1 / y from a multiple of 2^-25
    x, y = ((each * 2.0 ** rng.integers(-60, 20, count)).astype(np.float32) for each in (x, y))
    for name, divisor in (("x / y", y), ("x / one y", y[0])):
        # Float64 has over twice the bits, so that rounding its quotient again does no harm.
        expected = (x.astype(np.float64) / divisor).astype(np.float32)
        inputs = {"x": x, "y": np.broadcast_to(divisor, x.shape)}
        yield Case(name, inputs, jax.jit(divide)(x, divisor), expected)


def _blocks(length: int, lowest: int, highest: int) -> np.ndarray:
    """Rows rich in ties, whose largest values lie on and beside each scale rule's edge."""
    rng, count = np.random.default_rng(0), 64
    edges = np.array([1, 1.25, 1.5, 1.75, 1.875, 1.9375, 1.3], np.float32).view(np.int32)
    x = rng.uniform(-1, 1, (count, length)) * 2.0 ** -rng.integers(0, 10, (count, length))
    x[:, ::2] = np.round(x[:, ::2] * 64) / 64
    x[:, 0] = np.resize(np.concatenate([edges - 1, edges, edges + 1]).view(np.float32), count)
    return (x * 2.0 ** np.linspace(lowest, highest, count).round()[:, None]).astype(np.float32)


def scaling(formats: Sequence[QuantizerLike]) -> Iterator[Case]:
    quantizers, arrays = [as_quantizer(format) for format in formats], []
    for q in quantizers:
        assert q.scale is not None
        length = 32 if isinstance(q.scale.block, str) else q.scale.block[0]
        x = _blocks(length, -8, 8) if q.scale.format else _blocks(length, -140, 126)
        if q.scale.format is None:
            x[1], x[2, 1], x[3, 1] = 0, np.inf, np.nan
        arrays.append(x)
    for q, x, ways in zip(quantizers, arrays, _both_ways(quantizers, arrays), strict=True):
        expected = reference.scaled_exact(x, q)
        inputs = {"x": x, "block's amax": np.broadcast_to(np.abs(x).max(1)[:, None], x.shape)}
        for way, actual in ways.items():
            yield Case(f"{q}, {way}", inputs, actual, expected)
        if q.scale and q.scale.format is None:  # a large array takes another route
            large = functools.partial(np.tile, reps=(WORTH_TWO_KERNELS // x.size, 1))
            inputs = {name: large(each) for name, each in inputs.items()}
            yield Case(f"{q}, large", inputs, quantize(large(x), q), large(expected))


def products() -> Iterator[Case]:
    """Each sum has one term that is not zero, and it is a float32. So no order of sums matters."""
    rng, size = np.random.default_rng(0), 128

    def values(bits: int, *shape: int) -> np.ndarray:
        odd = rng.integers(2 ** (bits - 1), 2**bits, shape) | 1
        return (odd * 2.0 ** (rng.integers(-8, 8, shape) - bits)).astype(np.float32)

    @jax.jit
    def both_passes(x: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(lambda x: matmul(x, w, "fp32"), x)
        return y, *pullback(x)

    for left, right in ((24, 1), (12, 12), (1, 24)):
        x, diagonal = values(left, size, size), values(right, size)
        inputs = {"x": x, "w": np.broadcast_to(diagonal, x.shape)}
        results = both_passes(x, np.diag(diagonal))
        for way, actual in zip(("forward", "backward"), results, strict=True):
            yield Case(f"{left} bits by {right}, {way}", inputs, actual, x * diagonal)


def _few_bits(x: np.ndarray) -> np.ndarray:
    """Each row is cut to between 9 mantissa bits and 2, so that many sums land on a tie."""
    masks = -(2 ** (14 + np.arange(len(x), dtype=np.int32) % 8))
    return (x.view(np.int32) & masks[:, None]).view(np.float32)


def operands(rows: int, terms: int, columns: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Narrow ones take the quick arithmetic, and the others the exact one."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((rows, terms), (terms, columns)))
    x[0], x[1, ::2], x[2] = x[0] * 2.0**-30, -0.0, 0
    narrow_x, narrow_w = (_few_bits(each) for each in (x, w))
    # In GF16 this sum lies just past a tie, and on it if the product is added in float32.
    narrow_x[5], narrow_x[5, :2], narrow_w[:2, 0] = 0, (1, 545 / 512), (1, 962 / 2**20)
    wide = x.copy()
    wide[2], wide[3, 1], wide[4] = x[4] * 2.0**31, np.inf, x[4] * 2.0**-130
    return {"narrow": (narrow_x / 8, narrow_w / 8), "float32": (wide, w)}


def _terms(x: np.ndarray, w: np.ndarray) -> dict[str, np.ndarray]:
    rows, columns = np.broadcast_arrays(x[:, None], w.T[None])
    return {"row": rows, "column": columns}


def accumulators(chosen: Sequence[Accumulator] = ACCUMULATORS) -> Iterator[Case]:
    for accumulator in chosen:
        product = jax.jit(functools.partial(matmul, precision=Precision(accumulator=accumulator)))
        for kind, (x, w) in operands(12, 23, 10).items():
            expected = sums.matmul_exact(x, w, accumulator)
            yield Case(f"{accumulator}, {kind} operands", _terms(x, w), product(x, w), expected)


def other_sums() -> Iterator[Case]:
    """The adders that are simulated in float64."""
    pairs = (
        ("fp32", Accumulator("exact")),
        ("bf16", Accumulator("gf16", chunk=4, tree=True)),
        *(("bf16", Accumulator(chip)) for chip in ("mi100", "mi200", "mi300")),
    )
    yield from _with_formats(pairs)
    x, w = (np.rint(each * 256).clip(-127, 127) for each in operands(12, 23, 10)["narrow"])
    for total in ("int32", "int12", Quantizer("int12", overflow="wrap")):
        precision = Precision(matmul=Quantizer("int8", scale=1.0), accumulator=total)
        expected = sums.matmul_exact(x, w, total)
        yield Case(f"{total}, int8 operands", _terms(x, w), matmul(x, w, precision), expected)


def aligned_sums() -> Iterator[Case]:
    """gfjax's own aligned adders, with products that are float32s and with ones that are not."""
    pairs = (
        ("bf16", Accumulator("a100", promote=16)),
        ("fp32", Accumulator("gf16", chunk=4, align=12)),
    )
    return _with_formats(pairs)


def _with_formats(pairs: Sequence[tuple[str, Accumulator]]) -> Iterator[Case]:
    for format, accumulator in pairs:
        for kind, pair in operands(12, 23, 10).items():
            x, w = (reference.each_exact(each, Quantizer(format)) for each in pair)
            actual = matmul(x, w, Precision(matmul=format, accumulator=accumulator))
            expected = sums.matmul_exact(x, w, accumulator, format)
            yield Case(f"{accumulator}, {kind} operands", _terms(x, w), actual, expected)
