"""The policies for a checkpoint: as they are typed, and less what an export has applied."""

import os
import re
from collections.abc import Mapping, Sequence

from gfjax.errors import GfjaxError, located
from gfjax.models.pretrained import AnyCheckpoint
from gfjax.policy import Policy
from gfjax.policy.policy import Syntax
from gfjax.policy.precision import SETTINGS
from gfjax.policy.yaml import parse_inline

BASELINE = "fp32"
FACTS, POLICY = "gfjax.json", "policy.yaml"
CARRIED = ("weights", "embeddings", "params")  # the roles that a folder of weights can hold
_NAMED = re.compile(r"(\w[\w.+-]*)=(.*)", re.DOTALL)


def read_policies(policies: Sequence[str] | Mapping[str, object]) -> dict[str, Policy]:
    """By name, with the baseline first."""
    given = policies if isinstance(policies, Mapping) else _by_name(policies)
    named = {BASELINE: Policy()} | {name: read_policy(name, each) for name, each in given.items()}
    if named[BASELINE] not in (Policy(), Policy("fp32")):
        raise GfjaxError(f"the name {BASELINE!r} is the baseline's; give that policy another")
    return named


def read_policy(name: str, given: object) -> Policy:
    with located(f"policy {name!r}"):
        # A recipe's training settings have no bearing on a forward pass.
        return Syntax(train={}).policy(parse_inline(given) if isinstance(given, str) else given)


def _by_name(typed: Sequence[str]) -> dict[str, object]:
    """A policy without `NAME=` is its own name. So is a file that has `=` in its name."""
    named: dict[str, object] = {}
    for each in typed:
        parts = _NAMED.fullmatch(each) if isinstance(each, str) else None
        is_named = parts and not os.path.isfile(each)  # noqa: PTH113, for a long name is no error
        name, policy = parts.groups() if parts and is_named else (each, each)
        if is_named and not policy.strip():
            raise GfjaxError(f"{each!r} has a name but no policy; write {name}=gf16, say")
        if named.setdefault(name, policy) != policy:
            raise GfjaxError(f"two policies are named {name!r}; give each its own name")
    return named


def still_to_apply(policy: Policy, applied_already: Policy) -> Policy:
    """The policy, less its first rules for the weights if an export has applied those.

    To round again would move the weights: few roundings with a scale are idempotent.
    """
    done, carried = applied_already.about(CARRIED).rules, policy.about(CARRIED).rules
    if not done or carried[: len(done)] != done:
        return policy
    # An aligned adder takes a weight's elements and scales apart, which only rounding gives it.
    is_aligned = any(rule.precision.takes_elements for rule in policy.rules)
    applied = set(CARRIED) - {"weights"} if is_aligned else set(CARRIED)
    later = Policy(*carried[len(done) :]).about(applied)
    return policy.with_rules([*policy.about(set(SETTINGS) - applied).rules, *later.rules])


def exported_with(checkpoint: AnyCheckpoint) -> Policy:
    """Empty if it is no export. policy.yaml invites changes, so it serves only for early ones."""
    with located(checkpoint.name):
        if not checkpoint.files.those_of([FACTS]):
            return Policy()
        if rules := checkpoint.files.json(FACTS).get("policy"):
            with located(FACTS):
                return Syntax().policy(rules)
        file = checkpoint.files.those_of([POLICY]).get(POLICY)
        return Syntax(train={}).load(file) if file else Policy()
