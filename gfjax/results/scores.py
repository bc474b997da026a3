"""What the `results.json` of an evaluation or a search holds, under the rules of runs.py."""

from typing import Any, Literal

from pydantic import BaseModel

from gfjax.analysis.statistics import MARGIN
from gfjax.files import SCHEMA
from gfjax.hardware.workload import Memory
from gfjax.results.costs import Costs
from gfjax.results.runs import TASK, Delta, Environment, Finite, Location, RunResults

Measure = Literal["kl", "loss", "damage"]
MAX_AUTO_TOKENS = 2**17  # the most that `tokens="auto"` scores


class Interval(BaseModel):
    low: Finite
    high: Finite


class ScoredArm(Costs):
    status: Literal["ok", "diverged"]
    loss: Finite
    kl: Finite
    top1: Finite
    perplexity: Finite
    verdict: str | None
    equivalent: bool = False
    open: bool = False  # more windows could yet show on which side of the margin it lies
    delta: Delta
    intervals: dict[str, Interval]
    by_window: dict[str, list[Finite]]
    bits_per_parameter: float | None = None
    kv_bytes_per_token: float | None = None  # in the cache, over all blocks, scales included
    first_nonfinite: Location | None = None
    kl_by_kind: dict[str, Finite] | None = None
    sample: str | None = None  # what it wrote after the prompt
    warnings: list[str]


class CalibrationText(BaseModel):
    text: str
    tokens: int
    sha256: str  # of the tokens


class ScoredConversations(BaseModel):
    """Each is one window."""

    assistant_tokens: list[int]  # by window, those that are scored
    cut: int  # how many were longer than the context
    left_out: int  # how many had no token of the assistant's within it


class EvalResults(Environment):
    name: str
    model: str
    revision: str | None = None
    text: str
    bos: bool = False
    prompt: str | None = None
    conversations: ScoredConversations | None = None  # None for plain text
    calibration: CalibrationText | None = None
    calibration_rule: str | float | None = None  # if one was given
    source_bytes: int | None = None  # of the weights, as the checkpoint stores them
    exported: bool = False  # whether the checkpoint is an export, whose baseline is rounded too
    windows: int  # the baseline's, which has the most
    max_windows: int | None = None  # None if their number is fixed
    comparisons: int = 1  # how many intervals share the 5%
    context: int
    tokens: int
    sha256: str
    baseline: str
    margin: float = MARGIN
    energy_per: str = "token"
    memory: Memory | None = None  # the constants behind `energy`
    finding: str = ""
    arms: dict[str, ScoredArm]


class CostPoint(Costs):
    """A schedule's cost, and its degradation under the name of what the budget limits."""

    kl: Finite = None
    loss: Finite = None
    damage: Finite = None  # by the user's own measure, or the outputs' squared relative error

    @property
    def degradation(self) -> float | None:
        return next((x for x in (self.kl, self.loss, self.damage) if x is not None), None)


class Verified(CostPoint):
    bound: Finite
    met: bool
    values: list[Finite]


class SearchedArm(CostPoint):
    verified: Verified | None


class EstimateCheck(BaseModel):
    count: int
    below_noise: int = 0  # further draws, which the factors leave out
    median_factor: Finite
    largest_factor: Finite
    pairs: list[list[Finite]]


class RoleScan(BaseModel):
    """By layer, and then in the order of the formats."""

    damage: dict[str, list[Finite]]
    measured: dict[str, list[bool]]
    check: EstimateCheck | None
    scan: str | None = None  # `direct`, `gradient` or `estimate`; the first release stored none


class Sensitivity(BaseModel):
    measure: str
    formats: list[str]
    roles: dict[str, RoleScan]


class ScanResults(Environment):
    name: str
    task: str = TASK
    bos: bool | None = None  # for a pretrained model
    seen: str
    unseen: str | None
    finding: str = ""
    sensitivity: Sensitivity


class SearchResults(Verified, ScanResults):
    role: str
    cost: str = "bits"
    measure: Measure
    budget: float | None  # None in a search within a size
    max_mb: float | None = None
    calibration: CalibrationText | None = None
    energy_per: str = "token"  # or `example`
    memory: Memory | None = None
    policy: list[dict[str, object]]
    schedule: dict[str, str]
    attempts: list[Verified]
    arms: dict[str, SearchedArm]  # the last is the winner
    frontier: list[CostPoint]
    warnings: list[str]


AnyResults = RunResults | EvalResults | ScanResults


def as_dict(results: AnyResults) -> dict[str, Any]:
    """As users get them. A search names only the one measure that it went by."""
    data = results.model_dump(exclude_unset=isinstance(results, SearchResults))
    last = {key: data.pop(key) for key in Environment.model_fields if key in data}
    return {"schema": SCHEMA, **data, **last}
