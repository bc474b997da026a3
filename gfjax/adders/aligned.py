"""The adder that lines a chunk's terms up with the largest, as a tensor core does."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from gfjax.adders.accumulator import Accumulator, Settings
from gfjax.adders.aligned_sums import MAX_ALIGN, Alignment, Operand, aligned_sum, float32_sum
from gfjax.adders.scheme import Factor, Progress, Registers, Scheme, block_length, ends_run, is_mx
from gfjax.errors import GfjaxError
from gfjax.rounding.grid import kernel_of
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import Scale

MAX_CHUNK = 4096


class Aligned(Accumulator):
    """The terms are cut at `align` bits below the largest exponent, and added exactly."""

    takes_elements = True

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return settings["align"] is not None

    def check(self) -> None:
        super().check()
        if stray := [name for name in self.options if name in ("inner", "product")]:
            raise GfjaxError(
                f"an aligned sum takes exact products and adds them exactly, so it has no "
                f"`{stray[0]}`; leave that out, or `align`"
            )
        for name, most in (("align", MAX_ALIGN), ("chunk", MAX_CHUNK)):
            if (value := getattr(self, name)) > most:
                raise GfjaxError(
                    f"an aligned sum with {name}={value} is wider than gfjax computes "
                    f"exactly; the nearest is {name}={most}"
                )
        check_promote(self.promote, self.chunk)

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        assert self.align is not None
        operands = Operand.of(left), Operand.of(right)
        how = Alignment(self.chunk, self.align, self.promote, kernel_of(self.format), operands)
        check_blocks(how, [q for q in (left, right) if not is_mx(q.scale)])
        return AlignedScheme(how)


def check_promote(promote: int | None, chunk: int) -> None:
    if promote and promote % chunk:
        nearest = max(round(promote / chunk), 1) * chunk
        raise GfjaxError(
            f"promote={promote} would cut a chunk of {chunk} terms in two; "
            f"the nearest that fits is promote={nearest}"
        )


def check_blocks(
    how: Alignment, operands: list[Quantizer], chip: str | None = None, other_fix: str = ""
) -> None:
    """These operands' scales multiply the total, so must stay the same between two promotions."""
    lengths = {str(q): length for q in operands if (length := block_length(q.scale))}
    common = math.gcd(*lengths.values())
    if not lengths or (how.promote and common % how.promote == 0):
        return
    if fitting := [n for n in range(how.chunk, common + 1, how.chunk) if common % n == 0]:
        nearest = min(fitting, key=lambda n: abs(n - (how.promote or common)))
        fix = f"use promote={nearest}{other_fix}"
    elif chip:
        fix = f"use blocks of a multiple of {how.chunk}, which is the chunk of {chip}"
    else:
        fix = f"use chunk={math.gcd(common, how.chunk)} and promote={common}"
    raise GfjaxError(
        f"the block scales of {' and '.join(lengths)} can only multiply the total as it is "
        f"promoted, so `promote` must divide the block of {common}; {fix}"
    )


@dataclass(frozen=True)
class AlignedScheme(Scheme):
    how: Alignment
    total: Quantizer | None = None  # a chip's. Any other is run-time data.

    def __post_init__(self) -> None:
        vars(self)["chunk"] = self.how.chunk

    @property
    def scales(self) -> tuple[Scale | None, ...]:
        return tuple(operand.scale for operand in self.how.operands)

    def dot(self, a: Factor, b: Factor, registers: Registers, initial: Array | None) -> Array:
        rounder = Rounder.of(self.total) if self.total else registers.total
        return aligned_sum(a, b, self.how, rounder, initial)

    def add_term(
        self, so_far: Progress, term: Array, place: Array, registers: Registers
    ) -> tuple[Progress, Array]:
        if not self.how.promote:
            return super().add_term(so_far, term, place, registers)
        unpromoted = replace(self, how=self.how._replace(promote=None))
        (total, chunk, promoted), part = unpromoted.add_term(so_far, term, place, registers)
        result, moves = float32_sum(promoted, part), ends_run(place, self.how.promote)
        total, promoted = jnp.where(moves, 0, total), jnp.where(moves, result, promoted)
        return Progress(total, chunk, promoted), result
