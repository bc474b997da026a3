"""The files of a Hugging Face folder, after those of the checkpoint that it came from."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from gfjax.files import to_json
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


def write_config(source: Checkpoint, folder: Path, changes: Mapping[str, object]) -> None:
    """The source's config.json with these changes, and the files of its tokenizer."""
    # Our families need no code from the hub, and the files are named anew.
    config = {
        k: v for k, v in source.text_config.items() if k not in ("auto_map", "transformers_weights")
    }
    config |= {k: v for k, v in source.config.items() if k in _FOR_GENERATION and v is not None}
    config |= {**changes, **source.family.saved_as}
    (folder / "config.json").write_text(to_json(config) + "\n", "utf-8")
    for name, path in source.files.those_of(_BESIDE).items():
        (folder / name).write_bytes(path.read_bytes())


def _shards(tensors: Tensors) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, x in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + x.nbytes > _SHARD:
            yield shard
            shard = {}
        shard[name] = np.ascontiguousarray(x)
    yield shard


def _write_shard(shard: dict[str, np.ndarray], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # the library makes its file private
    try:
        optional_module("safetensors.numpy").save_file(shard, file, {"format": "pt"})
    except optional_module("safetensors").SafetensorError as error:
        raise OSError(None, str(error), str(file)) from None
    file.chmod(mode)


def write_tensors(tensors: Tensors, folder: Path) -> int:
    """They go by their names in the checkpoint. Gives their bytes."""
    files, size = dict[str, str](), 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        _write_shard(shard, folder / file)
        files |= dict.fromkeys(shard, file)
        size += sum(x.nbytes for x in shard.values())
    if number == 1:
        (folder / file).rename(folder / WEIGHTS)
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX).write_text(to_json(index) + "\n", "utf-8")
    return size
