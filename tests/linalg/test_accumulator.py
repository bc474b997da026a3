"""Accumulators against exact rational arithmetic."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.adders import sequential
from gfjax.rounding.bits import multiply_add, to_bits
from gfjax.rounding.rounder import Rounder
from gfjax.testing import checks, dot_exact, random_on_grid
from gfjax.testing.sums import multiply_add_exact
from tests.support import DETERMINISTIC, assert_same_bits, exact, normal, sweep

A = gf.Accumulator


def reference(x, w, accumulator):
    return np.array([[dot_exact(row, column, accumulator) for column in w.T] for row in x])


def product(x, w, accumulator, **options):
    return gf.matmul(x, w, gf.Precision(accumulator=accumulator), **options)


def triples():
    """Anything at all; sums that nearly cancel; the edges of float32; and the specials."""
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, 2**32, (3, 900), np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        a[300:] = random_on_grid(600, "fp32") * 2.0 ** rng.choice([0, -70, -75, 64], 600)
        b[300:] = random_on_grid(600, "fp32", seed=1) * a[300:]
        a[700:], b[700:] = (gf.quantize(x[700:], "e8m5") for x in (a, b))
        c[300:] = (
            -a[300:] * b[300:] * (2.0 ** rng.choice([0, 0, 1, -1, 12, 24, 25, -24, -50, 40], 600))
        )
    specials = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 3.4e38]
    return np.concatenate([[a, b, c], np.float32(list(itertools.product(specials, repeat=3))).T], 1)


@pytest.mark.parametrize("mode", DETERMINISTIC)
def test_one_fused_step_matches_exact_arithmetic_for_any_float32(mode):
    a, b, c = triples()
    unrounded = jax.jit(lambda *x: multiply_add(*map(to_bits, x), downward=mode == "down"))(a, b, c)
    for name in ("fp32", "gf16", "bf16"):
        fmt = gf.Quantizer(name, rounding=mode)
        expected = [
            multiply_add_exact(*map(float, each), fmt) for each in zip(a, b, c, strict=True)
        ]
        assert_same_bits(Rounder.of(fmt).apply_to_bits(*unrounded), expected, c)


ACCUMULATORS = [
    A("gf16"),
    A("fp32"),
    A("bf16", chunk=5),
    A("gf16", product="gf16"),
    A("e4m3", product="e5m2"),
    A("e5m2", chunk=4, inner="e5m2", product="e5m2"),
    A("dlfloat16", chunk=4, inner="fp16"),
    A(gf.Quantizer("e7m12", rounding="toward_zero"), chunk=16),
    A(gf.Quantizer("gf8", rounding="up")),
    A(gf.Quantizer("fp16", rounding="down"), product=gf.Quantizer("bf16", rounding="odd")),
    A("e8m22"),
]


@pytest.mark.parametrize("accumulator", sweep(ACCUMULATORS, quick=np.s_[::2]), ids=str)
def test_matmuls_match_exact_arithmetic_on_both_kinds_of_arithmetic(accumulator):
    x, w = normal(0, 6, 23), normal(1, 23, 5)
    x[0], x[1] = x[0] * 1e-10, x[1] * 1e5
    x[2, ::2], w[:, 0] = 0, -np.abs(w[:, 0])
    x[3] = 0
    narrow = [exact(each, "e8m4").astype(np.float32) for each in (x, w)]
    tiny = narrow[0] * np.float32(2.0**-100), narrow[1] * np.float32(2.0**-30)
    assert [bool(sequential.products_exact(*pair)) for pair in (narrow, (x, w), tiny)] == [
        True,
        False,
        False,
    ]
    small = (
        narrow[0] * np.float32([[1], [2.0**-22], *[[2.0**-4]] * 4]),
        narrow[1] / 2,
    )  # so nothing overflows
    for pair in (narrow, small, (x, w), tiny):
        assert_same_bits(product(*pair, accumulator), reference(*pair, accumulator))


def test_rounding_twice_is_never_let_through():
    assert product(np.float32([1, 545 / 512]), np.float32([1, 962 / 2**20]), "gf16") == 1.001953125
    assert gf.quantize(np.float32(1) + np.float32(545 / 512 * 962 / 2**20), "gf16") == 1


def test_a_wide_adder_rounds_once_even_where_its_terms_have_its_own_format():
    # The sum lies just above a tie of e6m15, and float32 would round it onto that tie.
    x, w = np.float32([1, 1 + 2**-14]), np.float32([1, 2**-16])
    assert product(x, w, A("e6m15", product="e6m15")) == 1 + 2**-15


def test_the_total_starts_at_plus_zero_however_few_terms_follow():
    for accumulator in (A("gf16"), A("fp32"), A("gf16", product="gf16")):
        assert_same_bits(product(np.float32([-0.0]), np.float32([1]), accumulator), 0.0)
    assert_same_bits(product(jnp.ones((2, 0)), jnp.ones((0, 3)), "gf16"), np.zeros((2, 3)))


def test_a_long_sum_stalls_and_chunks_rescue_it():
    assert product(jnp.ones(4096), jnp.ones(4096), "gf16") == 1024
    x = np.random.default_rng(0).uniform(1 - 3**0.5, 1 + 3**0.5, 16384).astype(np.float32)
    assert product(x, jnp.ones(16384), "gf16") == 4096
    for inner in ("fp32", "gf16"):
        chunked = product(x, jnp.ones(16384), A("gf16", chunk=64, inner=inner))
        assert float(chunked) == pytest.approx(x.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "total", "stalls_at"),
    [
        ("gf16", 6.40625, 257),
        ("bf16", 5.0625, 65),
        ("fp16", 7.0859375, 513),
        ("e4m3", 3, 9),
        ("e5m2", 2, 5),
    ],
)
def test_the_harmonic_series_stalls_where_it_should(name, total, stalls_at):
    n = np.arange(1, 601)
    terms = gf.quantize(1 / n, name)
    sums = product(np.float32(n[:, None] >= n), terms, name)
    assert (sums[-1], np.argmin(np.diff(sums) > 0) + 2) == (total, stalls_at)


def test_a_stochastic_adder_is_unbiased_and_does_not_stall():
    noisy = A(gf.Quantizer("gf16", rounding="stochastic"))
    sums = np.asarray(product(jnp.ones((400, 4096)), jnp.ones(4096), noisy, key=jax.random.key(0)))
    # 512 steps of 2 at odds of 1/2, then 512 of 4 at odds of 1/4: a deviation near 84.
    assert sums.mean() == pytest.approx(4096, abs=15)
    assert 70 < sums.std() < 100


@pytest.mark.parametrize("mapped", sweep([False, True], quick=np.s_[:1]))
def test_both_backward_matmuls_accumulate_in_row_major_order(mapped):
    x, w, g, adder = normal(0, 3, 5, 7), normal(1, 7, 6), normal(2, 3, 5, 6), A("e5m4", chunk=2)
    precision = gf.Precision(matmul="e5m3", accumulator=adder)
    rows, weights, back = (exact(a, "e5m3").reshape(-1, a.shape[-1]) for a in (x, w, g))
    function = jax.vmap(gf.matmul, (0, None, None)) if mapped else gf.matmul
    y, pullback = jax.vjp(lambda x, w: function(x, w, precision), x, w)
    dx, dw = pullback(jnp.array(g))
    assert_same_bits(y.reshape(15, 6), reference(rows, weights, adder))
    assert_same_bits(dx.reshape(15, 7), reference(back, weights.T, adder))
    assert_same_bits(dw, reference(rows.T, back, adder))


def test_forward_mode_leaves_tangents_unrounded():
    x, w = normal(0, 2, 9), normal(1, 9, 2)
    _, tangent = jax.jvp(lambda x: product(x, w, "e4m3"), (x,), (x,))
    np.testing.assert_allclose(tangent, x @ w, rtol=1e-5)


def test_vmap_over_keys_is_a_loop():
    keys, x = jax.random.split(jax.random.key(0), 3), normal(0, 4, 8)

    def noisy(key):
        return product(x, x.T, A(gf.Quantizer("e4m3", rounding="stochastic")), key=key)

    assert_same_bits(jax.vmap(noisy)(keys), [noisy(key) for key in keys])


@pytest.mark.slow
def test_explicit_sharding_changes_no_bit_even_where_it_cuts_a_block_or_a_sum():
    x, w = normal(0, 6, 8), normal(1, 8, 3)
    precision = gf.Precision(matmul="mxfp4", accumulator="gf16")

    @jax.jit
    def results(x):
        y, pullback = jax.vjp(lambda w: gf.matmul(x, w, precision), w)
        return y, pullback(y)[0], gf.quantize(x, "nvfp4", axis=0)

    expected = results(x)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        for actual, wanted in zip(results(jax.device_put(x, jax.P("d"))), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.slow
def test_under_shard_map_sums_and_scales_are_per_shard():
    x, w = normal(0, 4, 8), normal(1, 8, 3)
    precision = gf.Precision(
        matmul=gf.Quantizer("e4m3", scale="tensor"), accumulator=A("gf16", chunk=3)
    )

    def each(x):
        return jax.grad(lambda x: (gf.matmul(x, w, precision) ** 2).sum())(x)

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))
    assert_same_bits(sharded(x), np.concatenate([jax.jit(each)(half) for half in (x[:2], x[2:])]))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accumulators_and_scales_lower_for(platform):
    precision = gf.Precision(weights="nvfp4", activations="mxfp8", accumulator=A("gf16", chunk=4))
    gradient = jax.jit(jax.grad(lambda x: gf.matmul(x, x, precision).sum()))
    text = jax.export.export(gradient, platforms=[platform])(jnp.ones((32, 32))).mlir_module()
    assert "stablehlo.while" in text
    assert "f64" not in text and "custom_call" not in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: A("mxfp8"), "no block to scale"),
        (lambda: A("gf16", product="nvfp4"), "product: .*no block to scale"),
        (lambda: A("e11m52"), "every value must be a float32"),
        (lambda: A("fp32", chunk=2, inner="int8"), "needs a scale, which an adder has not"),
        (lambda: A(gf.Quantizer("gf16", gradient="clipped")), "through an adder"),
        (lambda: gf.Precision(params=gf.Quantizer("gf16", gradient="clipped")), "through stored"),
        (lambda: A("gf16", chunk=0), "chunk must be"),
        (lambda: A("gf16", chunk=4, inner=gf.Quantizer("gf16", rounding="up")), "to nearest"),
        (lambda: gf.Precision(matmul=A("gf16")), "belongs to the `accumulator` role"),
        (lambda: gf.Precision(arithmetic="mxfp4"), "no block to scale"),
        (lambda: gf.Precision(matmul="int8"), "needs a scale"),
        (lambda: gf.Precision(gf.Quantizer("e4m3", scale="delayed")), "not `outputs`"),
        (lambda: gf.Precision(outputs=gf.Quantizer("bf16", kahan=True)), "`params` only"),
        (lambda: gf.matmul([1.0], [1.0], gf.Precision(storage="bf16")), "a function stores none"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(call, message):
    with pytest.raises(gf.GfjaxError, match=message):
        call()


@pytest.mark.exhaustive
@pytest.mark.parametrize("accumulator", [A("gf16"), A("bf16", chunk=20, inner="gf16")], ids=str)
def test_the_unrolled_loop_that_a_gpu_runs_gives_the_same_bits(accumulator, monkeypatch):
    monkeypatch.setattr(sequential, "_LAUNCHING", ("cpu",))
    monkeypatch.setattr(sequential, "_FUSED_TERMS", 3)
    compiled = jax.jit(lambda x, w: product(x, w, accumulator))
    for x, w in checks.operands(6, 47, 3).values():
        assert_same_bits(compiled(x, w), reference(x, w, accumulator))
