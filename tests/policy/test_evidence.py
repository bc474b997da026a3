"""A policy that will not do what it says is warned of, and one that does is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.files import bundled
from gfjax.models.decoder import Decoder
from gfjax.models.families import FAMILIES
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from gfjax.runner.model.experiment import load_config
from tests.support import matmul_types, normal

W, X = gf.Precision(weights="e2m1"), normal(0, 4, 4)
TOKENS = np.zeros((1, 4), np.int32)


@pytest.fixture(scope="module")
def model():
    return gf.models.Transformer(vocab=9, layers=1, width=8, heads=2, context=4, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (gf.Rule("embed", "mxfp4"), "`matmul` rounds nothing in embed: there is no matmul"),
        (gf.Rule("*.attn.scores", W), "`weights` rounds nothing in .*scores: no matmul there has"),
        (gf.Rule("*.scores", gf.Precision(weights="e2m1", activations="e2m1")), "`weights`"),
        (gf.Rule("*.mix", gf.Precision(weight_grad="bf16")), "`weight_grad`"),
        (gf.Rule("*.mlp", gf.Precision(cache="int4")), "`cache`"),
        (gf.Rule("head", gf.Precision(arithmetic="bf16")), "`arithmetic`"),
        (gf.Rule("*.gelu", gf.Precision(accumulator="bf16")), "`accumulator`"),
        (gf.Precision(params="e2m1"), "`params` rounds nothing here: only gf.optim"),
        (gf.Policy(gf.Rule("head", "bf16"), "gf16"), "a later rule sets it"),
    ],
)
def test_a_role_that_rounds_nothing_is_warned_of(model, policy, message):
    with pytest.warns(gf.PolicyWarning, match=message) as caught:
        gf.nn.set_policy(nnx.clone(model), policy)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    "policy",
    [
        W,
        gf.Rule("embed", "gf16"),
        gf.Rule("*.scores", gf.Precision(matmul="e4m3", gradients="e5m2")),
        gf.Rule("*.scores", gf.Precision(weights="fp32")),
        gf.Precision("gf16", storage="bf16"),
        gf.Rule("*.attn", gf.Precision(cache="int4")),
    ],
)
def test_a_policy_that_acts_is_silent_and_so_is_its_stored_form(model, policy):
    for each in (policy, Syntax().policy(policy_as_data(gf.Policy(policy)))):
        gf.nn.set_policy(nnx.clone(model), each)  # the suite makes a PolicyWarning an error


def test_an_embedding_that_is_also_the_head_has_a_matmul():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = gf.nn.Embed(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.embed.attend(self.embed(tokens))

    gf.nn.set_policy(tied := Tied(), "mxfp4")
    assert (tied(TOKENS) != Tied()(TOKENS)).any()


@pytest.mark.parametrize("name", bundled())
def test_the_bundled_configs_are_silent(name):
    assert {tuple(arm.plan.shortfalls()) for arm in load_config(name).arms.values()} == {()}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_golden_schedule_is_silent_on_each_family(kind):
    sizes = {"vocab_size": 8, "num_hidden_layers": 5, "hidden_size": 16, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 4, "sliding_window": None}
    config = FAMILIES[kind].read_config(sizes | {"model_type": kind, "num_key_value_heads": 2})
    gf.nn.set_policy(decoder := nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0))), "golden")
    assert decoder.head.rounders.weights is not None


@pytest.mark.parametrize(
    "call",
    [
        lambda: gf.optim.round_params({"w": X}, "mxfp4"),
        lambda: gf.optim.round_params({"w": X}, gf.Precision(optimizer="bf16")),
        lambda: gf.optim.simulate(optax.adam(1.0), "bf16"),
        lambda: gf.optim.simulate(optax.sgd(1.0), gf.Precision(optimizer="bf16")).init(X),
        lambda: gf.matmul(X, X, gf.Precision(cache="int4")),
        lambda: gf.ops.gelu(X, precision="mxfp8"),
        lambda: gf.simulate(jnp.matmul, gf.Precision(storage="bf16"))(X, X),
        lambda: gf.simulate(jnp.matmul, gf.Precision("bf16", cache="int4"))(X, X),
    ],
)
def test_so_is_a_function_that_has_no_use_for_what_it_is_given(call):
    with pytest.warns(gf.PolicyWarning, match="rounds nothing"):
        call()


def test_the_plan_shows_what_happens_and_lists_the_warnings_that_simulate_gives():
    def attention(p, x):
        return jnp.tanh(x @ p["q"]["w"] + p["q"]["b"][None]) @ x.T

    params = {"q": {"w": X, "b": X[0]}}
    policy = gf.Policy(W, gf.Rule("matmul1", W))
    plan = gf.plan(attention, policy, params, X)
    assert str(plan).splitlines()[:6] == [
        "layer    depth  time    precision     matmul",
        "q        0      0 to 1  weights=e2m1  activation (fp32) @ weight (e2m1)",
        "matmul1  0      0 to 1  fp32          activation (fp32) @ activation (fp32)",
        "left in float32: activations; gradients; outputs; arithmetic; accumulator; the "
        "parameters q.b",
        "operations that stay float32: add, tanh. "
        "To round them all, set `arithmetic` and `accumulator` too",
        "the policy reaches 50.0% of the multiply-adds",
    ]
    with pytest.warns(gf.PolicyWarning) as caught:
        gf.simulate(attention, policy)(params, X)
    assert [str(each.message) for each in caught] == plan.warnings()


@pytest.mark.parametrize("inside", [lambda f: f, jax.jit])
def test_examples_that_share_one_noise_are_warned_of(inside):
    noisy, key = gf.Quantizer("e2m1", rounding="stochastic"), jax.random.key(0)
    rows = np.full((1024, 4), 0.7, np.float32)

    def low(x, key):
        return gf.simulate(lambda w, x: x @ w, gf.Precision(activations=noisy), key=key)(
            np.eye(4, dtype="f"), x
        )

    for function in (low, lambda x, key: gf.quantize(x, noisy, key=key)):
        with pytest.warns(gf.PolicyWarning, match=r"one noise.*jax\.random\.split"):
            jax.vmap(inside(function), (0, None))(rows, key)
    apart = jax.vmap(inside(low))(rows, jax.random.split(key, 1024))
    assert abs(apart.mean() - 0.7) < 0.015


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_layers_with_no_policy_multiply_in_float32_on_every_device(model, platform):
    def both(model):
        return model(TOKENS), model.embed.attend(jnp.ones(8))

    assert set(matmul_types(jax.jit(both).trace(model), platform)) == {"fp32"}


class WithBareMatmul(nnx.Module):
    def __init__(self, vocab, rngs):
        self.embed = gf.nn.Embed(vocab, 4, rngs=rngs)
        self.head = gf.nn.Linear(4, vocab, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.head(x @ x.mT @ x)


def test_a_bare_matmul_is_told_of_and_telemetry_goes_by_the_runners_rule():
    config = {"model": {"factory": f"{__file__}:WithBareMatmul"}, "arms": {"a": "gf16", "b": W}}
    arms = load_config(config).arms
    (told,) = arms["a"].plan.warnings()
    assert "`outputs` rounds the results of matmuls alone" in told and not arms["b"].plan.warnings()
    watch = gf.analysis.telemetry(lambda model: model(TOKENS).sum(), "gf16")
    model = WithBareMatmul(4, nnx.Rngs(0))
    with pytest.warns(gf.PolicyWarning, match="a matmul outside its gf.nn layers"):
        assert list(jax.eval_shape(watch, model)) == list(arms["a"].plan.layers)
    gf.nn.set_policy(model, "gf16")  # now its layers round for themselves
    with pytest.warns(gf.PolicyWarning, match="does not reach a matmul outside"):
        assert list(jax.eval_shape(watch, model)) == ["embed", "head"]
