"""`evaluate`: a pretrained model's loss under each policy, and where the damage comes from."""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from gfjax.analysis import paired
from gfjax.analysis.instrumentation import first_nonfinite, in_use
from gfjax.analysis.statistics import interval
from gfjax.data.corpus import windows_of
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.calibration_text import CalibrationOptions, CalibrationWindows, check_apart
from gfjax.files import PathLike, json_safe
from gfjax.models.generation import NonFiniteLogitsError
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, Weights, for_window, resolve, tokens_sha256
from gfjax.optim.resolved import Precisions
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import Workload, mean_bits
from gfjax.policy.paths import any_block
from gfjax.policy.policy import Syntax
from gfjax.policy.yaml import parse_inline
from gfjax.progress import Progress
from gfjax.ptq.prepared import Prepared, needs_text, prepare
from gfjax.reports.display import shown
from gfjax.reports.evaluation import BASELINE, eval_finding
from gfjax.results.runs import MARGIN, Delta, Interval
from gfjax.results.scores import CalibrationText, EvalResults, ScoredArm
from gfjax.runner.config.schema import export_kinds, positive
from gfjax.runner.store.exports import exported_with, still_to_apply
from gfjax.runner.store.folder import Folder, environment
from gfjax.runner.training.probes import Sample, as_sample

Scores = dict[str, list[float]]  # the loss, KL and top-1 agreement in each window
NOTABLE_KL = 0.01  # from here on, the cause is looked for
SAMPLE_TOKENS = 32
_LARGEST = {"loss": math.inf, "kl": math.inf, "top1": 1.0}  # none is below 0


