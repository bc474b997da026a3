"""Gives the matmuls of a survey their layer names and their blocks."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gfjax.policy.cost import Work
from gfjax.policy.paths import block_indices, dotted, lineage, parent
from gfjax.transform.survey import Loops, Site, Survey
from gfjax.transform.values import Address

Template = list[Any]  # the words of a name, with a scan's address where its iteration goes
_ROWS: Address = ()  # stands for a Python loop over the rows of stacked weights
_STACK_WORD = re.compile("block|layer|stack|scan", re.IGNORECASE)


class Stack(NamedTuple):
    """The layers that one matmul stands for: one for each iteration of these scans, row-major."""

    loops: Loops
    names: list[str]


@dataclasses.dataclass(frozen=True)
class Layout:
    stacks: dict[Address, Stack]
    blocks: dict[str, int]  # of each layer, in the order that they run
    workload: dict[str, list[Work]]
    weights: dict[str, list[tuple[str, int]]]  # as `Plan` holds them


def lay_out(survey: Survey, paths: Mapping[int, str]) -> Layout:
    namer = _Namer(survey, paths)
    stacks, workload, running = {}, {}, []
    for site, template in zip(survey.matmuls.values(), namer.matmul_templates(), strict=True):
        layers = list(_expand(site, template))
        stacks[site.address] = Stack(_loops_in(site, template), [name for _, name in layers])
        for when, name in layers:
            workload[name] = [work._replace(count=work.count // len(layers)) for work in site.work]
            running.append((when, name, site.weight is not None and not site.reused))
    running.sort()
    own = [name for _, name, has_weight in running if has_weight] or [
        name for _, name, _ in running
    ]
    numbered, blocks, block = dict(zip(own, block_indices(own), strict=True)), {}, 0
    for _, name, _ in running:
        block = blocks[name] = numbered.get(name, block)

    def block_of(when: Address, name: str) -> int:
        """That of a matmul in the same layer or block, else that of the last matmul to run."""
        for ancestor in reversed(lineage(name)):
            inside = {
                numbered[other] for other in numbered if f"{other}.".startswith(f"{ancestor}.")
            }
            if len(inside) == 1:
                return inside.pop()
        return next((blocks[name] for place, name, _ in reversed(running) if place < when), 0)

    weights: dict[str, list[tuple[str, int]]] = {path: [] for path in paths.values()}
    for (leaf, _), site in sorted(survey.first_uses.items(), key=lambda use: use[0][1] or 0):
        layers = list(_expand(site, namer.template(site, paths[leaf])))
        weights[paths[leaf]] += [(name, block_of(when, name)) for when, name in layers]
    weights = {path: list(dict(row).items()) or [(path, 0)] for path, row in weights.items()}
    return Layout(stacks, blocks or {"function": 0}, workload, weights)


def _loops_in(site: Site, template: Template) -> Loops:
    return {loop: length for loop, length in site.loops.items() if loop in template}


def _expand(site: Site, template: Template) -> Iterator[tuple[Address, str]]:
    """For each iteration: a key that sorts in running order, and the name."""
    loops = _loops_in(site, template)
    for indices in itertools.product(*map(range, loops.values())):
        iteration, when = dict(zip(loops, indices, strict=True)), list(site.address)
        for loop in reversed(site.loops):
            when.insert(len(loop), iteration.get(loop, 0))
        yield tuple(when), dotted([iteration.get(word, word) for word in template])


def _common(lists: Sequence[Template]) -> Template:
    shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))
    return [words[0] for words in shared]


class _Namer:
    def __init__(self, survey: Survey, paths: Mapping[int, str]) -> None:
        self._sites, self._paths = list(survey.matmuls.values()), paths
        weights = [site.weight for site in self._sites if site.weight]
        parents = collections.Counter(parent(paths[leaf]) for leaf in {w.leaf for w in weights})
        # The final key stays where it is all that tells two weights apart.
        self._names = {
            leaf: parent(path) if parent(path) and parents[parent(path)] == 1 else path or "weight"
            for leaf, path in paths.items()
        }
        rows = collections.Counter(leaf for leaf, row in survey.first_uses if row is not None)
        self._sliced = {leaf for leaf, count in rows.items() if count > 1}
        stacked: dict[Address, set[int]] = collections.defaultdict(set)
        for site in survey.first_uses.values():
            for loop in self._varies_with(site):
                stacked[loop].add(site.weight.leaf)  # type: ignore[union-attr]
        in_matmuls = {weight.leaf for weight in weights}
        self._cuts = {
            loop: self._cut(leaves & in_matmuls, leaves)
            for loop, leaves in stacked.items()
            if leaves & in_matmuls
        }

    def _varies_with(self, site: Site) -> list[Address]:
        assert site.weight is not None
        sliced = site.weight.leaf in self._sliced and site.weight.row is not None
        return [_ROWS] * sliced + [loop for loop in site.loops if loop in site.weight.loops]

    def _cut(self, in_matmuls: set[int], stacked: set[int]) -> int:
        """After how many words the iteration goes: after the name of the stack."""
        common = _common([self._names[leaf].split(".") for leaf in in_matmuls])
        if named := [i for i, word in enumerate(common) if _STACK_WORD.search(word)]:
            return named[-1] + 1
        others = {
            a for leaf, path in self._paths.items() if leaf not in stacked for a in lineage(path)
        }
        return next(
            (n for n in range(1, len(common)) if dotted(common[:n]) not in others), len(common)
        )

    def template(self, site: Site, name: str) -> Template:
        """A weight's name, with a place for each iteration that it changes with."""
        assert site.weight is not None
        words: Template = list(name.split("."))
        loops = [loop for loop in self._varies_with(site) if loop in self._cuts]
        for loop in sorted(loops, key=lambda loop: (self._cuts[loop], loop), reverse=True):
            words.insert(self._cuts[loop], str(site.weight.row) if loop == _ROWS else loop)
        return words

    def matmul_templates(self) -> list[Template]:
        own = [
            self.template(site, self._names[site.weight.leaf]) if site.weight else []
            for site in self._sites
        ]
        counts: collections.Counter[Any] = collections.Counter()
        templates = []
        for i, site in enumerate(self._sites):
            words = own[i]
            if site.weight is None or site.reused:
                kind, prefix = ("reuse", words) if site.weight else ("matmul", self._around(i, own))
                counts[kind, *prefix] += 1
                words = [*prefix, f"{kind}{counts[kind, *prefix]}"]
            templates.append(words)
        return templates

    def _around(self, i: int, own: list[Template]) -> Template:
        """What the names of the weighted matmuls before and after a weightless one share."""
        before, after = (next(filter(None, side), []) for side in (own[i::-1], own[i:]))
        shared = _common([before, after])
        stacks = [loop for loop in self._sites[i].loops if loop in self._cuts]
        if stacks and stacks[-1] not in shared:
            sibling = next((words for words in own if stacks[-1] in words), None)
            return shared if sibling is None else sibling[: sibling.index(stacks[-1]) + 1]
        return shared
