"""What the plan calls rounded is rounded: complex numbers, constants, and whole programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, exact, normal, sweep

X = normal(2, 4, 8)
Z, W = (normal(i, *shape) + 1j * normal(i + 1, *shape) for i, shape in ((0, (3, 4)), (5, (4, 2))))
GF16 = gf.Precision(arithmetic="gf16")


def parts(z, name):
    return np.complex64(exact(np.real(z), name) + 1j * exact(np.imag(z), name))


def test_arithmetic_rounds_both_parts_of_a_complex_result_and_of_its_gradient():
    z = parts(Z, "e5m3")  # so that float32 holds the products
    low = gf.simulate(lambda a, b: (a * b, jnp.abs(a)), gf.Precision(arithmetic="e5m2"))
    (product, size), back = jax.vjp(low, z, z[::-1])
    np.testing.assert_array_equal(product, parts(z * z[::-1], "e5m2"))
    assert_same_bits(size, exact(np.abs(z), "e5m2"))
    np.testing.assert_array_equal(back((Z, 0 * size))[1], parts(Z, "e5m2") * z)


def convolve(w, z):
    return lax.conv_general_dilated(
        z.reshape(1, 2, 6), w.reshape(4, 1, 2), (1,), "SAME", feature_group_count=2
    )


def real_by_complex(w, z):
    with jax.numpy_dtype_promotion("standard"):
        return z.real @ w


PRODUCTS = [lambda w, z: z @ w, convolve, lambda w, z: w.T @ z.T, real_by_complex]


@pytest.mark.parametrize("product", sweep(PRODUCTS, quick=np.s_[:2]))
def test_a_complex_product_is_one_layer_with_a_matmuls_roles_in_both_passes(product):
    def model(p, z):
        return product(p["mix"]["w"], z)

    precision, p = (
        gf.Precision(weights="e5m2", activations="e5m3", gradients="e5m4"),
        {"mix": {"w": W}},
    )
    y, back = jax.vjp(jax.jit(gf.simulate(model, precision)), p, Z)
    expected, plain_back = jax.vjp(product, parts(W, "e5m2"), parts(Z, "e5m3"))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    for found, right in zip(jax.tree.leaves(back(y)), plain_back(parts(y, "e5m4")), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-4)
    plan = gf.plan(model, precision, p, Z)
    assert list(plan.layers) == ["mix"] and plan.reach() == 1 and not plan.warnings()


def test_complex_sums_are_accumulated_part_by_part():
    low = gf.simulate(lambda w, z: (z[0] @ w[:, 0], z.sum()), gf.Precision(accumulator="e5m2"))
    product, total = low(W, Z)
    a, b = (np.stack([v.real, v.imag], 1) for v in (Z[0], W[:, 0]))
    assert product.real == gf.testing.dot_exact((a * [1, -1]).ravel(), b.ravel(), "e5m2")
    assert product.imag == gf.testing.dot_exact(a[:, ::-1].ravel(), b.ravel(), "e5m2")
    assert total.imag == gf.testing.dot_exact(Z.imag.ravel(), np.ones(12), "e5m2")


def test_a_complex_solve_and_a_transform_are_named_as_unreached():
    plan = gf.plan(lambda w, z: jnp.linalg.solve(w @ w.T, jnp.fft.fft(z).T), "gf16", W, Z)
    assert {"fft", "custom_linear_solve"} <= set(plan.unreached)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_arithmetic_on_constants_is_rounded_as_on_arguments(wrap):
    low = gf.simulate(
        lambda x: x * wrap(lambda: jnp.sum(1 / jnp.arange(1, 2000)))(),
        gf.Precision(arithmetic="gf16", accumulator="gf16"),
    )
    terms = exact(1 / np.arange(1, 2000, dtype=np.float32), "gf16")
    assert low(1.0) == gf.testing.dot_exact(terms, np.ones(1999), "gf16") < 7.6


def test_sines_of_constants_are_rounded_unless_they_are_positions_tables():
    def tables(positions):
        angles = positions.astype(float)[:, None] / 10000 ** (jnp.arange(4.0)[None] / 4)
        both = jax.jit(lambda a: jnp.concatenate([jnp.sin(a), jnp.cos(a)], -1))(angles)
        return both * (0.1 * jnp.log(4.0) + 1), jnp.exp(1j * angles.astype(complex))

    def model(x):
        return tables(jnp.arange(1001, 1005)), jnp.sin(0.3 * jnp.arange(8.0)) + x

    found, waves = gf.simulate(model, GF16)(np.float32(0))
    for table, right in zip(found, tables(jnp.arange(1001, 1005)), strict=True):
        np.testing.assert_allclose(table, right, atol=1e-6)
    angles = exact(np.float32(0.3) * np.arange(8, dtype=np.float32), "gf16")
    assert_same_bits(waves, exact(np.sin(np.float32(angles)), "gf16"))
    assert "sines and cosines, stay float32" in str(gf.plan(model, GF16, 0.0))


def test_random_draws_counts_and_indices_are_no_arithmetic():
    def model(x, key):
        buckets = (jnp.log(jnp.arange(1.0, 600.0)) * 9).astype(int)
        return jax.random.normal(key, (64,)), buckets, jnp.var(x) > 0

    given = np.tile(np.float32([0.5, -0.5]), 256), jax.random.key(0)
    low = gf.simulate(model, gf.Precision(arithmetic="e4m3"))
    for found, right in zip(low(*given), model(*given), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-6)


def attend(x, mask):
    return jax.nn.softmax(jax.jit(lambda x, mask: x / 2 + mask[None][0])(x, mask))


@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_float_mask_is_the_same_as_an_argument_and_as_a_constant(low):
    mask = np.float32(np.where(np.tri(4, 8), 0, low))
    e4m3 = gf.Precision(arithmetic="e4m3")
    constant = gf.simulate(lambda x: attend(x, mask), e4m3)(X)
    assert_same_bits(jax.jit(gf.simulate(attend, e4m3))(X, mask), constant)
    assert_same_bits(gf.simulate(attend, e4m3)(X, mask), constant)
    np.testing.assert_allclose(constant, attend(X, mask), atol=0.07)
    assert not constant[mask < 0].any()


def test_a_mask_of_minus_infinity_stays_so_in_a_format_that_saturates():
    mask = np.float32(np.where(np.tri(4, 8), 0, -np.inf))
    assert not gf.simulate(attend, gf.Precision(arithmetic="e2m1"))(X, mask)[mask < 0].any()


def test_a_mask_may_hold_a_bias():
    mask = np.float32(np.where(np.tri(4, 8), X, -1e9))
    np.testing.assert_allclose(
        gf.simulate(attend, gf.Precision(arithmetic="e4m3"))(X, mask), attend(X, mask), atol=0.1
    )


def test_large_negative_numbers_that_are_no_mask_are_rounded_and_overflow():
    big = np.float32([-12345.6, 3.0])
    assert_same_bits(gf.simulate(lambda x: x + big, GF16)(0 * big), exact(big, "gf16"))
    assert np.isnan(gf.simulate(jnp.add, gf.Precision(arithmetic="e4m3"))(0 * big, big)[0])


def conjugate_gradients(a, b):
    def step(_, state):
        x, r, p = state
        alpha = (r @ r) / jnp.sum(p * (a @ p))
        later = r - alpha * (a @ p)
        return x + alpha * p, later, later + (later @ later) / (r @ r) * p

    return lax.fori_loop(0, 3, step, (0 * b, b, b))[0]


def test_the_plan_lists_what_a_bare_format_leaves_and_names_a_policy_that_rounds_it():
    given = X.T @ X + np.eye(8, dtype=np.float32), X[0]
    shown = str(gf.plan(conjugate_gradients, "gf16", *given))
    assert "operations that stay float32: add, div, mul, reduce_sum, sub." in shown
    policy = eval(shown.split("To round them all, use ")[1].splitlines()[0])
    x = gf.simulate(conjugate_gradients, policy)(*given)
    assert_same_bits(x, exact(x, "gf16"))
    assert "float32" not in str(gf.plan(conjugate_gradients, policy, *given))
