"""The opposite search: the least degradation within a cost."""

import functools

import numpy as np

from gfjax.analysis.statistics import upper_bound
from gfjax.search import allocation
from gfjax.search.algorithm import Attempt, Search
from gfjax.search.allocation import Choice


class SearchWithinSize(Search):
    """Its budget is a cost. Trials choose the winner, and unseen data then measures it, once."""

    def holds(self, attempt: Attempt) -> bool:
        return self.space.price(attempt.schedule) <= self.budget

    def run(self) -> Attempt:
        """The winner. Where nothing fits, the smallest."""
        self._try_single_formats()
        smallest = allocation.cheapest_of_all(self._prices, self.scan.table())
        self._try(smallest)
        room = self.budget - self.space.price(self.schedule(smallest))
        winner = smallest
        if room >= 0:
            self._improve(allocation.total(self._prices, smallest) + room)
            self._try_frontier(allocation.total(self.scan.table(), self._best()))
            winner = self._best()
        values = self.verify(self.schedule(winner))
        self.attempts.append(Attempt(self.schedule(winner), values, upper_bound(values)))
        return self.attempts[0]

    def _best(self) -> Choice:
        """Of those tried that fit. Of equals, the smallest."""
        prices = {choice: self.space.price(self.schedule(choice)) for choice in self.tried}
        fitting = [choice for choice in prices if prices[choice] <= self.budget]
        return min(fitting, key=lambda choice: (self.tried[choice], prices[choice]))

    def _improve(self, limit: float) -> None:
        """Errors can cancel, so the schedules with the next least sums get a trial too."""
        for _ in range(self.effort.fitting // 3 + self.effort.polishing):
            table = self.scan.table()
            worst = np.where(np.isfinite(table), table, 0).max(1).sum()
            allowance = min(4 * allocation.total(table, self._best()), worst)
            solve = functools.partial(
                allocation.next_best,
                self._prices,
                below=limit,
                allowance=allowance,
                tried=[*self.tried],
            )
            if (choice := self._on_measurements(solve)) is None:
                return
            self._try(choice)
