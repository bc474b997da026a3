"""The guide for a whole model: it looks each place up in a table of layers."""

import bisect
from collections.abc import Mapping
from typing import Any

from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.transform.naming import Layout
from gfjax.transform.scope import Guide, Scope, Sealed
from gfjax.transform.values import Address, Origin


class Table(Guide):
    def __init__(self, layout: Layout, rounders: Mapping[str, Rounders]) -> None:
        super().__init__(dict(enumerate(rounders.values())), Rounders())
        self._stacks, self._rounders = layout.stacks, rounders
        self._addresses = sorted(layout.stacks)

    def _look_up(self, scope: Scope, address: Address) -> Rounders:
        stack = self._stacks[address]
        index: Any = 0
        for loop, length in stack.loops.items():
            outside = length - 1 if scope.address > loop else 0
            index = index * length + (scope.loops[loop][1] if loop in scope.loops else outside)
        options = [self._rounders[name] for name in stack.names]
        return options[index] if isinstance(index, int) else Rounders.choose(options, index)

    def product(self, scope: Scope, weight: Origin | None, work: Work) -> Rounders:
        return self._look_up(scope, scope.address)

    def current(self, scope: Scope) -> Rounders:
        """The last matmul's; at the start of the model or of a scan, the first's."""
        if not self._addresses:
            return next(iter(self._rounders.values()))
        place = bisect.bisect(self._addresses, scope.address)
        before, after = self._addresses[max(place - 1, 0)], self._addresses[place : place + 1]
        loop = max(scope.loops, key=len, default=())
        begins = after and not _within(before, loop) and _within(after[0], loop)
        return self._look_up(scope, after[0] if begins else before)

    def seal(self, scope: Scope) -> Sealed:
        inside = [address for address in self._addresses if address[:-1] == scope.address]
        by_weight = {address[-1]: self._look_up(scope, address) for address in inside}
        return by_weight, by_weight[inside[0][-1]] if inside else self.current(scope)

    def unreached(self, what: str) -> None:
        """The survey has reported it."""


def _within(address: Address, outer: Address) -> bool:
    return address[: len(outer)] == outer