def evaluate(
    model: PathLike,
    text: PathLike,
    policies: Sequence[str] | Mapping[str, object],
    out: PathLike | None = None,
    *,
    tokens: int = 4096,
    context: int | None = None,
    export: Sequence[str] = (),
    progress: bool = True,
    margin: float = MARGIN,
    bos: bool | None = None,
    revision: str | None = None,
    sample: str | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    field: str | None = None,
    calibration_field: str | None = None,
    dtype: str | None = None,
    calibration_dtype: str | None = None,
) -> dict[str, Any]:
    """Scores a pretrained model under each policy, against float32.

    Args:
        model: A Hugging Face name or a local folder: see `gf.models.load_pretrained`.
        text: A text file, or another corpus.
        policies: Each as it is typed on the command line, where `NAME=POLICY` gives it a
            name, or a mapping from names to policies.
        out: A folder for results.json and report.html.
        tokens: At most so many, from the start, are cut into windows. A short last one is left out.
        context: The tokens in a window, of which all but the first are scored. By default 256.
        export: As for `run`.
        progress: Whether to show progress on standard error.
        margin: The largest difference in the loss that does not matter, in nats.
        bos: Whether each window, and the prompt, starts with the model's BOS token. By default
            they do if the tokenizer adds one.
        revision: The branch, tag or commit of a model on the Hugging Face hub.
        sample: A prompt, which each arm continues greedily for 32 tokens.
        calibration: Another text, from which `scale: calibrated` and `rounding: gptq` take
            their statistics. It may repeat no passage of what is scored.
        calibration_tokens: How many of its tokens, from its start. By default 4096, or all of a
            shorter text.
        field, calibration_field: Where those two are JSON Lines or Parquet, the column that holds
            the text. By default `text`.
        dtype, calibration_dtype: Where they are `.bin` files, their tokens' type, as `data.dtype`.

    Returns:
        What results.json holds.

    >>> gf.runner.evaluate(folder, "corpus.txt", ["gf16"])
    Traceback (most recent call last):
    gfjax.errors.GfjaxError: ...: config.json is missing; copy or download the whole checkpoint
    """
    given = policies if isinstance(policies, Mapping) else _by_name(policies)
    read = {BASELINE: Policy()} | {
        name: read_policy(name, policy) for name, policy in given.items()
    }
    if read[BASELINE] not in (Policy(), Policy("fp32")):
        raise GfjaxError(f"the name {BASELINE!r} is the baseline's; give that policy another")
    kinds, margin = export_kinds(export), positive("margin", margin)
    if kinds and out is None:
        raise GfjaxError("an export needs a folder to go to; add --out DIR")
    folder = None if out is None else Folder(out, "eval", ("results.json", "report.html"))
    checkpoint, display = Checkpoint(model, revision), Progress(progress)
    bos = checkpoint.starts_with_bos(bos)
    prompt = None if sample is None else _prompt(checkpoint, sample, bos)
    plans, sizes, applied = {}, {}, exported_with(checkpoint)
    for name, policy in read.items():
        with located(f"policy {name!r}"):
            resolved = resolve(policy, checkpoint)
        plans[name] = resolved.plan
        sizes[name] = resolved.weight_bytes(nnx.state(checkpoint.abstract))
        display.warn(name, resolved.plan)
    to_apply = {name: still_to_apply(policy, applied) for name, policy in read.items()}
    windows = windows_of(checkpoint, text, tokens, context, bos=bos, field=field, dtype=dtype)
    pretrained = Pretrained(checkpoint, windows)
    options = CalibrationOptions(
        calibration, calibration_tokens, calibration_field, calibration_dtype
    )
    seen = options.read(checkpoint, to_apply.values(), windows.shape[1], bos)
    if seen:
        check_apart(checkpoint, seen, windows, bos)
    if folder:
        with folder.held(display.say):
            folder.record({})

    arms: dict[str, Prepared] = {}
    for name, policy in to_apply.items():
        with located(f"policy {name!r}"):
            arms[name] = prepared(name, policy, pretrained, seen, display)
    scores = _score(pretrained, arms, display)
    scored: dict[str, ScoredArm] = {}
    samples: dict[str, Sample] = {}
    with display.bar("causes", len(arms)) as advance:
        for done, (name, arm) in enumerate(arms.items()):
            advance(done, name)
            plan, workload = plans[name], pretrained.workload
            own, precisions = pretrained.with_weights(arm.weights), arm.precisions
            found = scored[name] = _summary(scores[name], scores[BASELINE], plan, workload)
            found.equivalent, found.weight_bytes = found.delta.is_within(margin), sizes[name]
            found.bits_per_parameter = 8 * sizes[name] / checkpoint.parameters
            if folder or found.status != "ok":
                broken = int(np.argmin(np.isfinite(scores[name]["loss"])))
                vectors = own.telemetry(for_window(precisions, broken), broken)
                samples[name] = as_sample(in_use(vectors, plan))
            if found.status != "ok":
                found.first_nonfinite = first_nonfinite(samples[name])
            elif (found.kl or 0) >= NOTABLE_KL:
                found.kl_by_kind = _kl_by_kind(pretrained, plan, arm, arms[BASELINE])
            if prompt is not None:
                with contextlib.suppress(NonFiniteLogitsError):
                    found.sample = _continuation(own, precisions, prompt)

    results = EvalResults(
        name=checkpoint.name,
        model=checkpoint.name,
        revision=revision,
        text=os.fspath(text),
        bos=bos,
        prompt=sample,
        calibration=calibration_record(seen) if seen else None,
        source_bytes=pretrained.source_bytes,
        exported=bool(applied.rules),
        windows=len(windows),
        context=windows.shape[1],
        tokens=windows.size,
        sha256=tokens_sha256(windows),
        baseline=BASELINE,
        margin=margin,
        finding=eval_finding(scored, margin),
        arms=scored,
        **environment(),
    )
    if folder:
        from gfjax.reports.html.eval_page import eval_page

        with folder.held(display.say):
            eval_page(results, plans, samples).publish(folder, kinds, display)
    return shown(results)


def calibration_record(seen: CalibrationWindows) -> CalibrationText:
    return CalibrationText(text=seen.path, tokens=seen.tokens, sha256=tokens_sha256(seen.windows))


def prepared(
    name: str, policy: Policy, model: Pretrained, seen: CalibrationWindows | None, display: Progress
) -> Prepared:
    if not (seen and needs_text(policy)):
        return prepare(policy, model, lambda done: None)
    display.log(f"{name}: calibrating on {seen.tokens:,} tokens")
    with display.bar("calibration", 100) as advance:
        return prepare(
            policy, model.on(seen.windows), lambda done: advance(round(100 * done), name)
        )


def _by_name(typed: Sequence[str]) -> dict[str, object]:
    """A policy without `NAME=` is its own name. So is a file that has `=` in its name."""
    named: dict[str, object] = {}
    for each in typed:
        parts = (
            re.fullmatch(r"(\w[\w.+-]*)=(.*)", each, re.DOTALL) if isinstance(each, str) else None
        )
        is_named = parts and not os.path.isfile(each)  # noqa: PTH113, for a long name is no error
        name, policy = parts.groups() if parts and is_named else (each, each)
        if is_named and not policy.strip():
            raise GfjaxError(f"{each!r} has a name but no policy; write {name}=gf16, say")
        if named.setdefault(name, policy) != policy:
            raise GfjaxError(f"two policies are named {name!r}; give each its own name")
    return named


