"""`Evaluation`: a pretrained model's loss under each policy, and where the damage comes from."""

import contextlib
import math
import os

import numpy as np
from flax import nnx

from gfjax.analysis.instrumentation import first_nonfinite, in_use
from gfjax.analysis.sequential import FIRST_LOOK
from gfjax.analysis.statistics import Paired, interval, is_open, paired
from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.calibration_text import calibration_windows, check_apart, prepared
from gfjax.evaluation.policies import BASELINE, exported_with, still_to_apply
from gfjax.files import json_safe
from gfjax.models.generation import NonFiniteLogitsError
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, Weights, for_window, resolve, tokens_sha256
from gfjax.optim.resolved import Precisions
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import mean_bits
from gfjax.policy.paths import any_block
from gfjax.progress import Progress
from gfjax.ptq.prepared import Prepared
from gfjax.results.runs import Delta, environment
from gfjax.results.scores import EvalResults, Interval, ScoredArm
from gfjax.results.telemetry import Sample, as_sample

Scores = dict[str, list[float]]  # the loss, KL and top-1 agreement in each window
NOTABLE_KL = 0.01  # from here on, the cause is looked for
SAMPLE_TOKENS = 32
_FEWEST_WINDOWS = 32  # that settle a policy. Fewer may all miss the passages that it harms most.
_LARGEST = {"loss": math.inf, "kl": math.inf, "top1": 1.0}  # none is below 0


