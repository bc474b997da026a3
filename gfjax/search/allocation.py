"""One format for each layer, as a multiple-choice knapsack, solved by SciPy's MILP.

`prices` and `degradation` are arrays [layer, format], and both add up over the layers.
"""

from collections.abc import Sequence

import numpy as np

Choice = tuple[int, ...]  # each layer's column


def total(table: np.ndarray, choice: Choice) -> float:
    return float(table[np.arange(len(table)), choice].sum())


def safest(prices: np.ndarray, degradation: np.ndarray) -> Choice:
    """Each layer's format with the least degradation, and of equals the cheapest."""
    return tuple(int(np.lexsort(row)[0]) for row in zip(prices, degradation, strict=True))


def cheapest_of_all(prices: np.ndarray, degradation: np.ndarray) -> Choice:
    """Each layer's format with the least price, and of equals the safest."""
    return tuple(int(np.lexsort(row)[0]) for row in zip(degradation, prices, strict=True))


def cheapest(prices: np.ndarray, degradation: np.ndarray, allowance: float) -> Choice:
    """The least price with at most this degradation. Where nothing has so little, the safest."""
    usable = _undominated(prices, degradation) & (degradation <= allowance)
    if not allowance > 0 or not usable.any(1).all():
        return safest(prices, degradation)
    found = _solve(usable, prices / prices.max(), degradation / allowance, 1)
    return safest(prices, degradation) if found is None else found


def next_best(
    prices: np.ndarray,
    degradation: np.ndarray,
    below: float,
    allowance: float,
    tried: Sequence[Choice],
) -> Choice | None:
    """The least degradation at a price under `below`, within the allowance and untried."""
    usable = degradation <= allowance
    if not allowance > 0 or not usable.any(1).all():
        return None
    found = _solve(usable, degradation / allowance, prices / below, 1 - 1e-5, tried)
    return found if found and total(degradation, found) <= allowance else None


def _undominated(prices: np.ndarray, degradation: np.ndarray) -> np.ndarray:
    """Formats with less degradation than any that costs no more. Of twins, the first."""
    order = np.lexsort((degradation, prices))
    ranked = np.take_along_axis(degradation, order, 1)
    shifted = np.pad(ranked[:, :-1], ((0, 0), (1, 0)), constant_values=np.inf)
    best = np.minimum.accumulate(shifted, 1)
    return np.take_along_axis(ranked < best, order.argsort(), 1)


def _solve(
    usable: np.ndarray,
    cost: np.ndarray,
    weight: np.ndarray,
    limit: float,
    tried: Sequence[Choice] = (),
) -> Choice | None:
    from scipy import optimize, sparse  # slow to import

    layers, columns = np.nonzero(usable)
    ones = np.ones(len(layers))
    one_format_each = (sparse.csr_array((ones, (layers, np.arange(len(layers))))), 1, 1)
    within_limit = (weight[usable], -np.inf, limit)
    untried = [(ones * (np.array(old)[layers] == columns), 0, len(usable) - 1) for old in tried]
    rows = [one_format_each, within_limit, *untried]
    found = optimize.milp(
        1e4 * cost[usable],  # so that the solver's absolute tolerance plays no part
        integrality=ones,
        bounds=(0, 1),
        constraints=[optimize.LinearConstraint(*row) for row in rows],
        options={"node_limit": 20_000},  # not a time limit, so that a resumed search repeats itself
    )
    return None if found.x is None else tuple(map(int, columns[found.x > 0.5]))
