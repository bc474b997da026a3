"""A decoder's weights as a Hugging Face folder, under the names of the checkpoint it came from."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gfjax.files import to_json
from gfjax.models.decoder import DecoderConfig
from gfjax.models.families import Family
from gfjax.models.pretrained import INDEX, WEIGHTS, Checkpoint, optional_module

Tensors = Iterable[tuple[str, np.ndarray]]
_SHARD = 2**30  # bytes, which is also what is held at a time
_BESIDE = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    "chat_template.jinja",
)
# For these, `generate` prefers the top of a config to the decoder's part of it.
_FOR_GENERATION = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("max_length", "max_new_tokens", "min_length", "do_sample", "num_beams", "temperature"),
    *("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "length_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)


def save_checkpoint(source: Checkpoint, tensors: Tensors, folder: Path, *, untie: bool) -> None:
    """`tensors` go by our paths, in float32. With `untie`, `head.kernel` is among them."""
    # Our families need no code from the hub, and the files are named anew.
    config = {
        k: v for k, v in source.text_config.items() if k not in ("auto_map", "transformers_weights")
    }
    config |= {k: v for k, v in source.config.items() if k in _FOR_GENERATION and v is not None}
    config |= dict.fromkeys(("dtype", "torch_dtype"), "float32")
    config |= {"tie_word_embeddings": source.decoder_config.tied and not untie}
    config |= source.family.saved_as
    (folder / "config.json").write_text(to_json(config) + "\n", "utf-8")
    for name, path in source.files.those_of(_BESIDE).items():
        (folder / name).write_bytes(path.read_bytes())
    _write_shards(_their_tensors(source.family, source.decoder_config, tensors), folder)


def _their_tensors(family: Family, config: DecoderConfig, tensors: Tensors) -> Tensors:
    """The inverse of `our_tensor`."""
    halves: dict[str, dict[str, np.ndarray]] = {}
    for path, x in tensors:
        layer, names = family.names_of(path)
        if path.endswith(".kernel") and (family.transposed or layer == "head"):
            x = x.T
        if layer == "attn.qkv" and family.interleaved:
            x = x.reshape(3, config.heads, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
        if layer in family.halves:
            both = halves.setdefault(names[0], {})
            both[layer] = x
            if len(both) < 2:
                continue
            x = np.concatenate([both.pop(half) for half in family.halves])
        parts = [x]
        if names[1:]:  # the queries, keys and values
            kv = len(x) * (config.kv_heads or config.heads)
            kv //= config.heads + 2 * (config.kv_heads or config.heads)
            parts = np.split(x, [len(x) - 2 * kv, len(x) - kv])
        for name, part in zip(names, parts, strict=True):
            yield name if layer == "head" else family.prefix + name, np.ascontiguousarray(part)


def _shards(tensors: Tensors) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, x in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + x.nbytes > _SHARD:
            yield shard
            shard = {}
        shard[name] = x
    yield shard


def _write_shards(tensors: Tensors, folder: Path) -> None:
    files, size = dict[str, str](), 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        content = optional_module("safetensors.numpy").save(shard, {"format": "pt"})
        (folder / file).write_bytes(content)
        files |= dict.fromkeys(shard, file)
        size += sum(x.nbytes for x in shard.values())
    if number == 1:
        (folder / file).rename(folder / WEIGHTS)
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX).write_text(to_json(index) + "\n", "utf-8")
