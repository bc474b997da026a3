"""What a pretrained model is scored on: windows of a text, or conversations."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from gfjax.data.conversations import check_lengths
from gfjax.models.chat import Conversation
from gfjax.models.staged import tokens_sha256

_SHORTEST = 64  # conversations are padded to this or a larger power of two, so few shapes compile


@dataclasses.dataclass(frozen=True)
class ScoredText:
    pieces: Sequence[Conversation]  # in a window of a text, every token counts as the assistant's
    is_chat: bool = False
    cut: int = 0  # of the conversations, how many were longer than the context
    left_out: int = 0  # and how many had none of the assistant's tokens within it

    @staticmethod
    def of_windows(windows: Iterable[np.ndarray]) -> "ScoredText":
        return ScoredText([Conversation(each, np.ones(len(each), bool)) for each in windows])

    @staticmethod
    def of_conversations(
        name: str, conversations: Iterable[Conversation], context: int, tokens: int, key: str
    ) -> "ScoredText":
        """The first, while they have at most so many tokens together. `key` sets the context."""
        pieces, lengths = [], []
        for whole in conversations:
            piece = whole.cut(context)
            if piece.is_scored.any():
                if (tokens := tokens - len(piece.tokens)) < 0:
                    break
                pieces.append(piece)
            lengths.append(len(whole.tokens))
        cut, left_out = sum(n > context for n in lengths), len(lengths) - len(pieces)
        check_lengths(name, len(pieces), cut, left_out, max(lengths, default=0), key)
        return ScoredText(pieces, True, cut, left_out)

    def __len__(self) -> int:
        return len(self.pieces)

    def take(self, numbers: Iterable[int]) -> "ScoredText":
        return dataclasses.replace(self, pieces=[self.pieces[i] for i in numbers])

    def thinned(self, tokens: int) -> "ScoredText":
        """Evenly, to at most so many tokens."""
        lengths = np.array([len(each.tokens) for each in self.pieces])
        for count in range(min(len(self), tokens * len(self) // self.tokens + 1), 0, -1):
            chosen = np.arange(count) * len(self) // count
            if lengths[chosen].sum() <= tokens:
                break
        return self.take(chosen)

    @property
    def context(self) -> int:
        return max(len(each.tokens) for each in self.pieces)

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.pieces)

    @property
    def counts(self) -> list[int]:
        """Of the tokens that are scored in each."""
        return [int(each.is_scored.sum()) for each in self.pieces]

    @property
    def sha256(self) -> str:
        digest = tokens_sha256([each.tokens for each in self.pieces])
        if not self.is_chat:
            return digest
        marks = b"\n".join(each.is_assistant.tobytes() for each in self.pieces)
        return hashlib.sha256(digest.encode() + marks).hexdigest()

    def padded(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The windows that the model runs on, and for each of their tokens whether it is scored."""
        context = self.context
        sizes = (max(1 << (len(each.tokens) - 1).bit_length(), _SHORTEST) for each in self.pieces)
        pieces = [each.padded(min(n, context)) for each, n in zip(self.pieces, sizes, strict=True)]
        return [each.tokens for each in pieces], [each.is_scored for each in pieces]


def weighted(values: Sequence[float], counts: Sequence[int]) -> list[float]:
    """Means over so many tokens each, as terms whose plain mean is that over all the tokens.

    Their spread gives that ratio's standard error, by the delta method.
    """
    if len(set(counts)) <= 1 or not np.isfinite(values).all():
        return list(values)
    mean = np.average(values, weights=counts)
    return (mean + np.divide(counts, np.mean(counts)) * (np.array(values) - mean)).tolist()
