"""`Scanner`: it runs a scan or a whole search on a target, and gives the results."""

import collections
import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gfjax.analysis.fisher import SERVED_ROLES
from gfjax.errors import warn_of
from gfjax.policy import Plan
from gfjax.progress import Progress
from gfjax.results.runs import environment
from gfjax.results.scores import (
    CostPoint,
    RoleScan,
    ScanResults,
    SearchedArm,
    SearchResults,
    Sensitivity,
    Verified,
)
from gfjax.search.algorithm import Attempt, Search
from gfjax.search.journal import Entries, Journal
from gfjax.search.scans import GradientScan, NoiseScan, SensitivityScan
from gfjax.search.schedules import SIZED, Schedule, SearchSpace, counted_format
from gfjax.search.target import QUICK, SearchTarget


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

    def search(self, space: SearchSpace, budget: float) -> tuple[SearchResults, Plan]:
        """With the winner's plan."""
        with self._scanning(space) as (scan, journal):
            search = Search(scan, budget, self.target.effort, journal.trial, journal.verify)
            winner = search.run()
            policy = space.policy(winner.schedule)
            self.target.leave_evidence(policy)
            plan = self.target.resolve(policy).plan
            return self._search_results(search, winner, plan), plan

    @contextlib.contextmanager
    def _scanning(self, space: SearchSpace) -> Iterator[tuple[SensitivityScan, Journal]]:
        """Makes the measurements that every use of a scan begins with."""
        counts: collections.Counter[str] = collections.Counter()
        narrowest = min(space.formats, key=lambda candidate: counted_format(candidate).format.bits)
        warn_of(self.target.resolve(space.policy(space.uniform(narrowest))).plan.shortfalls())
        if entries := self.entries_of(space):
            self.display.say(f"Reusing {len(entries)} stored measurement(s).")
        with self.display.bar(space.role, len(space.layers)) as advance:

            def note() -> str:
                return ", ".join(f"{name} {count}" for name, count in counts.items())

            def on_step(kind: str) -> None:
                counts[kind] += 1
                advance(None, note())
                if kind != "probe" or counts[kind] % 50 == 1:
                    self.display.log(f"{space.role}: {kind} {counts[kind]}")

            journal = Journal(self.target, space, entries, on_step)
            scan = self._new_scan(space, journal)
            scan.begin(lambda done: advance(done, note()))
            yield scan, journal

    def _new_scan(self, space: SearchSpace, journal: Journal) -> SensitivityScan:
        if (kind := self.scan) == "auto":
            is_quick = len(space.layers) * len(space.formats) * self.target.probe_work <= QUICK
            is_served = self.target.measure == "kl" and space.role in (*SERVED_ROLES, SIZED)
            # A search that is under way goes on as it began, and so comes to the same answer.
            by_gradient = is_served and not journal.began_without_gradients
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

    def _search_results(self, search: Search, winner: Attempt, plan: Plan) -> SearchResults:
        space, target = search.space, self.target
        measure: Any = target.measure
        marks = {str(each): space.uniform(each) for each in space.formats}
        marks["golden"] = space.golden()
        marks["searched" if winner.bound <= search.budget else "closest"] = winner.schedule

        def point(schedule: Schedule, degradation: float) -> dict[str, Any]:
            found = {"bits": space.bits(schedule), measure: degradation}
            if space.sizes:
                resolved = target.resolve(space.policy(schedule))
                found["weight_bytes"] = resolved.weight_bytes(target.params)
            return found

        def verified(attempt: Attempt) -> Verified:
            return Verified(
                **point(attempt.schedule, statistics.fmean(attempt.values)),
                bound=attempt.bound,
                met=attempt.bound <= search.budget,
                values=list(attempt.values),
            )

        checked = {attempt.schedule: verified(attempt) for attempt in search.attempts}
        frontier = [{"bits": bits, measure: value} for bits, value in search.frontier()]
        return SearchResults(
            **dict(self._scan_results(space, {space.role: search.scan.results()})),
            **verified(winner).model_dump(exclude_unset=True),
            role=space.role,
            cost="weight-bytes" if space.sizes else "bits",
            measure=measure,
            budget=search.budget,
            policy=[space.rule_as_data(*rule) for rule in space.rules(winner.schedule)],
            schedule={layer: str(each) for layer, each in space.by_layer(winner.schedule).items()},
            attempts=list(map(verified, search.attempts)),
            arms={
                name: SearchedArm(**point(each, search.trial(each)), verified=checked.get(each))
                for name, each in marks.items()
            },
            frontier=[CostPoint.model_validate(each) for each in frontier],
            warnings=plan.warnings(),
        )
