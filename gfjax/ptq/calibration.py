"""The pass for `scale: calibrated`: a fixed scale for each layer, from the values that it meets."""

import dataclasses
import glob
import numbers
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.roles import precision_of
from gfjax.errors import GfjaxError, located, warn_of
from gfjax.formats import NumberFormat
from gfjax.policy import Plan, Policy, Precision, Rounders, Rule
from gfjax.policy.paths import parent
from gfjax.policy.policy import Range, within
from gfjax.policy.precision import BOTH_WAYS
from gfjax.policy.smoothing import Smoother
from gfjax.ptq.base import ModelOnData, Options, Quantization, changed
from gfjax.rounding.blocks import Axes
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder, Tap
from gfjax.rounding.scale import GivenScale, Scale

_DROPPED = 12  # of a float32's bits. The bins are then 0.05% wide or less.
_BINS = 2 ** (32 - _DROPPED)
_CANDIDATES = 2 ** (np.arange(-256, 17, dtype=np.float32) / 32)  # times an extreme, for `mse`
_LEAST = np.float32(2.0**-126)


class Calibrate:
    def cost(self, precision: Precision) -> float:
        return 1 if _calibrated(precision) else 0

    def stand_in(self, precision: Precision) -> Precision:
        ones = {role: Quantizer(each, scale=1) for role, each in _calibrated(precision).items()}
        return changed(precision, **ones)

    def __call__(self, model: ModelOnData, given: Quantization, options: Options) -> Quantization:
        calibration = Calibration(given.policy, options.rule)
        plan = model.run(given, calibration.rounders, options.on_step)
        return dataclasses.replace(given, policy=calibration.finished(plan))


def _calibrated(precision: Precision) -> dict[str, Quantizer]:
    """By role."""
    quantizers = {k: v for k, v in precision.roles.items() if isinstance(v, Quantizer)}
    return {role: q for role, q in quantizers.items() if q.scale and q.scale.is_calibrated}


def check_rule(rule: str | float) -> str | float:
    is_number = isinstance(rule, numbers.Real) and not isinstance(rule, bool)
    if not (1 < float(rule) <= 100 if is_number else rule in ("max", "mse")):
        raise GfjaxError(
            f"rule is 'max', 'mse', or a percentile above 1, such as 99.9; got {rule!r}"
        )
    return rule


class Histogram:
    """All that an operand has met: its reach to each side of zero, and the bins in use."""

    def __init__(self) -> None:
        self.below = self.above = np.float32(0)
        self.bins, self.counts = np.zeros((2, 0), np.intp)

    @staticmethod
    def of(parts: Iterable["Histogram"]) -> "Histogram":
        whole, counts = Histogram(), np.zeros(_BINS, np.intp)
        for part in parts:
            whole.add(np.array([-part.below, part.above]), binned=False)
            counts[part.bins] += part.counts
        whole._count(counts)
        return whole

    @property
    def amax(self) -> np.float32:
        return np.maximum(self.below, self.above)

    def add(self, x: np.ndarray, binned: bool) -> None:
        self.below = np.maximum(self.below, -x.min(initial=0))
        self.above = np.maximum(self.above, x.max(initial=0))
        if binned:
            self._count(np.bincount(x.ravel().view(np.uint32) >> _DROPPED, minlength=_BINS))

    def _count(self, counts: np.ndarray) -> None:
        counts[self.bins] += self.counts
        self.bins = np.flatnonzero(counts)
        self.counts = counts[self.bins]

    @property
    def _centres(self) -> np.ndarray:
        return ((self.bins.astype(np.uint32) << _DROPPED) | 1 << _DROPPED - 1).view(np.float32)

    def fit(self, quantizer: Quantizer, rule: str | float) -> tuple[np.float32, np.float32]:
        """A scale and a zero point."""
        fmt, zero = quantizer.format, np.float32(0)
        if not np.isfinite(self.amax):
            raise GfjaxError("it meets Inf or NaN in float32, so no scale suits it; check the data")
        if not self.amax:
            return np.float32(1), zero
        if fmt.has_zero_point:
            below, above = self._range(fmt, rule)
            top = below + above
        else:
            below, top = zero, self._magnitude(fmt, rule)
        if top < _LEAST and not isinstance(rule, str):
            raise GfjaxError(f"{rule:g}% of its values are zero; use a higher percentile")
        scale = max(top / np.float32(fmt.top), _LEAST)
        return scale, np.rint(below / scale)

    def _percentile(self, x: np.ndarray, rule: float, most: np.float32) -> np.float32:
        if rule == 100:
            return most
        found = np.percentile(x, rule, method="inverted_cdf", weights=self.counts)
        return np.clip(np.float32(found), 0, most)

    def _magnitude(self, fmt: NumberFormat, rule: str | float) -> np.float32:
        """What the format's largest value stands for."""
        if not isinstance(rule, str):
            return self._percentile(np.abs(self._centres), rule, self.amax)
        if rule == "max":
            return self.amax
        spare = (0, (1 << len(self.bins).bit_length()) - len(self.bins))  # so few shapes compile
        x, counts = np.pad(self._centres / self.amax, spare), np.pad(self.counts, spare)
        steps = _CANDIDATES[:, None] / np.float32(fmt.top)
        lost = np.asarray(quantize(x / steps, Quantizer(fmt, overflow="saturate"))) * steps - x
        return self.amax * _CANDIDATES[np.argmin(np.square(lost) @ counts)]

    def _range(self, fmt: NumberFormat, rule: str | float) -> tuple[np.float32, np.float32]:
        """How far the codes reach below zero and above it. `mse` moves both ends, and then each."""
        if not isinstance(rule, str):
            below = self._percentile(-self._centres, rule, self.below)
            return below, self._percentile(self._centres, rule, self.above)
        if rule == "max":
            return self.below, self.above
        x, ends = self._centres / self.amax, np.array([self.below, self.above]) / self.amax
        for moving in ([True, True], [True, False], [False, True]):
            tried = ends * np.where(moving, _CANDIDATES[:, None], np.float32(1))
            steps = tried.sum(1, keepdims=True) / np.float32(fmt.largest)
            zeros = np.rint(tried[:, :1] / steps)
            lost = np.clip(np.rint(x / steps), -zeros, fmt.largest - zeros) * steps - x
            ends = tried[np.argmin(np.square(lost) @ self.counts)]
        return ends[0] * self.amax, ends[1] * self.amax


