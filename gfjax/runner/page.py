"""report.html: one file that needs no network and no script."""

import itertools
import json
from typing import Any

import jinja2

from gfjax.policy import Plan
from gfjax.runner import ranges
from gfjax.runner.config import Experiment
from gfjax.runner.eval_figures import draw_eval
from gfjax.runner.figures import draw_all
from gfjax.runner.results import MetricRow
from gfjax.runner.samples import Sample
from gfjax.runner.scores import EVAL_COLUMNS, eval_rows
from gfjax.runner.wording import COLUMNS, table_rows, where

# Paul Tol's light palette, on which dark text stays readable.
_FILLS = ("#dddddd", "#77aadd", "#eedd88", "#44bb99", "#ffaabb", "#ee8866", "#99ddff", "#bbcc33")


def render_run(
    experiment: Experiment,
    results: dict[str, Any],
    rows: list[MetricRow],
    samples: dict[str, tuple[int, dict[str, Any]]],
) -> str:
    shown = {}
    for name, (seed, sample) in samples.items():
        arm, found = experiment.arms[name], results["arms"][name]
        time = min((sample["step"] - 1) / arm.train.steps, 1)
        step = "after training" if sample["step"] > arm.train.steps else f"step {sample['step']}"
        first = found["diverged_in"][results["seeds"].index(seed)]
        caption = f": seed {seed}, {step}" + (f". Inf or NaN{where(first)}" if first else "")
        unfolded = found["status"] == "diverged" or name == list(samples)[-1]
        shown[name] = ranges.describe(
            name, sample["layers"], arm.plan, time, caption, unfolded=unfolded
        )
    return _render(
        "run",
        {name: arm.plan for name, arm in experiment.arms.items()},
        summaries={name: arm.summary() for name, arm in experiment.arms.items()},
        results=results,
        experiment=experiment,
        baseline=experiment.arms[results["baseline"]],
        columns=COLUMNS,
        table=table_rows(results),
        figures=draw_all(results, rows),
        ranges=shown,
        config=json.dumps(results["config"], indent=2, ensure_ascii=False),
    )


def render_eval(results: dict[str, Any], plans: dict[str, Plan], samples: dict[str, Sample]) -> str:
    shown = {}
    for name, sample in samples.items():
        first = results["arms"][name]["first_nonfinite"]
        caption = f": Inf or NaN{where(first)}" if first else ""
        unfolded = bool(first) or name == list(samples)[-1]
        shown[name] = ranges.describe(name, sample, plans[name], 1.0, caption, unfolded=unfolded)
    return _render(
        "eval",
        plans,
        summaries={name: plan.summary() for name, plan in plans.items()},
        results=results,
        columns=EVAL_COLUMNS,
        table=eval_rows(results),
        figures=draw_eval(results),
        ranges=shown,
    )


def _render(template: str, plans: dict[str, Plan], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gfjax.runner"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(f"{template}.html.j2")
    return page.render(**values, **_layer_map(plans), range_columns=ranges.COLUMNS)


def _layer_map(plans: dict[str, Plan]) -> dict[str, Any]:
    """For each arm a band for each phase, cut into stretches of layers with one precision."""
    fills = {"fp32": _FILLS[0]}
    maps = {}
    for name, plan in plans.items():
        bands = []
        for phase, (start, end) in enumerate(plan.spans):
            stretches = []
            labels = {path: str(row[phase]) for path, row in plan.layers.items()}
            for label, group in itertools.groupby(labels, labels.__getitem__):
                paths = list(group)
                fill = fills.setdefault(label, _fill(len(fills)))
                stretches.append({"label": label, "fill": fill, "paths": paths})
            bands.append({"start": start, "end": end, "stretches": stretches})
        maps[name] = bands
    blocks = [len(list(group)) for _, group in itertools.groupby(plan.blocks)]
    return {"maps": maps, "fills": fills, "blocks": blocks}


def _fill(index: int) -> str:
    return _FILLS[index] if index < len(_FILLS) else f"hsl({index * 137.5 % 360:.0f} 55% 74%)"
