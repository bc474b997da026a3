"""The role `embeddings` in gf.nn: a table is rounded as it is looked up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gfjax as gf

TOKENS = jnp.array([[3, 0, 3], [5, 1, 2]])


def embed():
    layer = gf.nn.Embed(6, 8, rngs=nnx.Rngs(0))
    layer.embedding[...] *= 10.0 ** jnp.arange(-2.0, 4.0)[:, None]
    return layer


@pytest.mark.parametrize(
    ("scale", "block"), [("channel", 8), (gf.Scale(block=4), 4), ("tensor", 48)]
)
def test_scale_blocks_run_along_each_row_of_the_whole_table(scale, block):
    layer = embed()
    blocks = np.asarray(layer.embedding[...]).reshape(-1, block)
    step = np.abs(blocks).max(1, keepdims=True) / np.float32(7)
    expected = (np.rint(blocks / step) * step).reshape(6, 8)
    gf.nn.set_policy(layer, gf.Precision(embeddings=gf.Quantizer("int4", scale=scale)))
    np.testing.assert_array_equal(layer(TOKENS), expected[np.asarray(TOKENS)])


def test_the_master_weights_stay_float32_and_get_the_whole_gradient():
    layer = embed()
    before = np.array(layer.embedding[...])
    gf.nn.set_policy(layer, gf.Precision(embeddings="e2m1"))
    gradient = nnx.grad(lambda layer: layer(TOKENS).sum())(layer)["embedding"][...]
    np.testing.assert_array_equal(gradient[:, 0], np.bincount(TOKENS.ravel(), minlength=6))
    np.testing.assert_array_equal(layer.embedding[...], before)


def test_no_shorthand_sets_it():
    everything = gf.Precision("e4m3", storage="e4m3", cache="e4m3")
    assert everything.embeddings is None


def test_telemetry_counts_the_table():
    def loss(layer, tokens):
        return layer(tokens).sum()

    layer = embed()
    facts = gf.analysis.telemetry(loss, gf.Precision(embeddings="e4m3"))(layer, TOKENS)
    beyond = (np.abs(layer.embedding[...]) > 464).sum()
    found = jax.device_get(facts[""]["embeddings"])
    assert (found["count"], found["overflow"]) == (48, beyond)