def _prompt(checkpoint: Checkpoint, text: str, bos: bool) -> np.ndarray:
    tokens = checkpoint.prompt(text, bos)
    context = checkpoint.decoder_config.context
    if not 0 < len(tokens) < context:
        raise GfjaxError(
            f"the prompt for --sample has {len(tokens)} tokens; it needs from 1 to {context - 1}"
        )
    return tokens


def _continuation(pretrained: Pretrained, arm: Precisions, prompt: np.ndarray) -> str:
    checkpoint = pretrained.checkpoint
    steps = min(SAMPLE_TOKENS, checkpoint.decoder_config.context - len(prompt))
    # Decoded alone, the new tokens might lose their first space.
    whole = checkpoint.text_of(pretrained.continued(for_window(arm, 0), prompt, steps))
    return whole.removeprefix(checkpoint.text_of(prompt))


def read_policy(name: str, given: object) -> Policy:
    with located(f"policy {name!r}"):
        # A recipe's training settings have no bearing on a forward pass.
        return Syntax(train={}).policy(parse_inline(given) if isinstance(given, str) else given)


def _score(
    pretrained: Pretrained, arms: dict[str, Prepared], display: Progress
) -> dict[str, Scores]:
    """The baseline comes first."""
    scores: dict[str, Scores] = {name: {} for name in arms}
    with display.bar("windows", len(pretrained.windows)) as advance:
        for i in range(len(pretrained.windows)):
            seeded = ((for_window(arm.precisions, i), arm.weights) for arm in arms.values())
            for name, found in zip(arms, pretrained.scores(seeded, i), strict=True):
                advance(i, name)
                for key, value in found.items():
                    scores[name].setdefault(key, []).append(value)
    return scores


def _bounded(key: str, values: list[float]) -> tuple[float | None, ...]:
    """The mean and its interval, less the part that no such figure can lie in."""
    return tuple(x and float(np.clip(x, 0, _LARGEST[key])) for x in interval(values))


def _summary(scores: Scores, baseline: Scores, plan: Plan, workload: Workload) -> ScoredArm:
    finite = bool(np.isfinite(scores["loss"]).all())
    spans: dict[str, tuple[float | None, ...]]
    spans = {key: _bounded(key, row) if finite else (None,) * 3 for key, row in scores.items()}
    with np.errstate(over="ignore"):
        mean, low, high = (None if x is None else float(np.exp(x)) for x in spans["loss"])
    spans["perplexity"] = mean, low, high
    delta = paired(baseline["loss"], scores["loss"])
    at_the_end = [0] * (len(plan.starts) - 1) + [1]
    return ScoredArm(
        status="ok" if finite else "diverged",
        loss=spans["loss"][0],
        kl=spans["kl"][0],
        top1=spans["top1"][0],
        perplexity=mean,
        verdict=delta.verdict,
        delta=Delta(mean=delta.mean, low=delta.low, high=delta.high),
        intervals={key: Interval(low=low, high=high) for key, (_, low, high) in spans.items()},
        by_window={key: list(row) for key, row in scores.items()},
        bits=mean_bits(workload, plan.layers, at_the_end, training=False),
        warnings=plan.warnings(),
    )


def _kl_by_kind(
    pretrained: Pretrained, plan: Plan, arm: Prepared, baseline: Prepared
) -> dict[str, float | None]:
    """The KL that each kind of layer causes alone on the first window, the largest first."""
    (rounders, stores), float32 = for_window(arm.precisions, 0), baseline.precisions
    assert plan.evidence is not None
    uses = plan.evidence.uses
    kinds = list(dict.fromkeys(any_block(p) for p, row in plan.layers.items() if row[-1].roles))

    def alone(kind: str) -> tuple[Precisions, Weights]:
        assert rounders is not None and float32.rounders is not None
        own = {path: each for path, each in rounders.items() if any_block(path) == kind}
        stored = {p: each for p, each in stores.items() if any_block(p).startswith(f"{kind}.")}
        weights = {p: x for p, x in arm.weights.items() if (u := uses[p]) and u.layers[0] in own}
        return Precisions({**float32.rounders, **own}, stored), weights

    _, *scores = pretrained.scores([(float32, {}), *map(alone, kinds)], 0)
    found = {kind: each["kl"] for kind, each in zip(kinds, scores, strict=True)}
    return json_safe(dict(sorted(found.items(), key=lambda x: -np.nan_to_num(x[1], nan=np.inf))))
