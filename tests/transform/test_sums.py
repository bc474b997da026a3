"""`accumulator` in sums that are no matmul, against exact sums of the same terms in order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, normal, sweep

X, ROWS = normal(0, 12, 2), np.array([2, 0, 2, 2, 3, 0, 2, 2, 0, 2, 2, 2])
PLAIN, CHUNKED = gf.Accumulator("e5m2"), gf.Accumulator("e5m3", chunk=3, inner="e5m2")
ALIGNED = gf.Accumulator("e5m4", chunk=2, align=6, promote=4)


def under(adder, function, **options):
    return gf.simulate(function, gf.Precision(accumulator=adder), **options)


def summed(matrix, x, adder):
    """matrix @ x, where each row sums just the terms that it picks, in order."""

    def total(terms):
        return gf.testing.dot_exact(terms, np.ones_like(terms), adder) if len(terms) else 0

    return np.float32([[total(column[row != 0]) for column in x.T] for row in matrix])


def windows(x, init, join):
    return lax.reduce_window(x, init, join, (4, 1), (1, 1), "VALID")


SUMS = {
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "scatter": lambda x: jnp.zeros((5, 2)).at[ROWS].add(x),
    "pooling": lambda x: windows(x, 0.0, lax.add),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (0,))[None],
    "segments": lambda x: jax.ops.segment_sum(x, ROWS, 3),  # which drops row 3
    "bincount": lambda x: jax.vmap(lambda w: jnp.bincount(ROWS, w, length=4), 1, 1)(x),
    "any window": lambda x: windows(x, 0.0, lambda a, b: a + b),
}
CASES = [(name, adder) for adder in (CHUNKED, PLAIN, ALIGNED) for name in SUMS]


@pytest.mark.parametrize(("name", "adder"), sweep(CASES, quick=np.s_[:4]))
def test_every_sum_takes_its_terms_in_order(name, adder):
    matrix = np.stack([SUMS[name](np.tile(row[:, None], 2))[:, 0] for row in np.eye(12)], 1)
    assert_same_bits(jax.jit(under(adder, SUMS[name]))(X), summed(matrix, X, adder))


def test_ones_stall_where_their_sum_does():
    def model(_, rows):
        return jnp.cumsum(jnp.ones(4096))[-1], jnp.zeros(2).at[rows].add(1.0)[1]

    assert under("gf16", model)({}, np.ones(4096, int)) == (1024, 1024)


def test_a_reversed_sum_starts_at_the_end_and_a_scatter_at_its_operand():
    y = under(PLAIN, lambda x: lax.cumsum(x, 0, reverse=True))(X)
    assert_same_bits(y, summed(np.tri(12), X[::-1], PLAIN)[::-1])
    y = under(PLAIN, lambda x: x.at[np.array([0, 0])].add(1.0))(jnp.array([8.0, 1.1]))
    assert_same_bits(y, np.float32([8, 1.1]))


REPEATING = {
    "take": lambda x: jnp.take(x, ROWS, 0),
    "pooling": SUMS["pooling"],
    "max pooling": lambda x: windows(x, -jnp.inf, lax.max),
    "tile": lambda x: jnp.tile(x, (3, 1)),
    "slices": lambda x: jax.vmap(lambda i: lax.dynamic_slice(x, (i, 0), (1, 2))[0])(ROWS),
    "convolution": lambda x: lax.conv(x.T[:, None], jnp.ones((1, 1, 4)), (1,), "VALID")[:, 0].T,
}


@pytest.mark.parametrize("name", sweep(list(REPEATING), quick=np.s_[::2]))
def test_the_gradient_of_a_repeated_element_is_accumulated(name):
    x, function = np.tile(X[:, :1], 2), REPEATING[name]
    y, back = jax.vjp(under(PLAIN, function), x)
    matrix = np.asarray(jax.jacobian(function)(x))[:, 0, :, 0]
    g = np.float32(gf.quantize(normal(1, *y.shape), "e5m2"))
    assert_same_bits(back(g)[0], summed(matrix.T, g, PLAIN))
    if "take" in name or "max" in name:
        assert_same_bits(y, function(x))


def test_a_cumulative_sums_gradient_runs_backwards_and_its_tangent_is_not_rounded():
    low = under(CHUNKED, SUMS["cumsum"])
    assert_same_bits(jax.vjp(low, X)[1](X)[0], summed(np.tri(12), X[::-1], CHUNKED)[::-1])
    np.testing.assert_allclose(jax.jvp(low, (X,), (X,))[1], X.cumsum(0), atol=1e-5)


def test_an_embeddings_gradient_is_one_sum_over_all_examples():
    expected = summed(np.eye(4)[ROWS].T, X, CHUNKED)
    one_token = under(CHUNKED, lambda table, token: table[token])
    table = jnp.zeros((4, 2))
    found = jax.grad(lambda t: (jax.vmap(one_token, (None, 0))(t, ROWS) * X).sum())(table)
    assert_same_bits(found, expected)
    layer = gf.nn.Embed(4, 2, rngs=nnx.Rngs(0))
    gf.nn.set_policy(layer, gf.Precision(accumulator=CHUNKED))
    assert_same_bits(nnx.grad(lambda m: (m(ROWS) * X).sum())(layer)["embedding"][...], expected)


def test_an_embeddings_gradient_needs_memory_for_its_tokens_and_its_table_alone():
    low = under("gf16", lambda table, tokens: table[tokens])
    step = jax.jit(jax.grad(lambda table, tokens: jnp.sin(low(table, tokens)).sum()))
    shapes = jax.ShapeDtypeStruct((50_000, 64), "float32"), jax.ShapeDtypeStruct((8192,), "int32")
    memory = step.lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 4 * (50_000 + 8192) * 64


@pytest.mark.slow
def test_sums_work_for_each_example_key_time_and_shard():
    def model(x, rows):
        return jnp.zeros((5, 2)).at[rows].add(jnp.cumsum(x, 0)[rows])

    def gradient(low):
        return jax.grad(lambda x, rows: (low(x, rows) ** 2).sum())

    low = gradient(under(PLAIN, model))
    xs, rows = np.stack([X, -2 * X[::-1]]), np.stack([ROWS, ROWS[::-1]])
    expected = np.stack([low(*each) for each in zip(xs, rows, strict=True)])
    assert_same_bits(jax.vmap(low)(xs, rows), expected)
    assert_same_bits(jax.vmap(low, (0, None))(xs, ROWS)[0], expected[0])
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(low, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert_same_bits(jax.jit(sharded)(xs.reshape(24, 2), rows.ravel()), expected.reshape(24, 2))
    total = jax.shard_map(
        lambda x: lax.psum(x, "d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P()
    )
    assert "across devices are float32" in str(gf.plan(total, "gf16", X))
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        assert_same_bits(jax.jit(low)(jax.device_put(X, jax.P()), ROWS), expected[0])
    noisy = gf.Precision(accumulator=gf.Quantizer("e5m7", rounding="stochastic"))

    def late(time, key):
        rule = gf.Rule("*", noisy, time=(0.5, 1))
        return gradient(gf.simulate(model, rule, time=time, key=key))(X, ROWS)

    times, keys = jnp.array([0.1, 0.9, 0.9]), jax.random.split(jax.random.key(0), 3)
    before, first, second = jax.jit(jax.vmap(late))(times, keys)
    np.testing.assert_allclose(before, gradient(model)(X, ROWS), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(first, before, atol=0.1 * np.abs(before).max())
    assert (first != second).any()
