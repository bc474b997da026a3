"""What the commands return to Python: the dict of results.json, which prints as its table."""

from typing import Any

from gfjax.analysis.display import DisplayedDict
from gfjax.display import Rows, View
from gfjax.reports.evaluation import basis_lines, eval_table, sample_lines
from gfjax.reports.searches import estimate_notes, search_table, sensitivity_table
from gfjax.reports.training import results_table
from gfjax.results.runs import RunResults
from gfjax.results.scores import AnyResults, EvalResults, SearchResults, as_dict


class Results(DisplayedDict):
    """Once it is changed, the table would no longer be true, so it prints as a dict."""

    typed: AnyResults | None = None

    def _view(self) -> View:
        try:
            return view_of(self.typed) if self.typed and self == as_dict(self.typed) else []
        except (TypeError, ValueError):  # an array has taken the place of a list
            return []


def shown(results: AnyResults) -> dict[str, Any]:
    content = Results(as_dict(results))
    content.typed = results
    return content


def view_of(results: AnyResults) -> View:
    """The table that a command prints, and the sentences under it."""
    if isinstance(results, RunResults):
        table, remarks = results_table(results), results.remarks
    elif isinstance(results, EvalResults):
        table, remarks = eval_table(results), basis_lines(results)
        remarks += [] if results.prompt is None else ["", *sample_lines(results)]
    elif isinstance(results, SearchResults):
        table, remarks = search_table(results), estimate_notes(results.sensitivity)
    else:
        table, remarks = sensitivity_table(results.sensitivity), estimate_notes(results.sensitivity)
    return [Rows(table.columns, table.rows, table.left), "", results.finding, *remarks]
