"""Aligned sums against measurements from real chips, and against exact rational arithmetic."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.adders.chips import CHIPS
from gfjax.linalg.lowering import lower
from gfjax.testing import dot_exact, random_on_grid
from gfjax.testing.sums import matmul_exact
from tests.support import (
    DETERMINISTIC,
    FORMATS,
    assert_same_bits,
    equations,
    normal,
    outside_data,
)

A, P, Q = gf.Accumulator, gf.Precision, gf.Quantizer
# Few alignment bits, so that every mistake shows, in a short chunk, which compiles quickly.
COARSE = A(Q("e8m7", rounding="toward_zero"), chunk=4, align=6)
PROMOTED = A(COARSE.format, chunk=4, align=6, promote=8)


def dots(a, b, c, precision):
    return gf.einsum("nk,nk->n", a, b, precision, initial=c)


def dots_exact(a, b, c, accumulator, formats):
    cases = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    return [dot_exact(x, y, accumulator, formats=formats, initial=z) for x, y, z in cases]


def test_chips_give_the_measured_results():
    with np.load(outside_data("tensor_cores.npz")) as data:
        sets = {
            name[:-2]: [data[name[:-1] + x] for x in "abcd"] for name in data if name[-1] == "a"
        }
    assert sum(len(d) for *_, d in sets.values()) == 17_000
    for name, (a, b, c, d) in sets.items():
        chip, fmt = name.split(".")
        precision = P(matmul=fmt, accumulator=chip)
        found = gf.matmul(a[:, None], b[..., None], precision, initial=c[:, None, None])
        assert_same_bits(found.ravel(), d)
        assert_same_bits(d[:100], dots_exact(a[:100], b[:100], c[:100], chip, fmt))
    claimed = {f"{r.chip}.{fmt}" for r in CHIPS for fmt in r.operands if "measured" in r.evidence}
    assert claimed == set(sets)


def hard_operands(rng, fmt, shape):
    """Each row lies around its own size, from the subnormals up, and some hold special values."""
    fmt = gf.get_format(fmt)
    low, high = math.log2(fmt.smallest), math.log2(fmt.largest)
    centres = rng.choice([low, low / 2, 0, 0, high / 2, high], (shape[0], 1))
    exponents = centres + rng.uniform(-1, 1, shape) * rng.choice([1, 4, 16], (shape[0], 1))
    x = 2 ** np.minimum(exponents, high) * rng.choice([-1, 1, 1, 0], shape)
    x[::8] = np.abs(x[::8])
    x = np.array(gf.quantize(x.astype(np.float32), fmt, overflow="saturate"))
    specials = [np.inf, -np.inf] * (fmt.inf_code is not None) + [np.nan] * (
        fmt.nan_code is not None
    )
    for row in range(1, shape[0], 12) if specials else ():
        x[row, rng.integers(shape[1], size=2)] = rng.choice(specials, 2)
    return x


def check_against_the_reference(seed, left, right, accumulator, length):
    rng, rows = np.random.default_rng(seed), 96
    a, b = (hard_operands(rng, fmt, (rows, length)) for fmt in (left, right))
    a[2::6, 1], b[2::6, 1] = -a[2::6, 0], b[2::6, 0]  # cancellation
    b[3::16] = 0
    with np.errstate(all="ignore"):
        c = np.float32(
            np.float64(a[:, 0]) * b[:, 0] * normal(seed, rows) * (rng.random(rows) < 0.7)
        )
    c[4:9] = np.inf, 1e-45, -0.0, -3.4e38, 3e-39
    found = dots(a, b, c, P(activations=left, weights=right, accumulator=accumulator))
    assert_same_bits(found, dots_exact(a, b, c, accumulator, (left, right)), np.arange(rows))


@pytest.mark.parametrize(
    ("left", "right", "accumulator", "length"),
    [
        ("e4m3", "e5m2", A("h100", promote=64), 70),
        ("bf16", "bf16", A("a100"), 11),
        ("gf16", "gf16", A(Q("gf16", rounding="odd"), chunk=3, align=9, promote=6), 13),
        ("fp32", "fp32", A("fp32", chunk=3, align=29), 7),
        ("bf16", "bf16", A("fp32", chunk=3, align=29), 7),
    ],
    ids=str,
)
def test_aligned_sums_match_the_reference(left, right, accumulator, length):
    for seed in range(3):
        check_against_the_reference(seed, left, right, accumulator, length)


@pytest.mark.parametrize("adder", [A("fp32", chunk=5, align=29), A("bf16", chunk=40, align=9)])
def test_a_plain_sum_matches_the_reference(adder):
    x = hard_operands(np.random.default_rng(0), "fp32", (96, 43))
    found = gf.simulate(lambda x: x.sum(1, keepdims=True), P(accumulator=adder))(x)
    assert_same_bits(found, matmul_exact(x, np.ones((43, 1), np.float32), adder))


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (0, *range(2, 120)))]
)
def test_random_adders_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    floats = [fmt for fmt in FORMATS if fmt.signed and not fmt.needs_scale]
    left, right, total = (floats[i] for i in rng.integers(len(floats), size=3))
    total = Q(total if seed % 2 else "fp32", rounding=str(rng.choice(DETERMINISTIC)))
    chunk = int(rng.choice([1, 2, 3, 5] if seed < 60 else [8, 16, 33, 70]))
    promote = chunk * int(rng.integers(3)) or None
    accumulator = A(total, chunk=chunk, align=int(rng.integers(30)), promote=promote)
    check_against_the_reference(seed, left, right, accumulator, int(rng.integers(2, 4 * chunk + 2)))


@pytest.mark.slow
@pytest.mark.parametrize("row", CHIPS, ids=lambda row: f"{row.chip}-{row.operands[0]}")
def test_every_chip_matches_the_reference_on_hard_operands(row):
    for seed in range(4):
        left, right = row.operands[0], row.operands[-1]
        check_against_the_reference(seed, left, right, A(row.chip), 2 * row.chunk + 3)


@pytest.mark.slow
@pytest.mark.parametrize(("chunk", "align"), [(7, 17), (1, 19), (40, 0), (3, 5)])
def test_float_additions_truncate_as_integers_do_at_the_limits_of_their_use(chunk, align):
    """GF16's products are the longest that they take. Float32 operands take the integers."""
    rng, adder = np.random.default_rng(align), A("fp32", chunk=chunk, align=align)
    significands = rng.choice([*range(512, 1024), *[512, 1023] * 200], (2, 256, 2 * chunk))
    x, w = np.float32(significands * 2.0 ** rng.integers(-20, -8, significands.shape))
    x[::2] *= rng.choice([-1, 1, 0], x[::2].shape)
    x[1] = w[1] = 2 - 2.0**-9  # the largest sum
    found = gf.matmul(x, w.T, P(matmul="gf16", accumulator=adder))
    assert_same_bits(found, gf.matmul(x, w.T, P(accumulator=adder)))
    assert_same_bits(found[:2], matmul_exact(x[:2], w.T, adder, "gf16"))


