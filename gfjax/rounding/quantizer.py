"""`Quantizer`: a format, and how values are scaled and rounded to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from numpy.typing import ArrayLike

from gfjax.display import Arguments, Setting, View, properties
from gfjax.errors import GfjaxError, check_choice, check_count
from gfjax.formats import FormatLike, NumberFormat, get_format
from gfjax.formats.catalogue import SCALED, get_total_format, name_or_format
from gfjax.rounding.scale import GivenScale, Scale, ScaleLike, as_scale, is_traced

Slope = Callable[[Any, Any], Any]  # dq/dx, of x and q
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
    "overflow": ("nonfinite", "saturate", "wrap"),
    "gradient": ("straight_through", "clipped"),
}


def _can_overflow(format: NumberFormat) -> bool:
    return not format.table and (format.inf_code is not None or format.nan_code is not None)


def _defaults(format: NumberFormat, scale: Scale | None) -> dict[str, object]:
    overflow = "nonfinite" if _can_overflow(format) and scale is None else "saturate"
    modes = {"rounding": f"nearest_{format.ties}", "overflow": overflow}
    extras = {"scale": scale, "random_bits": None, "hadamard": None, "kahan": False}
    return {**modes, "gradient": "straight_through", **extras}


@dataclass(frozen=True, init=False, repr=False)
class Quantizer(Setting):
    """A format with its rounding options. It is accepted wherever a format is.

    Args:
        format: A name, a `Format`, or another `Quantizer` whose options are the defaults.
        rounding: `nearest_even`, `nearest_away`, `toward_zero`, `up`, `down`, `odd`, `stochastic`,
            or `gptq` for `gf.quantize_model`. By default to nearest, with the format's own ties.
        overflow: `nonfinite` follows IEEE 754, with NaN where the format has no Inf, and is the
            default if the format has either and no scale. `saturate` gives the largest value.
            `wrap` is for an integer accumulator.
        gradient: The gradient estimator. `straight_through` takes dq/dx to be 1, and `clipped`
            makes it 0 beyond the largest value. A function of x and the rounded q gives your own.
        scale: `tensor`, `channel`, `delayed`, `calibrated` or a `Scale`; or s itself, as a number
            or an array that broadcasts against the values. That may be traced, and gets a gradient.
        random_bits: Stochastic rounding first rounds the discarded fraction to this many bits.
        hadamard: A power of two. A matmul whose operands both have it first rotates them by a
            random Hadamard transform, in runs of this many elements along the summed axis.
            `quantize` rotates, rounds and rotates back.
        kahan: For stored parameters: what each update loses is kept, in the same format, and
            added to the next.
        zero: For `uintN` under a given scale: the code that stands for 0, or an array of them.

    >>> q = gf.Quantizer("e4m3", overflow="saturate")
    >>> print(q, gf.quantize(1000.0, q))
    e4m3/saturate 448.0
    >>> print(gf.Quantizer("e4m3", scale="tensor"), gf.Quantizer("MXFP4", rounding="stochastic"))
    e4m3/tensor mxfp4/stochastic
    """

    format: NumberFormat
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
        zero: ArrayLike | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in OPTIONS}
        fmt, inherited = get_total_format(format), _own_options(format)
        given["scale"] = None if scale is None else as_scale(scale)
        if rounding not in (None, "stochastic"):
            inherited.pop("random_bits", None)
        options = inherited | {name: value for name, value in given.items() if value is not None}
        if zero is not None:
            options["scale"] = _with_zero(options.get("scale"), zero)
        vars(self).update(_defaults(fmt, options.get("scale")) | options, format=fmt)
        self._check()

    def _check(self) -> None:
        format = self.format
        if not format.signed:
            raise GfjaxError(
                f"{format} has no sign, so it can only store scales, as in "
                f"gf.Scale(block=16, format='{format}')"
            )
        for name, choices in CHOICES.items():
            if not (name == "gradient" and callable(self.gradient)):
                check_choice(f"{name} mode", getattr(self, name), choices)
        if self.overflow == "nonfinite" and not _can_overflow(format):
            why = "never overflows" if format.table else "has no code for Inf or NaN"
            raise GfjaxError(
                f"{format} {why}, so overflow='nonfinite' has no meaning; use overflow='saturate'"
            )
        if self.scale or not format.twos_complement:
            self._refuse_totals()
        if self.random_bits is not None:
            vars(self)["random_bits"] = check_count("random_bits", self.random_bits, most=24)
            if self.rounding != "stochastic":
                raise GfjaxError("random_bits has no meaning unless rounding is 'stochastic'")
            if format.table:
                raise GfjaxError(f"{format} discards no fraction of bits; leave `random_bits` out")
        if self.scale and self.scale.is_searched and self.rounding == "stochastic":
            raise GfjaxError(
                "a searched scale would suit the noise of stochastic rounding, and so bias it; "
                "leave out rule='mse', or round to nearest"
            )
        if format.has_zero_point and self.scale and self.scale.history:
            raise GfjaxError(f"a history of amax gives {format} no zero point; use scale='tensor'")
        if isinstance(self.scale, GivenScale):
            _check_zero(format, self.scale)
        if self.hadamard is not None:
            size = vars(self)["hadamard"] = check_count("hadamard", self.hadamard, most=4096)
            if size < 2 or size & (size - 1):
                raise GfjaxError(f"hadamard must be a power of two, such as 16; got {size}")
            if not self.straight_through or (self.scale and not self.scale.follows_values):
                raise GfjaxError(
                    "hadamard mixes elements, so a gradient estimator or a delayed or given scale "
                    "would watch other values than are rounded; leave one of them out"
                )
            if self.rounding == "gptq":
                raise GfjaxError("GPTQ does not round rotated weights; leave `hadamard` out")
        if not isinstance(self.kahan, bool):
            raise GfjaxError(f"kahan must be true or false; got {self.kahan!r}")
        if self.scale and self.scale.format is None and not 2.0**-95 <= format.smallest <= 2.0**95:
            raise GfjaxError(
                f"an e8m0 scale would take {format.name} beyond float32's range; "
                "use elements with at most 7 exponent bits"
            )

    def with_right(self, right: "Quantizer") -> "Quantizer":
        """With the other's given scale for a matmul's right operand."""
        assert isinstance(self.scale, GivenScale)
        return Quantizer(self, scale=self.scale.replace(right=right.scale))

    def _refuse_totals(self) -> None:
        self.format.check_values()
        if self.overflow == "wrap":
            raise GfjaxError(
                "only an integer `accumulator` wraps, such as int16 with no scale; for "
                f"{self.format} here, use overflow='saturate'"
            )

    def refuse_without_data(self) -> None:
        """For whatever would round with it as it is."""
        self._refuse_totals()
        needs = "use gf.quantize_model first, or `gfjax eval` or `export` with `calibration=`"
        if self.rounding == "gptq":
            raise GfjaxError(f"GPTQ needs a layer's inputs, and here there are none; {needs}")
        if self.scale and self.scale.is_calibrated:
            raise GfjaxError(
                f"a calibrated scale needs data, and here there is none; {needs}, or pass the "
                "policy through gf.calibrate"
            )

    @property
    def straight_through(self) -> bool:
        """Whether the gradient estimator leaves every tangent as it is."""
        return self.gradient == "straight_through"

    @property
    def covers_amax(self) -> bool:
        """Whether its scale takes the elements' own amax to the largest value, up to rounding."""
        scale = self.scale
        is_lopsided = self.format.span and not self.format.has_zero_point
        if not (scale and scale.format and scale.follows_values):
            return False
        return not (scale.is_searched or is_lopsided)

    @property
    def zero_point_bits(self) -> int:
        """Of the zero point beside each scale, or 0 if there is none."""
        return self.format.bits if self.format.has_zero_point and self.scale else 0

    @property
    def zero(self) -> Any:
        """A given scale's zero point. None stands for the code 0."""
        return self.scale.zero if isinstance(self.scale, GivenScale) else None

    @property
    def learnable(self) -> GivenScale | None:
        """Its scale, if that is an array or may get a gradient, and so is no constant."""
        scale = self.scale
        return scale if isinstance(scale, GivenScale) and not scale.is_constant else None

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
        elif self.zero is not None and not options["scale"].has_parts:
            zero = self.zero if is_traced(self.zero) else self.zero.astype(int).tolist()
            options |= {"scale": options["scale"].replace(zero=None), "zero": zero}
        return [known or name_or_format(self.format)], options

    def _shorthand(self) -> object:
        (format,), options = self._arguments()
        return self if options else format

    def _view(self) -> View:
        facts = {name: getattr(self, name) or None for name in ("format", *OPTIONS)}
        return [properties({"quantizer": self, **facts, "largest": self.format.largest})]


