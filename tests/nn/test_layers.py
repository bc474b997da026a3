import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gfjax as gf
from tests.support import assert_same_bits, equations, exact, normal

X = normal(0, 2, 5, 8)
TOKENS = np.array([[1, 2], [3, 0]])
LAYERS = {
    "Linear": ((8, 3), {"bias_init": nnx.initializers.normal(1.0)}, X),
    "Embed": ((4, 8), {}, TOKENS),
    "LayerNorm": ((8,), {"epsilon": 1e-3}, X),
    "RMSNorm": ((8,), {}, X),
    "BatchNorm": ((8,), {"momentum": 0.5}, X),
}
NOISY = gf.Quantizer("e4m3", rounding="stochastic")


def build(library, name):
    args, kwargs, _ = LAYERS[name]
    return getattr(library, name)(*args, **kwargs, rngs=nnx.Rngs(0))


@pytest.fixture(autouse=True)
def _flax_promotes():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_with_no_policy_it_is_flaxs_layer(name):
    ours, theirs, x = build(gf.nn, name), build(nnx, name), LAYERS[name][2]
    gf.nn.set_policy(ours, "e2m1")
    gf.nn.set_policy(ours, None)
    assert_same_bits(ours(x), theirs(x))
    states = [nnx.to_pure_dict(nnx.state(layer)) for layer in (ours, theirs)]
    jax.tree.map(assert_same_bits, *states)
    program = jax.make_jaxpr(lambda m, x: m(x))(ours, x)
    with jax.default_matmul_precision("highest"):
        assert str(program) == str(jax.make_jaxpr(lambda m, x: m(x))(theirs, x))


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_rounds_flaxs_result(name):
    ours, x = build(gf.nn, name), LAYERS[name][2]
    gf.nn.set_policy(ours, gf.Precision(outputs="e5m2"))
    assert_same_bits(ours(x), exact(build(nnx, name)(x), "e5m2"))


def test_linear_rounds_operands_and_the_sum_but_not_the_bias():
    layer = build(gf.nn, "Linear")
    gf.nn.set_policy(layer, gf.Precision(activations="e2m3", weights="e3m2", outputs="gf16"))
    product = (exact(X, "e2m3") @ exact(layer.kernel[...], "e3m2")).astype("f4")
    assert_same_bits(layer(X), exact(product + np.asarray(layer.bias[...]), "gf16"))


def test_an_embedding_table_is_an_operand_only_in_attend():
    layer = build(gf.nn, "Embed")
    gf.nn.set_policy(layer, gf.Precision(matmul="e2m3"))
    table = np.asarray(layer.embedding[...])
    assert_same_bits(layer(TOKENS), table[TOKENS])
    np.testing.assert_array_equal(layer.attend(X), exact(X, "e2m3") @ exact(table, "e2m3").T)


def test_attention_is_jaxs_causal_attention_on_turned_queries_and_keys():
    layer = gf.nn.Attention(8, 2, rngs=nnx.Rngs(0))
    q, k, v = (a.reshape(2, 5, 2, 4) for a in jnp.split(layer.qkv(layer.norm(X)), 3, -1))
    q, k = (gf.ops.rope(a, np.arange(5)[:, None]) for a in (q, k))
    with jax.numpy_rank_promotion("allow"):
        expected = layer.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(X.shape))
    np.testing.assert_allclose(layer(X), expected, atol=1e-5)
    gf.nn.set_policy(layer, "fp32")
    np.testing.assert_allclose(layer(X), expected, atol=1e-5)


class Stack(nnx.Module):
    """Its attribute names sort in another order than its layers run."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = gf.nn.Linear(8, 8, rngs=rngs)
        self.body = nnx.List([gf.nn.Linear(8, 8, rngs=rngs) for _ in range(2)])
        self.answer = gf.nn.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.answer(self.body[1](self.body[0](self.stem(x))))


def test_depth_follows_the_order_of_construction_even_after_a_merge():
    model, expected = nnx.merge(*nnx.split(Stack())), Stack()
    gf.nn.set_policy(model, gf.Policy.per_block(["e4m3", "gf16"]))
    gf.nn.set_policy(
        expected, gf.Policy("gf16", gf.Rule("stem", "e4m3"), gf.Rule("body.0", "e4m3"))
    )
    assert_same_bits(model(X), expected(X))


def test_a_jitted_step_is_traced_once_for_all_formats_and_models():
    traces = []

    @nnx.jit
    def step(model, x):
        traces.append(1)
        return model(x)

    outputs = set()
    for policy in (
        "fp32",
        "gf16",
        "bf16",
        "dlfloat16",
        "e2m1",
        "golden",
        gf.Precision(weights="e4m3"),
    ):
        gf.nn.set_policy(model := Stack(), policy)
        outputs.add(np.asarray(step(model, X)).tobytes())
    assert len(traces) == 1
    assert len(outputs) >= 6


@pytest.mark.slow
def test_time_and_key_may_be_traced_and_rules_may_differ_in_more_than_format():
    clipped = gf.Quantizer("e2m1", rounding="up", gradient="clipped")
    policy = gf.Policy(
        "gf16", gf.Rule("*", NOISY, time=(0.3, 0.6)), gf.Rule("stem", clipped, time=(0.6, 1))
    )

    def step(model, time, key):
        gf.nn.set_policy(model, policy, time=time, key=key)
        return model(X * 4), nnx.grad(lambda m: (m(X * 4) ** 2).sum())(model).stem.kernel[...]

    jitted, key = nnx.jit(step), jax.random.key(0)
    for time in (0.0, 0.3, 0.6, 1.0):
        for traced, eager in zip(jitted(Stack(), time, key), step(Stack(), time, key), strict=True):
            np.testing.assert_allclose(traced, eager, rtol=1e-5, atol=1e-4)
    assert (jitted(Stack(), 0.5, key)[0] != jitted(Stack(), 0.5, jax.random.key(1))[0]).any()


def test_precision_is_state_of_its_own_type_and_gets_no_gradient():
    gf.nn.set_policy(model := Stack(), "gf16")
    assert len(nnx.to_flat_state(nnx.state(model, gf.nn.PrecisionState))) == 4
    gradients = nnx.grad(lambda m: m(X).sum())(model)
    assert {path[-1] for path, _ in nnx.to_flat_state(gradients)} == {"kernel", "bias"}
    assert any(e.primitive.name == "gfjax_dot" for e in equations(jax.make_jaxpr(model)(X)))


def test_what_a_policy_cannot_reach_is_never_passed_over_in_silence():
    model = Stack()
    model.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="does not reach extra"):
        gf.nn.set_policy(model, "gf16")
    with pytest.raises(ValueError, match=r"no gf\.nn layers"):
        gf.nn.set_policy(model.extra, "gf16")
    with pytest.raises(ValueError, match="computes in bfloat16"):
        gf.nn.set_policy(gf.nn.LayerNorm(2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), "gf16")
    with pytest.raises(ValueError, match="needs a key"):
        gf.nn.set_policy(Stack(), NOISY)
    with pytest.raises(ValueError, match="from 0 to 1"):
        gf.nn.set_policy(Stack(), "gf16", time=100)
