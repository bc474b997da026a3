"""Whole searches, of a function, a checkpoint and a config."""

import csv
import itertools
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.analysis.probes import kl_divergence
from gfjax.cli import main
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, resolve
from gfjax.search.function import Function
from tests.checkpoints import write_checkpoint
from tests.support import FIXED_TEXT, compilations, normal, windows_of

SIZES = [(24, 40), (40, 16), (16, 56), (56, 12)]
FORMATS = {"e5m2": 8, "e5m4": 10, "e5m7": 13, "gf16": 16}
PARAMS = {f"l{i}": {"kernel": normal(i, *s) / s[0] ** 0.5} for i, s in enumerate(SIZES)}
X = normal(9, 256, 24)


def mlp(params, x):
    for name in ("l0", "l1", "l2"):
        x = jnp.tanh(x @ params[name]["kernel"])
    return 3 * x @ params["l3"]["kernel"]


def search(function, out, **options):
    given = {"args": (PARAMS, X), "formats": list(FORMATS), "progress": False} | options
    return gf.runner.search(function, out, **given)


@pytest.fixture(scope="module")
def enumerated():
    """(bits, KL) of all 256 schedules, in NumPy."""

    def run(formats):
        x = X
        for i, fmt in enumerate(formats):
            x = np.asarray(gf.quantize(x, fmt)) @ np.asarray(
                gf.quantize(PARAMS[f"l{i}"]["kernel"], fmt)
            )
            x = np.tanh(x) * (3 if i == 2 else 1) if i < 3 else x
        return x

    reference, work = run(["fp32"] * 4), [a * b for a, b in SIZES]
    return [
        (
            np.average([FORMATS[f] for f in each], weights=work),
            kl_divergence(reference, run(each)).mean(),
        )
        for each in itertools.product(FORMATS, repeat=4)
    ]


@pytest.mark.slow
def test_it_lands_within_5_percent_of_the_enumerated_optimum(enumerated, tmp_path):
    for budget in (1e-5, 2e-4, 3e-3):
        found = search(mlp, tmp_path, max_kl=budget)
        best = min(bits for bits, kl in enumerated if kl <= budget)
        assert found["met"] and 0.999 * best <= found["bits"] <= 1.05 * best
    low = gf.simulate(mlp, gf.Policy.load(tmp_path / "policy.yaml"))
    assert kl_divergence(mlp(PARAMS, X), low(PARAMS, X)).mean() == pytest.approx(
        found["kl"], rel=0.01
    )
    assert "nothing held out" in found["finding"]


def test_a_planted_fragile_layer_is_widened_and_no_other_in_one_compilation(tmp_path):
    def fragile(params, x):
        x = jnp.tanh(jnp.tanh(x @ params["l0"]["kernel"]) @ params["l1"]["kernel"])
        kernel = params["l2"]["kernel"]
        x = jnp.tanh(
            (x + 50) @ kernel - 50 * kernel.sum(0, keepdims=True)
        )  # an offset that must cancel
        return x @ params["l3"]["kernel"]

    held_out = [(PARAMS, normal(seed, 256, 24)) for seed in (10, 11, 12)]
    with compilations() as compiled:
        found = search(fragile, tmp_path, max_kl=5e-3, held_out=held_out, formats="mxfp8, gf16")
    assert found["schedule"] == {"l0": "mxfp8", "l1": "mxfp8", "l2": "gf16", "l3": "mxfp8"}
    assert len(found["values"]) == 3 and found["kl"] < found["bound"] <= 5e-3
    assert sum("_output" in name for name in compiled) == 1


