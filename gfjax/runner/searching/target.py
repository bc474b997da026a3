"""`SearchTarget`: what is searched, as the search sees it. `Journal` stores its measurements."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gfjax.analysis.fisher import check_served
from gfjax.analysis.schedules import (
    Candidate,
    Schedule,
    SearchSpace,
    has_role,
    precision_of,
    roles_in,
)
from gfjax.analysis.search import Effort
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.files import fingerprint
from gfjax.policy import ROLES, Plan, Policy, Precision
from gfjax.policy.cost import Work, Workload, multiply_adds
from gfjax.policy.export import as_data
from gfjax.policy.paths import leaf_paths, parent
from gfjax.policy.policy import Syntax
from gfjax.policy.precision import CACHED, OPERANDS, SHORTHANDS, STORED
from gfjax.rounding.quantizer import FLOAT32, Quantizer, Scale
from gfjax.runner.model.arm import Resolved
from gfjax.runner.store.folder import read_remade, write_json
from gfjax.runner.store.runs import schedule_of

QUICK = 10**11  # multiply-adds, which a few cores do in a minute at the small sizes of a scan
_OVERHEAD = 10**8  # what any probe costs besides
# Raise it with any change that moves a forward pass. A config's identity has training's version.
_FORWARD_VERSION = 1
_NO_LAYER = "(no matmul)"
_PREDICTED = "backward pass"  # a kind of entry in the journal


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
        check_served(role)

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        """What `probe` would give for each layer alone in each format, by a backward pass."""
        raise NotImplementedError

    def leave_evidence(self, policy: Policy) -> None:  # noqa: B027, for most have none to leave
        """Makes any files of a verification those of this policy's."""

    def share_program(self, policies: Sequence[Policy]) -> None:
        """From now on, one program serves every mixture of these."""
        self.among = [self.resolve(policy) for policy in (Policy(), *policies)]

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
            with located(f"formats: {candidate}"):
                precision_of(role, candidate).check_whole()
                if any(scale.history for scale in _scales(candidate)):
                    raise GfjaxError("a delayed scale needs a history; use scale: tensor")
                if any(scale.is_learned for scale in _scales(candidate)):
                    raise GfjaxError("a search chooses among fixed formats; `gfjax run` learns one")
        plan, workload = self.resolve(Policy()).plan, self.workload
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
        if roles_in(role) <= {*CACHED, "residual"} and plan.evidence:
            layers = [layer for layer in layers if roles_in(role) & plan.evidence.roles[layer]]
        if not layers:
            raise GfjaxError(f"{self.name} has no matmul for the role {role!r} to act on")
        return SearchSpace(role, tuple(formats), tuple(layers), depths, workload, self.training)

    def by_size(self, space: SearchSpace) -> SearchSpace:
        """The same schedules, whose cost is the mean width of the model's parameters."""
        if self.params is None:
            raise GfjaxError("a function stores no parameters to count; use the cost `bits`")
        if space.role == "params":  # whose workload is the parameters already
            return dataclasses.replace(space, parameters=space.workload)
        if "weights" not in roles_in(space.role):
            raise GfjaxError(f"`{space.role}` does not change the model's size; use --role weights")
        evidence, parameters = self.resolve(Policy()).plan.evidence, dict[str, list[Work]]()
        assert evidence is not None
        for path, x in zip(leaf_paths(self.params), jax.tree.leaves(self.params), strict=True):
            use = evidence.uses.get(path)
            for layer in use.layers if use else [_NO_LAYER]:
                along, size = (use.along, x.size // len(use.layers)) if use else (1, x.size)
                parameters.setdefault(layer, []).append(Work(1, 1, along, size // along))
        return dataclasses.replace(space, parameters=parameters)

    def _check_role(self, role: str, searched: bool) -> None:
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


def _scales(candidate: Candidate) -> list[Scale]:
    formats = candidate.operands().values() if isinstance(candidate, Precision) else [candidate]
    return [each.scale for each in formats if isinstance(each, Quantizer) and each.scale]


class Journal:
    """A search is deterministic, so a repeated one replays them and goes on from where they end."""

    def __init__(
        self,
        folder: Path,
        subject: SearchTarget,
        space: SearchSpace,
        on_step: Callable[[str], None],
    ) -> None:
        # The program may move the last bit of a measurement, and the reference's with it.
        program = [schedule_of(each) for each in subject.among]
        name = fingerprint([_FORWARD_VERSION, subject.identity, space.role, space.layers, program])
        self._path = folder / "measurements" / f"{name}.json"
        self._entries = (read_remade(self._path) or {}).get("entries", {})
        self._subject, self._space, self._on_step = subject, space, on_step

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def began_without_gradients(self) -> bool:
        return bool(self._entries) and not any(key.startswith(_PREDICTED) for key in self._entries)

    def _entry(self, measure: Callable[[Policy], Any], kind: str, schedule: Schedule) -> Any:
        return self._stored(lambda: measure(self._space.policy(schedule)), kind, schedule)

    def _stored(self, find: Callable[[], Any], kind: str, formats: Sequence[Candidate]) -> Any:
        key = f"{kind} {fingerprint([as_data(quantizer, named=False) for quantizer in formats])}"
        if any(scale.two_level for each in formats for scale in _scales(each)):
            key += " with subnormal scales"  # which the first release's figures lack
        if key not in self._entries:
            self._on_step(kind)
            self._entries[key] = find()
            write_json(self._path, {"entries": self._entries}, indent=None)
        return self._entries[key]

    def predict(self, formats: Sequence[Quantizer]) -> np.ndarray:
        def find() -> object:
            return self._subject.predict(self._space.role, self._space.layers, formats).tolist()

        rows = self._stored(find, _PREDICTED, formats)
        return np.array([list(map(_number, row)) for row in rows])

    def probe(self, schedule: Schedule) -> float:
        return _number(self._entry(self._subject.probe, "probe", schedule))

    def trial(self, schedule: Schedule) -> float:
        return _number(self._entry(self._subject.trial, "trial", schedule))

    def verify(self, schedule: Schedule) -> list[float]:
        return list(map(_number, self._entry(self._subject.verify, "verification", schedule)))


def _number(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf
