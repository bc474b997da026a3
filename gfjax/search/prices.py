"""What each layer costs in each format, for the costs other than `bits`."""

import collections
import dataclasses
from collections.abc import Iterator
from fractions import Fraction

from gfjax.analysis.roles import Candidate, roles_in
from gfjax.errors import GfjaxError
from gfjax.hardware.workload import work_area, work_energy
from gfjax.optim.resolved import Resolved
from gfjax.policy.cost import multiply_adds
from gfjax.policy.paths import parent
from gfjax.rounding.quantizer import FLOAT32
from gfjax.search.schedules import SearchSpace
from gfjax.search.target import SearchTarget

COSTS = ("bits", "weight-bytes", "area", "energy")
Shares = Iterator[tuple[list[str], Fraction]]  # each with the layers whose format may set it


def priced(target: SearchTarget, space: SearchSpace, cost: str) -> SearchSpace:
    """The same schedules, under this cost."""
    if cost == "bits":
        return space
    if cost == "weight-bytes" and not roles_in(space.role) & {"weights", "embeddings", "params"}:
        raise GfjaxError(f"`{space.role}` does not change the model's size; leave `role=` out")
    chosen = set(space.layers)

    def by_layer(candidate: Candidate) -> dict[str | None, Fraction]:
        resolved = target.resolve(space.policy(space.uniform(candidate)))
        if cost == "weight-bytes":
            shares = _sizes(target, resolved, space.role)
        else:
            shares = _silicon(target, resolved, cost)
        found: dict[str | None, Fraction] = collections.defaultdict(Fraction)
        for owners, share in shares:
            found[next((owner for owner in owners if owner in chosen), None)] += share
        return dict(found)

    prices = {each: by_layer(each) for each in {*space.formats, *space.golden(), FLOAT32}}
    is_flat = all(prices[each] == prices[FLOAT32] for each in space.formats)
    if is_flat and cost != "weight-bytes":
        raise GfjaxError(
            f"under the role `{space.role}`, these formats all have float32's {cost}; "
            "leave `role=` out, or choose another `cost=`"
        )
    return dataclasses.replace(space, cost=cost, prices=prices)


def _sizes(target: SearchTarget, resolved: Resolved, role: str) -> Shares:
    """In bits, shared out among all the model's parameters."""
    count = target.parameters
    for part in resolved.parts(target.params):
        stored = [parent(part.stored_as) or part.stored_as]
        yield stored if "params" in roles_in(role) else part.layers, Fraction(8 * part.bytes, count)


def _silicon(target: SearchTarget, resolved: Resolved, cost: str) -> Shares:
    total = multiply_adds(target.workload) or 1
    for layer, works in target.workload.items():
        precision = resolved.plan.layers[layer][-1]
        for work in works:
            if cost == "area":
                area = work_area(work, precision, training=target.training)
                yield [layer], Fraction(area) * work.multiply_adds / total
            else:
                energy = work_energy(work, precision, target.examples, target.memory)
                yield [layer], Fraction(energy)
