"""What rounds, where and when."""

from gfjax.policy.plan import Plan
from gfjax.policy.policy import Policy, PolicyLike, Rule, as_policy
from gfjax.policy.precision import ROLES, Precision, PrecisionLike, Rounders, as_precision

__all__ = [
    "ROLES",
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
