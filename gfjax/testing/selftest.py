"""`gfjax selftest`: describes the default device, runs the checks there, and judges each case."""

import functools
import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.rounding.quantizer import Quantizer
from gfjax.testing import adders, checks
from gfjax.testing.checks import hard_inputs
from gfjax.testing.reference import differ, each_exact

DTYPES = (
    *("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"),
)
SCHEMA = 1
Check = Callable[[], Iterable[checks.Case]]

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


def name_adders(multiply: adders.Multiply = adders.on_device) -> dict[str, dict[str, Any]]:
    """For each kind of operand, the chips that add as this device does. None need match."""
    found: dict[str, dict[str, Any]] = {}
    for format in adders.FORMATS:
        try:
            found[format] = {"matches": adders.matching_adders(format, multiply), "error": None}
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
