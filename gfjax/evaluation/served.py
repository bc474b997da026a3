"""What a packed folder adds to each policy that is scored on it."""

from gfjax.errors import located
from gfjax.models.staged import CheckpointModel
from gfjax.policy import Policy
from gfjax.policy.precision import CACHED

RUNNING_ROLES = ("activations", *CACHED)  # those that its loader rounds as the model runs


def folders_own(policy: Policy, model: CheckpointModel) -> Policy:
    """Its rules for each layer and role that the policy does not round: `fp32` lifts none.

    Those for `RUNNING_ROLES` are to be applied. The others say how the weights are stored.
    """
    if not (packed := model.checkpoint.packed):
        return Policy()
    layers = model.resolve(policy).plan.layers
    with located(model.checkpoint.name):
        own = packed.take_policy().rules
    return Policy(*(r for r in own if not r.precision.roles.keys() & layers[r.layers][-1].changes))
