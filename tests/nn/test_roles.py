"""The backward matmuls' own precisions, the KV cache and the residual stream."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gfjax as gf
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from gfjax.runner.model.experiment import load_config
from tests.support import assert_same_bits, normal, on_grid, through_layer

X, W, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
BLOCKS = gf.Quantizer("e2m1", scale=gf.Scale(4, "e8m0"))
q = gf.quantize


def switched(x, w, precision):
    """At a traced time, in a program that holds the plain rule too."""
    policy = gf.Policy(gf.Rule("*", BLOCKS, time=(0, 0.5)), gf.Rule("*", precision, time=(0.5, 1)))
    return jax.jit(lambda time: gf.simulate(lambda w, x: x @ w, policy, time=time)(w, x))(0.7)


WAYS = [
    gf.matmul,
    through_layer,
    switched,
    lambda x, w, p: jax.vmap(gf.simulate(lambda w, x: x @ w, p), (None, 0))(w, x),
]


def both_passes(function):
    y, back = jax.vjp(function, X, W)
    return jnp.stack([y, *back(G)])


@pytest.mark.parametrize("way", WAYS)
def test_reuse_gives_the_gradients_of_fake_quantization(way):
    precision = gf.Precision(weights=BLOCKS, activations=BLOCKS, backward="reuse")
    actual = jax.jit(lambda: both_passes(lambda x, w: way(x, w, precision)))()
    expected = both_passes(lambda x, w: q(x, BLOCKS) @ q(w, BLOCKS, axis=0))
    np.testing.assert_allclose(actual, expected, atol=2e-6)
    afresh = both_passes(lambda x, w: gf.matmul(x, w, gf.Precision(**precision.roles)))
    assert abs(afresh - expected)[1:].max((1, 2)).min() > 0.1


@pytest.mark.parametrize("way", WAYS)
def test_each_backward_matmul_may_have_a_precision_of_its_own(way):
    own = gf.Precision("e4m3", accumulator="e5m4")
    precision = gf.Precision(matmul=BLOCKS, input_grad="e3m2", weight_grad=own)
    expected = (
        q(X, BLOCKS) @ q(W, BLOCKS, axis=0),
        q(G, "e3m2") @ q(W, "e3m2").T,
        gf.matmul(X.T, G, own),
    )
    assert_same_bits(jax.jit(lambda: both_passes(lambda x, w: way(x, w, precision)))(), expected)


def test_both_of_attentions_backward_matmuls_give_input_gradients():
    precision = gf.Precision(input_grad="e3m2")
    scores = gf.simulate(lambda _, a, b: a @ b, precision)
    g = q(G, "e3m2")
    expected = g @ q(W, "e3m2").T, q(X, "e3m2").T @ g
    assert_same_bits(both_passes(lambda a, b: scores({}, a, b))[1:], expected)
    layer = gf.nn.attention.Product("ij,jk->ik")
    gf.nn.set_policy(layer, precision)
    assert_same_bits(both_passes(layer)[1:], expected)


def test_a_custom_rule_that_they_cannot_reach_is_named():
    matmul = jax.custom_vjp(lambda w, x: x @ w)
    matmul.defvjp(lambda w, x: (x @ w, (w, x)), lambda kept, g: (kept[1].T @ g, g @ kept[0].T))
    with pytest.warns(gf.PolicyWarning, match="a custom derivative rule"):
        gf.simulate(matmul, gf.Precision(weights=BLOCKS, backward="reuse"))(W, X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backward": "again"}, "unknown backward mode"),
        ({"weight_grad": gf.Precision(weights="bf16")}, "not `weights`"),
        ({"input_grad": gf.Precision(arithmetic="bf16")}, "no meaning for one backward matmul"),
        ({"input_grad": gf.Quantizer("e4m3", scale="delayed")}, "one history"),
        ({"matmul": gf.Quantizer("e4m3", hadamard=4), "backward": "reuse"}, "cannot reuse"),
        ({"cache": gf.Quantizer("e4m3", scale="delayed")}, "for a matmul's operands"),
        ({"optimizer": {}}, "name a field"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.matmul(X, W, gf.Precision(**settings))


def test_the_new_settings_read_from_yaml_and_back():
    data = {"matmul": "mxfp8", "backward": "reuse", "cache": "int4", "residual": "fp32"}
    data |= {"input_grad": "bf16", "weight_grad": {"compute": "fp16"}}
    policy = Syntax().policy(data | {"optimizer": {"mu": "e4m3", "nu": {"format": "bf16"}}})
    data |= {"weight_grad": gf.Precision("fp16"), "optimizer": {"nu": "bf16", "mu": "e4m3"}}
    assert policy == gf.Policy(gf.Precision(**data)) == Syntax().policy(policy_as_data(policy))


def decoder():
    return gf.models.Transformer(vocab=9, layers=1, width=8, heads=2, context=4, rngs=nnx.Rngs(0))


TOKENS = np.array([[1, 5, 2, 7]])


@pytest.mark.parametrize("simulated", [False, True])
def test_the_cache_rounds_each_tokens_head_after_rope(simulated):
    attention = gf.nn.Attention(8, 2, kv_heads=1, rngs=nnx.Rngs(0))
    stored, precision = gf.Quantizer("int3", scale="channel"), gf.Precision(cache="int3")
    queries, k, v = jnp.split(attention.qkv(attention.norm(X)), [8, 12], -1)
    queries, k = gf.ops.rope(queries.reshape(8, 2, 4).swapaxes(0, 1)), gf.ops.rope(k)
    weights = gf.ops.softmax(queries @ q(k, stored).T / 2, mask=np.tri(8, dtype=bool))
    expected = attention.out((weights @ q(v, stored)).swapaxes(0, 1).reshape(8, 8))
    assert abs(attention(X[None])[0] - expected).max() > 0.01
    if not simulated:
        gf.nn.set_policy(attention, precision)
    low = gf.simulate(attention, precision) if simulated else attention
    np.testing.assert_allclose(low(X[None])[0], expected, atol=1e-6)


def test_telemetry_sees_the_new_roles_and_passes_other_results_through():
    precision = gf.Precision(cache="int4", weight_grad="e2m1", outputs="bf16", residual="e5m2")
    watch = gf.analysis.telemetry(lambda m: (m(TOKENS).sum(), {"a": 1.0}), precision, has_aux=True)
    facts, aux = jax.eval_shape(watch, decoder())
    assert list(aux) == ["a"]
    new = {"keys", "values", "weight_grad", "residual"}
    assert {
        k.removeprefix("blocks.0."): new & set(v) for k, v in facts.items() if new & set(v)
    } == {
        "embed": {"residual"},
        "attn.scores": {"keys"},
        "attn.mix": {"values"},
        **dict.fromkeys(("attn.qkv", "mlp.up", "head"), {"weight_grad"}),  # noqa: RUF024
        **dict.fromkeys(("attn.out", "mlp.down"), {"weight_grad", "residual"}),  # noqa: RUF024
    }
    with pytest.raises(gf.GfjaxError, match="has_aux=True"):
        gf.analysis.telemetry(lambda w: (jnp.sum(w @ w), w), "gf16")(W)


def test_a_gradient_that_has_underflowed_on_its_way_has_no_sqnr_and_a_flag():
    def loss(p, x):
        return 1e-9 * (x @ p["a"] @ p["b"]).sum()

    watch = gf.analysis.telemetry(loss, gf.Precision(gradients="e4m3", input_grad="e4m3"))
    facts = jax.jit(watch)({"a": W, "b": W}, X)
    assert (
        facts["b"]["input_grad"]["underflow_share"] == 1 and not facts["b"]["gradients"]["all_zero"]
    )
    assert facts["a"]["gradients"]["all_zero"] and np.isnan(facts["a"]["gradients"]["sqnr_db"])


def test_fp16_amp_overflows_a_weight_gradient_and_keeps_the_residual_stream_in_float32():
    policy = Syntax(train={}).policy("fp16-amp")
    x = np.full((64, 8), 64, np.float32)  # and so the gradient is 64 · 64 · 1000 = 4,096,000
    assert jnp.isinf(jax.grad(lambda w: 1000 * through_layer(x, w, policy).sum())(W)).all()
    gf.nn.set_policy(model := decoder(), policy)
    rows = model.first_rows(TOKENS)
    assert on_grid(model.blocks[0].mlp(rows), "fp16")
    assert not on_grid(rows, "fp16") and not on_grid(model.blocks[0](rows, 4), "fp16")


def test_bits_and_bytes_follow_the_roles():
    arms = {
        "plain": "fp32",
        "weights": {"weights": "mxfp4", "params": "bf16"},
        "tensor": {"weights": "nvfp4"},
        "reuse": {"weights": {"format": "int4", "scale": "channel"}, "backward": "reuse"},
        "own": {"matmul": "e4m3", "weight_grad": "bf16", "input_grad": "bf16"},
        "cache": {"cache": "e4m3"},
    }
    experiment = load_config({"model": {"layers": 1, "width": 32, "context": 8}, "arms": arms})
    architecture = experiment.architecture(64)
    size = {n: arm.weight_bytes(architecture.shapes.params) for n, arm in experiment.arms.items()}
    matrices, others = 32 * (96 + 32 + 128 + 128 + 64), 32 * (64 + 3)
    assert size["plain"] == size["cache"] == 4 * (matrices + others)
    assert size["weights"] == matrices * 4.25 / 8 + 2 * others
    assert size["tensor"] == matrices * 4.5 / 8 + 5 * 4 + 4 * others
    assert size["reuse"] == matrices / 2 + 4 * (96 + 32 + 128 + 32 + 64) + 4 * others
    bits = {name: arm.bits(architecture) for name, arm in experiment.arms.items()}
    attention = 2 * 8 * 32 / (matrices + 2 * 8 * 32)
    assert bits["own"] == pytest.approx((2 * 8 + 4 * 16) / 6)
    assert bits["cache"] == pytest.approx(32 - attention * 24 / 6)
