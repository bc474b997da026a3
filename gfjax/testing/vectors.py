"""Test vectors for a hardware testbench, with answers from the exact reference."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gfjax.adders.chips import Chip, ChipRow
from gfjax.adders.integer import IntegerAdder
from gfjax.errors import GfjaxError, check_choice, check_count
from gfjax.files import SCHEMA, read_text, to_json, write_file
from gfjax.formats import NumberFormat
from gfjax.policy import Accumulator
from gfjax.rounding.codec import encode
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.testing.data import random_on_grid
from gfjax.testing.reference import decode_exact, has_code, round_exact
from gfjax.testing.sums import dot_exact

MAX_COUNT = 1_000_000
_MANIFEST = "vectors.json"
Groups = dict[str, list[tuple[Any, ...]]]
Factors = tuple[float, float]
Case = tuple[list[float], list[float], float]  # a, b and c


def write_vectors(
    folder: Path,
    op: str,
    quantizer: Quantizer,
    accumulator: Accumulator | None = None,
    *,
    count: int = 1000,
    seed: int = 0,
) -> dict[str, Any]:
    """Writes one `$readmemh` file for each port and a manifest, which it returns."""
    check_choice("operation", op, ("round", "mac", "dot"))
    check_count("count", count, least=0, most=MAX_COUNT)
    check_count("seed", seed, least=0)
    if op == "round" and accumulator is not None:
        raise GfjaxError('`op="round"` has no accumulator; use `op="mac"`, or leave it out')
    if op == "mac" and _takes_chunks(accumulator):
        op = "dot"  # one step of such an adder takes a whole chunk
    _check_quantizers(quantizer, accumulator, op)
    format = quantizer.format
    facts: dict[str, Any] = {}
    result = accumulator.format if accumulator else quantizer
    if op == "round":
        ports = {"input": FLOAT32.format, "expected": format}
        cases = rounding_cases(format, count, seed)
        groups = _answered(cases, lambda x: round_exact(x, result), format)
    else:
        adder = accumulator or Accumulator(quantizer)
        total = adder.format.format
        ports = {"a": format, "b": format, "c": total}
        ports["expected"] = FLOAT32.format if adder.promote else total

        def answer(a: Any, b: Any, c: float) -> float:
            return dot_exact(np.ravel(a), np.ravel(b), adder, formats=format, initial=c)

        if op == "dot":
            adder.scheme(quantizer, quantizer)  # for its refusals
            unit = adder.row_for(quantizer, quantizer) if isinstance(adder, Chip) else adder
            terms, result = adder.promote or unit.chunk, unit.format
            facts = {"terms": terms, "chunk": unit.chunk, "align": unit.align, "total": str(result)}
            cases_of = _integer_cases if isinstance(adder, IntegerAdder) else _float_cases
            cases = cases_of(format, unit, terms, count, seed)
        else:
            cases = _mac_cases(format, total, count, seed)
        groups = _answered(_held(cases, format, total), answer, ports["expected"])
    rows = [row for group in groups.values() for row in group]
    ends = list(itertools.accumulate(map(len, groups.values())))
    manifest = {
        "schema": SCHEMA,
        "op": op,
        "format": str(quantizer),
        "accumulator": accumulator and str(accumulator),
        "rounding": result.rounding,
        "overflow": result.overflow,
        **facts,
        "seed": seed,
        "count": len(rows),
        "files": {
            f"{name}.hex": {"name": f.name, "bits": f.bits, **f.layout} for name, f in ports.items()
        },
        "groups": {
            name: [start, end] for name, start, end in zip(groups, [0, *ends], ends, strict=False)
        },
    }
    _check_folder(folder, manifest)
    write_file(folder / _MANIFEST, to_json(manifest) + "\n")
    for (name, layout), column in zip(ports.items(), zip(*rows, strict=True), strict=True):
        values = np.array(column).ravel()
        if isinstance(accumulator, IntegerAdder) and name in ("c", "expected"):  # no float32
            codes = [int(x / format.smallest**2) % 2**layout.bits for x in values]
        else:
            codes = np.asarray(encode(values, layout)).tolist()
        digits = math.ceil(layout.bits / 4)
        write_file(folder / f"{name}.hex", "".join(f"{code:0{digits}x}\n" for code in codes))
    return manifest


def _takes_chunks(adder: Accumulator | None) -> bool:
    """Whether one step of it takes all of a chunk's terms at once."""
    return bool(adder and (adder.takes_elements or adder.tree or adder.name))


def _answered(
    groups: Mapping[str, Sequence[tuple[Any, ...]]],
    answer: Callable[..., float],
    format: NumberFormat,
) -> Groups:
    """Each case with its answer, unless that is a NaN for which the format has no code."""
    found: Groups = {}
    holds_nan = format.nan_code is not None
    for name, cases in groups.items():
        rows = [(*case, answer(*case)) for case in cases]
        found[name] = [row for row in rows if holds_nan or not math.isnan(row[-1])]
    return found


