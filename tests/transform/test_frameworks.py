"""`simulate` on stock Flax Linen, Flax NNX and Equinox models, and on our own."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, normal

KEY = jax.random.key(0)
IMAGES = normal(0, 32, 6, 6, 1)
LABELS = (IMAGES.mean((1, 2, 3)) > 0).astype(int)
TOKENS = (np.arange(8) + np.arange(4)[:, None]) % 7


@pytest.fixture(autouse=True)
def _the_frameworks_promote():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def losses_while_training(loss, params, steps=40):
    tx = optax.adam(0.02)

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = tx.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    return lax.scan(step, (params, tx.init(params)), length=steps)[1]


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        mask = linen.make_causal_mask(x[..., 0])
        x += linen.MultiHeadDotProductAttention(2, name="attn")(linen.LayerNorm()(x), mask=mask)
        return x + linen.Dense(8)(linen.gelu(linen.Dense(16)(x))), None


class ScannedTransformer(linen.Module):
    @linen.compact
    def __call__(self, tokens, *, train):
        assert train is True  # it stays a Python value
        embed = linen.Embed(7, 8)
        stack = linen.scan(
            linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=5
        )
        return embed.attend(stack(name="layers")(embed(tokens), None)[0])


@pytest.mark.slow
def test_a_scanned_linen_transformer_trains_under_the_golden_schedule():
    model = ScannedTransformer()
    params = jax.jit(lambda: model.init(KEY, TOKENS, train=True))()
    plan = gf.plan(model.apply, "golden", params, TOKENS, train=True)
    inner = [
        "attn.query",
        "attn.key",
        "attn.value",
        "attn.matmul1",
        "attn.matmul2",
        "attn.out",
        "Dense_1",
        "Dense_0",
    ]
    assert list(plan.layers) == [
        *(f"layers.{i}.{name}" for i in range(5) for name in inner),
        "Embed_0.reuse1",
    ]
    assert [str(plan.layers[f"layers.{i}.attn.matmul1"][0]) for i in (0, 1, 4)] == [
        "fp16",
        "gf16",
        "bf16",
    ]
    low = gf.simulate(model.apply, plan)
    losses = losses_while_training(
        lambda p: entropy(low(p, TOKENS, train=True), (TOKENS + 1) % 7), params
    )
    assert losses[-1] < losses[0] / 10


def test_an_equinox_mlp_trains_and_a_module_may_be_simulated_itself():
    model = eqx.nn.MLP(36, 2, 16, 2, key=KEY)
    params, static = eqx.partition(model, eqx.is_array)
    x, precision = IMAGES.reshape(32, 36), gf.Precision(matmul="e4m3")
    assert list(gf.plan(model, precision, x[0]).layers) == ["layers.0", "layers.1", "layers.2"]
    loss = gf.simulate(lambda model: entropy(jax.vmap(model)(x), LABELS), precision)
    losses = losses_while_training(lambda p: loss(eqx.combine(p, static)), params)
    assert losses[-1] < losses[0] / 10
    logits = jax.vmap(gf.simulate(model, precision))(x)
    assert float(entropy(logits, LABELS)) == pytest.approx(float(losses[0]), rel=1e-5)
    assert float(entropy(jax.vmap(model)(x), LABELS)) != pytest.approx(float(losses[0]), rel=1e-5)


class ConvNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(36, 2, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(self.dropout(nnx.relu(self.norm(self.conv(x)))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def test_an_nnx_convolutional_network_trains():
    model = ConvNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: entropy(gf.simulate(m, "gf16")(IMAGES), LABELS))(
            model
        )
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 4
    assert model.dropout.rngs.count[...] == 60


@pytest.mark.parametrize(
    "call",
    [
        lambda model: gf.simulate(model, "fp32")(IMAGES),
        lambda model: gf.simulate(model.__call__, "fp32")(IMAGES),
        lambda model: gf.simulate(lambda m, x: m(x), "fp32")(model, IMAGES),
    ],
)
def test_an_nnx_modules_state_moves_as_it_would_without_a_policy(call):
    ours, theirs = ConvNet(nnx.Rngs(0)), ConvNet(nnx.Rngs(0))
    assert list(gf.plan(ours, "gf16", IMAGES).layers) == ["conv", "head"]
    for _ in range(2):
        with jax.disable_jit():  # or Flax's side alone would be fused, which can move a last bit
            assert_same_bits(call(ours), theirs(IMAGES))
    assert_same_bits(ours.norm.var[...], theirs.norm.var[...])


@pytest.mark.slow
@pytest.mark.sample
def test_on_our_transformer_it_agrees_with_set_policy():
    def build():
        return gf.models.Transformer(
            vocab=7, layers=2, width=16, heads=2, context=8, rngs=nnx.Rngs(0)
        )

    def results(model, wrap):
        return jax.tree.leaves(
            nnx.jit(nnx.value_and_grad(lambda m: entropy(wrap(m)(TOKENS), TOKENS)))(model)
        )

    policy, layered = gf.Precision(matmul="gf16"), build()
    gf.nn.set_policy(layered, policy)
    simulated = results(build(), lambda m: gf.simulate(m, policy))
    expected, plain = results(layered, lambda m: m), results(build(), lambda m: m)
    assert (
        gf.compare(expected[1:], simulated[1:]).sqnr_db
        > gf.compare(plain[1:], simulated[1:]).sqnr_db + 15
    )
    assert float(simulated[0]) == pytest.approx(float(expected[0]), rel=1e-6)
    names = [
        name
        for name in gf.plan(build(), policy, jnp.array(TOKENS)).layers
        if name.startswith("blocks.1")
    ]
    assert names == [
        f"blocks.1.{n}"
        for n in ("attn.qkv", "attn.scores", "attn.mix", "attn.out", "mlp.up", "mlp.down")
    ]
