"""`Quantizer` and `Scale`: a format, and how values are scaled and rounded to it."""

import functools
import math
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gfjax.display import Arguments, Setting, View, changed, properties
from gfjax.errors import GfjaxError, check_choice, check_count, located
from gfjax.formats import Format, FormatLike, get_format, golden_pct, phi_distance
from gfjax.formats.catalogue import SCALED, name_or_format
from gfjax.formats.unsigned import UNSIGNED

Slope = Callable[[Any, Any], Any]  # dq/dx, of x and q
RULES = ("floor", "ceil", "even", "rceil")
DELAYED_HISTORY = 1024
_SCALE_NAMES = ("tensor", "channel", "delayed", "learned", "calibrated")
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

    References:
        Rouhani et al., 2023. Microscaling Data Formats for Deep Learning. arXiv:2310.10537.
        NVIDIA, 2025. Pretraining Large Language Models with NVFP4. arXiv:2509.25149.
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
        if fmt is None:
            rule = "floor" if rule is None else rule
            check_choice("scale rule", rule, (*RULES, "mse"))
        elif rule not in (None, "mse"):
            check_choice("scale rule", rule, (*RULES, "mse"))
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
    def spans_vectors(self) -> bool:
        """Whether one vector's values can change how another is rounded in the same step."""
        tiled = isinstance(self.block, tuple) and len(self.block) == 2
        return tiled or self.two_level or (self.block == "tensor" and not self.history)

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
        parts = [self.block if isinstance(self.block, str) else "×".join(map(str, self.block))]
        parts[0] = "block " * isinstance(self.block, tuple) + parts[0]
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
    identity: Hashable
    is_learned: bool  # the runner trains it
    bits: int | None  # and it trains the split of so many bits too
    is_given = True

    def __init__(
        self,
        value: Any = None,
        widths: Any = None,
        *,
        learned: bool = False,
        bits: int | None = None,
    ) -> None:
        super().__init__()
        identity: Hashable = None
        if is_traced(value):
            identity = id(value), id(widths)
        elif value is not None:
            value = positive_float32("a scale", value)
            identity = value.shape, value.tobytes()
        vars(self).update(value=value, widths=widths, identity=identity)
        vars(self).update(is_learned=learned, bits=bits)

    @property
    def kind(self) -> "GivenScale":
        """Without its numbers, which are run-time data."""
        return GivenScale(learned=self.is_learned, bits=self.bits)

    @property
    def is_number(self) -> bool:
        """Whether it is one known number, which needs no gradient and suits any shape."""
        return isinstance(self.value, np.ndarray) and not self.value.ndim

    @property
    def spans_vectors(self) -> bool:
        return False

    def bits_per_element(self, length: int, zero_point: int = 0) -> float:
        """An array counts as one scale for each vector."""
        return 32 / length if np.ndim(self.value) else 0

    def __str__(self) -> str:
        if self.is_number:
            return f"scale={self.value:g}"
        return "learned" if self.is_learned else "scale=given"

    def _arguments(self) -> Arguments:
        given = vars(self) | {"learned": self.is_learned or None}
        names = ("value", "widths", "learned", "bits")
        return (), {name: given[name] for name in names if given[name] is not None}

    def _shorthand(self) -> object:
        if list(self._arguments()[1]) == ["value"] and isinstance(self.value, np.ndarray):
            return self.value[()] if self.is_number else list(self.value)
        return super()._shorthand()

    def _view(self) -> View:
        return [properties({"scale": "given", **self._arguments()[1]})]


@dataclass(frozen=True, init=False, repr=False)
class CalibratedScale(Scale):
    """It stands for a given scale until `gf.calibrate` has found the number."""

    is_calibrated = True

    @property
    def spans_vectors(self) -> bool:
        return False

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
        fmt = get_format(given)
        if fmt.needs_scale or fmt.table:
            kind = "a table of values" if fmt.table else "an integer format"
            raise GfjaxError(f"{fmt} is {kind}; use a float, such as e4m3 or e8m0")
    return fmt


