"""`compare`: where and by how much two arrays, or pytrees of arrays, differ."""

import dataclasses
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.probes import sqnr_db
from gfjax.display import Displayed, Rows, View, properties
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.rounding.quantizer import QuantizerLike

MAX_MISMATCHES = 20
NEIGHBOURS = 3  # shown on each side of the worst pair


class Pair(NamedTuple):
    index: tuple[int, ...]  # type: ignore[assignment]
    reference: float
    actual: float
    rel_error: float
    path: str  # of the leaf in a pytree; empty for a lone array

    @property
    def place(self) -> str:
        return f"{self.path}[{', '.join(map(str, self.index))}]"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """What `compare` found. It prints as a short report.

    The manual has its fields, under "Comparing arrays". Besides those, `count` is the number of
    pairs, `mismatch_count` how many are above `threshold`, `first_nan` the first with a NaN, and
    `around_worst` the worst with up to three neighbours on each side.

    >>> result = gf.compare([1.0, 2.0, float("nan")], [1.0, 2.5, 3.0])
    >>> result.count, result.nan_count, result.mismatch_count, result.max_abs_error
    (3, 1, 1, 0.5)
    """

    count: int
    threshold: float
    max_rel_error: float
    mean_rel_error: float
    max_abs_error: float
    sqnr_db: float
    max_ulp: float | None
    worst_index: tuple[int, ...] | None
    worst_path: str | None
    worst_pair: tuple[float, float] | None
    nan_count: int
    first_nan: Pair | None
    mismatch_count: int
    mismatches: list[Pair]
    around_worst: list[Pair]

    def __str__(self) -> str:
        return self._full()

    def _view(self) -> View:
        figures = {
            "pairs": f"{self.count:,}",
            f"above {self.threshold:g}": f"{self.mismatch_count:,}",
            "with a NaN": f"{self.nan_count:,}"
            + (f" (first at {self.first_nan.place})" if self.first_nan else ""),
            "max rel error": f"{self.max_rel_error:.4g}",
            "mean rel error": f"{self.mean_rel_error:.4g}",
            "max abs error": f"{self.max_abs_error:.4g}",
            "SQNR": f"{self.sqnr_db:.2f} dB",
        }
        if self.max_ulp is not None:
            figures["max ulp"] = f"{self.max_ulp:.4g}"
        parts: list[Rows | str] = [properties(figures)]
        if self.max_rel_error > 0:
            parts += ["", "Around the worst pair:", self._dump(self.around_worst)]
        if self.mismatches:
            parts += ["", f"The first above {self.threshold:g}:", self._dump(self.mismatches)]
        return parts

    def _dump(self, pairs: list[Pair]) -> Rows:
        rows = []
        for pair in pairs:
            mark = ">" if (pair.path, pair.index) == (self.worst_path, self.worst_index) else " "
            values = (f"{pair.reference:.9g}", f"{pair.actual:.9g}")
            if values[0] == values[1] and pair.rel_error > 0:  # apart only in float64's digits
                values = (repr(pair.reference), repr(pair.actual))
            rows.append((mark, pair.place, *values, f"{pair.rel_error:.3e}"))
        return Rows(("", "index", "reference", "actual", "rel error"), rows, ())


