"""Given scales, estimators of the user's own, and formats that gradients choose."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, compilations, exact, normal, through_layer

# Many are subnormal in the formats below, and many are clipped.
X = normal(0, 16, 16) * np.exp(2 * normal(1, 16, 16))
G, W = normal(2, 16, 16), normal(3, 16, 16)


def by_definition(x, fmt, scale):
    return exact(x / scale, fmt, overflow="saturate").astype(np.float32) * scale


def test_the_worked_values_of_lsq():
    x = jnp.array([0.3, 1.3, 10, -10])
    assert gf.quantize(x, "int4", scale=0.5).tolist() == [0.5, 1.5, 3.5, -3.5]
    slopes = jax.jacfwd(lambda s: gf.quantize(x, "int4", scale=s))(0.5)
    np.testing.assert_allclose(slopes, [0.4, 0.4, 7, -7], rtol=1e-6)


@pytest.mark.parametrize("fmt", ["int4", "e3m2"])
@pytest.mark.parametrize("shape", [(), (16,), (16, 1)])
def test_a_given_scale_rounds_by_its_definition_and_gets_lsqs_gradient(fmt, shape):
    scale = np.exp(normal(4, *shape) - 2)

    def rounded(x, s):
        return gf.quantize(x, fmt, scale=s, gradient="clipped")

    q, (dx, ds) = jax.jit(lambda s: (rounded(X, s), jax.vjp(rounded, X, s)[1](G)))(scale)
    assert_same_bits(q, by_definition(X, fmt, scale))
    assert_same_bits(rounded(X, scale), q)
    x, top = X.astype(float), gf.get_format(fmt).largest
    beyond = abs(x / scale) > top
    slope = np.where(beyond, np.sign(x) * top, (np.asarray(q) - x) / scale)
    summed = {(): None, (16,): 0, (16, 1): 1}[shape]
    np.testing.assert_allclose(
        np.ravel(ds), np.ravel((G * slope).sum(summed)), rtol=1e-4, atol=1e-4
    )
    assert beyond.any() and np.array_equal(dx, np.where(beyond, 0, G))


def test_a_large_array_takes_a_given_scale_with_the_same_bits():
    x, scale = np.tile(X, (16, 16)), np.tile(np.exp(normal(4, 16) - 2), 16)
    for s in (scale, scale[0]):
        expected = np.tile(by_definition(X, "e3m2", s[:16] if s.ndim else s), (16, 16))
        assert_same_bits(gf.quantize(x, "e3m2", scale=s), expected)


@pytest.mark.parametrize("bad", [0.0, -1.0, math.inf, math.nan])
def test_a_scale_that_is_not_positive_and_finite_is_refused_or_gives_nan(bad):
    for call in (
        lambda s: gf.quantize(X, "int4", scale=s),
        lambda c: gf.quantize(X, gf.LearnedFormat(4, 3, c)),
    ):
        with pytest.raises(gf.GfjaxError, match="positive and finite"):
            call(bad)
        assert jnp.isnan(jax.jit(call)(bad)).all()


def test_so_is_a_width_that_is_nan_and_a_scale_that_does_not_broadcast():
    def with_width(m):
        return gf.quantize(X, gf.LearnedFormat(4.0, m, 1.0))

    assert jnp.isnan(jax.jit(with_width)(math.nan)).all()
    with pytest.raises(gf.GfjaxError, match="man_bits is NaN"):
        with_width(math.nan)
    for shape in ((3,), (2, 16, 16)):
        with pytest.raises(gf.GfjaxError, match="does not broadcast"):
            jax.jit(lambda s: gf.quantize(X, "int4", scale=s))(np.ones(shape))
    with pytest.raises(gf.GfjaxError, match="array of scales"):
        gf.Precision(matmul=gf.Quantizer("int4", scale=np.ones(16)))
    with pytest.raises(gf.GfjaxError, match="`learned` is for a config"):
        gf.quantize(X, "int4", scale="learned")


def scanned(x, w, precision):
    def model(stack, x):
        return lax.scan(lambda _, w: (None, x @ w), None, stack["layers"])[1][1]

    policy = gf.Policy(gf.Rule("layers.0", "mxfp4"), gf.Rule("layers.1", precision))
    return gf.simulate(model, policy)({"layers": jnp.stack([w, w])}, x)


def convolved(x, w, precision):
    def model(w, x):
        return lax.conv_general_dilated(
            x[None], w[None], (1,), "VALID", None, None, ("NWC", "WIO", "NWC")
        )

    return gf.simulate(model, gf.Precision(**precision.roles, input_grad="fp32"))(w, x)[0]


WAYS = [
    gf.matmul,
    through_layer,
    scanned,
    convolved,
    lambda x, w, p: jax.vmap(gf.simulate(lambda w, x: x @ w, p), (None, 0))(w, x),
]


@pytest.mark.parametrize("way", WAYS)
def test_numbers_inside_a_policy_get_the_gradients_of_quantizing_by_hand(way):
    def gradients(product):
        def loss(x, w, scale, fmt):
            return (G * product(x, w, gf.Quantizer("int4", scale=scale), fmt)).sum()

        numbers = np.exp(normal(4, 16) - 2), gf.LearnedFormat(3.0, 2.0, 5.0)
        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2, 3)))(X, W, *numbers))

    actual = gradients(lambda x, w, a, b: way(x, w, gf.Precision(weights=a, activations=b)))
    expected = gradients(lambda x, w, a, b: gf.quantize(x, b) @ gf.quantize(w, a))
    for a, b in zip(actual, expected, strict=True):
        assert jnp.any(b != 0)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_a_fixed_scale_is_fixed_point_in_every_role():
    fixed = gf.Quantizer("int8", scale=2**-4)
    y, back = jax.vjp(lambda x: gf.matmul(x, W, gf.Precision(fixed)), X)

    def q(x):
        return np.clip(np.rint(np.asarray(x) * 16), -127, 127) / 16

    assert np.array_equal(y, q(q(X) @ q(W))) and np.array_equal(back(G)[0], q(G) @ q(W).T)
    assert np.array_equal(gf.optim.round_params(W, gf.Precision(params=fixed)), q(W))


@pytest.mark.parametrize("way", WAYS[:3] + WAYS[4:])
def test_an_estimator_of_the_users_own_gives_the_slope(way):
    own = gf.Quantizer("e2m1", gradient=lambda x, q: 1 + jnp.abs(q - x))
    actual = jax.jit(jax.grad(lambda w: (G * way(X, w, gf.Precision(weights=own))).sum()))(W)
    np.testing.assert_allclose(
        actual, X.T @ G * (1 + abs(exact(W, "e2m1") - W)), rtol=1e-4, atol=1e-3
    )


def test_an_estimator_must_give_a_slope_for_each_element():
    def slope(estimator):
        return jax.grad(lambda x: gf.quantize(x, "e2m1", gradient=estimator).sum())(W)

    assert (slope(lambda x, q: 2.0) == 2).all()
    with pytest.raises(gf.GfjaxError, match="cannot return the shape"):
        slope(lambda x, q: jnp.ones(3))


@pytest.mark.parametrize("widths", [(3.2, 2.4), (1.0, 3.0), (4.0, 0.0)])
def test_a_learned_formats_gradients_are_its_formulas(widths):
    f = gf.LearnedFormat(*widths, 5.0)
    q, back = jax.vjp(gf.quantize, X, f)
    (dx, df), x, q = back(G), X.astype(float), np.asarray(q, float)
    fmt = gf.Format(round(widths[0]), round(widths[1]), specials="finite")
    beyond, subnormal = abs(x) > 5, abs(x) < fmt.smallest_normal * 5 / fmt.largest
    error = np.where(beyond, 0, q - x)
    expected = [
        error * subnormal * -(math.log(2) ** 2) * 2**fmt.exp_bits,
        error * -math.log(2),
        np.where(beyond, np.sign(x), error / 5),
    ]
    assert beyond.any() and (subnormal.any() or fmt.exp_bits > 3)
    np.testing.assert_allclose(
        jax.tree.leaves(df), [(G * e).sum() for e in expected], rtol=1e-3, atol=1e-6
    )
    assert np.array_equal(dx, np.where(beyond, 0, G))


@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero"])
def test_a_learned_format_has_its_quantizers_bits_for_every_pair_of_widths(rounding):
    traced = jax.jit(lambda x, f: gf.quantize(x, f, rounding=rounding))
    x = X * np.exp(8 * normal(5, 16, 16).clip(None, 0))
    traced(x, gf.LearnedFormat(1.0, 1.0, 1.0))
    for e, m in itertools.product(range(1, 8), range(15)):
        if 1 + e + m <= 16:
            f = gf.LearnedFormat(e + 0.3, m - 0.3, 3.7)
            with compilations() as compiled:
                actual = traced(x, f)
            assert not compiled and f.quantizer().format == gf.Format(e, m, specials="finite")
            assert_same_bits(actual, gf.quantize(x, f.quantizer(), rounding=rounding))
    last = gf.LearnedFormat(9.0, 40.0, 3.7)
    assert_same_bits(traced(x, last), gf.quantize(x, last.quantizer(), rounding=rounding))
    assert last.quantizer().format.bits == 31


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["standard_normal", "standard_t"])
def test_descent_comes_within_a_twentieth_of_the_best_error_on_a_grid(draw):
    options = {"df": 3} if draw == "standard_t" else {}
    x = getattr(np.random.default_rng(0), draw)(size=2**15, **options).astype(np.float32)

    def error(x, m, log_c):
        return jnp.mean((gf.quantize(x, gf.LearnedFormat(7 - m, m, jnp.exp(log_c))) - x) ** 2)

    @jax.jit
    def descend(x, start, moves):
        def step(state, _):
            numbers, moments = state
            slopes = jax.grad(lambda numbers: jnp.log(error(x, *numbers)))(numbers)
            updates, moments = adam.update(slopes * moves, moments)
            return (numbers + updates, moments), None

        adam = optax.adam(optax.cosine_decay_schedule(0.1, 400))
        with jax.numpy_dtype_promotion("standard"):
            return lax.scan(step, (start, adam.init(start)), length=400)[0][0]

    m, log_c = descend(x, jnp.array([3, math.log(240)]), jnp.ones(2))
    # The width hovers between two, so each of those is tried with a range of its own.
    both = [descend(x, jnp.array([m // 1 + i, log_c]), jnp.array([0.0, 1])) for i in (0, 1)]
    grid = [(m, math.log(c)) for m in range(7) for c in np.geomspace(2, 240, 60)]
    errors = jax.jit(jax.vmap(error, (None, 0, 0)))(x, *np.array([*both, *grid], np.float32).T)
    assert errors[:2].min() <= 1.05 * errors[2:].min()
