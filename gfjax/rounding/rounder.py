"""`Rounder`: a quantizer compiled to a choice of kernel and a run-time descriptor."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.rounding import bits as f32
from gfjax.rounding.binding import in_strips, once_if
from gfjax.rounding.bits import INF, SIGN, Int32, to_bits, to_float, unsigned
from gfjax.rounding.blocks import Axes, Blocks, broadcasts
from gfjax.rounding.estimators import Estimator
from gfjax.rounding.grid import Grid, Kernel, grid_of, kernel_of
from gfjax.rounding.kernel import can_saturate_by_magic, round_bits, saturate_by_magic
from gfjax.rounding.learned import grid_for
from gfjax.rounding.lookup import round_to_table
from gfjax.rounding.noise import fold_seed, noise
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale, Scale
from gfjax.rounding.scaling import (
    Ranges,
    Scales,
    Shifted,
    Spread,
    below_centre,
    extent,
    find_scales,
    largest_magnitude,
    ready,
    round_by_powers,
    round_mx,
    spread,
    with_loop_index,
    with_zero_points,
    without_lowest,
)
from gfjax.rounding.searched import best_factors

Tree = TypeVar("Tree")
Ints = np.ndarray | jax.Array  # on the host for as long as they are known while tracing
Measure = Callable[[jax.Array, "Rounder", Axes | None], jax.Array]

# A descriptor holds a Grid, the index of the kernel in force, a delayed amax or a given
# scale, and two seed words.
_CHOICE = len(Grid._fields)
_AMAX = _CHOICE + 1
_SEED = _AMAX + 1
_ZERO = Grid._fields.index("overflow_tail")  # a given zero point: scaled elements have no tail
WORTH_TWO_KERNELS = 2**16  # elements; below it, the second would only cost compile time
_PLACES = np.arange(_SEED + 2)
_FORK = np.array([0] * _SEED + [0x9E3779B9, 0x6A09E667], np.uint32).view(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Expert:
    """One group of a ragged dot. An array has its `rows` first, and then zeros as padding."""

    number: jax.Array
    rows: jax.Array  # one count, or one for each index along all but the last of the axes
    # The array's axes that `rows` has, and then that of the rows. None at all if it has no padding.
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def padding(self, x: jax.Array) -> jax.Array | int:
        """How many elements are no data."""
        if not (self.axes and x.size):
            return 0
        row = x.size // math.prod(x.shape[axis] for axis in self.axes)
        return (x.shape[self.axes[-1]] - self.rows).sum().astype(jnp.float32) * row

    def data(self, x: np.ndarray) -> np.ndarray:
        """On the host: the rows that are no padding."""
        if not self.axes:
            return x
        x = np.moveaxis(x, self.axes, range(len(self.axes)))
        return x[np.arange(x.shape[len(self.axes) - 1]) < np.asarray(self.rows)[..., None]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """A sink's cotangent is what `measure` makes of each array that a rounder is given.

    With a `label` in place of sinks, `measure` is called for its effects, and needs no gradient.
    """

    forward: jax.Array | None  # the sink for values
    backward: jax.Array | None  # the sink for cotangents
    measure: Measure = dataclasses.field(metadata={"static": True})
    label: jax.Array | None = None
    # Whether it is on the right operand of a matmul whose operands have one role.
    is_right: bool = dataclasses.field(default=False, metadata={"static": True})
    expert: Expert | None = None

    @staticmethod
    def choose(taps: Sequence["Tap | None"], index: Int32) -> "Tap | None":
        some = next(filter(None, taps), None)
        if some is None or len(taps) == 1:
            return some
        whole = [tap or jax.tree.map(jnp.zeros_like, some) for tap in taps]
        return jax.tree.map(lambda *sinks: jnp.stack(sinks)[index], *whole)


class Learnable(NamedTuple):
    """The numbers of a rounding that get gradients."""

    scale: jax.Array | np.ndarray
    widths: jax.Array | np.ndarray  # exponent and mantissa bits, along the last axis
    zero: Any  # uintN's zero point, which has none but may be an array too; else None

    @staticmethod
    def choose(rounders: Sequence["Rounder"], index: Int32) -> "Learnable | None":
        if not any(r.learnable for r in rounders):
            return None
        scales, widths, zeros = zip(*(r.learnable or r.constants for r in rounders), strict=True)
        zero = None
        if any(each is not None for each in zeros):
            rows = [np.zeros((), np.float32) if each is None else each for each in zeros]
            zero = choose_row(_of_one_shape(rows), index)
        return Learnable(choose_row(_of_one_shape(scales), index), choose_row(widths, index), zero)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounder:
    """A pytree whose leaf is `descriptor`, so that a format is an argument of compiled code.

    There are several `kernels` only where a traced time or depth chooses between programs.
    """

    descriptor: Any  # int32, as `Ints`
    kernels: tuple[Kernel, ...] = dataclasses.field(metadata={"static": True})
    tap: Tap | None = None
    learnable: Learnable | None = None
    second: "Rounder | None" = None  # with the `second` of a given scale
    experts: Ints | None = None  # [experts, 2]: the bits of each one's scale and zero point

    @staticmethod
    def of(quantizer: Quantizer) -> "Rounder":
        quantizer.refuse_without_data()
        descriptor = np.array([*grid_of(quantizer), 0, 0, 0, 0], np.int32)
        rounder, scale = Rounder(descriptor, (kernel_of(quantizer),)), quantizer.scale
        if not isinstance(scale, GivenScale):
            return rounder
        if scale.second:
            second = Rounder.of(Quantizer(quantizer, scale=scale.second))
            rounder = dataclasses.replace(rounder, second=second)
        if scale.is_learned:
            return dataclasses.replace(rounder, learnable=rounder.constants)
        if not scale.is_constant:
            return rounder.with_numbers(scale.value, scale.widths, quantizer.rounding, scale.zero)
        zero = np.float32(0) if scale.zero is None else scale.zero
        numbers = np.stack(np.broadcast_arrays(scale.value, zero), -1).view(np.int32)
        if scale.by_expert:
            return dataclasses.replace(rounder, experts=numbers)
        return rounder._with_constants(*numbers.tolist())

    def _with_constants(self, scale: Int32, zero: Int32) -> "Rounder":
        rounder = self._set(_AMAX, scale)
        return rounder._set(_ZERO, zero) if any(k.zero_point for k in self.kernels) else rounder

    def as_second(self) -> "Rounder":
        """For a cotangent or a right operand, which may have a scale of its own."""
        if self.second is None:
            return self
        descriptor = jnp.where(_PLACES >= _SEED, self.descriptor, self.second.descriptor)
        return dataclasses.replace(self.second, descriptor=descriptor, tap=self.tap)

    def as_right(self) -> "Rounder":
        """For the right operand of a matmul whose operands have one role. It has other noise."""
        tap = self.tap and dataclasses.replace(self.tap, is_right=True)
        return dataclasses.replace(self.as_second(), tap=tap).fork(3)

    def for_expert(self, expert: Expert, count: int) -> "Rounder":
        """For one of the `count` groups of a ragged dot, with its own scale and noise."""
        own = self
        if self.experts is not None:
            if len(self.experts) != count:
                raise GfjaxError(
                    f"there are scales for {len(self.experts)} experts, and the layer has {count}; "
                    "calibrate the policy on this model"
                )
            own = self._with_constants(*jnp.asarray(self.experts)[expert.number])
        tap = self.tap and dataclasses.replace(self.tap, expert=expert)
        return dataclasses.replace(own, tap=tap, experts=None).fold(expert.number)

    def refuse_experts(self) -> None:
        if self.experts is not None:
            raise GfjaxError("a list of `experts` is for lax.ragged_dot; give one scale here")

    def with_numbers(
        self,
        scale: ArrayLike,
        widths: jax.Array | None,
        rounding: str,
        zero: Any = None,
    ) -> "Rounder":
        """With a given scale, and perhaps widths. A scale that cannot be used becomes NaN."""
        scale = jnp.asarray(scale).astype(jnp.float32)
        scale = scale * jnp.where((scale >= 2.0**-126) & jnp.isfinite(scale), 1, jnp.nan)
        own = self if scale.ndim else self._set(_AMAX, to_bits(scale))
        zero = self.constants.zero if zero is None else jnp.asarray(zero).astype(jnp.float32)
        if zero is not None and not np.ndim(zero):
            own = own._set(_ZERO, to_bits(jnp.asarray(zero)))
        descriptor = own.descriptor
        if widths is not None:
            descriptor = jnp.concatenate([grid_for(widths, rounding), descriptor[_CHOICE:]])
        learnable = Learnable(scale, self.constants.widths if widths is None else widths, zero)
        return dataclasses.replace(self, descriptor=descriptor, learnable=learnable)

    @property
    def constants(self) -> Learnable:
        """What stands for `learnable` beside a rounder that has such numbers."""
        on_host = isinstance(self.descriptor, np.ndarray)
        numbers = self.descriptor.view(np.float32) if on_host else to_float(self.descriptor)
        zero = numbers[..., _ZERO] if any(k.zero_point for k in self.kernels) else None
        return Learnable(numbers[..., _AMAX], np.zeros(2, np.float32), zero)

    @staticmethod
    def choose(rounders: Sequence["Rounder"], index: Int32) -> "Rounder":
        """`rounders[index]`, where the index may be traced."""
        kernels = tuple(dict.fromkeys(kernel for r in rounders for kernel in r.kernels))
        rows = [r._set(_CHOICE, r.pick(kernels.index)).descriptor for r in rounders]
        second = experts = None
        if any(r.second for r in rounders):
            second = Rounder.choose([r.second or without_taps(r) for r in rounders], index)
        if any(r.experts is not None for r in rounders):
            experts = choose_row(_of_one_shape([r._as_experts() for r in rounders]), index)
        tap = Tap.choose([r.tap for r in rounders], index)
        learnable = Learnable.choose(rounders, index)
        if learnable and experts is not None:
            raise GfjaxError(
                "a list of `experts` cannot take turns, by depth or time, with a scale that is an "
                "array or gets a gradient; use one of the two throughout"
            )
        return Rounder(choose_row(rows, index), kernels, tap, learnable, second, experts)

    def _as_experts(self) -> Ints:
        own = self.descriptor[np.array([[_AMAX, _ZERO]])]
        return own if self.experts is None else self.experts

    def _set(self, place: int, value: Int32) -> "Rounder":
        on_host = isinstance(self.descriptor, np.ndarray) and isinstance(value, int)
        descriptor = (np if on_host else jnp).where(place == _PLACES, value, self.descriptor)
        return dataclasses.replace(self, descriptor=descriptor)

    def pick(self, fact: Callable[[Kernel], int]) -> Int32:
        """A fact about the kernel in force: a Python number, unless it depends on the choice."""
        facts = [int(fact(kernel)) for kernel in self.kernels]
        if len(set(facts)) == 1:
            return facts[0]
        return jnp.array(facts, jnp.int32)[self.descriptor[_CHOICE]]

    def switch(self, function: Callable[["Rounder"], Tree]) -> Tree:
        """Calls `function` with this rounder, narrowed to the kernel in force."""
        branches = [functools.partial(function, self.using(kernel)) for kernel in self.kernels]
        return lax.switch(self.descriptor[_CHOICE], branches) if branches[1:] else branches[0]()

    def using(self, kernel: Kernel) -> "Rounder":
        return Rounder(self.descriptor, (kernel,), learnable=self.learnable)

    @property
    def kernel(self) -> Kernel:
        (kernel,) = self.kernels
        return kernel

    @property
    def stochastic(self) -> bool:
        return any(kernel.mode == "stochastic" for kernel in self.kernels)

    @property
    def estimators(self) -> list[Estimator]:
        """Those that change a tangent. With none, it passes straight through."""
        return list(dict.fromkeys(kernel.estimator for kernel in self.kernels if kernel.estimator))

    @property
    def scaled(self) -> bool:
        return any(kernel.scale for kernel in self.kernels)

    @property
    def history(self) -> int:
        """The number of steps that a delayed scale looks back, or 0."""
        return max(k.scale.history or 0 if k.scale else 0 for k in self.kernels)

    @property
    def grid(self) -> Grid:
        return Grid(*(self.descriptor[i] for i in range(_CHOICE)))

    @property
    def seed(self) -> Ints:
        return self.descriptor[_SEED:]

    @property
    def keeps_float32(self) -> bool | jax.Array:
        """Whether every float32 comes through unchanged, unless a scale gets in the way."""
        grid = self.grid
        return (grid.smallest == 1) & (grid.largest == INF - 1) & (grid.overflow_result == INF)

    @property
    def does_nothing(self) -> bool:
        """Whether it is known, while tracing, to leave every float32 alone."""
        plain = self.tap is None and not any(k.scale or k.hadamard for k in self.kernels)
        return plain and isinstance(self.descriptor, np.ndarray) and bool(self.keeps_float32)

    def with_amax(self, amax: jax.Array) -> "Rounder":
        return self._set(_AMAX, to_bits(amax))

    def fork(self, stream: int) -> "Rounder":
        """The same rounding with other noise. Forks add: fork(1).fork(2) is fork(3)."""
        if not self.stochastic:
            return self
        return dataclasses.replace(self, descriptor=self.descriptor + _FORK * np.int32(stream))

    def fold(self, number: ArrayLike) -> "Rounder":
        """Noise unrelated to that of any fork, or of any other number. It may be traced."""
        if not self.stochastic:
            return self
        seeds = to_bits(fold_seed(unsigned(self.descriptor + _FORK), number))
        descriptor = jnp.where(_PLACES >= _SEED, seeds, self.descriptor)
        return dataclasses.replace(self, descriptor=descriptor)

    def apply(self, x: jax.Array, axes: Axes | None = None) -> jax.Array:
        """Rounds float32 or float64 values. It has no derivative: see `primitives.py`."""
        self.refuse_experts()
        if x.dtype == jnp.float64:
            return f32.widen_to_float64(self.apply_to_bits(*f32.split_float64(x), axes))
        return self.apply_to_bits(to_bits(x), None, axes)

    @functools.partial(jax.jit, static_argnums=3)
    def apply_to_bits(
        self, bits: jax.Array, tail: jax.Array | None, axes: Axes | None = None
    ) -> jax.Array:
        """Scale blocks run along the last axis, unless `axes` says otherwise."""

        def run(rounder: Rounder) -> jax.Array:
            if not rounder.scaled:
                return rounder.round_elements(bits, tail)
            return rounder._round_scaled(rounder._narrow(bits, tail), axes)

        return to_float(self.switch(run))

    @jax.jit
    def narrow(self, bits: jax.Array, tail: jax.Array) -> jax.Array:
        """Float32 values that this rounder will round as it would these float64 ones."""
        return to_float(self.switch(lambda rounder: rounder._narrow(bits, tail)))

    def _narrow(self, bits: jax.Array, tail: jax.Array | None) -> jax.Array:
        scale = self.kernel.scale
        if tail is None:
            return bits
        if scale is None and not self.kernel.hadamard:
            return self.round_elements(bits, tail)
        if scale and scale.format is None:  # to odd, which a power of two and the elements undo
            return bits | (tail != 0).astype(jnp.int32)
        return bits + (tail > jnp.uint32(2**31) - unsigned(bits & 1)).astype(jnp.int32)

    def round_elements(self, bits: jax.Array, tail: jax.Array | None = None) -> jax.Array:
        """The kernel alone, with no scale."""
        return round_bits(bits, self.grid, self.kernel, self._noise(bits), tail)

    def _noise(self, bits: jax.Array) -> jax.Array | None:
        return noise(bits.shape, unsigned(self.seed)) if self.stochastic else None

    def scaled_elements(self, bits: jax.Array, each: Spread, by_magic: bool = False) -> jax.Array:
        """The elements divided by their scales and rounded, but not yet multiplied back."""
        scale = self.kernel.scale
        if self.kernel.full_range and scale and scale.format is None:
            bits = without_lowest(bits, self.grid)
        if by_magic:
            elements = saturate_by_magic(each.divide(bits), self.grid, self.kernel)
        elif table := self.kernel.table:  # XLA would store a quotient that two loops share
            twin = each.divide(bits ^ SIGN) ^ SIGN
            elements = round_to_table(each.divide(bits), None, *table, self._noise(bits), twin)
        else:
            elements = self.round_elements(each.divide(bits))
        return each.clip(elements, self.grid) if isinstance(each, Shifted) else elements

    def _with_scales(self, x: jax.Array, each: Spread, by_magic: bool = False) -> jax.Array:
        return to_float(each.multiply(self.scaled_elements(to_bits(x), each, by_magic)))

    @property
    def _may_use_magic(self) -> bool:
        """The grid has the last word."""
        kernel = self.kernel
        return kernel.mode == "nearest" and not (kernel.needs_subnormal_path or kernel.table)

    def _round_scaled(self, bits: jax.Array, axes: Axes | None) -> jax.Array:
        grid, scale = self.grid, self.kernel.scale
        assert scale is not None
        blocks, amax, scales = self.find_scales(bits, axes)

        def exactly(x: jax.Array, scales: Scales = scales) -> jax.Array:
            return self._with_scales(x, spread(scales, blocks))

        def by_magic(x: jax.Array, scales: Scales) -> jax.Array:
            suits = can_saturate_by_magic(grid)
            x = jnp.where(suits, self._with_scales(x, spread(scales, blocks), by_magic=True), x)
            return once_if(~suits, lambda zero, x: exactly(x, with_loop_index(scales, zero)), x)

        def quickly(x: jax.Array) -> jax.Array:
            if self.kernel.magic and not scale.is_searched:
                return round_mx(x, amax, scale, blocks, grid, exactly)
            rounded = by_magic if self._may_use_magic else exactly
            if scale.format:
                return rounded(x, scales)
            is_empty = (amax == 0) & scale.follows_values
            return round_by_powers(x, is_empty, scales, blocks, grid, rounded)

        has_quicker_way = self._may_use_magic or scale.format is None
        if bits.size < WORTH_TWO_KERNELS or not has_quicker_way:
            return to_bits(exactly(to_float(bits)))
        # Other devices have arithmetic to spare, and would wait for the host at each loop.
        return to_bits(lax.platform_dependent(to_float(bits), cpu=quickly, default=exactly))

    def find_scales(
        self, bits: jax.Array, axes: Axes | None, top: jax.Array | None = None
    ) -> tuple[Blocks, jax.Array, Scales]:
        """The blocks, and each one's amax and scale. For a part, `top` is the whole's amax."""
        scale = self.kernel.scale
        assert scale is not None
        blocks = Blocks(bits.shape, scale.block, axes or Axes.of(bits.ndim))
        if scale.follows_values:
            return blocks, *self._scales_from_values(bits, blocks, scale, top)
        given = self.learnable if scale.is_given and self.learnable else self.constants
        amax = to_bits(jnp.asarray(given.scale))
        for name, shape in (("scale", amax.shape), ("zero point", np.shape(given.zero))):
            if not broadcasts(shape, bits.shape):
                raise GfjaxError(
                    f"a {name} of shape {shape} does not broadcast against values of shape "
                    f"{bits.shape}; give it length 1 along the axes that share a scale"
                )
        scales = find_scales(amax, scale, self.grid, self.kernel.full_range)
        if self.kernel.zero_point:
            scales = Shifted(scales, jnp.asarray(given.zero))
        return blocks, amax, scales

    def _scales_from_values(
        self, bits: jax.Array, blocks: Blocks, scale: Scale, top: jax.Array | None
    ) -> tuple[jax.Array, Scales]:
        """With a zero point, the width of a block's range takes the place of its amax."""
        kernel = self.kernel
        if kernel.zero_point:
            ranges = blocks.reduce(extent, bits)
        else:
            ranges = Ranges(blocks.reduce(largest_magnitude, bits))
        if kernel.table and 0 not in kernel.table[0].values:  # so that zeros get the least scale
            ranges = Ranges(jnp.maximum(ranges.amax, 1))
        amax = ranges.amax
        top = amax if top is None else top
        if scale.is_searched:
            top = largest_magnitude(top)
            ranges = ranges.times(self._search(bits, blocks, ranges, top))
        return amax, self._scales_for(ranges, top)

    def _scales_for(self, ranges: Ranges, top: jax.Array) -> Scales:
        assert self.kernel.scale is not None
        scales = find_scales(ranges.amax, self.kernel.scale, self.grid, self.kernel.full_range, top)
        return scales if ranges.below is None else with_zero_points(scales, ranges.below, self.grid)

    def _search(self, bits: jax.Array, blocks: Blocks, ranges: Ranges, top: jax.Array) -> jax.Array:
        """What a searched scale multiplies each block's range by."""
        scale, suits = self.kernel.scale, can_saturate_by_magic(self.grid)
        assert scale is not None

        def search(x: jax.Array, ranges: Ranges, by_magic: bool = False) -> jax.Array:
            def rounded(x: jax.Array, tried: Ranges) -> jax.Array:
                return self._with_scales(x, ready(self._scales_for(tried, top)), by_magic)

            return best_factors(x, ranges, blocks.within, scale, rounded)

        def quickly(x: jax.Array, ranges: Ranges) -> jax.Array:
            def by_strips(by_magic: bool, zero: Int32, out: jax.Array) -> jax.Array:
                def on_strip(_: jax.Array, x: jax.Array, ranges: Ranges) -> jax.Array:
                    return search(x, ranges, by_magic)

                return in_strips(on_strip, out, x, ranges, zero=zero)

            if not self._may_use_magic:
                return by_strips(False, 0, to_float(ranges.amax))
            found = once_if(suits, functools.partial(by_strips, True), to_float(ranges.amax))
            return once_if(~suits, functools.partial(by_strips, False), found)

        x = blocks.split(to_float(bits), fill=np.nan)
        if x.size < WORTH_TWO_KERNELS:
            return search(x, ranges)
        return lax.platform_dependent(x, ranges, cpu=quickly, default=search)

    def scale_down(self, bits: jax.Array, axes: Axes | None) -> jax.Array:
        """The elements as the format meets them: divided by their scales, not yet rounded."""
        if not self.scaled:
            return bits
        blocks, _, scales = self.find_scales(bits, axes)
        return spread(scales, blocks).divide(bits)

    def is_clipped(self, x: jax.Array, axes: Axes | None) -> jax.Array:
        """Where the `clipped` estimator makes the gradient zero."""

        def run(rounder: Rounder) -> jax.Array:
            scale, limit = rounder.kernel.scale, rounder.grid.clip_limit
            if scale is None:
                beyond = rounder.reach(x) > to_float(limit).astype(x.dtype)
            else:
                bits = rounder.scale_down(to_bits(x.astype(jnp.float32)), axes)
                bits = to_bits(rounder.reach(to_float(bits)))
                # A delayed amax, divided by its own scale, may land an ulp or two beyond the limit.
                beyond = bits > limit + (4 if scale.format else 0)
            if rounder.kernel.span:
                beyond |= rounder.is_off_span(x, axes) & (limit < INF)
            return beyond

        return self.switch(run)

    def reach(self, x: jax.Array, scale: ArrayLike = 1.0) -> jax.Array:
        """|x|, to compare with the largest value. `intN_full` has one more step below zero."""
        if not any(kernel.full_range for kernel in self.kernels):
            return jnp.abs(x)
        is_full = self.pick(lambda kernel: kernel.full_range)
        step = jnp.where(is_full, 2 * below_centre(self.grid), 0)
        return jnp.maximum(x, -x - step.astype(x.dtype) * scale)

    def is_off_span(self, x: jax.Array, axes: Axes | None) -> jax.Array:
        """Where a lopsided format saturates, which the magnitude alone does not tell."""
        if self.kernel.span is None:
            return jnp.zeros_like(x, bool)
        low, high = self.kernel.span
        if self.scaled:
            bits = to_bits(x.astype(jnp.float32))
            blocks, _, scales = self.find_scales(bits, axes)
            each = spread(scales, blocks)
            x = to_float(each.divide(bits))
            if isinstance(each, Shifted):
                x += each.zero
                if not isinstance(self.kernel.scale, GivenScale):
                    # The zero point's own rounding moves the range by half a step.
                    return jnp.abs(x - high / 2) > (high + 1) / 2
        return (x < low - abs(low) * 2.0**-21) | (x > high + abs(high) * 2.0**-21)


