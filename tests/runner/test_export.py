"""Calibration, GPTQ and exported folders, against the plain NumPy decoders of `checkpoints`."""

import json
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

import gfjax as gf
from gfjax.cli import main
from gfjax.ptq.sweep import round_by_gptq
from tests.checkpoints import TEXT, reference_logits, tensors_of, write_checkpoint
from tests.support import sweep

WINDOW = np.array([int(word[1:]) for word in TEXT.split()[:16]])
OTHER = np.random.default_rng(0).integers(40, size=64)
FOUR = {"format": "uint4", "scale": {"block": 8}}
GPTQ = {"weights": FOUR | {"rounding": "gptq"}}
QUIET = {"context": 16, "progress": False}


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "model", getattr(request, "param", "llama"))
    (folder / "other.txt").write_text(" ".join(f"w{i}" for i in OTHER))
    return folder


def scored(folder, policy, **options):
    given = folder, folder / "text.txt", {"arm": policy}
    return gf.runner.evaluate(*given, tokens=16, **QUIET, **options)["arms"]["arm"]


def exported_loss(out, family):
    tensors = {
        k.removeprefix("transformer."): x for k, x in load_file(out / "model.safetensors").items()
    }
    logits = reference_logits(family, WINDOW, tensors)
    if "lm_head.weight" in tensors:  # the reference ties the head, so take that back
        table = tensors["wte.weight" if family == "gpt2" else "model.embed_tokens.weight"]
        logits = logits @ np.linalg.pinv(np.float64(table.T)) @ tensors["lm_head.weight"].T
    return -special.log_softmax(logits, -1)[np.arange(15), WINDOW[1:]].mean()


@pytest.mark.parametrize(
    "folder",
    sweep(["llama", "gpt_neox", "gpt2"], quick=np.s_[:1]),
    indirect=True,
)
def test_an_exported_folder_gives_the_loss_that_eval_reported(folder, tmp_path):
    family, out = json.loads((folder / "config.json").read_text())["model_type"], tmp_path / "out"
    policy = {"weights": FOUR, "params": "e5m6"}
    arm, facts = scored(folder, policy), gf.runner.export(folder, out, policy=policy, **QUIET)
    assert arm["kl"] > 1e-3 and arm["loss"] == pytest.approx(exported_loss(out, family), abs=2e-5)
    assert (facts["weight_bytes"], facts["not_carried"]) == (arm["weight_bytes"], [])
    (out / "text.txt").write_text(TEXT)
    assert scored(out, "fp32")["loss"] == pytest.approx(arm["loss"], abs=2e-5)
    assert gf.Policy.load(out / "policy.yaml").precision("head").weights.format.name == "uint4"


@pytest.mark.slow
def test_gptq_takes_each_layers_inputs_and_is_kept_for_a_repeated_command(folder, tmp_path):
    text = {"calibration": folder / "other.txt", "calibration_tokens": 64}
    arm = scored(folder, GPTQ, **text, sample="w3 w4")
    with mock.patch("gfjax.ptq.gptq.round_by_gptq", side_effect=AssertionError):
        gf.runner.export(folder, tmp_path / "out", policy=GPTQ, **text, **QUIET)
    assert arm["loss"] == pytest.approx(exported_loss(tmp_path / "out", "llama"), abs=2e-5)
    assert arm["weight_bytes"] == scored(folder, {"weights": FOUR})["weight_bytes"]
    tokens = gf.models.generate(gf.models.load_pretrained(tmp_path / "out"), [3, 4], 30)
    assert arm["sample"].split() == [f"w{token}" for token in tokens[2:]]

    given = {name: x.astype(np.float32) for name, x in tensors_of("llama").items()}
    x = given["model.embed_tokens.weight"][OTHER]
    x *= given["model.layers.0.input_layernorm.weight"] / np.sqrt(
        (x * x).mean(1, keepdims=True) + 1e-5
    )
    name, quantizer = (
        "model.layers.0.self_attn.k_proj.weight",
        gf.Quantizer("uint4", scale=gf.Scale(8)),
    )
    found = load_file(tmp_path / "out/model.safetensors")[name]
    expected = round_by_gptq(given[name].T, x.T @ x, quantizer).decode()
    np.testing.assert_allclose(found.T, expected, rtol=1e-4)

    next((tmp_path / "cache/gptq").glob("*/blocks.1.mlp.down.*.npy")).write_bytes(b"cut off")
    assert scored(folder, GPTQ, **text)["loss"] == arm["loss"]


