"""What a block knows of positions: how far back it sees, and how fast RoPE turns."""

from typing import NamedTuple

import numpy as np

from gfjax.nn.attention import Positions


class Rope(NamedTuple):
    """Stored ids hash these fields by their order."""

    base: float
    # It divides the rates: all of them, or each pair's. With infinity, nothing turns.
    factor: float | tuple[float, ...] = 1.0
    # Llama 3's (low, high, context). The factor slows a pair that makes fewer than `low` turns in
    # that context, spares one that makes more than `high`, and fades out between them.
    band: tuple[float, float, int] | None = None
    gain: float = 1.0  # it multiplies what is turned

    def rates(self, pairs: int) -> np.ndarray:
        """Each pair's angle for one position."""
        plain = self.base ** (-np.arange(pairs) / pairs)
        slowed = plain / np.asarray(self.factor)
        if self.band is None:
            return slowed
        low, high, context = self.band
        spared = np.clip((context * plain / (2 * np.pi) - low) / (high - low), 0, 1)
        return slowed + spared * (plain - slowed)

    def turns(self, time: int, pairs: int) -> np.ndarray:
        """The cosines and the sines, as [2, time, pairs]."""
        rates = self.rates(pairs).astype(np.float32)
        angles = np.arange(time, dtype=np.float32)[:, None] * rates[None]
        return np.stack([np.cos(angles), np.sin(angles)]) * np.float32(self.gain)


class Locality(NamedTuple):
    """All that may differ between a decoder's blocks, apart from their weights and precisions."""

    window: int | None = None  # a token sees this many, itself included
    rope: Rope | None = None  # in place of plain RoPE
    causal: bool = True

    def positions(self, time: int, pairs: int) -> Positions:
        """For a whole sequence."""
        if not self.causal:
            return Positions(None)
        mask = np.tri(time, dtype=bool)
        if self.window is not None:
            mask &= ~np.tri(time, k=-self.window, dtype=bool)
        return Positions(mask, self.rope.turns(time, pairs) if self.rope else None)