def _block(given: str | int | Sequence[int]) -> str | tuple[int, ...]:
    if isinstance(given, str):
        check_choice("block", given, ("tensor", "channel"))
        return given
    listed = tuple(given) if isinstance(given, Sequence) else (given,)
    if len(listed) not in (1, 2):
        raise GfjaxError(f"a block has one size or two, such as 32 or [16, 16]; got {given!r}")
    sizes = tuple(check_count("a block's size", size) for size in listed)
    return sizes[1:] if sizes[0] == 1 and len(sizes) == 2 else sizes


ScaleLike = Scale | str | float | ArrayLike


def as_scale(scale: ScaleLike) -> Scale:
    if isinstance(scale, Scale):
        return scale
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


CHOICES = {
    "rounding": (
        "nearest_even",
        "nearest_away",
        "toward_zero",
        "up",
        "down",
        "odd",
        "stochastic",
        "gptq",
    ),
    "overflow": ("nonfinite", "saturate"),
    "gradient": ("straight_through", "clipped"),
}


def _can_overflow(fmt: Format) -> bool:
    return not fmt.table and (fmt.inf_code is not None or fmt.nan_code is not None)


def _defaults(fmt: Format, scale: Scale | None) -> dict[str, object]:
    overflow = "nonfinite" if _can_overflow(fmt) and scale is None else "saturate"
    modes = {"rounding": f"nearest_{fmt.ties}", "overflow": overflow}
    extras = {"scale": scale, "random_bits": None, "hadamard": None, "kahan": False}
    return {**modes, "gradient": "straight_through", **extras}


