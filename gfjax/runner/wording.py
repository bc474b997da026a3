"""Results in words and table cells, for both the terminal and the page."""

import statistics
from typing import Any

COLUMNS = ("arm", "bits", "val loss", "Δ loss", "95% interval", "verdict", "KL", "grad dB")
_PLAIN_GAP = 0.1  # an arm that every seed puts so far behind is never called alike


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _first_divergence(arm: dict[str, Any]) -> int:
    return min(step for step in arm["diverged_at"] if step)


def where(first: dict[str, str] | None) -> str:
    return f", beginning in the {first['role']} of {first['layer']}" if first else ""


def finding(baseline: str, arms: dict[str, dict[str, Any]]) -> str:
    """What the experiment found, in plain sentences."""
    others = {name: arm for name, arm in arms.items() if name != baseline}
    sentences = []
    for name, arm in others.items():
        if arm["verdict"] in ("worse", "better"):
            gap = f"{abs(arm['delta']['mean']):.2g} nats per token"
            sentences.append(f"{name} is {arm['verdict']} than {baseline} by {gap}.")
    for name, arm in arms.items():
        if arm["status"] == "diverged":
            failed, total = sum(map(bool, arm["diverged_at"])), len(arm["diverged_at"])
            first = arm["diverged_in"][arm["diverged_at"].index(_first_divergence(arm))]
            ending = ", so no arm can be compared with it" if name == baseline and others else ""
            sentences.append(
                f"{name} diverged in {failed} of {total} runs, first at step "
                f"{_first_divergence(arm)}{where(first)}{ending}."
            )
    alike = [name for name, arm in others.items() if arm["verdict"] == "within noise"]
    for name in list(alike):
        pairs = zip(arms[baseline]["val_loss"], others[name]["val_loss"], strict=True)
        gaps = [b - a for a, b in pairs if None not in (a, b)]
        if min(gaps) > _PLAIN_GAP:
            alike.remove(name)
            sentences.append(
                f"{name} ends {min(gaps):.2g} to {max(gaps):.2g} above {baseline}, so unevenly "
                "that its interval still holds zero."
            )
    if alike:
        verb = "ends" if len(alike) == 1 else "end"
        sentences.append(
            f"{listed(alike)} {verb} within noise of {baseline}: these runs cannot tell them apart."
        )
    lone = [n for n, a in others.items() if a["verdict"] is None and a["delta"]["mean"] is not None]
    if lone:
        sentences.append(
            f"One seed gives no interval, so there is no verdict on {listed(lone)} against "
            f"{baseline}: that takes two or more."
        )
    if unfinished := [name for name, arm in arms.items() if arm["status"] == "incomplete"]:
        sentences.append(f"Runs of {listed(unfinished)} are unfinished; run the command again.")
    return " ".join(sentences) or f"{baseline} is the only arm, so there is nothing to compare."


_MOMENTS = {"mu": "Adam's first moment", "nu": "Adam's second moment", "trace": "the momentum"}


def remarks(arms: dict[str, dict[str, Any]]) -> list[str]:
    """What happened inside the runs that their losses do not show."""
    sentences = []
    for name, arm in arms.items():
        facts = []
        if any(skipped := [count for count in arm["skipped_steps"] if count is not None]):
            facts.append(f"loss scaling skipped {statistics.fmean(skipped):.3g} steps a run")
        underflows = list(filter(None, arm["underflow"]))
        for field in underflows[0] if underflows else ():
            if (share := statistics.fmean(each[field] for each in underflows)) >= 0.001:
                facts.append(
                    f"{share:.1%} of {_MOMENTS[field]} underflowed to zero in the last step"
                )
        stalled = [share for share in arm["stalled"] if share is not None]
        if stalled and (share := statistics.fmean(stalled)) >= 0.01:
            facts.append(f"{share:.0%} of the weights did not move in the last step")
        if facts := facts + arm["warnings"]:
            sentences.append(f"{name}: {'; '.join(facts)}.")
    return sentences


def cell(value: float | None, pattern: str) -> str:
    return "–" if value is None else format(value, pattern)


def table_rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    """A row for each arm, under `COLUMNS`."""
    # Enough places to show the narrowest interval, which may span a few millionths.
    sizes = [max(abs(v or 0) for v in arm["delta"].values()) for arm in results["arms"].values()]
    finest = min(filter(None, sizes), default=1)
    signed = f"+.{next((n for n in (4, 5) if finest >= 10 ** (1 - n)), 6)}f"
    rows: list[tuple[str, ...]] = []
    for name, arm in results["arms"].items():
        is_baseline = name == results["baseline"]
        mean, low, high = (
            None if is_baseline else arm["delta"][k] for k in ("mean", "low", "high")
        )
        verdict = "baseline" if is_baseline else arm["verdict"] or "–"
        if arm["status"] == "diverged":
            verdict = f"diverged at step {_first_divergence(arm)}"
        elif arm["status"] == "incomplete":
            verdict = "incomplete" if verdict == "–" else f"{verdict}, incomplete"
        rows.append(
            (
                name,
                f"{arm['bits']:.3g}",
                cell(statistics.fmean(arm["val_loss"]) if arm["status"] == "ok" else None, ".4f"),
                cell(mean, signed),
                "–" if low is None else f"{low:{signed}} to {high:{signed}}",
                verdict,
                "0" if arm["kl"] == 0 else cell(arm["kl"], ".1e"),
                cell(arm["gradient_sqnr_db"], ".1f"),
            )
        )
    return rows