def _check_quantizers(quantizer: Quantizer, accumulator: Accumulator | None, op: str) -> None:
    parts = (quantizer, accumulator.format, accumulator.product) if accumulator else (quantizer,)
    for part in filter(None, parts):
        if part.rounding == "stochastic":
            raise GfjaxError("stochastic rounding has no one right answer; choose another mode")
        if part.format.has_zero_point:
            raise GfjaxError(
                f"vectors have no zero points; for {part.format}, use "
                "gf.testing.round_exact and gf.encode"
            )
        if part.scale or part.hadamard or part.kahan:
            raise GfjaxError(
                f"vectors hold single numbers; for {part}'s elements, use {part.format}"
            )
    if op == "dot" and not _takes_chunks(accumulator):
        raise GfjaxError(
            '`op="dot"` is one step of an aligned adder, or an integer, exact or tree one; '
            'add one, as in `accumulator="h100"` or '
            "'{format: fp32, chunk: 16, align: 25}'"
        )
    if op == "mac" and accumulator and accumulator.chunk > 1:
        raise GfjaxError("one multiply-accumulate step has no chunk; leave `chunk` out")


def _check_folder(folder: Path, manifest: dict[str, Any]) -> None:
    path = folder / _MANIFEST
    ours = path.exists() and f'"op": "{manifest["op"]}"' in read_text(path)
    for name in (_MANIFEST, *manifest["files"]):
        if (folder / name).exists() and not ours:
            raise GfjaxError(
                f"{folder / name} is not one of gfjax's {manifest['op']} vectors, and would be "
                "overwritten; choose another folder with `out=`"
            )


def _landmarks(format: NumberFormat) -> list[tuple[float, float]]:
    """Pairs of neighbours at both ends of the range and of some binades, odd and even."""
    if table := format.table:
        places = np.searchsorted(table.values, [-np.inf, 0, 2.0**-8, 1, 2, 2.0**8, np.inf])
        gaps = np.unique(np.clip(places[:, None] + np.arange(-3, 3), 0, len(table.values) - 2))
        return [(float(table.values[i]), float(table.values[i + 1])) for i in gaps]
    format = format.as_float
    binade = 2**format.man_bits
    starts = (0, binade, 2 * binade, format.bias * binade, format.largest_code - 1)
    codes = {start + offset for start in starts for offset in (-2, -1, 0, 1, 2)}
    inside = sorted(code for code in codes if format.smallest_code <= code < format.largest_code)
    return [(decode_exact(code, format), decode_exact(code + 1, format)) for code in inside]


def _boundary(format: NumberFormat, low: float, high: float) -> float:
    if table := format.table:
        return table.boundaries[np.searchsorted(table.values, low)]
    return (low + high) / 2


def _last_step(format: NumberFormat) -> float:
    """The gap between the largest values."""
    if table := format.table:
        return float(table.values[-1]) - float(table.values[-2])
    return format.eps * 2.0**format.as_float.max_exponent


def _held(cases: Groups, format: NumberFormat, total: NumberFormat) -> Groups:
    """With each input on its format's grid. A codebook may lack zero, or a value's negative."""

    def on_grid(x: Any, format: NumberFormat) -> Any:
        if not format.table:
            return x
        return [on_grid(y, format) for y in x] if isinstance(x, list) else round_exact(x, format)

    return {
        name: [(on_grid(a, format), on_grid(b, format), on_grid(c, total)) for a, b, c in group]
        for name, group in cases.items()
    }


def _specials(format: NumberFormat) -> list[float]:
    sizes = [0.0, format.smallest, format.largest, math.inf]
    negatives = [-x for x in sizes if x or format.signed_zero]
    return [x for x in (*sizes, *negatives, math.nan) if has_code(x, format)]


def rounding_cases(format: NumberFormat, count: int, seed: int) -> Groups:
    def around(values: Iterable[float]) -> list[tuple[float, ...]]:
        with np.errstate(over="ignore", under="ignore"):
            x = np.array(list(values)).astype(np.float32)
            below, above = np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))
            x = np.stack([below, x, above], 1)
        return [(sign * float(each),) for each in x.ravel() for sign in (1, -1)]

    values = _landmarks(format)
    step = _last_step(format)
    fractions = random_on_grid(count, "fp32", seed=seed + 1).astype(np.float64)
    near = random_on_grid(count, format, scale=None, seed=seed).astype(np.float64)
    with np.errstate(over="ignore", under="ignore"):
        spacing = np.maximum(np.abs(near) * format.eps, format.smallest)
        random = (near + fractions * spacing).astype(np.float32)
    return {
        "ties": around(_boundary(format, low, high) for low, high in values),
        "exact": around(low for low, _ in values),
        "underflow": around(
            [2.0**-149, format.smallest_normal, *(format.smallest * k / 4 for k in range(1, 7))]
        ),
        "overflow": around([*(format.largest + step * k / 2 for k in range(3)), 2.0**127]),
        "specials": [(x,) for x in (0.0, -0.0, math.inf, -math.inf, math.nan)],
        "random": [(float(x),) for x in random],
    }


