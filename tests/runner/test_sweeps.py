"""Sweeps, their heat maps, and tables and figures as files."""

import csv
import re
import shutil

import pytest

import gfjax as gf
from gfjax.reports.tables import ReportTable
from gfjax.runner.config.sweeps import expand
from gfjax.runner.model.experiment import load_config
from tests.browser import seen
from tests.support import FIXED_TEXT, real_figures

BASE = {
    "data": {"path": FIXED_TEXT, "eval_tokens": 400},
    "model": {"layers": 1, "width": 24, "heads": 2, "context": 12},
    "train": {"steps": 20, "batch": 8, "lr": 5e-3, "telemetry_every": 0},
    "seeds": 2,
}
GRID = {
    "for": {"e": [2, 6], "m": [3, 9]},
    "policy": {"compute": {"exp_bits": "$e", "man_bits": "$m"}},
}
ODD_NAMES = ["no", "1e3", "../x", "<script>", "[a]_$b$ & 5%\\", 'ünï, "x"']


def test_a_grid_gives_an_arm_for_each_combination_and_a_list_gives_those_listed():
    listed = {"for": [{"e": 4, "em": 3}, {"em": 2, "e": 5}], "matmul": "e${e}m$em"}
    rates = {"for": {"role": ["weights"], "lr": [1e-3]}, "policy": {"$role": "gf16"}}
    arms, sweeps = expand({"grid": GRID, "e$e-$em": listed, "r": rates | {"train": {"lr": "$lr"}}})
    assert arms["grid(e=6, m=3)"] == {"policy": {"compute": {"exp_bits": 6, "man_bits": 3}}}
    assert (arms["e4-3"], arms["e5-2"]) == ({"matmul": "e4m3"}, {"matmul": "e5m2"})
    assert arms["r(role=weights, lr=0.001)"] == {
        "policy": {"weights": "gf16"},
        "train": {"lr": 1e-3},
    }
    assert list(map(len, sweeps.values())) == [4, 2, 1]


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"for": {"e": [4]}, "policy": "gf16"}, "nothing uses e"),
        ({"for": {"e": [4]}, "policy": "e${e}m$n"}, "unknown variable 'n'"),
        ({"for": {"e": 4}, "policy": "e${e}m3"}, "for.e: expected a list"),
        ({"for": [{"e": 4}, {"m": 3}], "policy": "e${e}m3"}, "the same variables"),
        ({"for": {"e": [4, 4]}, "policy": "e${e}m3"}, "two arms would be named"),
        ({"for": {"e": [4, 9]}, "policy": "e${e}m3"}, r"arms.a\(e=9\)"),
        ({"for": dict.fromkeys("abcdefghi", range(10)), "policy": "gf16"}, "1,000,000,000 arms"),
        ({"for": {"e": range(1000)}, "policy": "e${e}m3"}, "limit of 100,000 runs"),
    ],
)
def test_mistakes_in_a_sweep_are_named(arm, message):
    with pytest.raises(gf.GfjaxError, match=message):
        load_config(BASE | {"seeds": 101, "arms": {"a": arm}})


def test_an_override_reaches_into_a_sweep():
    config = BASE | {"arms": {"g": {"for": {"f": ["gf16"]}, "matmul": "$f"}}}
    arms = load_config(config, ["arms.g.for.f=[bf16, fp16]", "arms.g.train.lr=0.5"]).arms
    assert {name: arm.train.lr for name, arm in arms.items()} == {
        "g(f=bf16)": 0.5,
        "g(f=fp16)": 0.5,
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep") / "out"
    arms = {"fp32": "fp32", "grid": GRID} | dict.fromkeys(ODD_NAMES, "bf16")
    with real_figures():
        return folder, gf.runner.run(
            BASE | {"arms": arms}, folder, export="csv,tex,svg,pdf", progress=False
        )


@real_figures()
def test_the_report_draws_the_grid_with_each_arms_figure(finished):
    folder, results = finished
    assert results["sweeps"]["grid"]["grid(e=6, m=3)"] == {"e": 6, "m": 3}
    texts = re.findall(r">([^<>]+)</text>", (folder / "export/sweep-1.svg").read_text("utf-8"))
    assert f"{results['arms']['grid(e=6, m=9)']['kl']:.1e}" in texts
    assert "The sweep grid" in (folder / "report.html").read_text("utf-8")
    assert (folder / "export/differences.pdf").read_bytes().startswith(b"%PDF")
    assert gf.runner.report(folder, progress=False) == results


def test_names_stay_text_in_every_export_and_name_no_folder(finished):
    folder, results = finished
    with (folder / "export/results.csv").open(newline="", encoding="utf-8") as file:
        rows = {row["arm"]: row for row in csv.DictReader(file)}
    assert list(rows) == list(results["arms"]) and list(rows)[-6:] == ODD_NAMES
    row = rows["grid(e=6, m=9)"]
    assert (float(row["delta"]), row["for.m"]) == (
        results["arms"][row["arm"]]["delta"]["mean"],
        "9",
    )
    latex = (folder / "export/results.tex").read_text("utf-8")
    assert "\n{[}a{]}\\_\\$b\\$ \\& 5\\%\\textbackslash{} & 16 & " in latex
    assert "\n\\textless{}script\\textgreater{} & " in latex
    assert [path.name for path in folder.parent.iterdir()] == ["out"]
    assert all(re.fullmatch("[0-9a-f]{16}", path.name) for path in (folder / "runs").iterdir())


def test_latex_has_true_minus_signs_in_numbers_only():
    latex = ReportTable(("a-b", "Δ"), [("x--y", "-1.5")], (0,), ()).as_latex()
    assert "{lr}" in latex and "\nx{-}{-}y & $-$1.5 \\\\\n" in latex


def test_the_report_says_how_many_seeds_resolve_a_given_size(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    arm = gf.runner.report(copy, resolve=[1, 1e-6], progress=False)["arms"]["no"]
    assert arm["seeds_needed"]["1"] == 2 and arm["seeds_needed"]["1e-06"] > 100


def test_an_export_never_replaces_a_file_of_the_users(tmp_path, finished):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/results.csv").write_text("mine")
    with pytest.raises(gf.GfjaxError, match="was not written by gfjax"):
        gf.runner.run(BASE | {"arms": {"a": "fp32"}}, tmp_path, export=["csv"], progress=False)
    assert (tmp_path / "export/results.csv").read_text() == "mine"


@pytest.mark.parametrize("width", [1100, 500])
def test_a_browser_shows_the_finding_the_names_and_every_figure(finished, tmp_path, width):
    folder, results = finished
    page = seen(folder / "report.html", tmp_path, width)
    assert page["heading"] == [results["finding"]]
    assert page["rows"][: len(results["arms"])] == list(results["arms"])
    assert set(ODD_NAMES) <= set(page["labels"])
    assert (page["scripts"], page["requests"], page["overflow"]) == (0, 0, 0)
    assert len(page["figures"]) == 6 and min(page["figures"]) > 100


def test_a_sweep_takes_formats_as_objects():
    sweep = {"for": {"f": [gf.Format(6, 9), gf.Quantizer("mxfp4")]}, "policy": "$f"}
    assert list(load_config(BASE | {"arms": {"$f": sweep}}).arms) == ["gf16", "mxfp4"]
