"""`calibrate`: a fixed scale for each layer, from the values that it meets on some data."""

import dataclasses
import glob
import numbers
import operator
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.schedules import precision_of
from gfjax.errors import GfjaxError, located, warn_of
from gfjax.policy import Plan, Policy, PolicyLike, Precision, Rounders, Rule, as_policy
from gfjax.policy.policy import within
from gfjax.policy.precision import BOTH_WAYS
from gfjax.ptq.histogram import Histogram
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.rounder import Rounder, Tap
from gfjax.rounding.scale import GivenScale, Scale
from gfjax.transform.calls import Argnums


def calibrate(
    f: Callable[..., Any],
    policy: PolicyLike,
    batches: Iterable[Sequence[Any]],
    rule: str | float = "max",
    *,
    weight_argnums: Argnums = 0,
) -> Policy:
    """The policy with a number in place of each `scale="calibrated"`, layer by layer.

    The function runs in float32 on each batch. Each operand of a layer gets one scale from its own
    values, and so does each expert of a ragged dot. `uintN` gets a zero point too.
    No gradient is computed, so gradients get `scale="tensor"` instead.

    Args:
        f: Anything that `gf.simulate` accepts. A model of `gf.nn` layers has their names.
        policy: A `Policy`, a `Precision` or a bare format.
        batches: Tuples of the function's arguments. Use other data than you will score.
        rule: What the format's largest value stands for. `max`: the largest magnitude. A
            number, such as 99.9: that percentile of the magnitudes. `mse`: whichever gives the
            least squared error. For `uintN`, each end of the range is chosen so.
        weight_argnums: As for `gf.simulate`.

    >>> model = lambda params, x: x @ params["dense"]["kernel"]
    >>> params, x = {"dense": {"kernel": jnp.ones((2, 2))}}, jnp.array([[254.0, -3.0]])
    >>> q = gf.Quantizer("int8", scale="calibrated")
    >>> print(gf.calibrate(model, gf.Precision(activations=q), [(params, x)]).precision("dense"))
    activations=int8/scale=2
    """
    from flax import nnx  # which is slow to import

    from gfjax.nn.program import program_of
    from gfjax.nn.set_policy import layers_of

    calibration, plan = Calibration(as_policy(policy), rule), None
    if not calibration.roles:
        raise GfjaxError(
            "this policy has nothing to calibrate; give a role of the forward pass a format such "
            "as gf.Quantizer('int8', scale='calibrated')"
        )
    for batch in batches:
        if not isinstance(batch, tuple | list):
            raise GfjaxError(
                "each batch is a tuple of the function's arguments, such as (params, x); "
                f"got {type(batch).__name__}"
            )
        if isinstance(f, nnx.Module) and layers_of(f):
            program = program_of(operator.call, (f, *batch), {}, weight_argnums)
        else:
            program = program_of(f, batch, {}, weight_argnums)
        plan = program.plan(without_data(calibration.policy, gptq=False))
        jax.block_until_ready(program.run(calibration.rounders(plan), update=False))
    if plan is None:
        raise GfjaxError("there are no batches; give at least one tuple of arguments")
    warn_of(plan.shortfalls())
    return calibration.finished(plan)


def _is_calibrated(value: object) -> bool:
    return isinstance(value, Quantizer) and bool(value.scale and value.scale.is_calibrated)


def without_data(policy: Policy, *, gptq: bool = True) -> Policy:
    """A stand-in that can run: calibrated scales are 1, and GPTQ leaves weights as they are."""

    def stand_in(quantizer: Quantizer) -> Quantizer:
        if gptq and quantizer.rounding == "gptq":
            return FLOAT32
        return Quantizer(quantizer, scale=1) if _is_calibrated(quantizer) else quantizer

    def changed(rule: Rule) -> Rule:
        settings = rule.precision.settings.items()
        return _with(rule, {k: stand_in(v) if isinstance(v, Quantizer) else v for k, v in settings})

    return policy.with_rules(map(changed, policy.rules))


