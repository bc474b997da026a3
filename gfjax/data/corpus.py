"""Corpora: their split, the batches that a seed draws, and the windows that a model scores."""

import dataclasses
import hashlib
import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gfjax.data.chat_corpus import ChatCorpus, load_conversations
from gfjax.data.conversations import conversation_field, conversations_of, refuse_bos
from gfjax.data.dataset import CorpusFacts
from gfjax.data.download import source_files
from gfjax.data.kinds import File
from gfjax.data.listing import files_at
from gfjax.data.pretokenized import MAX_VOCAB, stored_tokens
from gfjax.data.schema import Data
from gfjax.data.scored_text import ScoredText
from gfjax.data.tokens import first_tokens, release, tokens_of_files, tokens_of_passages
from gfjax.errors import GfjaxError, check_count
from gfjax.files import PathLike, as_path
from gfjax.models.chat import ChatTemplate
from gfjax.models.pretrained import AnyCheckpoint

_BLOCK = 2**22  # tokens handled at a time, so that a memory-mapped corpus stays on disk
_SPREAD_OVER = 2**19  # tokens
_CONTEXT, _CHAT_CONTEXT = 256, 2048  # by default


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray  # the windows [count, context + 1] that every evaluation uses
    facts: CorpusFacts

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        """Windows [size, context + 1], which depend on nothing but the seed and the step."""
        length = self.held_out.shape[1]
        # NumPy promises that a bit generator's raw stream never changes.
        draws = np.random.PCG64([seed, step]).random_raw(size)
        starts = (draws % np.uint64(len(self.train) - length + 1)).astype(np.int64)
        windows = _windows(self.train, starts, length, self.facts.get("bos"))
        release(self.train)
        return windows

    def for_tuning(self) -> "Corpus":
        length, total = self.held_out.shape[1], len(self.train)
        size = max(min(self.facts["held_out_tokens"], total // 5), length)
        if (split := total - size) < length:
            raise GfjaxError(
                f"`tune` holds out a part of the {total} training tokens, which takes "
                f"{2 * length}; use a longer text, or lower model.context"
            )
        starts = _scored_starts(split, total, length - 1, len(self.held_out))
        facts = self.facts.copy()
        facts["train_tokens"], facts["eval_tokens"] = split, len(starts) * (length - 1)
        facts["held_out_tokens"] = facts["tuning"] = size
        windows = _windows(self.train, starts, length, facts.get("bos"))
        return Corpus(self.train[:split], windows, facts)


def _scored_starts(split: int, total: int, context: int, most: int) -> np.ndarray:
    """Of windows that are spread evenly over the tokens after `split`."""
    whole = (total - split - 1) // context
    count = min(whole, most)
    return split + np.arange(count) * whole // count * context


def _windows(tokens: np.ndarray, starts: np.ndarray, length: int, bos: int | None) -> np.ndarray:
    """With `bos`, each that does not begin with that token gets it, and loses its last."""
    places = starts[:, None] + np.arange(length)
    if bos is None:
        return np.asarray(tokens[places], np.int32)
    places[tokens[starts] != bos, 1:] -= 1
    windows = np.asarray(tokens[places], np.int32)
    windows[:, 0] = bos
    return windows


def load_corpus(
    data: Data, context: int, checkpoint: AnyCheckpoint | None = None
) -> Corpus | ChatCorpus:
    """Text is cut into characters, or by a pretrained model's own tokenizer."""
    name = data.url or data.path or "the built-in corpus"
    if data.bos and not checkpoint:
        raise GfjaxError("data.bos needs model.pretrained, whose token it adds; leave it out")
    if data.path is None and data.url is None:
        stored_tokens([], data.field, data.dtype, name)  # which refuses both settings
        training, held_out = builtin_text(data.val_fraction)
        tokens, alphabet = tokens_of_passages([training + held_out], checkpoint)
        # One more, since a token may span the cut.
        split = len(checkpoint.tokenize(training)) + 1 if checkpoint else len(training)
    else:
        files = source_files(data, files_at)
        if (stored := stored_tokens(files, data.field, data.dtype, name)) is not None:
            tokens, alphabet = stored, None
        elif field := conversation_field(files, data.field):
            return load_conversations(data, files, field, context, checkpoint)
        else:
            tokens, alphabet = tokens_of_files(files, data.field, checkpoint)
        split = int(len(tokens) * (1 - data.val_fraction))
    if not len(tokens):
        raise GfjaxError(f"{name} is empty; give a text file, or leave `data` out for the built-in")
    _check_length(name, len(tokens), split, context, data.val_fraction)
    sha256, vocab = _scan(tokens, name, checkpoint)
    starts = _scored_starts(split, len(tokens), context, max(data.eval_tokens // context, 1))
    facts: CorpusFacts = {
        "source": name,
        "sha256": sha256,
        "vocab": vocab,
        "alphabet": alphabet,
        "train_tokens": split,
        "held_out_tokens": len(tokens) - split,
        "eval_tokens": len(starts) * context,
    }
    if checkpoint and checkpoint.starts_with_bos(data.bos):
        facts["bos"] = checkpoint.bos
    return Corpus(tokens[:split], _windows(tokens, starts, context + 1, facts.get("bos")), facts)


def builtin_text(val_fraction: float) -> tuple[str, str]:
    """Python's language reference, as a training and a held-out part that share no paragraph.

    Its topics quote each other at length, so only the first copy of a paragraph is kept.
    """
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for _, text in sorted(topics.items()):
        for paragraph in re.split(r"\n\s*\n", text):
            if words := " ".join(paragraph.split()):
                paragraphs.setdefault(words, paragraph.strip("\n") + "\n\n")
    kept = list(paragraphs.values())
    ends = np.cumsum([len(paragraph) for paragraph in kept])
    cut = int(np.searchsorted(ends, ends[-1] * (1 - val_fraction)))
    return "".join(kept[:cut]), "".join(kept[cut:])


def _scan(tokens: np.ndarray, name: str, checkpoint: AnyCheckpoint | None) -> tuple[str, int]:
    """The hash of the tokens, whatever their dtype, and the size of their vocabulary."""
    digest, vocab = hashlib.sha256(), checkpoint.vocab if checkpoint else 0
    limit = min(vocab or MAX_VOCAB, MAX_VOCAB)
    for start in range(0, len(tokens), _BLOCK):
        block = tokens[start : start + _BLOCK]
        is_wrong = (block < 0) | (block >= limit)
        if block.dtype.kind == "f":
            is_wrong |= block != np.rint(block)
        if is_wrong.any():
            raise GfjaxError(
                f"{name} holds {block[is_wrong][0]}, which is no token from 0 to {limit - 1}; give "
                "the text or this model's tokens, or correct a .bin's `dtype`"
            )
        digest.update(block.astype("<u4").tobytes())
        vocab = max(vocab, int(block.max()) + 1)
        release(tokens)
    return digest.hexdigest(), vocab


def _check_length(name: str, total: int, split: int, context: int, val_fraction: float) -> None:
    shorter = min(split, total - split)
    if shorter <= context:
        needed = math.ceil((context + 1) / min(val_fraction, 1 - val_fraction)) + 1
        smaller = f", or set model.context to {shorter - 1} or less" if shorter > 1 else ""
        raise GfjaxError(
            f"{name} is too short: its {total} tokens give {split} to train on and "
            f"{total - split} to hold out, and each part needs {context + 1}. "
            f"Use at least {needed} tokens{smaller}"
        )


class TextOptions(NamedTuple):
    """Under the names that `gf.runner.evaluate` has for them. None is what was not given."""

    text: PathLike | None
    tokens: int | None = None
    field: str | None = None
    dtype: str | None = None
    context: int | None = None
    bos: bool | None = None

    def scored(self, checkpoint: AnyCheckpoint, *, spread: bool = False) -> ScoredText:
        """The first windows or conversations, or ones evenly `spread` over a long beginning."""
        assert self.text is not None
        name = str(path := as_path(self.text))
        files = files_at(path)
        if not (field := _chat_field(files, self.field, self.dtype)):
            return ScoredText.of_windows(self.windows(checkpoint, spread=spread))
        refuse_bos(self.bos, "`bos=`")
        tokens, context = self._sizes(checkpoint, _CHAT_CONTEXT)
        key, context = "`tokens=`" if tokens <= context else "`context=`", min(context, tokens)
        conversations = conversations_of(files, field, ChatTemplate(checkpoint))
        wanted = max(tokens, _SPREAD_OVER) if spread else tokens
        found = ScoredText.of_conversations(name, conversations, context, wanted, key)
        found = found.thinned(tokens)
        checkpoint.check_memory(checkpoint.stored_dtype, found.context)
        return found

    def _sizes(self, checkpoint: AnyCheckpoint, default: int) -> tuple[int, int]:
        """The tokens, and the context."""
        tokens, longest = check_count("`tokens=`", self.tokens, least=2), checkpoint.context
        context = min(default, longest, tokens) if self.context is None else self.context
        return tokens, check_count("`context=`", context, 2, longest)

    def windows(self, checkpoint: AnyCheckpoint, *, spread: bool = False) -> np.ndarray:
        """Likewise, but always of one running text, in which conversations follow each other."""
        path, _, field, dtype, _, bos = self
        assert path is not None
        first = checkpoint.bos if checkpoint.starts_with_bos(bos) else None
        tokens, context = self._sizes(checkpoint, _CONTEXT)
        if tokens < context:
            raise GfjaxError(
                f"{tokens} tokens do not fill a window of {context}; raise `tokens=` or lower "
                "`context=`"
            )
        checkpoint.check_memory(checkpoint.stored_dtype, context)
        wanted = max(tokens, _SPREAD_OVER) if spread else tokens
        found = beginning_of(checkpoint, as_path(path), field, dtype, wanted)
        starts = _starts(found, context, first)
        if not len(starts):
            raise GfjaxError(
                f"{path} is shorter than one window: it has {len(found)} tokens, and a window "
                f"{context}; use a longer text, or lower `context=`"
            )
        count = min(tokens // context, len(starts))
        chosen = starts[np.arange(count) * len(starts) // count] if spread else starts[:count]
        return _windows(found, chosen, context, first)


def _starts(tokens: np.ndarray, length: int, bos: int | None) -> np.ndarray:
    """Of the whole windows that follow each other without a gap."""
    starts, start = [], 0
    while start < len(tokens):
        end = start + (length if bos in (None, tokens[start]) else length - 1)
        if end <= len(tokens):
            starts.append(start)
        start = end
    return np.array(starts, np.int64)


def _chat_field(files: list[File], field: str | None, dtype: str | None) -> str | None:
    """With a `dtype` they are tokens, or are refused as such."""
    return conversation_field(files, field) if dtype is None else None


def beginning_of(
    checkpoint: AnyCheckpoint, path: Path, field: str | None, dtype: str | None, tokens: int
) -> np.ndarray:
    """Up to so many of a corpus's first tokens."""
    files = files_at(path)
    if column := _chat_field(files, field, dtype):
        conversations = conversations_of(files, column, ChatTemplate(checkpoint))
        every = itertools.chain.from_iterable(each.tokens for each in conversations)
        return np.fromiter(itertools.islice(every, tokens), np.int32)
    if (stored := stored_tokens(files, field, dtype, str(path))) is None:
        return first_tokens(files, field, checkpoint, tokens)
    _scan(stored[:tokens], str(path), checkpoint)
    return np.array(stored[:tokens], np.int32)
