"""Experiments on a factory's model, and on a pretrained one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from scipy import special

import gfjax as gf
from gfjax.data.corpus import load_corpus
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.checkpoints import Checkpoints
from tests.checkpoints import reference_logits, write_checkpoint
from tests.support import stopped_at

FACTORIES = """
import jax.numpy as jnp
from flax import nnx
import gfjax as gf

class Net(nnx.Module):
    def __init__(self, vocab, width, rngs, layers=nnx):
        self.embed = layers.Embed(vocab, width, rngs=rngs)
        self.norm = layers.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = layers.Linear(width, vocab, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.dropout(self.norm(self.embed(tokens))))

class Mixing(Net):
    def __call__(self, tokens):
        return jnp.tri(tokens.shape[1]) @ super().__call__(tokens)

def stock(vocab, rngs, size=8):
    return Net(vocab, size, rngs)

def ours(*, vocab, width, rngs):
    return Net(vocab, width, rngs, gf.nn)

def mixed(vocab, rngs):
    return Mixing(vocab, 8, rngs, gf.nn)

def too_few(rngs):
    return Net(5, 8, rngs)

def bare(vocab, rngs):
    net = Net(vocab, 8, rngs)
    net.head.mask = jnp.tri(8)
    return net

def no_module():
    return 3
"""
CONFIG = """
data: {eval_tokens: 400}
model: {factory: "nets:stock", context: 8, options: {size: 12}}
train: {steps: 40, batch: 16, lr: 3e-2, checkpoint_every: 20}
seeds: 2
arms:
  fp32: fp32
  gf16: gf16
  breaks: [gf16, {layers: head, time: [0.5, 1], weights: {exp_bits: 2, man_bits: 5, bias: 9}}]
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORIES)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.mark.slow
def test_a_stock_model_with_state_is_paired_resumed_and_reported(config, tmp_path):
    results = gf.runner.run(config, tmp_path / "a", progress=False)
    arms = results["arms"]
    assert max(arms["fp32"]["val_loss"]) < 3.2
    assert 0 < abs(arms["gf16"]["delta"]["mean"]) < 0.003  # so dropout is paired too
    assert (arms["gf16"]["bits"], 0 < arms["gf16"]["kl"] < 1e-4) == (16, True)
    assert arms["breaks"]["diverged_in"] == [{"layer": "head", "role": "weights"}] * 2
    assert gf.runner.report(tmp_path / "a", progress=False) == results

    with stopped_at(30):
        gf.runner.run(config, tmp_path / "b", progress=False)
    assert gf.runner.run(config, tmp_path / "b", progress=False)["arms"] == arms

    (tmp_path / "nets.py").write_text(FACTORIES.replace("0.1", "0.2"))
    with pytest.raises(gf.GfjaxError, match="has changed since"):
        gf.runner.report(tmp_path / "a", progress=False)


@pytest.mark.parametrize(
    ("overrides", "layers"),
    [
        (["model.factory=nets:ours", "model.width=8"], ["embed", "norm", "head"]),
        (["model.factory=nets.py:mixed"], ["head", "matmul1"]),
    ],
)
def test_gf_layers_get_the_policy_unless_a_matmul_would_escape_them(config, overrides, layers):
    assert (
        list(load_config(config, [*overrides, "model.options=null"]).arms["gf16"].plan.layers)
        == layers
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.factory=nets"], "written module:function"),
        (["model.factory=nest:stock"], "cannot import 'nest'"),
        (["model.factory=nets:stok"], "did you mean 'stock'"),
        (["model.factory=nets:ours"], "missing a required.* 'width'"),
        (["model.options.sise=3"], "unexpected keyword argument 'sise'"),
        (["model.factory=nets:no_module", "model.options=null"], "must return an NNX module"),
        (["model.factory=nets:bare", "model.options=null"], "head.mask is a bare JAX array"),
        (["model.factory=nets:too_few", "model.options=null"], r"logits \[batch, time, vocab\]"),
        (["arms.gf16={format: e4m3, scale: delayed}"], "no state to keep it in"),
        (["model={pretrained: x, layers: 2}"], "brings its own shape"),
    ],
)
def test_mistakes_are_refused_before_any_training(config, overrides, message, tmp_path):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.run(config, tmp_path / "out", overrides=overrides, progress=False)
    assert not (tmp_path / "out").exists()


