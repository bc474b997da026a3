"""The modules of transformers that hold a decoder's matrices and tables."""

import math

from gfjax.models.decoder import DecoderConfig
from gfjax.models.families import Family

TABLES = ("embed", "positions")


def modules_by_layer(family: Family, config: DecoderConfig) -> dict[str, list[str]]:
    """For each of our layers that has a matrix, the names of their modules that hold it."""
    kinds = ["attn.qkv", "attn.out", "mlp.gate", "mlp.up", "mlp.down"]
    if not config.gated:
        kinds.remove("mlp.gate")
    tables = ["embed"] if config.rotary else TABLES
    layers = [*tables, *(f"blocks.{i}.{kind}" for i in range(config.layers) for kind in kinds)]
    found = {}
    for layer in layers:
        _, names = family.names_of(f"{layer}.kernel")
        found[layer] = [family.prefix + name.removesuffix(".weight") for name in names]
    return found | {"head": list(family.names["head"])}


def class_of(family: Family, layer: str) -> str:
    """The library quantizes a Linear or an Embedding, and passes over any other."""
    if layer in TABLES:
        return "Embedding"
    return "Linear" if family.transposed or layer == "head" else "Conv1D"


def attention_modules(family: Family, config: DecoderConfig) -> list[str]:
    """By block, those that hold a KV cache's scales. None, where the library finds no cache."""
    if not family.names["attn.qkv"][0].startswith("self_attn."):
        return []
    return [f"{family.prefix}{family.blocks}.{i}.self_attn" for i in range(config.layers)]


def unbroken_rows(family: Family, config: DecoderConfig, layer: str) -> int:
    """Their tensors take our layer's outputs in runs of a multiple of this. 0 if they take all."""
    size = config.head_size or config.width // config.heads
    if layer.endswith(family.halves):
        return config.hidden
    if not layer.endswith("attn.qkv"):
        return 0
    if family.interleaved:
        return size
    is_split = len(family.names["attn.qkv"]) > 1
    return size * math.gcd(config.heads, config.kv_heads or 0) if is_split else 0