def _of_one_shape(rows: Sequence[Ints]) -> Sequence[Ints]:
    return jnp.broadcast_arrays(*rows) if len(set(map(np.shape, rows))) > 1 else rows


def choose_row(rows: Sequence[Ints], index: Int32 | Ints) -> Ints:
    """`rows[index]`. It stays a constant where all are the same constant."""
    if isinstance(index, int):
        return rows[index]
    if all(isinstance(row, np.ndarray) for row in rows):
        same = all(np.array_equal(row, rows[0]) for row in rows)
        return rows[0] if same else jnp.asarray(np.stack(rows))[index]
    return rows[0] if len(rows) == 1 else jnp.stack(rows)[index]


def choose_among(
    choices: Sequence[tuple[tuple[Tree, ...], Ints]], index: Int32
) -> tuple[tuple[Tree, ...], Ints]:
    """`choices[index]`, where each is (static options, the index of the one in force)."""
    merged = tuple(dict.fromkeys(option for options, _ in choices for option in options))
    rows = [
        choose_row([np.array(merged.index(option), np.int32) for option in options], choice)
        for options, choice in choices
    ]
    return merged, choose_row(rows, index)


def stack_rows(trees: Sequence[Tree]) -> Tree:
    """Pytrees of one structure as one, whose leaves have a row for each. Constants stay so."""

    def stack(*rows: Ints) -> Ints:
        return (np if all(isinstance(row, np.ndarray) for row in rows) else jnp).stack(rows)

    return jax.tree.map(stack, *trees)


