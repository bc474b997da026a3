"""A checkpoint after the passes that a policy needs, as `eval` and `export` run it."""

from collections.abc import Callable
from typing import NamedTuple

from gfjax.files import fingerprint
from gfjax.models.staged import Pretrained, Weights, tokens_sha256
from gfjax.optim.resolved import Precisions
from gfjax.policy import Policy
from gfjax.policy.export import policy_as_data
from gfjax.ptq.base import Options
from gfjax.ptq.batches import OnWindows
from gfjax.ptq.cache import GptqCache
from gfjax.ptq.passes import passes_for, run_passes, without_data

# Raise it with any change that moves GPTQ's weights, or a forward pass.
_VERSION = 2


class Prepared(NamedTuple):
    policy: Policy  # with each calibrated scale as a number
    precisions: Precisions  # in which GPTQ's weights are not rounded again
    weights: Weights  # GPTQ's


def needs_text(policy: Policy) -> bool:
    return bool(passes_for(policy))


def prepare(policy: Policy, model: Pretrained, on_step: Callable[[float], None]) -> Prepared:
    """The model's windows are the calibration text. `on_step` is told the share that is done."""
    weights: Weights = {}
    if needs_text(policy):
        text = tokens_sha256(model.windows), list(map(len, model.windows))
        key = fingerprint([_VERSION, model.weights_sha256, text, policy_as_data(policy)])
        options = Options(cache=GptqCache(key), on_step=on_step)
        found = run_passes(OnWindows(model), policy, options)
        policy, weights = found.policy, found.params
    return Prepared(policy, model.resolve(without_data(policy)).precisions(1.0), weights)