def test_special_values_are_as_the_papers_have_them():
    """Worked by hand, for the kernel and the reference alike."""
    big, inf, tiny = 2.0**127, np.inf, 2.0**-75
    cases = [  # a, b, c, the result
        ([big, big], [big, -big], 1.0, 0.0),  # products do not overflow, and 1 is cut off
        ([big, big], [1, 1], 0.0, inf),  # though the sum is rounded toward zero
        ([-big, -big], [1, 1], 0.0, -inf),
        ([inf, 1], [0, 1], 0.0, np.nan),
        ([inf, 1], [1, 1], -inf, np.nan),
        ([inf, big], [-(2.0**-133), big], 0.0, -inf),
        ([-0.0, 0.0], [1, -1], -0.0, 0.0),
        ([1, 1], [1, -1], -0.0, 0.0),
        ([tiny, 0], [-tiny, 0], 0.0, -0.0),
        ([tiny, tiny], [tiny, tiny], 0.0, 2.0**-149),
        # -2^-157 is below the last bit that is kept at the lowest exponent, 2^(-132 - 24).
        ([tiny, tiny], [2 * tiny, -(2.0**-82)], 0.0, 2.0**-149),
        ([tiny, tiny], [2 * tiny, -(2.0**-81)], 0.0, 0.0),
    ]
    a, b = (np.zeros((96, 11), np.float32) for _ in "ab")
    c, expected = np.zeros((2, 96), np.float32)
    for i, case in enumerate(cases):  # in the last chunk, since a zero total forgets its sign
        a[i, 8:10], b[i, 8:10], c[i], expected[i] = case
    assert_same_bits(dots(a, b, c, P(matmul="bf16", accumulator="a100")), expected)
    assert_same_bits(expected, dots_exact(a, b, c, "a100", "bf16"))


def test_the_widest_sum_does_not_overflow_an_integer():
    """Sixteen products just below 4, and a total just below 2, at 25 bits."""
    top = 2 - 2.0**-10
    a, c = np.full((1000, 1, 16), top, np.float32), np.full((1000, 1, 1), top, np.float32)
    found = gf.matmul(a, a.mT, P(matmul="fp16", accumulator="h100"), initial=c)
    assert (found == 16 * top * top + top).all()


