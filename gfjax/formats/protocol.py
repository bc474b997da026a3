"""`NumberFormat`: what gfjax asks of a format, whichever family it belongs to."""

from typing import Protocol

Layout = dict[str, int | str | list[float]]
Facts = dict[str, float | str | None]


class NumberFormat(Protocol):
    """A finite set of float32 values, each with a code. It is immutable and hashable.

    Code outside a family's own file asks these questions, and never tests a format's class.
    """

    @property
    def bits(self) -> int:
        """The width of a code."""

    @property
    def layout(self) -> Layout:
        """All that defines it. Run ids hash this and files store it, so its keys never change."""

    @property
    def facts(self) -> Facts:
        """Its family's columns in `gfjax formats`."""

    @property
    def largest(self) -> float:
        """The largest finite value."""

    @property
    def top(self) -> float:
        """What a float scale takes the largest magnitude to."""

    @property
    def subnormal_limit(self) -> float:
        """Telemetry counts the nonzero magnitudes below this as subnormal."""

    @property
    def needs_scale(self) -> bool:
        """Whether it is of no use unscaled, and so is no format for a scale or an accumulator."""

    @property
    def signed(self) -> bool:
        """Whether it has negative values. Without them it can only store scales."""

    @property
    def twos_complement(self) -> bool:
        """Whether a negative value's code is the two's complement, not a sign and a magnitude."""

    @property
    def full_range(self) -> bool:
        """Whether the negative values go one step further than the positive ones."""

    @property
    def has_zero_point(self) -> bool:
        """Whether a scale that follows from the values comes with a code that stands for zero."""

    @property
    def span(self) -> tuple[float, float] | None:
        """Its lowest and highest values, unless they are as far from zero as each other."""

    def code_fields(self, code: int) -> str:
        """A code's binary digits, with a space between its fields."""
