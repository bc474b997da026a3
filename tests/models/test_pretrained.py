import functools
import json

import huggingface_hub
import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import gfjax as gf
from gfjax.models.families import family_of
from gfjax.models.pretrained import Checkpoint
from gfjax.nn.set_policy import layers_of
from tests.checkpoints import (
    CONFIGS,
    RIVAL_KEYS,
    reference_logits,
    tensors_of,
    write_checkpoint,
    write_mistral_with_biases,
)

TOKENS = np.random.default_rng(0).integers(0, 40, (2, 9))


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_computes_what_its_definition_says(family, tmp_path):
    model = gf.models.load_pretrained(write_checkpoint(tmp_path, family))
    gf.nn.set_policy(model, "fp32")
    expected = [reference_logits(family, row) for row in TOKENS]
    np.testing.assert_allclose(jax.jit(lambda m: m(TOKENS))(model), expected, atol=3e-5)
    ours = {
        "embed",
        "blocks.1.attn.qkv",
        "blocks.1.attn.scores",
        "blocks.1.mlp.down",
        "norm",
        "head",
    }
    assert ours < set(layers_of(model))


def test_tokens_come_whole_and_without_special_ones(tmp_path):
    assert (
        gf.models.tokenize(write_checkpoint(tmp_path, "gpt2"), "w3 w4 " * 6).tolist() == [3, 4] * 6
    )


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "unknown architecture 'mamba'"),
        (
            "llama",
            {"model_type": "qwen3_moe"},
            "'qwen3_moe': gfjax does not implement it. Choose a model",
        ),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("gpt_neox", {"head_dim": 4}, "head_dim is 4"),
        ("gpt2", {"transformers_weights": "other.safetensors"}, "other.safetensors is missing"),
        ("gpt2", {"transformers_weights": "../model.safetensors"}, "beside config.json"),
        ("gpt2", {"transformers_weights": "adapter_model.bin"}, "should name a .safetensors"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 8}}, "rope_scaling is .*yarn"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
            "rope_scaling: low_freq_factor must be a positive number",
        ),
        ("gpt_neox", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters is .*yarn"),
        ("llama", {"model_type": "mistral", "sliding_window": 0}, "sliding_window must be a whole"),
        ("llama", {"sliding_window": 8}, "sliding_window is 8"),
        ("llama", {"auto_map": {"AutoModel": "own.Code"}}, "auto_map"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "does not implement"),
        ("gpt2", {"n_layer": "two"}, "n_layer must be a whole number"),
        ("gpt2", {"n_layer": 3}, "no tensor 'h.2"),
        ("gpt2", {"n_layer": 1}, "weights hold 'h.1"),
        ("gpt_neox", {"intermediate_size": 32}, "belong to another model"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(family, changes, message, tmp_path):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.models.load_pretrained(write_checkpoint(tmp_path, family, **changes))


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors.index.json", "model-1.safetensors", "tokenizer.json"]
)
def test_a_file_that_is_cut_off_or_missing_is_named(file, tmp_path):
    def load():
        gf.models.load_pretrained(tmp_path)
        gf.models.tokenize(tmp_path, "w1")

    path = write_checkpoint(tmp_path, "llama") / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(gf.GfjaxError, match=f"{file} is cut off"):
        load()
    path.unlink()
    with pytest.raises(
        gf.GfjaxError, match=f"{file}( is missing|. Pickled weights are never loaded)"
    ):
        load()


def test_other_checkpoints_that_would_give_wrong_numbers_are_refused(tmp_path):
    tensors = tensors_of("gpt2")
    for changed, message in (
        ({"lm_head.weight": 2 * tensors["wte.weight"]}, "but the two differ"),
        ({"wte.weight": tensors["wte.weight"].astype(np.int8)}, "unquantized weights"),
    ):
        with pytest.raises(gf.GfjaxError, match=message):
            gf.models.load_pretrained(write_checkpoint(tmp_path, "gpt2", tensors | changed))
    index = write_checkpoint(tmp_path / "b", "llama") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    with pytest.raises(gf.GfjaxError, match="file beside it"):
        gf.models.load_pretrained(index.parent)


def test_from_the_hub_only_data_is_fetched_and_a_failure_is_explained(tmp_path, monkeypatch):
    folder, asked = write_checkpoint(tmp_path, "llama"), []

    def download(name, file, revision):
        asked.append(file)
        if name != "someone/tiny":
            raise ConnectionError
        if not (folder / file).exists():
            error = OSError()
            error.response = type("Response", (), {"status_code": 404})
            raise error
        return folder / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert len(gf.models.load_pretrained("someone/tiny").blocks) == 2
    assert all(file.endswith((".json", ".safetensors")) for file in asked)
    with pytest.raises(gf.GfjaxError, match=r"could not be fetched .*ConnectionError.*the network"):
        gf.models.load_pretrained("someone/else")


@pytest.mark.parametrize(
    ("changes", "biases"),
    [
        ({"model_type": "qwen2", "sliding_window": 8}, {"qkv"}),
        ({"attention_bias": True}, {"qkv", "out"}),
        ({"mlp_bias": True}, {"mlp"}),
    ],
)
def test_llamas_relatives_have_the_biases_that_their_configs_say(changes, biases):
    config = {"model_type": "llama"} | CONFIGS["llama"] | changes
    assert family_of(config).read_config(config).biases == biases


@pytest.mark.parametrize(("family", "changes", "expected"), RIVAL_KEYS)
def test_of_rival_keys_the_one_that_transformers_reads_counts(family, changes, expected):
    config = {"model_type": family} | CONFIGS[family] | changes
    found = family_of(config).read_config(config)
    assert {key: getattr(found, key) for key in expected} == expected


def test_mistral_has_no_biases_whatever_its_config_says(tmp_path):
    write_mistral_with_biases(tmp_path)
    with pytest.warns(UserWarning, match="left out, as in transformers"):
        block = gf.models.load_pretrained(tmp_path).blocks[0]
    assert (block.attn.qkv.bias, block.attn.out.bias, block.mlp.up.bias) == (None,) * 3


@pytest.mark.parametrize("named", ["b.safetensors", "b.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_ones_read(named, tmp_path):
    write_checkpoint(tmp_path, "gpt2", transformers_weights=named)
    other = {name: 2 * x for name, x in tensors_of("gpt2").items()}
    save_file(other, tmp_path / "b.safetensors")
    index = {"weight_map": dict.fromkeys(other, "b.safetensors")}
    (tmp_path / "b.safetensors.index.json").write_text(json.dumps(index))
    model = gf.models.load_pretrained(tmp_path)
    np.testing.assert_array_equal(model.embed.embedding[...], other["wte.weight"])


def test_an_adapter_is_refused_with_or_without_its_base(tmp_path):
    for folder in (write_checkpoint(tmp_path / "both", "llama"), tmp_path):
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        with pytest.raises(gf.GfjaxError, match="merge_and_unload"):
            gf.models.load_pretrained(folder)


def test_a_sharded_model_loads_from_the_cache_offline(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    folder = write_checkpoint(repository / "snapshots" / commit, "llama")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    offline = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert len(gf.models.load_pretrained("someone/tiny").blocks) == 2
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(gf.GfjaxError, match=r"model\.safetensors could not be fetched"):
        gf.models.load_pretrained("someone/tiny")


def test_a_revision_pins_every_file(tmp_path, monkeypatch):
    repository, other = tmp_path / "models--someone--tiny", tensors_of("gpt2")
    (repository / "refs").mkdir(parents=True)
    for name, commit, family in (("main", "0" * 40, "llama"), ("old", "1" * 40, "gpt2")):
        write_checkpoint(repository / "snapshots" / commit, family)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    offline = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    model = Checkpoint("someone/tiny", "old").model()
    np.testing.assert_array_equal(model.embed.embedding[...], other["wte.weight"])
    with pytest.warns(UserWarning, match="left out if it has them: generation_config.json"):
        gf.runner.export("someone/tiny", tmp_path / "out", policy={"weights": "bf16"})
    with pytest.raises(gf.GfjaxError, match="check the name and the revision"):
        gf.runner.evaluate("someone/tiny", "text.txt", [], revision="older")


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt2", vocab_size=10)
    assert gf.models.tokenize(folder, "w9").tolist() == [9]
    with pytest.raises(gf.GfjaxError, match="gives the token 10, and the model has 10"):
        gf.models.tokenize(folder, "w10")


def test_a_name_that_is_no_folder_and_no_hub_name_is_refused():
    with pytest.raises(gf.GfjaxError, match=r"\./nowhere: this is neither a folder nor a hub name"):
        gf.models.tokenize("./nowhere", "To be")
