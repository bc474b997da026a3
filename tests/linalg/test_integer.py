"""Integer sums against Python's integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax import runner
from gfjax.testing import dot_exact
from gfjax.testing.sums import matmul_exact
from tests.support import ROOT, assert_same_bits, normal, sweep

A, P, Q = gf.Accumulator, gf.Precision, gf.Quantizer
INT8, CHANNELS = Q("int8", scale=1.0), Q("int8", scale="channel")
X, W, G = normal(0, 9, 40), normal(1, 40, 6), normal(2, 9, 6)


def wrapping(name, **options):
    return A(Q(name, overflow="wrap"), **options)


@pytest.mark.parametrize(
    ("adder", "signs", "expected"),
    [
        (A("int16"), [1, 1, 1, 0], 32767),
        (wrapping("int16"), [1, 1, 1, 0], -17149),
        (A("int16"), [-1, -1, -1, 1], -32768 + 127**2),
        (A("int16", chunk=4), [-1, -1, -1, 1], -2 * 127**2),
    ],
    ids=str,
)
def test_a_total_saturates_or_wraps_after_each_chunk(adder, signs, expected):
    x, w = np.float32(signs) * 127, np.full(4, 127, np.float32)
    assert gf.matmul(x, w, P(matmul=INT8, accumulator=adder)) == expected
    assert dot_exact(x, w, adder) == expected


CASES = [
    ("int8", "int8_full", A("int17", chunk=3), 41),
    ("int8", "int8", A("int32"), 2100),
    ("int8_full", "int8_full", wrapping("int20"), 2100),
    ("int16", "int16", A("int32"), 37),
    ("int16", "int12", A("int28", chunk=20), 70),
    ("int25", "int25", wrapping("int32", chunk=5), 70),
    ("int25", "int25", A("int32", chunk=2), 9),
    ("uint8", "int4", A("int12", chunk=32), 100),
    ("int2", "uint1", A("int2"), 19),
    ("int13", "int12", A("int24"), 19),
]


@pytest.mark.parametrize("case", sweep(range(len(CASES)), quick=slice(2)))
def test_integer_sums_match_the_reference(case):
    left, right, adder, length = CASES[case]
    rng = np.random.default_rng(case)
    formats = [Q(name, scale=1.0) for name in (left, right)]
    precision = P(activations=formats[0], weights=formats[1], accumulator=adder)
    for size in (2.0, 0.3, 0.01):  # the last cannot overflow, and so takes a matmul
        x, w = (
            np.array(gf.quantize(rng.uniform(-size, size, (4, length)) * q.format.largest, q))
            for q in formats
        )
        x[0], w[0], x[1] = np.abs(x[0]), np.abs(w[0]), -0.0
        x[2, 3] = np.nan if size == 0.3 else x[2, 3]
        x, w = np.minimum(x, formats[0].format.largest), np.minimum(w, formats[1].format.largest)
        x, w = x.astype(np.float32), w.T.astype(np.float32)
        assert_same_bits(gf.matmul(x, w, precision), matmul_exact(x, w, adder))


def written_out(x, w, adder, block):
    """Each block's int8 codes have their own sum, which the two scales then multiply."""
    total = np.zeros((len(x), w.shape[1]), np.float32)
    for start in range(0, len(w), block):
        a, b = x[:, start : start + block], w[start : start + block]
        left = np.abs(a).max(1, keepdims=True) / np.float32(127)
        right = np.abs(b).max(0, keepdims=True) / np.float32(127)
        total += matmul_exact(np.rint(a / left), np.rint(b / right), adder) * (left * right)
    return total


def test_scales_apply_after_the_sum_in_both_passes():
    adder = A("int15", chunk=2)
    precision = P(matmul=CHANNELS, accumulator=adder)
    y, back = jax.vjp(lambda x, w: gf.matmul(x, w, precision), X, W)
    dx, dw = back(G)
    assert_same_bits(y, written_out(X, W, adder, 40))
    assert_same_bits(dx, written_out(G, W.T, adder, 6))
    assert_same_bits(dw, written_out(G.T, X, adder, 9).T)
    assert (y != written_out(X, W, "int32", 40)).any()