OPTIONS = tuple(field.name for field in fields(Quantizer))[1:]
QuantizerLike = Quantizer | FormatLike


def _with_zero(scale: Scale | None, zero: ArrayLike) -> GivenScale:
    if not isinstance(scale, GivenScale):
        raise GfjaxError(
            "`zero` goes with a given scale, as in scale=0.1, zero=128; any other scale finds its "
            "own zero point"
        )
    return scale.replace(zero=zero)


def _check_zero(format: NumberFormat, scale: GivenScale) -> None:
    if scale.right:
        _check_zero(format, scale.right)
    if scale.zero is None:
        return
    if not format.has_zero_point:
        raise GfjaxError(f"{format} has no zero point; use an unsigned format, such as uint8")
    if not is_traced(scale.zero) and scale.zero.max() > format.largest:
        raise GfjaxError(
            f"a zero point of {format} is a code from 0 to {format.largest:.0f}; "
            f"got {scale.zero.max():.0f}"
        )


def _own_options(format: QuantizerLike) -> dict[str, Any]:
    if hasattr(format, "options"):  # a `Quantizer` or a `LearnedFormat`
        return dict(format.options)
    row = SCALED.get(format.strip().lower()) if isinstance(format, str) else None
    return {"scale": Scale(*row[1:])} if row else {}


@functools.cache
def _scaled_names() -> dict[tuple[NumberFormat, Scale | None], str]:
    return {(get_format(name), Quantizer(name).scale): name for name in SCALED}


def to_nearest(quantizer: Quantizer) -> Quantizer:
    return Quantizer(quantizer, rounding=f"nearest_{quantizer.format.ties}")


def as_quantizer(format: QuantizerLike) -> Quantizer:
    return format if isinstance(format, Quantizer) else Quantizer(format)


FLOAT32 = Quantizer("fp32")
