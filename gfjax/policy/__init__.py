"""What rounds, where and when."""

from gfjax.adders.accumulator import Accumulator
from gfjax.policy.plan import Plan
from gfjax.policy.policy import Policy, PolicyLike, Rule, as_policy
from gfjax.policy.precision import ROLES, Precision, PrecisionLike, as_precision
from gfjax.policy.rounders import Rounders

__all__ = [
    "ROLES",
    "Accumulator",
    "Plan",
    "Policy",
    "PolicyLike",
    "Precision",
    "PrecisionLike",
    "Rounders",
    "Rule",
    "as_policy",
    "as_precision",
]
