"""The text from which GPTQ and calibrated scales take their statistics."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gfjax.data.corpus import TextOptions, beginning_of
from gfjax.data.scored_text import ScoredText
from gfjax.errors import GfjaxError, check_count, located, warn_of
from gfjax.files import as_path
from gfjax.models.other_families import Imported
from gfjax.models.pretrained import AnyCheckpoint
from gfjax.models.staged import Pretrained, tokens_sha256
from gfjax.policy import Policy
from gfjax.progress import Progress
from gfjax.ptq.calibration import Calibrate, check_rule
from gfjax.ptq.passes import passes_for
from gfjax.ptq.prepared import Prepared, needs_text, prepare
from gfjax.results.scores import CalibrationText

CALIBRATION_TOKENS = 4096
_METHODS = "`rounding: gptq`, `smooth` or `scale: calibrated`"
_PASSAGE = 32  # tokens. Two texts may share shorter runs by chance.


class CalibrationWindows(NamedTuple):
    windows: list[np.ndarray]  # of which the last may be short
    record: CalibrationText
    rule: str | float | None = None  # of calibrated scales, if one was given


def calibration_windows(
    checkpoint: AnyCheckpoint,
    options: TextOptions,
    policies: Iterable[Policy],
    rule: str | float | None = None,
) -> CalibrationWindows | None:
    """None, where no policy needs any. `options.bos` has been decided."""
    policies = list(policies)
    rule = None if rule is None else _checked_rule(rule, policies)
    is_needed = any(map(needs_text, policies))
    if options.text is None and is_needed:
        raise GfjaxError(
            "`rounding: gptq`, `smooth` and `scale: calibrated` take their statistics from a text; "
            "add `calibration=`, with other text than is scored"
        )
    if options.text is None:
        for name in ("field", "dtype"):
            if getattr(options, name) is not None:
                raise GfjaxError(f"`calibration_{name}=` is about `calibration=`; give that too")
        return None
    if not is_needed:
        warn_of([f"`calibration=` does nothing without {_METHODS}"])
        return None
    with located("`calibration=`"):
        return _windows(checkpoint, as_path(options.text), options)._replace(rule=rule)


def _checked_rule(rule: str | float, policies: Sequence[Policy]) -> str | float:
    """A percentile may come as it was typed."""
    with contextlib.suppress(ValueError):
        rule = float(rule) if isinstance(rule, str) else rule
    with located("`calibration_rule=`"):
        check_rule(rule)
    if not any(isinstance(each, Calibrate) for policy in policies for each in passes_for(policy)):
        warn_of(["`calibration_rule=` does nothing without `scale: calibrated`"])
    return rule


def _windows(checkpoint: AnyCheckpoint, path: Path, options: TextOptions) -> CalibrationWindows:
    longest = checkpoint.context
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
    name: str,
    policy: Policy,
    model: Pretrained | Imported,
    seen: CalibrationWindows | None,
    display: Progress,
    fused: Collection[Sequence[str]] = (),
) -> Prepared:
    if not (seen and needs_text(policy)):
        return prepare(policy, model, lambda done: None)
    display.log(f"{name}: calibrating on {seen.record.tokens:,} tokens")
    model = model.on(seen.windows)
    with display.bar("calibration", 100) as advance:
        return prepare(
            policy, model, lambda done: advance(round(100 * done), name), fused, seen.rule or "max"
        )


def check_apart(
    checkpoint: AnyCheckpoint, seen: CalibrationWindows, scored: ScoredText, bos: bool
) -> None:
    """Their windows may start at different places of one text, so runs of tokens are compared.

    Conversations share their template and often a prompt, so of those only replies count, and
    whole ones.
    """

    def without_bos(tokens: np.ndarray) -> np.ndarray:
        return tokens != checkpoint.bos if bos else np.ones(len(tokens), bool)

    ours = np.concatenate(seen.windows).astype(np.int32)
    ours = ours[without_bos(ours)]
    pieces = [(x[without_bos(x)], is_reply[without_bos(x)]) for x, is_reply in scored.pieces]
    theirs, is_reply = map(np.concatenate, zip(*pieces, strict=True))
    passage = min(_PASSAGE, max(scored.context // 2, 4))
    length = max(min(passage, len(ours), len(theirs)), 1)  # a shorter text is compared whole

    def runs(tokens: np.ndarray) -> list[bytes]:
        return [tokens[i : i + length].tobytes() for i in range(len(tokens) - length + 1)]

    known, is_shared = set(runs(ours)), np.zeros(len(theirs), bool)
    for start, run in enumerate(runs(theirs)):
        if run in known and is_reply[start : start + length].all():
            is_shared[start : start + length] = True
    if scored.is_chat:
        whole = ours.tobytes()
        is_shared |= np.concatenate([np.full(len(x), x.tobytes() in whole) for x, _ in pieces])
    if is_shared.any():
        raise GfjaxError(
            f"the calibration text repeats what is scored: {is_shared.sum():,} of the "
            f"{len(theirs):,} tokens, from token {is_shared.argmax():,} on. That would flatter the "
            "result; give `calibration=` another file, or another part of this one"
        )
