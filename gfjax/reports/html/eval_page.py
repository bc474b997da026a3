"""The page of `gfjax eval`: each policy's distance from float32, and its causes."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gfjax.policy import Plan
from gfjax.reports.costs import units_table
from gfjax.reports.evaluation import basis_lines, eval_table
from gfjax.reports.html import ranges
from gfjax.reports.html.page import COLOURS, Drawing, Page, arm_axis, note, plain_ticks, short
from gfjax.reports.html.trade_offs import draw_trade_offs
from gfjax.reports.tables import where
from gfjax.results.scores import EvalResults, ScoredArm
from gfjax.results.telemetry import Sample

Arms = dict[str, ScoredArm]
_FLOOR = 1e-9  # a smaller KL is float32's own noise


def eval_page(results: EvalResults, plans: dict[str, Plan], samples: dict[str, Sample]) -> Page:
    shown = {}
    for name, sample in samples.items():
        first = results.arms[name].first_nonfinite
        caption = f": Inf or NaN{where(first)}" if first else ""
        shown[name] = ranges.describe(name, sample, plans[name], 1.0, caption, bool(first))
    arms = {name: arm for name, arm in results.arms.items() if name != results.baseline}
    kinds = list(dict.fromkeys(kind for arm in arms.values() for kind in arm.kl_by_kind or ()))
    distances = Drawing("distances", 1 + 0.32 * len(arms), lambda f: _distances(f, arms))
    causes = Drawing("causes", 1.2 + 0.25 * len(kinds), lambda f: _causes(f, arms, kinds))
    drawings = [drawing for drawing, rows in ((distances, arms), (causes, kinds)) if rows]
    values = {"ranges": shown, "basis": basis_lines(results)}
    tables = {"results": eval_table(results)}
    if units := units_table(results.arms):
        tables["units"] = units
    return Page("eval", results, tables, [*draw_trade_offs(results), *drawings], plans, values)


def _colour(row: int) -> str:
    return COLOURS[(row + 1) % len(COLOURS)]


def _distances(figure: Figure, arms: Arms) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, key in ((left, "kl"), (right, "top1")):
        for row, arm in enumerate(arms.values()):
            if not (value := getattr(arm, key)):
                note(axes, row, "Inf or NaN" if value is None else "0")
                continue
            windows, colour = arm.by_window[key], _colour(row)
            axes.plot(windows, [row] * len(windows), "|", color=colour, markersize=11, alpha=0.6)
            axes.plot(value, row, "o", color=colour)
        arm_axis(axes, list(arms))
    if any(arm.kl for arm in arms.values()):
        left.set_xscale("log")
        plain_ticks(left)
        low, high = left.get_xlim()
        left.set_xlim(low / 3, high * 3)
    right.xaxis.set_major_formatter(PercentFormatter(1))
    left.set(title="KL from float32 (lower is closer)", xlabel="nats per token")
    right.set(title="Top-1 agreement (higher is closer)")


def _causes(figure: Figure, arms: Arms, kinds: list[str]) -> None:
    axes, lines, labels = figure.subplots(), [], []
    for row, (name, arm) in enumerate(arms.items()):
        by_kind = arm.kl_by_kind or {}
        if points := [(kl, kinds.index(k)) for k, kl in by_kind.items() if (kl or 0) > _FLOOR]:
            lines += axes.plot(*zip(*points, strict=True), "o", color=_colour(row), alpha=0.85)
            labels.append(short(name))
    arm_axis(axes, kinds)
    axes.grid(axis="y", visible=True)
    axes.set(xscale="log", xlabel="KL from float32, in nats per token")
    plain_ticks(axes)
    figure.legend(lines, labels, loc="outside lower center", ncols=3, frameon=False)
