"""`TextOptions`: which windows of a text a pretrained model is run on."""

from typing import NamedTuple

import numpy as np

from gfjax.data.corpus import windows_of
from gfjax.files import PathLike
from gfjax.models.pretrained import Checkpoint


class TextOptions(NamedTuple):
    """Under the names that `gf.runner.evaluate` has for them. None is what was not given."""

    text: PathLike | None
    tokens: int | None = None
    field: str | None = None
    dtype: str | None = None
    context: int | None = None
    bos: bool | None = None

    def windows(self, checkpoint: Checkpoint, *, spread: bool = False) -> np.ndarray:
        text, tokens, field, dtype, context, bos = self
        assert text is not None and tokens is not None
        return windows_of(
            checkpoint, text, tokens, context, spread=spread, bos=bos, field=field, dtype=dtype
        )