class Place(NamedTuple):
    layer: str
    role: str
    is_right: bool = False  # in a matmul whose operands have one role
    expert: int | None = None  # in a ragged dot


class Calibration:
    """Run a model with `rounders`, and then ask for the `finished` policy."""

    def __init__(self, policy: Policy, rule: str | float) -> None:
        self.policy, self._rule, self._values = policy, check_rule(rule), dict[Place, Histogram]()
        roles = {role for rule in policy.rules for role in _calibrated(rule.precision)}
        self.roles = roles - {"gradients"}
        self._places, self._lock = list[tuple[str, str]](), threading.Lock()

    def _tapped(self, layer: str, role: str) -> Rounder:
        """The layer and the role are run-time data, so that equal blocks share a program."""
        if (layer, role) not in self._places:
            self._places.append((layer, role))
        tap = Tap(None, None, self._send, label=jnp.int32(self._places.index((layer, role))))
        return dataclasses.replace(Rounder.of(FLOAT32), tap=tap)

    def _send(self, x: jax.Array, rounder: Rounder, axes: Axes | None) -> jax.Array:
        jax.debug.callback(self._hear, rounder.tap, x)
        return x

    def _hear(self, tap: Tap, x: np.ndarray) -> None:
        x, expert = np.asarray(x, np.float32), tap.expert
        place = Place(*self._places[int(np.asarray(tap.label))], tap.is_right)
        if expert:
            place, x = place._replace(expert=int(expert.number)), expert.data(x)
        with self._lock:
            self._values.setdefault(place, Histogram()).add(x, binned=self._rule != "max")

    def rounders(self, plan: Plan) -> dict[str, Rounders]:
        def of(layer: str, precisions: Sequence[Precision]) -> Rounders:
            own: dict[str, Any] = {"smooth": Smoother.of(precisions[-1].smooth)}
            if any(each.residual for each in precisions):  # which `outputs` would else stand for
                own["residual"] = Rounder.of(FLOAT32)
            own |= {role: self._tapped(layer, role) for role in self.roles}
            return Rounders(**own)

        return {layer: of(layer, precisions) for layer, precisions in plan.layers.items()}

    def finished(self, plan: Plan) -> Policy:
        """Each rule gives way, in its own place, to one for each of its layers."""
        jax.effects_barrier()
        rules = []
        for rule in plan.policy.rules:
            settings = rule.precision.settings
            open_roles = _calibrated(rule.precision)
            kept = {k: v for k, v in settings.items() if k not in open_roles}
            if gradients := open_roles.pop("gradients", None):
                kept["gradients"] = Quantizer(gradients, scale="tensor")
            if kept:
                rules.append(dataclasses.replace(rule, precision=Precision(**kept)))
            for role, quantizer in open_roles.items():
                for layer in self._layers(plan, rule, role):
                    with located(f"{role} of {layer}"):
                        fixed = self._fixed(quantizer, layer, role, plan)
                    rules += _rules_for(layer, role, fixed, rule.time, plan)
        return self.policy.with_rules(rules)

    def _fixed(self, quantizer: Quantizer, layer: str, role: str, plan: Plan) -> Quantizer:
        assert plan.evidence is not None
        scale = self._scale(quantizer, Place(layer, role))
        if role in BOTH_WAYS:
            scale = scale.replace(cotangent=Scale("tensor"))
        fixed = Quantizer(quantizer, scale=scale)
        pairs = [w for w in plan.evidence.workload.get(layer, ()) if w.left == w.right == role]
        if len(pairs) > 1 and layer in plan.evidence.custom:
            raise GfjaxError(
                "a function with a custom derivative rule is one layer, so the operands of its "
                f"{len(pairs)} matmuls would share their scales; use scale='tensor' there"
            )
        if not pairs:
            return fixed
        right = self._scale(quantizer, Place(layer, role, is_right=True))
        return fixed.with_right(Quantizer(quantizer, scale=right))

    def _scale(self, quantizer: Quantizer, operand: Place) -> GivenScale:
        """Experts are numbered from 0, and each is heard even if it gets no row."""
        own = {p.expert: h for p, h in self._values.items() if p._replace(expert=None) == operand}
        if None in own or not own:
            whole = self._or_its_kind(Histogram.of(own.values()), operand)
            scale, zero = whole.fit(quantizer, self._rule)
            return GivenScale(scale, zero=zero)
        experts = [own[number] for number in range(len(own))]
        if unreached := [number for number, each in enumerate(experts) if not each.amax]:
            whole = self._or_its_kind(Histogram.of(experts), operand)
            experts = [each if each.amax else whole for each in experts]
            if operand.role != "weights":
                names = f"expert{'s' if unreached[1:] else ''} {', '.join(map(str, unreached))}"
                message = f"no calibration row reached {names} of {operand.layer}"
                warn_of([f"{message}, whose other rows give the scale of the {operand.role}"])
        scales, zeros = zip(*(each.fit(quantizer, self._rule) for each in experts), strict=True)
        return GivenScale(scales, zero=zeros, by_expert=True)

    def _or_its_kind(self, seen: Histogram, operand: Place) -> Histogram:
        """Zeros say nothing of the data to come, as for an expert that a mask has switched off."""
        if seen.amax or operand.role in ("weights", "embeddings"):
            return seen

        def kind(place: Place) -> Place:
            return place._replace(layer=re.sub(r"\d+", "*", place.layer), expert=None)

        others = Histogram.of(h for p, h in self._values.items() if kind(p) == kind(operand))
        source = f"that of all of {kind(operand).layer}" if others.amax else "1"
        message = f"the {operand.role} of {operand.layer} were all zero in calibration"
        warn_of([f"{message}, so their scale is {source}"])
        return others

    def _layers(self, plan: Plan, rule: Rule, role: str) -> list[str]:
        """Those in which the rule's role is in force. Ancestors come first, as globs cover more."""
        assert plan.evidence is not None
        found, count = [], max(plan.blocks) + 1
        heard = {(place.layer, place.role) for place in self._values}
        for layer, block in zip(plan.layers, plan.blocks, strict=True):
            final = (plan.policy.precision(layer, depth=block / count, time=t) for t in plan.starts)
            is_open = getattr(rule.precision, role) in [getattr(each, role) for each in final]
            if not (is_open and rule.matches(layer) and within(block / count, rule.depth)):
                continue
            if (layer, role) in heard:
                found.append(layer)
            elif role in plan.evidence.roles[layer] & {"weights", "activations"}:
                raise GfjaxError(
                    f"no batch reaches {layer}, so its {role} have no scale; add batches that do, "
                    "or give it another format in a later rule"
                )
        return sorted(found, key=lambda layer: (layer.count("."), bool(layer)))


def _rules_for(layer: str, role: str, fixed: Quantizer, time: Range, plan: Plan) -> Iterator[Rule]:
    """They serve `gf.simulate` too, to which only a matmul is a layer."""
    assert plan.evidence is not None and isinstance(fixed.scale, GivenScale)
    optional = layer not in plan.evidence.workload and not plan.weights
    yield Rule(glob.escape(layer) or "*", precision_of(role, fixed), time=time, optional=optional)
    if role == "outputs" and (factor := plan.evidence.factors.get(layer, 1)) != 1:
        # There `outputs` rounds attention's scores before they are scaled, and they have a number.
        bare = Quantizer(fixed, scale=fixed.scale.replace(value=fixed.scale.value / factor))
        name = glob.escape(f"{parent(layer)}.matmul1".lstrip("."))
        yield Rule(name, precision_of(role, bare), time=time, optional=True)
