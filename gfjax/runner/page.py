"""report.html: one file that needs no network and no script."""

import itertools
import json
from typing import Any

import jinja2

from gfjax.runner.config import Experiment
from gfjax.runner.figures import draw_all
from gfjax.runner.results import MetricRow
from gfjax.runner.wording import COLUMNS, table_rows

# Paul Tol's light palette, on which dark text stays readable.
_FILLS = ("#dddddd", "#77aadd", "#eedd88", "#44bb99", "#ffaabb", "#ee8866", "#99ddff", "#bbcc33")


def render_page(experiment: Experiment, results: dict[str, Any], rows: list[MetricRow]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gfjax.runner", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2").render(
        results=results,
        experiment=experiment,
        baseline=experiment.arms[results["baseline"]],
        columns=COLUMNS,
        table=table_rows(results),
        figures=draw_all(results, rows),
        config=json.dumps(results["config"], indent=2, ensure_ascii=False),
        **_layer_map(experiment),
    )


def _layer_map(experiment: Experiment) -> dict[str, Any]:
    """For each arm a band for each phase, cut into stretches of layers with one precision."""
    fills = {"fp32": _FILLS[0]}
    maps = {}
    for name, arm in experiment.arms.items():
        bands = []
        for phase, (start, end) in enumerate(arm.plan.spans):
            stretches = []
            labels = {path: str(row[phase]) for path, row in arm.plan.layers.items()}
            for label, group in itertools.groupby(labels, labels.__getitem__):
                paths = list(group)
                fill = fills.setdefault(label, _fill(len(fills)))
                stretches.append({"label": label, "fill": fill, "paths": paths})
            bands.append({"start": start, "end": end, "stretches": stretches})
        maps[name] = bands
    plan = next(iter(experiment.arms.values())).plan
    blocks = [len(list(group)) for _, group in itertools.groupby(plan.blocks)]
    return {"maps": maps, "fills": fills, "blocks": blocks}


def _fill(index: int) -> str:
    return _FILLS[index] if index < len(_FILLS) else f"hsl({index * 137.5 % 360:.0f} 55% 74%)"