def _with(rule: Rule, settings: Mapping[str, Any]) -> Rule:
    scope: dict[str, Any] = {"depth": rule.depth, "time": rule.time, "optional": rule.optional}
    return Rule(rule.layers, Precision(**settings), **scope)


class Place(NamedTuple):
    layer: str
    role: str
    is_right: bool = False  # in a matmul whose operands have one role
    expert: int | None = None  # in a ragged dot


class Listener:
    """Shows a function on the host the values that some roles meet, in a float32 pass."""

    def __init__(self, hear: Callable[[Place, np.ndarray], None]) -> None:
        self.hear, self._places, self._lock = hear, list[tuple[str, str]](), threading.Lock()

    def __call__(self, tap: Tap, x: np.ndarray) -> None:
        x, expert = np.asarray(x, np.float32), tap.expert
        place = Place(*self._places[int(np.asarray(tap.forward))], tap.is_right)
        if expert:
            place, x = place._replace(expert=int(expert.number)), expert.data(x)
        with self._lock:
            self.hear(place, x)

    def tapped(self, place: tuple[str, str], rounder: Rounder | None) -> Rounder:
        """The layer and the role are run-time data, so that equal blocks share a program."""
        if place not in self._places:
            self._places.append(place)
        tap = Tap(jnp.float32(self._places.index(place)), None, None, self)
        return dataclasses.replace(rounder or Rounder.of(FLOAT32), tap=tap)


class Calibration:
    """Run a model with `rounders`, and then ask for the `finished` policy."""

    def __init__(self, policy: Policy, rule: str | float = "max") -> None:
        is_number = isinstance(rule, numbers.Real) and not isinstance(rule, bool)
        if not (1 < float(rule) <= 100 if is_number else rule in ("max", "mse")):
            raise GfjaxError(
                f"rule is 'max', 'mse', or a percentile above 1, such as 99.9; got {rule!r}"
            )
        self.policy, self._rule, self._values = policy, rule, dict[Place, Histogram]()
        settings = (item for each in policy.rules for item in each.precision.settings.items())
        self.roles = {role for role, value in settings if _is_calibrated(value)} - {"gradients"}
        self._listener = Listener(self._hear)

    def _hear(self, place: Place, x: np.ndarray) -> None:
        self._values.setdefault(place, Histogram()).add(x, binned=self._rule != "max")

    def rounders(self, plan: Plan) -> dict[str, Rounders]:
        def of(layer: str, precisions: Sequence[Precision]) -> Rounders:
            own: dict[str, Any] = {}
            if any(each.residual for each in precisions):  # which `outputs` would else stand for
                own["residual"] = Rounder.of(FLOAT32)
            own |= {role: self._listener.tapped((layer, role), None) for role in self.roles}
            return Rounders(**own)

        return {layer: of(layer, precisions) for layer, precisions in plan.layers.items()}

    def finished(self, plan: Plan) -> Policy:
        """Each rule gives way, in its own place, to one for each of its layers."""
        jax.effects_barrier()
        rules = []
        for rule in self.policy.rules:
            settings = rule.precision.settings
            open_roles = {k: v for k, v in settings.items() if _is_calibrated(v)}
            kept = {k: v for k, v in settings.items() if k not in open_roles}
            if gradients := open_roles.pop("gradients", None):
                kept["gradients"] = Quantizer(gradients, scale="tensor")
            if kept:
                rules.append(_with(rule, kept))
            for role, quantizer in open_roles.items():
                for layer in self._layers(plan, rule, role):
                    with located(f"{role} of {layer}"):
                        precision = precision_of(role, self._fixed(quantizer, layer, role, plan))
                    rules.append(Rule(glob.escape(layer) or "*", precision, time=rule.time))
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
            final = (self.policy.precision(layer, depth=block / count, time=t) for t in plan.starts)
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