def _saturating(format: NumberFormat) -> Callable[[float], float]:
    return lambda x: round_exact(x, format, overflow="saturate")


def _mac_cases(format: NumberFormat, total: NumberFormat, count: int, seed: int) -> Groups:
    operand, addend = _saturating(format), _saturating(total)

    def making(product: float, c: float) -> list[tuple[float, ...]]:
        """Operands whose product is this power of two, and just above and below it."""
        a = operand(2.0 ** (math.floor(math.log2(product)) // 2))
        b = product / a if a else 0.0
        return [
            (sign * a + 0.0, operand(b * nudge), addend(side * c))
            for nudge in (1, 1 + format.eps, 1 - format.eps / 2)
            for sign in (1, -1)
            for side in (1, -1)
        ]

    marks = _landmarks(total)
    a, b = (random_on_grid(count + 24, format, scale=None, seed=seed + i).tolist() for i in (0, 1))
    small = (random_on_grid(count + 24, format, scale=4, seed=seed + i).tolist() for i in (2, 3))
    small_and_any = zip(zip(*small, strict=True), zip(a, b, strict=True), strict=True)
    pairs = list(itertools.chain.from_iterable(small_and_any))
    sizes = 2.0 ** (np.arange(count) % 13 - 4)
    factors = (random_on_grid(count, "fp32", seed=seed + 4) * sizes).tolist()
    step = _last_step(total)
    return {
        "ties": [case for low, high in marks for case in making((high - low) / 2, low)],
        "cancellation": [
            (x, y, addend(-x * y * nudge))
            for x, y in pairs[:24]
            for nudge in (1, 1 + total.eps, 1 - total.eps)
        ]
        + [(x, operand(1), addend(-x)) for x, _ in pairs[:8]],
        "underflow": [
            case
            for product in (total.smallest / 4, total.smallest / 2, total.smallest)
            for c in (0.0, total.smallest, total.smallest_normal)
            for case in making(product, c)
        ],
        "overflow": [case for k in (0.25, 0.5, 1) for case in making(step * k, total.largest)]
        + [(format.largest, operand(2), addend(c)) for c in (0.0, -total.largest, total.largest)],
        "specials": list(itertools.product(_specials(format), _specials(format), _specials(total))),
        "random": [
            (x, y, addend(x * y * k)) for (x, y), k in zip(pairs[24:], factors, strict=False)
        ],
    }


def _integer_cases(
    format: NumberFormat, unit: Accumulator | ChipRow, terms: int, count: int, seed: int
) -> Groups:
    """The total counts in steps of the least product."""
    bits = unit.format.format.bits
    half, step = 2 ** (bits - 1), format.smallest**2
    lowest = -format.largest - format.smallest if format.full_range else -format.largest
    ends = itertools.product((lowest, 0.0, format.smallest, format.largest), repeat=2)
    extremes = [([x] * terms, [y] * terms) for x, y in ends]
    shape = (count + 16, terms)
    a, b = (random_on_grid(shape, format, scale=None, seed=seed + i).tolist() for i in (0, 1))
    rows = list(zip(a, b, strict=True))
    starts = np.random.PCG64(seed).random_raw(count).tolist()

    def ending_at(total: int, a: list[float], b: list[float]) -> Case:
        start = total - sum(round(x * y / step) for x, y in zip(a, b, strict=True))
        return a, b, min(max(start, -half), half - 1) * step

    return {
        "cancellation": [ending_at(total, *row) for row in rows[:16] for total in (-1, 0, 1)],
        "overflow": [
            ending_at(end + offset, *row)
            for row in (*rows[:16], *extremes)
            for end in (-half, half - 1)
            for offset in (-1, 0, 1)
        ],
        "carry": [(*row, c * step) for row in extremes for c in (-half, -1, 0, half - 1)],
        "random": [
            (*row, ((start % (2 * half) - half) >> shift) * step)
            for row, start, shift in zip(rows[16:], starts, itertools.cycle(range(bits)))
        ],
    }


def _float_cases(
    format: NumberFormat, unit: Accumulator | ChipRow, terms: int, count: int, seed: int
) -> Groups:
    """A group for each rule of the sum. A case has one promotion's terms, or else one chunk's."""
    total = unit.format.format
    # An adder that cuts nothing has its ties there instead.
    align = round(1 - math.log2(total.eps)) if unit.align is None else unit.align
    operand, addend = _saturating(format), _saturating(total)

    def case(pairs: Iterable[Factors], c: float = 0.0) -> Case:
        filled = itertools.islice(itertools.chain(pairs, itertools.repeat((0.0, 0.0))), terms)
        a, b = zip(*filled, strict=True)
        return list(a), list(b), addend(c)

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
