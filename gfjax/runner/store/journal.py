"""`Journal`: the stored measurements of a search."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gfjax.analysis.roles import Candidate
from gfjax.files import fingerprint
from gfjax.policy import Policy
from gfjax.policy.export import as_data
from gfjax.rounding.quantizer import Quantizer
from gfjax.runner.store.measurements import read_measured, write_measured
from gfjax.runner.store.runs import schedule_of
from gfjax.search.schedules import SIZED, Schedule, SearchSpace
from gfjax.search.target import SearchTarget, scales_of

# Raise it with any change that moves a forward pass. A config's identity has training's version.
_FORWARD_VERSION = 1
_PREDICTED = "backward pass"  # a kind of entry in the journal


class Journal:
    """A search is deterministic, so a repeated one replays them and goes on from where they end."""

    def __init__(
        self,
        folder: Path,
        subject: SearchTarget,
        space: SearchSpace,
        on_step: Callable[[str], None],
    ) -> None:
        # The program may move the last bit of a measurement, and the reference's with it.
        program = [schedule_of(each) for each in subject.among]
        name = fingerprint([_FORWARD_VERSION, subject.identity, space.role, space.layers, program])
        self._path = folder / "measurements" / f"{name}.json"
        self._entries = (read_measured(self._path) or {}).get("entries", {})
        self._subject, self._space, self._on_step = subject, space, on_step

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def began_without_gradients(self) -> bool:
        return bool(self._entries) and not any(key.startswith(_PREDICTED) for key in self._entries)

    def _entry(self, measure: Callable[[Policy], Any], kind: str, schedule: Schedule) -> Any:
        return self._stored(lambda: measure(self._space.policy(schedule)), kind, schedule)

    def _stored(self, find: Callable[[], Any], kind: str, formats: Sequence[Candidate]) -> Any:
        key = f"{kind} {fingerprint([as_data(quantizer, named=False) for quantizer in formats])}"
        if any(scale.two_level for each in formats for scale in scales_of(each)):
            key += " with subnormal scales"  # which the first release's figures lack
        if key not in self._entries:
            self._on_step(kind)
            self._entries[key] = find()
            write_measured(self._path, {"entries": self._entries})
        return self._entries[key]

    def predict(self, formats: Sequence[Quantizer]) -> np.ndarray:
        space = self._space
        # A look-up has no matmul to estimate by, so its entries are left to be measured.
        layers = [name for name in space.layers if not space.looks_up(name)]
        role = "weights" if space.role == SIZED else space.role

        def find() -> object:
            table = self._subject.predict(role, layers, formats).tolist() if layers else []
            found = dict(zip(layers, table, strict=True))
            return [found.get(name, [None] * len(formats)) for name in space.layers]

        rows = self._stored(find, _PREDICTED, formats)
        return np.array([list(map(_number, row)) for row in rows])

    def probe(self, schedule: Schedule) -> float:
        return _number(self._entry(self._subject.probe, "probe", schedule))

    def trial(self, schedule: Schedule) -> float:
        return _number(self._entry(self._subject.trial, "trial", schedule))

    def verify(self, schedule: Schedule) -> list[float]:
        return list(map(_number, self._entry(self._subject.verify, "verification", schedule)))


def _number(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf
