"""`gf.runner.table`, on the first release's folders and on results that are edited from them."""

import json

import pandas
import pytest

import gfjax as gf
from tests.support import ROOT

STORED = ROOT / "tests/promises/schema-1"


def edited(folder, source="run"):
    """The stored results, and a function that gives the rows of what they have become."""
    results = json.loads((STORED / source / "results.json").read_text())

    def rows():
        (folder / "results.json").write_text(json.dumps(results))
        found = gf.runner.table(folder)
        assert [path.name for path in folder.iterdir()] == ["results.json"]
        return {(row["arm"], row["seed"]): row for row in found}

    return results, rows


def test_every_kind_of_folder_gives_scalars_under_the_same_keys():
    names = ("run", "factory", "fine-tune", "eval", "model-search", "config-search")
    rows = gf.runner.table(*(STORED / name for name in names))
    assert len({tuple(row) for row in rows}) == 1
    assert {type(x) for row in rows for x in row.values()} == {str, int, float, bool, type(None)}
    frame = pandas.DataFrame(rows)
    assert list(frame["folder"].unique()) == [str(STORED / name) for name in names]
    assert list(frame["seed"].isna()) == list(frame["command"] != "run")
    evaluated = frame[frame["command"] == "eval"].set_index("arm")
    assert evaluated["val_loss"]["fp32"] == 4.5671480338980555
    searched = frame[frame["arm"] == "searched"]
    assert list(searched["unseen"]) == [0.0006647881451776518, 4.208087921142578e-05]


def test_a_row_has_its_own_runs_figures_and_its_arms(tmp_path):
    results, rows = edited(tmp_path)
    done, missing = rows()["mixed", 0], rows()["mixed", 1]
    assert (done["status"], done["val_loss"]) == ("ok", 2.8795818835496902)
    assert done["difference"] == done["delta"] == missing["delta"] == -0.00021054595708847046
    assert (missing["status"], missing["difference"]) == ("incomplete", None)
    assert [done["run"], missing["run"]] == results["arms"]["mixed"]["runs"]
    assert (done["task"], done["model.width"], done["verdict"]) == ("language", 4, None)
    assert done["train.steps"] == results["config"]["arms"]["mixed"]["train"]["steps"]
    where = {"layer": "head", "role": "outputs"}
    results["arms"]["mixed"] |= {"diverged_at": [None, 3], "diverged_in": [None, where]}
    assert [rows()["mixed", seed]["status"] for seed in (0, 1)] == ["ok", "diverged"]
    assert rows()["mixed", 1]["diverged_in.layer"] == "head"


def test_a_verdict_reads_the_interval_against_the_margin(tmp_path):
    results, rows = edited(tmp_path, "config-search/verification")
    assert [rows()[arm, 0]["verdict"] for arm in ("fp32", "found")] == ["baseline", "equivalent"]
    results["margin"] = 0.001
    assert rows()["found", 0]["verdict"] == "inconclusive"


def test_an_earlier_releases_verdict_is_judged_afresh(tmp_path):
    results, rows = edited(tmp_path, "config-search/verification")
    small = {"mean": 0.002, "low": 0.001, "high": 0.003}
    results["arms"]["found"] |= {"delta": small, "verdict": "worse"}
    assert (rows()["found", 0]["verdict"], rows()["found", 0]["equivalent"]) == ("equivalent", True)
    results["beats_constant"] = False
    assert (rows()["found", 0]["verdict"], rows()["found", 0]["equivalent"]) == ("worse", False)


def test_an_arm_has_rows_for_its_own_seeds_with_its_tuned_value(tmp_path):
    results, rows = edited(tmp_path, "config-search/verification")
    results["arms"]["found"] |= {"val_loss": [2.5], "tuned": {"train.lr": 0.125}}
    assert list(rows()) == [("fp32", 0), ("fp32", 1), ("found", 0)]
    assert rows()["found", 0]["tuned.train.lr"] == 0.125
    results["arms"]["found"] = {"val_loss": [], "verdict": "diverged"}
    assert rows()["found", None]["status"] == rows()["found", None]["verdict"] == "diverged"


def test_sweep_variables_and_an_array_tasks_figures_are_columns(tmp_path):
    results, rows = edited(tmp_path, "config-search/verification")
    results |= {"task": "classify", "data": {"shape": [8, 8]}}
    results["sweeps"] = {"grid": {"found": {"m": 3, "block": [16, 16]}}}
    results["arms"]["fp32"]["accuracy"] = [0.5, 1.0]
    results["arms"]["found"] |= {"accuracy": [0.25, 0.5], "output_mse": 0.125, "kl": None}
    results["arms"]["found"]["accuracy_delta"] = {"mean": -0.375, "low": -2, "high": 1}
    expected = {"task": "classify", "sweep": "grid", "for.m": 3, "for.block": "[16, 16]"}
    expected |= {"accuracy": 0.5, "accuracy_difference": -0.5, "output_mse": 0.125}
    expected |= {"accuracy_delta": -0.375, "accuracy_low": -2, "accuracy_high": 1}
    assert rows()["found", 1].items() >= expected.items()
    assert rows()["fp32", 1]["for.m"] is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no .*results.json"),
        ('{"schema": 1, "sensitivity": {}}', "has no arms"),
        ('{"schema": 1, "seeds": [0], "arms": []}', "is damaged"),
        ('{"schema": 2}', "upgrade gfjax"),
    ],
)
def test_a_folder_without_rows_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.table(tmp_path)


@pytest.mark.parametrize("folders", [(), (["runs/a"],)])
def test_a_list_or_nothing_in_place_of_folders_is_refused(folders):
    with pytest.raises(gf.GfjaxError, match=r"table\(\*folders\)"):
        gf.runner.table(*folders)
