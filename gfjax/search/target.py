"""`SearchTarget`: what is searched, as the search sees it."""

import abc
import collections
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from gfjax.analysis.fisher import check_served
from gfjax.analysis.roles import Candidate, has_role, precision_of, roles_in
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.optim.resolved import Resolved
from gfjax.optim.sizes import parts_of
from gfjax.policy import ROLES, Plan, Policy, Precision
from gfjax.policy.cost import Work, Workload, multiply_adds
from gfjax.policy.evidence import Evidence
from gfjax.policy.paths import leaf_paths, parent
from gfjax.policy.policy import Syntax
from gfjax.policy.precision import CACHED, OPERANDS, SHORTHANDS, STORED
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import Scale
from gfjax.search.algorithm import Effort
from gfjax.search.schedules import SIZED, SearchSpace

QUICK = 10**11  # multiply-adds, which a few cores do in a minute at the small sizes of a scan
_OVERHEAD = 10**8  # what any probe costs besides


class SearchTarget(abc.ABC):
    name: str
    identity: Any  # all that its measurements depend on, as plain data
    measure: str  # what the budget limits: `kl` or `loss`
    probed: str  # what a probe measures, in words
    seen: str  # what the search goes by, in words
    unseen: str | None  # what verifies it
    workload: Workload  # of one forward pass
    passes: int  # of that size in a probe
    params: object = None  # where stored roles apply
    bos: bool | None = None  # whether a pretrained model's windows start with that token
    training = False
    task = "language"  # a config's, whose unit the loss has
    syntax = Syntax()
    among: Sequence[Resolved] = ()

    @abc.abstractmethod
    def resolve(self, policy: Policy) -> Resolved: ...

    @abc.abstractmethod
    def probe(self, policy: Policy) -> float:
        """A cheap measure of damage, which adds up over layers while it is small."""

    @abc.abstractmethod
    def trial(self, policy: Policy) -> float:
        """The damage in the budget's units."""

    @abc.abstractmethod
    def verify(self, policy: Policy) -> list[float]:
        """The same, on each of some windows, seeds or inputs that the other two never see."""

    def check_predicts(self, role: str) -> None:
        """Refuses where `predict` has no meaning."""
        if self.measure != "kl":
            other = "the change in a loss"
            if self.training:
                other = "to training, which counts the error of the weights' gradients too"
            raise GfjaxError(
                f"the scan `gradient` gives a KL alone, and the damage here is {other}; "
                "use the scan `direct` or `estimate`"
            )
        check_served("weights" if role == SIZED else role)

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        """What `probe` would give for each layer alone in each format, by a backward pass."""
        raise NotImplementedError

    def leave_evidence(self, policy: Policy) -> None:  # noqa: B027, for most have none to leave
        """Makes any files of a verification those of this policy's."""

    def share_program(self, policies: Sequence[Policy]) -> None:
        """From now on, one program serves every mixture of these."""
        with_tables = any(policy.about(["embeddings"]).rules for policy in policies)
        self.among = [self.resolve(policy) for policy in (_float32(with_tables), *policies)]

    @property
    def pass_work(self) -> int:
        return multiply_adds(self.workload) or 1

    @property
    def probe_work(self) -> int:
        return self.passes * self.pass_work + _OVERHEAD

    @property
    def effort(self) -> Effort:
        return Effort(12, min(QUICK // self.probe_work // 4, 60), (1 / 16, 1 / 4, 4, 16, 64))

    def space(self, role: str, formats: Sequence[Candidate], *, searched: bool) -> SearchSpace:
        """A search leaves out the layers that its bits do not count."""
        self._check_role(role, searched)
        for candidate in formats:
            with located(f"`formats=`: {candidate}"):
                precision_of(role, candidate).check_whole()
                if any(scale.history for scale in scales_of(candidate)):
                    raise GfjaxError("a delayed scale needs a history; use scale: tensor")
                if any(scale.is_learned for scale in scales_of(candidate)):
                    raise GfjaxError("a search chooses among fixed formats; `gfjax run` learns one")
        with_tables = "embeddings" in roles_in(role)
        plan, workload = self.resolve(_float32(with_tables)).plan, self.workload
        if roles_in(role) <= set(STORED):
            plan, workload = self._stored()
        blocks = dict(zip(plan.layers, plan.blocks, strict=True))
        depths = {layer: block / (max(plan.blocks) + 1) for layer, block in blocks.items()}
        if roles_in(role) <= set(STORED):
            depths = {parent(leaf) or leaf: depth for leaf, depth in depths.items()}
        layers = [
            layer
            for layer in depths
            if has_role(workload.get(layer, ()), role)
            or not (searched or roles_in(role) <= set(OPERANDS))
        ]
        roles, tied = {}, {}
        if plan.evidence and roles_in(role) <= {*CACHED, "residual"}:
            layers = [layer for layer in layers if roles_in(role) & plan.evidence.roles[layer]]
        if plan.evidence and with_tables:
            roles, tied = _own_roles(plan.evidence, role), _tied(plan.evidence, role)
            layers = [layer for layer in depths if layer in roles and layer not in tied]
        if plan.evidence and role == "embeddings":
            workload = _tables(plan.evidence)
        if not layers:
            part = "table" if role == "embeddings" else "matmul"
            raise GfjaxError(f"{self.name} has no {part} for the role {role!r} to act on")
        given = role, tuple(formats), tuple(layers), depths, workload, self.training
        return SearchSpace(*given, roles=roles, tied=tied)

    def by_size(self, space: SearchSpace) -> SearchSpace:
        """The same schedules, whose cost is the mean width of the model's parameters."""
        if self.params is None:
            raise GfjaxError("a function stores no parameters to count; use the cost `bits`")
        if not roles_in(space.role) & {"weights", "embeddings", "params"}:
            raise GfjaxError(f"`{space.role}` does not change the model's size; leave `role=` out")
        count, chosen = sum(x.size for x in jax.tree.leaves(self.params)), set(space.layers)

        def shares(candidate: Candidate) -> dict[str | None, Fraction]:
            resolved = self.resolve(space.policy(space.uniform(candidate)))
            found: dict[str | None, Fraction] = collections.defaultdict(Fraction)
            for part in parts_of(self.params, resolved.plan, resolved.storage):
                stored = [parent(part.stored_as) or part.stored_as]
                owners = stored if "params" in roles_in(space.role) else part.layers
                layer = next((owner for owner in owners if owner in chosen), None)
                found[layer] += Fraction(8 * part.bytes, count)
            return dict(found)

        candidates = dict.fromkeys([*space.formats, *space.golden()])
        return dataclasses.replace(space, sizes={each: shares(each) for each in candidates})

    def _check_role(self, role: str, searched: bool) -> None:
        if role != SIZED:
            check_choice("role", role, (*SHORTHANDS, *ROLES))
        if role == "optimizer" or (role == "arithmetic" and searched):
            reason = "acts on no fixed weights" if role == "optimizer" else "has no count of bits"
            raise GfjaxError(f"`{role}` {reason}; compare its formats in a sweep, with `gfjax run`")
        if role in ("gradients", "storage") and not self.training:
            raise GfjaxError(f"`{role}` is about training; give a config, or choose another role")
        if role == "params" and self.params is None:
            raise GfjaxError("a function stores no parameters; use the role `weights`")

    def _stored(self) -> tuple[Plan, Workload]:
        """The parameters' plan, and each layer's parameters counted as if they were work."""
        storage = self.resolve(Policy(precision_of("params", FLOAT32))).storage
        leaves = dict(zip(leaf_paths(self.params), jax.tree.leaves(self.params), strict=True))
        workload: dict[str, list[Work]] = {}
        for path, names in storage.names.items():
            *rest, last = leaves[path].shape or (1,)
            for name in names:
                work = Work(1, 1, last, max(math.prod(rest) // len(names), 1))
                workload.setdefault(parent(name) or name, []).append(work)
        return storage.plan, workload


def _float32(with_tables: bool) -> Policy:
    """A traced model's tables are layers only under a policy that sets `embeddings`."""
    return Policy(Precision(embeddings=FLOAT32)) if with_tables else Policy()


def _tables(evidence: Evidence) -> Workload:
    """Each layer's tables, counted as if they were work."""
    workload: dict[str, list[Work]] = {}
    for lookup in evidence.lookups.values():
        for layer in lookup.layers:
            workload.setdefault(layer, []).append(Work(1, 1, lookup.along, lookup.across))
    return workload


def _own_roles(evidence: Evidence, role: str) -> dict[str, frozenset[str]]:
    """For the layers that have any of the role's."""
    found = {layer: own & roles_in(role) for layer, own in evidence.roles.items()}
    return {layer: own for layer, own in found.items() if own}


def _tied(evidence: Evidence, role: str) -> dict[str, str]:
    """For each layer that looks up another layer's weight, that layer."""
    tied: dict[str, str] = {}
    for path, lookup in evidence.lookups.items():
        if role == SIZED and (use := evidence.uses.get(path)):
            tied |= {layer: use.layers[0] for layer in lookup.layers if layer not in use.layers}
    return tied


def scales_of(candidate: Candidate) -> list[Scale]:
    formats = candidate.operands().values() if isinstance(candidate, Precision) else [candidate]
    return [each.scale for each in formats if isinstance(each, Quantizer) and each.scale]
