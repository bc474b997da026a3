"""Finds a program's matmuls in a pass with no values, and makes them layers in blocks."""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.policy.paths import block_indices, lineage, parent
from gfjax.transform.calls import Call
from gfjax.transform.constants import Constants
from gfjax.transform.interpreter import run
from gfjax.transform.lookups import Lookups
from gfjax.transform.names import Alias, FirstUses, Loops, Namer, Occurrence, expand, loops_in
from gfjax.transform.primitives import SUMS_ACROSS_DEVICES, computes
from gfjax.transform.scope import Matmul, Resolver, Scope
from gfjax.transform.sums import is_sum, repeats
from gfjax.transform.values import Address, Kind, Origin, Value

_CACHED_IN = {"keys": "scores", "values": "mix"}  # the marks of attention's matmuls


class Operation(NamedTuple):
    """One that computes new values, and is no matmul."""

    address: Address
    loop: Address  # the innermost scan
    name: str
    roles: tuple[str, ...]  # that round it


def address_of(scope: Scope, weight: Origin | None) -> Address:
    """In a custom call a matmul goes by its weight, which is all that it shares with the rule's."""
    if scope.custom_call is None:
        return scope.address
    return (*scope.custom_call, weight.leaf if weight else -1)


class DryRun(Resolver):
    """Interprets a call abstractly, noting its matmuls, its weights' uses and what is unreached."""

    needs_values = False

    def __init__(self, call: Call) -> None:
        super().__init__({}, Rounders())
        self.matmuls: dict[Address, Occurrence] = {}
        self.first_uses: FirstUses = {}
        self.missed: collections.Counter[str] = collections.Counter()
        self.roles: set[tuple[Address, Address, str]] = set()  # each with its innermost scan
        self.notes: dict[str, None] = {}
        self.hidden: collections.Counter[str] = collections.Counter()  # multiply-adds
        self.constants, self.lookups = Constants(), Lookups(call)
        self._computed: dict[Address, Operation] = {}

        def interpret(given: list[Value]) -> None:
            self.constants.use(value.origin for value in run(Scope(self), call.jaxpr, given))

        jax.eval_shape(interpret, call.operands)
        self.lookups.settle(self.matmul_leaves)
        exact = self.constants.exact
        self.operations = [each for at, each in self._computed.items() if at not in exact]

    @property
    def matmul_leaves(self) -> set[int]:
        return {use.weight.leaf for use in self.matmuls.values() if use.weight}

    def _record(self, scope: Scope, weight: Origin | None) -> Occurrence:
        outside = len(scope.custom_call or scope.address)
        loops = {loop: length for loop, (length, _) in scope.loops.items() if len(loop) < outside}
        use = Occurrence(
            address_of(scope, weight), loops, weight, is_custom=bool(scope.custom_call)
        )
        if weight is not None:
            use.reused = self.first_uses.setdefault((weight.leaf, weight.row), use) is not use
        return use

    def for_product(self, scope: Scope, matmul: Matmul) -> Rounders:
        address, weight = address_of(scope, matmul.weight), matmul.weight
        self.constants.use(matmul.origins)
        if not scope.custom_call:
            self.lookups.note_matmul(scope.address, matmul)
        if address not in self.matmuls:
            first = weight and self.first_uses.get((weight.leaf, weight.row))
            if weight and first and first.address in weight.lookups:  # it was on its way here
                del self.first_uses[weight.leaf, weight.row]
            self.matmuls[address] = self._record(scope, weight)
        count = matmul.work.count * math.prod(length for length, _ in scope.loops.values())
        self.matmuls[address].matmuls.append(
            matmul._replace(work=matmul.work._replace(count=count))
        )
        return Rounders()

    def for_custom_call(self, scope: Scope) -> None:
        return None

    def on_result(
        self, scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin], result: Origin
    ) -> Origin:
        if computes(eqn) and not (scope.exact and result.kind <= Kind.POSITION):
            roles = ("arithmetic", "accumulator") if is_sum(eqn) else ("arithmetic",)
            place = scope.address, scope.innermost_loop
            self._computed[scope.address] = Operation(*place, eqn.primitive.name, roles)
            if eqn.primitive.name in SUMS_ACROSS_DEVICES:
                self.on_note("sums across devices are float32, whatever the accumulator")
        if eqn.primitive.name != "broadcast_in_dim" and repeats(eqn, origins):
            self.on_role(scope, "accumulator")
        if not scope.custom_call:
            self.lookups.note_operation(scope.address, eqn, origins)
        return self.constants.follow(scope.address, eqn, origins, result)

    def on_weight_use(self, scope: Scope, weight: Origin) -> None:
        self._record(scope, weight)

    def on_equation(self, eqn: JaxprEqn) -> None:
        if "transpose(" in str(eqn.source_info.name_stack):
            raise GfjaxError(
                "this function already holds a backward pass, whose matmuls would be taken for "
                "forward ones; differentiate outside, as in jax.grad(gf.simulate(loss, policy))"
            )

    def on_role(self, scope: Scope, role: str) -> None:
        self.roles.add((scope.address, scope.innermost_loop, role))

    def on_hidden_product(self, scope: Scope, of: str, multiply_adds: int) -> None:
        self.hidden[of] += multiply_adds * math.prod(length for length, _ in scope.loops.values())

    def on_note(self, note: str) -> None:
        self.notes[note] = None

    def on_unreached(self, what: str) -> None:
        self.missed[what] += 1


