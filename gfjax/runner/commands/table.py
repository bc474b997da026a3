"""`table`: from folders of results to flat rows."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from gfjax.analysis.statistics import MARGIN, verdict
from gfjax.errors import GfjaxError
from gfjax.files import PathLike, as_path
from gfjax.reports.costs import cost_record
from gfjax.reports.searches import search_table
from gfjax.results.costs import Costs
from gfjax.results.runs import Delta, label
from gfjax.results.scores import SearchResults
from gfjax.runner.store.folder import read_json

Row = dict[str, Any]
_ALWAYS = (
    *("folder", "command", "name", "task", "arm", "seed", "status", "val_loss", "difference"),
    *("baseline", "delta", "low", "high", "verdict", "equivalent", "margin"),
    *("bits", "weight_bytes", "kl", "gradient_sqnr_db", "run"),
    *("area", "energy", "units", "area_of_units"),
)
_BY_SEED = ("diverged_at", "skipped_steps", "loss_scale", "stalled")


def table(*folders: PathLike) -> list[dict[str, Any]]:
    """A flat row for each folder, arm and seed, as `pandas.DataFrame` takes them.

    It reads each folder's results.json and nothing else. All rows have the same keys. A value is
    a number, a string or a bool, or None where it is missing. The manual has the columns, under
    "A DataFrame".

    Args:
        *folders: Each is the `out` of `run`, `evaluate` or `search`. The last two have one row for
            each policy or schedule, whose `seed` is None.

    >>> import json
    >>> arms = {"fp32": {"val_loss": [2.0, 2.5]}, "gf8": {"val_loss": [2.25, 3.0]}}
    >>> results = {"schema": 1, "baseline": "fp32", "seeds": [0, 1], "arms": arms}
    >>> _ = (folder / "results.json").write_text(json.dumps(results))  # a part of what `run` writes
    >>> [(row["arm"], row["seed"], row["difference"]) for row in gf.runner.table(folder)]
    [('fp32', 0, 0.0), ('fp32', 1, 0.0), ('gf8', 0, 0.25), ('gf8', 1, 0.5)]
    """
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise GfjaxError(
            "name one folder or more, as in table('runs/a', 'runs/b') or table(*folders); "
            f"got {', '.join(map(repr, folders)) or 'none':.200}"
        )
    rows = [row for folder in folders for row in _rows_of(folder)]
    empty = dict.fromkeys([*_ALWAYS, *(key for row in rows for key in row)])
    return [empty | row for row in rows]


def _rows_of(folder: PathLike) -> list[Row]:
    path = as_path(folder) / "results.json"
    if (results := read_json(path)) is None:
        raise GfjaxError(
            f"there is no {path}; name a folder that `gfjax run`, `eval` or `search` wrote. "
            "If a run was stopped, `gfjax report` writes the results so far"
        )
    if "arms" not in results and "sensitivity" in results:
        raise GfjaxError(
            f"{folder} holds a scan of layers, which has no arms; for its rows, repeat "
            '`sensitivity` with `export="csv"`'
        )
    read = _trained if "seeds" in results else _searched if "budget" in results else _evaluated
    shared = {"folder": os.fspath(folder), "name": results.get("name")}
    shared["task"] = results.get("task", "language")
    try:
        return [shared | row for row in read(results)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise GfjaxError(f"{path} is damaged; repeat the command that wrote it") from None


def _trained(results: Row) -> Iterator[Row]:
    config, arms = results.get("config", {}), results["arms"]
    baseline = arms[results["baseline"]]
    data = {key: results.get("data", {}).get(key) for key in ("source", "sha256")}
    shared = _flat("model", config.get("model")) | _flat("data", data)
    sweeps = {
        arm: {"sweep": sweep} | {f"for.{key}": _scalar(value) for key, value in point.items()}
        for sweep, points in results.get("sweeps", {}).items()
        for arm, point in points.items()
    }
    for name, arm in arms.items():
        train = _flat("train", config.get("arms", {}).get(name, {}).get("train"))
        train |= _flat("tuned", arm.get("tuned"))
        # An arm that diverged at every tuned value has no seed, and still has a row.
        for i, seed in enumerate(results["seeds"][: len(arm["val_loss"])] or [None]):
            own = {"command": "run", "seed": seed} | _one_run(arm, baseline, i)
            yield own | _compared(results, name) | sweeps.get(name, {}) | train | shared


def _one_run(arm: Row, baseline: Row, i: int) -> Row:
    def at(side: Row, key: str) -> Any:
        return side[key][i] if i < len(side.get(key) or ()) else None

    def difference(key: str) -> float | None:
        own, other = at(arm, key), at(baseline, key)
        return None if own is None or other is None else own - other

    row = {"val_loss": at(arm, "val_loss"), "difference": difference("val_loss")}
    if "accuracy" in arm:
        row |= {"accuracy": at(arm, "accuracy"), "accuracy_difference": difference("accuracy")}
    row |= {key: at(arm, key) for key in _BY_SEED} | {"run": at(arm, "runs")}
    row |= _flat("diverged_in", at(arm, "diverged_in")) | _flat("underflow", at(arm, "underflow"))
    if row["diverged_at"] is not None or not arm["val_loss"]:
        return row | {"status": "diverged"}
    return row | {"status": "incomplete" if row["val_loss"] is None else "ok"}


def _compared(results: Row, name: str) -> Row:
    """An arm against the baseline, with the verdict that tables show."""
    arm, margin = results["arms"][name], results.get("margin", MARGIN)
    row = {"arm": name, "baseline": results["baseline"], "margin": margin}
    figures = ("bits", "weight_bytes", "kl", "gradient_sqnr_db", "output_mse", "perplexity", "top1")
    row |= {key: arm[key] for key in (*figures, "kv_bytes_per_token", "initial_loss") if key in arm}
    if "area" in arm:
        row |= cost_record(Costs.model_validate(arm))
    if name == results["baseline"]:
        return row | {"verdict": "baseline"}
    delta, has_learned = Delta(**arm.get("delta", {})), results.get("beats_constant", True)
    row |= {"delta": delta.mean, "low": delta.low, "high": delta.high}
    # Judged afresh, since an earlier release had another rule.
    found = verdict(delta.low, delta.high, margin=margin if has_learned else -math.inf)
    row["verdict"] = found or arm.get("verdict")
    row["equivalent"] = found == "equivalent"
    if arm.get("accuracy_delta"):
        gain = Delta(**arm["accuracy_delta"])
        row |= {"accuracy_delta": gain.mean, "accuracy_low": gain.low, "accuracy_high": gain.high}
    return row


def _evaluated(results: Row) -> Iterator[Row]:
    shared = {"model.pretrained": results["model"], "model.context": results["context"]}
    shared |= {"data.source": results["text"], "data.sha256": results["sha256"]}
    for name, arm in results["arms"].items():
        own = {"command": "eval", "status": arm["status"], "val_loss": arm["loss"]}
        own["difference"] = arm["delta"]["mean"]
        own |= _flat("diverged_in", arm.get("first_nonfinite"))
        yield own | _compared(results, name) | shared


def _searched(results: Row) -> Iterator[Row]:
    found, names = SearchResults.model_validate(results), {"schedule": "arm", "loss": "delta"}
    shared = {"command": "search", "role": found.role, "budget": found.budget}
    shared |= {"max_mb": found.max_mb} if found.max_mb else {}
    for record in search_table(found).records:
        status = "diverged" if record[found.measure] is None else "ok"
        yield shared | {names.get(key, key): x for key, x in record.items()} | {"status": status}


def _flat(prefix: str, value: object) -> Row:
    """A mapping's values under dotted keys."""
    if not isinstance(value, Mapping):
        return {} if value is None else {prefix: _scalar(value)}
    parts = (_flat(f"{prefix}.{key}", item) for key, item in value.items())
    return {key: item for part in parts for key, item in part.items()}


def _scalar(value: object) -> object:
    return label(value) if isinstance(value, list | dict) else value
