"""`smooth`, against SmoothQuant's formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import gfjax as gf
from gfjax.ptq.sweep import round_by_gptq
from tests.support import assert_same_bits, normal, sweep

INT4 = gf.Quantizer("int4", scale="channel")
SIZES = np.float32([1, 1, 40, 1, 0.1, 1, 9, 1])
X, W = normal(0, 24, 8) * SIZES, normal(1, 3, 8, 8)


def dense(w, x):
    return x @ w


def formula(x, w, strength=0.5):
    """For channels along the last axis of x, and the last but one of w."""
    x, w = np.abs(x).reshape(-1, 8).max(0), np.abs(w).swapaxes(-1, -2).reshape(-1, 8).max(0)
    return np.float32(np.float64(x) ** strength / np.float64(w) ** (1 - strength))


def int4(x, axis):
    step = np.abs(x).max(axis, keepdims=True) / np.float32(7)
    return np.rint(x / step) * step


def product(x, w, s):
    return int4(x / s, 1) @ int4(w * s[:, None], 0)


def factors(policy, layer="weight"):
    return policy.precision(layer).smooth.factors


def smoothed(function, w, x, smooth=0.5, **roles):
    return gf.quantize_model(function, gf.Precision(smooth=smooth, **roles), [(w, x)])


@pytest.mark.parametrize("strength", [0, 0.5, 0.8, 1])
def test_the_operands_become_x_over_s_and_s_times_w(strength, tmp_path):
    precision = gf.Precision(matmul=INT4, smooth=strength)
    w, policy = gf.quantize_model(dense, precision, [(W[0], X[:12]), (W[0], X[12:])])
    s = formula(X, W[0], strength)
    assert_same_bits(w, W[0])
    assert_same_bits(factors(policy), s)
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy
    y = gf.simulate(dense, policy)(w, X)
    np.testing.assert_allclose(y, product(X, w, s), rtol=1e-5, atol=1e-5)
    assert_same_bits(gf.matmul(X, w, policy.precision("weight")), y)


def test_matmuls_with_one_input_share_their_factors_and_must_share_a_strength():
    def model(p, x):
        return (x @ p["q"]) * (p["k"].T @ x.T).T + (2 * x) @ p["other"]

    params = dict(zip(("q", "k", "other"), W, strict=True))
    _, policy = smoothed(model, params, X)
    for layer in "qk":
        assert_same_bits(factors(policy, layer), formula(X, W[:2]))
    assert_same_bits(factors(policy, "other"), formula(2 * X, W[2]))
    unlike = gf.Policy(gf.Precision(smooth=0.5), gf.Rule("k", gf.Precision(smooth=0.8)))
    with pytest.raises(gf.GfjaxError, match="q and k take one input"):
        gf.quantize_model(model, unlike, [(params, X)])


def test_auto_keeps_the_least_error_of_a_group_and_may_keep_no_smoothing():
    def model(p, x):
        return x @ p["q"], x @ p["k"], jnp.sign(x) @ p["exact"]

    exact = np.rint(W[2]).clip(-3, 3)
    exact[0] = 7  # so that int4 holds both operands as they are
    params = {"q": W[0], "k": W[1], "exact": exact}
    _, policy = smoothed(model, params, X, "auto", matmul=INT4)
    tried = [np.ones(8, np.float32), *(formula(X, W[:2], n / 10) for n in range(11))]
    errors = [sum(np.square(product(X, w, s) - X @ w).sum() for w in W[:2]) for s in tried]
    assert min(errors) < 0.5 * errors[0]
    for layer in "qk":
        assert_same_bits(factors(policy, layer), tried[np.argmin(errors)])
    assert str(policy.precision("exact")) == "int4/channel, smooth=none"


def convolve(w, x, groups):
    numbers = "NWC", "WIO", "NWC"
    w = w[:, : 8 // groups]
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, numbers, groups)[0]


def by_group(w):
    """A kernel in two groups, with each of the 8 channels' weights along the last axis but one."""
    return np.concatenate([w[:, :4, :4], w[:, :4, 4:]], 1)


