"""What a pass is, and what it runs on."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gfjax.policy import Plan, Policy, Rounders, Rule
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import Quantizer
from gfjax.transform.model import Observer

Params = Mapping[str, Any]  # arrays, by path


@dataclasses.dataclass(frozen=True)
class Quantization:
    """What the passes have made of a model so far."""

    policy: Policy
    params: Params = dataclasses.field(default_factory=dict)  # those that replace the model's
    # By layer: its weight as a matrix [in, out], or one for each expert or group of channels.
    arrays: Mapping[str, list[QuantizedArray]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Options:
    rule: str | float = "max"  # of calibration
    # GPTQ takes the weights that this holds as they are, and adds those that it rounds.
    cache: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    on_step: Callable[[float], None] = lambda share: None


class Stage(NamedTuple):
    """Layers that a pass takes together, and the calls that reach them."""

    layers: list[str]
    prefix: str  # which the calls leave out of the names of layers and parameters
    params: Params
    # For each batch, a pytree that takes parameters in place of `params`, and an observer.
    calls: Sequence[Callable[[Params, Observer], object]]


class ModelOnData(Protocol):
    """A model with its calibration batches."""

    def plan(self, policy: Policy) -> Plan: ...

    def run(self, policy: Policy, rounders: Callable[[Plan], Mapping[str, Rounders]]) -> Plan:
        """Runs each batch under the rounders for its plan, and gives the last plan."""

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        """Those that hold these layers, in order. Each runs with what `params` holds by then."""


class Pass(Protocol):
    """A method that needs data. `passes.py` lists them in the order that they run."""

    def is_needed(self, quantizer: Quantizer) -> bool: ...

    def stand_in(self, quantizer: Quantizer) -> Quantizer:
        """What a kernel runs in place of a quantizer that needs this pass."""

    def __call__(
        self, model: ModelOnData, given: Quantization, options: Options
    ) -> Quantization: ...


def quantizers_of(rules: Iterable[Rule]) -> Iterator[tuple[str, Quantizer]]:
    """Each with its role."""
    for rule in rules:
        yield from ((k, v) for k, v in rule.precision.settings.items() if isinstance(v, Quantizer))
