"""Scales and formats that a run trains with its weights."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.runner.model.experiment import load_config
from tests.support import FIXED_TEXT, stopped_at

LEARNED = [
    {"weights": {"format": "int4", "scale": "learned"}},
    {"layers": "head", "weights": "bf16"},
    {"time": [0.25, 1], "activations": {"learned": 6}},
]
CONFIG = {
    "data": {"path": FIXED_TEXT, "eval_tokens": 64},
    "model": {"layers": 2, "width": 16, "heads": 2, "context": 8},
    "train": {"steps": 24, "batch": 4, "lr": 0.01, "checkpoint_every": 6, "telemetry_every": 0}
    | {"format_lr": 0.2, "weight_decay": 0.5},
    "seeds": 1,
    "arms": {"learned": LEARNED},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    return folder, gf.runner.run(CONFIG, folder, progress=False)["arms"]["learned"]


def loss_under_its_policy(folder, arm, apply):
    policy = gf.Policy.load(folder / "runs" / arm["runs"][0] / "policy.yaml")
    windows = np.load(next((folder / "held-out").iterdir()))
    logits = apply(gf.runner.load_model(folder), policy, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def on_layers(model, policy, tokens):
    gf.nn.set_policy(model, policy)
    return nnx.jit(type(model).__call__)(model, tokens)


@pytest.mark.slow
def test_its_weights_under_its_policy_file_give_its_final_loss(trained):
    folder, arm = trained
    assert loss_under_its_policy(folder, arm, on_layers) == pytest.approx(
        arm["val_loss"][0], abs=2e-6
    )
    plain = loss_under_its_policy(folder, arm, lambda model, _, tokens: model(tokens))
    assert abs(plain - arm["val_loss"][0]) > 1e-4 and arm["kl"] > 0


@pytest.mark.slow
def test_formats_start_from_the_data_when_their_rule_does_and_then_move(trained):
    folder, arm = trained
    (learned,) = arm["learned"]
    assert list(learned["head"]) == ["activations"]
    assert list(learned["blocks.0.attn.scores"]) == ["activations", "right_activations"]
    weights, activations = learned["blocks.1.mlp.up"].values()
    model = gf.models.Transformer(
        **CONFIG["model"], vocab=gf.runner.load_model(folder).head.out_features, rngs=nnx.Rngs(0)
    )
    size = np.abs(model.blocks[1].mlp.up.kernel[...])
    assert weights["largest"][0] == pytest.approx(min(size.max(), 2 * size.mean() * 7**0.5))
    assert (weights["steps"][0], activations["steps"][0], activations["steps"][-1]) == (0, 6, 24)
    assert len(set(weights["largest"])) == 25
    widths = np.array([each["activations"]["man_bits"] for each in learned.values()])
    assert (widths[:, 0] == 2).all() and (widths[:, -2] != 2).all()  # the last may be whole
    assert (np.rint(widths[:, -1]) != 2).any()  # which layers' do is down to the batches
    assert "The formats that were learned" in (folder / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, 14])
def test_a_run_that_is_stopped_and_resumed_ends_with_the_same_bits(trained, tmp_path, step):
    with stopped_at(step):
        gf.runner.run(CONFIG, tmp_path, progress=False)
    assert gf.runner.run(CONFIG, tmp_path, progress=False)["arms"]["learned"] == trained[1]
    files = [
        next(folder.glob("runs/*/policy.yaml")).read_text() for folder in (tmp_path, trained[0])
    ]
    assert files[0] == files[1]


def factory(vocab, rngs):
    return nnx.Sequential(nnx.Embed(vocab, 8, rngs=rngs), nnx.Linear(8, vocab, rngs=rngs))


@pytest.mark.slow
def test_a_factorys_model_learns_under_simulate_and_a_loss_scale(tmp_path):
    config = CONFIG | {"model": {"factory": f"{__file__}:factory", "context": 8}}
    config["arms"] = {"a": {"policy": {"weights": {"learned": 4}}, "train": {"loss_scale": 1024}}}
    arm = gf.runner.run(config, tmp_path, overrides=["train.telemetry_every=24"], progress=False)[
        "arms"
    ]["a"]
    loss = loss_under_its_policy(tmp_path, arm, lambda m, p, x: jax.jit(gf.simulate(m, p))(x))
    assert loss == pytest.approx(arm["val_loss"][0], abs=2e-6)
    assert len(set(arm["learned"][0]["layers.1"]["weights"]["largest"])) > 20
    assert "learned" in json.dumps(load_config(config).as_data())


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"matmul": {"learned": 8}}, "for `weights` and `activations`, not `gradients`"),
        ({"weights": {"learned": 2}}, "from 3 to 24"),
        ({"weights": {"learned": 8, "format": "e4m3"}}, "format has no meaning beside"),
        ({"weights": gf.Quantizer("e4m3", gradient=lambda x, q: 1.0)}, "cannot be stored"),
    ],
)
def test_what_cannot_be_learned_or_stored_is_refused(arm, message, tmp_path):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.run(CONFIG | {"arms": {"a": arm}}, tmp_path, progress=False)


def test_only_a_run_learns():
    with pytest.raises(gf.GfjaxError, match="an evaluation trains nothing"):
        gf.runner.evaluate("tests/promises/schema-1/tiny", FIXED_TEXT, ["{weights: {learned: 8}}"])


def attending(params, x):
    """Its values have both signs, and are a hundred times its probabilities."""
    scores = x[:, :, None] @ x[:, None, :]
    mixed = jax.nn.softmax(scores) @ (100 * x[:, :, None])
    return mixed[..., 0] @ params["head"] / 100


class Attending(nnx.Module):
    def __init__(self, outputs, rngs):
        self.head = nnx.Param(jax.random.normal(rngs.params(), (4, outputs)))

    def __call__(self, x):
        return attending({"head": self.head[...]}, x)


def test_each_operand_learns_its_own_range_and_unsigned_ones_start_with_a_zero_point(tmp_path):
    x = np.tile(np.float32([[-1, 0.5, 3, 2]]), (40, 1))
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(40) % 2)
    config = {
        "task": "classify",
        "data": {"path": str(tmp_path / "data.npz")},
        "model": {"factory": lambda outputs, rngs: Attending(outputs, rngs)},
        "train": {"steps": 2, "batch": 4, "format_lr": 1e-6, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"learned": {"activations": {"format": "uint8", "scale": "learned"}}},
    }
    arm = gf.runner.run(config, tmp_path / "out", progress=False)["arms"]["learned"]
    mix = arm["learned"][0]["matmul2"]
    assert mix["activations"]["zero"] == 0 and mix["activations"]["largest"][0] <= 1
    assert mix["right_activations"]["zero"] == round(255 / 4)
    assert mix["right_activations"]["largest"][0] == pytest.approx(400)

    policy = gf.Policy.load(tmp_path / "out" / "runs" / arm["runs"][0] / "policy.yaml")
    model = gf.runner.load_model(tmp_path / "out")
    np.testing.assert_allclose(gf.simulate(model, policy)(x), model(x), atol=0.1)
    held_out = np.load(next((tmp_path / "out" / "held-out").iterdir()))
    logits = gf.simulate(model, policy)(held_out["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, held_out["y"]).mean()
    assert loss == pytest.approx(arm["val_loss"][0], rel=1e-5)
