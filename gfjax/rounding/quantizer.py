"""`Quantizer`: a format together with the way values are rounded to it."""

from dataclasses import dataclass, field
from typing import Any

from gfjax.errors import GfjaxError, check_choice
from gfjax.formats import Format, FormatLike, get_format

CHOICES = {
    "rounding": ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic"),
    "overflow": ("nonfinite", "saturate"),
    "gradient": ("straight_through", "clipped"),
}


def _defaults(fmt: Format) -> dict[str, str]:
    can_overflow = fmt.inf_code is not None or fmt.nan_code is not None
    return {
        "rounding": f"nearest_{fmt.ties}",
        "overflow": "nonfinite" if can_overflow else "saturate",
        "gradient": "straight_through",
    }


@dataclass(frozen=True, init=False)
class Quantizer:
    """A format with its rounding options. It is accepted wherever a format is.

    Args:
        format: A name, a `Format`, or another `Quantizer` whose options are the defaults.
        rounding: `nearest_even`, `nearest_away`, `toward_zero`, `up`, `down`, `odd` or
            `stochastic`. By default to nearest, with the format's own ties.
        overflow: `nonfinite` follows IEEE 754, with NaN where the format has no Inf, and is the
            default if the format has either. `saturate` gives the largest value.
        gradient: `straight_through`, or `clipped` for zero beyond the largest value.

    >>> q = gf.Quantizer("e4m3", overflow="saturate")
    >>> print(q, gf.quantize(1000.0, q))
    e4m3/saturate 448.0
    """

    format: Format
    rounding: str = field(kw_only=True)
    overflow: str = field(kw_only=True)
    gradient: str = field(kw_only=True)

    def __init__(
        self,
        format: "QuantizerLike",
        *,
        rounding: str | None = None,
        overflow: str | None = None,
        gradient: str | None = None,
    ) -> None:
        fmt = get_format(format)
        given = {"rounding": rounding, "overflow": overflow, "gradient": gradient}
        options = format.options if isinstance(format, Quantizer) else _defaults(fmt)
        options |= {name: value for name, value in given.items() if value is not None}
        for name, choices in CHOICES.items():
            check_choice(f"{name} mode", options[name], choices)
        if options["overflow"] == "nonfinite" and _defaults(fmt)["overflow"] == "saturate":
            raise GfjaxError(
                f"{fmt.name} has no code for Inf or NaN, so overflow='nonfinite' has no meaning; "
                "use overflow='saturate'"
            )
        vars(self).update(format=fmt, **options)

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {name: getattr(self, name) for name in CHOICES}

    def __str__(self) -> str:
        defaults = _defaults(self.format)
        unusual = [value for name, value in self.options.items() if value != defaults[name]]
        return "/".join([self.format.name, *unusual])


QuantizerLike = Quantizer | FormatLike


def as_quantizer(fmt: QuantizerLike) -> Quantizer:
    return fmt if isinstance(fmt, Quantizer) else Quantizer(fmt)


FLOAT32 = Quantizer("fp32")
