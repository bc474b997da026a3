"""`Precision`: how one layer computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from gfjax.adders.accumulator import Accumulator, AccumulatorLike, as_accumulator
from gfjax.adders.adder import OPERANDS
from gfjax.display import Arguments, Rows, Setting, View
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.policy.smoothing import OFF, Smooth, as_smooth
from gfjax.rounding.quantizer import FLOAT32, Quantizer, QuantizerLike, as_quantizer

STORED = ("params", "optimizer")
CACHED = ("keys", "values")
BOTH_WAYS = ("outputs", "residual", "arithmetic")  # they round a value, and its cotangent
BACKWARD_MATMULS = ("input_grad", "weight_grad")
# The wider shorthand comes first, so that the narrower one overrides it.
SHORTHANDS = {
    "compute": (*OPERANDS, "outputs"),
    "matmul": OPERANDS,
    "storage": STORED,
    "cache": CACHED,
}


@dataclass(frozen=True)
class ByField:
    """The `optimizer` role with a format for each field of the state. Others stay float32."""

    formats: tuple[tuple[str, Quantizer], ...]

    def __str__(self) -> str:
        return f"{{{', '.join(f'{name}: {quantizer}' for name, quantizer in self.formats)}}}"


@dataclass(frozen=True, init=False, repr=False)
class Precision(Setting):
    """The format of each role in a layer. An unset role stays float32.

    Args:
        compute: Shorthand for `matmul` and `outputs`.
        matmul: Shorthand for `weights`, `activations` and `gradients`. It beats `compute`.
        storage: Shorthand for `params` and `optimizer`. A named role beats any shorthand.
        cache: Shorthand for `keys` and `values`.
        weights: A matmul's parameter operand.
        activations: A matmul's other operands, both of them in attention.
        gradients: The cotangent operand of the two backward matmuls.
        outputs: The layer's result, and the cotangent that comes back to it.
        arithmetic: Every intermediate result in GELU, RoPE, norms and softmax, and its cotangent.
        accumulator: The running sum of matmuls and reductions: a format or an `Accumulator`.
        params: The stored parameters. `gf.optim` applies this role and the next.
        optimizer: The optimizer's stored state; or a format for each of its fields, as in
            `{"mu": "e4m3", "nu": "bf16"}`.
        keys, values: What a KV cache stores in `gf.nn.Attention`, with blocks along each token's
            head. An integer format with no scale takes one for each token's head.
        residual: A decoder's residual stream, in place of `outputs`.
        embeddings: A table as it is looked up, with scale blocks along each row. Its master
            weights stay float32, as under `weights`. No shorthand sets it.
        backward: With `afresh`, the default, each backward matmul rounds its own operands, as
            training hardware does. With `reuse` they take the forward's rounded operands, which
            is the fake quantization of quantization-aware training.
        input_grad, weight_grad: Replace the precision of that one backward matmul. A format is
            for its two operands. A `Precision` may also set its `accumulator` and `outputs`.
        tensor_cores: A matmul with no accumulator runs on a GPU's or TPU's matrix units, in the
            narrowest input type of 16 bits or more that holds both operands. Products stay
            exact, and the sums are the chip's. It is off unless set, and does nothing on a CPU.
        smooth: SmoothQuant's strength, from 0 to 1, or `auto` to search it for each layer. It moves
            outliers from a matmul's inputs to its weight. `gf.quantize_model` finds the factors
            from data, and puts them here. False turns it off in a later rule.

    >>> print(gf.Precision(matmul="e4m3", gradients="e5m2"))
    weights=e4m3, activations=e4m3, gradients=e5m2
    """

    weights: Quantizer | None
    activations: Quantizer | None
    gradients: Quantizer | None
    outputs: Quantizer | None
    arithmetic: Quantizer | None
    accumulator: Accumulator | None
    params: Quantizer | None
    optimizer: Quantizer | ByField | None
    keys: Quantizer | None
    values: Quantizer | None
    residual: Quantizer | None
    embeddings: Quantizer | None = field(repr=False)
    tensor_cores: bool | None
    backward: str | None
    input_grad: "Precision | None"
    weight_grad: "Precision | None"
    smooth: Smooth | None = field(repr=False)

    def __init__(
        self,
        compute: QuantizerLike | None = None,
        *,
        matmul: QuantizerLike | None = None,
        storage: QuantizerLike | None = None,
        weights: QuantizerLike | None = None,
        activations: QuantizerLike | None = None,
        gradients: QuantizerLike | None = None,
        outputs: QuantizerLike | None = None,
        arithmetic: QuantizerLike | None = None,
        accumulator: AccumulatorLike | None = None,
        params: QuantizerLike | None = None,
        optimizer: QuantizerLike | Mapping[str, QuantizerLike] | ByField | None = None,
        tensor_cores: bool | None = None,
        cache: QuantizerLike | None = None,
        keys: QuantizerLike | None = None,
        values: QuantizerLike | None = None,
        residual: QuantizerLike | None = None,
        backward: str | None = None,
        input_grad: "PrecisionLike | None" = None,
        weight_grad: "PrecisionLike | None" = None,
        embeddings: QuantizerLike | None = None,
        smooth: Smooth | Sequence[float] | Mapping[str, Any] | None = None,
    ) -> None:
        given = locals()
        if not isinstance(tensor_cores, bool | None):
            raise GfjaxError(f"tensor_cores must be true or false; got {tensor_cores!r}")
        if backward is not None:
            check_choice("backward mode", backward, ("afresh", "reuse"))
        source = {
            role: name
            for name in (*SHORTHANDS, *ROLES)
            for role in SHORTHANDS.get(name, (name,))
            if given[name] is not None
        }
        vars(self).update(dict.fromkeys(SETTINGS), tensor_cores=tensor_cores, backward=backward)
        for role, name in source.items():
            with located(name):
                vars(self)[role] = _for_role(role, given[name], name)
        for name in BACKWARD_MATMULS:
            with located(name):
                vars(self)[name] = _for_backward_matmul(name, given[name])
        with located("smooth"):
            vars(self)["smooth"] = None if smooth is None else as_smooth(smooth)

    @property
    def roles(self) -> dict[str, Any]:
        """The roles that are set."""
        return {role: value for role in ROLES if (value := getattr(self, role)) is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """The roles and the options, where they are set: all that a rule overrides."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def changes(self) -> dict[str, Any]:
        """The settings that make it compute otherwise than float32 does, `tensor_cores` aside."""
        found = {role: value for role, value in self.roles.items() if value != FLOAT32}
        if self.residual and "outputs" in found:
            found["residual"] = self.residual
        if self.backward == "reuse" and found.keys() & {"weights", "activations"}:
            found["backward"] = self.backward
        for name in BACKWARD_MATMULS:
            own = getattr(self, name)
            if own and (own.changes or found.keys() & {*OPERANDS, "accumulator"}):
                found[name] = own
        if self.smooth not in (None, OFF):
            found["smooth"] = self.smooth
        return found

    @property
    def takes_elements(self) -> bool:
        """Whether any of its three matmuls has an adder that applies the scales itself."""
        parts = (self, self.input_grad, self.weight_grad)
        return any(part and part.accumulator and part.accumulator.takes_elements for part in parts)

    def operands(self, reusing: "Precision | None" = None) -> dict[str, Quantizer]:
        """Each operand's format. A backward matmul may be `reusing` a forward one's operands."""
        found = self.changes
        if reusing:
            found = {"weights": reusing.weights, "activations": reusing.activations} | found
        return {role: found.get(role) or FLOAT32 for role in OPERANDS}

    def keeping_scales_apart(self) -> "Precision":
        """The same precision, in a form that gives such adders elements and scales apart.

        Reused operands have their scales multiplied in. But rounding a whole tensor afresh gives
        the same values again, unless the rounding is stochastic.
        """
        if not (self.takes_elements and self.backward == "reuse"):
            return self
        changes = self.changes
        own: dict[str, Precision] = {k: changes[k] for k in BACKWARD_MATMULS if k in changes}
        reused = {role: changes[role] for role in ("weights", "activations") if role in changes}
        if not any(q.scale for q in reused.values()):
            return self
        for role, quantizer in reused.items():
            if quantizer.scale and quantizer.scale.block != "tensor":
                cause = f"the backward matmuls would sum across the scales of {quantizer}"
            elif quantizer.rounding == "stochastic" or any(role in p.changes for p in own.values()):
                cause = f"the {role} would reach it with their scales multiplied in"
            else:
                continue
            raise GfjaxError(
                f"an aligned adder applies scales after its sum, but with backward='reuse' "
                f"{cause}; use backward='afresh'"
            )
        afresh: dict[str, Any] = {k: Precision(**p.settings | reused) for k, p in own.items()}
        afresh["backward"] = None
        return Precision(**self.settings | afresh)

    def check_whole(self) -> None:
        """What can be judged only once no later rule can add to it."""
        sizes = [q.hadamard for role in OPERANDS if (q := getattr(self, role)) and q.hadamard]
        if len(sizes) == 1 or len(set(sizes)) > 1:
            raise GfjaxError(
                "a matmul is turned only if both its operands are: give the same `hadamard` to two "
                "roles or all three (activations and gradients meet in the weight gradient)"
            )
        if sizes and self.backward == "reuse":
            raise GfjaxError(
                "hadamard rotates along the summed axis, which differs in the backward matmuls, "
                "so they cannot reuse the forward's operands; leave one of the two out"
            )
        scales = [q.scale for role in OPERANDS if (q := getattr(self, role)) and q.scale]
        if "smooth" in self.changes and any(scale.history for scale in scales):
            raise GfjaxError(
                "delayed scaling keeps a history of the operands before `smooth` changes them; "
                "use scale='tensor', or leave `smooth` out"
            )
        self.keeping_scales_apart()

    def __str__(self) -> str:
        if options := {k: v for k, v in self.settings.items() if k not in ROLES}:
            shown = (
                f"{key}=({value})" if key in BACKWARD_MATMULS else f"{key}={str(value).lower()}"
                for key, value in options.items()
            )
            return ", ".join([str(Precision(**self.roles)), *shown])
        if bare := bare_format(self):
            return str(bare)
        names = _with_shorthands({role: str(value) for role, value in self.roles.items()})
        ordered = sorted(names, key=lambda name: ROLES.index(SHORTHANDS.get(name, (name,))[0]))
        return ", ".join(f"{name}={names[name]}" for name in ordered) or "fp32"

    def _arguments(self) -> Arguments:
        given = _with_shorthands(self.settings)
        if isinstance(self.optimizer, ByField):
            given["optimizer"] = dict(self.optimizer.formats)
        return (), given

    def _view(self) -> View:
        rows = [(name, str(value)) for name, value in self.settings.items()]
        return [Rows(("role", "setting"), rows, (0, 1)), "A role that is not set stays float32."]


