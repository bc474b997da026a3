"""`Evaluation`: a pretrained model's loss under each policy, and where the damage comes from."""

import math
import os
from typing import Literal

import numpy as np

from gfjax.analysis.instrumentation import first_nonfinite
from gfjax.analysis.sequential import FIRST_LOOK
from gfjax.analysis.statistics import Paired, interval, is_open, paired
from gfjax.data.corpus import TextOptions
from gfjax.data.scored_text import ScoredText, weighted
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.calibration_text import calibration_windows, check_apart
from gfjax.evaluation.measurements import Measurements, Stored
from gfjax.evaluation.policies import BASELINE, exported_with, still_to_apply
from gfjax.evaluation.served import RUNNING_ROLES, folders_own
from gfjax.hardware import Memory
from gfjax.models.other_families import model_of
from gfjax.models.pretrained import AnyCheckpoint
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import mean_bits
from gfjax.progress import Progress
from gfjax.results.costs import silicon_of
from gfjax.results.runs import Delta, environment
from gfjax.results.scores import EvalResults, Interval, ScoredArm, ScoredConversations
from gfjax.results.telemetry import Sample

Ranges = Literal["none", "worst", "all"]
Scores = dict[str, list[float]]  # the loss, KL and top-1 agreement in each window
NOTABLE_KL = 0.01  # from here on, the cause is looked for
_FEWEST_WINDOWS = 32  # that settle a policy. Fewer may all miss the passages that it harms most.
_LARGEST = {"loss": math.inf, "kl": math.inf, "top1": 1.0}  # none is below 0