@pytest.mark.slow
def test_calibrated_scales_are_those_of_the_whole_model_on_the_other_text(folder, tmp_path):
    policy = gf.Precision(activations=gf.Quantizer("int8", scale="calibrated"))
    given = {"policy": gf.Policy(policy), "calibration": folder / "other.txt", **QUIET}
    facts = gf.runner.export(folder, tmp_path / "out", **given)
    assert facts["not_carried"] == ["activations"] and "cannot carry" in facts["notes"][1]
    found = gf.Policy.load(tmp_path / "out/policy.yaml")
    expected = gf.calibrate(gf.models.load_pretrained(folder), policy, [(OTHER.reshape(4, 16),)])
    assert len(found.rules) == len(expected.rules) == 15
    for ours, theirs in zip(found.rules, expected.rules, strict=True):
        scales = [rule.precision.activations.scale.value for rule in (ours, theirs)]
        assert ours.layers == theirs.layers and scales[0] == pytest.approx(scales[1], rel=1e-4)
    assert 0 < scored(folder, gf.Policy(policy), calibration=folder / "other.txt")["kl"] < 0.01


@pytest.mark.slow
def test_a_fine_tuned_arm_is_exported_under_its_policy(folder, tmp_path):
    config = {
        "data": {"path": str(folder / "text.txt")},
        "model": {"pretrained": str(folder), "context": 16},
        "train": {"steps": 2, "batch": 2, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"qat": [{"weights": FOUR}, {"layers": "head", "weights": "fp32"}]},
    }
    gf.runner.run(config, tmp_path / "run", progress=False)
    gf.runner.export(tmp_path / "run", tmp_path / "out", arm="qat")
    trained, found = (
        gf.runner.load_model(tmp_path / "run"),
        gf.models.load_pretrained(tmp_path / "out"),
    )
    expected = gf.quantize(
        trained.blocks[1].mlp.down.kernel[...], "uint4", scale=gf.Scale(8), axis=0
    )
    np.testing.assert_array_equal(found.blocks[1].mlp.down.kernel[...], expected)
    np.testing.assert_array_equal(found.embed.embedding[...], trained.embed.embedding[...])
    assert found.decoder_config.tied
    gf.runner.export(tmp_path / "run", tmp_path / "packed", arm="qat", packed=True)
    packed = gf.models.load_pretrained(tmp_path / "packed")
    np.testing.assert_array_equal(packed.blocks[1].mlp.down.kernel[...], expected)
    np.testing.assert_array_equal(packed.embed.embedding[...], trained.embed.embedding[...])


def test_the_recipes_leave_the_embedding_and_the_head_alone(folder):
    model = gf.models.load_pretrained(folder)
    for name, role in {"w4a16": "weights", "w8a8": "activations", "kv8": "keys"}.items():
        policy = gf.Policy(name)
        gf.nn.set_policy(model, policy)  # any warning is an error
        layers = ("embed", "head", "blocks.0.attn.scores", "blocks.0.mlp.up")
        assert not any(policy.precision(x).changes.keys() - {"keys", "values"} for x in layers[:2])
        assert role in policy.precision(layers[2 if role == "keys" else 3]).changes


def test_an_export_appears_whole_or_not_at_all_and_overwrites_nothing(folder, tmp_path, capsys):
    with pytest.raises(gf.GfjaxError, match="overwrites nothing"):
        gf.runner.export(folder, folder, policy="w8a8")
    overflowing = {"weights": {"exp_bits": 2, "man_bits": 1, "bias": 9}}
    with pytest.raises(gf.GfjaxError, match="Inf or NaN"):
        gf.runner.export(folder, tmp_path / "out", policy=overflowing)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    (tmp_path / "out").mkdir()
    with mock.patch("gfjax.models.saving._SHARD", 8000), pytest.raises(SystemExit, match="0"):
        main(["export", str(folder), "--policy", "w8a8", "--out", str(tmp_path / "out")])
    assert "cannot carry the rounding of activations" in capsys.readouterr().out
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 3
    assert gf.models.load_pretrained(tmp_path / "out").decoder_config.tied


def test_a_config_that_needs_calibration_is_refused_before_it_trains(tmp_path):
    with pytest.raises(gf.GfjaxError, match="late: GPTQ needs a layer's inputs"):
        gf.runner.run({"arms": {"fp32": "fp32", "late": GPTQ}}, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_calibration_text_is_needed_and_must_be_other_text(folder):
    with pytest.raises(gf.GfjaxError, match="add `calibration=`"):
        scored(folder, GPTQ)
    (folder / "shifted.txt").write_text("w1 w2 w3 " + TEXT)
    with pytest.raises(gf.GfjaxError, match="repeats what is scored"):
        scored(folder, GPTQ, calibration=folder / "shifted.txt")
    with pytest.warns(gf.PolicyWarning, match="does nothing"):
        scored(folder, "fp32", calibration=folder / "other.txt")