@dataclass(frozen=True, init=False, repr=False)
class Quantizer(Setting):
    """A format with its rounding options. It is accepted wherever a format is.

    Args:
        format: A name, a `Format`, or another `Quantizer` whose options are the defaults.
        rounding: `nearest_even`, `nearest_away`, `toward_zero`, `up`, `down`, `odd` or
            `stochastic`. By default to nearest, with the format's own ties. Between neighbours
            a and b, `stochastic` gives b with probability (x - a) / (b - a), and `odd` gives
            the one whose code is odd. `gptq` is for the weights of `gfjax eval` and `export`.
        overflow: `nonfinite` follows IEEE 754, with NaN where the format has no Inf, and is the
            default if the format has either and no scale. `saturate` gives the largest value.
        gradient: The gradient estimator. `straight_through` takes dq/dx to be 1, and `clipped`
            makes it 0 beyond the largest value. A float scale from the elements' own amax
            leaves none beyond it. A function of x and the rounded q gives your own dq/dx.
        scale: `tensor`, `channel`, `delayed` or a `Scale`; or s itself, as a number or an array
            that broadcasts against the values. That may be traced, and gets LSQ's gradient:
            (q - x) / s, or ±largest where x / s is beyond the format's range.
            `calibrated` leaves the number to `gf.calibrate`.
        random_bits: Stochastic rounding first rounds the discarded fraction to this many bits.
        hadamard: A power of two. A matmul whose operands both have it first rotates them by a
            random Hadamard transform, in runs of this many elements along the summed axis.
            `quantize` rotates, rounds and rotates back.
        kahan: For stored parameters: what each update loses is kept, in the same format, and
            added to the next.

    >>> q = gf.Quantizer("e4m3", overflow="saturate")
    >>> print(q, gf.quantize(1000.0, q))
    e4m3/saturate 448.0
    >>> print(gf.Quantizer("e4m3", scale="tensor"), gf.Quantizer("MXFP4", rounding="stochastic"))
    e4m3/tensor mxfp4/stochastic

    References:
        Stochastic rounding: Gupta et al., 2015. Deep Learning with Limited Numerical Precision.
        arXiv:1502.02551.
        LSQ: Esser et al., 2020. Learned Step Size Quantization. arXiv:1902.08153.
        Kahan updates: Zamirai et al., 2020. Revisiting BFloat16 Training. arXiv:2010.06192.
        Hadamard transforms: NVIDIA, 2025. Pretraining Large Language Models with NVFP4.
        arXiv:2509.25149.
    """

    format: Format
    rounding: str
    overflow: str
    gradient: str | Slope
    scale: Scale | None
    random_bits: int | None
    hadamard: int | None
    kahan: bool

    def __init__(
        self,
        format: "QuantizerLike",
        *,
        rounding: str | None = None,
        overflow: str | None = None,
        gradient: str | Slope | None = None,
        scale: ScaleLike | None = None,
        random_bits: int | None = None,
        hadamard: int | None = None,
        kahan: bool | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in OPTIONS}
        fmt, inherited = get_format(format), _own_options(format)
        given["scale"] = None if scale is None else as_scale(scale)
        if rounding not in (None, "stochastic"):
            inherited.pop("random_bits", None)
        options = inherited | {name: value for name, value in given.items() if value is not None}
        vars(self).update(_defaults(fmt, options.get("scale")) | options, format=fmt)
        self._check()

    def _check(self) -> None:
        fmt = self.format
        if not fmt.signed:
            raise GfjaxError(
                f"{fmt} has no sign, so it can only store scales, as in "
                f"gf.Scale(block=16, format='{fmt}')"
            )
        for name, choices in CHOICES.items():
            if not (name == "gradient" and callable(self.gradient)):
                check_choice(f"{name} mode", getattr(self, name), choices)
        if self.overflow == "nonfinite" and not _can_overflow(fmt):
            why = "never overflows" if fmt.table else "has no code for Inf or NaN"
            raise GfjaxError(
                f"{fmt.name} {why}, so overflow='nonfinite' has no meaning; use overflow='saturate'"
            )
        if self.random_bits is not None:
            vars(self)["random_bits"] = check_count("random_bits", self.random_bits, most=24)
            if self.rounding != "stochastic":
                raise GfjaxError("random_bits has no meaning unless rounding is 'stochastic'")
            if fmt.table:
                raise GfjaxError(f"{fmt} discards no fraction of bits; leave `random_bits` out")
        if self.scale and self.scale.is_searched and self.rounding == "stochastic":
            raise GfjaxError(
                "a searched scale would suit the noise of stochastic rounding, and so bias it; "
                "leave out rule='mse', or round to nearest"
            )
        if fmt.has_zero_point and self.scale and self.scale.history:
            raise GfjaxError(f"a history of amax gives {fmt} no zero point; use scale='tensor'")
        if self.hadamard is not None:
            size = vars(self)["hadamard"] = check_count("hadamard", self.hadamard, most=4096)
            if size < 2 or size & (size - 1):
                raise GfjaxError(f"hadamard must be a power of two, such as 16; got {size}")
            if not self.straight_through or (self.scale and not self._scales_by_amax):
                raise GfjaxError(
                    "hadamard mixes elements, so a gradient estimator or a delayed or given scale "
                    "would watch other values than are rounded; leave one of them out"
                )
            if self.rounding == "gptq":
                raise GfjaxError("GPTQ does not round rotated weights; leave `hadamard` out")
        if not isinstance(self.kahan, bool):
            raise GfjaxError(f"kahan must be true or false; got {self.kahan!r}")
        if self.scale and self.scale.format is None and not 2.0**-95 <= fmt.smallest <= 2.0**95:
            raise GfjaxError(
                f"an e8m0 scale would take {fmt.name} beyond float32's range; "
                "use elements with at most 7 exponent bits"
            )

    def refuse_without_data(self) -> None:
        """For whatever would round with it as it is."""
        needs = "use `gfjax eval` or `gfjax export` with --calibration FILE"
        if self.rounding == "gptq":
            raise GfjaxError(f"GPTQ needs a layer's inputs, and here there are none; {needs}")
        if self.scale and self.scale.is_calibrated:
            raise GfjaxError(
                f"a calibrated scale needs data, and here there is none; {needs}, or pass the "
                "policy through gf.calibrate first"
            )

    @property
    def straight_through(self) -> bool:
        """Whether the gradient estimator leaves every tangent as it is."""
        return self.gradient == "straight_through"

    @property
    def covers_amax(self) -> bool:
        """Whether its scale takes the elements' own amax to the largest value, up to rounding."""
        scale = self.scale
        is_lopsided = self.format.span and not self.zero_point_bits
        return bool(
            scale
            and scale.format
            and self._scales_by_amax
            and not (scale.is_searched or is_lopsided)
        )

    @property
    def zero_point_bits(self) -> int:
        """Of the zero point beside each scale, or 0 if there is none."""
        return self.format.bits * (self.format.has_zero_point and self._scales_by_amax)

    @property
    def _scales_by_amax(self) -> bool:
        scale = self.scale
        return not (scale is None or scale.history or scale.is_given or scale.is_calibrated)

    @property
    def learnable(self) -> GivenScale | None:
        """Its scale, if that is an array or may get a gradient, and so is no constant."""
        scale = self.scale
        return scale if isinstance(scale, GivenScale) and not scale.is_number else None

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments that differ from the format's defaults."""
        defaults = _defaults(self.format, self.scale) | {"scale": None}
        return {key: value for key in OPTIONS if (value := getattr(self, key)) != defaults[key]}

    def bits_per_element(self, length: int) -> float:
        """With its share of the scales, on vectors of this length."""
        shared = self.scale.bits_per_element(length, self.zero_point_bits) if self.scale else 0
        return self.format.bits + shared

    def __str__(self) -> str:
        name, options = self.format.name, self.options
        if (own := self.learnable) and (own.bits or own.widths is not None):
            name = f"learned{own.bits or ''}"
            options = {k: v for k, v in options.items() if k not in ("scale", "gradient")}
        if callable(self.gradient):
            options["gradient"] = getattr(self.gradient, "__name__", "own gradient")
        if known := _scaled_names().get((self.format, self.scale)):
            name = known
            del options["scale"]
        parts = (
            str(value) if key in (*CHOICES, "scale") else key if value is True else f"{key}={value}"
            for key, value in options.items()
        )
        return "/".join([name, *parts])

    def _arguments(self) -> Arguments:
        options = self.options
        if known := _scaled_names().get((self.format, self.scale)):
            del options["scale"]
        return [known or name_or_format(self.format)], options

    def _shorthand(self) -> object:
        (fmt,), options = self._arguments()
        return self if options else fmt

    def _view(self) -> View:
        facts = {name: getattr(self, name) or None for name in ("format", *OPTIONS)}
        return [properties({"quantizer": self, **facts, "largest": self.format.largest})]