def compare(
    reference: object,
    actual: object,
    *,
    threshold: float = 0.01,
    format: QuantizerLike | None = None,
) -> Comparison:
    """Compares two arrays, or two pytrees of the same structure, in float64.

    Relative error is |a - b| / max(|a|, |b|), and 0 where a equals b.

    Args:
        reference: The values that are taken to be right: an array, a list of numbers or a pytree.
        actual: The values to judge, with the same structure and shapes.
        threshold: Pairs with a larger relative error are mismatches.
        format: With one, `max_ulp` measures the largest error in steps of its grid.

    >>> result = gf.compare([1.0, 2.0, 4.0], [1.0, 2.0, 5.0], format="e5m2")
    >>> result.max_rel_error, result.worst_index, result.worst_pair, result.max_ulp
    (0.2, (2,), (4.0, 5.0), 1.0)
    """
    if not threshold >= 0:
        raise GfjaxError(f"`threshold=` is a relative error, 0 or more; got {threshold}")
    grid = None if format is None else get_format(format)
    left, right = _leaves(reference), _leaves(actual)
    _check_alike(left, right)
    a = np.concatenate([np.empty(0), *(leaf.ravel() for leaf in left.values())])
    b = np.concatenate([np.empty(0), *(right[path].ravel() for path in left)])
    starts = np.cumsum([0, *(leaf.size for leaf in left.values())])
    has_nan, equal = np.isnan(a) | np.isnan(b), a == b
    valid = np.flatnonzero(~has_nan)
    with np.errstate(all="ignore"):
        absolute = np.where(equal, 0, np.abs(a - b))
        size = np.maximum(np.abs(a), np.abs(b))
        # For an infinite difference take the limit: 1 against a finite value, 2 against -Inf.
        a_unit, b_unit = (np.where(np.isinf(v), np.sign(v), v / size) for v in (a, b))
        relative = np.where(np.isinf(absolute), np.abs(a_unit - b_unit), absolute / size)
        relative[equal] = 0
        steps = None if grid is None else np.where(equal, 0, abs(_place(a, grid) - _place(b, grid)))

    def pair(i: int | np.integer) -> Pair:
        leaf = int(np.searchsorted(starts, i, side="right")) - 1
        path = list(left)[leaf]
        index = tuple(map(int, np.unravel_index(i - starts[leaf], left[path].shape)))
        return Pair(index, float(a[i]), float(b[i]), float(relative[i]), path)

    def largest(errors: np.ndarray) -> float:
        return float(errors[valid].max(initial=0)) if valid.size or not a.size else math.nan

    worst, around = None, []
    if valid.size:
        at = valid[np.argmax(relative[valid])]
        worst = pair(at)
        near = map(pair, range(max(at - NEIGHBOURS, 0), min(at + NEIGHBOURS + 1, a.size)))
        around = [neighbour for neighbour in near if neighbour.path == worst.path]
    above = np.flatnonzero(relative > threshold)
    signal = ~has_nan & ~(equal & np.isinf(a))
    return Comparison(
        count=a.size,
        threshold=threshold,
        max_rel_error=largest(relative),
        mean_rel_error=float(relative[valid].mean()) if valid.size else largest(relative),
        max_abs_error=largest(absolute),
        sqnr_db=sqnr_db(a[signal], b[signal]) if valid.size else math.nan,
        max_ulp=None if steps is None else largest(steps),
        worst_index=worst.index if worst else None,
        worst_path=worst.path if worst else None,
        worst_pair=(worst.reference, worst.actual) if worst else None,
        nan_count=int(has_nan.sum()),
        first_nan=pair(np.argmax(has_nan)) if has_nan.any() else None,
        mismatch_count=above.size,
        mismatches=[pair(i) for i in above[:MAX_MISMATCHES]],
        around_worst=around,
    )


def _place(x: np.ndarray, grid: NumberFormat) -> np.ndarray:
    """Where values lie along the format's grid: the signed code, and a fraction in between."""
    if grid.table:
        return np.interp(x, grid.table.values, np.arange(len(grid.table.values)))
    grid, size = grid.as_float, np.abs(x)
    exponent = np.frexp(np.maximum(size, 2.0**grid.min_exponent))[1] - 1
    significand = np.ldexp(size, grid.man_bits - exponent)
    code = (exponent + grid.bias - 1.0) * 2**grid.man_bits + significand
    steps = np.where(size < grid.smallest, size / grid.smallest, code - grid.smallest_code + 1)
    return np.sign(x) * steps


def _is_numbers(node: object) -> bool:
    """Nested lists of plain numbers are an array, not a tree of scalars."""
    return isinstance(node, list | tuple) and all(
        isinstance(item, numbers.Number) or _is_numbers(item) for item in node
    )


def _leaves(tree: object) -> dict[str, np.ndarray]:
    leaves = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_numbers):
        path, array = jax.tree_util.keystr(keys), np.asarray(leaf)
        if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
            raise TypeError(f"compare needs real numbers, not {array.dtype} {path}".rstrip())
        with np.errstate(invalid="ignore"):
            leaves[path] = array.astype(np.float64)
        if array.dtype.kind in "iu" and np.abs(leaves[path]).max(initial=0) >= 2**53:
            raise GfjaxError("integers from 2^53 on have no exact float64; compare them directly")
    return leaves


def _check_alike(left: dict[str, np.ndarray], right: dict[str, np.ndarray]) -> None:
    for path in (*left, *right):
        if path not in left or path not in right:
            side = "reference" if path in left else "actual"
            raise GfjaxError(f"the structures differ: only {side} has {path or 'a lone array'}")
        if left[path].shape != right[path].shape:
            raise GfjaxError(
                f"the shapes differ: reference{path} is {left[path].shape} and actual{path} is "
                f"{right[path].shape}"
            )
