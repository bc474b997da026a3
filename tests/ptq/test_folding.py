"""`smooth` on a checkpoint: `eval` scores it, and an export folds it into the layer before."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

import gfjax as gf
from gfjax.data.corpus import TextOptions
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, resolve
from gfjax.ptq.folding import unfoldable
from gfjax.ptq.prepared import prepare
from tests.checkpoints import reference_logits, tensors_of, write_checkpoint, write_gemma3

OTHER = np.random.default_rng(0).integers(40, size=64)
WINDOW = np.arange(16) ** 2 % 37  # the first of the checkpoints' text
INT4 = {"format": "int4", "scale": "channel"}
QUIET = {"context": 16, "progress": False}


def written(folder, family, **changes):
    if family == "gemma3":
        write_gemma3(folder)
    else:
        write_checkpoint(folder, family, **changes)
    (folder / "other.txt").write_text(" ".join(f"w{i}" for i in OTHER))
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))


def loss(model, source, policy, **options):
    found = gf.runner.evaluate(
        model, source / "text.txt", {"arm": policy}, tokens=16, **QUIET, **options
    )
    return found["arms"]["arm"]["loss"]


def kept(out):
    rules = gf.Policy.load(out / "policy.yaml").rules
    return {rule.layers.removeprefix("blocks.0.") for rule in rules if rule.precision.smooth}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_folded_weights_give_evals_loss_in_plain_numpy_and_lie_on_the_grid(family, tmp_path):
    folder, out = written(tmp_path / "model", family), tmp_path / "out"
    policy, text = {"layers": "blocks", "weights": INT4, "smooth": 0.5}, folder / "other.txt"
    gf.runner.export(folder, out, policy=policy, calibration=text, **QUIET)
    tensors = load_file(out / "model.safetensors")
    chances = special.log_softmax(reference_logits(family, WINDOW, tensors), -1)
    expected = loss(folder, folder, policy, calibration=text)
    assert -chances[np.arange(15), WINDOW[1:]].mean() == pytest.approx(expected, abs=1e-4)
    for name, x in tensors.items():
        if "layernorm" in name:
            assert not np.allclose(x, tensors_of(family)[name].astype(np.float32), rtol=0.01)
        elif ".layers." in name and x.ndim == 2 and "4h_to_h" not in name:
            codes = x / np.abs(x).max(1, keepdims=True) * 7
            np.testing.assert_allclose(codes, np.rint(codes), atol=1e-4)
    assert kept(out) == (set() if family == "llama" else {"mlp.down", "blocks.1.mlp.down"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "weights"),
    [
        ("llama", {}, INT4 | {"rounding": "gptq"}),
        ("llama", {}, "mxfp4"),
        ("gpt2", {"activation_function": "relu"}, INT4),
        ("gemma3", {}, INT4),
    ],
)
def test_an_export_under_its_own_policy_rounds_the_activations_that_eval_did(
    family, changes, weights, tmp_path
):
    folder, out = written(tmp_path / "model", family, **changes), tmp_path / "out"
    policy = {"weights": weights, "activations": INT4, "smooth": "auto"}
    text = folder / "other.txt"
    gf.runner.export(folder, out, policy=policy, calibration=text, **QUIET)
    expected = loss(folder, folder, policy, calibration=text, out=tmp_path / "run", sample="w1")
    assert loss(out, folder, str(out / "policy.yaml")) == pytest.approx(expected, abs=1e-4)
    assert bool(kept(out)) == (weights == "mxfp4")


@pytest.mark.parametrize(
    ("rule", "layers", "why"),
    [
        ({"weights": "mxfp4"}, ["attn.out", "mlp.down"], "rounds its `weights`"),
        ({"cache": "int8"}, ["attn.out"], "attn.mix rounds its `values`"),
        ({"layers": "*.mlp.norm", "outputs": "e4m3"}, ["mlp.gate", "mlp.up"], "its `outputs`"),
        ({"layers": "*.up", "smooth": False}, ["mlp.gate"], "not smoothed alike"),
    ],
)
def test_a_fold_that_would_change_a_rounding_is_named(rule, layers, why, tmp_path):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, "llama"))
    policy = gf.policy.policy.Syntax().policy(
        [{"layers": "blocks.0", "matmul": INT4, "smooth": 1}, rule]
    )
    found = unfoldable(resolve(policy, checkpoint).plan, checkpoint.decoder_config)
    assert list(found) == [f"blocks.0.{layer}" for layer in layers]
    assert all(why in reason for reason in found.values())


def test_eval_refuses_a_strength_without_a_text(tmp_path):
    folder = written(tmp_path / "model", "llama")
    with pytest.raises(gf.GfjaxError, match=r"`smooth`.* add `calibration=`"):
        loss(folder, folder, {"weights": INT4, "smooth": 0.5})


@pytest.mark.slow
def test_progress_rises_through_all_the_passes_and_cached_codes_are_the_same(tmp_path):
    checkpoint = Checkpoint(folder := written(tmp_path / "model", "llama"))
    model = Pretrained(
        checkpoint, TextOptions(folder / "other.txt", 64, context=16).windows(checkpoint)
    )
    weights, static = (
        gf.Quantizer("nvfp4", rounding="gptq"),
        gf.Quantizer("int8", scale="calibrated"),
    )
    policy, shares = (
        gf.Policy(gf.Precision(weights=weights, activations=static, smooth="auto")),
        [0],
    )
    fused = [("blocks.0.mlp.gate.kernel", "blocks.0.mlp.up.kernel")]
    first = prepare(policy, model, shares.append, fused)
    assert all(-1e-9 < b - a < 0.2 for a, b in itertools.pairwise(shares))
    assert shares[-1] == pytest.approx(1)
    gate, up = (first.arrays[path].scales.tensor for path in fused[0])
    assert gate == up
    again = prepare(policy, model, shares.append, fused)
    assert again.policy == first.policy and again.arrays.keys() == first.weights.keys()
    for path, array in first.arrays.items():
        np.testing.assert_array_equal(again.arrays[path].decode(), array.decode())
