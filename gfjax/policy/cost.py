"""`bits`: the mean operand width over a model's multiply-adds, scales included."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gfjax.policy.precision import Precision
from gfjax.rounding.quantizer import Quantizer


def role_bits(precision: Precision, role: str, length: int) -> Fraction:
    """Of an element in this role, with its share of the scales along an axis of this length."""
    quantizer = getattr(precision, role) if role else None
    return Fraction(quantizer.bits_per_element(max(length, 1)) if quantizer else 32)


class Work(NamedTuple):
    """`count` products of a [rows, summed] by a [summed, columns] matrix, and the two's roles."""

    count: int  # type: ignore[assignment]
    rows: int
    summed: int
    columns: int
    left: str = "activations"
    right: str = "weights"
    cached: str = ""  # the role in which a KV cache has stored the right operand

    @property
    def multiply_adds(self) -> int:
        return self.count * self.rows * self.summed * self.columns

    @property
    def pairs(self) -> list[frozenset[str]]:
        """The roles that meet in it, and in its two backward products."""
        return list(map(frozenset, itertools.combinations((self.left, self.right, "gradients"), 2)))

    def operand_bits(self, precision: Precision) -> tuple[Fraction, Fraction]:
        """Of an element of each operand in the forward product, a KV cache's format included."""
        left, right = (role_bits(precision, role, self.summed) for role in (self.left, self.right))
        if self.cached and getattr(precision, self.cached):
            head = self.summed if self.cached == "keys" else self.columns
            cache = role_bits(precision, self.cached, head)
            right = min(right, cache) if getattr(precision, self.right) else cache
        return left, right

    def bits(self, precision: Precision, *, training: bool) -> Fraction:
        """Each product has two backward products of its size, which sum over its other axes."""
        left, right = self.operand_bits(precision)
        widths = [left, right]
        sides = [
            (self.left, self.right, self.columns, right),
            (self.right, self.left, self.rows, left),
        ]
        for role, other, length, forward in sides if training else ():
            own = precision.weight_grad if role == "weights" else precision.input_grad
            reused = precision.backward == "reuse" and not (own and getattr(own, other))
            widths.append(role_bits(own or precision, "gradients", length))
            widths.append(forward if reused else role_bits(own or precision, other, length))
        return sum(widths, Fraction()) / len(widths)


Workload = Mapping[str, Sequence[Work]]  # by layer


def multiply_adds(workload: Workload) -> int:
    return sum(work.multiply_adds for works in workload.values() for work in works)


def mean_bits(
    workload: Workload,
    layers: Mapping[str, Sequence[Precision]],
    durations: Sequence[float],
    *,
    training: bool,
) -> float:
    """For layers that have each of their precisions for that long. With no matmul, 32."""
    total = weight = Fraction()
    for path, works in workload.items():
        for precision, duration in zip(layers[path], durations, strict=True):
            for work in works:
                share = work.multiply_adds * Fraction(duration)
                total += share * work.bits(precision, training=training)
                weight += share
    return float(total / weight) if weight else 32.0


def stored_bytes(size: int, across: int, along: int, quantizer: Quantizer | None) -> int:
    """Of `size` elements in matrices [across, along], with their scales."""
    if quantizer is None or not size:
        return 4 * size
    bits, scale = size * quantizer.format.bits, quantizer.scale
    if scale:
        block = {"tensor": (), "channel": (along,)}.get(scale.block, scale.block)  # type: ignore[arg-type]
        height, length = (1, 1, *block)[-2:]
        each = math.ceil(across / height) * math.ceil(along / length)
        count = math.ceil(size * each / (across * along)) if block else 1
        each_scale = (scale.format.bits if scale.format else 8) + quantizer.zero_point_bits
        bits += count * each_scale + (32 if scale.two_level else 0)
    return math.ceil(bits / 8)
