"""`Scale`: which elements share a factor, and where that factor comes from."""

import math
import numbers
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from gfjax.display import Arguments, Setting, View, changed, properties
from gfjax.errors import GfjaxError, check_choice, check_count, located
from gfjax.formats import Format, FormatLike, get_format
from gfjax.formats.catalogue import name_or_format
from gfjax.formats.floats import UNSIGNED

RULES = ("floor", "ceil", "even", "rceil")
DELAYED_HISTORY = 1024
_SCALE_NAMES = ("tensor", "channel", "delayed", "learned", "calibrated")
GIVEN_KEYS = ("value", "experts", "zero", "right", "cotangent")
_E8M0 = ("e8m0", "ue8m0", "float8_e8m0fnu")


@dataclass(frozen=True, init=False, repr=False)
class Scale(Setting):
    """A factor s that some elements share. They become round(x / s) · s, and s has no gradient.

    s follows from amax, the largest magnitude among those elements.

    Args:
        block: `tensor`; `channel`, for each vector along the axis; a number of elements along
            the axis; or a pair (across, along) for tiles. A last block may be shorter.
        format: How s is stored. In `fp32`, s = amax / largest. `e8m0` is the MX formats' power
            of two. A format with fewer than 8 exponent bits gets a second, float32 scale for
            the whole tensor, as in NVFP4. So does `ue5m3`, which has 8 bits and no sign.
        rule: For `e8m0`, how amax gives the exponent: `floor` (the default), `ceil`, `even`
            or `rceil`. For any format, `mse` tries a list of scales for each block, the ordinary
            one among them, and keeps the one with the least squared error.
        history: For delayed scaling: amax is the maximum over this many earlier steps.

    >>> q = gf.Quantizer("e2m1", scale=gf.Scale(block=2, format="e8m0", rule="rceil"))
    >>> gf.quantize([7.0, 1.0, 0.07, 0.01], q).tolist()
    [8.0, 1.0, 0.0625, 0.0078125]
    """

    block: str | tuple[int, ...]
    format: Format | None  # None for e8m0, which has no zero and so is no `Format`
    rule: str | None
    history: int | None
    is_given = is_learned = is_calibrated = False  # see the two subclasses

    def __init__(
        self,
        block: str | int | Sequence[int] = "tensor",
        format: FormatLike | None = "fp32",
        rule: str | None = None,
        *,
        history: int | None = None,
    ) -> None:
        fmt = _scale_format(format)
        if rule is not None:
            check_choice("scale rule", rule, (*RULES, "mse"))
        if fmt is None:
            rule = rule or "floor"
        elif rule in RULES:
            raise GfjaxError(
                f"rule {rule!r} chooses a power of two, which a scale in {fmt} is not; "
                "add format='e8m0', or leave the rule out"
            )
        if history is not None:
            history = check_count("history", history)
            if block != "tensor" or fmt != get_format("fp32") or rule:
                raise GfjaxError(
                    "a delayed scale is one float32 for a whole tensor; "
                    "leave out `block`, `format` and `rule`, or `history`"
                )
        vars(self).update(block=_block(block), format=fmt, rule=rule, history=history)

    @property
    def two_level(self) -> bool:
        return self.format is not None and self.format.exp_bits < 8

    @property
    def follows_values(self) -> bool:
        """Whether it comes from the very elements that it scales."""
        return not (self.history or self.is_given or self.is_calibrated)

    @property
    def spans_vectors(self) -> bool:
        """Whether one vector's values can change how another is rounded in the same step."""
        tiled = isinstance(self.block, tuple) and len(self.block) == 2
        return self.follows_values and (tiled or self.two_level or self.block == "tensor")

    @property
    def is_searched(self) -> bool:
        return self.rule == "mse"

    def bits_per_element(self, length: int, zero_point: int = 0) -> float:
        """On vectors of this length, with a zero point of so many bits. A tensor's are free."""
        shared = {"tensor": math.inf, "channel": length}
        count = shared[self.block] if isinstance(self.block, str) else math.prod(self.block)
        return ((8 if self.format is None else self.format.bits) + zero_point) / count

    def __str__(self) -> str:
        if self.history:
            return "delayed" if self.history == DELAYED_HISTORY else f"delayed {self.history}"
        block = self.block
        parts = [block if isinstance(block, str) else f"block {'×'.join(map(str, block))}"]
        if self.format != get_format("fp32"):
            parts.append(str(self.format or "e8m0"))
        if self.rule and self.rule != "floor":
            parts.append(self.rule)
        return " ".join(parts)

    def _arguments(self) -> Arguments:
        is_run = isinstance(self.block, tuple) and len(self.block) == 1
        given = vars(self) | {"format": name_or_format(self.format) if self.format else "e8m0"}
        options = changed(given, format="fp32", rule=None if self.format else "floor", history=None)
        return (), {"block": self.block[0] if is_run else self.block, **options}

    def _shorthand(self) -> object:
        return str(self) if str(self) in _SCALE_NAMES and as_scale(str(self)) == self else self

    def _view(self) -> View:
        facts = {"block": self.block, "format": self.format or "e8m0", "rule": self.rule}
        return [properties({"scale": self, **facts, "history": self.history})]