class Table(nnx.Embed):
    def __init__(self, vocab, rngs):
        super().__init__(vocab, vocab, rngs=rngs)


class DroppedTable(Table):
    def __call__(self, tokens, train=False, rngs=None):
        return nnx.Dropout(0.5)(super().__call__(tokens), deterministic=not train, rngs=rngs)


def architecture_of(factory):
    config = {"model": {"factory": factory, "context": 4}, "arms": {"a": "fp32"}}
    return load_config(config).architecture(8)


def test_a_text_model_gets_its_mode_and_streams():
    architecture = architecture_of(DroppedTable)
    weights, batch = architecture.initial_weights(0), np.arange(10).reshape(2, 5) % 8
    trained, validated = (
        architecture.losses(architecture.model(weights, training=training), None, batch)[1]
        for training in (True, False)
    )
    assert np.array_equal(validated, weights.params["embedding"][batch[:, :-1]])
    assert set(np.unique(trained / validated)) == {0, 2}


def test_a_text_model_that_was_stored_without_streams_opens(tmp_path):
    stored = jax.device_get(architecture_of(Table).initial_weights(0))
    Checkpoints(tmp_path).save_weights(stored)
    architecture = architecture_of(DroppedTable)
    model = architecture.users_model(Checkpoints(tmp_path).weights(architecture.shapes))
    assert np.array_equal(model(jnp.arange(8)), stored.params["embedding"])


def test_a_sequence_of_layers_that_take_no_streams_stores_none():
    architecture = architecture_of(lambda vocab, rngs: nnx.Sequential(Table(vocab, rngs)))
    assert architecture.shapes.rest == {}


class LinenWithDefault(linen.Module):
    @linen.compact
    def __call__(self, tokens, train=False):
        return linen.Embed(8, 8)(tokens)


class LinenWithoutDefault(LinenWithDefault):
    def __call__(self, tokens, train):
        return super().__call__(tokens)


@pytest.mark.parametrize("kind", [LinenWithDefault, LinenWithoutDefault])
def test_a_linen_model_whose_mode_nothing_would_set_is_refused(kind):
    def factory(rngs):
        return nnx.bridge.ToNNX(kind(), rngs=rngs).lazy_init(jnp.zeros((1, 4), int), train=False)

    with pytest.raises(gf.GfjaxError, match="the Linen model takes `train`"):
        architecture_of(factory).checked_outputs()


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_from_its_own_weights_and_tokens(tmp_path):
    folder = write_checkpoint(tmp_path / "tiny", "llama")
    config = {
        "data": {"path": folder / "text.txt", "eval_tokens": 64},
        "model": {"pretrained": folder, "context": 8},
        "train": {"steps": 20, "batch": 4, "lr": 1e-2, "telemetry_every": 0},
        "seeds": 2,
        "arms": {"frozen": {"policy": "fp32", "train": {"lr": 1e-12}}, "gf16": "gf16"},
    }
    results = gf.runner.run(config, tmp_path / "out", progress=False)
    experiment = load_config(config)
    windows = load_corpus(experiment.data, 8, experiment.origin.checkpoint).held_out
    logits = special.log_softmax([reference_logits("llama", w[:-1]) for w in windows], -1)
    expected = -np.take_along_axis(logits, windows[:, 1:, None], -1).mean()
    assert results["arms"]["frozen"]["val_loss"] == pytest.approx([expected] * 2, abs=1e-5)
    assert results["arms"]["gf16"]["delta"]["mean"] < -1
    with pytest.raises(gf.GfjaxError, match="longest context is 32"):
        load_config(config, ["model.context=33"])
