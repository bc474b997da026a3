"""A first pass over a program, with no values, that finds its matmuls and what it cannot reach."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.transform.calls import Call
from gfjax.transform.control import arrays
from gfjax.transform.interpreter import run
from gfjax.transform.scope import Guide, Scope
from gfjax.transform.values import Address, Origin

Loops = dict[Address, int]  # scans and their lengths, the outermost first


@dataclasses.dataclass
class Site:
    """A place where a matmul runs, or where a weight meets data in some other way."""

    address: Address
    loops: Loops  # all that enclose it
    weight: Origin | None
    reused: bool = False
    work: list[Work] = dataclasses.field(default_factory=list)


def site_address(scope: Scope, weight: Origin | None) -> Address:
    """In a function with a rule of its own, matmuls go by their weight, as the rule's must."""
    return scope.address if scope.sealed is None else (*scope.sealed, weight.leaf if weight else -1)


class Survey(Guide):
    def __init__(self, call: Call) -> None:
        super().__init__({}, Rounders())
        self.matmuls: dict[Address, Site] = {}
        self.first_uses: dict[tuple[int, int | None], Site] = {}  # by leaf and row
        self.missed: dict[str, int] = {}
        self.has_halves = False
        jax.eval_shape(lambda given: arrays(run(Scope(self), call.jaxpr, given)), call.operands)

    def _site(self, scope: Scope, weight: Origin | None) -> Site:
        outside = len(scope.sealed or scope.address)
        loops = {loop: length for loop, (length, _) in scope.loops.items() if len(loop) < outside}
        site = Site(site_address(scope, weight), loops, weight)
        if weight is not None:
            site.reused = self.first_uses.setdefault((weight.leaf, weight.row), site) is not site
        return site

    def product(self, scope: Scope, weight: Origin | None, work: Work) -> Rounders:
        address = site_address(scope, weight)
        if address not in self.matmuls:
            self.matmuls[address] = self._site(scope, weight)
        for length, _ in scope.loops.values():
            work = work._replace(count=work.count * length)
        self.matmuls[address].work.append(work)
        return Rounders()

    def used(self, scope: Scope, weight: Origin) -> None:
        self._site(scope, weight)

    def seal(self, scope: Scope) -> Any:
        return None

    def visit(self, eqn: JaxprEqn) -> None:
        if "transpose(" in str(eqn.source_info.name_stack):
            raise GfjaxError(
                "this function already holds a backward pass, whose matmuls would be taken for "
                "forward ones; differentiate outside, as in jax.grad(gf.simulate(loss, policy))"
            )

    def widened(self) -> None:
        self.has_halves = True

    def unreached(self, what: str) -> None:
        self.missed[what] = self.missed.get(what, 0) + 1
