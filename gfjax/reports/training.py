"""An experiment's results in sentences and tables, for both the terminal and the page."""

import statistics
from collections.abc import Iterator

from gfjax.analysis.statistics import INCONCLUSIVE
from gfjax.reports.costs import SIZE, cost_cells, cost_record
from gfjax.reports.tables import (
    MOST_NAMED,
    ReportTable,
    Terms,
    by_chance,
    cell,
    equivalent,
    inconclusive,
    listed,
    margin_note,
    span,
    still_open,
    where,
)
from gfjax.results.runs import Delta, Point, RunResults, TrainedArm, label

Arms = dict[str, TrainedArm]
# If every seed puts an arm so many `Example.loss_unit`s behind, that is said whatever the interval.
_PLAIN_GAP = 0.1
_MOMENTS = {"mu": "Adam's first moment", "nu": "Adam's second moment", "trace": "the momentum"}


def mean_of(values: list[float | None]) -> float | None:
    """None if any is missing."""
    finite = [value for value in values if value is not None]
    return statistics.fmean(finite) if finite and finite == values else None


def _first_divergence(arm: TrainedArm) -> int:
    return min(step for step in arm.diverged_at if step)


def _divergence(arm: TrainedArm) -> str:
    if not arm.diverged_at:
        return "diverged at every value that was tried"
    failed, step = sum(map(bool, arm.diverged_at)), _first_divergence(arm)
    first = where(arm.diverged_in[arm.diverged_at.index(step)])
    return f"diverged in {failed} of {len(arm.diverged_at)} runs, first at step {step}{first}"


def finding(results: RunResults, unit: float) -> str:
    """What the experiment found, in plain sentences. `unit` is `Example.loss_unit`."""
    baseline, arms, margin = results.baseline, results.arms, results.margin
    terms = Terms.of(results.task)
    others = {name: arm for name, arm in arms.items() if name != baseline}
    sentences = [_not_learned(results)] if results.beats_constant is False else []
    for verdict in ("worse", "better"):
        gaps = {n: abs(a.delta.mean or 0) for n, a in others.items() if a.verdict == verdict}
        if len(gaps) > MOST_NAMED:
            sizes = terms.amount(f"{min(gaps.values()):.2g} to {max(gaps.values()):.2g}")
            sentences.append(f"{len(gaps)} arms are {verdict} than {baseline}, by {sizes}.")
            continue
        sentences += [
            f"{name} is {verdict} than {baseline} by {terms.amount(f'{gap:.2g}')}."
            for name, gap in gaps.items()
        ]
    diverged = [name for name, arm in others.items() if arm.status == "diverged"]
    if is_many := len(diverged) > MOST_NAMED:
        sentences.append(f"{len(diverged)} arms diverged.")
    for name, arm in arms.items():
        if arm.status == "diverged" and (name == baseline or not is_many):
            ending = ", so no arm can be compared with it" if name == baseline and others else ""
            sentences.append(f"{name} {_divergence(arm)}{ending}.")
    if alike := [name for name, arm in others.items() if arm.verdict == "equivalent"]:
        sentences.append(equivalent(alike, baseline, margin))
    sentences += [*_undecided(results, unit), *_accuracies(baseline, others), *_edges(results)]
    if results.max_seeds is None:
        sentences += by_chance(sum(arm.delta.low is not None for arm in others.values()))
    lone = [n for n, a in others.items() if a.verdict is None and a.delta.mean is not None]
    if lone and results.max_seeds is None:
        sentences.append(
            f"One seed gives no interval, so there is no verdict on {listed(lone)} against "
            f"{baseline}: that takes two or more."
        )
    if unfinished := [name for name, arm in arms.items() if arm.status == "incomplete"]:
        sentences.append(f"Runs of {listed(unfinished)} are unfinished; run the command again.")
    return " ".join(sentences) or f"{baseline} is the only arm, so there is nothing to compare."


def _not_learned(results: RunResults) -> str:
    losses = [loss for loss in results.arms[results.baseline].val_loss if loss is not None]
    return (
        f"{results.baseline} does no better than a constant prediction, with a loss of "
        f"{statistics.fmean(losses):.4g} against {results.constant_loss:.4g}, so these runs cannot "
        "show that a format is harmless. Check the data, train.steps and train.lr."
    )


def needs_more_seeds(results: RunResults) -> bool:
    """Whether `seeds: auto` could settle what a fixed number of them has not."""
    others = (arm for name, arm in results.arms.items() if name != results.baseline)
    is_unclear = any(arm.verdict == INCONCLUSIVE for arm in others)
    return is_unclear and results.max_seeds is None and results.beats_constant is not False