SETTINGS = tuple(each.name for each in fields(Precision))
ROLES = SETTINGS[: SETTINGS.index("tensor_cores")]
PrecisionLike = Precision | QuantizerLike


def _with_shorthands(given: dict[str, Any]) -> dict[str, Any]:
    """A shorthand takes the place of its roles, where they are all set alike."""
    shorthands = {}
    for shorthand, roles in SHORTHANDS.items():
        first = given.get(roles[0])
        if first and all(given.get(role) == first for role in roles):
            shorthands[shorthand] = first
            given = {name: value for name, value in given.items() if name not in roles}
    return shorthands | given


def _for_role(role: str, given: Any, name: str) -> Quantizer | Accumulator | ByField:
    """Refuses what has no meaning for the role. `name` is the role or shorthand that was used."""
    if role == "accumulator":
        return as_accumulator(given)
    if isinstance(given, Accumulator):
        raise GfjaxError("an Accumulator belongs to the `accumulator` role")
    if name == "optimizer" and isinstance(given, Mapping | ByField):
        return _by_field(dict(given.formats) if isinstance(given, ByField) else given)
    quantizer = as_quantizer(given)
    if role in CACHED and quantizer.format.needs_scale and not quantizer.scale:
        quantizer = Quantizer(quantizer, scale="channel")
    if (name, role) == ("storage", "optimizer"):
        quantizer = Quantizer(quantizer, kahan=False)
    scale = quantizer.scale
    if quantizer.rounding == "gptq" and role != "weights":
        raise GfjaxError(
            f"GPTQ rounds a matmul's weights, not `{role}`; give it to `weights` alone"
        )
    if scale and scale.is_calibrated and role in STORED:
        raise GfjaxError(f"a pass never meets `{role}`, so no data can calibrate it; use `weights`")
    if quantizer.kahan and role != "params":
        raise GfjaxError("kahan carries a remainder between updates, so it is for `params` only")
    if role not in OPERANDS and (quantizer.hadamard or (scale and scale.history)):
        option = "hadamard" if quantizer.hadamard else "delayed scaling"
        raise GfjaxError(f"{option} is for a matmul's operands, not `{role}`; give it to `matmul`")
    if (own := quantizer.learnable) and role not in ("weights", "activations"):
        if own.is_learned:
            raise GfjaxError(f"a run learns formats for `weights` and `activations`, not `{role}`")
        if own.is_array and role not in (*CACHED, "params", "embeddings"):
            raise GfjaxError(
                f"an array of scales fits one tensor, and `{role}` rounds gradients or state; "
                "give it to `weights` or `activations`, or use one number"
            )
    if getattr(scale, "right", None) and role not in ("weights", "activations"):
        raise GfjaxError(f"`right` is for a matmul's operand, and `{role}` has no such side")
    if getattr(scale, "cotangent", None) and role not in BOTH_WAYS:
        raise GfjaxError(f"`{role}` rounds in one pass alone; leave `cotangent` out")
    if role == "arithmetic" and scale and not (scale.is_given or scale.is_calibrated):
        raise GfjaxError(
            f"intermediate results are single numbers, so {quantizer} has no block to scale; "
            "use a plain format"
        )
    if role in STORED and not quantizer.straight_through:
        raise GfjaxError("no gradient passes through stored values; leave `gradient` out")
    if quantizer.format.needs_scale and not scale:
        raise GfjaxError(
            f"{quantizer} holds whole numbers only, so it needs a scale, as in "
            f"{{format: {quantizer.format}, scale: channel}}"
        )
    return quantizer


