"""`evaluate`: a pretrained model's loss under each policy, and where the damage comes from."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from gfjax.analysis import paired
from gfjax.analysis.probes import Predictions
from gfjax.analysis.statistics import interval
from gfjax.analysis.watching import first_nonfinite, in_use
from gfjax.errors import GfjaxError, check_count, located
from gfjax.files import read_text, strict, write_text
from gfjax.models.pretrained import Checkpoint
from gfjax.nn.set_policy import layers_of, workload_of
from gfjax.optim.storage import Storage
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import mean_bits
from gfjax.policy.paths import any_block
from gfjax.policy.syntax import Syntax
from gfjax.policy.yaml import parse_inline
from gfjax.rounding.rounder import needs_key, refuse_delayed, with_key
from gfjax.runner.progress import Progress
from gfjax.runner.samples import Sample, as_sample
from gfjax.runner.scores import BASELINE, eval_finding
from gfjax.runner.staged import Staged
from gfjax.runner.step import Precisions
from gfjax.runner.store import SCHEMA, check_eval_folder, environment, write_json

PathLike = str | os.PathLike[str]
NOTABLE_KL = 0.01  # from here on, the cause is looked for


@dataclasses.dataclass(frozen=True)
class _Arm:
    plan: Plan
    precisions: Precisions

    def seeded(self, window: int) -> Precisions:
        """Each window has its own noise, and all have the same stored weights."""
        rounders, stores = self.precisions
        if not needs_key(self.precisions):
            return self.precisions
        keys = jax.random.key(1 + window), jax.random.key(0)
        return Precisions(with_key(rounders, keys[0]), with_key(stores, keys[1]))


def evaluate(
    model: PathLike,
    text: PathLike,
    policies: Sequence[str] | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    tokens: int = 4096,
    context: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Scores a pretrained model under each policy, against float32.

    Args:
        model: A Hugging Face name or a local folder: see `gf.models.load_pretrained`.
        text: A text file. It is tokenized without special tokens.
        policies: Each as it is typed on the command line, or a mapping from names to policies.
        out: A folder for results.json and report.html.
        tokens: The first so many are cut into windows. A last, short one is left out.
        context: The tokens in a window, of which all but the first are scored. By default 256.
        progress: Whether to show progress on standard error.

    Returns:
        What results.json holds.

    >>> gf.runner.evaluate(folder, "corpus.txt", ["gf16"])
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ...: config.json is missing; copy or download the whole checkpoint
    """
    given = policies if isinstance(policies, Mapping) else {name: name for name in policies}
    read = {BASELINE: Policy()} | {name: _policy(name, policy) for name, policy in given.items()}
    if read[BASELINE] not in (Policy(), Policy("fp32")):
        raise GfjaxError(f"the name {BASELINE!r} is the baseline's; give that policy another")
    folder = None if out is None else Path(out).expanduser()
    if folder:
        check_eval_folder(folder)
    checkpoint, display = Checkpoint(model), Progress(progress)
    arms = {name: _arm(name, policy, checkpoint.abstract) for name, policy in read.items()}
    windows = _windows(checkpoint, Path(text).expanduser(), tokens, context)
    staged = Staged(checkpoint.model())
    workload = workload_of(checkpoint.abstract, windows[:1])

    scores = _score(staged, arms, windows, display)
    results: dict[str, Any] = {}
    samples: dict[str, Sample] = {}
    with display.bar("causes", len(arms)) as advance:
        for done, (name, arm) in enumerate(arms.items()):
            advance(done, name)
            durations = [0] * (len(arm.plan.starts) - 1) + [1]
            bits = mean_bits(workload, arm.plan.layers, durations, training=False)
            found = results[name] = _summary(scores[name], scores[BASELINE]) | {"bits": bits}
            broken = int(np.argmin(np.isfinite(scores[name]["loss"])))
            if folder or found["status"] != "ok":
                vectors = staged.telemetry(windows[broken], arm.seeded(broken))
                samples[name] = as_sample(in_use(vectors, arm.plan, workload))
            found["first_nonfinite"] = (
                first_nonfinite(samples[name]) if found["status"] != "ok" else None
            )
            notable = found["status"] == "ok" and found["kl"] >= NOTABLE_KL
            found["kl_by_kind"] = (
                _kl_by_kind(staged, arm, arms[BASELINE], windows[0]) if notable else None
            )
            found["warnings"] = arm.plan.warnings()

    facts = {"name": checkpoint.name, "model": checkpoint.name, "text": os.fspath(text)}
    sizes = {"windows": len(windows), "context": windows.shape[1], "tokens": windows.size}
    sha256 = hashlib.sha256(windows.astype("<u4").tobytes()).hexdigest()
    answer = strict(
        {"schema": SCHEMA, **facts, **sizes, "sha256": sha256, "baseline": BASELINE}
        | {"finding": eval_finding(results), "arms": results, **environment()}
    )
    if folder:
        from gfjax.runner.page import render_eval  # Matplotlib is slow to import

        page = render_eval(answer, {name: arm.plan for name, arm in arms.items()}, samples)
        write_json(folder / "results.json", answer)
        write_text(folder / "report.html", page)
        display.say(f"Wrote results.json and report.html in {folder}")
    return answer