def _undecided(results: RunResults, unit: float) -> Iterator[str]:
    baseline, arms, margin = results.baseline, results.arms, results.margin
    others = {name: arm for name, arm in arms.items() if name != baseline}
    unclear = [name for name, arm in others.items() if arm.verdict == INCONCLUSIVE]
    if needs_more_seeds(results):
        yield inconclusive(unclear, baseline, margin, "seeds")
    ended = {name: arm for name, arm in others.items() if arm.open and arm.status == "ok"}
    if ended and results.max_seeds is not None:
        # A report with another margin or baseline may reopen an arm that had stopped early.
        is_spent = all(len(arm.gaps(arms[baseline])) == results.max_seeds for arm in ended.values())
        when = f"At max_seeds={results.max_seeds}" if is_spent else "On the seeds so far"
        yield still_open({name: arm.delta for name, arm in ended.items()}, baseline, margin, when)
    for name in unclear:
        if min(each := arms[name].gaps(arms[baseline])) > _PLAIN_GAP * unit:
            gaps = f"{min(each):.2g} to {max(each):.2g}"
            yield f"With every seed, {name} ends {gaps} above {baseline}."


def _edges(results: RunResults) -> Iterator[str]:
    """However many they are, the arms are named, since the table does not mark them."""
    for key in results.tune:
        if names := [name for name, arm in results.arms.items() if key in arm.tuned_at_edge]:
            named = listed(names) if len(names) <= MOST_NAMED else ", ".join(names)
            yield (
                f"The best {key} of {named} lies at the edge of its list, so a better one may lie "
                "beyond it; widen the list."
            )


def _accuracies(baseline: str, others: Arms) -> Iterator[str]:
    """Of the arms whose interval for the accuracy leaves out zero.

    A few seeds may all differ by the same count, and an interval of no width shows nothing.
    """
    for sign, word in ((-1, "less"), (1, "more")):
        points = {
            name: 100 * abs(delta.low + delta.high) / 2
            for name, arm in others.items()
            if (delta := arm.accuracy_delta) and delta.low and delta.high
            if min(sign * delta.low, sign * delta.high) > 0 and delta.high - delta.low > 1e-9
        }
        if len(points) > MOST_NAMED:
            yield f"{len(points)} arms are {word} accurate than {baseline}."
            continue
        for name, gap in points.items():
            yield f"{name} is {gap:.1f} points {word} accurate than {baseline}."


def remarks(arms: Arms) -> list[str]:
    """What happened inside the runs that their losses do not show."""
    sentences = []
    for name, arm in arms.items():
        facts = []
        if any(skipped := [count for count in arm.skipped_steps if count is not None]):
            facts.append(f"loss scaling skipped {statistics.fmean(skipped):.3g} steps a run")
        underflows = list(filter(None, arm.underflow))
        for field in underflows[0] if underflows else ():
            if (share := statistics.fmean(each[field] for each in underflows)) >= 0.001:
                facts.append(
                    f"{share:.1%} of {_MOMENTS[field]} underflowed to zero in the last step"
                )
        stalled = [share for share in arm.stalled if share is not None]
        if stalled and (share := statistics.fmean(stalled)) >= 0.01:
            facts.append(f"{share:.0%} of the weights did not move in the last step")
        if facts := facts + arm.warnings:
            sentences.append(f"{name}: {'; '.join(facts)}.")
    return sentences


def table_note(results: RunResults) -> str:
    is_sequential = results.max_seeds is not None
    return margin_note(results.margin, Terms.of(results.task), is_sequential=is_sequential)


def basis_line(results: RunResults) -> str:
    """What the table rests on."""
    if len({len(arm.val_loss) for arm in results.arms.values() if arm.status == "ok"}) < 2:
        return table_note(results)
    return f"{table_note(results)} Each loss is a mean over the arm's own seeds, so compare Δ loss."