class Evaluation:
    """To make one checks all that was given, and loads no weight. The baseline comes first."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        policies: dict[str, Policy],
        text: TextOptions,
        calibration: TextOptions,
        prompt: str | None,
        display: Progress,
        *,
        is_auto: bool = False,
    ) -> None:
        self._text, self._prompt, self._display = text, prompt, display
        self._bos = bos = checkpoint.starts_with_bos(text.bos)
        self._prompt_tokens = tokens = None if prompt is None else checkpoint.prompt(prompt, bos)
        most = checkpoint.decoder_config.context - 1
        if tokens is not None and not 1 <= len(tokens) <= most:
            raise GfjaxError(
                f"the prompt for `sample=` has {len(tokens)} tokens; it needs from 1 to {most}"
            )
        self._applied = exported_with(checkpoint)
        self.plans: dict[str, Plan] = {}
        self._sizes, self._to_apply = {}, {}
        for name, policy in policies.items():
            with located(f"policy {name!r}"):
                resolved = resolve(policy, checkpoint)
            self.plans[name] = resolved.plan
            self._sizes[name] = resolved.weight_bytes(nnx.state(checkpoint.abstract))
            self._to_apply[name] = still_to_apply(policy, self._applied)
            display.warn(name, resolved.plan)
        windows = text.windows(checkpoint)
        self._model = Pretrained(checkpoint, _shuffled(windows) if is_auto else windows)
        self._max_windows = max(len(windows), FIRST_LOOK) if is_auto else None
        self._comparisons = max(len(policies) - 1, 1) if is_auto else 1
        calibration = calibration._replace(context=windows.shape[1], bos=bos)
        self._seen = calibration_windows(checkpoint, calibration, self._to_apply.values())
        if self._seen:
            check_apart(checkpoint, self._seen, windows, bos)

    def run(self, margin: float, *, with_telemetry: bool) -> tuple[EvalResults, dict[str, Sample]]:
        """An arm that gives Inf or NaN has its telemetry taken in any case."""
        model, arms = self._model, {}
        for name, policy in self._to_apply.items():
            with located(f"policy {name!r}"):
                arms[name] = prepared(name, policy, model, self._seen, self._display)
        scores = self._scores(arms, margin)
        scored = {name: self._summary(name, scores, margin) for name in arms}
        samples = {}
        with self._display.bar("causes", len(arms)) as advance:
            for done, (name, arm) in enumerate(arms.items()):
                advance(done, name)
                found, plan, own = scored[name], self.plans[name], model.with_weights(arm.weights)
                if with_telemetry or found.status != "ok":
                    broken = int(np.argmin(np.isfinite(scores[name]["loss"])))
                    vectors = own.telemetry(for_window(arm.precisions, broken), broken)
                    samples[name] = as_sample(in_use(vectors, plan))
                if found.status != "ok":
                    found.first_nonfinite = first_nonfinite(samples[name])
                elif (found.kl or 0) >= NOTABLE_KL:
                    found.kl_by_kind = _kl_by_kind(model, plan, arm, arms[BASELINE])
                if self._prompt_tokens is not None:
                    with contextlib.suppress(NonFiniteLogitsError):
                        found.sample = _continuation(own, arm.precisions, self._prompt_tokens)

        windows = np.asarray(model.windows)[: len(scores[BASELINE]["loss"])]
        results = EvalResults(
            name=model.checkpoint.name,
            model=model.checkpoint.name,
            text=os.fspath(self._text.text or ""),
            bos=self._bos,
            prompt=self._prompt,
            calibration=self._seen.record if self._seen else None,
            source_bytes=model.source_bytes,
            exported=bool(self._applied.rules),
            windows=len(windows),
            max_windows=self._max_windows,
            comparisons=self._comparisons,
            context=windows.shape[1],
            tokens=windows.size,
            sha256=tokens_sha256(windows),
            baseline=BASELINE,
            margin=margin,
            arms=scored,
            **environment(),
        )
        return results, samples

    def _scores(self, arms: dict[str, Prepared], margin: float) -> dict[str, Scores]:
        scores: dict[str, Scores] = {name: {} for name in arms}
        with self._display.bar("windows", len(self._model.windows)) as advance:
            for i in range(len(self._model.windows)):
                seeded = ((for_window(arm.precisions, i), arm.weights) for arm in arms.values())
                for name, found in zip(arms, self._model.scores(seeded, i), strict=True):
                    advance(i, name)
                    for key, value in found.items():
                        scores[name].setdefault(key, []).append(value)
                if self._max_windows is not None and i + 1 >= _FEWEST_WINDOWS:
                    arms = self._still_open(arms, scores, margin)
                    if len(arms) == 1:
                        break
        return scores

    def _still_open(
        self, arms: dict[str, Prepared], scores: dict[str, Scores], margin: float
    ) -> dict[str, Prepared]:
        """With the baseline."""
        kept = {
            name: arm
            for name, arm in arms.items()
            if name == BASELINE or is_open(self._difference(name, scores, margin), margin)
        }
        for name in arms:
            if name not in kept:
                self._display.log(f"{name}: settled after {len(scores[name]['loss'])} windows")
        return kept

    def _difference(self, name: str, scores: dict[str, Scores], margin: float) -> Paired:
        losses = scores[name]["loss"]
        baseline = scores[BASELINE]["loss"][: len(losses)]
        return paired(baseline, losses, margin, self._max_windows, self._comparisons)

    def _bounded(self, key: str, values: list[float]) -> list[float | None]:
        """The mean and its interval, less the part that no such figure can lie in."""
        found = interval(values, self._max_windows, self._comparisons)
        return [x and float(np.clip(x, 0, _LARGEST[key])) for x in found]

    def _summary(self, name: str, scores: dict[str, Scores], margin: float) -> ScoredArm:
        own, plan, size = scores[name], self.plans[name], self._sizes[name]
        finite = bool(np.isfinite(own["loss"]).all())
        spans = {key: self._bounded(key, row) if finite else [None] * 3 for key, row in own.items()}
        delta, baseline = self._difference(name, scores, margin), scores[BASELINE]["loss"]
        if finite and len(own["loss"]) < len(baseline) and np.isfinite(baseline).all():
            # Windows differ far more than policies do, so means over unlike ones would mislead.
            pairs = zip(self._bounded("loss", baseline), delta[:3], strict=True)
            spans["loss"] = [None if a is None or b is None else max(a + b, 0) for a, b in pairs]
        with np.errstate(over="ignore"):
            spans["perplexity"] = [None if x is None else float(np.exp(x)) for x in spans["loss"]]
        at_the_end = [0] * (len(plan.starts) - 1) + [1]
        return ScoredArm(
            status="ok" if finite else "diverged",
            loss=spans["loss"][0],
            kl=spans["kl"][0],
            top1=spans["top1"][0],
            perplexity=spans["perplexity"][0],
            verdict=delta.verdict,
            equivalent=delta.verdict == "equivalent",
            open=name != BASELINE and is_open(delta, margin),
            weight_bytes=size,
            delta=Delta.of(delta),
            intervals={key: Interval(low=low, high=high) for key, (_, low, high) in spans.items()},
            by_window={key: list(row) for key, row in own.items()},
            bits=mean_bits(self._model.workload, plan.layers, at_the_end, training=False),
            bits_per_parameter=8 * size / self._model.checkpoint.parameters,
            warnings=plan.warnings(),
        )


def _continuation(pretrained: Pretrained, arm: Precisions, prompt: np.ndarray) -> str:
    checkpoint = pretrained.checkpoint
    steps = min(SAMPLE_TOKENS, checkpoint.decoder_config.context - len(prompt))
    # Decoded alone, the new tokens might lose their first space.
    whole = checkpoint.text_of(pretrained.continued(for_window(arm, 0), prompt, steps))
    return whole.removeprefix(checkpoint.text_of(prompt))


def _shuffled(windows: np.ndarray) -> np.ndarray:
    """Neighbours are alike, and a text drifts. Shuffled, the first few are a fair sample."""
    # NumPy promises that a bit generator's raw stream never changes.
    return windows[np.argsort(np.random.PCG64(0).random_raw(len(windows)), kind="stable")]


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
