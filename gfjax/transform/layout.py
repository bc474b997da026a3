"""Makes a traced program's matmuls layers: it names them, and puts them in blocks."""

import bisect
import collections
import dataclasses
import functools
import glob
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gfjax.policy import Policy
from gfjax.policy.cost import Work
from gfjax.policy.paths import block_indices, dotted, lineage, parent
from gfjax.policy.precision import SETTINGS
from gfjax.transform.model import MARK, OWNER, PATH_MARK
from gfjax.transform.scope import Matmul
from gfjax.transform.values import Address, Origin

Word = TypeVar("Word")
Loops = dict[Address, int]  # scans and their lengths, the outermost first
Template = list[str | Address]  # a name's words, with a scan's address where its iteration goes
_ROWS: Address = ()  # stands for a Python loop over the rows of stacked weights
_STACK_WORD = re.compile("block|layer|stack|scan", re.IGNORECASE)
_CACHED_IN = {"keys": "scores", "values": "mix"}  # the marks of attention's matmuls


@dataclasses.dataclass
class Occurrence:
    """A place where a matmul runs, or where a weight meets data in some other way."""

    address: Address
    loops: Loops  # all that enclose it
    weight: Origin | None
    is_custom: bool  # it lies in a function with a derivative rule of its own
    reused: bool = False  # its weight has been used before
    matmuls: list[Matmul] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def mark(self) -> str:
        return self._after(MARK)

    @functools.cached_property
    def path(self) -> str:
        """The one that `named_layer` has given it."""
        return bytes.fromhex(self._after(PATH_MARK)).decode() if self.weight else ""

    def _after(self, prefix: str) -> str:
        found = re.search(rf"{prefix}(\w+)", str(self.matmuls[0].eqn.source_info.name_stack))
        return found[1] if found and not self.is_custom else ""


FirstUses = dict[tuple[int, int | None], Occurrence]  # by leaf and row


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

    def __init__(
        self, matmuls: Sequence[Occurrence], first_uses: FirstUses, paths: Mapping[int, str]
    ) -> None:
        self._uses, self._paths = matmuls, paths
        weights = [use.weight for use in self._uses if use.weight]
        parents = collections.Counter(parent(paths[leaf]) for leaf in {w.leaf for w in weights})
        # The final key stays where it is all that tells two weights apart.
        self._names = {
            leaf: parent(path) if parent(path) and parents[parent(path)] == 1 else path or "weight"
            for leaf, path in paths.items()
        }
        rows = collections.Counter(leaf for leaf, row in first_uses if row is not None)
        self._sliced = {leaf for leaf, count in rows.items() if count > 1}
        stacked: dict[Address, set[int]] = collections.defaultdict(set)
        for (leaf, _), use in first_uses.items():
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
        scans = [loop for loop in use.loops if loop in use.weight.loops]
        return [_ROWS, *scans] if sliced else scans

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

    def matmul_templates(self, *, by_mark: bool) -> list[Template]:
        """A matmul with no weight of its own goes by its mark, or else by a number."""
        own = [
            self.template(use, (by_mark and use.path) or self._names[use.weight.leaf])
            if use.weight
            else []
            for use in self._uses
        ]
        counts: collections.Counter[tuple[str | Address, ...]] = collections.Counter()
        templates = []
        for i, use in enumerate(self._uses):
            words = own[i] if use.weight else self._around(i, own)
            kind = "reuse" if use.reused else "" if use.weight else "matmul"
            if by_mark and (use.mark or use.path):
                if use.mark not in ("", OWNER):
                    words = [*(words[:-1] if use.weight else words), use.mark]
                kind = "reuse" if words in templates else ""
            if kind:
                counts[kind, *words] += 1
                words = [*words, f"{kind}{counts[kind, *words]}"]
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


class LayerStack(NamedTuple):
    """The layers that one matmul stands for: one for each iteration of these scans, row-major."""

    loops: Loops
    names: list[str]
    mark: str


