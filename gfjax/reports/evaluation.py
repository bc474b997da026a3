"""An evaluation's results in sentences and a table, for both the terminal and the page."""

from collections.abc import Iterator

from gfjax.analysis.statistics import INCONCLUSIVE
from gfjax.display import counted
from gfjax.reports.costs import cost_cells, cost_record, figure
from gfjax.reports.tables import (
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
from gfjax.results.scores import MAX_AUTO_TOKENS, EvalResults


def eval_finding(results: EvalResults) -> str:
    arms, sentences = results.arms, []
    for name, arm in arms.items():
        if arm.status != "ok":
            sentences.append(f"{name} gives Inf or NaN{where(arm.first_nonfinite)}.")
        elif name != results.baseline and arms[results.baseline].status == "ok":
            moved = f"{name} moves the loss by {arm.delta.mean:+.2g} (KL {cell(arm.kl, '.2g')})"
            sentences.append(f"{moved}{_cause(arm.kl_by_kind)}.")
    sentences += _verdicts(results)
    state = "As exported," if results.exported else "In float32"
    return " ".join(sentences) or f"{state} the loss is {arms[results.baseline].loss:.4f}."


def _having(results: EvalResults, verdict: str) -> list[str]:
    return [
        n for n, arm in results.arms.items() if n != results.baseline and arm.verdict == verdict
    ]


def needs_more_tokens(results: EvalResults) -> bool:
    """Whether `tokens="auto"` could settle what a fixed number of them has not."""
    return results.max_windows is None and bool(_having(results, INCONCLUSIVE))


def _verdicts(results: EvalResults) -> Iterator[str]:
    baseline, margin = results.baseline, results.margin
    others = {name: arm for name, arm in results.arms.items() if name != baseline}
    for verdict in ("worse", "better"):
        if names := _having(results, verdict):
            yield f"{listed(names)} {'is' if len(names) == 1 else 'are'} {verdict} than {baseline}."
    if names := _having(results, "equivalent"):
        yield equivalent(names, baseline, margin)
    if needs_more_tokens(results):
        yield inconclusive(_having(results, INCONCLUSIVE), baseline, margin, "tokens")
    if results.max_windows is None:
        yield from by_chance(sum(arm.delta.low is not None for arm in others.values()))
    elif spent := {name: arm.delta for name, arm in others.items() if arm.open}:
        is_limit = results.tokens + results.context > MAX_AUTO_TOKENS
        end = f"the limit of {MAX_AUTO_TOKENS:,} tokens" if is_limit else "the end of the text"
        yield still_open(spent, baseline, margin, f"At {end}")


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


def _table_note(results: EvalResults) -> str:
    is_sequential = results.max_windows is not None
    return margin_note(results.margin, Terms.of("language"), is_sequential=is_sequential)


def _text_line(results: EvalResults) -> str:
    gave = f"The text gave {results.tokens:,} tokens"
    if chat := results.conversations:
        scored = f"the assistant's {sum(chat.assistant_tokens):,} are scored"
        cut = f" The context of {results.context} cut {chat.cut} short." if chat.cut else ""
        return f"{gave}, in {counted(results.windows, 'conversation')}; {scored}.{cut}"
    bos = "each starts with the BOS token" if results.bos else "no BOS token was added"
    return f"{gave}, in {counted(results.windows, 'window')} of {results.context}; {bos}."


def basis_lines(results: EvalResults) -> list[str]:
    """What the figures rest on."""
    lines = [_table_note(results), _text_line(results)]
    if results.max_windows is not None:
        lines.append(
            "The windows were taken in a random order. Where a policy needed fewer than "
            f"{results.baseline}, its loss is {results.baseline}'s plus its Δ loss."
        )
    if seen := results.calibration:
        rule = f", with the rule {results.calibration_rule}" if results.calibration_rule else ""
        lines.append(f"The calibration took {seen.tokens:,} tokens of {seen.text}{rule}.")
    size, wide = results.source_bytes, results.arms[results.baseline].weight_bytes
    if size and wide:
        bits = (results.arms[results.baseline].bits_per_parameter or 32) * size / wide
        lines.append(
            f"The checkpoint stores its weights in {size / 1e6:.4g} MB, {bits:.3g} "
            "bits a parameter. The table counts 32 for each that a policy does not round."
        )
    if results.exported:
        lines.append(
            f"It is an export, so {results.baseline} has its rounded weights too, and whatever "
            "a packed folder's config rounds. To see what that cost, score its source."
        )
    return lines


def sample_lines(results: EvalResults) -> list[str]:
    """Quoted, so that a model's line breaks and control characters do not reach the terminal."""
    return [f"After {results.prompt!r}:"] + [
        f"  {name}: {'Inf or NaN' if arm.sample is None else repr(arm.sample)}"
        for name, arm in results.arms.items()
    ]


def eval_table(results: EvalResults) -> ReportTable:
    rows, records, priced = [], [], cost_cells(results)
    for name, arm in results.arms.items():
        windows = len(arm.by_window["loss"])
        costs = {
            "bits/operand": f"{arm.bits:.3g}",
            "bits/parameter": cell(arm.bits_per_parameter, ".3g"),
            "MB": cell(arm.weight_bytes and arm.weight_bytes / 1e6, ".4g"),
            **({"KV B/token": figure(arm.kv_bytes_per_token)} if arm.kv_bytes_per_token else {}),
            **priced[name],
        }
        row = {
            "policy": name,
            **costs,
            **({} if results.max_windows is None else {"windows": str(windows)}),
            "loss": cell(arm.loss, ".5f"),
            "Δ loss": cell(arm.delta.mean, "+.5f"),
            "95% interval": span(arm.delta.low, arm.delta.high, "+.5f"),
            "verdict": arm.verdict or "–",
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
            | {"margin": results.margin, "windows": windows}
            | cost_record(arm)
            | {"kv_bytes_per_token": arm.kv_bytes_per_token}
        )
    return ReportTable.of(rows, records, ("policy", "verdict"), _table_note(results), costs)