def test_each_block_has_an_integer_sum_of_its_own():
    adder = wrapping("int15", chunk=4)
    precision = P(matmul=Q("int8", scale=gf.Scale(16)), accumulator=adder)
    assert_same_bits(gf.matmul(X, W, precision), written_out(X, W, adder, 16))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1.0, 2.0**-66, 2.0**62])
def test_mx_blocks_are_summed_exactly_and_then_added_in_float32(size):
    x, w = np.float32(X * size), np.float32(W * size)
    a, b = np.asarray(gf.quantize(x, "mxint8")), np.asarray(gf.quantize(w.T, "mxint8")).T
    first, second = (
        matmul_exact(a[:, :32], b[:32], "exact"),
        matmul_exact(a[:, 32:], b[32:], "exact"),
    )
    with np.errstate(all="ignore"):
        expected = np.float32(0) + first + second
    assert_same_bits(gf.matmul(x, w, P(matmul="mxint8", accumulator="int32")), expected)


def test_zero_points_are_taken_off_first_and_initial_is_added_last():
    codes, w = np.float32([0, 255, 255, 255]), np.float32([127, 127, 127, -1])
    precision = P(activations=Q("uint8", scale=0.5, zero=5), weights=INT8, accumulator="int16")
    found = gf.matmul((codes - 5) / 2, w, precision, initial=0.25)
    assert found == (32767 - 250) / 2 + 0.25


def test_sums_that_are_no_matmul_stay_float32():
    precision = P(matmul=INT8, accumulator="int4")
    total = gf.simulate(lambda w, x: (x @ w).sum(), precision)(jnp.eye(4), jnp.full(4, 100.0))
    assert total == 4 * 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A("int33"), "up to 32"),
        (lambda: A("uint16"), "use intN"),
        (lambda: A("int16", product="bf16"), "has no `product`"),
        (lambda: A("int16", chunk=4, tree=True), "has no `tree`"),
        (lambda: A("int16", chunk=4, align=9), "has no `align`"),
        (lambda: A(Q("int16", rounding="up")), "has no `rounding`"),
        (lambda: A(CHANNELS), "has no `scale`"),
        (lambda: A(Q("gf16", overflow="wrap")), "only an integer `accumulator` wraps"),
        (lambda: gf.quantize(1.0, "int8", overflow="wrap"), "only an integer `accumulator` wraps"),
        (lambda: gf.quantize(1.0, "int32"), "2 to 25 bits"),
        (lambda: Q("int32", scale="channel"), "2 to 25 bits"),
        (lambda: gf.matmul(X, W, P(matmul="e4m3", accumulator="int32")), "not e4m3 × e4m3"),
        (lambda: gf.matmul(X, W, P(matmul="mxint8", accumulator=A("int32", chunk=48))), "chunk=16"),
        (
            lambda: gf.matmul(
                X, W, P(matmul=Q("int25", scale=1), accumulator=A("int32", chunk=64))
            ),
            "the nearest is chunk=31",
        ),
        (lambda: dot_exact([1.5], [1], "int32"), "whole numbers; got 1.5"),
    ],
)
def test_what_an_integer_total_cannot_do_is_refused(make, message):
    with pytest.raises(gf.GfjaxError, match=message):
        make()


def overflowing(x, w, bits):
    """How many sums of whole numbers leave the range at any step."""
    partial = np.cumsum(x[:, :, None] * w, 1)
    return int(((partial < -(2 ** (bits - 1))) | (partial >= 2 ** (bits - 1))).any(1).sum())


def measured(precision, function=lambda w, x: x @ w):
    x, w, g = (np.float32(np.rint(each * 30)) for each in (X[:, :8], W[:8], G))

    def loss(params, x):
        return (function(params["layer"]["kernel"], x) * g).sum()

    return x, w, g, gf.analysis.telemetry(loss, precision)({"layer": {"kernel": w}}, x)