class Evaluation:
    """To make one checks all that was given. The baseline comes first."""

    def __init__(
        self,
        checkpoint: AnyCheckpoint,
        policies: dict[str, Policy],
        text: TextOptions,
        calibration: TextOptions,
        prompt: str | None,
        display: Progress,
        *,
        memory: Memory,
        is_auto: bool = False,
        rule: str | float | None = None,
        stored: Stored | None = None,
    ) -> None:
        self._name, self._prompt = os.fspath(text.text or ""), prompt
        self._display, self._memory = display, memory
        self._bos = bos = checkpoint.starts_with_bos(text.bos)
        self._prompt_tokens = tokens = None if prompt is None else checkpoint.prompt(prompt, bos)
        most = checkpoint.context - 1
        if tokens is not None and not 1 <= len(tokens) <= most:
            raise GfjaxError(
                f"the prompt for `sample=` has {len(tokens)} tokens; it needs from 1 to {most}"
            )
        found = text.scored(checkpoint)
        self._text = _shuffled(found) if is_auto else found
        windows, scored = self._text.padded()
        self._model = model = model_of(checkpoint, windows, scored)
        self._applied = exported_with(checkpoint)
        self.plans: dict[str, Plan] = {}
        self._sizes, to_apply = {}, {}
        for name, policy in policies.items():
            with located(f"policy {name!r}"):
                own = folders_own(policy, model)
                resolved = model.resolve(Policy(policy, own))
            self.plans[name] = resolved.plan
            self._sizes[name] = resolved.weight_bytes(model.params)
            left = still_to_apply(policy, self._applied)
            to_apply[name] = Policy(left, own.about(RUNNING_ROLES))
            display.warn(name, resolved.plan)
        self._max_windows = max(len(found), FIRST_LOOK) if is_auto else None
        self._comparisons = max(len(policies) - 1, 1) if is_auto else 1
        context = None if found.is_chat else found.context
        calibration = calibration._replace(context=context, bos=bos)
        self._seen = calibration_windows(checkpoint, calibration, to_apply.values(), rule)
        if self._seen:
            check_apart(checkpoint, self._seen, found, bos)
        self._counts = self._text.counts
        self._measured = Measurements(
            model, self._text, self._seen, self.plans, to_apply, display, stored
        )

    def run(self, margin: float, *, ranges: Ranges) -> tuple[EvalResults, dict[str, Sample]]:
        """With the telemetry of the arms that `ranges` names, and of any that gives Inf or NaN."""
        model, scores = self._model, self._scores(margin)
        arms = {name: self._summary(name, scores, margin) for name in scores}
        worst = max(reversed(arms), key=lambda name: arms[name].kl or 0)
        watched, samples = {"none": [], "worst": [worst], "all": list(arms)}[ranges], {}
        for name, arm in arms.items():
            with self._display.bar(f"looking into {name}"):
                if name in watched or arm.status != "ok":
                    broken = int(np.argmin(np.isfinite(scores[name]["loss"])))
                    samples[name] = self._measured.telemetry(name, broken)
                if arm.status != "ok":
                    arm.first_nonfinite = first_nonfinite(samples[name])
                elif (arm.kl or 0) >= NOTABLE_KL:
                    arm.kl_by_kind = self._measured.kl_by_kind(name)
                if self._prompt_tokens is not None:
                    arm.sample = self._measured.continuation(name, self._prompt_tokens)

        text = self._text.take(range(len(scores[BASELINE]["loss"])))
        chat = ScoredConversations(
            assistant_tokens=text.counts, cut=text.cut, left_out=text.left_out
        )
        results = EvalResults(
            name=model.checkpoint.name,
            model=model.checkpoint.name,
            text=self._name,
            bos=self._bos,
            prompt=self._prompt,
            conversations=chat if text.is_chat else None,
            calibration=self._seen.record if self._seen else None,
            calibration_rule=self._seen.rule if self._seen else None,
            source_bytes=model.source_bytes,
            exported=bool(self._applied.rules or model.checkpoint.packed),
            windows=len(text),
            max_windows=self._max_windows,
            comparisons=self._comparisons,
            context=self._text.context,
            tokens=text.tokens,
            sha256=text.sha256,
            baseline=BASELINE,
            margin=margin,
            memory=self._memory,
            arms=arms,
            **environment(),
        )
        return results, samples

    def _scores(self, margin: float) -> dict[str, Scores]:
        """Policy by policy, so that each is shown as soon as it is known."""
        scores: dict[str, Scores] = {name: {key: [] for key in _LARGEST} for name in self.plans}
        count, is_auto = len(self._text), self._max_windows is not None
        with self._display.bar("windows", count * len(scores)) as advance:
            for number, name in enumerate(scores):
                for i in range(count):
                    advance(number * count + i, name)
                    for each in (BASELINE, name):
                        if i == len(scores[each]["loss"]):
                            for key, value in self._measured.scores(each, i).items():
                                scores[each][key].append(value)
                    if is_auto and self._is_settled(name, scores, margin):
                        break
                self._display.say(self._news(name, scores, margin))
        return scores

    def _is_settled(self, name: str, scores: dict[str, Scores], margin: float) -> bool:
        if len(scores[name]["loss"]) < _FEWEST_WINDOWS:
            return False
        return name == BASELINE or not is_open(self._difference(name, scores, margin), margin)

    def _news(self, name: str, scores: dict[str, Scores], margin: float) -> str:
        loss, kl = (np.mean(self._weighted(scores[name][key])) for key in ("loss", "kl"))
        if not np.isfinite(loss):
            return f"{name}: Inf or NaN"
        count = len(scores[name]["loss"])
        early = f", after {count} windows" if count < len(self._text) else ""
        change = self._difference(name, scores, margin).mean
        if name == BASELINE or change is None:
            return f"{name}: loss {loss:.5f}{early}"
        return f"{name}: Δ loss {change:+.5f}, KL {kl:.2e}{early}"

    def _weighted(self, values: list[float]) -> list[float]:
        """Conversations differ in how many of their tokens are scored."""
        return weighted(values, self._counts[: len(values)])

    def _difference(self, name: str, scores: dict[str, Scores], margin: float) -> Paired:
        losses = self._weighted(scores[name]["loss"])
        baseline = self._weighted(scores[BASELINE]["loss"][: len(losses)])
        return paired(baseline, losses, margin, self._max_windows, self._comparisons)

    def _bounded(self, key: str, values: list[float]) -> list[float | None]:
        """The mean and its interval, less the part that no such figure can lie in."""
        found = interval(self._weighted(values), self._max_windows, self._comparisons)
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
            kv_bytes_per_token=self._model.kv_bytes_per_token(plan),
            warnings=plan.warnings(),
            **silicon_of(plan, self._model.workload, self._model.context, self._memory),
        )


def _shuffled(text: ScoredText) -> ScoredText:
    """Neighbours are alike, and a text drifts. Shuffled, the first few are a fair sample."""
    # NumPy promises that a bit generator's raw stream never changes.
    return text.take(np.argsort(np.random.PCG64(0).random_raw(len(text)), kind="stable"))
