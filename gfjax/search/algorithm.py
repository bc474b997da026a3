"""The search for the cheapest schedule within a budget, given ways to score one.

While they are small, the layers' degradations add up, so a solver can share out an allowance for
their sum. The sum only ranks schedules: trials of whole schedules set the allowance, and the winner
must then hold on data that played no part in choosing it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gfjax.analysis.statistics import upper_bound
from gfjax.search import allocation
from gfjax.search.allocation import Choice
from gfjax.search.scans import SensitivityScan
from gfjax.search.schedules import Schedule

_OPTIMISM = 3  # an estimate counts as this many times lower, so that promising formats get measured
_MAX_STEPS_BACK = 6
Solution = TypeVar("Solution", Choice, Choice | None)


class Effort(NamedTuple):
    """How many trials a search may spend."""

    fitting: int  # on the allowance
    polishing: int  # on cheaper schedules that the sum just rules out
    frontier: Sequence[float]  # other allowances, as multiples

    def steps(self, formats: int) -> int:
        """The trials that it allows, with one for each single format, and a verification."""
        return formats + self.fitting + self.polishing + len(self.frontier) + 1


class Attempt(NamedTuple):
    """A schedule that has been verified on held-out data."""

    schedule: Schedule
    values: Sequence[float]  # on each unseen window, seed or input
    bound: float  # on their mean. A search's bounds hold together, with 95% confidence.


@dataclasses.dataclass
class Search:
    scan: SensitivityScan
    budget: float
    effort: Effort
    trial: Callable[[Schedule], float]  # in the budget's units
    verify: Callable[[Schedule], Sequence[float]]

    def __post_init__(self) -> None:
        space = self.space = self.scan.space
        self._prices = np.array(
            [[float(space.share(layer, q)) for q in space.formats] for layer in space.layers]
        )
        self.tried: dict[Choice, float] = {}
        self.attempts: list[Attempt] = []

    def schedule(self, choice: Choice) -> Schedule:
        return tuple(self.space.formats[column] for column in choice)

    def holds(self, attempt: Attempt) -> bool:
        return attempt.bound <= self.budget

    def run(self) -> Attempt:
        """The winner. If its bound is above the budget, nothing met it, and it came closest."""
        self._try_single_formats()
        allowance = self._fit()
        self._try_frontier(allowance)
        self._polish(allowance)
        self._confirm(allowance)
        for choice in self._single_formats():  # one that looks cheaper gets its chance
            if not self._is_beaten(self.schedule(choice)):
                self._attempt(choice)
        met = list(filter(self.holds, self.attempts))
        return met[-1] if met else min(self.attempts, key=lambda attempt: attempt.bound)

    def _try_single_formats(self) -> None:
        for column in range(len(self.space.formats)):
            self._try((column,) * len(self.space.layers))

    def _try_frontier(self, allowance: float) -> None:
        for factor in self.effort.frontier if math.isfinite(allowance) else ():
            self._try(allocation.cheapest(self._prices, self.scan.table(), allowance * factor))

    def _attempt(self, choice: Choice) -> float:
        self._try(choice)
        values = self.verify(self.schedule(choice))
        bound = upper_bound(values, len(self.attempts), self._most_attempts())
        self.attempts.append(Attempt(self.schedule(choice), values, bound))
        return bound

    def _most_attempts(self) -> int:
        """The first, each step back and each single format that passed, as known beforehand."""
        return 1 + _MAX_STEPS_BACK + len(self._single_formats())

    def _single_formats(self) -> list[Choice]:
        return [choice for choice in self._passed() if len(set(choice)) == 1]

    def _is_beaten(self, schedule: Schedule) -> bool:
        """Whether it has been verified, or one that costs no more has held."""
        price = self.space.price
        return any(
            each.schedule == schedule
            or (self.holds(each) and price(each.schedule) <= price(schedule))
            for each in self.attempts
        )

    def _try(self, choice: Choice) -> float:
        if choice not in self.tried:
            degradation = self.trial(self.schedule(choice))
            self.tried[choice] = degradation if math.isfinite(degradation) else math.inf
        return self.tried[choice]

    def _cheapest(self, allowance: float) -> Choice:
        return self._on_measurements(
            functools.partial(allocation.cheapest, self._prices, allowance=allowance)
        )

    def _on_measurements(self, solve: Callable[[np.ndarray], Solution]) -> Solution:
        """Solves and measures in turn, until the solution rests on no rough estimate."""
        while True:
            guessed, table = np.isnan(self.scan.measured) & self.scan.is_rough, self.scan.table()
            table[guessed] /= _OPTIMISM
            choice = solve(table)
            places = [place for place in enumerate(choice or ()) if guessed[place]]
            if not places:
                return choice
            for place in places:
                self.scan.measure(*place)

    def _fit(self) -> float:
        """Nearly the largest allowance whose schedule passes its trial."""
        low, high, allowance, before = 0.0, math.inf, self.budget, len(self.tried)
        for _ in range(60):
            choice = self._cheapest(allowance)
            degradation = self._try(choice)
            if degradation <= self.budget:
                low = allowance
                is_last = allocation.total(self._prices, choice) <= self._prices.min(1).sum()
            else:
                high = allowance
                is_last = choice == allocation.safest(self._prices, self.scan.table())
            if is_last or high < 1.05 * low or len(self.tried) - before >= self.effort.fitting:
                break
            if low and high < math.inf:
                allowance = math.sqrt(low * high)
            elif low:
                allowance *= min(max(self.budget / degradation, 1.2), 8) if degradation > 0 else 8
            else:
                allowance *= min(max(self.budget / degradation, 1 / 8), 0.9)
        return low or allowance

    def _passed(self) -> list[Choice]:
        """The cheapest first."""
        passed = [choice for choice in self.tried if self.tried[choice] <= self.budget]
        return sorted(passed, key=lambda c: (self.space.price(self.schedule(c)), self.tried[c]))

    def _polish(self, allowance: float) -> None:
        """Errors can cancel, so a schedule may pass although its sum says that it should not."""
        for _ in range(self.effort.polishing if self._passed() else 0):
            below = allocation.total(self._prices, self._passed()[0])
            limit = 4 * max(allowance, self.budget)
            table = self.scan.table()
            choice = allocation.next_best(self._prices, table, below, limit, [*self.tried])
            if choice is None:
                return
            self._try(choice)

    def _confirm(self, allowance: float) -> None:
        """Verifies the cheapest that passed, and steps back to safer ones while they miss."""
        missed: list[Choice] = []
        choice = next(iter(self._passed()), None) or self._cheapest(0)
        while choice not in missed and len(missed) <= _MAX_STEPS_BACK:
            if self._attempt(choice) <= self.budget:
                return
            missed.append(choice)
            # The step must be long enough for a later look, which is stricter than the first.
            bound = upper_bound(self.attempts[-1].values, 1, self._most_attempts())
            step = max(self.budget / bound, 1 / 8) * 0.95 ** len(missed) ** 2
            allowance = min(allowance, allocation.total(self.scan.table(), choice)) * step
            choice = self._step_back(missed, step, allowance)

    def _step_back(self, missed: list[Choice], step: float, allowance: float) -> Choice:
        """The allowance's schedule, or a cheaper one whose trial was safer by the same step."""
        if len(missed) >= _MAX_STEPS_BACK:
            return self._cheapest(0)
        limit = self.tried[missed[-1]] * step
        safer = [choice for choice in self._passed() if 0 < self.tried[choice] <= limit]
        options = [choice for choice in (self._cheapest(allowance), *safer) if choice not in missed]
        cost = functools.partial(allocation.total, self._prices)
        return min(options, key=cost) if options else self._cheapest(0)

    def frontier(self) -> list[tuple[Schedule, float]]:
        """Each schedule tried that no cheaper one beat, with its degradation."""
        points: list[tuple[Schedule, float]] = []
        every = [(self.schedule(choice), found) for choice, found in self.tried.items()]
        for schedule, found in sorted(every, key=lambda x: (self.space.price(x[0]), x[1])):
            if found < (points[-1][1] if points else math.inf):
                points.append((schedule, found))
        return points