@dataclass(frozen=True, init=False, repr=False)
class GivenScale(Scale):
    """A scale that does not follow from the values: a number, an array, or one to be learned.

    Traced scales are equal only to themselves.
    """

    value: Any = field(compare=False)  # float32; None where a kernel or a config leaves it open
    widths: Any = field(compare=False)  # a learned format's traced (exponent, mantissa) bits
    identity: Hashable  # of all its numbers
    is_learned: bool  # the runner trains it
    bits: int | None  # and it trains the split of so many bits too
    is_given = True
    # These are no fields: they enter `identity`, and so ids, only where they are set.
    zero: ClassVar[Any] = None  # the code that stands for 0, as float32; None for code 0
    by_expert = False  # `value` and `zero` have an entry for each group of a ragged dot
    right: ClassVar["GivenScale | None"] = None  # for the right one of two operands in this role
    cotangent: ClassVar[Scale | None] = None  # for the gradient, where the role rounds that too

    def __init__(
        self,
        value: Any = None,
        widths: Any = None,
        *,
        zero: Any = None,
        learned: bool = False,
        bits: int | None = None,
        by_expert: bool = False,
        right: "GivenScale | None" = None,
        cotangent: Scale | None = None,
    ) -> None:
        super().__init__()
        if value is not None and not is_traced(value):
            value = positive_float32("a scale", value)
        if zero is not None and not is_traced(zero):
            zero = _zero_points(zero)
        if by_expert and (np.ndim(value) != 1 or np.shape(zero) not in ((), np.shape(value))):
            raise GfjaxError("`experts` is a list of scales, and `zero` a list of the same length")
        if right and (right.right or right.cotangent or cotangent):
            raise GfjaxError("beside its own numbers, a scale has one `right` or one `cotangent`")
        identity = _identity(value) if widths is None else (_identity(value), _identity(widths))
        if any(extras := (_identity(zero), by_expert, right, cotangent)):
            identity = identity, *extras
        vars(self).update(value=value, widths=widths, zero=zero, identity=identity)
        vars(self).update(is_learned=learned, bits=bits, by_expert=by_expert)
        vars(self).update(right=right, cotangent=cotangent)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "GivenScale":
        """The reverse of `as_data`."""
        for key in data:
            check_choice("key", key, GIVEN_KEYS)
        if ("value" in data) == ("experts" in data):
            raise GfjaxError("a given scale has either a `value`, or a list of `experts`")
        right = as_scale(data["right"]) if "right" in data else None
        if not isinstance(right, GivenScale | None) or (right and right.is_learned):
            raise GfjaxError(f"`right` is a number, or a `value` with its `zero`; got {right}")
        value = positive_float32("a scale", data.get("value", data.get("experts")))
        own = GivenScale(value, zero=data.get("zero"), by_expert="experts" in data, right=right)
        if "cotangent" not in data:
            return own
        check_choice("cotangent's scale", data["cotangent"], ("tensor", "channel"))
        return own.replace(cotangent=Scale(data["cotangent"]))

    def as_data(self) -> dict[str, Any]:
        if is_traced(self.value) or is_traced(self.zero):
            raise GfjaxError("a traced scale has no value to store; save the policy outside `jit`")
        data = {"experts" if self.by_expert else "value": self.value.tolist()}
        if self.zero is not None:
            data["zero"] = self.zero.astype(int).tolist()
        if self.right:
            data["right"] = self.right.as_data()
        if self.cotangent:
            data["cotangent"] = str(self.cotangent)
        return data

    def replace(self, **changes: Any) -> "GivenScale":
        if self.value is None:
            raise GfjaxError("a learned scale finds its own zero point; leave `zero` out")
        names = ("value", "widths", "zero", "by_expert", "right", "cotangent")
        return GivenScale(**{name: getattr(self, name) for name in names} | changes)

    @property
    def kind(self) -> "GivenScale":
        """Without its numbers, which are run-time data."""
        return GivenScale(learned=self.is_learned, bits=self.bits)

    @property
    def is_constant(self) -> bool:
        """Whether each matmul gets one known number, which suits any shape and has no gradient."""
        return isinstance(self.value, np.ndarray) and not (is_traced(self.zero) or self.is_array)

    @property
    def is_array(self) -> bool:
        """Whether it varies within one operand."""
        return bool(np.ndim(self.value) or np.ndim(self.zero)) and not self.by_expert

    @property
    def has_parts(self) -> bool:
        return self.by_expert or self.second is not None

    @property
    def second(self) -> Scale | None:
        """For its role's other use in a layer."""
        return self.right or self.cotangent

    def bits_per_element(self, length: int, zero_point: int = 0) -> float:
        """An array counts as one scale for each vector."""
        return (32 + zero_point) / length if self.is_array else 0

    def __str__(self) -> str:
        if self.is_learned:
            return "learned"
        own = "scale=by expert" if self.by_expert else "scale=given"
        if self.is_constant and not self.by_expert:
            own = f"scale={self.value:g}" + ("" if self.zero is None else f"/zero={self.zero:g}")
        side = "right" if self.right else "cotangent"
        return f"{own}/{side} {self.second}" if self.second else own

    def _arguments(self) -> Arguments:
        given = vars(self) | {"learned": self.is_learned or None}
        names = ("value", "widths", "zero", "learned", "bits")
        return (), {name: given[name] for name in names if given[name] is not None}

    def _shorthand(self) -> object:
        if self.has_parts:
            return self.as_data()
        if list(self._arguments()[1]) == ["value"] and isinstance(self.value, np.ndarray):
            return list(self.value) if self.value.ndim else self.value[()]
        return super()._shorthand()

    def _view(self) -> View:
        return [properties({"scale": "given", **self._arguments()[1]})]


