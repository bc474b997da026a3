"""The text from which GPTQ and calibrated scales take their statistics."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gfjax.data.corpus import TextOptions, beginning_of
from gfjax.errors import GfjaxError, check_count, located, warn_of
from gfjax.files import as_path
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, tokens_sha256
from gfjax.policy import Policy
from gfjax.progress import Progress
from gfjax.ptq.prepared import Prepared, needs_text, prepare
from gfjax.results.scores import CalibrationText

CALIBRATION_TOKENS = 4096
_PASSAGE = 32  # tokens. Two texts may share shorter runs by chance.


class CalibrationWindows(NamedTuple):
    windows: list[np.ndarray]  # of which the last may be short
    record: CalibrationText


def calibration_windows(
    checkpoint: Checkpoint, options: TextOptions, policies: Iterable[Policy]
) -> CalibrationWindows | None:
    """None, where no policy needs any. `options.bos` has been decided."""
    is_needed = any(map(needs_text, policies))
    if options.text is None and is_needed:
        raise GfjaxError(
            "`rounding: gptq` and `scale: calibrated` take their statistics from a text; add "
            "`calibration=`, with other text than is scored"
        )
    if options.text is None:
        for name in ("field", "dtype"):
            if getattr(options, name) is not None:
                raise GfjaxError(f"`calibration_{name}=` is about `calibration=`; give that too")
        return None
    if not is_needed:
        warn_of(["`calibration=` does nothing without `rounding: gptq` or `scale: calibrated`"])
        return None
    with located("`calibration=`"):
        return _windows(checkpoint, as_path(options.text), options)


def _windows(checkpoint: Checkpoint, path: Path, options: TextOptions) -> CalibrationWindows:
    longest = checkpoint.decoder_config.context
    asked = CALIBRATION_TOKENS if options.tokens is None else options.tokens
    asked = check_count("`calibration_tokens=`", asked, least=2)
    context = min(256, longest, asked) if options.context is None else options.context
    context = check_count("`context=`", context, 2, longest)
    checkpoint.check_memory(checkpoint.stored_dtype, context)
    wanted = max(asked, context)
    text = beginning_of(checkpoint, path, options.field, options.dtype, wanted)
    added = asked // context if options.bos else 0
    if options.tokens is not None and len(text) + added < asked:
        raise GfjaxError(
            f"{asked} tokens were asked for, and the text has {len(text)}; give a longer text, or "
            "leave `calibration_tokens=` out to use all of this one"
        )
    if options.tokens is not None and asked < context:
        raise GfjaxError(
            f"{asked} tokens do not fill a window of {context}; raise `calibration_tokens=` or "
            "lower `context=`"
        )
    if not len(text):
        raise GfjaxError(f"{path} has no tokens; give another text")
    if options.tokens is None and len(text) < wanted:
        windows = _all_of(text, context, checkpoint.bos if options.bos else None)
    else:
        windows = list(options._replace(tokens=wanted, context=context).windows(checkpoint))
    tokens = min(sum(map(len, windows)), len(text))  # BOS tokens do not make the text longer
    record = CalibrationText(text=str(path), tokens=tokens, sha256=tokens_sha256(windows))
    return CalibrationWindows(windows, record)


def _all_of(text: np.ndarray, context: int, bos: int | None) -> list[np.ndarray]:
    windows = []
    while len(text):
        first = text[:0] if bos in (None, text[0]) else np.array([bos], text.dtype)
        own, text = np.split(text, [context - len(first)])
        windows.append(np.concatenate([first, own]))
    return windows


def prepared(
    name: str, policy: Policy, model: Pretrained, seen: CalibrationWindows | None, display: Progress
) -> Prepared:
    if not (seen and needs_text(policy)):
        return prepare(policy, model, lambda done: None)
    display.log(f"{name}: calibrating on {seen.record.tokens:,} tokens")
    model = model.on(seen.windows)
    with display.bar("calibration", 100) as advance:
        return prepare(policy, model, lambda done: advance(round(100 * done), name))


def check_apart(
    checkpoint: Checkpoint, seen: CalibrationWindows, scored: np.ndarray, bos: bool
) -> None:
    """Their windows may start at different places of one text, so runs of tokens are compared."""

    def text_of(windows: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        tokens = np.concatenate(windows).astype(np.int32)
        return tokens[tokens != checkpoint.bos] if bos else tokens

    ours, theirs = text_of(seen.windows), text_of(scored)
    passage = min(_PASSAGE, max(scored.shape[1] // 2, 4))
    length = max(min(passage, len(ours), len(theirs)), 1)  # a shorter text is compared whole

    def runs(tokens: np.ndarray) -> list[bytes]:
        return [tokens[i : i + length].tobytes() for i in range(len(tokens) - length + 1)]

    known = set(runs(ours))
    is_shared = np.zeros(len(theirs), bool)
    for start, run in enumerate(runs(theirs)):
        is_shared[start : start + length] |= run in known
    if is_shared.any():
        raise GfjaxError(
            f"the calibration text repeats what is scored: {is_shared.sum():,} of the "
            f"{len(theirs):,} tokens, from token {is_shared.argmax():,} on. That would flatter the "
            "result; give `calibration=` another file, or another part of this one"
        )