def test_a_stopped_search_resumes_and_ends_as_one_never_stopped(tmp_path, monkeypatch):
    unbroken, calls, damages = search(mlp, tmp_path / "a", max_kl=1e-3), [], Function._damages

    def counting(*arguments):
        calls.append(None)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return damages(*arguments)

    monkeypatch.setattr(Function, "_damages", counting)
    with pytest.raises(KeyboardInterrupt):
        search(mlp, tmp_path / "b", max_kl=1e-3)
    assert search(mlp, tmp_path / "b", max_kl=1e-3) == unbroken
    (journal,) = (tmp_path / "b/measurements").iterdir()
    assert len(calls) == len(json.loads(journal.read_text())["entries"]) + 1
    other = search(mlp, tmp_path / "b", max_kl=1e-3, args=(PARAMS, 2 * X))
    assert other["arms"]["e5m2"] != unbroken["arms"]["e5m2"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_neox")


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


@mock.patch("gfjax.search.algorithm.Search._polish", lambda *_: None)  # slow, and tested above
def test_a_checkpoints_policy_loads_in_eval_and_a_miss_leaves_none(checkpoint, tmp_path, capsys):
    text = ("--text", checkpoint / "text.txt", "--tokens", 128, "--context", 16)
    asked = ("search", checkpoint, *text, "--out", tmp_path, "--formats", "e5m2", "e5m5,gf16")
    code, out, _ = command(capsys, *asked, "--max-kl", 1e-3, "--export", "csv", "--json")
    found = json.loads(out)
    assert (code, found["met"], len(found["values"])) == (0, True, 6)
    assert found == json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert list(found["arms"]) == ["e5m2", "e5m5", "gf16", "golden", "searched"]
    with (tmp_path / "export/sensitivity.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 3 * len(found["schedule"]) == 3 * 13

    policy = str(tmp_path / "policy.yaml")
    scored = gf.runner.evaluate(
        checkpoint, checkpoint / "text.txt", [policy], tokens=512, context=16, progress=False
    )["arms"][policy]
    assert scored["bits"] == found["bits"] < 16
    assert 1e-4 < scored["kl"] < 1.2e-3

    code, out, _ = command(capsys, *asked, "--max-kl", 1e-12)
    assert code == 1 and "Nothing stays within a KL of 1e-12" in out
    assert sorted(path.name for path in tmp_path.glob("*.yaml")) == ["closest.yaml"]
    (tmp_path / "policy.yaml").write_text("mine")
    assert command(capsys, *asked, "--max-kl", 1e-12)[0] == 2
    assert (tmp_path / "policy.yaml").read_text() == "mine"


@pytest.mark.slow
def test_a_configs_winner_is_verified_by_runs_with_other_seeds(tmp_path):
    config = {
        "data": {"path": FIXED_TEXT, "eval_tokens": 400},
        "model": {"layers": 1, "width": 24, "heads": 2, "context": 12},
        "train": {"steps": 60, "batch": 8, "lr": 5e-3, "telemetry_every": 0},
    }
    found = gf.runner.search(
        config, tmp_path, max_loss=0.03, formats="e2m1,e5m2,gf16", progress=False
    )
    assert found["met"] and found["bits"] < 16 and found["arms"]["e2m1"]["loss"] > 0.3
    assert found["seen"] == "training runs with seed 3"
    evidence = json.loads((tmp_path / "verification/results.json").read_text())["arms"]["found"]
    assert evidence["bits"] == found["bits"]
    arms = {"fp32": "fp32", "again": str(tmp_path / "policy.yaml")}
    again = gf.runner.run(config | {"arms": arms}, tmp_path / "again", progress=False)["arms"]
    assert again["again"]["bits"] == found["bits"]
    assert (
        np.subtract(again["again"]["val_loss"], again["fp32"]["val_loss"]).tolist()
        == found["values"]
    )


def test_sensitivity_is_each_layers_damage_alone_in_each_role(tmp_path):
    options = {"args": (PARAMS, X), "formats": ["e5m2", "gf16"], "progress": False}
    with compilations() as compiled:
        found = gf.runner.sensitivity(mlp, tmp_path, roles=["weights", "outputs"], **options)
    assert sum("_output" in name for name in compiled) == 1
    for role, table in found["sensitivity"]["roles"].items():
        low = jax.jit(gf.simulate(mlp, gf.Rule("l1", gf.Precision(**{role: "e5m2"}))))
        expected = kl_divergence(mlp(PARAMS, X), low(PARAMS, X)).mean()
        assert table["damage"]["l1"][0] == pytest.approx(expected, rel=1e-3)
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<svg") == 2


def test_a_checkpoints_gradient_scan_agrees_with_the_model_rounded_by_policy(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "llama")
    options = {"text": folder / "text.txt", "tokens": 512, "context": 16, "progress": False}
    options |= {"formats": ["e5m7"], "roles": ["matmul"]}
    found = gf.runner.sensitivity(folder, tmp_path / "out", scan="gradient", **options)
    scan = found["sensitivity"]["roles"]["matmul"]
    estimates, measured = np.transpose(scan["check"]["pairs"])
    assert scan["scan"] == "gradient" and len(estimates) >= 10
    assert estimates == pytest.approx(measured, rel=0.35) and scan["check"]["median_factor"] < 1.12

    # A probe skips the blocks before its layer. These passes run them all.
    checkpoint = Checkpoint(folder)
    windows = windows_of(checkpoint, folder / "text.txt", 512, 16, spread=True)[::4]
    model, rule = (
        Pretrained(checkpoint, windows),
        gf.Rule("blocks.1.mlp.up", gf.Precision(matmul="e5m7")),
    )
    both = [resolve(each, checkpoint).precisions(1.0) for each in (gf.Policy(), gf.Policy(rule))]
    expected = np.mean(
        [list(model.scores([(p, {}) for p in both], i))[1]["kl"] for i in range(len(windows))]
    )
    assert scan["damage"]["blocks.1.mlp.up"] == pytest.approx([expected], rel=1e-3)


@mock.patch("gfjax.search.scanner.QUICK", 0)
@pytest.mark.slow
def test_auto_takes_gradients_for_a_large_model_unless_its_folder_began_without(
    enumerated, tmp_path, monkeypatch
):
    def scan_of(found):
        return found["sensitivity"]["roles"]["matmul"]["scan"]

    found = search(mlp, tmp_path / "new", max_kl=2e-4)
    best = min(bits for bits, kl in enumerated if kl <= 2e-4)
    assert scan_of(found) == "gradient" and 0.999 * best <= found["bits"] <= 1.05 * best

    monkeypatch.setattr("gfjax.search.algorithm.Search._polish", lambda *_: None)  # slow
    monkeypatch.setattr(Function, "predict", pytest.fail)
    assert search(mlp, tmp_path / "new", max_kl=2e-4)["sensitivity"] == found["sensitivity"]
    begun = search(mlp, tmp_path / "begun", max_kl=2e-4, scan="estimate")
    monkeypatch.setattr(Function, "_damages", pytest.fail)
    assert search(mlp, tmp_path / "begun", max_kl=2e-4) == begun and scan_of(begun) == "estimate"


def test_a_gradient_scan_of_a_loss_is_refused(tmp_path):
    with pytest.raises(gf.GfjaxError, match="gives a KL alone, and the damage here is the change"):
        search(lambda p, x: mlp(p, x).sum(), tmp_path, max_loss=1, scan="gradient")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one budget"),
        (["--max-kl", "-1"], "--max-kl must be a positive number"),
        (["--max-loss", "1"], "--text has no meaning for a config"),
        (["--max-kl", "1", "--formats", "gf61"], "did you mean 'gf16'"),
        (["--max-kl", "1", "--formats", "int8"], "needs a scale"),
        (["--max-kl", "1", "--role", "weight"], "did you mean 'weights'"),
        (["--max-kl", "1", "--role", "gradients"], "is about training"),
        (["--max-kl", "1", "--role", "outputs", "--scan", "gradient"], "acts elsewhere too"),
        (["--max-kl", "1", "--tokens", "32"], "another is needed to verify on"),
        (["--max-kl", "1", "--export", "png"], "Choose from: csv, tex, svg, pdf"),
    ],
)
def test_mistakes_exit_with_status_2_and_write_nothing(
    checkpoint, tmp_path, capsys, arguments, message
):
    text = checkpoint / "text.txt"
    code, out, err = command(
        capsys, "search", checkpoint, "--text", text, "--out", tmp_path, *arguments
    )
    assert (code, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err


def test_a_function_that_closes_over_other_values_is_measured_anew(tmp_path):
    def with_gain(value):
        gain = jnp.full((1, 12), value)
        return jax.jit(lambda params, x: x @ params["l0"]["kernel"][:, :12] * gain)

    found = [search(with_gain(g), tmp_path, max_kl=1e-3, formats="e5m2,gf16") for g in (0.01, 10.0)]
    assert [each["bits"] for each in found] == [8, 16]
