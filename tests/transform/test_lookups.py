"""The role `embeddings` under `simulate`, against the same model with its tables rounded."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, normal

TOKENS = np.array([3, 1, 3, 0])
PARAMS = {
    "embed": {"table": normal(0, 6, 8) * np.float32([1, 2, 3, 4, 5, 60])[:, None]},
    "places": {"table": normal(1, 5, 8)},
    "head": {"w": normal(2, 8, 6)},
}
BLOCKS = gf.Quantizer("int4", scale=gf.Scale(block=4))
TENSOR = gf.Quantizer("int8", scale="tensor")
LOOK_UPS = {
    "index": lambda table, tokens: table[tokens],
    "take": lambda table, tokens: jnp.take(table, tokens, 0),
    "columns": lambda table, tokens: table.T[:, tokens].T,
    "slices": lambda table, tokens: lax.map(lambda token: table[token], tokens),
    "one-hot": lambda table, tokens: jax.nn.one_hot(tokens, 6) @ table,
}


def model(p, tokens):
    return (p["embed"]["table"][tokens] + p["places"]["table"][:4]) @ p["head"]["w"]


@pytest.mark.parametrize("name", LOOK_UPS)
@pytest.mark.parametrize("q", [BLOCKS, TENSOR])
def test_a_table_is_rounded_along_its_rows_and_gradients_pass_straight_through(name, q):
    table = PARAMS["embed"]["table"]
    y, back = jax.vjp(
        lambda t: gf.simulate(LOOK_UPS[name], gf.Precision(embeddings=q))(t, TOKENS), table
    )
    np.testing.assert_array_equal(y, np.asarray(gf.quantize(table, q))[TOKENS])
    np.testing.assert_array_equal(back(jnp.ones_like(y))[0][:, 0], [1, 1, 0, 2, 0, 0])


def test_a_rule_names_a_table_and_other_layers_keep_their_names():
    def rounded(*names):
        return PARAMS | {n: {"table": gf.quantize(PARAMS[n]["table"], TENSOR)} for n in names}

    precision = gf.Precision(embeddings=TENSOR)
    for policy, names in (
        (precision, ["embed", "places"]),
        (gf.Rule("places", precision), ["places"]),
    ):
        found = gf.simulate(model, policy)(PARAMS, TOKENS)
        np.testing.assert_allclose(found, model(rounded(*names), TOKENS), atol=1e-5)
    plan = gf.plan(model, gf.Rule("embed", precision), PARAMS, TOKENS)
    assert list(plan.layers) == ["embed", "places", "head"] and not plan.warnings()
    assert plan.left_in_float32()[-1] == "the parameters places"
    assert plan.evidence.lookups["embed.table"][:3] == (["embed"], 6, 8)
    assert list(gf.plan(model, "gf16", PARAMS, TOKENS).layers) == ["head"]


def test_a_tied_head_takes_the_table_as_it_is_stored():
    def tied(table, tokens):
        return table[tokens] @ table.T

    table = PARAMS["embed"]["table"]
    found = gf.simulate(tied, gf.Precision(embeddings=BLOCKS))(table, TOKENS)
    np.testing.assert_allclose(found, gf.quantize(table, BLOCKS)[TOKENS] @ table.T, atol=1e-3)


def test_each_frameworks_embedding_is_found():
    precision, table = gf.Precision(embeddings=BLOCKS), jnp.asarray(PARAMS["embed"]["table"])
    layer = nnx.Embed(6, 8, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
    for found in (
        gf.simulate(linen.Embed(6, 8).apply, precision)({"params": {"embedding": table}}, TOKENS),
        gf.simulate(layer, precision)(TOKENS),
        jax.vmap(gf.simulate(eqx.nn.Embedding(weight=table), precision))(TOKENS),
    ):
        assert_same_bits(found, gf.quantize(table, BLOCKS)[TOKENS])


def test_calibration_and_telemetry_see_the_whole_table():
    calibrated = gf.Precision(embeddings=gf.Quantizer("int8", scale="calibrated"))
    policy = gf.calibrate(model, calibrated, [(PARAMS, TOKENS)])
    scale = policy.precision("embed").embeddings.scale.value
    np.testing.assert_allclose(scale, np.abs(PARAMS["embed"]["table"]).max() / 127, rtol=1e-6)
    stats = gf.analysis.telemetry(lambda *given: model(*given).sum(), policy)(PARAMS, TOKENS)
    assert stats["embed"]["embeddings"]["count"] == 48