def test_telemetry_counts_the_sums_that_overflow_in_both_passes():
    x, w, g, facts = measured(P(matmul=INT8, accumulator=wrapping("int13")))
    forward, backward = facts["layer"]["accumulator"], facts["layer"]["accumulator.backward"]
    assert (forward["count"], backward["count"]) == (g.size, x.size + w.size)
    assert 0 < forward["overflow"] == overflowing(x, w, 13)
    assert backward["overflow"] == overflowing(g, w.T, 13) + overflowing(x.T, g, 13)
    assert forward["exponents"][127 + 12 :].sum() == forward["overflow"]
    assert np.isnan(forward["sqnr_db"]) and not forward["all_zero"]
    assert "accumulator.backward" in str(facts)


@pytest.mark.slow
def test_telemetry_follows_vmap_and_a_backward_matmuls_own_adder():
    clipped = Q("int6", scale=1.0, gradient="clipped")
    own = P(matmul=INT8, accumulator="int12")
    precision = P(weights=clipped, accumulator="gf16", weight_grad=own)
    x, w, g, facts = measured(precision, jax.vmap(lambda w, x: x @ w, (None, 0)))
    backward = facts["layer"]["accumulator.backward"]
    assert "accumulator" not in facts["layer"] and backward["count"] == w.size
    assert 0 < backward["overflow"] == overflowing(x.T, g, 12)


@pytest.mark.slow
def test_a_ragged_dot_takes_the_adder_and_its_padding_is_not_counted():
    sizes, precision = np.int32([2, 7]), P(matmul=INT8, accumulator="int12")

    def experts(w, x):
        return jax.lax.ragged_dot(x, w, sizes)

    def loss(params, x):
        return experts(params["layer"]["kernel"], x).sum()

    x, w = np.float32(np.rint(X[:, :8] * 30)), np.float32(np.rint(W[:16] * 30)).reshape(2, 8, 6)
    parts = (x[:2], w[0]), (x[2:], w[1])
    expected = np.concatenate([matmul_exact(*part, "int12") for part in parts])
    assert_same_bits(gf.simulate(experts, precision)(w, x), expected)
    facts = gf.analysis.telemetry(loss, precision)({"layer": {"kernel": w}}, x)["layer"]
    assert facts["accumulator"]["overflow"] == sum(overflowing(*part, 12) for part in parts)
    assert facts["accumulator"]["count"] == expected.size
    assert facts["accumulator.backward"]["count"] == x.size + w.size


@pytest.mark.slow
@pytest.mark.parametrize(("operands", "adder"), [(CHANNELS, "int15"), ("e4m3", "h100")], ids=str)
def test_an_evaluations_report_needs_no_format_for_gradients(operands, adder, tmp_path):
    model = ROOT / "tests/promises/schema-1/tiny"
    policy = gf.Policy(
        gf.Rule("*.mlp.*", P(weights=operands, activations=operands, accumulator=adder))
    )
    options = {"text": str(model / "text.txt"), "tokens": 32, "context": 16, "out": tmp_path}
    runner.evaluate(str(model), policies={"own": policy}, ranges=True, **options)
    assert (">accumulator</td>" in (tmp_path / "report.html").read_text()) == (adder == "int15")


@pytest.mark.slow
def test_a_convolution_takes_the_adder():
    x, w = (np.float32(np.rint(each * 30)) for each in (X[:1, None], W.T[:, None, :5]))
    found = gf.simulate(
        lambda w, x: jax.lax.conv(x, w, (1,), "VALID"), P(matmul=INT8, accumulator="int12")
    )(w, x)
    windows = np.lib.stride_tricks.sliding_window_view(x[0, 0], 5)
    assert_same_bits(found[0].T, matmul_exact(windows, w[:, 0].T, "int12"))
