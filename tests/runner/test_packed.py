"""Packed exports, and packed folders in `eval`. tests/peers has them against transformers."""

import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

import gfjax as gf
from gfjax.cli import main
from gfjax.policy.yaml import inline
from tests.packed_models import (
    FP8,
    INT4,
    INT8,
    POLICIES,
    calibration,
    evaluate,
    export,
    linear,
    scaled,
    write_model,
)
from tests.support import sweep


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return lambda family: (
        root / family if (root / family).exists() else write_model(root / family, family)
    )


@pytest.fixture(scope="module")
def uint4(sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("uint4") / "packed"
    export(sources("llama"), out, POLICIES["uint4"])
    return out


def stored(folder):
    """By name, each tensor's type and bytes."""
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {name: (entry["dtype"], bytes(entry["data"])) for name, entry in tensors}


def weights_of(folder):
    return jax.tree.leaves(nnx.state(gf.models.load_pretrained(folder)))


_WEIGHTS_ALONE = [
    name
    for name, policy in POLICIES.items()
    if not any(word in str(policy) + name for word in ("activations", "cache", "smooth", "nvfp4,"))
    if name not in ("nvfp4", "uint4")
]
_CASES = [
    ("llama", "uint4"),
    *(("llama", name) for name in _WEIGHTS_ALONE),
    *((family, "uint5 by tensor") for family in ("gpt_neox", "phi3")),
]


@pytest.mark.parametrize(("family", "name"), sweep(_CASES, quick=np.s_[:1]))
def test_a_packed_folder_holds_the_plain_exports_values(family, name, sources, tmp_path):
    source, policy = sources(family), POLICIES[name]
    export(source, tmp_path / "packed", policy)
    export(source, tmp_path / "plain", policy, packed=False)
    pairs = zip(weights_of(tmp_path / "packed"), weights_of(tmp_path / "plain"), strict=True)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", sweep(sorted(POLICIES, key="uint4".__ne__), quick=np.s_[:1]))
def test_the_files_are_as_large_as_weight_bytes_and_the_rest_keeps_its_type(
    name, sources, tmp_path
):
    facts = export(sources("llama"), tmp_path / "out", POLICIES[name])
    tensors, before = stored(tmp_path / "out"), stored(sources("llama"))
    kept = [key for key in before if key in tensors and f"{key}_scale" not in tensors]
    if "smooth" not in name and name != "mixture":
        assert kept and all(tensors[key] == before[key] for key in kept)
    plain = (pair for key, pair in tensors.items() if key.endswith(".weight"))
    narrowing = sum(len(data) for kind, data in plain if kind == "BF16")
    assert facts["file_bytes"] == sum(len(data) for _, data in tensors.values())
    assert facts["file_bytes"] + narrowing == pytest.approx(facts["weight_bytes"], rel=0.02)


def test_codes_and_zero_points_are_packed_low_nibble_first(uint4, sources):
    name, tensors = "model.layers.1.self_attn.k_proj.weight", load_file(uint4 / "model.safetensors")
    given = load_file(sources("llama") / "model.safetensors")[name].astype(np.float32)
    shifts = 4 * np.arange(8)
    codes = (tensors[f"{name}_packed"][..., None] >> shifts & 15).reshape(32, 64)
    zeros = (tensors[f"{name}_zero_point"][:, None] >> shifts[:, None] & 15).reshape(32, 4)
    values = (codes.reshape(32, 4, 16) - zeros[..., None]) * tensors[f"{name}_scale"][..., None]
    expected = gf.quantize(given, "uint4", scale=gf.Scale(16))
    np.testing.assert_array_equal(values.reshape(32, 64).astype(np.float32), expected)
    assert tensors[f"{name}_shape"].tolist() == [32, 64]
    assert len({file.stat().st_mode for file in uint4.iterdir()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4, gptq"])
def test_matrices_that_vllm_fuses_share_their_global_scale(name, sources, tmp_path):
    facts = export(sources("llama"), tmp_path / "out", POLICIES[name])
    tensors, given = stored(tmp_path / "out"), load_file(sources("llama") / "model.safetensors")
    for group in ("self_attn.q self_attn.k self_attn.v", "mlp.gate mlp.up", "mlp.down"):
        keys = [f"model.layers.1.{each}_proj.weight" for each in group.split()]
        (shared,) = {tensors[f"{key}_global_scale"][1] for key in keys}
        amax = max(float(abs(given[key]).max()) for key in keys)
        assert np.frombuffer(shared, np.float32) == pytest.approx(2688 / amax, rel=1e-6)
    assert "share NVFP4's upper scale" in str(facts["notes"])


@pytest.mark.parametrize("name", sweep(["uint4", "uint8, static", "kv cache"], quick=np.s_[:1]))
def test_eval_scores_a_packed_folder_as_it_scored_the_policy(name, sources, tmp_path):
    source, policy, out = sources("llama"), POLICIES[name], tmp_path / "out"
    facts = export(source, out, policy)
    expected = evaluate(source, source, {"arm": policy}, **calibration(source, policy))["arms"]
    results = evaluate(out, source, {"own": str(out / "policy.yaml"), "plain": "fp32"})
    assert abs(expected["arm"]["loss"] - expected["fp32"]["loss"]) > 1e-4
    for arm in results["arms"].values():
        assert arm["loss"] == pytest.approx(expected["arm"]["loss"], abs=1e-6)
        assert arm["weight_bytes"] == facts["weight_bytes"] == expected["arm"]["weight_bytes"]
    assert results["source_bytes"] == facts["file_bytes"] and not facts["not_carried"]


@pytest.mark.slow
def test_the_recipe_w8a8_is_recorded_as_the_library_rounds_it(sources, tmp_path):
    facts = export(sources("llama"), tmp_path / "out", "w8a8")
    precision = gf.Policy.load(tmp_path / "out/policy.yaml").precision("blocks.0.mlp.up")
    assert str(precision) == "weights=int8/channel, activations=int8_full/channel"
    assert "rounds activations to int8_full" in str(facts["notes"])
    with pytest.warns(gf.PolicyWarning, match="Only an evaluation applies that"):
        gf.models.load_pretrained(tmp_path / "out")


@pytest.mark.slow
def test_the_mixture_that_a_search_finds_is_packed(sources, tmp_path):
    source, formats = sources("llama"), ["mxfp4", inline(INT8), "bf16"]
    options = {"text": source / "text.txt", "tokens": 128, "context": 32, "progress": False}
    gf.runner.search(
        source, tmp_path, max_kl=0.004, formats=formats, cost="weight-bytes", **options
    )
    policy, out = str(tmp_path / "policy.yaml"), tmp_path / "out"
    export(source, out, policy)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config["format"] == "mixed-precision"
    expected = evaluate(source, source, {"arm": policy})["arms"]["arm"]["loss"]
    assert evaluate(out, source)["arms"]["fp32"]["loss"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_a_multimodal_folder_names_its_modules_as_transformers_does(sources, tmp_path):
    out, whole = tmp_path / "out", tmp_path / "whole"
    export(
        sources("gemma3_text"), out, [*POLICIES["uint4"], {"layers": "*.out", "weights": "fp32"}]
    )
    text = json.loads((out / "config.json").read_text())
    ignored = ["lm_head", *(f"model.language_model.layers.{i}.self_attn.o_proj" for i in (0, 1))]
    packing = text.pop("quantization_config") | {"ignore": ignored}
    config = {"model_type": "gemma3", "text_config": text, "quantization_config": packing}
    whole.mkdir()
    (whole / "config.json").write_text(json.dumps(config))
    tensors = {f"language_model.{k}": x for k, x in load_file(out / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.a.weight_scale": np.ones(1)}, whole / "model.safetensors")
    for found, expected in zip(weights_of(whole), weights_of(out), strict=True):
        np.testing.assert_array_equal(found, expected)


_SPLIT = [*linear(weights=INT4), {"layers": "blocks.1.mlp.up", "weights": INT8}]
REFUSED = [
    ("llama", "w4a16", "blocks of 128 do not divide rows of 96.*{block: 32}"),
    ("llama", "gf16", "weights=gf16 in every layer: it has no elements of gf16.*int8"),
    ("llama", {"weights": INT8, "embeddings": "gf12"}, "gf12. The nearest is bf16"),
    ("llama", {"weights": "nf4"}, "no elements of nf4_element.*int4_full"),
    ("llama", {"weights": "mxint8"}, "The nearest is .*int8_full.*bf16"),
    ("llama", {"weights": "mxfp8_e5m2"}, "The nearest is mxfp8"),
    ("llama", "mxfp4", "by the rule `even`(.|\n)*attention's own matmuls"),
    ("llama", linear(matmul="nvfp4"), "fixed upper scale"),
    ("llama", {"weights": scaled("e2m1", 32)}, "NVFP4 or MXFP4"),
    ("llama", {"weights": scaled("int4", {"block": 32, "format": "fp16"})}, "fp32 or bf16"),
    ("llama", {"weights": INT8, "params": INT8}, "it packs by `weights`"),
    ("llama", {"weights": INT8, "accumulator": "fp16"}, "no place for `accumulator`"),
    ("llama", {"weights": INT8, "keys": "int8"}, "one format for the keys and values"),
    ("llama", linear(weights=INT8, activations=FP8 | {"rounding": "up"}), "to nearest"),
    ("gpt_neox", {"weights": INT8, "cache": "int8"}, "no place for `keys`"),
    ("gpt_neox", {"weights": scaled("e4m3", [32, 32])}, "within tiles of 32 rows"),
    ("gpt_neox", linear(weights=INT8, smooth=0.5), "must be folded, and its input comes from gelu"),
    ("phi3", _SPLIT, "in blocks.1.mlp.gate: .* `gate` and `up` in one matrix"),
]


@pytest.mark.parametrize(("family", "policy", "cause"), REFUSED)
def test_a_policy_that_it_cannot_hold_is_refused_at_once_with_one_that_it_can(
    family, policy, cause, sources, tmp_path
):
    typed = policy if isinstance(policy, str) else inline(policy)
    options = {"packed": True, "progress": False}
    with mock.patch("gfjax.evaluation.export.calibration_windows", side_effect=InterruptedError):
        with pytest.raises(gf.GfjaxError, match=cause) as refusal:
            gf.runner.export(sources(family), tmp_path / "out", policy=typed, **options)
        nearest = str(refusal.value).splitlines()[-1].strip()
        with pytest.raises(InterruptedError):
            gf.runner.export(sources(family), tmp_path / "out", policy=nearest, **options)
    assert not (tmp_path / "out").exists()


def test_what_no_other_format_would_mend_is_refused(sources, uint4, tmp_path, capsys):
    out = str(tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(sources("gpt2")), "--policy", "w8a8", "--packed", "--out", out])
    assert "Conv1D" in (message := capsys.readouterr().err) and "leave --packed out" in message
    with pytest.raises(gf.GfjaxError, match="nothing to pack"):
        export(sources("llama"), out, "bf16")
    with pytest.raises(gf.GfjaxError, match="would round them again"):
        export(uint4, out, str(uint4 / "policy.yaml"))


def changed(folder, copy, path, value):
    """With another value at a dotted path of its quantization_config."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    *parents, key = f"quantization_config.{path}".replace("0.", "config_groups.group_0.").split(".")
    section = config
    for name in parents:
        section = section[name]
    section[key] = value
    (copy / "config.json").write_text(json.dumps(config))
    return copy


_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
_LOCAL = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
UNREADABLE = [
    ("quant_method", "awq", "quantization_config is .*awq"),
    ("quantization_status", "calibration", "quantization_status is 'calibration'"),
    ("transform_config", {"config_groups": {"u": {}}}, "transform_config is"),
    ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
    ("kv_cache_scheme", {"strategy": "attn_head"}, "kv_cache_scheme: strategy is 'attn_head'"),
    ("ignore", "lm_head", "ignore should be a list"),
    ("ignore", ["re:("], "no regular expression"),
    ("ignore", [], "lm_head: its weight is bfloat16"),
    ("ignore", ["lm_head", "re:.*o_proj"], "o_proj has a weight_scale, and no scheme"),
    ("0.format", "marlin-24", "format is 'marlin-24'"),
    ("0.output_activations", _TOKENS, "output_activations is"),
    ("0.input_activations", _LOCAL | {"dynamic": "local"}, "NVFP4 under a stored"),
    ("0.weights.type", "codebook", "asymmetric codebook of 4 bits"),
    ("0.weights.rotation", 3, "rotation is 3"),
    ("0.weights.group_size", 32, "has the shape .* needs"),
    ("0.weights.num_bits", 8, "do not pack"),
    ("0.weights.symmetric", True, "has a weight_zero_point"),
    ("config_groups.a", {"targets": ["LlamaAttention"], "input_activations": _TOKENS}, "LlamaAtt"),
    ("config_groups.a", {"targets": ["re:.*q_proj"], "input_activations": _TOKENS}, "one matmul"),
]


@pytest.mark.parametrize(("path", "value", "cause"), UNREADABLE)
def test_a_scheme_that_would_be_scored_wrongly_is_refused_by_name(
    path, value, cause, uint4, tmp_path
):
    with pytest.raises(gf.GfjaxError, match=cause):
        gf.models.load_pretrained(changed(uint4, tmp_path / "copy", path, value))


def test_an_early_folders_columns_go_to_the_blocks_that_its_index_names(uint4, tmp_path):
    copy, name = shutil.copytree(uint4, tmp_path / "copy"), "model.layers.0.mlp.down_proj.weight"
    tensors = load_file(copy / "model.safetensors")
    tensors[f"{name}_g_idx"] = np.arange(96, dtype=np.int32)[::-1] // 16
    for part in ("scale", "zero_point"):
        tensors[f"{name}_{part}"] = tensors[f"{name}_{part}"][:, ::-1].copy()
    save_file(tensors, copy / "model.safetensors")
    for found, expected in zip(weights_of(copy), weights_of(uint4), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_file_that_is_cut_off_is_refused(uint4, sources, tmp_path):
    file = shutil.copytree(uint4, tmp_path / "copy") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(gf.GfjaxError, match="cut off or damaged"):
        evaluate(file.parent, sources("llama"))