def _is_rounder(node: object) -> bool:
    return isinstance(node, Rounder)


def rounders_in(tree: object) -> list[Rounder]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_rounder) if _is_rounder(leaf)]


def map_rounders(function: Callable[[Rounder], Rounder], tree: Tree) -> Tree:
    return jax.tree.map(lambda x: function(x) if _is_rounder(x) else x, tree, is_leaf=_is_rounder)


def without_taps(tree: Tree) -> Tree:
    return map_rounders(lambda rounder: dataclasses.replace(rounder, tap=None), tree)


def needs_key(tree: object) -> bool:
    return any(rounder.stochastic for rounder in rounders_in(tree))


def with_key(tree: Tree, key: jax.Array | None) -> Tree:
    """Gives each stochastic `Rounder` in a pytree, and each row of a stacked one, its own seed."""
    if not needs_key(tree):
        return tree
    if key is None:
        raise GfjaxError("stochastic rounding needs a key; pass key=jax.random.key(0), say")
    rows = [math.prod(rounder.descriptor.shape[:-1]) for rounder in rounders_in(tree)]
    ends = [0, *itertools.accumulate(rows)]
    seeds = to_bits(jax.random.bits(key, (ends[-1], 2), jnp.uint32))
    places = itertools.pairwise(ends)

    def seeded(rounder: Rounder) -> Rounder:
        start, end = next(places)
        if not rounder.stochastic:
            return rounder
        own = seeds[start:end].reshape(*rounder.descriptor.shape[:-1], 2)
        descriptor = jnp.concatenate([rounder.descriptor[..., :_SEED], own], -1)
        return dataclasses.replace(rounder, descriptor=descriptor)

    return map_rounders(seeded, tree)


def refuse_learned(tree: object, where: str) -> None:
    if any(k.scale and k.scale.is_learned for r in rounders_in(tree) for k in r.kernels):
        raise GfjaxError(
            f"`learned` is for a config of `gfjax run`, and {where} trains nothing; use the "
            "policy.yaml of such a run, or pass a traced scale or a gf.LearnedFormat"
        )


def refuse_stateful(tree: object, where: str) -> None:
    refuse_learned(tree, where)
    refuse_delayed(tree, where)


def refuse_delayed(tree: object, where: str) -> None:
    if any(rounder.history for rounder in rounders_in(tree)):
        raise GfjaxError(
            f"delayed scaling keeps a history, and {where} has no state to keep it in; use "
            "scale='tensor', or gf.nn layers with gf.nn.value_and_grad"
        )
