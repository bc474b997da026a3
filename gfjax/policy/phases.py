"""`Phases`: each layer's precision over time, and its rounders at one time."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp

from gfjax.errors import GfjaxError
from gfjax.policy.policy import Policy
from gfjax.policy.precision import Precision
from gfjax.policy.rounders import Rounders
from gfjax.rounding.bits import Int32

# In float32, step / steps may fall just short of a phase's start: XLA multiplies by 1 / steps.
_SLACK = 1 - 2**-22
T = TypeVar("T")
Time = float | jax.Array  # step / steps
Stretch = tuple[float, float, Precision]


@dataclass(frozen=True, repr=False)
class Phases:
    """Phase i of a run begins at time `starts[i]`."""

    starts: tuple[float, ...]
    layers: dict[str, tuple[Precision, ...]]
    policy: Policy
    blocks: tuple[int, ...]  # each layer's

    @property
    def depths(self) -> dict[str, float]:
        count = max(self.blocks) + 1
        return {path: block / count for path, block in zip(self.layers, self.blocks, strict=True)}

    def phase(self, time: Time) -> int:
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

    def _stretches(self, path: str) -> tuple[Stretch, ...]:
        """(start, end, precision) for each time that this layer's precision stays the same."""
        stretches = []
        phases = zip(self.spans, self.layers[path], strict=True)
        for precision, group in itertools.groupby(phases, lambda phase: phase[1]):
            spans = [span for span, _ in group]
            stretches.append((spans[0][0], spans[-1][1], precision))
        return tuple(stretches)

    def at(
        self,
        time: Time,
        compile: Callable[[Precision], T],
        choose: Callable[..., T],
        among: Sequence["Phases"] = (),
    ) -> dict[str, T]:
        """Each layer's precision at a time that may be traced, as run-time data, not yet seeded.

        Given `among`, one program serves any plan that takes each layer from one of those.
        """
        index: Int32 = -1
        if isinstance(time, jax.core.Tracer):
            schedules = self.layers
            index = sum(jnp.int32(time >= start * _SLACK) for start in self.starts[1:])
        else:
            phase = self.phase(time)
            schedules = {
                path: (*(other.layers[path][-1] for other in among), row[phase])
                for path, row in self.layers.items()
            }
        compile = functools.cache(compile)
        compiled = functools.cache(lambda row: choose([compile(each) for each in row], index))
        return {path: compiled(row) for path, row in schedules.items()}

    def rounders(
        self, time: Time, *, shared: bool = True, among: Sequence["Phases"] = ()
    ) -> dict[str, Rounders]:
        """The roles that act during a pass. See `Rounders.of` for `shared`."""
        return self.at(time, functools.partial(Rounders.of, shared=shared), Rounders.choose, among)
