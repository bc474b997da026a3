"""Finds a program's matmuls in a pass with no values, and gives them layer names and blocks."""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.extend.core import JaxprEqn

from gfjax.errors import GfjaxError
from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.policy.paths import block_indices, dotted, lineage, parent
from gfjax.transform.calls import Call
from gfjax.transform.constants import Constants
from gfjax.transform.interpreter import run
from gfjax.transform.lookups import Lookups
from gfjax.transform.primitives import computes
from gfjax.transform.scope import Matmul, Resolver, Scope
from gfjax.transform.sums import is_sum, repeats
from gfjax.transform.values import Address, Kind, Origin, Value

Word = TypeVar("Word")
Loops = dict[Address, int]  # scans and their lengths, the outermost first
Template = list[str | Address]  # a name's words, with a scan's address where its iteration goes
_ROWS: Address = ()  # stands for a Python loop over the rows of stacked weights
_STACK_WORD = re.compile("block|layer|stack|scan", re.IGNORECASE)


@dataclasses.dataclass
class Occurrence:
    """A place where a matmul runs, or where a weight meets data in some other way."""

    address: Address
    loops: Loops  # all that enclose it
    weight: Origin | None
    reused: bool = False  # its weight has been used before
    matmuls: list[Matmul] = dataclasses.field(default_factory=list)
    is_custom: bool = False  # it lies in a function with a derivative rule of its own


class Operation(NamedTuple):
    """One that computes new values, and is no matmul."""

    address: Address
    loop: Address  # the innermost scan
    name: str
    roles: tuple[str, ...]  # that round it


def _address(scope: Scope, weight: Origin | None) -> Address:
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
        self.first_uses: dict[tuple[int, int | None], Occurrence] = {}  # by leaf and row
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
        use = Occurrence(_address(scope, weight), loops, weight, is_custom=bool(scope.custom_call))
        if weight is not None:
            use.reused = self.first_uses.setdefault((weight.leaf, weight.row), use) is not use
        return use

    def for_product(self, scope: Scope, matmul: Matmul) -> Rounders:
        address, weight = _address(scope, matmul.weight), matmul.weight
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


def lay_out(dry_run: DryRun, paths: Mapping[int, str]) -> Layout:
    namer = _Namer(dry_run, paths)
    stacks, workload, running = {}, {}, []
    for use, template in zip(dry_run.matmuls.values(), namer.matmul_templates(), strict=True):
        layers = list(_expand(use, template))
        stacks[use.address] = LayerStack(_loops_in(use, template), [name for _, name in layers])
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
        layers = list(_expand(use, namer.template(use, paths[leaf])))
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


def _loops_in(use: Occurrence, template: Template) -> Loops:
    return {loop: length for loop, length in use.loops.items() if loop in template}


def _expand(use: Occurrence, template: Template) -> Iterator[tuple[Address, str]]:
    """For each iteration: a key that sorts in running order, and the name."""
    loops = _loops_in(use, template)
    for indices in itertools.product(*map(range, loops.values())):
        iteration: dict[str | Address, int] = dict(zip(loops, indices, strict=True))
        when = list(use.address)
        for loop in reversed(use.loops):
            when.insert(len(loop), iteration.get(loop, 0))
        yield tuple(when), dotted([iteration.get(word, word) for word in template])


def _common(lists: Sequence[Sequence[Word]]) -> list[Word]:
    """Their longest common prefix."""
    shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))
    return [words[0] for words in shared]


class _Namer:
    """Names a matmul after its weight, and the iteration of each scan that this changes with."""

    def __init__(self, dry_run: DryRun, paths: Mapping[int, str]) -> None:
        self._uses, self._paths = list(dry_run.matmuls.values()), paths
        weights = [use.weight for use in self._uses if use.weight]
        parents = collections.Counter(parent(paths[leaf]) for leaf in {w.leaf for w in weights})
        # The final key stays where it is all that tells two weights apart.
        self._names = {
            leaf: parent(path) if parent(path) and parents[parent(path)] == 1 else path or "weight"
            for leaf, path in paths.items()
        }
        rows = collections.Counter(leaf for leaf, row in dry_run.first_uses if row is not None)
        self._sliced = {leaf for leaf, count in rows.items() if count > 1}
        stacked: dict[Address, set[int]] = collections.defaultdict(set)
        for (leaf, _), use in dry_run.first_uses.items():
            for loop in self._varies_with(use):
                stacked[loop].add(leaf)
        in_matmuls = {weight.leaf for weight in weights}
        self._cuts = {
            loop: self._cut(leaves & in_matmuls, leaves)
            for loop, leaves in stacked.items()
            if leaves & in_matmuls
        }

    def _varies_with(self, use: Occurrence) -> list[Address]:
        assert use.weight is not None
        sliced = use.weight.leaf in self._sliced and use.weight.row is not None
        return [_ROWS] * sliced + [loop for loop in use.loops if loop in use.weight.loops]

    def _cut(self, in_matmuls: set[int], stacked: set[int]) -> int:
        """After how many words the iteration goes: after the name of the stack."""
        common = _common([self._names[leaf].split(".") for leaf in in_matmuls])
        if named := [i for i, word in enumerate(common) if _STACK_WORD.search(word)]:
            return named[-1] + 1
        others = {
            a for leaf, path in self._paths.items() if leaf not in stacked for a in lineage(path)
        }
        unshared = (n for n in range(1, len(common)) if dotted(common[:n]) not in others)
        return next(unshared, len(common))

    def template(self, use: Occurrence, name: str) -> Template:
        """A weight's name, with a place for each iteration that it changes with."""
        assert use.weight is not None
        words: Template = list(name.split("."))
        loops = [loop for loop in self._varies_with(use) if loop in self._cuts]
        for loop in sorted(loops, key=lambda loop: (self._cuts[loop], loop), reverse=True):
            words.insert(self._cuts[loop], str(use.weight.row) if loop == _ROWS else loop)
        return words

    def matmul_templates(self) -> list[Template]:
        own = [
            self.template(use, self._names[use.weight.leaf]) if use.weight else []
            for use in self._uses
        ]
        counts: collections.Counter[tuple[str | Address, ...]] = collections.Counter()
        templates = []
        for i, use in enumerate(self._uses):
            words = own[i]
            if use.weight is None or use.reused:
                kind, prefix = ("reuse", words) if use.weight else ("matmul", self._around(i, own))
                counts[kind, *prefix] += 1
                words = [*prefix, f"{kind}{counts[kind, *prefix]}"]
            templates.append(words)
        return templates

    def _around(self, i: int, own: list[Template]) -> Template:
        """What the names of the weighted matmuls before and after a weightless one share."""
        before, after = (next(filter(None, side), []) for side in (own[i::-1], own[i:]))
        shared = _common([before, after])
        stacks = [loop for loop in self._uses[i].loops if loop in self._cuts]
        if stacks and stacks[-1] not in shared:
            sibling = next((words for words in own if stacks[-1] in words), None)
            return shared if sibling is None else sibling[: sibling.index(stacks[-1]) + 1]
        return shared
