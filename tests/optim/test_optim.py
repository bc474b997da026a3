import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, exact, normal, on_grid

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _optax_promotes():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def train(tx, params, grads, steps):
    def step(_, carry):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return lax.fori_loop(0, steps, step, (params, tx.init(params)))


@pytest.mark.parametrize(
    ("options", "expected", "tolerance"),
    [({}, 1, 0), ({"rounding": "stochastic"}, 2, 0.02), ({"kahan": True}, 2, 0.02)],
)
def test_small_updates_are_lost_in_bf16_unless_rounded_at_random_or_carried(
    options, expected, tolerance
):
    precision = gf.Precision(storage=gf.Quantizer("bf16", **options))
    tx = gf.optim.simulate(optax.sgd(1.0), precision, key=KEY)
    w, _ = train(tx, jnp.ones(500), jnp.full(500, -0.001), 1000)
    assert on_grid(w, "bf16")
    assert abs(w.mean() - expected) <= tolerance


def test_parameter_plus_update_is_rounded_once():
    tx = gf.optim.simulate(optax.sgd(1.0), gf.Precision(params="gf16"))
    w, _ = train(tx, jnp.ones(1), jnp.array([-(2**-10) - 2**-30]), 1)
    assert w == 1.001953125


def test_adam_matches_a_loop_that_rounds_by_hand():
    w, g = exact(normal(0, 50), "gf16"), normal(1, 50)
    precision = gf.Precision(params="gf16", optimizer="e5m4")
    ours, state = train(gf.optim.simulate(optax.adam(0.01), precision), jnp.float32(w), g, 3)
    mu = nu = 0
    for t in (1, 2, 3):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g * g
        w = exact(w - 0.01 * mu / (1 - 0.9**t) / (np.sqrt(nu / (1 - 0.999**t)) + 1e-8), "gf16")
        mu, nu = exact(mu, "e5m4"), exact(nu, "e5m4")
    assert_same_bits([ours, state.inner[0].mu, state.inner[0].nu], [w, mu, nu])


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
        optax.adagrad(0.1),
        optax.inject_hyperparams(optax.sgd)(0.123, momentum=0.9),
        optax.multi_transform(
            {"a": optax.lion(0.1), "b": optax.rmsprop(0.1)}, {"w": "a", "b": "b"}
        ),
    ],
    ids=["adafactor", "adagrad", "hyperparams", "multi_transform"],
)
def test_any_optimizers_arrays_are_stored_in_the_format_and_its_settings_are_not(tx):
    grads = {"w": normal(0, 4, 4), "b": normal(1, 4)}
    precision = gf.Precision(storage="e5m3")
    params, state = train(
        gf.optim.simulate(tx, precision), gf.optim.round_params(grads, precision), grads, 2
    )
    arrays = [x for x in jax.tree.leaves((params, state.inner)) if x.ndim]
    assert len(arrays) >= 4
    assert all(on_grid(x, "e5m3") for x in arrays)
    if hasattr(state.inner, "hyperparams"):
        assert state.inner.hyperparams["learning_rate"] == np.float32(0.123)


def test_the_underflow_of_adams_second_moment_in_fp16_is_reported():
    grads = jnp.array([1e-4, 1e-3, 1.0, 0.0])
    for name, share in (("fp16", 0.5), ("gf16", 0)):
        _, state = train(
            gf.optim.simulate(optax.adam(1e-3), gf.Precision(storage=name)), jnp.ones(4), grads, 1
        )
        assert state.underflow == {"mu": 0, "nu": share}


def test_rules_go_by_name_depth_and_the_optimizers_own_count():
    names = ["embed", *(f"blocks_{i}" for i in range(11)), "head"]
    params = {"params": {name: {"w": jnp.float32([1.3])} for name in names}}
    policy = gf.Policy(
        gf.Rule("*", gf.Precision(params="e5m2"), depth=(0, 0.1)),
        gf.Rule("*", gf.Precision(params="e5m1"), depth=(0.9, 1)),
        gf.Rule("blocks_3", gf.Precision(params="e5m0"), time=(0.5, 1)),
        gf.Rule("*.scores", "e4m3"),  # no parameter has this name, and none needs to
    )
    tx, zeros = gf.optim.simulate(optax.sgd(0.0), policy, steps=4), optax.tree.zeros_like(params)
    expected = {"embed": 1.25, "blocks_0": 1.25, "blocks_1": 1.25, "blocks_10": 1.5, "head": 1.5}
    for steps, more in ((2, {}), (3, {"blocks_3": 1})):
        after = train(tx, params, zeros, steps)[0]["params"]
        assert {
            k: float(v["w"][0]) for k, v in after.items() if v["w"] != np.float32(1.3)
        } == expected | more


def test_it_serves_flaxs_optimizer():
    model, precision = (
        nnx.Linear(3, 2, rngs=nnx.Rngs(0)),
        gf.Precision(storage=gf.Quantizer("e4m3", kahan=True)),
    )
    nnx.update(model, gf.optim.round_params(nnx.state(model), precision))
    before = model.kernel[...]
    optimizer = nnx.Optimizer(model, gf.optim.simulate(optax.adam(0.1), precision), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(jnp.ones(3)).sum())(m)))(model, optimizer)
    assert on_grid(model.kernel[...], "e4m3")
    assert (model.kernel[...] < before).all()


def test_loss_scaling_rescues_a_gradient_that_fp16_would_lose():
    def loss(w):
        return 1e-9 * gf.quantize_gradient(w, "fp16").sum()

    tx, w = gf.optim.loss_scaling(optax.sgd(1.0), 2.0**20), jnp.ones(1)
    state = tx.init(w)
    assert jax.grad(loss)(w) == 0
    updates, _ = tx.update(jax.grad(lambda w: loss(w) * state.scale)(w), state)
    assert float(updates[0]) == pytest.approx(-1e-9, rel=1e-3)


@pytest.mark.parametrize(("scale", "expected"), [("dynamic", [8, 4, 4, 8, 8, 4]), (3.0, [3] * 6)])
def test_a_skipped_step_is_counted_and_leaves_the_optimizer_as_it_was(scale, expected):
    tx = gf.optim.loss_scaling(optax.adam(1.0), scale, initial=8, growth_interval=2)
    state, scales = tx.init(jnp.ones(1)), []
    for g in (1.0, np.inf, 1.0, 1.0, 1.0, np.nan):
        updates, state = tx.update(jnp.array([g]), state)
        scales.append(float(state.scale))
        assert (updates == 0) == (g != 1)
    assert (scales, state.skipped, state.inner[0].count) == (expected, 2, 4)


def start(policy, params, tx=None):
    return gf.optim.simulate(tx or optax.adam(1.0), policy).init(params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, w: start(gf.Rule("*", p, time=(0, 0.5)), w), "pass steps="),
        (lambda p, w: start(gf.Rule("*", p, depth=(0, 0.5)), w), r"pass gf\.plan"),
        (
            lambda p, w: start(gf.Rule("*", p, depth=(0, 0.5)), w | {"blocks": [w, w]}),
            r"the name 'body' does not show.*pass gf\.plan",
        ),
        (lambda p, w: start(gf.Rule("haed", p), w), "nearest names are 'head'"),
        (
            lambda p, w: start(gf.Precision(params=gf.Quantizer("bf16", rounding="stochastic")), w),
            "needs a key",
        ),
        (lambda p, w: start(p, jnp.ones(2, jnp.bfloat16)), "is bfloat16"),
        (lambda p, w: start(p, w, optax.flatten(optax.adam(1.0))), "belongs to no one parameter"),
        (lambda p, w: gf.optim.simulate(optax.sgd(1.0), p).update(w, None), "need the parameters"),
        (lambda p, w: gf.optim.loss_scaling(optax.sgd(1.0), "auto"), "'dynamic' or a positive"),
    ],
)
def test_mistakes_are_refused_with_the_fix(call, message):
    with pytest.raises(gf.GfjaxError, match=message):
        call(gf.Precision(storage="bf16"), {"head": jnp.ones(2), "body": jnp.ones(2)})


@pytest.mark.parametrize(("initial", "gradient"), [(2.0**64, 1.0), (2.0**-64, np.inf)])
def test_a_dynamic_scale_stays_within_its_limits(initial, gradient):
    tx = gf.optim.loss_scaling(optax.sgd(1.0), initial=initial, growth_interval=1)
    _, state = tx.update(jnp.array([gradient]), tx.init(jnp.ones(1)))
    assert float(state.scale) == initial


def test_a_parameter_with_no_update_has_not_stalled():
    tx = gf.optim.simulate(optax.sgd(1.0), gf.Precision(params="bf16"))
    _, state = train(tx, jnp.ones(4), jnp.array([0, 1e-4, 0.5, 0]), 1)
    assert state.stalled == 0.25


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "e4m3"])
def test_a_weight_whose_code_stays_has_stalled_though_its_scale_drifts(name):
    """Decay shrinks each row and its scale alike. One weight of 64 gets a large step too."""
    precision = gf.Precision(params=gf.Quantizer(name, scale="channel"))
    tx = gf.optim.simulate(optax.sgd(1.0), precision)
    values = jnp.linspace(-1, 2, 16) * jnp.array([[1.0], [0.3], [7.0], [1e-3]]) + 1e-5
    weights = gf.optim.round_params(values + values.max(1, keepdims=True) / 50, precision)
    moved, state = train(tx, weights, (weights / 1000).at[0, 8].add(0.25), 1)
    assert (moved != weights).all() and state.stalled == 63 / 64


def test_each_array_of_the_optimizers_state_draws_its_own_noise():
    precision = gf.Precision(optimizer=gf.Quantizer("bf16", rounding="stochastic"))
    twice = optax.chain(optax.trace(0.0), optax.trace(0.0))  # each keeps the gradient
    _, state = train(gf.optim.simulate(twice, precision, KEY), jnp.ones(500), normal(0, 500), 1)
    first, second = (each.trace for each in state.inner)
    assert 0.2 < (first != second).mean() < 0.5  # a third, if they are independent


def test_kahan_summation_acts_only_while_its_rule_does():
    kahan = gf.Precision(params=gf.Quantizer("bf16", kahan=True))
    policy = gf.Policy(gf.Precision(params="bf16"), gf.Rule("*", kahan, time=(0.5, 1)))
    tx = gf.optim.simulate(optax.sgd(1.0), policy, steps=4)
    _, state = train(tx, {"w": jnp.ones(1)}, {"w": jnp.full(1, -(2.0**-10))}, 3)
    assert state.remainders["w"] == 2.0**-10


def test_each_field_of_the_state_may_have_a_format_of_its_own():
    params = {"a": normal(0, 4, 4), "b": normal(1, 4, 4)}
    by_field = gf.Precision(optimizer={"mu": "e4m3"})
    policy = gf.Policy(by_field, gf.Rule("b", gf.Precision(optimizer="e5m2")))
    low, plain = gf.optim.simulate(optax.adam(1.0), policy), optax.adam(1.0)
    actual = low.update(params, low.init(params), params)[1].inner[0]
    expected = plain.update(params, plain.init(params))[1][0]
    for field, formats in (("mu", ("e4m3", "e5m2")), ("nu", ("fp32", "e5m2"))):
        for name, fmt in zip(params, formats, strict=True):
            assert_same_bits(
                getattr(actual, field)[name], exact(getattr(expected, field)[name], fmt)
            )
    with pytest.raises(gf.GfjaxError, match="no field 'mu'; it has trace"):
        gf.optim.simulate(optax.sgd(1.0, 0.9), by_field).init(params)


def optimizers():
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            with contextlib.suppress(TypeError, ValueError, AttributeError):
                if (
                    inspect.isfunction(make)
                    and "learning_rate" in inspect.signature(make).parameters
                ):
                    make(learning_rate=0.1).init  # noqa: B018
                    yield pytest.param(make(learning_rate=0.1), id=name)


@pytest.mark.parametrize("tx", list(optimizers()))
def test_every_optimizer_of_optax_takes_stored_formats(tx):
    """Traced only. The next test runs those whose state is laid out unusually."""
    params = {"layer": {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)}}
    state = jax.eval_shape(gf.optim.simulate(tx, gf.Precision(storage="bf16")).init, params)
    arrays = [x for x in jax.tree.leaves(state.inner) if x.ndim and x.dtype == jnp.float32]
    assert bool(state.underflow) or not arrays


@pytest.mark.parametrize("make", [optax.contrib.muon, optax.sm3])
@pytest.mark.parametrize("params", [normal(0, 4, 4), [normal(0, 4, 4), normal(1, 4, 4)]])
def test_state_with_constants_or_lists_in_it_is_rounded_and_its_constants_are_not(make, params):
    low, plain = gf.optim.simulate(make(0.1), gf.Precision(optimizer="e5m2")), make(0.1)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        actual, expected = (
            jax.jit(tx.update)(params, tx.init(params), params)[1] for tx in (low, plain)
        )
    pairs = zip(jax.tree.leaves(actual.inner), jax.tree.leaves_with_path(expected), strict=True)
    for x, (path, y) in pairs:
        assert_same_bits(x, y if "ns_coeffs" in str(path) or not y.ndim else exact(y, "e5m2"))
