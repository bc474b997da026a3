"""Conversations to train on. Each is one example, in which only the assistant's tokens count."""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from gfjax.data.conversations import check_lengths, conversations_of, refuse_bos
from gfjax.data.dataset import WEIGHT, CorpusFacts
from gfjax.data.kinds import File
from gfjax.data.schema import Data
from gfjax.data.tokens import release, tokens_kept_for
from gfjax.display import counted
from gfjax.errors import GfjaxError
from gfjax.models.chat import ChatTemplate
from gfjax.models.pretrained import AnyCheckpoint

_BLOCK = 2**22  # tokens handled at a time, so that a memory-mapped corpus stays on disk


@dataclasses.dataclass(frozen=True)
class ChatCorpus:
    rows: np.ndarray  # a record for each conversation: its `length`, `tokens` and `is_assistant`
    train: np.ndarray  # the numbers of those to train on
    held_out: np.ndarray
    facts: CorpusFacts

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        # NumPy promises that a bit generator's raw stream never changes.
        draws = np.random.PCG64([seed, step]).random_raw(size) % np.uint64(len(self.train))
        return _examples(self.rows, self.train[draws.astype(np.int64)])

    def for_tuning(self) -> "ChatCorpus":
        if len(self.train) < 2:
            raise GfjaxError("`tune` holds out some of the training conversations; give more")
        size = max(min(len(self.held_out), len(self.train) // 5), 1)
        tuning = _split(self.rows, self.train, size, size, self.facts)
        tuning.facts["tuning"] = tuning.facts["held_out_tokens"]
        return tuning


def load_conversations(
    data: Data, files: list[File], field: str, context: int, checkpoint: AnyCheckpoint | None
) -> ChatCorpus:
    name = str(data.url or data.path)
    if not checkpoint:
        raise GfjaxError(
            f"{name} holds conversations, which need a chat template; name a chat model in "
            "model.pretrained, or give plain text"
        )
    refuse_bos(data.bos, "data.bos")
    rows = _rows(files, field, context + 1, checkpoint)
    digest, is_kept, step = hashlib.sha256(), [], max(_BLOCK // context, 1)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        digest.update(block.tobytes())
        is_kept.append(block["is_assistant"][:, 1:].any(1))
        release(rows)
    kept, lengths = np.flatnonzero(np.concatenate(is_kept)), np.array(rows["length"])
    cut = int(np.count_nonzero(lengths > context + 1))
    check_lengths(name, len(kept), cut, len(rows) - len(kept), lengths.max(), "model.context")
    if len(kept) < 2:
        raise GfjaxError(
            f"{name} gives {counted(len(kept), 'conversation')}, and another is needed to hold "
            "out; give more"
        )
    facts: CorpusFacts = {
        "source": name,
        "sha256": digest.hexdigest(),
        "vocab": checkpoint.vocab,
        "alphabet": None,
        "train_tokens": 0,
        "held_out_tokens": 0,
        "eval_tokens": 0,
    }
    if checkpoint.starts_with_bos(None):
        facts["bos"] = checkpoint.bos
    held_out = len(kept) - max(int(len(kept) * (1 - data.val_fraction)), 1)
    return _split(rows, kept, held_out, max(data.eval_tokens // context, 1), facts)


def _rows(files: list[File], field: str, length: int, checkpoint: AnyCheckpoint) -> np.ndarray:
    template = ChatTemplate(checkpoint)
    row = np.dtype([("length", "i4"), ("tokens", "i4", length), ("is_assistant", "i4", length)])

    def numbers() -> Iterator[np.ndarray]:
        for whole in conversations_of(files, field, template):
            yield np.concatenate([[len(whole.tokens)], *whole.cut(length).padded(length)])

    settings = [field, checkpoint.tokenizer_sha256, template.identity, length]
    return tokens_kept_for(files, settings, numbers(), checkpoint)[0].view(row)


def _split(
    rows: np.ndarray, numbers: np.ndarray, held_out: int, most: int, facts: CorpusFacts
) -> ChatCorpus:
    """The last are held out, and up to `most` of those are scored, spread evenly."""
    train, others = numbers[:-held_out], numbers[-held_out:]
    count = min(most, held_out)
    examples = _examples(rows, others[np.arange(count) * held_out // count])
    lengths = np.minimum(rows["length"], rows["tokens"].shape[1])
    facts = facts.copy()
    facts["train_tokens"] = int(lengths[train].sum())
    facts["held_out_tokens"] = int(lengths[others].sum())
    facts["eval_tokens"] = int(np.count_nonzero(examples[WEIGHT]))
    return ChatCorpus(rows, train, examples, facts)


def _examples(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Their weights make the mean over all their tokens a mean over the assistant's."""
    chosen, context = rows[numbers], rows["tokens"].shape[1] - 1
    release(rows)
    fields = [("x", "i4", (context,)), ("y", "i4", (context,)), (WEIGHT, "f4", (context,))]
    examples, is_scored = np.empty(len(chosen), fields), chosen["is_assistant"][:, 1:]
    examples["x"], examples["y"] = chosen["tokens"][:, :-1], chosen["tokens"][:, 1:]
    examples[WEIGHT] = is_scored / is_scored.mean()
    return examples
