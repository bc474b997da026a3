"""Operands that bring out each rule of an aligned sum, for `gfjax vectors`."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from gfjax.formats import NumberFormat
from gfjax.policy import Accumulator
from gfjax.testing.data import random_on_grid
from gfjax.testing.reference import has_code, round_exact

Factors = tuple[float, float]
Case = tuple[list[float], list[float], float]  # a, b and c


def aligned_cases(
    format: NumberFormat, unit: Accumulator, count: int, seed: int
) -> dict[str, list[Case]]:
    """By group. Each case has one promotion's terms, or else one chunk's."""
    assert unit.align is not None
    terms, total, align = unit.promote or unit.chunk, unit.format.format, unit.align

    def operand(x: float) -> float:
        return round_exact(x, format, overflow="saturate")

    def case(pairs: Iterable[Factors], c: float = 0.0) -> Case:
        filled = itertools.islice(itertools.chain(pairs, itertools.repeat((0.0, 0.0))), terms)
        a, b = zip(*filled, strict=True)
        return list(a), list(b), round_exact(c, total, overflow="saturate")

    def making(exponent: int, significand: float = 1.0) -> Factors:
        half = exponent // 2
        return operand(significand * 2.0**half), operand(2.0 ** (exponent - half))

    # The leading term lies high enough for products to reach the far end of its window.
    lowest = 2 * (math.frexp(format.smallest)[1] - 1)
    top = min(
        max(0, lowest + align + 4),
        2 * format.as_float.max_exponent,
        total.as_float.max_exponent - 1,
    )
    lead, ones = making(top), 2 - format.eps
    opposite = (-lead[0], lead[1])
    edge = [
        making(top - align + step, sign * significand)
        for step in (1, 0, -1, -2)
        for significand in (1, 1.5)
        for sign in (1, -1)
    ]
    shape = (count + 16, terms)
    near = (random_on_grid(shape, format, scale=4, seed=seed + i).tolist() for i in (0, 1))
    anywhere = (random_on_grid(shape, format, scale=None, seed=seed + i).tolist() for i in (2, 3))
    both = zip(zip(*near, strict=True), zip(*anywhere, strict=True), strict=True)
    rows = [list(zip(a, b, strict=True)) for a, b in itertools.chain.from_iterable(both)]
    halves = [row[: max(terms // 2, 1)] for row in rows[:8]]
    factors = random_on_grid(count, "fp32", seed=seed + 4) * 2.0 ** (np.arange(count) % 13 - 4)
    small = [
        operand(x)
        for x in (format.smallest, -3 * format.smallest, format.smallest_normal - format.smallest)
    ]
    specials = [0.0, operand(-0.0), operand(1), format.largest, -format.largest]
    specials += [x for x in (math.inf, -math.inf, math.nan) if has_code(x, format)]
    addends = [x for x in (0.0, -0.0, total.largest, -math.inf) if has_code(x, total)]
    special_cases = [case([(a, b)]) for a, b in itertools.product(specials, repeat=2)]
    return {
        "cancellation": [
            *(case([*half, *((operand(-a), b) for a, b in half)]) for half in halves),
            *(case([(a, b), (operand(-a), b), *rest]) for (a, b), *rest in rows[:16]),
            *(case(row, -sum(a * b for a, b in row)) for row in rows[:16]),
        ],
        # Where the leading terms cancel, the result shows whether the small one was kept.
        "window": [
            *(case([lead, opposite, term]) for term in edge),
            *(case([opposite, *[term] * terms], 2.0**top) for term in edge),
            *(case([term] * terms, 2.0**top) for term in edge),
        ],
        # A subnormal operand's exponent is larger than its value says, so it cuts its neighbours.
        "subnormals": [
            case([(x, big), *[making(exponent - step, ones)] * terms], c)
            for x in small
            for big in (operand(1), format.largest)
            for exponent in [math.frexp(format.smallest_normal * big)[1] - 1 - align]
            for step in (-1, 0, 1, 2)
            for c in (0.0, total.smallest)
        ],
        "carry": [
            case([(operand(sign * ones), operand(ones))] * many, sign * c)
            for many in sorted({1, 2, unit.chunk // 2 + 1, terms})
            for c in (0.0, 2 - total.eps)
            for sign in (1, -1)
        ],
        "specials": [
            *((a, b, round_exact(c, total)) for a, b, _ in special_cases for c in addends),
            *(case([(x, x), (round_exact(-x, format), x)]) for x in specials),
            *(case([(sign * format.largest, format.largest)] * terms) for sign in (1, -1)),
        ],
        "random": [
            case(row, row[0][0] * row[0][1] * factor)
            for row, factor in zip(rows[16:], factors.tolist(), strict=False)
        ],
    }
