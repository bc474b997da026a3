"""Each kind of model under each analysis, with one name for each layer throughout."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import gfjax as gf
from tests.checkpoints import write_checkpoint
from tests.support import assert_same_bits, normal, sweep

X, TOKENS = normal(0, 3, 16, 8), np.arange(48).reshape(3, 2, 8) * 7 % 11
INT8 = gf.Quantizer("int8", scale="calibrated")
GPTQ = gf.Quantizer("int4", scale="channel", rounding="gptq")


def called(module, x):
    return module(x)


def transformer():
    return gf.models.Transformer(vocab=11, layers=1, width=8, heads=2, context=8, rngs=nnx.Rngs(0))


def plain(folder):
    def apply(p, x):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["blocks"]["w"])[0]
        return lax.ragged_dot(x, p["experts"]["w"], np.int32([6, 10]))

    return apply, {"blocks": {"w": normal(1, 2, 8, 8) / 3}, "experts": {"w": normal(2, 2, 8, 4)}}, X


def in_linen(folder):
    model = linen.Sequential([linen.Conv(8, (3,)), linen.relu, linen.Dense(4)])
    return model.apply, model.init(jax.random.key(0), X[0]), X


def in_nnx(folder):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 4, rngs=rngs)
    return called, nnx.Sequential(*layers), X


def in_equinox(folder):
    return lambda m, x: jax.vmap(m)(x), eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0)), X


KINDS = {
    "function": plain,
    "gf.nn": lambda folder: (called, transformer(), TOKENS),
    "linen": in_linen,
    "nnx": in_nnx,
    "equinox": in_equinox,
    "hub": lambda folder: (
        called,
        gf.models.load_pretrained(write_checkpoint(folder / "model", "gpt_neox")),
        TOKENS,
    ),
}


@pytest.mark.parametrize("kind", sweep(list(KINDS), quick=np.s_[:2]))
def test_every_analysis_takes_every_kind_of_model(kind, tmp_path):
    apply, params, (x, *others) = KINDS[kind](tmp_path)
    batches, exact = [(params, each) for each in others], apply(params, x)
    plan = gf.plan(apply, "gf16", params, x)
    layers = set(plan.layers)
    assert plan.reach() == 1 and len(layers) > 1

    def sqnr(policy, params=params):
        return gf.compare(exact, gf.simulate(apply, policy)(params, x)).sqnr_db

    assert 40 < sqnr("gf16") < 100
    facts = gf.analysis.telemetry(lambda *given: apply(*given).sum(), "gf16")(params, x)
    assert {name for name, roles in facts.items() if "gradients" in roles} == layers
    assert 15 < sqnr(gf.calibrate(apply, gf.Precision(matmul=INT8, outputs=INT8), batches)) < 60

    found = gf.quantize_model(apply, gf.Precision(weights=GPTQ, activations=INT8), batches)
    assert set(found.arrays) == {name for name in layers if not name.endswith(("scores", "mix"))}
    assert 8 < sqnr(found[1], found[0]) < 40

    table = gf.analysis.sensitivity(apply, ["e5m3"])(params, x)
    assert set(table) == layers and all(row["e5m3"] > 0 for row in table.values())
    options = {"args": (params, x), "held_out": batches, "formats": ["e5m3", "gf16"]}
    searched = gf.runner.search(apply, tmp_path / "out", max_kl=1e-4, progress=False, **options)
    assert set(searched["schedule"]) == layers


def test_a_module_takes_its_own_calibration_under_simulate_and_under_set_policy():
    model, (x, *others) = transformer(), TOKENS
    policy = gf.Precision(matmul=INT8, outputs=INT8, cache=INT8)
    policy = gf.calibrate(model, policy, [(x,), *((each,) for each in others)])
    facts = gf.analysis.telemetry(lambda p: nnx.merge(nnx.graphdef(model), p)(x).sum(), policy)
    scores = facts(nnx.state(model))["blocks.0.attn.scores"]
    assert scores["outputs"]["overflow_share"] < 0.01 and scores["keys"]["sqnr_db"] > 35
    assert gf.compare(model(x), gf.simulate(model, policy)(x)).sqnr_db > 20


@pytest.mark.parametrize(
    ("name", "other", "precision"),
    [
        ("*.attn.scores", "*.attn.matmul1", "e5m2"),
        ("*.mix", "*.matmul2", "e5m2"),
        ("head", "embed.reuse1", "e5m2"),
        ("*.attn", "*.qkv", gf.Precision(cache="e5m2")),
    ],
)
def test_a_layer_answers_to_its_number_too(name, other, precision, tmp_path):
    model = gf.models.load_pretrained(write_checkpoint(tmp_path, "gpt2"))
    first, second = (gf.simulate(model, gf.Rule(n, precision))(TOKENS[0]) for n in (name, other))
    assert_same_bits(first, second)
    assert gf.compare(model(TOKENS[0]), first).sqnr_db < 80


def test_a_decoder_with_a_tied_head_comes_back_untied_and_equals_the_traced_result(tmp_path):
    model = gf.models.load_pretrained(write_checkpoint(tmp_path, "gpt2"))
    policy = gf.Precision(weights=GPTQ)
    found = gf.quantize_model(model, policy, [(x,) for x in TOKENS])
    assert_same_bits(found[0].embed.embedding[...], model.embed.embedding[...])
    assert_same_bits(found[0].head.kernel[...], found.arrays["head"][0].decode())
    traced = gf.quantize_model(called, gf.Rule("blocks.0", policy), [(model, x) for x in TOKENS])
    for layer, (array,) in traced.arrays.items():
        assert (array.codes == found.arrays[layer][0].codes).mean() > 0.98
