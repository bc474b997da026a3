"""An evaluation's results in sentences and a table, for both the terminal and the page."""

from gfjax.analysis.statistics import INCONCLUSIVE
from gfjax.display import counted
from gfjax.reports.tables import ReportTable, cell, inconclusive, listed, shown_verdict, span, where
from gfjax.results.scores import EvalResults


def eval_finding(results: EvalResults) -> str:
    arms, sentences = results.arms, []
    for name, arm in arms.items():
        if arm.status != "ok":
            sentences.append(f"{name} gives Inf or NaN{where(arm.first_nonfinite)}.")
        elif name != results.baseline and arms[results.baseline].status == "ok":
            moved = f"{name} moves the loss by {arm.delta.mean:+.2g} (KL {cell(arm.kl, '.2g')})"
            sentences.append(f"{moved}{_cause(arm.kl_by_kind)}.")
    if unclear := [name for name, arm in arms.items() if shown_verdict(arm) == INCONCLUSIVE]:
        sentences.append(inconclusive(unclear, results.baseline, results.margin, "tokens"))
    return " ".join(sentences) or f"In float32 the loss is {arms[results.baseline].loss:.4f}."


def _cause(by_kind: dict[str, float | None] | None) -> str:
    """Names each kind of layer that alone does a tenth of the harm that all do separately."""
    if not by_kind:
        return ""
    total = sum(filter(None, by_kind.values()))
    named = [
        f"{kind} (Inf or NaN alone)" if kl is None else f"{kind} (KL {kl:.2g} alone)"
        for kind, kl in by_kind.items()
        if kl is None or kl >= total / 10
    ]
    if not 1 <= len(named) <= 3:
        return f"; the damage is spread, and largest in {next(iter(by_kind))}"
    return f"; the cause is {listed(named)}"


def basis_lines(results: EvalResults) -> list[str]:
    """What the figures rest on."""
    windows = f"{counted(results.windows, 'window')} of {results.context}"
    bos = "each starts with the BOS token" if results.bos else "no BOS token was added"
    lines = [f"The text gave {results.tokens:,} tokens, in {windows}; {bos}."]
    if seen := results.calibration:
        lines.append(f"The calibration took {seen.tokens:,} tokens of {seen.text}.")
    size, wide = results.source_bytes, results.arms[results.baseline].weight_bytes
    if size and wide:
        lines.append(
            f"The checkpoint stores its weights in {size / 1e6:.4g} MB, {32 * size / wide:.3g} "
            "bits a parameter. The table counts 32 for each that a policy does not round."
        )
    if results.exported:
        lines.append(
            f"It is an export, so {results.baseline} has its rounded weights too. To see what "
            "their rounding cost, score its source."
        )
    return lines


def sample_lines(results: EvalResults) -> list[str]:
    """Quoted, so that a model's line breaks and control characters do not reach the terminal."""
    return [f"After {results.prompt!r}:"] + [
        f"  {name}: {'Inf or NaN' if arm.sample is None else repr(arm.sample)}"
        for name, arm in results.arms.items()
    ]


def eval_table(results: EvalResults) -> ReportTable:
    rows, records = [], []
    for name, arm in results.arms.items():
        row = {
            "policy": name,
            "bits/operand": f"{arm.bits:.3g}",
            "bits/parameter": cell(arm.bits_per_parameter, ".3g"),
            "MB": cell(arm.weight_bytes and arm.weight_bytes / 1e6, ".4g"),
            "loss": cell(arm.loss, ".5f"),
            "Δ loss": cell(arm.delta.mean, "+.5f"),
            "95% interval": span(arm.delta.low, arm.delta.high, "+.5f"),
            "verdict": shown_verdict(arm),
            "perplexity": cell(arm.perplexity, ".4g"),
            "KL": cell(arm.kl, ".2e"),
            "KL interval": span(arm.intervals["kl"].low, arm.intervals["kl"].high, ".1e"),
            "top-1": cell(arm.top1, ".1%"),
        }
        if is_baseline := name == results.baseline:
            row |= dict.fromkeys(("Δ loss", "95% interval", "KL interval", "top-1"), "–")
            row |= {"verdict": "baseline", "KL": "0"}
        rows.append(row)
        records.append(
            {"policy": name, "status": arm.status, "bits": arm.bits, "loss": arm.loss}
            | {"perplexity": arm.perplexity, "kl": arm.kl, "top1": arm.top1}
            | {"delta": arm.delta.mean, "low": arm.delta.low, "high": arm.delta.high}
            | {"verdict": row["verdict"], "equivalent": None if is_baseline else arm.equivalent}
            | {"weight_bytes": arm.weight_bytes, "bits_per_parameter": arm.bits_per_parameter}
        )
    return ReportTable.of(rows, records, text=("policy", "verdict"))
