"""`Scanner`: it runs a scan or a whole search on a target, and makes no measurement twice."""

import collections
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gfjax.analysis.fisher import SERVED_ROLES
from gfjax.errors import warn_of
from gfjax.files import fingerprint
from gfjax.policy import Plan, Policy
from gfjax.policy.export import as_data
from gfjax.progress import Progress
from gfjax.results.costs import silicon_of
from gfjax.results.runs import environment
from gfjax.results.scores import RoleScan, ScanResults, SearchResults, Sensitivity
from gfjax.rounding.quantizer import Quantizer
from gfjax.search.algorithm import Attempt, Search
from gfjax.search.scans import GradientScan, NoiseScan, SensitivityScan
from gfjax.search.schedules import SIZED, Schedule, SearchSpace, counted_format, needs_data
from gfjax.search.target import QUICK, SearchTarget
from gfjax.search.within_size import SearchWithinSize

Entries = MutableMapping[str, Any]
_PREDICTED = "backward pass"  # a kind of entry


class Limit(NamedTuple):
    """A search's budget."""

    of: str  # `mb`, or else the measure of damage
    value: float


class Journal(NamedTuple):
    """A target's measurements. A search is deterministic, so a repeated one can replay them."""

    target: SearchTarget
    space: SearchSpace
    entries: Entries
    on_step: Callable[[str], None]  # told the kind of each new measurement

    def _stored(self, find: Callable[[], Any], kind: str, formats: Schedule) -> Any:
        key = f"{kind} {fingerprint([as_data(quantizer, named=False) for quantizer in formats])}"
        if key not in self.entries:
            self.on_step(kind)
            self.entries[key] = find()
        return _numbers(self.entries[key])

    def _measured(self, measure: Callable[[Policy], Any], kind: str, schedule: Schedule) -> Any:
        return self._stored(lambda: measure(self.space.policy(schedule)), kind, schedule)

    def probe(self, schedule: Schedule) -> float:
        return self._measured(self.target.probe, "probe", schedule)

    def trial(self, schedule: Schedule) -> float:
        return self._measured(self.target.trial, "trial", schedule)

    def verify(self, schedule: Schedule) -> list[float]:
        return self._measured(self.target.verify, "verification", schedule)

    def predict(self, formats: Sequence[Quantizer]) -> np.ndarray:
        # A look-up has no matmul to estimate by, so its entries are left to be measured.
        layers = [name for name in self.space.layers if not self.space.looks_up(name)]
        role = "weights" if self.space.role == SIZED else self.space.role

        def find() -> object:
            table = self.target.predict(role, layers, formats).tolist() if layers else []
            found = dict(zip(layers, table, strict=True))
            return [found.get(name, [None] * len(formats)) for name in self.space.layers]

        return np.array(self._stored(find, _PREDICTED, tuple(formats)))


def _numbers(entry: Any) -> Any:
    """With Inf in the place of NaN, and of the None that a file has for both."""
    if isinstance(entry, list):
        return list(map(_numbers, entry))
    return entry if entry is not None and math.isfinite(entry) else math.inf


