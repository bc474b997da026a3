"""The carrier rule against every value of each format, and the flag lowered for each device."""

import itertools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import gfjax as gf
from gfjax.policy.carriers import carrier_of, holds
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from tests.support import FORMATS, assert_same_bits, matmul_types, normal

X, W = normal(0, 32, 32), normal(1, 32, 32)
Q = gf.Quantizer


def magnitudes(fmt):
    """Every positive value, from the definition of a code. Of a long mantissa, both ends."""
    fmt = fmt.as_float
    mantissas = np.arange(2 ** min(fmt.man_bits, 12))
    mantissas = np.union1d(mantissas, 2**fmt.man_bits - 1 - mantissas)
    fields = np.arange(2**fmt.exp_bits)[:, None]
    codes = (fields << fmt.man_bits) + mantissas
    is_normal = (fields > 0) | (fmt.subnormals == "none")
    exponents = np.where(is_normal, fields, 1) - fmt.bias - fmt.man_bits
    values = np.ldexp(np.float64(mantissas + (is_normal << fmt.man_bits)), exponents)
    return values[(codes >= fmt.smallest_code) & (codes <= fmt.largest_code)]


def survivors(values):
    """The carriers that all these come through, by the types' own conversions."""
    values = values[(values >= 2.0**-126) & (values < 2.0**128)]
    conversions = {
        "bf16": lambda x: x.astype(ml_dtypes.bfloat16),
        "fp16": lambda x: x.astype(np.float16),
        "tf32": lambda x: (x.view(np.int32) >> 13 << 13).view(np.float32),
    }

    def survive(convert, x):
        with np.errstate(over="ignore"):
            return (convert(x.astype(np.float32)).astype(np.float64) == x).all()

    parts = values[-9:], values  # a few first, since NumPy is slow to overflow
    return {name for name, f in conversions.items() if all(survive(f, x) for x in parts)}


def holders(quantizer):
    return {name for name in ("bf16", "fp16", "tf32") if holds(name, quantizer)}


def layouts():
    options = itertools.product(
        range(2, 9), (0, 1, 3, 7, 8, 9, 10, 11), (-1, 0, 1, 2, 9), ("gradual", "flush", "none")
    )
    for (e, m, shift, subnormals), specials in itertools.product(
        options, ("ieee", "nan", "finite")
    ):
        try:
            bias = 2 ** (e - 1) - 1 + shift
            yield gf.Format(e, m, bias=bias, subnormals=subnormals, specials=specials)
        except gf.GfjaxError:
            assert e == 8


def test_a_carrier_holds_a_format_exactly_when_every_value_comes_through_it():
    formats = [*layouts(), *map(gf.get_format, ("int4", "int9", "int10", "int12", "int13"))]
    formats += [fmt for fmt in FORMATS if fmt.largest > 2.0**-100]
    assert len(formats) > 2000
    assert [fmt for fmt in formats if holders(Q(fmt)) != survivors(magnitudes(fmt))] == []


@pytest.mark.parametrize("scale", ["e8m0", "e8m2", "bf16", "tf32", "fp32"])
def test_the_same_for_every_element_times_every_scale(scale):
    stored = gf.Scale(32, scale)
    factors = 2.0 ** np.arange(-127, 128)
    if stored.format:
        significands = np.unique(np.frexp(magnitudes(stored.format))[0])[-256:]
        factors = np.outer(significands, 2.0 ** np.array([-100, 0, 100])).ravel()
    for name in ("e5m0", "e2m1", "e5m2", "e4m3", "int4", "int8", "gf12", "gf14", "fp16", "e4m11"):
        products = np.outer(np.unique(np.frexp(magnitudes(gf.get_format(name)))[0]), factors)
        assert holders(Q(name, scale=stored)) == survivors(products.ravel()), name


@pytest.mark.parametrize("name", ["mxfp8", "mxint8", "mxgf12", "nvfp4"])
def test_the_rule_agrees_with_what_quantize_gives(name):
    x = X * np.float32(2) ** np.linspace(-100, 100, 32, dtype=np.float32)[:, None]
    assert holders(Q(name)) == survivors(np.abs(np.float64(gf.quantize(x, name))))


def test_the_narrowest_that_holds_both_operands_is_chosen():
    expected = {
        ("gf16", "gf16"): "tf32",
        ("mxfp8", "mxfp4"): "bf16",
        ("e4m3", "e5m2"): "bf16",
        ("e4m3", "fp16"): "fp16",
        ("bf16", "fp16"): "tf32",
        ("mxfp8", "fp16"): "tf32",
        ("gf20", "bf16"): None,
    }
    assert {pair: carrier_of(*map(Q, pair)) for pair in expected} == expected
    assert carrier_of(Q("bf16"), None) is None