def results_table(results: RunResults) -> ReportTable:
    # Enough places to show the narrowest interval, which may span a few millionths.
    finest = min(filter(None, (arm.delta.reach for arm in results.arms.values())), default=1)
    signed = f"+.{next((n for n in (4, 5) if finest >= 10 ** (1 - n)), 6)}f"
    plain, terms = ".4f", Terms.of(results.task)
    losses = [abs(loss) for loss in results.arms[results.baseline].val_loss if loss]
    if not terms.is_nats and not all(0.1 <= loss < 1000 for loss in losses):
        plain, signed = ".3e", "+.2e"  # a loss in the targets' unit may have any size
    rows, records, priced = [], [], cost_cells(results)
    is_fine_tune = results.is_fine_tune
    for name, arm in results.arms.items():
        is_baseline = name == results.baseline
        delta = Delta() if is_baseline else arm.delta
        verdict = "baseline" if is_baseline else arm.verdict or "–"
        losses = [loss for loss in arm.val_loss if loss is not None]
        if arm.status == "diverged":
            when = f"step {_first_divergence(arm)}" if arm.diverged_at else "every value"
            verdict = f"diverged at {when}"
        elif arm.status == "incomplete":
            lacking = f"{arm.val_loss.count(None)} of {len(arm.val_loss)} runs missing"
            verdict = f"incomplete: {lacking}" if verdict == "–" else f"{verdict}, {lacking}"
        loss = statistics.fmean(losses) if arm.status == "ok" else None
        point: Point = next((arms[name] for arms in results.sweeps.values() if name in arms), {})
        accuracy_record, accuracy_cells = _accuracy_columns(arm, is_baseline)
        tuned = {key: (arm.tuned or {}).get(key) for key in results.tune}
        seeds = sum(map(bool, arm.diverged_at)) + len(losses)
        size = {"MB": cell(SIZE.of(arm), ".4g")} if is_fine_tune else {}
        costs = {"bits": f"{arm.bits:.3g}", **size, **priced[name]}
        records.append(
            {"arm": name, "status": arm.status, "bits": arm.bits, "val_loss": loss}
            | {"delta": delta.mean, "low": delta.low, "high": delta.high, "verdict": verdict}
            | {"kl" if terms.is_nats else "output_mse": arm.distance}
            | {"gradient_sqnr_db": arm.gradient_sqnr_db}
            | {f"for.{variable}": label(value) for variable, value in point.items()}
            | {"equivalent": None if is_baseline else arm.equivalent}
            | {"weight_bytes": arm.weight_bytes}
            | accuracy_record
            | {"margin": results.margin, "seeds": seeds}
            | {f"tuned.{key}": value for key, value in tuned.items()}
            | cost_record(arm)
            | ({"initial_loss": arm.initial_loss} if is_fine_tune else {})
        )
        rows.append(
            {
                "arm": name,
                **costs,
                **{key: "–" if value is None else label(value) for key, value in tuned.items()},
                **({} if results.max_seeds is None else {"seeds": str(seeds)}),
                **({"loss before": cell(arm.initial_loss, plain)} if is_fine_tune else {}),
                "val loss": cell(loss, plain),
                "Δ loss": cell(delta.mean, signed),
                "95% interval": span(delta.low, delta.high, signed),
                "verdict": verdict,
                **accuracy_cells,
                terms.distance: "0" if arm.distance == 0 else cell(arm.distance, ".1e"),
                "grad dB": cell(arm.gradient_sqnr_db, ".1f"),
            }
        )
    return ReportTable.of(rows, records, ("arm", "verdict"), table_note(results), costs)


def _accuracy_columns(
    arm: TrainedArm, is_baseline: bool
) -> tuple[dict[str, float | None], dict[str, str]]:
    """A classifier's, for the record and for the row. The row has the difference in points."""
    if arm.accuracy is None or arm.accuracy_delta is None:
        return {}, {}
    mean, delta = mean_of(arm.accuracy), Delta() if is_baseline else arm.accuracy_delta
    points = "–" if delta.mean is None else f"{100 * delta.mean:+z.1f}"
    if delta.mean is not None and delta.high is not None:
        points += f" ± {100 * (delta.high - delta.mean):.1f}"
    record = {"accuracy": mean, "accuracy_delta": delta.mean}
    record |= {"accuracy_low": delta.low, "accuracy_high": delta.high}
    return record, {"accuracy": cell(mean, ".1%"), "Δ accuracy": points}


def seeds_table(results: RunResults) -> ReportTable | None:
    """How many seeds would resolve a difference of each size, for the arms that have a verdict."""
    needed = {name: arm.seeds_needed for name, arm in results.arms.items() if arm.seeds_needed}
    rows = [
        {"arm": name} | {f"seeds for {size}": f"{count:,}" for size, count in each.items()}
        for name, each in needed.items()
    ]
    records = [{"arm": name, **each} for name, each in needed.items()]
    return ReportTable.of(rows, records, text=("arm",)) if needed else None
