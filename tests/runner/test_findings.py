"""What tables and sentences say, of results that are made up."""

import csv
import io
import json

import numpy as np
import pytest

import gfjax as gf
from gfjax.analysis.statistics import is_open
from gfjax.cli import experiments as cli
from gfjax.reports.display import run_again, shown
from gfjax.reports.html.heat_maps import loss_cell
from gfjax.reports.training import finding, results_table
from gfjax.results.runs import Delta, RunResults
from tests.support import ROOT

STORED = ROOT / "tests/promises/schema-1/config-search/verification/results.json"
SPREAD = np.array([-1.0, 0, 1, -1, 0, 1])


def results_of(gaps, max_seeds=None):
    """Each arm's loss is the baseline's plus its gaps."""
    results = RunResults.model_validate(json.loads(STORED.read_text()))
    like, results.arms = results.arms["fp32"], {}
    results.max_seeds, results.seeds = max_seeds, list(range(6))
    for name, own in ({"fp32": 0 * SPREAD} | gaps).items():
        found = gf.analysis.paired(0 * own, own, max_seeds=max_seeds)
        judged = {"delta": Delta.of(found), "verdict": found.verdict, "open": is_open(found, 0.01)}
        by_seed = {"val_loss": list(2 + own), "diverged_at": [None] * len(own)}
        results.arms[name] = like.model_copy(update=judged | by_seed)
    return results


def test_a_difference_too_small_to_matter_is_equivalent_everywhere():
    results = results_of({"small": 0.002 + SPREAD / 1e4, "large": 0.2 + SPREAD / 1e4})
    table = results_table(results)
    records = list(csv.DictReader(io.StringIO(table.as_csv())))
    assert [(row["verdict"], row["margin"]) for row in records[1:]] == [
        ("equivalent", "0.01"),
        ("worse", "0.01"),
    ]
    assert "& equivalent &" in table.as_latex() and "The margin is 0.01" in table.as_latex()
    assert [loss_cell(results.arms[name]).text for name in ("small", "large")] == [
        "(+0.002)",
        "+0.2",
    ]
    assert finding(results, 1) == (
        "large is worse than fp32 by 0.2 nats per token. small is equivalent to fp32: any "
        "difference is within the margin of 0.01."
    )
    assert "the call" not in repr(shown(results, "the call"))


def test_a_fixed_count_points_to_automatic_seeds_and_counts_chance_findings():
    results = results_of({f"arm{i}": SPREAD for i in range(40)})
    assert "chance alone would give up to 2 findings" in finding(results, 1)
    call = run_again("a b.yaml", ROOT / "out", ["seeds = 2", "train.steps=4"], 0.5)
    assert call.startswith("gf.runner.run('a b.yaml', ") and call in repr(shown(results, call))
    assert call.endswith("overrides=['train.steps=4', 'seeds=auto'], margin=0.5)")


def test_at_the_limit_the_finding_says_what_is_known_of_the_open_arms():
    results = results_of({"done": SPREAD[:3] / 1e5, "near": 0.01 + SPREAD / 1e3}, max_seeds=6)
    near, table = results.arms["near"], results_table(results)
    assert near.verdict == "worse"
    assert finding(results, 1).endswith(
        "At max_seeds=6, near may still be either within the margin of 0.01 or beyond "
        f"it: against fp32, near differs by {near.delta.low:+.2g} to {near.delta.high:+.2g}."
    )
    assert [row[table.columns.index("seeds")] for row in table.rows] == ["6", "3", "6"]
    assert "The intervals hold together" in repr(shown(results))


def test_tuned_values_are_a_column_and_an_arm_at_the_edge_is_named():
    results = results_of({"low": 1 + SPREAD / 1e3})
    results.tune = {"train.lr": [0.001, 0.003, 0.01]}
    results.arms["fp32"].tuned, low = {"train.lr": 0.003}, results.arms["low"]
    low.tuned, low.tuned_at_edge = {"train.lr": 0.01}, ["train.lr"]
    table = results_table(results)
    assert [row[table.columns.index("train.lr")] for row in table.rows] == ["0.003", "0.01"]
    assert [record["tuned.train.lr"] for record in table.records] == [0.003, 0.01]
    assert "The best train.lr of low lies at the edge of its list" in finding(results, 1)


def test_a_search_refuses_tune_and_a_plan_shows_no_value_as_chosen(tmp_path, capsys):
    config = tmp_path / "config.yaml"
    config.write_text("{model: {layers: 1}, tune: {train.lr: [1e-3, 1e-2]}, arms: {a: fp32}}")
    with pytest.raises(gf.GfjaxError, match="tune=null"):
        gf.runner.search(config, tmp_path / "out", max_loss=0.01)
    cli.plan(str(config), as_json=True)
    plan = json.loads(capsys.readouterr().out)
    assert plan["tune"] == {"train.lr": [0.001, 0.01]}
    assert plan["train"]["a"].keys() & {"lr", "min_lr", "steps"} == {"steps"}
