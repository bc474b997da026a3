"""`gfjax selftest`: describes the default device, runs the checks there, and judges each case."""

import functools
import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.adders.amd import AMD_CHIPS
from gfjax.adders.chips import CHIPS
from gfjax.files import SCHEMA
from gfjax.formats import get_format
from gfjax.rounding.quantizer import Quantizer
from gfjax.testing import checks
from gfjax.testing.checks import hard_inputs
from gfjax.testing.data import random_on_grid
from gfjax.testing.reference import differ, each_exact
from gfjax.testing.sums import dot_exact

DTYPES = (
    *("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"),
)
Check = Callable[[], Iterable[checks.Case]]
Multiply = Callable[[np.ndarray, np.ndarray, str], ArrayLike]  # of x, w and their format
OPERAND_DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
_SIDE = 128  # large enough that a compiler takes the matrix units
_TERMS = 64  # two of the longest chunks, and too few for a library to split the sum

CHECKS: Mapping[str, Check] = {
    "rounding": checks.rounding,
    "stochastic rounding": checks.stochastic,
    "16-bit inputs": checks.narrow_inputs,
    "MX scales": functools.partial(checks.scaling, checks.SCALED),
    "float32 division": checks.division,
    "NVFP4, tensor and channel scales": functools.partial(checks.scaling, checks.DIVIDED),
    "float32 products": checks.products,
    "accumulators": checks.accumulators,
    "aligned sums": checks.aligned_sums,
    "integer, exact, tree and AMD's sums": checks.other_sums,
}


def describe_device(dtypes: Sequence[str] = DTYPES) -> dict[str, Any]:
    (device,) = jnp.zeros(()).devices()
    # An accelerator needs large matrices, or the time is all in the launch.
    side = 256 if device.platform == "cpu" else 4096
    return {
        "jax": jax.__version__,
        "platform": device.platform,
        "kind": device.device_kind,
        "count": jax.device_count(),
        "flushes_subnormals": flushes_subnormals(),
        "matmul_mantissa_bits": mantissa_bits(jnp.matmul),
        "formats": {name: native_format(name, side) for name in dtypes},
    }


def flushes_subnormals(multiply: Callable[..., jax.Array] = jnp.multiply) -> dict[str, bool]:
    x, y = np.array([[2.0**-140, 2.0**-100], [2.0**40, 2.0**-40]], np.float32)
    operands, results = (np.asarray(multiply(x, y)).view(np.int32) == 0).tolist()
    return {"operands": operands, "results": results}


def mantissa_bits(matmul: Callable[..., jax.Array]) -> int:
    """How many of an operand's 23 reach the result: 10 in TF32, and 7 in bfloat16."""
    x = np.resize(1 + 2.0 ** -np.arange(1, 24), (128, 128)).astype(np.float32)
    kept = np.asarray(matmul(x, np.eye(128, dtype=np.float32))) == x
    return int(kept.ravel()[:23].sum())


def native_format(name: str, side: int) -> dict[str, object]:
    """None stands for what the device refuses to do."""
    dtype, quantizer = jnp.dtype(name), Quantizer(name)
    x = hard_inputs(quantizer.format)
    x = x[~np.isnan(x) | (quantizer.format.nan_code is not None)]
    facts: dict[str, object] = dict.fromkeys(("conversions", "conversions_differ", "matmul_speed"))
    try:
        # The host widens, so that the compiler cannot drop the pair of casts.
        actual = np.asarray(jnp.asarray(x).astype(dtype)).astype(np.float32)
        wrong = differ(actual, each_exact(x, quantizer))
        facts |= {"conversions": len(x), "conversions_differ": int(wrong.sum())}
        if wrong.any():
            facts["first_difference"] = {"x": float(x[wrong][0]), "gave": float(actual[wrong][0])}
        if seconds := _matmul_seconds(name, side):
            facts["matmul_speed"] = _matmul_seconds("float32", side) / seconds
    except (RuntimeError, TypeError, ValueError) as refusal:
        facts["refusal"] = first_line(refusal)
    return facts


@functools.cache
def _matmul_seconds(name: str, side: int) -> float:
    """Zero if the product is wrong. Every format holds these operands, and float32 their sums."""
    values = np.random.default_rng(0).integers(-2, 3, (side, side)).astype(np.float32)
    x = jnp.asarray(values.astype(jnp.dtype(name)))
    precision = "highest" if name == "float32" else None
    product = jax.jit(lambda x: jnp.dot(x, x.T, precision=precision, preferred_element_type="f4"))
    if not np.array_equal(np.asarray(product(x))[0], values @ values[0]):
        return 0.0
    return statistics.median(timeit.repeat(lambda: product(x).block_until_ready(), number=1))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def selftest(progress: Callable[[str], None] = lambda name: None) -> dict[str, Any]:
    progress("the device")
    device = describe_device()
    outcomes = {}
    for name, check in CHECKS.items():
        progress(name)
        if not (check is checks.other_sums and device["platform"] == "tpu"):  # which refuses them
            outcomes[name] = judge(check)
    report = {
        "schema": SCHEMA,
        "passed": all(outcome["passed"] for outcome in outcomes.values()),
        "device": device,
        "checks": outcomes,
        "tensor_cores": None,
    }
    if device["platform"] == "gpu":
        progress("the tensor cores")
        report["tensor_cores"] = name_adders()
    return report


def on_device(x: np.ndarray, w: np.ndarray, format: str) -> jax.Array:
    """The device's own low-precision matmul, with float32 results."""
    left, right = (jnp.asarray(each.astype(jnp.dtype(OPERAND_DTYPES[format]))) for each in (x, w))
    # HIGH is TF32. For FP8, the default lets the unit keep its own total for the whole sum.
    precision = lax.Precision.HIGH if format == "tf32" else lax.Precision.DEFAULT
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.cache
def telling_operands(format: str) -> tuple[np.ndarray, np.ndarray]:
    """Matrices whose product's diagonal changes with the chunk, the alignment and the total.

    Their terms spread over many binades, so that most are cut, and a cut depends on which other
    terms share the chunk. Half of the sums have one sign, so that the total soon leads.
    """
    elements = get_format(format)
    x, w = (random_on_grid((_SIDE, _TERMS), format, scale=1, seed=seed) for seed in (0, 1))
    reach = min(elements.as_float.max_exponent - 1, 10)
    steps = np.random.PCG64(0).random_raw((2, _SIDE, _TERMS)) % np.uint64(reach + 1)
    x, w = ((each * 2.0**step).astype(np.float32) for each, step in zip((x, w), steps, strict=True))
    x[::2], w[::2] = np.abs(x[::2]), np.abs(w[::2])
    return x, w.T


@functools.cache
def _diagonal(format: str, chip: str, taken_as: str) -> np.ndarray:
    x, w = telling_operands(format)
    pairs = zip(x.tolist(), w.T.tolist(), strict=True)
    return np.array([dot_exact(a, b, chip, formats=taken_as) for a, b in pairs], np.float32)


def matching_adders(format: str, multiply: Multiply = on_device) -> list[str]:
    """The chips whose results for these operands are all the device's, bit for bit.

    A compiler may widen FP8 operands to 16 bits, and the name then says so.
    """
    actual = np.diagonal(np.asarray(multiply(*telling_operands(format), format)))
    for taken_as in (format, "fp16") if get_format(format).bits == 8 else (format,):
        chips = [row.chip for row in (*CHIPS, *AMD_CHIPS) if taken_as in row.operands]
        if found := [c for c in chips if not differ(actual, _diagonal(format, c, taken_as)).any()]:
            return [chip if taken_as == format else f"{chip} in {taken_as}" for chip in found]
    return []


def name_adders(multiply: Multiply = on_device) -> dict[str, dict[str, Any]]:
    """For each kind of operand, the chips that add as this device does. None need match."""
    found: dict[str, dict[str, Any]] = {}
    for format in OPERAND_DTYPES:
        try:
            found[format] = {"matches": matching_adders(format, multiply), "error": None}
        except (RuntimeError, TypeError, ValueError) as refusal:
            found[format] = {"matches": [], "error": first_line(refusal)}
    return found


def judge(check: Check) -> dict[str, Any]:
    """A check that the device cannot run has failed, and leaves the others to go on."""
    outcome: dict[str, Any] = {"values": 0, "wrong": 0, "first_wrong": None, "error": None}
    try:
        with np.errstate(invalid="ignore"):  # the cases hold signalling NaNs
            for case in check():
                actual = np.asarray(case.actual)
                if case.tolerance:
                    wrong = ~(np.abs(actual - case.expected) <= case.tolerance)
                else:
                    wrong = differ(actual, case.expected)
                if wrong.any() and not outcome["wrong"]:
                    outcome["first_wrong"] = _describe(case, tuple(np.argwhere(wrong)[0].tolist()))
                outcome["values"] += wrong.size
                outcome["wrong"] += int(wrong.sum())
    except Exception as error:  # each compiler has error types of its own
        outcome["error"] = first_line(error)
    return {"passed": not (outcome["wrong"] or outcome["error"]), **outcome}


def _describe(case: checks.Case, index: tuple[int, ...]) -> dict[str, object]:
    def show(array: object) -> str:
        values = np.atleast_1d(np.asarray(array, np.float32)[index])
        pairs = zip(values, values.view(np.uint32), strict=True)
        return " ".join(f"{value!s} (0x{bits:08X})" for value, bits in pairs)

    return {
        "case": case.name,
        "index": list(index),
        "inputs": {name: show(array) for name, array in case.inputs.items()},
        "actual": show(case.actual),
        "expected": show(case.expected),
    }