def _identity(numbers: Any) -> Hashable:
    if numbers is None:
        return None
    return (numbers.shape, numbers.tobytes()) if isinstance(numbers, np.ndarray) else id(numbers)


def _zero_points(given: Any) -> np.ndarray | None:
    zero = np.asarray(given)
    if zero.dtype.kind not in "fiu" or not ((zero >= 0) & (zero == np.rint(zero))).all():
        raise GfjaxError(f"a zero point is a code, and so a whole number from 0 up; got {given!r}")
    return zero.astype(np.float32) if zero.any() else None


@dataclass(frozen=True, init=False, repr=False)
class CalibratedScale(Scale):
    """It stands for a given scale until `gf.calibrate` has found the number."""

    is_calibrated = True

    def __str__(self) -> str:
        return "calibrated"


def is_traced(value: object) -> bool:
    """This does not import JAX."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


def positive_float32(name: str, given: Any) -> np.ndarray:
    value = np.asarray(given)
    if value.dtype.kind in "fiuV":
        with np.errstate(over="ignore", under="ignore"):
            value = value.astype(np.float32)
        if ((value >= 2.0**-126) & np.isfinite(value)).all():
            return value
    raise GfjaxError(f"{name} must be positive and finite, and a normal float32; got {given!r}")


def _scale_format(given: FormatLike | None) -> Format | None:
    name = getattr(given, "__name__", None) or str(given)
    if given is None or name.strip().lower() in _E8M0:
        return None
    if isinstance(given, str) and (unsigned := UNSIGNED.get(given.strip().lower())):
        return unsigned
    with located("the scale's format"):
        format = get_format(given)
        if not isinstance(format, Format):
            kind = "a table of values" if format.table else "an integer format"
            raise GfjaxError(f"{format} is {kind}; use a float, such as e4m3 or e8m0")
    return format


def _block(given: str | int | Sequence[int]) -> str | tuple[int, ...]:
    if isinstance(given, str):
        check_choice("block", given, ("tensor", "channel"))
        return given
    listed = tuple(given) if isinstance(given, Sequence) else (given,)
    if len(listed) not in (1, 2):
        raise GfjaxError(f"a block has one size or two, such as 32 or [16, 16]; got {given!r}")
    sizes = tuple(check_count("a block's size", size) for size in listed)
    return sizes[1:] if sizes[0] == 1 and len(sizes) == 2 else sizes


ScaleLike = Scale | str | float | ArrayLike | Mapping[str, Any]


def as_scale(scale: ScaleLike) -> Scale:
    if isinstance(scale, Scale):
        return scale
    if isinstance(scale, Mapping) and scale.keys() & set(GIVEN_KEYS):
        return GivenScale.from_data(scale)
    if isinstance(scale, numbers.Real | list | tuple) or hasattr(scale, "dtype"):
        return GivenScale(scale)
    if not isinstance(scale, str):
        raise GfjaxError(
            f"scale is tensor, channel, delayed, a number, or a Scale with a block, as in "
            f"{{block: 32, format: e8m0}}; got {scale!r}"
        )
    check_choice("scale", scale, _SCALE_NAMES)
    if scale == "calibrated":
        return CalibratedScale()
    if scale == "learned":
        return GivenScale(learned=True)
    return Scale(history=DELAYED_HISTORY) if scale == "delayed" else Scale(scale)
