"""Llama's relatives. `tests/peers` compares each with transformers."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from scipy import special

import gfjax as gf
from gfjax.models.decoder import widened
from gfjax.models.families import family_of
from gfjax.models.positions import Rope
from gfjax.models.pretrained import Checkpoint
from gfjax.nn.set_policy import layers_of
from gfjax.runner.model.experiment import load_config
from tests.checkpoints import (
    LLAMA3,
    PHI3_CODE,
    TEXT,
    TIED_NAMES,
    gemma3_logits,
    relative_config,
    write_checkpoint,
    write_gemma3,
    write_head_alone,
)
from tests.support import assert_same_bits

WINDOW = np.array([int(word[1:]) for word in TEXT.split()[:12]], np.int32)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder, tensors = write_gemma3(tmp_path_factory.mktemp("gemma"))
    return folder, gemma3_logits(tensors, WINDOW)


def losses_of(logits):
    return -special.log_softmax(logits, -1)[np.arange(len(WINDOW) - 1), WINDOW[1:]]


def read(name, **changes):
    config = relative_config(name) | changes
    return family_of(config).read_config(config)


def stacked_losses(folder, batch):
    """By the scan over one block that a fine-tune compiles."""
    model = {"pretrained": str(folder), "context": batch.shape[1] - 1}
    architecture = load_config({"model": model, "arms": {"a": "fp32"}}).architecture(40)

    def losses(weights):
        return architecture.losses(architecture.model(weights, training=True), None, batch)[0]

    return jax.jit(losses)(architecture.initial_weights(0))


def test_gemma_computes_what_its_definition_says_beyond_its_window(gemma):
    model = gf.models.load_pretrained(gemma[0])
    np.testing.assert_allclose(jax.jit(lambda m: m(WINDOW))(model), gemma[1], atol=3e-5)
    names = [name[14:] for name in layers_of(model) if name.startswith("blocks.0.attn.")]
    assert " ".join(names) == "norm qkv q_norm k_norm rope scores softmax mix out post_norm"


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_of_a_gemma_that_takes_images_the_decoder_is_loaded(prefix, tmp_path):
    folder, tensors = write_gemma3(tmp_path, final_logit_softcapping=None)
    alone = gf.models.load_pretrained(folder)
    tensors = {name.replace("model.", prefix): x for name, x in tensors.items()}
    write_checkpoint(folder, "gpt2", tensors | {"vision_tower.table": np.zeros(3, np.int64)})
    config = {"model_type": "gemma3", "text_config": relative_config("gemma3")}
    (folder / "config.json").write_text(json.dumps(config))
    within = gf.models.load_pretrained(folder)
    assert within.decoder_config == alone.decoder_config
    jax.tree.map(assert_same_bits, jax.tree.leaves(within), jax.tree.leaves(alone))
    config["text_config"]["use_bidirectional_attention"] = True
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(gf.GfjaxError, match="use_bidirectional_attention is True"):
        gf.models.load_pretrained(folder)


def test_each_block_of_a_stack_keeps_its_own_window_and_rope(gemma):
    found = stacked_losses(gemma[0], WINDOW[None]).mean()
    assert float(found) == pytest.approx(losses_of(gemma[1]).mean(), abs=1e-5)


def test_so_does_each_block_of_an_evaluation_whose_policy_reaches_the_last_layers(gemma):
    folder, logits = gemma
    policies = {"capped": {"layers": "softcap", "outputs": "e4m3"}}
    given = folder, folder / "text.txt", policies
    arms = gf.runner.evaluate(*given, tokens=len(WINDOW), progress=False)["arms"]
    assert arms["fp32"]["loss"] == pytest.approx(losses_of(logits).mean(), abs=1e-5)
    rounded = logits.astype(ml_dtypes.float8_e4m3fn).astype(float)
    assert arms["capped"]["loss"] == pytest.approx(losses_of(rounded).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("mistral", (3, 3, 3, 3)),
        ("mistral, by layer", (None, 3, 3, None)),
        ("qwen2", (None, 3, 3, 3)),
        ("qwen3", ()),
        ("gemma2, defaults", (4096, None, 4096, None)),
        ("phi3", (3, 3, 3, 3)),
        ("smollm3, windows", (3, None, 3, None)),
    ],
)
def test_the_blocks_that_have_a_window_are_those_of(name, windows):
    assert read(name).windows == windows


def test_llama_3_slows_the_long_waves_and_spares_the_short_ones():
    rope = read("llama3").ropes[0]
    slowing = Rope(rope.base).rates(4) / rope.rates(4)
    # The second pair makes 24 / (2π · 500^¼) turns in the original context.
    spared = (24 / (2 * np.pi * 500**0.25) - 0.5) / 1.5
    np.testing.assert_allclose(slowing, [1, 1 / (spared + (1 - spared) / 8), 8, 8])


def test_every_fourth_block_of_smollm3_turns_nothing():
    assert [rope.turns(5, 4)[1].any() for rope in read("smollm3").ropes] == [True] * 3 + [False]


def test_longrope_ends_the_context_where_its_factors_would_change():
    assert read("phi3, longrope").context == 24


def test_a_window_and_a_rope_count_in_the_identity_as_plain_values():
    identity = read("mistral", rope_scaling={"rope_type": "linear", "factor": 2}).identity()
    assert repr(identity["ropes"][0]) == "[10000.0, 2.0, None, 1.0]"
    assert identity["windows"] == [3] * 4


@pytest.mark.parametrize("repository", ["", "microsoft/Phi-3-mini-4k-instruct--"])
def test_phi_3_may_name_the_code_that_transformers_has_taken_in(repository):
    code = {key: repository + name for key, name in PHI3_CODE.items()}
    assert read("phi3", auto_map=code) == read("phi3")


def test_only_a_rope_for_all_blocks_takes_its_original_context_from_the_top():
    top = {"original_max_position_embeddings": 8}
    bare = {key: value for key, value in LLAMA3.items() if key not in top}
    assert read("llama3", **top).ropes[0].band[2] == 8
    assert read("gemma3", rope_scaling=LLAMA3, **top).ropes[2].band[2] == 24
    assert read("gemma3", rope_scaling=bare, **top).ropes[2].band[2] == 32


@pytest.mark.parametrize("family", TIED_NAMES)
def test_a_tied_table_may_be_stored_as_the_head_alone(family, tmp_path):
    table = write_head_alone(tmp_path, family)
    model = gf.models.load_pretrained(tmp_path)
    assert_same_bits(model.embed.embedding[...], table.astype(np.float32))
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(gf.GfjaxError, match="the weights have no tensor"):
        gf.models.load_pretrained(tmp_path)


def test_an_exported_gemma_that_took_images_stops_where_its_source_does(tmp_path):
    folder, _ = write_gemma3(tmp_path / "model", final_logit_softcapping=None)
    text = relative_config("gemma3") | {"eos_token_id": 1}
    top = {"eos_token_id": [1, 7], "pad_token_id": None, "top_k": 64, "sliding_window": 9}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": text} | top)
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7, 8]}')
    gf.runner.export(folder, out := tmp_path / "out", policy={"weights": "bf16"}, progress=False)
    saved = json.loads((out / "config.json").read_text())
    assert [saved[key] for key in top] == [[1, 7], 0, 64, 3]
    assert (out / "generation_config.json").read_text() == '{"eos_token_id": [1, 7, 8]}'


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama3", {"rope_scaling": LLAMA3 | {"beta_fast": 1}}, "rope_scaling is .*beta_fast"),
        ("llama3", {"rope_scaling": LLAMA3 | {"factor": 0}}, "factor must be a positive"),
        ("llama3", {"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "must be above"),
        ("llama3", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling is .*yarn"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 4}, "no sliding_window is in use"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "layer_types is 'linear_attention'"),
        ("gemma2", {"layer_types": ["full_attention"]}, "an entry for each of 4 blocks"),
        ("gemma2", {"final_logit_softcapping": 0}, "must be a positive"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"rope_parameters": {"rope_theta": 9}}, "rope_parameters is"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Code"}}, "auto_map is"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "a/b--own.Code"}}, "auto_map is"),
        ("phi3", {"layer_types": ["full_attention"] * 4}, "layer_types is"),
        ("phi3, longrope", {"partial_rotary_factor": 1}, "each of RoPE's 4 pairs"),
        ("olmo2", {"sliding_window": 8}, "sliding_window is 8"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "an entry for each of 4 blocks"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, changes, message):
    with pytest.raises(gf.GfjaxError, match=message):
        read(name, **changes)


def test_weights_kept_as_stored_take_half_the_memory_and_widen_to_the_same(gemma):
    checkpoint = Checkpoint(gemma[0])
    stored, wide = (jax.tree.leaves(checkpoint.model(as_stored=flag)) for flag in (True, False))
    assert 2 * sum(x.nbytes for x in stored) == sum(x.nbytes for x in wide)
    for x, y in zip(stored, wide, strict=True):
        assert_same_bits(np.asarray(x, np.float32), y)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_widening_keeps_every_value_subnormal_ones_too(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_bits(jax.jit(widened)(values), values.astype(np.float32))


def test_what_cannot_fit_is_refused_with_the_estimate_for_its_dtype(tmp_path):
    """There are no weights here to read. The table has 2^44 parameters."""
    sizes = {"vocab_size": 2**30, "hidden_size": 2**14, "num_hidden_layers": 1}
    config = relative_config("olmo2") | sizes | {"torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(gf.GfjaxError, match=r"needs about 140,7\d\d\.\d GB .* in float32"):
        gf.models.load_pretrained(tmp_path)
    with pytest.raises(gf.GfjaxError, match=r"needs about 141,0\d\d\.\d GB .* in bfloat16"):
        gf.runner.evaluate(tmp_path, tmp_path / "config.json", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"softcap": 0}, "positive number"), ({"pre_norm": False, "norm": abs}, "give no `norm`")],
)
def test_attention_refuses_options_that_make_no_sense(options, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.nn.Attention(8, 2, **options, rngs=nnx.Rngs(0))
