"""The search for the schedule with the fewest bits within a budget, given ways to score one.

While they are small, the layers' degradations add up, so a solver can share out an allowance for
their sum. The sum only ranks schedules: trials of whole schedules set the allowance, and the winner
must then hold on data that played no part in choosing it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gfjax.analysis.statistics import upper_bound
from gfjax.search import allocation
from gfjax.search.allocation import Choice
from gfjax.search.scans import SensitivityScan
from gfjax.search.schedules import Schedule

_OPTIMISM = 3  # an estimate counts as this many times lower, so that promising formats get measured
_MAX_STEPS_BACK = 6


class Effort(NamedTuple):
    """How many trials a search may spend."""

    fitting: int  # on the allowance
    polishing: int  # on cheaper schedules that the sum just rules out
    frontier: Sequence[float]  # other allowances, as multiples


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
        self._bits = np.array(
            [[float(space.share(layer, q)) for q in space.formats] for layer in space.layers]
        )
        self.tried: dict[Choice, float] = {}
        self.attempts: list[Attempt] = []

    def schedule(self, choice: Choice) -> Schedule:
        return tuple(self.space.formats[column] for column in choice)

    def run(self) -> Attempt:
        """The winner. If its bound is above the budget, nothing met it, and it came closest."""
        for column in range(len(self.space.formats)):
            self._try((column,) * len(self.space.layers))
        allowance = self._fit()
        for factor in self.effort.frontier:
            self._try(allocation.cheapest(self._bits, self.scan.table(), allowance * factor))
        self._polish(allowance)
        self._confirm(allowance)
        for choice in self._single_formats():  # one that looks cheaper gets its chance
            if not self._is_beaten(self.schedule(choice)):
                self._attempt(choice)
        met = [attempt for attempt in self.attempts if attempt.bound <= self.budget]
        return met[-1] if met else min(self.attempts, key=lambda attempt: attempt.bound)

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
        """Whether it has been verified, or one with no more bits has held."""
        bits = self.space.bits
        return any(
            each.schedule == schedule
            or (each.bound <= self.budget and bits(each.schedule) <= bits(schedule))
            for each in self.attempts
        )

    def _try(self, choice: Choice) -> float:
        if choice not in self.tried:
            degradation = self.trial(self.schedule(choice))
            self.tried[choice] = degradation if math.isfinite(degradation) else math.inf
        return self.tried[choice]

    def _cheapest(self, allowance: float) -> Choice:
        """Solves and measures in turn, until the solution rests on no rough estimate."""
        while True:
            guessed, table = np.isnan(self.scan.measured) & self.scan.is_rough, self.scan.table()
            table[guessed] /= _OPTIMISM
            choice = allocation.cheapest(self._bits, table, allowance)
            places = [place for place in enumerate(choice) if guessed[place]]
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
                is_last = allocation.total(self._bits, choice) <= self._bits.min(1).sum()
            else:
                high = allowance
                is_last = choice == allocation.safest(self._bits, self.scan.table())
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
        return sorted(passed, key=lambda c: (self.space.bits(self.schedule(c)), self.tried[c]))

    def _polish(self, allowance: float) -> None:
        """Errors can cancel, so a schedule may pass although its sum says that it should not."""
        for _ in range(self.effort.polishing if self._passed() else 0):
            below = allocation.total(self._bits, self._passed()[0])
            limit = 4 * max(allowance, self.budget)
            table = self.scan.table()
            choice = allocation.next_best(self._bits, table, below, limit, [*self.tried])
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
        cost = functools.partial(allocation.total, self._bits)
        return min(options, key=cost) if options else self._cheapest(0)

    def frontier(self) -> list[tuple[float, float]]:
        """(bits, degradation) of each schedule tried that no cheaper one beat."""
        points: list[tuple[float, float]] = []
        every = sorted((self.space.bits(self.schedule(c)), d) for c, d in self.tried.items())
        for bits, degradation in every:
            if degradation < (points[-1][1] if points else math.inf):
                points.append((bits, degradation))
        return points
