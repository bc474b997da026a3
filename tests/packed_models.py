"""Checkpoints wide enough for blocks of 32, and the policies that the packed layout holds."""

import json

import jax
import ml_dtypes
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

import gfjax as gf
from gfjax.models.pretrained import Checkpoint
from gfjax.models.their_tensors import their_tensors
from gfjax.policy.paths import leaf_paths
from tests.checkpoints import TEXT, TOKENIZER, VOCAB

CONTEXT = 32
WINDOWS = np.array([int(word[1:]) for word in TEXT.split()[: 4 * CONTEXT]]).reshape(4, CONTEXT)
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt_neox": {"dtype": "float16"},
    "gpt2": {"n_inner": 96, "dtype": "float32"},
}


def write_model(folder, family="llama", **changes):
    """With random weights, a text to score and another to calibrate on."""
    folder.mkdir(parents=True)
    config = {"model_type": family} | _SIZES | _FAMILIES.get(family, _GROUPED) | changes
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    checkpoint, rng = Checkpoint(folder), np.random.default_rng(0)
    shapes, dtype = nnx.state(checkpoint.abstract), ml_dtypes.finfo(config["dtype"]).dtype
    is_offset = checkpoint.decoder_config.norm == "offset_rms"
    ours = {
        path: (path.endswith("scale") and not is_offset) + 0.1 * rng.standard_t(8, x.shape)
        for path, x in zip(leaf_paths(shapes), jax.tree.leaves(shapes), strict=True)
    }
    theirs = their_tensors(checkpoint.family, checkpoint.decoder_config, ours.items())
    tensors = {name: np.ascontiguousarray(x, dtype) for name, x in theirs}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "text.txt").write_text(TEXT)
    (folder / "other.txt").write_text(" ".join(f"w{i}" for i in rng.integers(VOCAB, size=128)))
    return folder


def linear(**roles):
    """For the blocks' linear layers."""
    layers = ("*.qkv", "*.out", "*.gate", "*.up", "*.down")
    return [{"layers": each, "optional": True} | roles for each in layers]


def scaled(format, scale, **options):
    is_block = isinstance(scale, int | list)
    return {"format": format, "scale": {"block": scale} if is_block else scale} | options


INT4, UINT4, INT8 = scaled("int4_full", 32), scaled("uint4", 16), scaled("int8", "channel")
FP8 = scaled("e4m3", "tensor")
POLICIES = {
    "int4": linear(weights=INT4),
    "uint4": linear(weights=UINT4),
    "uint4, gptq": linear(weights=UINT4 | {"rounding": "gptq"}),
    "int3, bf16 scales": linear(weights=scaled("int3", {"block": 32, "format": "bf16"})),
    "uint5 by tensor": linear(weights=scaled("uint5", "tensor")),
    "uint4, one calibrated scale": linear(weights=scaled("uint4", "calibrated")),
    "int8 with the head": {"weights": INT8},
    "int8 with both ends": {"weights": INT8, "embeddings": INT8},
    "uint4 with both ends": {"weights": UINT4, "embeddings": UINT4},
    "nvfp4 table": [*linear(weights=INT4), {"embeddings": "nvfp4"}],
    "w8a8": linear(weights=INT8, activations=scaled("int8_full", "channel")),
    "w8a8, smoothed": linear(weights=INT8, activations=scaled("int8_full", "channel"), smooth=0.5),
    "uint4, smoothed": linear(weights=UINT4 | {"rounding": "gptq"}, smooth=0.5),
    "uint8, static": linear(
        weights=scaled("uint8", "channel"), activations=scaled("uint8", "calibrated")
    ),
    "fp8, static": linear(weights=FP8, activations=scaled("e4m3", "calibrated")),
    "fp8 in tiles": linear(weights=scaled("e4m3", [16, 32]), activations=scaled("e4m3", 32)),
    "fp8 with no scale": linear(weights="e4m3"),
    "activations alone": linear(activations=scaled("uint8", "channel")),
    "kv cache": [*linear(weights=INT8), {"cache": scaled("e4m3", "calibrated")}],
    "nvfp4": linear(weights="nvfp4"),
    "nvfp4, gptq": linear(weights={"format": "nvfp4", "rounding": "gptq"}),
    "mxfp4": linear(weights="mxfp4"),
    "mixture": [
        {"weights": UINT4, "embeddings": "mxfp4"},
        {"layers": "blocks.0.attn.qkv", "weights": "mxfp6_e2m3"},
        {"layers": "blocks.0.attn.out", "weights": "fp16"},
        {"layers": "blocks.0.mlp.down", "weights": "mxfp8"},
        {"layers": "blocks.1.mlp", "weights": FP8},
        {"layers": "blocks.1.attn", "weights": "mxfp4"},
    ],
}


def calibration(folder, policy):
    needs_text = any(word in str(policy) for word in ("gptq", "calibrated", "smooth"))
    return {"calibration": folder / "other.txt"} if needs_text else {}


def export(folder, out, policy, packed=True):
    options = {"context": CONTEXT, "progress": False} | calibration(folder, policy)
    return gf.runner.export(folder, out, policy=policy, packed=packed, **options)


def evaluate(model, source, policies=(), **options):
    """On `WINDOWS`."""
    options |= {"tokens": WINDOWS.size, "context": CONTEXT, "progress": False}
    return gf.runner.evaluate(model, source / "text.txt", policies, **options)
