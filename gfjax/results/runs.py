"""What `run.json` and an experiment's `results.json` hold. docs/results.md explains the fields.

The fields' names are those of the files. A new field needs a default, so that what an
earlier release stored still reads.
"""

import importlib.metadata
import json
import platform
from typing import Annotated, Any, Literal

import jax
from pydantic import BaseModel, BeforeValidator, Field

from gfjax.analysis.statistics import MARGIN, Paired
from gfjax.data.dataset import Facts
from gfjax.files import json_safe
from gfjax.hardware.workload import Memory
from gfjax.results.costs import Costs

Point = dict[str, object]  # each variable's value
Sweeps = dict[str, dict[str, Point]]  # by the sweep's name, then by its arms'

Finite = Annotated[float | None, BeforeValidator(json_safe)]  # None stands for Inf and NaN too
Location = dict[str, str]  # a `layer` and a `role`
# For fields that only some experiments have, and that stay out of the others' files.
OPTIONAL: Any = Field(default=None, exclude_if=lambda value: value is None)
TASK: Any = Field(default="language", exclude_if=lambda task: task == "language")


class Delta(BaseModel):
    """A mean difference from the baseline, with its 95% interval."""

    mean: Finite = None
    low: Finite = None
    high: Finite = None

    @property
    def reach(self) -> float:
        return max(abs(value or 0) for value in (self.mean, self.low, self.high))

    @staticmethod
    def of(difference: Paired) -> "Delta":
        return Delta(mean=difference.mean, low=difference.low, high=difference.high)


class Environment(BaseModel):
    versions: dict[str, str]
    device: dict[str, str]


def environment() -> dict[str, Any]:
    packages = ("gfjax", "jax", "jaxlib", "flax", "optax", "numpy")
    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in packages}
    kind = {"platform": device.platform, "kind": device.device_kind, "machine": platform.machine()}
    return {"versions": {"python": platform.python_version()} | versions, "device": kind}


def label(value: object) -> str:
    """A value of a sweep's variable, as it stands in an arm's name and in a table."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class FormatCurve(BaseModel):
    """One learned format at some steps. The mantissa bits are real numbers."""

    steps: list[int] = []
    largest: list[float] = []
    man_bits: list[float] = []
    bits: int | None = None  # where the split is learned
    format: str = ""  # at the last of those steps
    zero: int | None = OPTIONAL  # the code that stands for 0, in uintN


Learned = dict[str, dict[str, FormatCurve]]  # by layer and role


def final_numbers(learned: Learned | None) -> dict[tuple[str, str], tuple[float, ...]]:
    """Each format's last largest value, mantissa bits and zero point, by layer and role."""
    return {
        (layer, role): (curve.largest[-1], curve.man_bits[-1], curve.zero or 0)
        for layer, row in (learned or {}).items()
        for role, curve in row.items()
    }


class Outcome(BaseModel):
    """How one run ended. The optimizer's figures are None where the arm has no such thing."""

    status: Literal["ok", "diverged"]
    diverged_at: int | None
    diverged_in: Location | None
    val_loss: Finite
    skipped_steps: int | None = None
    loss_scale: Finite = None
    underflow: dict[str, float] | None = None
    stalled: Finite = None
    train_losses: list[float]
    val_losses: list[tuple[int, float]]  # each with its step
    val_accuracies: list[tuple[int, float]] | None = OPTIONAL
    learned: Learned | None = OPTIONAL

    @property
    def accuracy(self) -> float | None:
        return self.val_accuracies[-1][1] if self.val_accuracies and self.status == "ok" else None


class RunRecord(Outcome, Environment):
    pass


class Probe(BaseModel):
    kl: Finite
    output_mse: Finite = OPTIONAL  # in place of the KL, where the outputs are no logits
    gradient_sqnr_db: Finite


class Trial(BaseModel):
    """One of the points that `tune` tried."""

    values: Point
    loss: Finite  # None if it diverged


class TrainedArm(Costs, BaseModel):
    """Each list has an entry for each of its seeds, which is None until that run has ended.

    Its seeds are the first so many of the experiment's.
    """

    status: Literal["ok", "incomplete", "diverged"]
    val_loss: list[Finite]
    diverged_at: list[int | None]
    delta: Delta
    verdict: str | None
    equivalent: bool = False
    open: bool = False  # more seeds could yet show on which side of the margin it lies
    tuned: Point | None = None
    tuning: list[Trial] = []
    tuned_at_edge: list[str] = []  # the keys whose best value is their list's least or greatest
    initial_loss: Finite = OPTIONAL  # in a fine-tune: the checkpoint's, in the final precision
    accuracy: list[Finite] | None = OPTIONAL
    accuracy_delta: Delta | None = OPTIONAL
    seeds_needed: dict[str, int | None]
    kl: Finite
    output_mse: Finite = OPTIONAL
    gradient_sqnr_db: Finite
    diverged_in: list[Location | None]
    skipped_steps: list[int | None]
    loss_scale: list[Finite]
    underflow: list[dict[str, float] | None]
    stalled: list[Finite]
    warnings: list[str]
    runs: list[str]
    learned: list[Learned | None] = []

    @property
    def distance(self) -> float | None:
        """The probe's figure for the outputs."""
        return self.output_mse if self.kl is None else self.kl

    def gaps(self, baseline: "TrainedArm") -> list[float]:
        """Its loss minus the baseline's, for each seed that both have."""
        pairs = zip(baseline.val_loss, self.val_loss, strict=False)
        return [b - a for a, b in pairs if a is not None and b is not None]


class RunResults(BaseModel):
    name: str
    task: str = TASK
    baseline: str
    seeds: list[int]
    max_seeds: int | None = None  # None if their number is fixed
    comparisons: int = 1  # how many intervals share the 5%
    tune: dict[str, list[Any]] = {}
    margin: float = MARGIN
    energy_per: str = "token"  # or `example`
    memory: Memory | None = None  # the constants behind `energy`
    constant_loss: Finite = OPTIONAL  # of the best constant prediction, unless the task is language
    beats_constant: bool | None = OPTIONAL  # whether the baseline does
    finding: str = ""
    remarks: list[str]
    arms: dict[str, TrainedArm]
    sweeps: Sweeps
    data: Facts
    config: dict[str, Any]
    environments: list[Environment]

    @property
    def is_fine_tune(self) -> bool:
        return "pretrained" in self.config["model"]