def _by_field(given: Mapping[str, QuantizerLike]) -> ByField:
    if not given:
        raise GfjaxError("name a field of the state, as in {mu: e4m3, nu: bf16}")
    formats: dict[str, Any] = {}
    for name, format in given.items():
        with located(name):
            formats[str(name)] = _for_role("optimizer", format, name)
    return ByField(tuple(sorted(formats.items())))


def _for_backward_matmul(name: str, given: PrecisionLike | None) -> Precision | None:
    if given is None:
        return None
    if not isinstance(given, Precision):
        given = as_precision(given) if isinstance(given, Accumulator) else Precision(matmul=given)
    if stray := given.settings.keys() - {*SHORTHANDS["compute"], "accumulator"}:
        raise GfjaxError(
            f"`{min(stray)}` has no meaning for one backward matmul; set its operands, its "
            "`accumulator` or its `outputs`"
        )
    if name == "weight_grad" and given.weights and not given.activations:
        raise GfjaxError("its operands are `activations` and `gradients`, not `weights`")
    if any((q := getattr(given, role)) and q.scale and q.scale.history for role in OPERANDS):
        raise GfjaxError("a layer keeps one history for each operand; use scale: tensor here")
    if any(q.learnable for role in SHORTHANDS["compute"] if (q := getattr(given, role))):
        raise GfjaxError("a scale here gets no gradient and has no one shape; use a fixed number")
    given.check_whole()
    return given


def bare_format(precision: Precision) -> Quantizer | None:
    """The quantizer that `as_precision` makes this precision from, if there is one."""
    if (quantizer := precision.weights) is None:
        return None
    roles = SHORTHANDS["matmul" if quantizer.scale or quantizer.hadamard else "compute"]
    return quantizer if precision.settings == dict.fromkeys(roles, quantizer) else None


def as_precision(precision: PrecisionLike | None) -> Precision:
    """A bare format means `compute`, and a bare scaled quantizer `matmul`."""
    if isinstance(precision, Precision):
        return precision
    if precision is None:
        return Precision()
    if isinstance(precision, Accumulator):
        return Precision(accumulator=precision)
    quantizer = as_quantizer(precision)
    for_operands = quantizer.scale or quantizer.hadamard
    return Precision(matmul=quantizer) if for_operands else Precision(quantizer)
