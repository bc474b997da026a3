"""The names of a traced program's layers."""

import collections
import dataclasses
import glob
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import JaxprEqn

from gfjax.policy import Policy, Rule
from gfjax.policy.paths import dotted, lineage, parent
from gfjax.policy.precision import SETTINGS
from gfjax.transform.scope import Matmul
from gfjax.transform.values import Address, Origin

Word = TypeVar("Word")
Loops = dict[Address, int]  # scans and their lengths, the outermost first
Template = list[str | Address]  # a name's words, with a scan's address where its iteration goes
_ROWS: Address = ()  # stands for a Python loop over the rows of stacked weights
_STACK_WORD = re.compile("block|layer|stack|scan", re.IGNORECASE)
_MARK = "gfjax_layer_"
OWNER = "owner"  # the mark of a layer that uses its own weight again


@dataclasses.dataclass
class Occurrence:
    """A place where a matmul runs, or where a weight meets data in some other way."""

    address: Address
    loops: Loops  # all that enclose it
    weight: Origin | None
    reused: bool = False  # its weight has been used before
    matmuls: list[Matmul] = dataclasses.field(default_factory=list)
    is_custom: bool = False  # it lies in a function with a derivative rule of its own

    @property
    def mark(self) -> str:
        return "" if self.is_custom else self.matmuls[0].mark


FirstUses = dict[tuple[int, int | None], Occurrence]  # by leaf and row


def marked(name: str) -> AbstractContextManager[object]:
    """Around a `gf.nn` layer's matmul, so that a trace gives it the name that the layer has."""
    return jax.named_scope(_MARK + name)


def mark_of(eqn: JaxprEqn) -> str:
    found = re.search(rf"{_MARK}(\w+)", str(eqn.source_info.name_stack))
    return found[1] if found else ""


def loops_in(use: Occurrence, template: Template) -> Loops:
    return {loop: length for loop, length in use.loops.items() if loop in template}


def expand(use: Occurrence, template: Template) -> Iterator[tuple[Address, str]]:
    """For each iteration: a key that sorts in running order, and the name."""
    loops = loops_in(use, template)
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


class Namer:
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

    def matmul_templates(self, *, by_mark: bool) -> list[Template]:
        """A matmul with no weight of its own goes by its mark, or else by a number."""
        own = [
            self.template(use, self._names[use.weight.leaf]) if use.weight else []
            for use in self._uses
        ]
        counts: collections.Counter[tuple[str | Address, ...]] = collections.Counter()
        templates = []
        for i, use in enumerate(self._uses):
            words = own[i] if use.weight else self._around(i, own)
            kind = "reuse" if use.reused else "" if use.weight else "matmul"
            if by_mark and use.mark:
                words = _with_mark(words, use)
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


def _with_mark(words: Template, use: Occurrence) -> Template:
    if use.mark == OWNER:
        return words
    return [*words[:-1], use.mark] if use.weight else [*words, use.mark]


class Alias(NamedTuple):
    """Another name by which rules reach a layer."""

    layer: str
    name: str
    roles: Collection[str] = SETTINGS


def with_aliases(policy: Policy, aliases: Sequence[Alias]) -> Policy:
    """After each rule come copies for the layers that it reaches only by an alias."""
    rules = []
    for rule in policy.rules:
        copies = [
            Rule(glob.escape(alias.layer), own.precision, **_scope(rule))
            for alias in aliases
            if rule.matches(alias.name) and not rule.matches(alias.layer)
            for own in Policy(rule).about(alias.roles).rules
        ]
        rules += [Rule(rule.layers, rule.precision, **_scope(rule)), *copies] if copies else [rule]
    return policy.with_rules(rules)


def _scope(rule: Rule) -> dict[str, Any]:
    return {"depth": rule.depth, "time": rule.time, "optional": True}
