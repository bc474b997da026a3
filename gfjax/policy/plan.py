"""`Plan`: a policy resolved against the layers of one model."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gfjax.errors import GfjaxError, nearest
from gfjax.policy.policy import Policy, lineage, within
from gfjax.policy.precision import ROLES, Precision, Rounders, choose_rounders

# In float32, step / steps may fall just short of a phase's start: XLA multiplies by 1 / steps.
_SLACK = 1 - 2**-22


@dataclass(frozen=True)
class Plan:
    """Each layer's precision in each phase of a run. Phase i begins at time `starts[i]`."""

    starts: tuple[float, ...]
    layers: dict[str, tuple[Precision, ...]]

    @staticmethod
    def of(policy: Policy, paths: Sequence[str]) -> "Plan":
        """Resolves a policy for these layers, which are in the order that they run."""
        blocks = block_indices(paths)
        count = max(blocks) + 1
        depths = {path: block / count for path, block in zip(paths, blocks, strict=True)}
        _check_fit(policy, depths, count)
        times = sorted({0.0, *(edge for rule in policy.rules for edge in rule.time)} - {1.0})
        starts: list[float] = []
        phases: list[list[Precision]] = []
        for time in times:
            phase = [policy.precision(path, depth=d, time=time) for path, d in depths.items()]
            if not phases or phase != phases[-1]:
                starts.append(time)
                phases.append(phase)
        return Plan(tuple(starts), dict(zip(paths, zip(*phases, strict=True), strict=True)))

    def phase(self, time: Any) -> int:
        """The index of the phase in force."""
        if not 0 <= time <= 1:
            raise GfjaxError(f"time is step / steps, from 0 to 1; got {time}")
        slack = 1 if isinstance(time, int | float) else _SLACK
        return sum(bool(time >= start * slack) for start in self.starts[1:])

    def phase_ends(self, steps: int) -> list[int]:
        """For each phase, the first step after it. Steps count from 0."""
        firsts = [bisect.bisect_left(range(steps), t, key=lambda i: i / steps) for t in self.starts]
        return [*firsts[1:], steps]

    @property
    def spans(self) -> list[tuple[float, float]]:
        return list(itertools.pairwise([*self.starts, 1.0]))

    def _stretches(self, path: str) -> tuple[tuple[float, float, Precision], ...]:
        """(start, end, precision) for each time that this layer's precision stays the same."""
        stretches = []
        phases = zip(self.spans, self.layers[path], strict=True)
        for precision, group in itertools.groupby(phases, lambda phase: phase[1]):
            spans = [span for span, _ in group]
            stretches.append((spans[0][0], spans[-1][1], precision))
        return tuple(stretches)

    def summary(self) -> list[tuple[str, str, str]]:
        """Rows of (layers, time, precision), with layers that go together named together."""
        groups: dict[Any, list[str]] = {}
        for path in self.layers:
            groups.setdefault(self._stretches(path), []).append(path)
        return [
            ("" if i else _name_group(paths, list(self.layers)), f"{start:g} to {end:g}", str(p))
            for stretches, paths in groups.items()
            for i, (start, end, p) in enumerate(stretches)
        ]

    def as_data(self) -> dict[str, list[dict[str, Any]]]:
        """For each layer, a list of times with the name of each role's format."""
        return {
            path: [
                {"time": [start, end]} | {role: str(getattr(p, role) or "fp32") for role in ROLES}
                for start, end, p in self._stretches(path)
            ]
            for path in self.layers
        }

    def rounders(self, time: Any) -> dict[str, Rounders]:
        """Each layer's precision as data, not yet seeded. The time may be traced."""
        index: Any = 0
        if isinstance(time, jax.core.Tracer):
            schedules = self.layers
            index = sum(jnp.int32(time >= start * _SLACK) for start in self.starts[1:])
        else:
            phase = self.phase(time)
            schedules = {path: (row[phase],) for path, row in self.layers.items()}
        compiled = {row: choose_rounders(row, index) for row in dict.fromkeys(schedules.values())}
        return {path: compiled[row] for path, row in schedules.items()}


def block_indices(paths: Sequence[str]) -> list[int]:
    """The block of each layer, counted from 0.

    A block is a path up to its first whole number. What precedes the blocks counts as the
    first, and any other layer as the block before it. With no numbers, each layer is a block.
    """
    found = [re.match(r"((?:[^.]+\.)*?)(\d+)(?:\.|$)", path) for path in paths]
    if not any(found):
        return list(range(len(paths)))
    stacks = list(dict.fromkeys(match[1] for match in found if match))
    keys = [(stacks.index(match[1]), int(match[2])) if match else None for match in found]
    order = {key: i for i, key in enumerate(sorted({key for key in keys if key}))}
    blocks = [0]
    for key in keys:
        blocks.append(order[key] if key else blocks[-1])
    return blocks[1:]


def _any_block(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)


def _name_group(paths: list[str], everything: list[str]) -> str:
    """The shortest globs that cover these layers and no other."""
    others = {name for path in everything if path not in paths for name in lineage(path)}
    if not others:
        return "all"
    others |= set(map(_any_block, others))
    names = (
        next((n for a in lineage(path) for n in (_any_block(a), a) if n not in others), path)
        for path in paths
    )
    return ", ".join(dict.fromkeys(names))


def _check_fit(policy: Policy, depths: dict[str, float], blocks: int) -> None:
    if policy.blocks not in (None, blocks):
        raise GfjaxError(
            f"per_block has {policy.blocks} entries, but the model has {blocks} blocks; "
            "give one entry for each block"
        )
    for rule in policy.rules:
        matched = [depth for path, depth in depths.items() if rule.matches(path)]
        if rule.optional:
            continue
        if not matched:
            names = dict.fromkeys(name for path in depths for name in lineage(path))
            globs = map(_any_block, names)
            choices = dict.fromkeys(names if re.search(r"\d", rule.layers) else [*globs, *names])
            raise GfjaxError(
                f"the glob {rule.layers!r} matches no layer; the nearest names are "
                f"{nearest(rule.layers, choices, 3)}. Fix it, or mark the rule optional"
            )
        if not any(within(depth, rule.depth) for depth in matched):
            raise GfjaxError(
                f"no layer that {rule.layers!r} matches has a depth in {list(rule.depth)}: they "
                f"lie at {', '.join(f'{d:.3g}' for d in sorted(set(matched)))}. "
                "Widen the range, or mark the rule optional"
            )