class LayerStack(NamedTuple):
    """The layers that one matmul stands for: one for each iteration of these scans, row-major."""

    loops: Loops
    names: list[str]
    numbered: list[str]  # the names that they would have with no mark
    mark: str


@dataclasses.dataclass(frozen=True)
class Layout:
    stacks: dict[Address, LayerStack]
    blocks: dict[str, int]  # of each layer, in the order that they run
    workload: dict[str, list[Work]]
    weights: dict[str, list[tuple[str, int]]]  # as `Plan` holds them
    stack_axes: dict[str, int | None]
    tables: dict[int, str]  # by leaf. They are layers only for a policy that sets `embeddings`.

    @functools.cached_property
    def _addresses(self) -> list[Address]:
        return sorted(self.stacks)

    def owner(self, address: Address, loop: Address) -> Address | None:
        """The last matmul before an operation; at the start of the model or its scan, the first."""
        if not self.stacks:
            return None
        place = bisect.bisect(self._addresses, address)
        before, after = self._addresses[max(place - 1, 0)], self._addresses[place : place + 1]
        starts_loop = after and before[: len(loop)] != loop and after[0][: len(loop)] == loop
        return after[0] if starts_loop else before

    def cache_reader(self, address: Address, role: str) -> Address | None:
        """The matmul that takes the keys or the values which are cached here."""
        later = self._addresses[bisect.bisect(self._addresses, address) :]
        return next((at for at in later if self.stacks[at].mark == _CACHED_IN[role]), None)

    @functools.cached_property
    def numbered(self) -> dict[str, str]:
        pairs = (zip(stack.names, stack.numbered, strict=True) for stack in self.stacks.values())
        return dict(itertools.chain(*pairs))

    @functools.cached_property
    def aliases(self) -> list[Alias]:
        """A marked matmul answers to its number too, and takes a cache's roles from its `qkv`."""
        found = [Alias(name, other) for name, other in self.numbered.items() if name != other]
        for address, (role, mark) in itertools.product(self._addresses, _CACHED_IN.items()):
            if self.stacks[address].mark == mark:
                names = self.stacks[address].names
                found += [Alias(name, f"{parent(name)}.qkv".lstrip("."), [role]) for name in names]
        return found


def lay_out(dry_run: DryRun, paths: Mapping[int, str]) -> Layout:
    uses = list(dry_run.matmuls.values())
    namer = Namer(uses, dry_run.first_uses, paths)
    templates = (namer.matmul_templates(by_mark=by_mark) for by_mark in (True, False))
    stacks, workload, running = {}, {}, []
    for use, template, unmarked in zip(uses, *templates, strict=True):
        layers = list(expand(use, template))
        names, others = [name for _, name in layers], [name for _, name in expand(use, unmarked)]
        stacks[use.address] = LayerStack(loops_in(use, template), names, others, use.mark)
        for when, name in layers:
            works = [matmul.work for matmul in use.matmuls]
            workload[name] = [work._replace(count=work.count // len(layers)) for work in works]
            running.append((when, name, use.weight is not None and not use.reused))
    running.sort()
    every = [name for _, name, _ in running]
    weighted = [name for _, name, has_weight in running if has_weight] or every
    numbered = dict(zip(weighted, block_indices(weighted), strict=True))
    blocks, block = {}, 0
    for name in every:  # a matmul with no weight of its own is in the block of the one before it
        block = blocks[name] = numbered.get(name, block)

    def block_of(when: Address, name: str) -> int:
        """That of a matmul in the same layer or block, else that of the last matmul to run."""
        for ancestor in reversed(lineage(name)):
            inside = {n for other, n in numbered.items() if f"{other}.".startswith(f"{ancestor}.")}
            if len(inside) == 1:
                return inside.pop()
        return next((blocks[name] for place, name, _ in reversed(running) if place < when), 0)

    weights: dict[str, list[tuple[str, int]]] = {path: [] for path in paths.values()}
    axes: dict[str, int | None] = {}
    for (leaf, _), use in sorted(dry_run.first_uses.items(), key=lambda use: use[0][1] or 0):
        layers = list(expand(use, namer.template(use, paths[leaf])))
        weights[paths[leaf]] += [(name, block_of(when, name)) for when, name in layers]
        assert use.weight is not None
        axes[paths[leaf]] = use.weight.stack_axis
    weights = {path: list(dict(row).items()) or [(path, 0)] for path, row in weights.items()}
    return Layout(
        stacks,
        blocks or {"function": 0},
        workload,
        weights,
        {p: a for p, a in axes.items() if a != 0},
        dry_run.lookups.names(dry_run.matmul_leaves),
    )