OPTIONS = tuple(field.name for field in fields(Quantizer))[1:]
QuantizerLike = Quantizer | FormatLike


def _own_options(fmt: QuantizerLike) -> dict[str, Any]:
    if hasattr(fmt, "options"):  # a `Quantizer` or a `LearnedFormat`
        return dict(fmt.options)
    row = SCALED.get(fmt.strip().lower()) if isinstance(fmt, str) else None
    return {"scale": Scale(*row[1:])} if row else {}


@functools.cache
def _scaled_names() -> dict[tuple[Format, Scale | None], str]:
    return {(get_format(name), Quantizer(name).scale): name for name in SCALED}


def as_quantizer(fmt: QuantizerLike) -> Quantizer:
    return fmt if isinstance(fmt, Quantizer) else Quantizer(fmt)


FLOAT32 = Quantizer("fp32")


def describe_format(quantizer: Quantizer) -> dict[str, Any]:
    fmt, scale = quantizer.format, quantizer.scale
    in_blocks = scale and scale.block != "tensor"
    facts = {
        "name": str(quantizer) if scale else fmt.name,
        **fmt.layout,
        "bits": quantizer.bits_per_element(2**62) if in_blocks else fmt.bits,
        "scale": scale and str(scale),
        "smallest": fmt.smallest,
        "largest": fmt.largest,
        "digits": (fmt.man_bits + 1) * math.log10(2),
        **fmt.facts,
    }
    if facts["exp_bits"] is not None:
        facts["phi_distance"] = phi_distance(fmt.exp_bits, fmt.man_bits)
        facts["golden_pct"] = golden_pct(fmt.exp_bits, fmt.man_bits)
    return facts