X, W, G = normal(0, 9, 10), normal(1, 10, 6), normal(2, 9, 6)


def passes(precision, x=X, w=W):
    y, back = jax.vjp(lambda x, w: gf.matmul(x, w, precision), x, w)
    return y, *back(G)


def written_out(x, w, accumulator, left, right):
    x, w = np.asarray(gf.quantize(x, left)), np.asarray(gf.quantize(w, right))
    return matmul_exact(x, w, accumulator, (left, right))


def test_each_matmul_takes_the_adder_of_its_own_operands():
    g_and_x = {"gradients": "tf32", "activations": "tf32", "accumulator": "ada"}
    precision = P(matmul="e4m3", gradients="e5m2", accumulator="ada", weight_grad=P(**g_and_x))
    y, dx, dw = passes(precision)
    assert_same_bits(y, written_out(X, W, "ada", "e4m3", "e4m3"))
    assert_same_bits(dx, written_out(G, W.T, "ada", "e5m2", "e4m3"))
    assert_same_bits(dw, written_out(G.T, X, "ada", "tf32", "tf32").T)


@pytest.mark.slow
@pytest.mark.sample
def test_reused_operands_keep_their_formats():
    """They are small enough to be subnormal, which only their format can tell."""
    x, w = X / 64, W / 64
    own = P(gradients="e5m2", accumulator=PROMOTED)
    y, dx, dw = passes(
        P(matmul="e4m3", accumulator=COARSE, backward="reuse", weight_grad=own), x, w
    )
    assert_same_bits(y, written_out(x, w, COARSE, "e4m3", "e4m3"))
    assert_same_bits(dx, written_out(G, w.T, COARSE, "e4m3", "e4m3"))
    assert_same_bits(dw, written_out(G.T, x, PROMOTED, "e5m2", "e4m3").T)
    as_float32 = matmul_exact(*(np.asarray(gf.quantize(v, "e4m3")) for v in (G, w.T)), COARSE)
    assert (dx != as_float32).any()


def scaled(x, block, fmt="e4m3"):
    """The elements, and a float32 scale for each block along the last axis."""
    parts = np.split(x, range(block, x.shape[1], block), 1)
    largest = np.float32(gf.get_format(fmt).largest)
    scales = [np.abs(part).max(1, keepdims=True) / largest for part in parts]
    pairs = zip(parts, scales, strict=True)
    return [(np.asarray(gf.quantize(p / s, fmt, overflow="saturate")), s) for p, s in pairs]


def test_channel_scales_multiply_the_finished_total():
    [(x, left)], [(w, right)] = scaled(X, 10), scaled(W.T, 10)
    expected = matmul_exact(x, w.T, COARSE, "e4m3") * (left * right.T)
    precision = P(matmul=Q("e4m3", scale="channel"), accumulator=COARSE)
    assert_same_bits(gf.matmul(X, W, precision, initial=G), G + expected)


def test_block_scales_multiply_the_total_as_it_is_promoted():
    expected = np.zeros_like(G)
    for (x, left), (w, right) in zip(scaled(X, 8), scaled(W.T, 8), strict=True):
        expected += matmul_exact(x, w.T, COARSE, "e4m3") * (left * right.T)
    precision = P(matmul=Q("e4m3", scale=gf.Scale(8)), accumulator=PROMOTED)
    assert_same_bits(gf.matmul(X, W, precision), expected)


@pytest.mark.slow
def test_a_reused_tensor_scale_is_still_applied_after_the_sum():
    precision = P(matmul=Q("e4m3", scale="tensor"), accumulator=COARSE, backward="reuse")
    [(g, left)], [(w, right)] = (scaled(v.reshape(1, -1), v.size) for v in (G, W))
    expected = matmul_exact(g.reshape(G.shape), w.reshape(W.shape).T, COARSE, "e4m3")
    dx = jax.jit(lambda: passes(precision)[1])()
    assert_same_bits(dx, expected * (left * right))


