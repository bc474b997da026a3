"""A run's learned formats between its steps: their start, their curves and the last choice."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.instrumentation import Tallies
from gfjax.compiler import RUNS_ONCE
from gfjax.errors import GfjaxError
from gfjax.nn.base import saved_for_backward
from gfjax.policy import Policy
from gfjax.results.runs import FormatCurve, Learned
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.runner.devices import on_host
from gfjax.runner.model.architecture import Architecture, Params
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.learned import (
    Numbers,
    Place,
    has_zero_points,
    learned_at,
    learned_bits,
    places,
    role_of,
    settled,
)
from gfjax.runner.training.formats import new_format, numbers_of
from gfjax.runner.training.probes import NextStep, watch_step

_POINTS = 40  # on a curve, at most
_UNDECIDED = 0.25  # mantissa bits that are this near to halfway have not chosen a width


class _Sizes(NamedTuple):
    """Of one operand, each summed over its uses."""

    uses: Any
    top: Any  # the largest magnitude
    mean: Any  # of the magnitudes
    below: Any  # how far it reaches below zero
    above: Any


def _sizes(x: jax.Array, rounder: Rounder, axes: object) -> jax.Array:
    """Those of the left operand, and then those of the right one."""
    assert rounder.tap is not None
    x, size = x.astype(jnp.float32), jnp.abs(x.astype(jnp.float32))
    found = jnp.stack(
        _Sizes(jnp.float32(1), size.max(), size.mean(), -x.min(initial=0), x.max(initial=0))
    )
    room = (len(found), 0) if rounder.tap.is_right else (0, len(found))
    return saved_for_backward(jnp.pad(found, room))


def _start(quantizer: Quantizer, sizes: _Sizes) -> Numbers:
    """`uintN` starts from its values' own range, and other integers as in LSQ."""
    format, largest, zero = quantizer.format, sizes.top, 0
    if format.has_zero_point:
        largest = sizes.below + sizes.above
    elif format.needs_scale:
        largest = min(sizes.top, 2 * sizes.mean * math.sqrt(format.largest))
    if not 2.0**-60 < largest < math.inf:
        return 1, format.as_float.man_bits, zero
    if format.has_zero_point:
        zero = round(sizes.below / largest * format.largest)
    return largest / sizes.uses, format.as_float.man_bits, zero


@functools.partial(jax.jit, static_argnums=0, compiler_options=RUNS_ONCE)
def _measure_sizes(architecture: Architecture, given: NextStep) -> Tallies:
    return watch_step(
        architecture, given, backward=False, gauge=_sizes, size=2 * len(_Sizes._fields)
    )


def formats_from(architecture: Architecture, arm: Arm, numbers: dict[Place, Numbers]) -> Params:
    """Stacked, for a pass with these numbers and no training."""
    vectors: dict[str, Any] = {}
    for layer, operand in places(arm.plan):
        own = numbers.get((layer, operand)) or numbers.get((layer, role_of(operand)), (1, 0))
        vectors[f"{layer}.{operand}"] = new_format(*own, plan=arm.plan)
    return architecture.stacked(vectors)


class Learning:
    def __init__(self, architecture: Architecture, arm: Arm) -> None:
        self.architecture, self.arm = architecture, arm
        steps = arm.train.steps
        self.places, self.period = places(self.arm.plan), math.ceil(steps / _POINTS)
        self._steps = [*range(0, steps, self.period), steps]

    def empty_curves(self) -> dict[str, np.ndarray]:
        shape = len(self._steps), len(self.places), 3 if has_zero_points(self.arm.plan) else 2
        return {"formats": np.full(shape, np.nan, np.float32)} if self.places else {}

    def _unstacked(self, named: dict[str, Any]) -> dict[str, Any]:
        return self.architecture.stacking.unstack(on_host(named))

    def started(self, given: NextStep, step: int) -> Params:
        """The formats, with a range from the data for each that is learned from this step on."""
        steps, plan = self.arm.train.steps, self.arm.plan
        before = learned_at(plan, (step - 1) / steps) if step else {}
        new = {p: q for p, q in learned_at(plan, step / steps).items() if before.get(p) != q}
        if not new:
            return given.weights.formats
        float32 = Arm.of(Policy(), self.architecture, self.arm.train).precisions(0.0)
        plain = given._replace(
            precisions=float32, weights=given.weights._replace(formats={}, histories={})
        )
        sizes = self._unstacked(_measure_sizes(self.architecture, plain))
        formats = self._unstacked(given.weights.formats)
        for (layer, operand), quantizer in new.items():
            role = role_of(operand)
            left, right = sizes[layer][role].reshape(2, -1).tolist()
            own = _Sizes(*(left if operand == role else right))
            if not own.uses:
                raise GfjaxError(
                    f"no gradient reaches the {role} of {layer}, so their format cannot be "
                    "learned; give that layer a fixed one in a later rule"
                )
            bits = learned_bits(quantizer) if operand == role else None
            formats[f"{layer}.{operand}"] = new_format(
                *_start(quantizer, own), bits=bits, plan=plan
            )
        return self.architecture.stacked(formats)

    def decided(self, formats: Params, loss: Callable[[Params], float]) -> Params:
        """A width tends to hover between two, so the last step tries both of those."""
        vectors, best = self._unstacked(formats), math.nan
        for place, quantizer in learned_at(self.arm.plan, 1.0).items():
            own = vectors[name := ".".join(place)].copy()
            offset = own[1] - np.rint(own[1])
            if learned_bits(quantizer) and abs(offset) > 0.5 - _UNDECIDED:
                best = loss(formats) if math.isnan(best) else best
                own[1] = np.rint(own[1]) + np.sign(offset)
                if (tried := loss(self.architecture.stacked(vectors | {name: own}))) < best:
                    vectors[name], best = own, tried
        return self.architecture.stacked(vectors)

    def record(self, curves: dict[str, np.ndarray], formats: Params, step: int) -> None:
        if self.places and step in self._steps:
            vectors = self._unstacked(formats)
            row = np.stack([numbers_of(vectors[".".join(place)]) for place in self.places])
            row[:, 1] = [vectors[f"{layer}.{role_of(each)}"][1] for layer, each in self.places]
            curves["formats"][self._steps.index(step)] = row

    def outcome(self, curves: dict[str, np.ndarray]) -> Learned | None:
        if not self.places:
            return None
        found: dict[str, dict[str, FormatCurve]] = {}
        for step, row in zip(self._steps, curves["formats"].tolist(), strict=True):
            learned = learned_at(self.arm.plan, step / self.arm.train.steps)
            for (layer, role), (largest, man_bits, *zero) in zip(self.places, row, strict=True):
                if (quantizer := learned.get((layer, role))) and math.isfinite(largest):
                    curve = found.setdefault(layer, {}).setdefault(role, FormatCurve())
                    curve.steps.append(step)
                    curve.largest.append(largest)
                    curve.man_bits.append(man_bits)
                    curve.bits = learned_bits(quantizer)
                    curve.zero = int(*zero) if quantizer.format.has_zero_point else None
                    curve.format = str(settled(quantizer, largest, man_bits, curve.zero or 0))
        return found
