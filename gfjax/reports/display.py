"""What the commands return to Python: the dict of results.json, which prints as its table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gfjax.analysis.display import DisplayedDict
from gfjax.display import View
from gfjax.files import PathLike
from gfjax.reports.costs import cost_lines, units_table
from gfjax.reports.evaluation import basis_lines, eval_table, needs_more_tokens, sample_lines
from gfjax.reports.searches import (
    calibration_lines,
    estimate_notes,
    search_table,
    sensitivity_table,
)
from gfjax.reports.training import basis_line, needs_more_seeds, results_table
from gfjax.results.runs import RunResults
from gfjax.results.scores import AnyResults, EvalResults, SearchResults, as_dict


class Results(DisplayedDict):
    """Once it is changed, the table would no longer be true, so it prints as a dict."""

    typed: AnyResults | None = None
    again = ""  # the call that would settle an inconclusive table

    def _view(self) -> View:
        try:
            is_intact = self.typed and self == as_dict(self.typed)
            return view_of(self.typed, self.again) if self.typed and is_intact else []
        except (TypeError, ValueError):  # an array has taken the place of a list
            return []


def shown(results: AnyResults, again: str = "") -> dict[str, Any]:
    content = Results(as_dict(results))
    content.typed, content.again = results, again
    return content


def with_auto_seeds(overrides: Sequence[str]) -> list[str]:
    return [each for each in overrides if each.partition("=")[0].strip() != "seeds"] + [
        "seeds=auto"
    ]


def run_again(
    config: PathLike | Mapping[str, object],
    out: PathLike | None,
    overrides: Sequence[str],
    margin: float | None,
) -> str:
    """The same call of `run`, with automatic seeds."""
    arguments = ["config" if isinstance(config, Mapping) else repr(os.fspath(config))]
    if out is not None:
        arguments.append(repr(os.fspath(out)))
    arguments.append(f"overrides={with_auto_seeds(overrides)}")
    if margin is not None:
        arguments.append(f"margin={margin}")
    return f"gf.runner.run({', '.join(arguments)})"


def view_of(results: AnyResults, again: str = "") -> View:
    """The tables that a command prints, and the sentences under them.

    `again` is the command or call that adds seeds or tokens, for where a verdict needs them.
    """
    advice = ["To go on to a verdict:", f"  {again}"] if again else []
    if isinstance(results, RunResults):
        table, units = results_table(results), units_table(results.arms)
        remarks = [basis_line(results), *cost_lines(results), *results.remarks]
        remarks = advice + remarks if needs_more_seeds(results) else remarks
    elif isinstance(results, EvalResults):
        table, units = eval_table(results), units_table(results.arms)
        remarks = basis_lines(results) + cost_lines(results)
        remarks = advice + remarks if needs_more_tokens(results) else remarks
        remarks += [] if results.prompt is None else ["", *sample_lines(results)]
    elif isinstance(results, SearchResults):
        table, units = search_table(results), units_table(dict([*results.arms.items()][-1:]))
        remarks = cost_lines(results) + calibration_lines(results)
        remarks += estimate_notes(results.sensitivity)
    else:
        table, units = sensitivity_table(results.sensitivity), None
        remarks = estimate_notes(results.sensitivity)
    tables = table.parts() + (units.parts() if units else [])
    return [*(part for each in tables for part in (each, "")), results.finding, *remarks]
