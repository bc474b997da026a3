"""What a pass is, and what it runs on."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.policy import Plan, Policy, Precision, Rounders
from gfjax.rounding.quantized import QuantizedArray
from gfjax.transform.model import Observer

Params = Mapping[str, Any]  # arrays, by path
RoundersFor = Callable[[Plan], Mapping[str, Rounders]]
Call = Callable[[Params, Observer], object]
OnStep = Callable[[float], None]  # it is told the share of the work that is done


@dataclasses.dataclass(frozen=True)
class Quantization:
    """What the passes have made of a model so far."""

    policy: Policy
    params: Params = dataclasses.field(default_factory=dict)  # those that replace the model's
    # By layer: its weight as a matrix [in, out], or one for each expert or group of channels.
    arrays: Mapping[str, list[QuantizedArray]] = dataclasses.field(default_factory=dict)


class Rounded(NamedTuple):
    """A parameter after GPTQ."""

    weight: np.ndarray
    parts: Mapping[str, np.ndarray]  # the codes, scales and zero points of its layers' arrays


@dataclasses.dataclass(frozen=True)
class Options:
    rule: str | float = "max"  # of calibration
    # GPTQ takes the weights that this holds as they are, and adds those that it rounds.
    cache: dict[str, Rounded] = dataclasses.field(default_factory=dict)
    on_step: OnStep = lambda share: None
    # Paths of the weights in one block that a server joins, and so gives one scale for the tensor.
    fused: Collection[Sequence[str]] = ()

    def within(self, start: float, end: float) -> "Options":
        """For the part of the work that lies between these shares of it."""
        return dataclasses.replace(self, on_step=lambda x: self.on_step(start + x * (end - start)))


class Stage(NamedTuple):
    """Layers that a pass takes together, and the calls that reach them."""

    layers: list[str]
    prefix: str  # which the calls leave out of the names of layers and parameters
    params: Params
    # For each batch, a pytree that takes parameters in place of `params`, and an observer.
    calls: Sequence[Call]

    def flags(self, layers: Iterable[str]) -> dict[str, np.bool_]:
        """Which of these layers it takes. That is data, so that stages share a program."""
        own = (layer for layer in layers if layer.startswith(self.prefix))
        return {layer.removeprefix(self.prefix): np.bool_(layer in self.layers) for layer in own}


class ModelOnData(Protocol):
    """A model with its calibration batches."""

    def plan(self, policy: Policy) -> Plan: ...

    def run(self, given: Quantization, rounders: RoundersFor, on_step: OnStep) -> Plan:
        """Runs each batch on the parameters so far, under the rounders for its plan."""

    def pooled(self, layer: str, sizes: np.ndarray) -> np.ndarray:
        """A size for each input channel, with the largest for those that must be scaled alike."""

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        """Those that hold these layers, in order. Each runs with what `params` holds by then."""


class Pass(Protocol):
    """A method that needs data. `passes.py` lists them in the order that they run."""

    def cost(self, precision: Precision) -> float:
        """Its rough time, in runs of the model. 0 if this precision has no need of it."""

    def stand_in(self, precision: Precision) -> Precision:
        """What a kernel runs in place of a precision that needs this pass."""

    def __call__(
        self, model: ModelOnData, given: Quantization, options: Options
    ) -> Quantization: ...


def changed(precision: Precision, **settings: Any) -> Precision:
    """None takes a setting out."""
    return Precision(**precision.settings | settings)


def flag_of(flags: Mapping[str, Any], layers: Sequence[str], index: int | jax.Array) -> jax.Array:
    """Whether a stage takes the layer that an observer is shown."""
    return jnp.stack([flags.get(name, np.False_) for name in layers])[index]
