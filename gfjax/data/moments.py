"""Means and variances over the training rows, from a block of rows at a time."""

import math
from collections.abc import Iterable

import numpy as np

from gfjax.data.dataset import StoredMoments


def column_moments(
    blocks: Iterable[tuple[int, np.ndarray]], left_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance. A block comes with its first row, and `left_out` is sorted.

    Sums are of the differences from one row, so that a constant column has a variance of exactly 0.
    """
    origin, count, total, squares = None, 0, np.zeros(()), np.zeros(())
    for first, block in blocks:
        start, end = left_out.searchsorted([first, first + len(block)])
        rows = np.delete(block.reshape(len(block), -1), left_out[start:end] - first, axis=0)
        if len(rows):
            origin = rows[0].astype(np.float64) if origin is None else origin
            differences = rows - origin
            count, total = count + len(rows), total + differences.sum(0)
            squares = squares + np.square(differences, out=differences).sum(0)
    assert origin is not None
    return origin + total / count, np.maximum(squares / count - np.square(total / count), 0)


def stored(mean: np.ndarray, variance: np.ndarray) -> StoredMoments:
    """A column that is constant in float32 is only shifted."""
    std = np.sqrt(variance)
    return {"mean": mean.tolist(), "std": np.where(std < np.finfo("f").tiny, 1, std).tolist()}


def pooled(means: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation of all columns together, to a thousandth of that."""
    std = math.sqrt(means.var() + variances.mean()) or 1
    places = 3 - math.floor(math.log10(std))
    return round(float(means.mean()), places), round(std, places)
