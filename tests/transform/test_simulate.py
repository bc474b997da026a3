"""`simulate` on plain JAX: every construct, against the same program written with `gf.matmul`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import gfjax as gf
from gfjax.policy import Rounders
from gfjax.transform.simulation import Program
from tests.support import assert_same_bits, equations, exact, normal, sweep

PARAMS = {"a": {"w": normal(0, 8, 8) / 3}, "b": {"w": normal(1, 8, 8) / 3}}
X, KEY = normal(2, 4, 8), jax.random.key(0)
# A width of its own for each role, so that a role in the wrong place shows.
PRECISION = gf.Precision(weights="e5m2", activations="e5m3", gradients="e5m4", outputs="e5m5")
MESH = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))


def plain(mm, p, x):
    return mm(jax.nn.relu(mm(x, p["a"]["w"])), p["b"]["w"])


def nested_jit(mm, p, x):
    return jax.jit(lambda p, x: jax.jit(functools.partial(plain, mm))(p, x))(p, x)


def scan(mm, p, x):
    return lax.scan(lambda h, row: (plain(mm, p, h) + row[None], h), x, x, reverse=True)[0]


def cond(mm, p, x):
    return lax.cond(x.sum() > 0, lambda: mm(x, p["a"]["w"]), lambda: mm(x, p["b"]["w"]))


def remat(mm, p, x):
    return jax.checkpoint(functools.partial(plain, mm))(p, x)


def sharded(mm, p, x):
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    return jax.shard_map(functools.partial(plain, mm), mesh=MESH, **specs)(p, x)


def custom_jvp(mm, p, x):
    f = jax.custom_jvp(lambda x, w: x @ w)
    f.defjvp(lambda xs, ts: (f(*xs), 2 * (ts[0] @ xs[1])))  # not the true derivative
    if mm is jnp.matmul:
        return f(x, p["a"]["w"])
    return mm(2 * x - lax.stop_gradient(x), lax.stop_gradient(p["a"]["w"]))


def custom_vjp(mm, p, x):
    f = jax.custom_vjp(lambda x, w: x @ w)
    f.defvjp(lambda x, w: (f(x, w), (x, w)), lambda kept, g: (2 * (g @ kept[1].T), kept[0].T @ g))
    if mm is jnp.matmul:
        return lax.map(lambda x: f(x, p["a"]["w"]), x[None])[0]
    return mm(2 * x - lax.stop_gradient(x), p["a"]["w"])


def value_and_gradients(function, *args):
    return jax.jit(lambda *args: (lambda y, back: (y, back(y * 0.37)))(*jax.vjp(function, *args)))(
        *args
    )


def assert_trees_close(actual, expected, **tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, **tolerance)


CONSTRUCTS = [plain, nested_jit, scan, cond, remat, sharded, custom_jvp, custom_vjp]


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_matmuls_are_reached_forward_and_backward_inside(construct):
    model = functools.partial(construct, jnp.matmul)
    by_hand = functools.partial(construct, lambda x, w: gf.matmul(x, w, PRECISION))
    actual = value_and_gradients(gf.simulate(model, PRECISION), PARAMS, X)
    assert_trees_close(actual, value_and_gradients(by_hand, PARAMS, X), rtol=1e-5, atol=1e-6)
    own = value_and_gradients(model, PARAMS, X)
    assert not np.allclose(actual[0], own[0], rtol=1e-3)
    # XLA may take a custom rule's float32 sums in another order.
    tolerance = {"rtol": 0, "atol": 1e-6 if construct is custom_vjp else 0}
    assert_trees_close(value_and_gradients(gf.simulate(model, "fp32"), PARAMS, X), own, **tolerance)


@pytest.mark.parametrize(
    "construct", sweep([scan, sharded, custom_jvp, custom_vjp], quick=np.s_[::3])
)
@pytest.mark.filterwarnings("ignore:`arithmetic` rounds nothing")  # some have only matmuls
@pytest.mark.slow
def test_time_and_key_may_be_traced_with_every_role_on_inside(construct):
    noisy = gf.Quantizer("e5m7", rounding="stochastic")
    late = gf.Precision(noisy, arithmetic=noisy, accumulator="gf16")
    model = functools.partial(construct, jnp.matmul)

    @jax.jit
    def step(time, key):
        low = gf.simulate(model, gf.Rule("*", late, time=(0.5, 1)), time=time, key=key)
        return jax.grad(lambda x: jax.jit(low)(PARAMS, x).sum())(X)

    own = jax.grad(lambda x: model(PARAMS, x).sum())(X)
    np.testing.assert_allclose(step(0.2, KEY), own, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(step(0.7, KEY), own, atol=0.2)
    assert (step(0.7, KEY) != step(0.7, jax.random.key(1))).any()


def test_a_while_loop_is_reached_in_its_body_and_its_test():
    def model(mm, p, x):
        return lax.while_loop(
            lambda h: mm(h, p["b"]["w"]).std() > 0.1, lambda h: mm(h, p["a"]["w"]) / 4, x
        )

    low = gf.simulate(functools.partial(model, jnp.matmul), PRECISION)
    assert_same_bits(low(PARAMS, X), model(lambda x, w: gf.matmul(x, w, PRECISION), PARAMS, X))
    assert list(gf.plan(functools.partial(model, jnp.matmul), "gf16", PARAMS, X).layers) == [
        "b",
        "a",
    ]


def test_jaxs_own_attention_has_both_its_products_rounded_and_keeps_its_mask():
    q, k, v = normal(0, 3, 1, 5, 1, 4)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.numpy_rank_promotion("allow"):
        y = gf.simulate(lambda _, *qkv: attend(*qkv), gf.Precision(matmul="e4m3"))({}, q, k, v)
        whole = gf.simulate(lambda _, *qkv: attend(*qkv), gf.Precision(arithmetic="e4m3"))(
            {}, q, k, v
        )
    q, k, v = (exact(each[0, :, 0], "e4m3") for each in (q, k, v))
    weights = np.tri(5) * np.exp(q @ k.T / 2)
    expected = exact(weights / weights.sum(1, keepdims=True), "e4m3") @ v
    np.testing.assert_allclose(y[0, :, 0], expected, atol=1e-6)
    np.testing.assert_allclose(whole[0, :, 0], expected, atol=0.3)


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, m: jnp.where(m, x, jnp.finfo(jnp.float32).min).T.T / 2,
        lambda x, m: x + jnp.where(m, 0, -1e9),
        lambda x, m: x + (1 - m.astype(jnp.float32)) * -1e4,
        lambda x, m: x - 1e30 * np.float32(1 - np.tri(4, 8)),
    ],
)
@pytest.mark.parametrize("name", ["e4m3", "gf8"])
def test_arithmetic_leaves_masked_entries_alone(masked, name):
    mask = np.tri(4, 8, dtype=bool)
    y = gf.simulate(lambda _, x, m: jax.nn.softmax(masked(x, m)), gf.Precision(arithmetic=name))(
        {}, X, mask
    )
    assert not y[~mask].any() and y[0, 0] == 1
    assert_same_bits(y, exact(y, name))


def test_arithmetic_leaves_constants_and_positions_alone():
    def model(_, x, positions):
        angles = jnp.einsum("t,d->td", positions.astype(jnp.float32), 0.9 ** jnp.arange(8.0))
        return x * jnp.cos(angles), angles

    y, angles = gf.simulate(model, gf.Precision(arithmetic="bf16"))({}, X, np.arange(1001, 1005))
    assert_same_bits(angles, model({}, X, np.arange(1001, 1005))[1])
    assert_same_bits(y, exact(X * jnp.cos(angles), "bf16"))


CONVOLUTIONS = [
    {"window_strides": (1, 1), "padding": "SAME"},
    {
        "window_strides": (2, 1),
        "padding": ((2, -1), (0, 1)),
        "lhs_dilation": (1, 2),
        "rhs_dilation": (2, 1),
        "feature_group_count": 2,
    },
]


@pytest.mark.parametrize("options", CONVOLUTIONS)
@pytest.mark.parametrize("adder", [None, "fp32"])
def test_convolutions_round_their_operands_in_all_three_passes(options, adder):
    x, w = normal(0, 2, 4, 7, 6), normal(1, 6, 4 // options.get("feature_group_count", 1), 3, 2)

    def convolve(w, x):
        return lax.conv_general_dilated(x, w, **options)

    precision = gf.Precision(
        weights="e5m2", activations="e5m3", gradients="e5m4", accumulator=adder
    )
    y, gradients = value_and_gradients(gf.simulate(convolve, precision), w, x)
    expected, back = jax.vjp(convolve, np.float32(exact(w, "e5m2")), np.float32(exact(x, "e5m3")))
    assert_trees_close(
        (y, gradients), (expected, back(jnp.float32(exact(y * 0.37, "e5m4")))), atol=2e-4
    )


def test_a_convolution_accumulates_over_its_window_and_then_its_channels():
    x, w = normal(0, 1, 3, 4), normal(1, 1, 3, 4)
    y = gf.simulate(lambda w, x: lax.conv(x, w, (1,), "VALID"), gf.Precision(accumulator="e5m2"))(
        w, x
    )
    assert y.item() == gf.testing.dot_exact(x[0].T.ravel(), w[0].T.ravel(), "e5m2")


def test_halves_become_float32_and_the_plan_says_so():
    def model(dtype, p, x):
        h = lax.scan(
            lambda h, _: (jax.nn.relu(h @ p["a"]["w"].astype(dtype)), None),
            x.astype(dtype),
            length=2,
        )[0]
        return (h + jnp.zeros(h.shape, dtype).at[jnp.array([0, 0])].add(h[:2])) * 0.5

    narrow, wide = (functools.partial(model, dtype) for dtype in (jnp.bfloat16, jnp.float32))
    results = [value_and_gradients(gf.simulate(f, "gf16"), PARAMS, X) for f in (narrow, wide)]
    assert_trees_close(*results, rtol=0)
    assert "bfloat16 values and casts run as float32" in str(gf.plan(narrow, "gf16", PARAMS, X))
    assert not gf.plan(wide, "gf16", PARAMS, X).notes
    stored = jax.tree.map(lambda w: w.astype(jnp.bfloat16), PARAMS)
    assert jax.grad(lambda p: gf.simulate(narrow, "gf16")(p, X).sum())(stored)["a"]["w"].any()


def test_every_iteration_and_shard_draws_its_own_noise_and_remat_draws_the_same_again():
    noisy, x = (
        gf.Precision(activations=gf.Quantizer("e5m2", rounding="stochastic")),
        np.full((2, 64), 1.1, np.float32),
    )
    eye = np.eye(64, dtype=np.float32)
    for rows in (
        lambda w, x: lax.map(lambda row: row @ w, x),
        jax.shard_map(
            lambda w, x: x @ w, mesh=MESH, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
        ),
    ):
        first, second = np.asarray(jax.jit(gf.simulate(rows, noisy, key=KEY))(eye, x))
        assert set(first) == {1, 1.25} and (first != second).any()
    low = gf.simulate(jax.checkpoint(lambda w, x: ((x @ w) ** 2).sum() / 2), noisy, key=KEY)
    loss, slopes = jax.value_and_grad(low, argnums=1)(eye, x)
    assert loss == (slopes**2).sum() / 2


def test_no_bare_matmul_is_left_in_the_program_and_it_lowers_for_other_devices():
    step = jax.jit(
        jax.grad(
            lambda p: sum(
                gf.simulate(functools.partial(c, jnp.matmul), "gf16")(p, X).sum()
                for c in (scan, cond, remat, custom_vjp)
            )
        )
    )
    assert "dot_general" not in {
        eqn.primitive.name for eqn in equations(jax.make_jaxpr(step)(PARAMS))
    }
    assert jax.export.export(step, platforms=["cuda", "tpu"])(PARAMS).mlir_module()


def test_what_cannot_be_reached_is_named_in_a_warning_and_in_the_plan():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    def model(p, x):
        x = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(
            x, p["a"]["w"]
        )
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ p["b"]["w"]

    with pytest.warns(UserWarning, match="does not reach pallas_call.*pure_callback"):
        y = gf.simulate(model, "fp32")(PARAMS, X)
    assert_same_bits(y, model(PARAMS, X))
    assert "warning: the policy does not reach pallas_call" in str(
        gf.plan(model, "gf16", PARAMS, X)
    )
    with pytest.warns(UserWarning, match="rounds nothing here"):
        gf.simulate(jnp.sin, "gf16")(X)


def test_what_has_no_meaning_is_refused():
    def loss(p, x):
        return plain(jnp.matmul, p, x).sum()

    for function in (jax.grad(loss), jax.jit(jax.value_and_grad(loss))):
        with pytest.raises(gf.GfjaxError, match="differentiate outside"):
            gf.simulate(function, "gf16")(PARAMS, X)
    with pytest.raises(gf.GfjaxError, match="no state to keep it in"):
        gf.simulate(loss, gf.Quantizer("e4m3", scale="delayed"))(PARAMS, X)
    with pytest.raises(gf.GfjaxError, match="matches no layer"):
        gf.simulate(loss, gf.Rule("c", "gf16"))(PARAMS, X)


def test_the_plan_counts_how_often_each_thing_is_not_reached():
    def model(w, x):
        return jnp.fft.rfft(jnp.fft.rfft(x @ w).real).real

    assert gf.plan(model, "gf16", PARAMS["a"]["w"], X).unreached == ("fft (2 times)",)


def test_a_program_refuses_rounders_that_lack_one_of_its_layers():
    program = Program(functools.partial(plain, jnp.matmul), (PARAMS, X), {})
    with pytest.raises(gf.GfjaxError, match="now runs 'b'"):
        program.run({"a": Rounders()})