CASES = {
    "convolution": (lambda w, x: convolve(w, x, 2), by_group(W)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, np.int32([10, 0, 14])), W),
    "two summed axes": (
        lambda w, x: jnp.einsum(
            "tab,boa->to", x.reshape(-1, 2, 4), w[0].reshape(2, 4, 8).transpose(1, 2, 0)
        ),
        W[0],
    ),
    "computed": (lambda w, x: x @ (w[0] + w[1] @ w[2]), W[0] + W[1] @ W[2]),
    "checkpointed": (jax.checkpoint(lambda w, x: x @ w[0]), W[0]),
}


@pytest.mark.parametrize("name", sweep(list(CASES), quick=np.s_[:2]))
def test_each_kind_of_matmul_is_smoothed_by_input_channel_and_keeps_its_function(name):
    function, weights = CASES[name]
    _, policy = smoothed(function, W, X)
    (rule,) = policy.rules
    found = rule.precision.smooth.factors
    if name == "two summed axes":  # in the order that JAX sums them
        found, weights = np.sort(found), None
    expected = np.sort(formula(X, W[0])) if weights is None else formula(X, weights)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    exact = function(W, X)
    np.testing.assert_allclose(gf.simulate(function, policy)(W, X), exact, rtol=1e-4, atol=1e-3)
    coarse = gf.Precision(activations=gf.Quantizer("int4", scale="tensor"))
    outputs = (gf.simulate(function, p)(W, X) for p in (gf.Policy(coarse, policy), coarse))
    ours, plain = (np.square(y - exact).mean() for y in outputs)
    assert ours < 0.8 * plain


def test_each_layer_of_a_scanned_stack_has_its_own_factors_or_none():
    def model(p, x):
        return lax.scan(lambda x, w: (x @ w, None), x, p["blocks"]["w"])[0]

    params, precision = {"blocks": {"w": W}}, gf.Precision(matmul=INT4, smooth=0.5)
    policy = gf.Policy(precision, gf.Rule("blocks.1", gf.Precision(smooth=False)))
    _, policy = gf.quantize_model(model, policy, [(params, X)])
    first, last = factors(policy, "blocks.0"), factors(policy, "blocks.2")
    np.testing.assert_allclose(last, formula(X @ W[0] @ W[1], W[2]), rtol=1e-5)
    expected = product(product(product(X, W[0], first), W[1], np.ones(8, "f4")), W[2], last)
    np.testing.assert_allclose(
        gf.simulate(model, policy)(params, X), expected, rtol=1e-4, atol=1e-3
    )


def test_a_layers_factors_do_not_reach_its_descendants():
    def model(p, x):
        return x @ p["a"]["kernel"][:, :4] @ p["a"]["b"]["kernel"]

    params = {"a": {"kernel": W[0], "b": {"kernel": W[1, :4]}}}
    policy = gf.Policy(gf.Precision(smooth=0.5), gf.Rule("a.b", gf.Precision(smooth=False)))
    _, policy = gf.quantize_model(model, policy, [(params, X)])
    assert len(factors(policy, "a")) == 8 and policy.precision("a.b").smooth == "off"


def test_calibration_and_gptq_see_the_smoothed_operands():
    weights, static = gf.Quantizer(INT4, rounding="gptq"), gf.Quantizer("int8", scale="calibrated")
    found = smoothed(dense, W[0], X, weights=weights, activations=static)
    s, (array,) = formula(X, W[0]), found.arrays["weight"]
    step = np.abs(X / s).max() / np.float32(127)
    assert found[1].precision("weight").activations.scale.value == step
    expected = round_by_gptq(W[0] * s[:, None], (X / s).T @ (X / s), INT4)
    np.testing.assert_array_equal(array.codes, expected.codes)
    y = np.rint(X / s / step) * step @ expected.decode()
    np.testing.assert_allclose(gf.simulate(dense, found[1])(found[0], X), y, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_gptq_takes_a_grouped_convolutions_factors_by_group_and_place():
    def model(w, x):
        numbers = "NWC", "WIO", "NWC"
        return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, numbers, 2)

    found = smoothed(
        model, W[:, :4], X, weights=gf.Quantizer("int8", scale="channel", rounding="gptq")
    )
    s = factors(found[1])
    for group, array in enumerate(found.arrays["weight"]):
        own = np.s_[4 * group : 4 * group + 4]
        expected = W[:, :4, own] * s[own, None]
        np.testing.assert_allclose(array.decode().reshape(3, 4, 4), expected, atol=0.2)


