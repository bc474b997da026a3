"""What a dry run has found, as the `Evidence` of a plan."""

import itertools
import math

import numpy as np

from gfjax.policy.evidence import Evidence, WeightUse, matmul_roles
from gfjax.policy.precision import CACHED
from gfjax.transform.calls import Call
from gfjax.transform.layout import DryRun, Layout
from gfjax.transform.scope import Matmul
from gfjax.transform.values import CLOSED_OVER


def evidence_of(call: Call, dry_run: DryRun, layout: Layout, fallback: str) -> Evidence:
    roles: dict[str, set[str]] = {layer: set() for layer in layout.blocks}
    owners = {(layout.owner(address, loop), role) for address, loop, role in dry_run.roles}
    cached = ((address, role) for address, _, role in dry_run.roles if role in CACHED)
    owners |= {(at, role) for address, role in cached if (at := layout.cache_reader(address, role))}
    for owner, role in owners:
        for layer in layout.stacks[owner].names if owner else roles:
            roles[layer].add(role)
    for layer, own in operations_by_layer(dry_run, layout).items():
        roles[layer].update(own)
    uses: dict[str, WeightUse | None] = dict.fromkeys(call.weights.values())
    suspects: dict[str, str] = {}
    custom: list[str] = []
    matmuls = [matmul for use in dry_run.matmuls.values() for matmul in use.matmuls]
    data = {origin.leaf for matmul in matmuls if matmul.weight for origin in matmul.origins}
    candidates = {leaf: name for leaf, name in call.inputs.items() if leaf not in data}
    candidates[CLOSED_OVER] = "an array that the function closes over"
    for address, use in dry_run.matmuls.items():
        layers = layout.stacks[address].names
        custom += layers * use.is_custom
        for matmul in use.matmuls:
            for layer in layers:
                roles[layer] |= matmul_roles(matmul.work.left, matmul.work.right)
            for side in matmul.weight_sides:
                path = call.weights[matmul.origins[side].leaf]
                uses[path] = _weight_use(matmul, side, layers, uses[path])
            if suspect := _suspect(matmul, candidates):
                suspects |= dict.fromkeys(layers, suspect)
    lookups = {}
    for leaf, lookup in dry_run.lookups.tables.items():
        roles.setdefault(layout.tables[leaf], set()).add("embeddings")
        shape, axes = np.shape(call.operands[leaf].array), lookup.origin.in_leaf(lookup.axes)
        width = math.prod(shape[axis] for axis in (axes.along if axes else [-1]))
        count = math.prod(shape) // max(width, 1)
        lookups[call.weights[leaf]] = WeightUse([layout.tables[leaf]], count, width, axes)
    doubts = [
        f"{what} is no matmul, so `weights` and the other roles of one do not reach it; write it "
        "with jnp.einsum"
        for what in dry_run.hidden
        if what.endswith("matrix of weights")
    ]
    return Evidence(
        {layer: frozenset(own) for layer, own in roles.items()},
        layout.workload,
        uses,
        dry_run.hidden.total(),
        suspects,
        custom,
        (*call.doubts, *doubts),
        fallback,
        lookups,
    )


def operations_by_layer(dry_run: DryRun, layout: Layout) -> dict[str, dict[str, set[str]]]:
    """By layer and role, the names of the operations that the role would round, matmuls aside."""
    found: dict[str, dict[str, set[str]]] = {layer: {} for layer in layout.blocks}
    owned = {(layout.owner(o.address, o.loop), o.name, o.roles) for o in dry_run.operations}
    for owner, name, roles in owned:
        for layer, role in itertools.product(layout.stacks[owner].names if owner else found, roles):
            found[layer].setdefault(role, set()).add(name)
    return found


def _weight_use(matmul: Matmul, side: int, layers: list[str], first: WeightUse | None) -> WeightUse:
    origin, work = matmul.origins[side], matmul.work
    if first is not None:  # a Python loop takes a stack's layers one by one
        is_next = origin.row is not None and origin.row == len(first.layers)
        return first._replace(layers=first.layers + layers) if is_next else first
    axes = origin.in_leaf(matmul.axes[side])
    return WeightUse(layers, work.columns if side else work.rows, work.summed, axes)


def _suspect(matmul: Matmul, candidates: dict[int, str]) -> str | None:
    """A matrix from outside that a matmul with no weight applies as it would a weight."""
    if matmul.weight or matmul.origins[0].leaf == matmul.origins[1].leaf:
        return None
    for origin, (along, across) in reversed(list(zip(matmul.origins, matmul.axes, strict=True))):
        is_shared = across and set(along + across) == set(range(len(along + across)))
        if is_shared and origin.leaf in candidates:
            return candidates[origin.leaf]
    return None
