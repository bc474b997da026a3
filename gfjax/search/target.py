"""`SearchTarget`: what is searched, as the search sees it."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gfjax.analysis.roles import Candidate
from gfjax.hardware.workload import Memory
from gfjax.optim.resolved import Resolved
from gfjax.policy import Policy, Precision
from gfjax.policy.cost import Workload, multiply_adds
from gfjax.policy.policy import Syntax
from gfjax.results.scores import CalibrationText
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import Scale
from gfjax.search.algorithm import Effort

QUICK = 10**11  # multiply-adds, which a few cores do in a minute at the small sizes of a scan
_OVERHEAD = 10**8  # what any probe costs besides


class SearchTarget(abc.ABC):
    name: str
    identity: Any  # all that its measurements depend on, as plain data
    measure: str  # what the budget limits: `kl`, `loss` or `damage`
    probed: str  # what a probe measures, in words
    seen: str  # what the search goes by, in words
    unseen: str | None  # what verifies it
    workload: Workload  # of one forward pass
    passes: int  # of that size in a probe
    examples: int  # how many tokens or examples that pass takes
    energy_per = "token"  # or `example`
    memory = Memory()
    params: object
    stores_params = True  # whether the stored roles apply
    bos: bool | None = None  # whether a pretrained model's windows start with that token
    is_storable = True  # whether `identity` is complete, so that measurements can be kept
    has_calibration = False  # whether it has been given a text for that
    calibration: CalibrationText | None = None  # if a candidate uses it
    training = False
    task = "language"  # a config's, whose unit the loss has
    syntax = Syntax()
    among: Sequence[Resolved] = ()  # the policies that share one program

    @abc.abstractmethod
    def resolve(self, policy: Policy) -> Resolved: ...

    def expect(self, policies: Sequence[Policy]) -> None:
        """From now on, one program serves every mixture of these."""
        self.among = list(map(self.resolve, policies))

    def measured_on(self) -> list[Any]:
        """What `identity` lacks until `expect` has been called, as plain data."""
        return []

    @abc.abstractmethod
    def probe(self, policy: Policy) -> float:
        """A cheap measure of damage, which adds up over layers while it is small."""

    @abc.abstractmethod
    def trial(self, policy: Policy) -> float:
        """The damage in the budget's units."""

    @abc.abstractmethod
    def verify(self, policy: Policy) -> list[float]:
        """The same, on each of some windows, seeds or inputs that the other two never see."""

    def predict(self, role: str, layers: Sequence[str], formats: Sequence[Quantizer]) -> np.ndarray:
        """What `probe` would give for each layer alone in each format, by a backward pass."""
        raise NotImplementedError

    def leave_evidence(self, policy: Policy) -> None:  # noqa: B027, for most have none to leave
        """Makes any files of a verification those of this policy's."""

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.params))

    @property
    def pass_work(self) -> int:
        return multiply_adds(self.workload) or 1

    @property
    def probe_work(self) -> int:
        return self.passes * self.pass_work + _OVERHEAD

    @property
    def effort(self) -> Effort:
        return Effort(12, min(QUICK // self.probe_work // 4, 60), (1 / 16, 1 / 4, 4, 16, 64))


def scales_of(candidate: Candidate) -> list[Scale]:
    formats = candidate.operands().values() if isinstance(candidate, Precision) else [candidate]
    return [each.scale for each in formats if isinstance(each, Quantizer) and each.scale]
