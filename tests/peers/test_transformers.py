"""Our decoder against the `transformers` library. The last tests download three small models."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import gfjax as gf
from tests.checkpoints import (
    CONFIGS,
    LLAMA3,
    PHI3_CODE,
    RELATIVES,
    RIVAL_KEYS,
    TEXT,
    TIED_NAMES,
    TOKENIZER,
    relative_config,
    tensors_of,
    write_checkpoint,
    write_head_alone,
    write_mistral_with_biases,
)
from tests.models.test_families import stacked_losses
from tests.support import outside_data

pytestmark = pytest.mark.peers


def sampled(names, *sample):
    """Parameters, of which `make test` runs the `sample` too."""
    assert set(sample) <= set(names)
    return [pytest.param(n, marks=pytest.mark.sample) if n in sample else n for n in names]


@pytest.mark.parametrize(
    ("family", "base", "options"),
    [
        ("llama", "llama", {}),
        (
            "llama",
            "llama",
            {
                "head_dim": 12,
                "attention_bias": True,
                "mlp_bias": True,
                "tie_word_embeddings": False,
            },
        ),
        ("llama", "llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("mistral", "llama", {"sliding_window": None}),
        ("qwen2", "llama", {}),
        ("gpt_neox", "gpt_neox", {}),
        (
            "gpt_neox",
            "gpt_neox",
            {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"},
        ),
        pytest.param("gpt2", "gpt2", {}, marks=pytest.mark.sample),
        ("gpt2", "gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    ],
)
def test_logits_match_on_a_tiny_checkpoint_that_it_saves(family, base, options, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **CONFIGS[base] | options)
    ).eval()
    tokens = torch.randint(40, (2, 9))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        expected = theirs(tokens).logits.numpy()
    theirs.save_pretrained(tmp_path, max_shard_size="8KB")
    np.testing.assert_allclose(
        gf.models.load_pretrained(tmp_path)(tokens.numpy()), expected, atol=5e-5
    )


def saved_relative(name, folder):
    """Their model, 24 tokens for each of two sequences, and its logits for them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    write_checkpoint(folder, "gpt2")  # for its tokenizer and text
    (folder / "config.json").write_text(json.dumps(relative_config(name)))
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder), attn_implementation="eager"
    ).eval()
    tokens = torch.randint(40, (2, 24))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        expected = theirs(tokens).logits.numpy()
    theirs.save_pretrained(folder)
    return theirs, tokens.numpy(), expected


@pytest.mark.parametrize("name", sampled(RELATIVES, "llama3", "gemma3", "phi3, longrope"))
def test_logits_match_beyond_the_window_for(name, tmp_path, record_property):
    """With the config that transformers writes, and with a terse one in the Hub's older keys."""
    _, tokens, expected = saved_relative(name, tmp_path)
    model = gf.models.load_pretrained(tmp_path)
    logits = jax.jit(lambda model: model(tokens))(model)
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    record_property("error", float(error))
    assert error < 1e-4
    (tmp_path / "config.json").write_text(json.dumps(relative_config(name)))
    assert gf.models.load_pretrained(tmp_path).decoder_config == model.decoder_config


def test_logits_and_an_exports_last_tokens_match_for_a_gemma_that_takes_images(tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    parts = {"text_config": relative_config("gemma3"), "vision_config": vision}
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4, eos_token_id=[1, 7])
    )
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    theirs.save_pretrained(folder := tmp_path / "model")
    assert_both_read_the_same_model(folder)
    (folder / "generation_config.json").unlink()
    gf.runner.export(folder, tmp_path / "out", policy={"weights": "bf16"}, progress=False)
    for path in (folder, tmp_path / "out"):
        assert AutoModelForCausalLM.from_pretrained(path).generation_config.eos_token_id == [1, 7]


def their_greedy(theirs, prompt, steps):
    import torch

    prompt = torch.as_tensor(prompt, dtype=torch.long)
    theirs.generation_config.eos_token_id = None
    seen = torch.ones_like(prompt)
    return theirs.generate(prompt, attention_mask=seen, max_new_tokens=steps, do_sample=False)


@pytest.mark.parametrize(
    "name", ["llama3", "qwen3, windows", "gemma2", "phi3, longrope", "olmo2", "smollm3, windows"]
)
def test_an_evaluation_a_fine_tune_and_greedy_tokens_match_for(name, tmp_path):
    import torch

    theirs, tokens, _ = saved_relative(name, tmp_path)
    model = gf.models.load_pretrained(tmp_path)
    found = gf.models.generate(model, tokens[:, :5], 18)
    np.testing.assert_array_equal(found, their_greedy(theirs, tokens[:, :5], 18))

    def their_loss(windows):
        windows = torch.as_tensor(windows, dtype=torch.long)
        with torch.no_grad():
            return pytest.approx(float(theirs(windows, labels=windows).loss), rel=1e-4)

    text = tmp_path / "text.txt"
    results = gf.runner.evaluate(tmp_path, text, ["golden"], tokens=48, context=24, progress=False)
    windows = gf.models.tokenize(tmp_path, text.read_text())[:48].reshape(2, 24)
    assert results["arms"]["fp32"]["loss"] == their_loss(windows)
    assert results["arms"]["golden"]["warnings"] == []
    assert float(stacked_losses(tmp_path, tokens).mean()) == their_loss(tokens)


def assert_both_read_the_same_model(folder, length=9, **options):
    import torch
    from transformers import AutoModelForCausalLM

    tokens = np.random.default_rng(0).integers(0, 40, (2, length))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    expected = theirs(torch.from_numpy(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(gf.models.load_pretrained(folder)(tokens), expected, atol=5e-5)


@pytest.mark.parametrize(("family", "changes"), [row[:2] for row in RIVAL_KEYS])
def test_logits_match_where_a_config_has_rival_keys(family, changes, tmp_path):
    assert_both_read_the_same_model(write_checkpoint(tmp_path, family, **changes))


_ORIGINAL = {"original_max_position_embeddings": 8}
_BARE = {key: value for key, value in LLAMA3.items() if key not in _ORIGINAL}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {"rope_scaling": LLAMA3}) for name in ("gemma3", "gemma2", "llama3", "olmo2")),
        *((name, {"rope_scaling": _BARE}) for name in ("gemma3", "qwen3", "smollm3", "mistral")),
        ("gemma3", {"rope_scaling": None, "rope_parameters": {"sliding_attention": LLAMA3}}),
        ("phi3", {"auto_map": {key: f"a/b--{name}" for key, name in PHI3_CODE.items()}}),
    ],
)
def test_logits_match_with_these_keys_and_an_original_context_at_the_top(name, changes, tmp_path):
    saved_relative(name, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(relative_config(name) | changes | _ORIGINAL))
    assert_both_read_the_same_model(tmp_path, length=8, attn_implementation="eager")


@pytest.mark.parametrize("family", sampled(TIED_NAMES, "gpt_neox"))
def test_logits_match_where_a_tied_table_is_stored_as_the_head(family, tmp_path):
    write_head_alone(tmp_path, family)
    assert_both_read_the_same_model(tmp_path)


def test_logits_match_for_mistral_with_biases(tmp_path):
    write_mistral_with_biases(tmp_path)
    with pytest.warns(UserWarning, match="left out"):
        assert_both_read_the_same_model(tmp_path)


def test_logits_match_where_the_config_names_its_weights(tmp_path):
    write_checkpoint(tmp_path, "gpt2", transformers_weights="b.safetensors")
    save_file({name: x / 2 for name, x in tensors_of("gpt2").items()}, tmp_path / "b.safetensors")
    assert_both_read_the_same_model(tmp_path)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_greedy_tokens_match_on(name):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = gf.models.tokenize(name, "The history of the number zero begins in", prompt=True)[None]
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found = gf.models.generate(gf.models.load_pretrained(name), prompt, 40)
    np.testing.assert_array_equal(found, their_greedy(theirs, prompt, 40))


@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
)
def test_the_float32_loss_matches_on(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = outside_data("tinyshakespeare.txt")
    tokens = AutoTokenizer.from_pretrained(name)(
        text.read_text()[:9000], add_special_tokens=False
    ).input_ids
    windows = torch.tensor(tokens[:1024]).reshape(4, 256)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            windows, labels=windows
        ).loss
    results = gf.runner.evaluate(name, text, [], tokens=1024, context=256, progress=False)
    assert results["arms"]["fp32"]["loss"] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize("name", sampled([*RELATIVES, *CONFIGS], "phi3"))
def test_an_exported_folder_gives_evals_loss_in_transformers(name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model = tmp_path / "model"
    saved_relative(name, model) if name in RELATIVES else write_checkpoint(model, name)
    (model / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (model / "text.txt").write_text(TEXT)
    policy = {"weights": {"format": "uint4", "scale": {"block": 8}}}
    arms = gf.runner.evaluate(model, model / "text.txt", {"q": policy}, tokens=16)["arms"]
    gf.runner.export(model, tmp_path / "out", policy=policy)
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()) and theirs.dtype == torch.float32
    tokens = torch.tensor([[int(word[1:]) for word in TEXT.split()[:16]]])
    assert theirs(tokens, labels=tokens).loss.item() == pytest.approx(arms["q"]["loss"], abs=1e-4)
    assert arms["q"]["loss"] != pytest.approx(arms["fp32"]["loss"], abs=2e-4)