class Scanner(NamedTuple):
    target: SearchTarget
    scan: str  # `auto`, or the name of a kind of scan
    display: Progress
    entries_of: Callable[[SearchSpace], Entries] = lambda space: {}  # what is measured already

    def sensitivity(self, spaces: Sequence[SearchSpace]) -> ScanResults:
        scans = {}
        for space in spaces:
            with self._scanning(space) as (scan, _):
                scans[space.role] = scan.results()
        return self._scan_results(spaces[0], scans)

    def search(self, space: SearchSpace, limit: Limit) -> tuple[SearchResults, Plan]:
        """With the winner's plan."""
        kind, budget = Search, limit.value
        if limit.of == "mb":
            whole_bytes = math.floor(round(limit.value * 1e6, 3))
            kind, budget = SearchWithinSize, 8 * whole_bytes / self.target.parameters
        steps = self.target.effort.steps(len(space.formats))
        with self._scanning(space, steps) as (scan, journal):
            search = kind(scan, budget, self.target.effort, journal.trial, journal.verify)
            winner = search.run()
            policy = space.policy(winner.schedule)
            self.target.leave_evidence(policy)
            plan = self.target.resolve(policy).plan
            return self._search_results(search, winner, plan, limit), plan

    @contextlib.contextmanager
    def _scanning(
        self, space: SearchSpace, steps: int | None = None
    ) -> Iterator[tuple[SensitivityScan, Journal]]:
        """Makes the measurements that every use of a scan begins with. About `steps` follow."""
        counts: collections.Counter[str] = collections.Counter()
        narrowest = min(space.formats, key=lambda candidate: counted_format(candidate).format.bits)
        warn_of(self.target.resolve(space.policy(space.uniform(narrowest))).plan.shortfalls())
        if entries := self.entries_of(space):
            self.display.say(f"Reusing {len(entries)} stored measurement(s).")

        def note() -> str:
            return ", ".join(f"{name} {count}" for name, count in counts.items())

        def on_step(kind: str) -> None:
            counts[kind] += 1
            begun = counts["trial"] + counts["verification"]
            advance(min(begun, steps) - 1 if begun and steps else None, note())
            if kind != "probe" or counts[kind] % 50 == 1:
                self.display.log(f"{space.role}: {kind} {counts[kind]}")

        journal = Journal(self.target, space, entries, on_step)
        scan = self._new_scan(space, journal)
        with self.display.bar(f"{space.role}, layer by layer", len(space.layers)) as advance:
            scan.begin(lambda done: advance(done, note()))
        label = f"{space.role}, schedules" if steps else space.role
        with self.display.bar(label, steps) as advance:
            yield scan, journal

    def _new_scan(self, space: SearchSpace, journal: Journal) -> SensitivityScan:
        if (kind := self.scan) == "auto":
            is_quick = len(space.layers) * len(space.formats) * self.target.probe_work <= QUICK
            is_served = self.target.measure == "kl" and space.role in (*SERVED_ROLES, SIZED)
            is_served &= not any(map(needs_data, space.formats))
            # A search that is under way goes on as it began, and so comes to the same answer.
            had_gradients = any(key.startswith(_PREDICTED) for key in journal.entries)
            by_gradient = is_served and (had_gradients or not journal.entries)
            kind = "direct" if is_quick else "gradient" if by_gradient else "estimate"
        if kind == "gradient":
            return GradientScan(space, journal.probe, journal.predict)
        return (SensitivityScan if kind == "direct" else NoiseScan)(space, journal.probe)

    def _scan_results(self, space: SearchSpace, scans: dict[str, RoleScan]) -> ScanResults:
        target, formats = self.target, list(map(str, space.formats))
        return ScanResults(
            name=target.name,
            task=target.task,
            bos=target.bos,
            seen=target.seen,
            unseen=target.unseen,
            sensitivity=Sensitivity(measure=target.probed, formats=formats, roles=scans),
            **environment(),
        )

    def _search_results(
        self, search: Search, winner: Attempt, plan: Plan, limit: Limit
    ) -> SearchResults:
        space, target, measure = search.space, self.target, self.target.measure
        marks = {str(each): space.uniform(each) for each in space.formats}
        marks["golden"] = space.golden()
        marks["searched" if search.holds(winner) else "closest"] = winner.schedule

        @functools.cache
        def costs(schedule: Schedule) -> dict[str, Any]:
            resolved = target.resolve(space.policy(schedule))
            given = resolved.plan, target.workload, target.examples, target.memory
            found = silicon_of(*given, training=target.training) | {"bits": space.bits(schedule)}
            if space.cost == "weight-bytes":
                found["weight_bytes"] = resolved.weight_bytes(target.params)
            return found

        def point(schedule: Schedule, degradation: float) -> dict[str, Any]:
            return costs(schedule) | {measure: degradation}

        def verified(attempt: Attempt) -> dict[str, Any]:
            found = point(attempt.schedule, statistics.fmean(attempt.values))
            met = search.holds(attempt)
            return found | {"bound": attempt.bound, "met": met, "values": attempt.values}

        checked = {attempt.schedule: verified(attempt) for attempt in search.attempts}
        scanned = self._scan_results(space, {space.role: search.scan.results()})
        content = {
            "role": space.role,
            "cost": space.cost,
            "measure": measure,
            **(
                {"budget": limit.value}
                if limit.of != "mb"
                else {"budget": None, "max_mb": limit.value}
            ),
            "energy_per": target.energy_per,
            "memory": target.memory,
            **({"calibration": target.calibration} if target.calibration else {}),
            "policy": [space.rule_as_data(*rule) for rule in space.rules(winner.schedule)],
            "schedule": {layer: str(q) for layer, q in space.by_layer(winner.schedule).items()},
            "attempts": list(map(verified, search.attempts)),
            "arms": {
                name: point(each, search.trial(each)) | {"verified": checked.get(each)}
                for name, each in marks.items()
            },
            "frontier": [point(*each) for each in search.frontier()],
            "warnings": plan.warnings(),
        }
        return SearchResults.model_validate(dict(scanned) | verified(winner) | content)