def test_a_channel_of_zeros_gets_the_median_factor():
    x = X * (np.arange(8) != 3)
    expected = formula(x, W[0])
    expected[3] = np.median(np.delete(expected, 3))
    assert_same_bits(factors(smoothed(dense, W[0], x)[1]), expected)


def test_gf_nn_layers_take_the_factors_and_gradients_pass_through_them():
    layer = gf.nn.Linear(8, 8, kernel_init=lambda *_: jnp.array(W[0]), rngs=nnx.Rngs(0))
    layer = nnx.Sequential(layer)
    _, policy = gf.quantize_model(layer, gf.Precision(weights=INT4, smooth=0.5), [(X,)])
    gf.nn.set_policy(layer, policy)
    s = formula(X, W[0])[:, None]
    np.testing.assert_allclose(layer(X), X @ (int4(W[0] * s, 0) / s), rtol=1e-4, atol=1e-4)
    gradient = nnx.grad(lambda layer: layer(X).sum())(layer).layers[0].kernel[...]
    np.testing.assert_allclose(gradient, X.sum(0)[:, None] * np.ones(8), rtol=1e-4)


OPEN = gf.Precision(matmul=INT4, smooth=0.5)
STATIC = gf.Precision(activations=gf.Quantizer("int8", scale="calibrated"), smooth="auto")


@pytest.mark.parametrize(
    "call",
    [
        lambda: gf.matmul(X, W[0], OPEN),
        lambda: gf.simulate(dense, OPEN)(W[0], X),
        lambda: gf.calibrate(dense, STATIC, [(W[0], X)]),
        lambda: gf.nn.set_policy(gf.nn.Linear(8, 8, rngs=nnx.Rngs(0)), OPEN),
    ],
)
def test_a_strength_is_refused_where_there_is_no_data(call):
    with pytest.raises(gf.GfjaxError, match=r"takes its factors from .* gf.quantize_model"):
        call()


def test_a_run_refuses_a_strength_before_it_trains(tmp_path):
    with pytest.raises(gf.GfjaxError, match="takes its factors from"):
        gf.runner.run("quickstart", tmp_path / "out", overrides=["arms.smoothed={smooth: auto}"])
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(
            (each, "a strength from 0 to 1")
            for each in (True, 1.5, -0.1, np.nan, "on", [], [[1], 2])
        ),
        *((each, "positive number") for each in ([1, 0], [1, np.nan], [np.inf])),
        ({"factors": "no!"}, "base64"),
        ({"strength": 0.5}, "got the keys strength"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused(given, message):
    with pytest.raises(gf.GfjaxError, match=f"smooth: .*{message}"):
        gf.Precision(smooth=given)


def test_what_smoothing_cannot_serve_is_refused_or_named():
    with pytest.raises(gf.GfjaxError, match="3 factors, and the matmul 8"):
        gf.matmul(X, W[0], gf.Precision(smooth=[1, 2, 3]))
    with pytest.raises(gf.GfjaxError, match="Inf or NaN"):
        smoothed(dense, W[0], X * np.float32(np.nan))
    with pytest.raises(gf.GfjaxError, match="no batch reaches"):
        smoothed(lambda w, x: lax.cond(x[0, 0] > 99, lambda: x @ w, lambda: x), W[0], X)
    with pytest.raises(gf.GfjaxError, match="changes with time"):
        gf.plan(dense, gf.Rule("*", OPEN, time=(0, 0.5)), W[0], X)
    with pytest.raises(gf.GfjaxError, match="delayed scaling"):
        gf.plan(dense, gf.Policy("fp8-delayed", gf.Precision(smooth=0.5)), W[0], X)
    with pytest.raises(gf.GfjaxError, match="divides its inputs"):
        gf.optim.round_params(W[0], gf.plan(dense, OPEN, W[0], X), role="weights")
    plan = gf.plan(lambda w, x: x @ x.T, gf.Precision(smooth=0.5), W[0], X)
    assert "`smooth` rounds nothing here: no matmul there applies a weight" in plan.warnings()[0]


def test_a_policy_with_no_smoothing_keeps_the_text_that_ids_hash():
    assert "smooth" not in gf.display.full_repr(gf.Precision("gf16"))
    assert gf.Precision(smooth=0) != gf.Precision(smooth=False)
