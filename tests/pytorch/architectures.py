"""Tiny models of transformers' families, with random weights, and inputs for them."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**BLOCKS, "vocab_size": 50, "intermediate_size": 32}
DECODER = {**TEXT, "num_key_value_heads": 1}
BOTH = {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BOTH |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(3, 50, (batch, length))
    mask = np.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def pairs(batch, length):
    return {**tokens(batch, length), "decoder_input_ids": tokens(batch, length - 2)["input_ids"]}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def images(batch, length):
    return {"pixel_values": normal(batch, 3, 24 + length, 32)}


def squares(batch, length):
    return {"pixel_values": normal(batch, 3, 16, 16)}


def speech(batch, length):
    ids = tokens(batch, length)["input_ids"]
    return {"input_features": normal(batch, 8, 20), "decoder_input_ids": ids}


def sound(batch, length):
    return {"input_values": normal(batch, 20 * length)}


# Each has its class, its config and its inputs.
FAMILIES = {
    "bert": ("BertForMaskedLM", TEXT, tokens),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"vocab_size": 50, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
        tokens,
    ),
    "vit": (
        "ViTForImageClassification",
        {**BLOCKS, "intermediate_size": 32, "image_size": 16, "patch_size": 4},
        squares,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
        pairs,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**BOTH, **SPECIAL, "num_mel_bins": 8, "max_source_positions": 10},
        speech,
    ),
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}, tokens),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
    ),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}, tokens),
}
PATCHES = {**BLOCKS, "intermediate_size": 32, "image_size": 16, "patch_size": 4}
FAMILIES |= {
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2},
        tokens,
    ),
    "roberta": ("RobertaForQuestionAnswering", TEXT, tokens),
    "albert": ("AlbertModel", {**TEXT, "embedding_size": 8}, tokens),
    "mpnet": ("MPNetModel", TEXT, tokens),
    "deberta": (
        "DebertaV2Model",
        {**TEXT, "relative_attention": True, "position_buckets": 4, "pos_att_type": ["c2p", "p2c"]},
        tokens,
    ),
    "modernbert": ("ModernBertModel", {**TEXT, **SPECIAL, "local_attention": 4}, tokens),
    "bart": ("BartForConditionalGeneration", BOTH, pairs),
    "bloom": ("BloomForCausalLM", {"vocab_size": 50, "hidden_size": 16, "n_head": 2}, tokens),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "head_dim": 8, "sliding_window": 3}, tokens),
    "gpt_oss": ("GptOssForCausalLM", {**DECODER, "head_dim": 8, "num_local_experts": 6}, tokens),
    "mamba": ("MambaForCausalLM", {**BLOCKS, "vocab_size": 50, "state_size": 4}, tokens),
    "dinov2": ("Dinov2Model", PATCHES, images),
    "swin": (
        "SwinModel",
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4, "image_size": 32},
        images,
    ),
    "mobilenet": ("MobileNetV1Model", {"depth_multiplier": 0.03}, images),
    "clip": (
        "CLIPModel",
        {"text_config": {**TEXT, **SPECIAL}, "vision_config": PATCHES, "projection_dim": 8},
        lambda *shape: tokens(*shape) | squares(*shape),
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {**TEXT, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        sound,
    ),
}


def build(name, **changes):
    """Every tensor is disturbed, since a bias of 0 or a variance of 1 would hide a fault."""
    kind, config, inputs = FAMILIES[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    module = kind(kind.config_class(**config | changes)).eval()
    for x in module.state_dict().values():
        if x.is_floating_point():
            x += 0.1 * torch.randn_like(x)
    return module, inputs


def as_tensors(inputs):
    return {name: torch.tensor(x) for name, x in inputs.items()}


def assert_close(found, expected, tolerance=1e-4):
    """To a share of the largest value."""
    expected = expected.detach().float().numpy()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
