"""`Measurements`: what is measured of a model under each policy, once and only when needed."""

import contextlib
import functools
import math
import uuid
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import jax
import numpy as np

from gfjax.analysis.probes import Predictions
from gfjax.data.scored_text import ScoredText
from gfjax.errors import GfjaxError, located
from gfjax.evaluation.calibration_text import (
    CalibrationWindows,
    prepared,
)
from gfjax.evaluation.causes import kl_by_kind, telemetry_of
from gfjax.evaluation.policies import BASELINE
from gfjax.files import fingerprint
from gfjax.models.generation import NonFiniteLogitsError
from gfjax.models.other_families import Imported
from gfjax.models.staged import Pretrained, for_window, keeping
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data
from gfjax.progress import Progress
from gfjax.ptq.prepared import Prepared, needs_text
from gfjax.results.runs import environment
from gfjax.results.telemetry import Sample

T = TypeVar("T")
Stored = MutableMapping[str, Any]  # by a hash of all that each measurement depends on
SAMPLE_TOKENS = 32
_VERSION = 1  # raise it with any change that moves a stored measurement


class Measurements:
    def __init__(
        self,
        model: Pretrained | Imported,
        text: ScoredText,
        seen: CalibrationWindows | None,
        plans: Mapping[str, Plan],
        to_apply: Mapping[str, Policy],
        display: Progress,
        stored: Stored | None,
    ) -> None:
        """`stored` has what earlier evaluations found, and is told each new measurement."""
        self._model, self._text, self._seen = model, text, seen
        self._plans, self._to_apply, self._display = plans, to_apply, display
        self._stored: Stored = {} if stored is None else stored
        self._is_kept = stored is not None
        self._arm, self._key = functools.cache(self._prepared), functools.cache(self._new_key)
        self._last_inputs: dict[int, jax.Array] = {}
        self._reference = keeping(self._float32_logits)

    def scores(self, name: str, window: int) -> dict[str, float]:
        """The loss, KL and top-1 agreement. A policy's windows are asked for in order."""
        model, key = self._model, self._key(name)
        known = self._stored.get(key, [])
        if window == len(known):
            logits = reference = model.scored_rows(self._reference(window), window)
            if name != BASELINE:
                arm = self._arm(name)
                precisions = for_window(arm.precisions, window)
                whole = model.with_weights(arm.weights).logits(precisions, window)
                logits = model.scored_rows(whole, window)
            found = Predictions(reference).score(logits, model.targets(window))
            self._stored[key] = known = [*known, found]
        # A file has None for Inf and NaN.
        return {figure: math.nan if x is None else x for figure, x in known[window].items()}

    def telemetry(self, name: str, window: int) -> Sample:
        def measure() -> Sample:
            return telemetry_of(self._model, self._plans[name], self._arm(name), window)

        return self._once(measure, name, "telemetry", window)

    def kl_by_kind(self, name: str) -> dict[str, float | None]:
        def measure() -> dict[str, float | None]:
            float32 = self._arm(BASELINE).precisions
            return kl_by_kind(self._model, self._plans[name], self._arm(name), float32)

        return self._once(measure, name, "kl by kind")

    def continuation(self, name: str, prompt: np.ndarray) -> str | None:
        """None if the logits were Inf or NaN."""

        def measure() -> str | None:
            checkpoint, arm = self._model.checkpoint, self._arm(name)
            model, precisions = self._model.with_weights(arm.weights), for_window(arm.precisions, 0)
            steps = min(SAMPLE_TOKENS, checkpoint.context - len(prompt))
            with contextlib.suppress(NonFiniteLogitsError):
                # Decoded alone, the new tokens might lose their first space.
                whole = checkpoint.text_of(model.continued(precisions, prompt, steps))
                return whole.removeprefix(checkpoint.text_of(prompt))
            return None

        return self._once(measure, name, "continuation", prompt.tolist())

    def _once(self, measure: Callable[[], T], name: str, *what: object) -> T:
        if (key := fingerprint([self._key(name), what])) not in self._stored:
            self._stored[key] = measure()
        return self._stored[key]

    def _new_key(self, name: str) -> str:
        if not self._is_kept:  # so no weight is hashed
            return name
        policy, seen, text = self._to_apply[name], self._seen, self._text
        try:
            rules = policy_as_data(policy), policy_as_data(self._plans[name].policy)
        except GfjaxError:  # it holds the user's own code, so no later call can know it again
            return uuid.uuid4().hex
        facts: list[object] = [_VERSION, environment(), self._model.weights_sha256]
        facts += [text.sha256, text.context]
        if seen and needs_text(policy):
            facts.append([seen.record.sha256, list(map(len, seen.windows)), seen.rule])
        return fingerprint([*facts, rules])

    def _prepared(self, name: str) -> Prepared:
        with located(f"policy {name!r}"):
            return prepared(name, self._to_apply[name], self._model, self._seen, self._display)

    def _float32_logits(self, i: int) -> jax.Array:
        """Where they are too many to keep, only the last stage runs again."""
        model, precisions = self._model, for_window(self._arm(BASELINE).precisions, i)
        if i not in self._last_inputs:
            self._last_inputs[i] = model.baseline(precisions, i).inputs[-1]
        _, last, own = model.call(len(model.stages) - 1, precisions)
        return last.run(own, self._last_inputs[i])
