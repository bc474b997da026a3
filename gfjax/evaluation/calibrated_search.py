"""A pretrained model as a search's target, whose candidates may use GPTQ or calibrated scales."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gfjax.data.corpus import TextOptions
from gfjax.evaluation.calibration_text import calibration_windows, check_apart, prepared
from gfjax.files import PathLike
from gfjax.models.staged import Weights, for_window
from gfjax.optim.resolved import Precisions
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data
from gfjax.progress import Progress
from gfjax.ptq.passes import without_data
from gfjax.ptq.prepared import Prepared, needs_text
from gfjax.search.text import OnText


class OnTextWithPasses(OnText):
    """The passes run once for each candidate, and a probe or a trial mixes their layers.

    GPTQ's result depends a little on the blocks before, so a verification runs the passes on the
    schedule itself, as `eval` and `export` will.
    """

    has_calibration = True

    def __init__(
        self,
        model: PathLike,
        options: TextOptions,
        calibration: TextOptions,
        rule: str | float | None,
        display: Progress,
    ) -> None:
        super().__init__(model, options)
        context = None if self._text.is_chat else self._text.context
        bos = self._model.checkpoint.starts_with_bos(options.bos)
        self._options = calibration._replace(context=context, bos=bos)
        self._rule, self._display = rule, display

    def expect(self, policies: Sequence[Policy]) -> None:
        checkpoint = self._model.checkpoint
        self._windows = calibration_windows(checkpoint, self._options, policies, self._rule)
        if self._windows:
            check_apart(checkpoint, self._windows, self._text, bool(self._options.bos))
            self.calibration = self._windows.record
        self._uniform = list(filter(needs_text, policies))
        super().expect(list(map(without_data, policies)))

    @functools.cached_property
    def _singles(self) -> list[tuple[Plan, Prepared]]:
        """Each candidate that needs a pass, in every layer."""
        given = self._model, self._windows, self._display
        return [
            (self.resolve(policy).plan, prepared(f"candidate {number}", policy, *given))
            for number, policy in enumerate(self._uniform, 1)
        ]

    def measured_on(self) -> list[Any]:
        digest = hashlib.sha256()
        for _, single in self._singles:
            for path in sorted(single.weights):
                digest.update(np.ascontiguousarray(single.weights[path]).data)
        return [digest.hexdigest(), [policy_as_data(each.policy) for _, each in self._singles]]

    @functools.cached_property
    def _rounders(self) -> list[Any]:
        """Those of `_singles`, for the program that the whole search shares."""
        return [self._precisions(each.policy).rounders for _, each in self._singles]

    def _precisions(self, policy: Policy) -> Precisions:
        return self.resolve(without_data(policy)).precisions(1.0)

    def _logits_under(self, policy: Policy) -> Callable[[int], jax.Array]:
        if not needs_text(policy):
            return super()._logits_under(policy)
        wanted, precisions = self.resolve(policy).plan, self._precisions(policy)
        assert wanted.evidence is not None
        rounders, weights, uses = dict(precisions.rounders or {}), {}, wanted.evidence.uses
        for (plan, single), own in zip(self._singles, self._rounders, strict=True):
            layers = {name for name in plan.layers if _acting(plan, name) == _acting(wanted, name)}
            rounders |= {name: own[name] for name in layers}
            for path, weight in single.weights.items():
                if (use := uses[path]) and use.layers[0] in layers:
                    weights[path] = weight
        return self._runner(precisions._replace(rounders=rounders), weights)

    def _runner(self, precisions: Precisions, weights: Weights) -> Callable[[int], jax.Array]:
        model = self._model.with_weights(weights)
        return lambda i: model.logits(for_window(precisions, i), i)

    def verify(self, policy: Policy) -> list[float]:
        if not needs_text(policy):
            return super().verify(policy)
        found = prepared("the schedule", policy, self._model, self._windows, self._display)
        return self._kls(self._runner(self._precisions(found.policy), found.weights), self._unseen)


def _acting(plan: Plan, layer: str) -> dict[str, object]:
    """A rule may also give a layer roles that it has no use for."""
    assert plan.evidence is not None
    changes = plan.layers[layer][-1].changes
    return {role: changes.get(role) for role in plan.evidence.roles[layer]}
