"""Where a policy's damage comes from."""

import jax
import numpy as np

from gfjax.analysis.instrumentation import in_use
from gfjax.files import json_safe
from gfjax.models.staged import StagedModel, Weights, for_window, unrounded
from gfjax.optim.resolved import Precisions
from gfjax.policy import Plan
from gfjax.policy.paths import any_block
from gfjax.policy.precision import OPERANDS
from gfjax.progress import inner_bar
from gfjax.ptq.prepared import Prepared
from gfjax.results.telemetry import Sample, as_sample
from gfjax.rounding.quantizer import FLOAT32


def telemetry_of(model: StagedModel, plan: Plan, arm: Prepared, window: int) -> Sample:
    vectors = model.with_weights(arm.weights).telemetry(for_window(arm.precisions, window), window)
    return as_sample(in_use(vectors, plan))


def kl_by_kind(
    model: StagedModel, plan: Plan, arm: Prepared, float32: Precisions
) -> dict[str, float | None]:
    """The KL that each kind of layer causes alone on the first window, the largest first."""
    rounders, stores = for_window(arm.precisions, 0)
    assert plan.evidence is not None
    if len(set(map(jax.tree.structure, (arm.precisions, float32)))) > 1:
        float32 = unrounded(plan.layers)  # each kind compiles anew, so the less in it the better
    uses = plan.evidence.uses
    kinds = list(dict.fromkeys(any_block(p) for p, row in plan.layers.items() if row[-1].roles))

    def alone(kind: str) -> tuple[Precisions, Weights]:
        assert rounders is not None and float32.rounders is not None
        own = {path: each for path, each in rounders.items() if any_block(path) == kind}
        stored = {p: each for p, each in stores.items() if any_block(p).startswith(f"{kind}.")}
        weights = {p: x for p, x in arm.weights.items() if (u := uses[p]) and u.layers[0] in own}
        return Precisions({**float32.rounders, **own}, stored), weights

    # Each of the others would compile a program of its own, to round nothing.
    acting = list(dict.fromkeys(any_block(layer) for layer in plan.layers if _acts(plan, layer)))
    found = dict.fromkeys(kinds, 0.0)
    with inner_bar("kinds of layer", len(acting)) as advance:
        scores = model.scores([(float32, {}), *map(alone, acting)], 0)
        next(scores)
        for done, (kind, each) in enumerate(zip(acting, scores, strict=True), 1):
            found[kind] = each["kl"]
            advance(done, "")
    return json_safe(dict(sorted(found.items(), key=lambda x: -np.nan_to_num(x[1], nan=np.inf))))


def _acts(plan: Plan, layer: str) -> bool:
    """Whether it is given any format but float32, and not only for operands that it lacks."""
    assert plan.evidence is not None
    lacking = set(OPERANDS) - plan.evidence.roles[layer]
    roles = plan.layers[layer][-1].roles
    return any(given != FLOAT32 for role, given in roles.items() if role not in lacking)
