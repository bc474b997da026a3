"""From the roles and formats that were asked for to the spaces that are scanned, all checked."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from gfjax.analysis.fisher import check_served
from gfjax.analysis.roles import Candidate, has_role, precision_of, roles_in
from gfjax.errors import GfjaxError, check_choice, located
from gfjax.policy import ROLES, Plan, Policy, Precision
from gfjax.policy.cost import Work, Workload
from gfjax.policy.evidence import Evidence
from gfjax.policy.paths import leaf_paths, parent
from gfjax.policy.precision import CACHED, OPERANDS, SHORTHANDS, STORED
from gfjax.policy.yaml import parse_yaml
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.search.prices import COSTS, priced
from gfjax.search.schedules import SIZED, SearchSpace, counted_format, needs_data
from gfjax.search.target import SearchTarget, scales_of

LADDER = (
    *("mxfp4", "mxfp6_e2m3", "mxfp8", "mxint8", "mxgf10", "mxgf12"),
    *("gf14", "fp16", "gf16", "bf16", "gf20", "fp32"),
)
# For the roles that round single numbers, and so can have no scale.
PLAIN_LADDER = ("e5m2", "e5m4", "e5m6", *LADDER[-6:])
_GPTQ_BITS = 8  # a wider format loses too little for GPTQ to be worth its time


def space_to_search(
    target: SearchTarget, role: str | None, formats: Sequence[object] | None, cost: str, scan: str
) -> SearchSpace:
    check_choice("cost", cost, COSTS)
    if role is None:
        role = SIZED if cost == "weight-bytes" else "matmul"
    is_for_inference = cost == "weight-bytes" or not target.training
    candidates = _formats(target, formats, [role], is_for_inference)
    if target.has_calibration and role in (SIZED, "weights"):
        candidates = _with_gptq(candidates)
    space = priced(target, _space(target, role, candidates, searched=True), cost)
    _check_scan(target, scan, [role], candidates)
    schedules = [*map(space.uniform, space.formats), space.golden()]
    _share_program(target, list(map(space.policy, schedules)))
    return space


def spaces_to_scan(
    target: SearchTarget, roles: Sequence[str], formats: Sequence[object] | None, scan: str
) -> list[SearchSpace]:
    roles = _items(roles)
    candidates = _formats(target, formats, roles, not target.training)
    spaces = [_space(target, role, candidates, searched=False) for role in roles]
    if not spaces:
        raise GfjaxError("name at least one role, such as weights")
    _check_scan(target, scan, roles, candidates)
    # One program for all the roles: each policy has them all in one format.
    _share_program(target, [Policy(*(s.policy(s.uniform(q)) for s in spaces)) for q in candidates])
    return spaces


def _share_program(target: SearchTarget, policies: Sequence[Policy]) -> None:
    with_tables = any(policy.about(["embeddings"]).rules for policy in policies)
    target.expect([_float32(with_tables), *policies])


def _check_scan(
    target: SearchTarget, scan: str, roles: Sequence[str], formats: Sequence[Candidate]
) -> None:
    check_choice("scan", scan, ("auto", "direct", "gradient", "estimate"))
    if scan != "gradient":
        return
    if target.measure != "kl":
        other = "the change in a loss" if target.measure == "loss" else "another measure"
        if target.training:
            other = "to training, which counts the error of the weights' gradients too"
        raise GfjaxError(
            f"the scan `gradient` gives a KL alone, and the damage here is {other}; "
            "use the scan `direct` or `estimate`"
        )
    if any(map(needs_data, formats)):
        raise GfjaxError(
            "the scan `gradient` cannot foresee what GPTQ or calibration does; "
            "use the scan `direct` or `estimate`"
        )
    for role in roles:
        check_served("weights" if role == SIZED else role)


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
    read = target.syntax.adder_candidate if roles == ["accumulator"] else target.syntax.quantizer
    with located("`formats=`"):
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


def _with_gptq(formats: list[Candidate]) -> list[Candidate]:
    """For the narrow ones that would round to nearest, unless the user has picked some."""

    def changed(each: Candidate) -> Candidate:
        if not isinstance(each, Quantizer) or each.format.bits > _GPTQ_BITS or each.hadamard:
            return each
        return Quantizer(each, rounding="gptq") if each.rounding.startswith("nearest") else each

    return formats if any(map(needs_data, formats)) else list(map(changed, formats))


def _space(
    target: SearchTarget, role: str, formats: list[Candidate], searched: bool
) -> SearchSpace:
    """A search leaves out the layers that its bits do not count."""
    _check_role(target, role, searched)
    for candidate in formats:
        with located(f"`formats=`: {candidate}"):
            precision_of(role, candidate).check_whole()
            if needs_data(candidate) and not target.has_calibration:
                raise GfjaxError(
                    "it takes statistics from a text, as only a pretrained model's search with "
                    "`calibration=` can"
                )
            if any(scale.history for scale in scales_of(candidate)):
                raise GfjaxError("a delayed scale needs a history; use scale: tensor")
            if any(scale.is_learned for scale in scales_of(candidate)):
                raise GfjaxError("a search chooses among fixed formats; `gfjax run` learns one")
    own = roles_in(role)
    plan, workload = target.resolve(_float32("embeddings" in own)).plan, target.workload
    if is_stored := own <= set(STORED):
        plan, workload = _stored(target)
    blocks = zip(plan.layers, plan.blocks, strict=True)
    depths = {layer: block / (max(plan.blocks) + 1) for layer, block in blocks}
    if is_stored:
        depths = {parent(leaf) or leaf: depth for leaf, depth in depths.items()}
    layers = list(depths)
    if searched or own <= set(OPERANDS):
        layers = [layer for layer in layers if has_role(workload.get(layer, ()), role)]
    roles, tied = {}, {}
    if plan.evidence and own <= {*CACHED, "residual"}:
        layers = [layer for layer in layers if own & plan.evidence.roles[layer]]
    if plan.evidence and "embeddings" in own:
        roles = {layer: has & own for layer, has in plan.evidence.roles.items() if has & own}
        tied = _tied(plan.evidence) if role == SIZED else {}
        layers = [layer for layer in depths if layer in roles and layer not in tied]
    if plan.evidence and role == "embeddings":
        workload = _tables(plan.evidence)
    if not layers:
        part = "table" if role == "embeddings" else "matmul"
        raise GfjaxError(f"{target.name} has no {part} for the role {role!r} to act on")
    given = role, tuple(formats), tuple(layers), depths, workload, target.training
    return SearchSpace(*given, roles=roles, tied=tied)


def _check_role(target: SearchTarget, role: str, searched: bool) -> None:
    if role != SIZED:
        check_choice("role", role, (*SHORTHANDS, *ROLES))
    if role == "optimizer" or (role == "arithmetic" and searched):
        reason = "acts on no fixed weights" if role == "optimizer" else "has no count of bits"
        raise GfjaxError(f"`{role}` {reason}; compare its formats in a sweep, with `gfjax run`")
    if role in ("gradients", "storage") and not target.training:
        raise GfjaxError(f"`{role}` is about training; give a config, or choose another role")
    if role == "params" and not target.stores_params:
        raise GfjaxError("a function stores no parameters; use the role `weights`")


def _stored(target: SearchTarget) -> tuple[Plan, Workload]:
    """The parameters' plan, and each layer's parameters counted as if they were work."""
    storage = target.resolve(Policy(precision_of("params", FLOAT32))).storage
    leaves = dict(zip(leaf_paths(target.params), jax.tree.leaves(target.params), strict=True))
    workload: dict[str, list[Work]] = {}
    for path, names in storage.names.items():
        *rest, last = leaves[path].shape or (1,)
        for name in names:
            work = Work(1, 1, last, max(math.prod(rest) // len(names), 1))
            workload.setdefault(parent(name) or name, []).append(work)
    return storage.plan, workload


def _float32(with_tables: bool) -> Policy:
    """A traced model's tables are layers only under a policy that sets `embeddings`."""
    return Policy(Precision(embeddings=FLOAT32)) if with_tables else Policy()


def _tables(evidence: Evidence) -> Workload:
    """Each layer's tables, counted as if they were work."""
    workload: dict[str, list[Work]] = {}
    for lookup in evidence.lookups.values():
        for layer in lookup.layers:
            workload.setdefault(layer, []).append(Work(1, 1, lookup.along, lookup.across))
    return workload


def _tied(evidence: Evidence) -> dict[str, str]:
    """For each layer that looks up another layer's weight, that layer."""
    tied: dict[str, str] = {}
    for path, lookup in evidence.lookups.items():
        if use := evidence.uses.get(path):
            tied |= {layer: use.layers[0] for layer in lookup.layers if layer not in use.layers}
    return tied