def three_matmuls(precision):
    def run(x, w):
        y, pullback = jax.vjp(lambda x, w: gf.matmul(x, w, precision), x, w)
        return y, *pullback(x)

    return jax.jit(run)


def fast(**roles):
    return gf.Precision(**roles, tensor_cores=True)


@pytest.mark.parametrize(
    ("precision", "on_cuda"),
    [
        (fast(matmul="gf16"), "tf32 tf32 tf32"),
        (fast(matmul="mxfp8"), "bf16 bf16 bf16"),
        (fast(compute="fp16"), "fp16 fp16 fp16"),
        (fast(activations="e4m3", weights="fp16", gradients="bf16"), "fp16 bf16 tf32"),
        (fast(activations="bf16", weights="bf16"), "bf16 fp32 fp32"),
        (fast(matmul="gf20"), "fp32 fp32 fp32"),
        (fast(matmul="nvfp4"), "fp32 fp32 fp32"),
        (fast(matmul=Q("e4m3", scale="tensor")), "fp32 fp32 fp32"),
        (gf.Precision(matmul="bf16"), "fp32 fp32 fp32"),
        (fast(matmul="bf16", accumulator="gf16"), ""),
    ],
    ids=str,
)
def test_each_matmul_lowers_to_its_carrier(precision, on_cuda):
    """In the order: forward, the weight's gradient, the input's."""
    traced = three_matmuls(precision).trace(X, W)
    assert matmul_types(traced, "cuda") == on_cuda.split()
    assert matmul_types(traced, "tpu") == re.sub("fp16|tf32", "fp32", on_cuda).split()
    assert matmul_types(traced, "cpu") == ["fp32"] * len(on_cuda.split())


def test_a_tangent_and_float64_are_in_no_format_and_so_in_no_carrier():
    def product(x):
        return gf.matmul(x, W, fast(matmul="bf16"))

    traced = jax.jit(lambda x: jax.jvp(product, (x,), (x,))).trace(X)
    assert sorted(matmul_types(traced, "cuda")) == ["bf16", "fp32"]
    with jax.enable_x64():
        assert matmul_types(jax.jit(product).trace(jnp.float64(X)), "cuda") == ["fp64"]


def network(params, x):
    x = jax.lax.conv(x.reshape(2, 2, 16, 16), params["conv"], (1, 1), "SAME").reshape(32, 32)
    x = jax.lax.scan(lambda x, w: (x @ w / 8, None), x, params["blocks"])[0]
    return (x @ x.T).sum()


PARAMS = {"conv": normal(2, 2, 2, 3, 3), "blocks": np.stack([W, W.T])}


def test_simulate_carries_convolutions_attention_and_each_scanned_layer_and_a_cpu_keeps_its_bits():
    rules = gf.Rule("blocks.1", "gf16"), gf.Rule("matmul1", gf.Precision(activations="fp16"))
    flagged, plain = (
        jax.jit(jax.grad(gf.simulate(network, gf.Policy(precision, *rules))))
        for precision in (fast(matmul="bf16"), gf.Precision(matmul="bf16"))
    )
    found = matmul_types(flagged.trace(PARAMS, X), "cuda")
    # The gradient needs neither the last product itself nor the input's gradient.
    conv, scanned, last = ["bf16"] * 2, ["bf16", "tf32"] * 3, ["tf32"] * 2
    assert sorted(found) == sorted(conv + scanned + last)
    assert set(matmul_types(plain.trace(PARAMS, X), "cuda")) == {"fp32"}
    jax.tree.map(assert_same_bits, flagged(PARAMS, X), plain(PARAMS, X))


@pytest.mark.parametrize("fmt", ["gf16", "mxfp8"])
def test_on_a_cpu_the_program_is_the_same(fmt):
    flagged, plain = (three_matmuls(gf.Precision(matmul=fmt, tensor_cores=f)) for f in (True, None))
    jax.tree.map(assert_same_bits, flagged(X, W), plain(X, W))


def test_rules_set_and_clear_the_flag_and_yaml_keeps_it():
    given = [{"format": "gf16", "tensor_cores": True}, {"layers": "a", "matmul": "bf16"}]
    policy = Syntax().policy([*given, {"layers": "b", "tensor_cores": False}])
    assert [policy.precision(layer).tensor_cores for layer in "ab"] == [True, False]
    assert str(policy.precision("c")) == "gf16, tensor_cores=true"
    assert Syntax().policy(policy_as_data(policy)) == policy
    for wrong in ("yes", 1, None):
        with pytest.raises(gf.GfjaxError, match="true or false"):
            Syntax().policy({"matmul": "gf16", "tensor_cores": wrong})
    with pytest.raises(gf.GfjaxError, match="matches no layer"):
        gf.plan(network, gf.Rule("cnov", gf.Precision(tensor_cores=True)), PARAMS, X)
