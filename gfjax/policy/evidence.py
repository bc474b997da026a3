"""`Evidence`: what a model gives a policy to round, and which of its requests come to nothing."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gfjax.policy.cost import Workload
from gfjax.policy.paths import name_group
from gfjax.policy.policy import WHOLE, Policy, Rule, within
from gfjax.policy.precision import BACKWARD_MATMULS, SHORTHANDS, STORED, Precision
from gfjax.policy.smoothing import OFF
from gfjax.rounding.blocks import Axes
from gfjax.rounding.quantizer import FLOAT32, Quantizer

_NO_MATMUL = (
    "there is no matmul. `outputs` rounds what such a layer gives, `embeddings` a table that it "
    "looks up, and `params` its stored weights"
)
_NO_CACHE = "a KV cache's roles act in gf.nn.Attention alone"
_NO_WEIGHT = "no matmul there has a weight"
_REASONS = {
    "weights": f"{_NO_WEIGHT}. A look-up takes `embeddings`, and attention `activations`",
    "embeddings": "no table is looked up there",
    "weight_grad": _NO_WEIGHT,
    "smooth": "no matmul there applies a weight to inputs",
    "activations": "no matmul there has an operand that is not a weight",
    "arithmetic": "no intermediate result belongs to it; it is for norms, softmax and activations",
    "accumulator": "nothing is summed there",
    "residual": "only the decoders of gf.models have a residual stream that a policy can name",
    **dict.fromkeys(("cache", "keys", "values"), _NO_CACHE),
}


class Purpose(NamedTuple):
    """What a plan is made for."""

    stored: Collection[str]  # the stored roles that are applied
    skipped: Collection[str]  # roles that have no effect, and that a policy may hold for other uses
    why: str


PASSES = Purpose((), STORED, "only gf.optim applies it. For a matmul's operand, set `weights`")
TRAINING = Purpose(STORED, (), "")
INFERENCE = Purpose(
    ("params",),
    ("optimizer", "gradients", "backward", *BACKWARD_MATMULS),
    "it is about training, and this is a forward pass",
)


class WeightUse(NamedTuple):
    """How a parameter first serves as a matmul's weight, or as a table to look up."""

    layers: list[str]  # one, or one for each that it stacks
    across: int  # the lengths of the matrix that the matmul takes
    along: int
    axes: Axes | None  # of the parameter, where the matmul takes it whole and unchanged


@dataclasses.dataclass(frozen=True)
class Evidence:
    """It comes from the trace that does the rounding, and does not depend on the policy."""

    roles: Mapping[str, frozenset[str]]  # by layer, those that have something to round
    workload: Workload = dataclasses.field(default_factory=dict)
    # By parameter. None for one that is no matmul's weight.
    uses: Mapping[str, WeightUse | None] = dataclasses.field(default_factory=dict)
    other_multiply_adds: int = 0  # in products that no role reaches
    suspects: Mapping[str, str] = dataclasses.field(default_factory=dict)  # possible weights
    custom: Collection[str] = ()  # layers whose backward pass is a custom rule
    doubts: tuple[str, ...] = ()  # warnings that hold for any policy that rounds
    fallback: str = ""  # why `outputs` does not reach the results of gf.nn layers with no matmul
    # By parameter, the tables that are looked up. Their rows lie `across`.
    lookups: Mapping[str, WeightUse] = dataclasses.field(default_factory=dict)
    # By layer, a constant that multiplies its matmul's result before `outputs` rounds it.
    factors: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def roles_under(self, precision: Precision, layer: str) -> frozenset[str]:
        return acting_roles(precision, self.roles[layer])


def acting_roles(precision: Precision, roles: Collection[str]) -> frozenset[str]:
    """Of a layer's roles, those that this precision can act in. A chip sums only matmuls."""
    adder = precision.accumulator
    is_idle = adder and not adder.sums_reductions and "gradients" not in roles
    return frozenset(roles) - ({"accumulator"} if is_idle else set())


def matmul_roles(left: str, right: str) -> frozenset[str]:
    """The settings that act on a matmul whose operands take these roles."""
    gradients = {"weight_grad" if role == "weights" else "input_grad" for role in (left, right)}
    roles = {left, right, "gradients", "outputs", "accumulator", "backward", *gradients}
    if {left, right} == {"activations", "weights"}:
        roles.add("smooth")
    return frozenset(roles)


def requests(precision: Precision) -> dict[str, set[str]]:
    """What it asks to have rounded: each shorthand or single role, with the roles it stands for.

    A stored policy spells its shorthands out, so they are told by their roles' equal formats.
    """
    left = {
        name: value
        for name, value in precision.settings.items()
        if name != "tensor_cores"
        and value not in (FLOAT32, "afresh", OFF)
        and (name not in BACKWARD_MATMULS or value.changes)
    }
    found: dict[str, set[str]] = {}
    for shorthand, roles in SHORTHANDS.items():
        if all(getattr(precision, role) for role in roles):
            given = {role: left[role] for role in roles if role in left}
            if "params" in given:  # `storage` gives Kahan summation to this role alone
                given["params"] = Quantizer(given["params"], kahan=False)
            alike = {role for role in given if [*given.values()].count(given[role]) > 1}
            if alike and (shorthand != "compute" or "outputs" in alike):
                found[shorthand] = alike
                left = {name: value for name, value in left.items() if name not in alike}
    return found | {name: {name} for name in left}


def idle_requests(
    policy: Policy, depths: Mapping[str, float], evidence: Evidence, purpose: Purpose
) -> Iterator[str]:
    """A sentence for each request that rounds nothing in any layer that its rule covers."""
    asked = [(rule, requests(rule.precision)) for rule in policy.rules]
    names = {name: roles for _, each in asked for name, roles in each.items()}
    if names and all(roles <= set(purpose.skipped) for roles in names.values()):
        yield f"`{next(iter(names))}` rounds nothing here: {purpose.why}"
    for number, (rule, each) in enumerate(asked):
        for name, roles in each.items():
            if roles <= set(purpose.skipped):
                continue
            if _is_overridden(rule, roles, policy.rules[number + 1 :]):
                yield (
                    f"`{name}` rounds nothing in {rule.layers!r}: a later rule sets it for every "
                    "layer. Later rules win, so put the general one first"
                )
            elif not roles & set(purpose.stored):
                yield from _if_idle(name, roles, rule, depths, evidence)


def _is_overridden(rule: Rule, roles: set[str], later: Collection[Rule]) -> bool:
    if rule.optional or rule.layers == "*":
        return False
    general = Policy(*(r for r in later if (r.layers, r.depth, r.time) == ("*", WHOLE, WHOLE)))
    winner = general.precision("").settings
    return all(role in winner and winner[role] != getattr(rule.precision, role) for role in roles)


def _if_idle(
    name: str, roles: set[str], rule: Rule, depths: Mapping[str, float], evidence: Evidence
) -> Iterator[str]:
    covered = []
    for layer, depth in depths.items():
        if within(depth, rule.depth) and rule.matches(layer):
            if roles & evidence.roles_under(rule.precision, layer):
                return
            covered.append(layer)
    if covered:
        has_matmul = any("gradients" in evidence.roles[layer] for layer in covered)
        needs_matmul = roles & matmul_roles("activations", "weights") - {"accumulator"}
        reason = _NO_MATMUL if needs_matmul and not has_matmul else _REASONS[name]
        if name == "accumulator" and any(name in evidence.roles[layer] for layer in covered):
            reason = "a chip sums only matmuls"
        where = "here" if covered == [*depths] else f"in {name_group(covered, list(depths))}"
        yield f"`{name}` rounds nothing {where}: {reason}"