def _policy(name: str, given: Any) -> Policy:
    with located(f"policy {name!r}"):
        # A recipe's training settings have no bearing on a forward pass.
        return Syntax(train={}).policy(parse_inline(given) if isinstance(given, str) else given)


def _arm(name: str, policy: Policy, model: nnx.Module) -> _Arm:
    with located(f"policy {name!r}"):
        plan = Plan.of(policy, list(layers_of(model)))
        precisions = Precisions(plan.rounders(1.0), Storage.of(plan, nnx.state(model)).at(1.0))
        refuse_delayed(precisions, "an evaluation")
    return _Arm(plan, jax.device_put(precisions))


def _windows(checkpoint: Checkpoint, path: Path, tokens: int, context: int | None) -> np.ndarray:
    longest = checkpoint.design.context
    tokens = check_count("tokens", tokens, least=2)
    context = check_count(
        "context", min(256, longest, tokens) if context is None else context, 2, longest
    )
    if tokens < context:
        raise GfjaxError(
            f"{tokens} tokens do not fill a window of {context}; raise --tokens or lower --context"
        )
    text, size = read_text(path), 8 * tokens + 4096
    # Only the start is tokenized, with a margin, since a cut can change the last few tokens.
    while len(found := checkpoint.tokenize(text[:size])) < tokens + 256 and size < len(text):
        size *= 4
    if len(found) < context:
        raise GfjaxError(
            f"{path} is shorter than one window: it has {len(found)} tokens, and a window "
            f"{context}; use a longer text, or lower --context"
        )
    return found[: min(tokens, len(found)) // context * context].reshape(-1, context)


def _score(
    staged: Staged, arms: dict[str, _Arm], windows: np.ndarray, display: Progress
) -> dict[str, dict[str, list[float]]]:
    """Each arm's loss, KL and top-1 agreement in each window. The baseline comes first."""
    scores: dict[str, dict[str, list[float]]] = {name: {} for name in arms}
    with display.bar("windows", len(windows)) as advance:
        for i, window in enumerate(windows):
            for name, arm in arms.items():
                advance(i, name)
                logits = staged.logits(window, arm.seeded(i))[:-1]
                if name == BASELINE:
                    reference = Predictions(logits)
                for key, value in reference.score(logits, window[1:]).items():
                    scores[name].setdefault(key, []).append(value)
    return scores


def _summary(scores: dict[str, list[float]], baseline: dict[str, list[float]]) -> dict[str, Any]:
    finite = bool(np.isfinite(scores["loss"]).all())
    means = {key: float(np.mean(row)) if finite else math.nan for key, row in scores.items()}
    intervals: dict[str, Any] = {
        key: interval(row)[1:] if finite else (None, None) for key, row in scores.items()
    }
    delta = paired(baseline["loss"], scores["loss"])._asdict()
    with np.errstate(over="ignore"):
        means["perplexity"] = float(np.exp(means["loss"]))
        intervals["perplexity"] = tuple(end and float(np.exp(end)) for end in intervals["loss"])
    return {
        "status": "ok" if finite else "diverged",
        **means,
        "verdict": delta.pop("verdict"),
        "delta": delta,
        "intervals": {
            key: dict(zip(("low", "high"), ends, strict=True)) for key, ends in intervals.items()
        },
        "by_window": scores,
    }


def _kl_by_kind(staged: Staged, arm: _Arm, float32: _Arm, window: np.ndarray) -> dict[str, float]:
    """The KL that each kind of layer causes alone, the largest first."""
    reference, seeded = Predictions(staged.logits(window, float32.precisions)[:-1]), arm.seeded(0)
    assert seeded.rounders is not None and float32.precisions.rounders is not None
    found = {}
    for kind in dict.fromkeys(
        any_block(path) for path, row in arm.plan.layers.items() if row[-1].roles
    ):
        own = {path: each for path, each in seeded.rounders.items() if any_block(path) == kind}
        stores = {
            path: each
            for path, each in seeded.stores.items()
            if any_block(path).startswith(f"{kind}.")
        }
        logits = staged.logits(window, Precisions({**float32.precisions.rounders, **own}, stores))
        found[kind] = reference.score(logits[:-1], window[1:])["kl"]
    return dict(sorted(found.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf)))