class Layout:
    """A program's matmuls as layers, and its weights, with their names and their blocks."""

    def __init__(
        self, matmuls: Sequence[Occurrence], first_uses: FirstUses, paths: Mapping[int, str]
    ) -> None:
        namer = _Namer(matmuls, first_uses, paths)
        self.stacks: dict[Address, LayerStack] = {}
        self.workload: dict[str, list[Work]] = {}
        self.numbered: dict[str, str] = {}  # the name that each layer would have with no mark
        running = []
        templates = (namer.matmul_templates(by_mark=by_mark) for by_mark in (True, False))
        for use, template, unmarked in zip(matmuls, *templates, strict=True):
            layers = list(_expand(use, template))
            names = [name for _, name in layers]
            self.stacks[use.address] = LayerStack(_loops_in(use, template), names, use.mark)
            works = [matmul.work for matmul in use.matmuls]
            for (when, name), (_, other) in zip(layers, _expand(use, unmarked), strict=True):
                self.workload[name] = [w._replace(count=w.count // len(layers)) for w in works]
                self.numbered[name] = other
                running.append((when, name, use.weight is not None and not use.reused))
        self._addresses = sorted(self.stacks)

        running.sort()
        every = [name for _, name, _ in running]
        weighted = [name for _, name, has_weight in running if has_weight] or every
        own = dict(zip(weighted, block_indices(weighted), strict=True))
        blocks, block = {}, 0
        for name in every:  # a matmul with no weight of its own is in the block of the one before
            block = blocks[name] = own.get(name, block)
        self.blocks = blocks or {"function": 0}  # of each layer, in the order that they run

        def block_of(when: Address, name: str) -> int:
            """That of a matmul in the same layer or block, else that of the last matmul to run."""
            for ancestor in reversed(lineage(name)):
                inside = {n for other, n in own.items() if f"{other}.".startswith(f"{ancestor}.")}
                if len(inside) == 1:
                    return inside.pop()
            return next((blocks[name] for place, name, _ in reversed(running) if place < when), 0)

        weights: dict[str, dict[str, int]] = {path: {} for path in paths.values()}
        axes: dict[str, int | None] = {}
        for (leaf, _), use in sorted(first_uses.items(), key=lambda use: use[0][1] or 0):
            for when, name in _expand(use, namer.template(use, paths[leaf])):
                weights[paths[leaf]][name] = block_of(when, name)
            assert use.weight is not None
            axes[paths[leaf]] = use.weight.stack_axis
        # These two are as `Plan` holds them.
        self.weights = {path: list(row.items()) or [(path, 0)] for path, row in weights.items()}
        self.stack_axes = {path: axis for path, axis in axes.items() if axis != 0}

    def owner(self, address: Address, loop: Address, cached: str = "") -> Address | None:
        """The last matmul before an operation; at the start of the model or its scan, the first.

        Keys or values that are `cached` there belong to the matmul that takes them.
        """
        if not self.stacks:
            return None
        place = bisect.bisect(self._addresses, address)
        for later in self._addresses[place:] if cached else ():
            if self.stacks[later].mark == _CACHED_IN[cached]:
                return later
        before, after = self._addresses[max(place - 1, 0)], self._addresses[place : place + 1]
        starts_loop = after and before[: len(loop)] != loop and after[0][: len(loop)] == loop
        return after[0] if starts_loop else before

    def layers_at(self, address: Address, loop: Address, cached: str = "") -> Iterable[str]:
        """Those that the operation's `owner` stands for."""
        owner = self.owner(address, loop, cached)
        return self.stacks[owner].names if owner else self.blocks

    def with_aliases(self, policy: Policy) -> Policy:
        """After each rule come copies for the layers that it reaches only by another name.

        A marked matmul answers to its number too, and takes a cache's roles from its `qkv`.
        """
        aliases: list[tuple[str, str, Collection[str]]] = [
            (layer, other, SETTINGS) for layer, other in self.numbered.items() if layer != other
        ]
        for address, (role, mark) in itertools.product(self._addresses, _CACHED_IN.items()):
            if self.stacks[address].mark == mark:
                names = self.stacks[address].names
                aliases += [(name, f"{parent(name)}.qkv".lstrip("."), [role]) for name in names]
        rules = []
        for rule in policy.rules:
            copies = [
                dataclasses.replace(own, layers=glob.escape(layer), optional=True)
                for layer, alias, roles in aliases
                if rule.matches(alias) and not rule.matches(layer)
                for own in Policy(rule).about(roles).rules
            ]
            rules += [dataclasses.replace(rule, optional=True), *copies] if copies else [rule]
        return policy.with_rules(rules)
