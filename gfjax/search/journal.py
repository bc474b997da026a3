"""`Journal`: a target's measurements, each of which is made only once."""

import dataclasses
import math
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from gfjax.analysis.roles import Candidate
from gfjax.files import fingerprint
from gfjax.policy import Policy
from gfjax.policy.export import as_data
from gfjax.rounding.quantizer import Quantizer
from gfjax.search.schedules import SIZED, Schedule, SearchSpace
from gfjax.search.target import SearchTarget

Entries = MutableMapping[str, Any]
_PREDICTED = "backward pass"  # a kind of entry


@dataclasses.dataclass(frozen=True)
class Journal:
    """A search is deterministic, so a repeated one replays them and goes on from where they end."""

    target: SearchTarget
    space: SearchSpace
    entries: Entries
    on_step: Callable[[str], None]  # told the kind of each new measurement

    @property
    def began_without_gradients(self) -> bool:
        return bool(self.entries) and not any(key.startswith(_PREDICTED) for key in self.entries)

    def _entry(self, measure: Callable[[Policy], Any], kind: str, schedule: Schedule) -> Any:
        return self._stored(lambda: measure(self.space.policy(schedule)), kind, schedule)

    def _stored(self, find: Callable[[], Any], kind: str, formats: Sequence[Candidate]) -> Any:
        key = f"{kind} {fingerprint([as_data(quantizer, named=False) for quantizer in formats])}"
        if key not in self.entries:
            self.on_step(kind)
            self.entries[key] = find()
        return self.entries[key]

    def predict(self, formats: Sequence[Quantizer]) -> np.ndarray:
        space = self.space
        # A look-up has no matmul to estimate by, so its entries are left to be measured.
        layers = [name for name in space.layers if not space.looks_up(name)]
        role = "weights" if space.role == SIZED else space.role

        def find() -> object:
            table = self.target.predict(role, layers, formats).tolist() if layers else []
            found = dict(zip(layers, table, strict=True))
            return [found.get(name, [None] * len(formats)) for name in space.layers]

        rows = self._stored(find, _PREDICTED, formats)
        return np.array([list(map(_number, row)) for row in rows])

    def probe(self, schedule: Schedule) -> float:
        return _number(self._entry(self.target.probe, "probe", schedule))

    def trial(self, schedule: Schedule) -> float:
        return _number(self._entry(self.target.trial, "trial", schedule))

    def verify(self, schedule: Schedule) -> list[float]:
        return list(map(_number, self._entry(self.target.verify, "verification", schedule)))


def _number(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf
