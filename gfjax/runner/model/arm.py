"""`Arm`: a policy resolved against a model for training, with its settings."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax

from gfjax.errors import GfjaxError
from gfjax.hardware import Memory
from gfjax.nn.delayed import History
from gfjax.optim.loss_scale import INITIAL_SCALE
from gfjax.optim.resolved import Precisions, Resolved
from gfjax.optim.storage import Storage
from gfjax.policy import Policy, Precision
from gfjax.policy.carriers import Carriers, device_carriers
from gfjax.policy.cost import mean_bits
from gfjax.results.costs import silicon_of
from gfjax.rounding.quantizer import Quantizer
from gfjax.runner.config.schema import Train
from gfjax.runner.model.architecture import Architecture

STATE_FIELDS = {"adamw": ("mu", "nu"), "sgd": ("trace",)}


class OptimizerSpec(NamedTuple):
    """What about an arm's optimizer selects a program. All else is in `optimizer_settings`."""

    optimizer: str = "adamw"
    scales_loss: bool = False
    compensated: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Arm(Resolved):
    train: Train
    architecture: Architecture  # for its layers, since a config's arms know no vocabulary yet

    @staticmethod
    def of(policy: Policy, architecture: Architecture, train: Train) -> "Arm":
        for value in (value for rule in policy.rules for value in rule.precision.settings.values()):
            if isinstance(value, Quantizer):  # before any other arm is trained
                value.refuse_without_data()
        plan = architecture.plan(policy)
        storage = Storage.of(plan, architecture.shapes.params)
        storage.check_fields(STATE_FIELDS[train.optimizer])
        return Arm(plan, storage, train.resolved(), architecture)

    def precisions(self, time: float, *, training: bool = False) -> Precisions:
        """Stacked. Only a `training` step uses tensor cores: what is reported has float32 sums."""
        (rounders, stores), stacking = self._on_host(time), self.architecture.stacking
        carriers = self.carriers(time) if training else {}
        rounders = {path: r._replace(carriers=carriers.get(path)) for path, r in rounders.items()}
        return jax.device_put(Precisions(stacking.rounders(rounders), stacking.stores(stores)))

    def carriers(self, time: float) -> dict[str, Carriers]:
        """For the layers whose training matmuls run on this device's tensor cores."""
        if not (available := device_carriers()):
            return {}

        def compile(precision: Precision) -> Carriers:
            flag: dict[str, Any] = {"tensor_cores": self.train.tensor_cores}
            return Carriers.of(Precision(**flag | precision.settings))

        layers = self.plan.at(time, compile, Carriers.choose, [other.plan for other in self.among])
        found = {
            path: layers[path].only([pair for work in works for pair in work.pairs], available)
            for path, works in self.architecture.workload(2).items()
        }
        return {path: carriers for path, carriers in found.items() if carriers}

    @property
    def method(self) -> OptimizerSpec:
        paths = self.storage.compensated.union(*(o.storage.compensated for o in self.among))
        compensated = frozenset(map(self.architecture.stacking.name, paths))
        return OptimizerSpec(self.train.optimizer, self.train.loss_scale is not None, compensated)

    def phase_ends(self) -> list[int]:
        """The steps at which any precision changes, and the last."""
        steps = self.train.steps
        return sorted({*self.plan.phase_ends(steps), *self.storage.plan.phase_ends(steps)})

    def summary(self) -> list[tuple[str, str, str]]:
        """The plan's rows, and one for a loss scale."""
        if (scale := self.train.loss_scale) is None:
            return self.plan.summary()
        shown = f"{scale:g}" if isinstance(scale, float) else scale
        return [*self.plan.summary(), ("the loss", "0 to 1", f"scale={shown}")]

    def check_loss_scale(self) -> None:
        """A dynamic one falls only at an Inf or NaN, which a format that saturates never gives."""
        if self.train.loss_scale != "dynamic":
            return
        for phase in zip(*self.plan.layers.values(), strict=True):
            backward = {q for p in phase for q in (p.gradients, p.outputs) if q and not q.scale}
            narrow = [q for q in backward if q.format.largest < INITIAL_SCALE]
            if narrow and all(q.overflow == "saturate" for q in narrow):
                raise GfjaxError(
                    f"gradients saturate in {min(map(str, narrow))}, so a dynamic loss scale would "
                    "never fall, and they would be clipped; set train.loss_scale to a number, or "
                    "give the format a scale"
                )

    def histories(self) -> dict[str, History]:
        return self.architecture.stacking.stack(self.architecture.empty_histories(self.plan))

    @property
    def _durations(self) -> list[int]:
        ends = [0, *self.plan.phase_ends(self.train.steps)]
        return [end - start for start, end in itertools.pairwise(ends)]

    def bits(self, architecture: Architecture) -> float:
        workload = architecture.workload(self.train.batch)
        return mean_bits(workload, self.plan.layers, self._durations, training=True)

    def silicon(self, memory: Memory) -> dict[str, Any]:
        batch = self.train.batch
        given = self.architecture.workload(batch), self.architecture.examples_in(batch), memory
        return silicon_of(self.plan, *given, training=True, durations=self._durations)
