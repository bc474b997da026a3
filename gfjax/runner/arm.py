"""`Arm`: one policy and its training settings, resolved against a model."""

import dataclasses
import itertools

import jax

from gfjax.nn.delayed import History
from gfjax.optim.storage import Storage
from gfjax.policy import Plan, Policy
from gfjax.policy.cost import mean_bits
from gfjax.runner.architecture import Architecture
from gfjax.runner.optimizer import Method
from gfjax.runner.settings import Train
from gfjax.runner.step import Precisions


@dataclasses.dataclass(frozen=True)
class Arm:
    plan: Plan
    storage: Storage
    train: Train

    @staticmethod
    def of(policy: Policy, architecture: Architecture, train: Train) -> "Arm":
        plan = architecture.plan(policy)
        return Arm(plan, Storage.of(plan, architecture.shapes.params), train.resolved())

    @property
    def method(self) -> Method:
        train = self.train
        return Method(train.optimizer, train.loss_scale is not None, self.storage.compensated)

    def precisions(self, time: float) -> Precisions:
        return jax.device_put(Precisions(self.plan.rounders(time), self.storage.at(time)))

    def phase_ends(self) -> list[int]:
        """The steps at which any precision changes, and the last."""
        steps = self.train.steps
        return sorted({*self.plan.phase_ends(steps), *self.storage.plan.phase_ends(steps)})

    def summary(self) -> list[tuple[str, str, str]]:
        """The plan's rows, and one for a loss scale."""
        scale = self.train.loss_scale
        shown = f"{scale:g}" if isinstance(scale, float) else scale
        return self.plan.summary() + [("the loss", "0 to 1", f"scale={shown}")] * (
            scale is not None
        )

    def histories(self, architecture: Architecture) -> dict[str, History]:
        return architecture.empty_histories(self.plan)

    def bits(self, architecture: Architecture) -> float:
        ends = [0, *self.plan.phase_ends(self.train.steps)]
        durations = [end - start for start, end in itertools.pairwise(ends)]
        workload = architecture.workload(self.train.batch)
        return mean_bits(workload, self.plan.layers, durations, training=True)
