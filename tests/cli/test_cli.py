import ast
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import gfjax as gf
from gfjax.cli import main
from tests.support import ROOT


@pytest.fixture
def gfjax(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return call


def as_json(outcome):
    assert outcome[0] == 0, outcome[2]
    return json.loads(outcome[1], parse_constant=pytest.fail)


def test_formats_shows_bits_range_precision_and_golden_measures(gfjax):
    row = next(line for line in gfjax("formats")[1].splitlines() if line.startswith("gf16"))
    assert row.split() == [
        "gf16",
        "16",
        "6",
        "9",
        "31",
        "1.82e-12",
        "4.29e+09",
        "3.0",
        "0.667",
        "92.1",
        "ieee",
    ]
    found = as_json(gfjax("formats", "GF16", "e5m0", "--json"))["formats"]
    assert (found["gf16"]["largest"], found["e5m0"]["ratio"]) == (4290772992, None)


def test_round_shows_bits_neighbours_and_error(gfjax):
    text = gfjax("round", "pi", "--format", "gf16")[1]
    assert all(
        part in text for part in ("0x4124", "0 100000 100100100", "3.14453125", "-0.000967654")
    )
    just_past_a_tie = "1.0009765625000000000000000001"  # float64 would put it on the tie
    values = as_json(
        gfjax("round", "-1e-20", just_past_a_tie, "1e99", "nan", "1", "0x1.8p1", "--json")
    )["values"]
    assert [v["hex"] for v in values] == [
        "0x8000",
        "0x3E01",
        "0x7E00",
        "0x7FFF",
        "0x3E00",
        "0x4100",
    ]
    assert (values[2]["below"]["hex"], values[2]["above"]) == ("0x7DFF", None)
    assert (values[4]["below"]["hex"], values[4]["above"]["hex"]) == ("0x3DFF", "0x3E01")


def test_compare_reads_files_and_dumps_the_worst(gfjax):
    np.save("a.npy", np.float32([1, 2, 4]))
    np.save("b.npy", np.float16([1, 2.5, np.nan]))
    assert ">    [1]" in gfjax("compare", "a.npy", "b.npy")[1]
    found = as_json(gfjax("compare", "a.npy", "b.npy", "--format", "e5m2", "--json"))
    assert (found["worst_pair"], found["nan_count"], found["max_ulp"]) == ([2, 2.5], 1, 1)
    np.save("b.npy", np.ones(3, complex))
    assert gfjax("compare", "a.npy", "b.npy")[0] == 2


def test_plan_shows_formats_by_layer_and_time_without_the_data(gfjax, tmp_path):
    rule = "arms.[bold]x={layers: head, time: [0.5, 1], weights: e4m3}"
    text = gfjax("plan", "shakespeare", rule)[1]
    assert all(part in text for part in ("[bold]x", "embed, blocks.0", "0.5 to 1", "weights=e4m3"))
    head = as_json(gfjax("plan", "shakespeare", rule, "--json"))["arms"]["[bold]x"]["head"]
    assert [(each["time"], each["weights"]) for each in head] == [
        ([0, 0.5], "fp32"),
        ([0.5, 1], "e4m3"),
    ]
    assert not list(tmp_path.iterdir())


def test_run_prints_the_table_with_progress_apart_and_report_repeats_it(gfjax, tmp_path):
    sizes = ["model={layers: 1, width: 16, heads: 2, context: 8}", "train.steps=4", "seeds=2"]
    sizes.append("train.telemetry_every=0")
    status, table, progress = gfjax(
        "run", "quickstart", *sizes, "arms={fp32: fp32, ':smile:[b]': gf16}"
    )
    assert status == 0
    assert "[4/4] :smile:[b], seed 1" in progress
    assert table.splitlines()[3].split()[:2] == [":smile:[b]", "16"]
    assert gfjax("report", "runs/quickstart")[1] == table
    stored = json.loads((tmp_path / "runs/quickstart/results.json").read_text())
    assert as_json(gfjax("report", "runs/quickstart", "--json")) == stored


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("trian: {steps: 1}", ["'trian'", "did you mean 'train'"]),
        ("train: {setps: 1}", ["train:", "did you mean 'steps'"]),
        ("train: {steps: 0}", ["train.steps", "greater than or equal to 1"]),
        ("train: {lr: fast}", ["train.lr", "'fast'", "number"]),
        ("seeds: [1, 1]", ["seeds", "repeats"]),
        ("  b: gf61", ["arms.b", "did you mean 'gf16'"]),
        ("  b: {layers: blocks.*.mpl, compute: gf16}", ["arms.b", "'blocks.*.mlp'"]),
        ("  b: {per_block: [gf16]}", ["arms.b", "5 blocks"]),
        ("  b: {policy: gf16, train: {lrr: 1}}", ["arms.b.train", "did you mean 'lr'"]),
        ("  b: {polciy: gf16, train: {lr: 1}}", ["arms.b", "did you mean 'policy'"]),
        ("  a: gf16", ["line 3", "'a' appears twice"]),
        ("model: {width: 130, heads: 4}", ["model", "not divisible", "width 128"]),
        ("data: {path: shrot.txt}", ["shrot.txt", "no such file", "did you mean 'short.txt'"]),
        ("data: {path: empty.txt}", ["empty.txt", "is empty"]),
        ("data: {path: short.txt}", ["short.txt", "too short", "at least 331", "context to 9"]),
        ("data: {url: 'https://example.invalid/x'}", ["data", "sha256"]),
    ],
)
def test_a_mistake_exits_with_2_before_any_work_and_names_the_fix(gfjax, tmp_path, text, parts):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("0123456789" * 10)
    (tmp_path / "my.yaml").write_text(f"arms:\n  a: fp32\n{text}\n")
    status, out, error = gfjax("run", "my.yaml", "--out", "out")
    assert (status, out) == (2, "")
    assert [part for part in ["my.yaml", *parts] if part not in error] == [], error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["run", "quikstart"], "did you mean 'quickstart'"),
        (["run", "quickstart", "train.steps"], "expected key=value"),
        (["run", "quickstart", "arms.gf61=null"], "did you mean 'gf16'"),
        (["run", "quickstart", "trian.steps=null"], "did you mean 'train'"),
        (["report", "."], "holds no experiment"),
        (["round", "one"], "as a number"),
        (["round", "1", "--fromat", "gf16"], "no such option"),
        (["compare", "a.npy", "b.npy"], "no such file"),
    ],
)
def test_a_bad_command_line_exits_with_2(gfjax, arguments, part):
    status, _, error = gfjax(*arguments)
    assert status == 2
    assert part in error


TINY = str(ROOT / "tests/promises/schema-1/tiny")


@pytest.mark.parametrize(
    ("function", "options", "command", "in_python", "typed"),
    [
        ("evaluate", {"export": "csv"}, "eval --export csv", "add `out=`", "add --out"),
        ("evaluate", {"context": 99}, "eval --context 99", "`context=` must", "--context must"),
        (
            "evaluate",
            {"calibration_field": "a"},
            "eval --calibration-field a",
            "`calibration_field=` is about `calibration=`;",
            "--calibration-field is about --calibration;",
        ),
        ("search", {"max_kl": -1}, "search --max-kl -1", "`max_kl=` must", "--max-kl must"),
        (
            "search",
            {"max_kl": 1, "role": "params", "formats": "mxfp8"},
            "search --max-kl 1 --role params --formats mxfp8",
            'with `cost="weight-bytes"` and no `role=` does',
            "with --cost weight-bytes and no --role does",
        ),
    ],
)
def test_an_error_names_the_argument_in_python_and_the_flag_on_the_command_line(
    gfjax, function, options, command, in_python, typed
):
    text = f"{TINY}/text.txt"
    more = {"policies": []} if function == "evaluate" else {}
    with pytest.raises(gf.GfjaxError, match=re.escape(in_python)):
        getattr(gf.runner, function)(TINY, text=text, progress=False, **options | more)
    status, _, error = gfjax(*command.split(), TINY, "--text", text)
    assert status == 2 and typed in error


def test_no_message_of_the_library_holds_a_flag():
    found = []
    for path in {*ROOT.glob("gfjax/**/*.py")} - {*ROOT.glob("gfjax/cli/*.py")}:
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [node for node in nodes if isinstance(node, ast.Constant)]
        flagged = [node for node in texts if re.search(r"(?<![\w-])--[a-z]", str(node.value))]
        found += [f"{path}:{node.lineno}" for node in flagged if node not in docstrings]
    assert found == []


def test_importing_is_light_and_changes_no_setting():
    code = """if True:
        import sys, gfjax.cli
        heavy = ("gfjax.runner", "jax", "matplotlib", "flax", "orbax", "scipy", "pydantic")
        assert not [name for name in heavy if name in sys.modules]
        gfjax.cli.app(["formats"], standalone_mode=False)
        assert "jax" not in sys.modules
        import jax
        before = dict(jax.config.values)
        from gfjax import *
        assert {name: jax.config.values[name] for name in before} == before
    """
    subprocess.run([sys.executable, "-c", code], check=True)