def test_mx_scales_move_the_exponents_of_normal_and_subnormal_elements():
    """Each block's largest element is 4, so its scale is the power of two that it is given."""
    mx = Q("e2m1", scale=gf.Scale(2, "e8m0"))
    x, w = (np.array(random_on_grid((n, 10), "e2m1", scale=2, seed=n)) for n in (9, 6))
    x[:, ::2] = w[:, 1::2] = 4
    powers = 2.0 ** np.random.default_rng(0).integers(-3, 4, (9, 5)).repeat(2, 1)
    x = np.float32(x * powers)
    x[8, 0] = np.nan
    expected = np.zeros_like(G)
    for i, j in np.ndindex(8, 6):
        for start in range(0, 10, 4):
            total, terms = float(expected[i, j]), range(start, min(start + 4, 10))
            sizes = [(max(abs(x[i, k]), powers[i, k]), max(abs(w[j, k]), 1)) for k in terms]
            exponents = [sum(np.floor(np.log2(pair))) for pair in sizes]
            products = [float(x[i, k] * w[j, k]) for k in terms]
            present = [e for e, p in zip(exponents, products, strict=True) if p]
            step = 2.0 ** float(max(-99, *present, math.frexp(total)[1] - 1 if total else -99) - 3)
            expected[i, j] = sum(math.trunc(p / step) for p in [total, *products]) * step
    expected[8] = np.nan
    adder = A("fp32", chunk=4, align=3)
    assert_same_bits(gf.matmul(x, w.T, P(matmul=mx, accumulator=adder)), expected)


@pytest.mark.parametrize("accumulator", [A("gf16", product="gf16"), A("bf16", chunk=3)], ids=str)
def test_any_accumulator_starts_at_initial_unrounded(accumulator):
    a, b = (np.array(gf.quantize(normal(seed, 64, 5), "e4m3")) for seed in (0, 1))
    a[:8] = 0
    # Beside a tie, where a float32 sum would round twice; too small, and too large, for floats.
    near_ties = np.float32(gf.quantize(normal(2, 64), "e6m10")) + np.float32(2**-22)
    for c in (near_ties, np.float32(normal(2, 64) * 1e-39), np.float32(normal(2, 64) * 1e10)):
        found = dots(a, b, c, P(accumulator=accumulator))
        assert_same_bits(found, dots_exact(a, b, c, accumulator, "fp32"))


def test_initial_broadcasts_maps_and_gets_the_cotangent():
    precision, c = P(matmul="e4m3", accumulator=COARSE), normal(3, 9, 6)

    def rows(x, w, c):
        return jax.vmap(lambda x, c: gf.matmul(x, w, precision, initial=c))(x, c)

    y, (dx, dw, dc) = jax.jit(lambda *a: (rows(*a), jax.vjp(rows, *a)[1](G)))(X, W, c)
    x, w = (np.asarray(gf.quantize(v, "e4m3")) for v in (X, W))
    expected = [dots_exact(x, np.tile(w[:, j], (9, 1)), c[:, j], COARSE, "e4m3") for j in range(6)]
    assert_same_bits(y, np.transpose(expected))
    assert_same_bits(dx, written_out(G, W.T, COARSE, "e4m3", "e4m3"))
    assert_same_bits(dw, written_out(G.T, X, COARSE, "e4m3", "e4m3").T)
    assert_same_bits(dc, G)
    assert_same_bits(gf.matmul(X, W, None, initial=c[0]), c[:1] + gf.matmul(X, W, None))
    assert_same_bits(gf.matmul(X[:, :0], W[:0], precision, initial=c), c)
    with pytest.raises(gf.GfjaxError, match=r"initial has shape \(9,\)"):
        gf.matmul(X, W, precision, initial=c[:, 0])


@pytest.mark.slow
def test_a_stochastic_total_is_unbiased_where_the_terms_are_kept():
    adder = A(Q("e5m2", rounding="stochastic"), chunk=2, align=12)
    x = jnp.full((4096, 16), 0.3125)
    y = gf.matmul(x, jnp.ones(16), P(matmul="e4m3", accumulator=adder), jax.random.key(0))
    assert abs(float(y.mean()) - 5) < 0.05 and len(np.unique(y)) > 2


@pytest.mark.parametrize("fmt", ["e4m3", "fp32"])
def test_a_gpu_loops_over_chunks_and_never_over_terms(fmt):
    precision = P(matmul=fmt, accumulator=A("fp32", chunk=32, align=13, promote=128))
    x = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    traced = jax.jit(lambda x: gf.matmul(x, x, precision)).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.while") == 2 and "custom_call" not in text
    (eqn,) = (e for e in equations(traced.jaxpr) if e.primitive.name == "gfjax_dot")
    body = jax.make_jaxpr(lambda *x: lower(*x, **eqn.params))(*(v.aval for v in eqn.invars))
    assert [e.params["length"] for e in equations(body) if e.primitive.name == "scan"] == [4, 4]
