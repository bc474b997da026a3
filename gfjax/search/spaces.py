"""From the roles and formats that were asked for to the spaces that are scanned, all checked."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from gfjax.analysis.roles import Candidate, roles_in
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.policy import Policy
from gfjax.policy.yaml import parse_yaml
from gfjax.search.schedules import SIZED, SearchSpace, counted_format
from gfjax.search.target import SearchTarget

_SCANS = ("auto", "direct", "gradient", "estimate")
LADDER = (
    *("mxfp4", "mxfp6_e2m3", "mxfp8", "mxint8", "mxgf10", "mxgf12"),
    *("gf14", "fp16", "gf16", "bf16", "gf20", "fp32"),
)
# For the roles that round single numbers, and so can have no scale.
PLAIN_LADDER = ("e5m2", "e5m4", "e5m6", *LADDER[-6:])


def space_to_search(
    target: SearchTarget, role: str | None, formats: Sequence[object] | None, cost: str, scan: str
) -> SearchSpace:
    """From now on, one program of the target serves all its schedules."""
    check_choice("cost", cost, ("bits", "weight-bytes"))
    if role is None:
        role = "matmul" if cost == "bits" else SIZED
    is_for_inference = cost == "weight-bytes" or not target.training
    space = target.space(role, _formats(target, formats, [role], is_for_inference), searched=True)
    space = space if cost == "bits" else target.by_size(space)
    _check_scan(target, scan, [role])
    schedules = [*map(space.uniform, space.formats), space.golden()]
    target.share_program(list(map(space.policy, schedules)))
    return space


def spaces_to_scan(
    target: SearchTarget, roles: Sequence[str], formats: Sequence[object] | None, scan: str
) -> list[SearchSpace]:
    roles = _items(roles)
    candidates = _formats(target, formats, roles, not target.training)
    spaces = [target.space(role, candidates, searched=False) for role in roles]
    if not spaces:
        raise GfjaxError("name at least one role, such as weights")
    _check_scan(target, scan, roles)
    # One program for all the roles: each policy has them all in one format.
    target.share_program([Policy(*(s.policy(s.uniform(q)) for s in spaces)) for q in candidates])
    return spaces


def _check_scan(target: SearchTarget, scan: str, roles: Sequence[str]) -> None:
    check_choice("scan", scan, _SCANS)
    if scan == "gradient":
        for role in roles:
            target.check_predicts(role)


def _items(given: Iterable[Any]) -> list[Any]:
    """Items, each of which may be several with commas between."""
    items = []
    for item in [given] if isinstance(given, str) else given:
        if not isinstance(item, str):
            items.append(item)
        elif any(bracket in item for bracket in "{["):
            items += parse_yaml(item if item.lstrip().startswith("[") else f"[{item}]")
        else:
            items += item.replace(",", " ").split()
    return [item for i, item in enumerate(items) if item not in items[:i]]


def _formats(
    target: SearchTarget, given: Sequence[object] | None, roles: list[str], is_for_inference: bool
) -> list[Candidate]:
    # Training stores any tensor in blocks along its last axis. A matmul sums over another.
    stores_kernels = is_for_inference and any("params" in roles_in(role) for role in roles)
    if given is None:
        is_plain = stores_kernels or "accumulator" in roles or "arithmetic" in roles
        given = PLAIN_LADDER if is_plain else LADDER
    with located("`formats=`"):
        read = (
            target.syntax.adder_candidate if roles == ["accumulator"] else target.syntax.quantizer
        )
        formats: list[Candidate] = list(dict.fromkeys(map(read, _items(given))))
        names = collections.Counter(map(str, formats))
        if not formats:
            raise GfjaxError('name at least one, as in `formats="mxfp8,gf16,fp32"`')
        if twice := [name for name, count in names.items() if count > 1]:
            raise GfjaxError(f"two different formats are named {twice[0]!r}; rename one")
        for each in map(counted_format, formats) if stores_kernels else ():
            if each.scale and each.scale.block != "tensor":
                raise GfjaxError(
                    f"under `params`, the scale blocks of {each} would run across a kernel's "
                    "outputs, and not along what its matmul sums; use the roles `weights` and "
                    '`embeddings`, as a search with `cost="weight-bytes"` and no `role=` does'
                )
    return formats
