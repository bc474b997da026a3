"""Every later version must open the folders here as they are. Never rebuild them.

Paths in them start from schema-1. Pages are left out, since each command writes its own anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

import gfjax as gf
from gfjax.models.staged import Pretrained
from gfjax.runner.store import folder as folders
from gfjax.runner.store import reuse
from gfjax.runner.store import runs as ids
from tests.support import steps_taken

each_run_folder = pytest.mark.parametrize(
    "name", ["run", "factory", "fine-tune", "config-search/verification"]
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("schema-1"), tmp_path / "stored"))


def results_in(name):
    return json.loads(Path(name, "results.json").read_text("utf-8"))


def contents(name):
    return {path: path.read_bytes() for path in Path(name).rglob("*") if path.is_file()}


def holds(new, old, **tolerance):
    """Later versions may add fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], x, **tolerance) for key, x in old.items())
    if isinstance(old, list):
        return all(holds(*pair, **tolerance) for pair in zip(new, old, strict=True))
    return new == (pytest.approx(old, **tolerance or {"rel": 1e-9}) if type(old) is float else old)


def judged_today(arms):
    """`within noise` has gone, and the margin now comes first."""
    for arm in arms.values():
        low, high = arm["delta"]["low"], arm["delta"]["high"]
        if low is not None and max(-low, high) <= 0.01:
            arm["verdict"] = "equivalent"
        elif arm["verdict"] == "within noise":
            arm["verdict"] = "inconclusive"
    return arms


@each_run_folder
def test_a_report_gives_the_stored_figures(name):
    stored = results_in(name)
    statuses = [arm["status"] for arm in stored["arms"].values()]
    assert statuses == ["ok", "incomplete" if name == "run" else "ok"]
    assert holds(gf.runner.report(name, progress=False)["arms"], judged_today(stored["arms"]))


@each_run_folder
def test_the_weights_load_and_give_the_stored_loss(name):
    stored = results_in(name)
    windows = np.load(next(Path(name, "held-out").iterdir()))
    model = gf.runner.load_model(name, "fp32", seed=stored["seeds"][-1])
    logits = nnx.jit(lambda model: model(windows[:, :-1]))(model)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
    assert float(loss) == pytest.approx(stored["arms"]["fp32"]["val_loss"][-1], abs=1e-5)


@pytest.mark.slow
def test_a_repeated_run_says_why_it_trains_again_and_deletes_nothing(capsys):
    stored, runs = results_in("run"), contents("run/runs")
    results = gf.runner.run("config.yaml", "run")
    assert "was trained with numerics version 1" in capsys.readouterr().err
    assert results["arms"]["mixed"]["status"] == "ok"
    old, new = stored["arms"]["fp32"], results["arms"]["fp32"]
    assert new["val_loss"] == pytest.approx(old["val_loss"], abs=1e-5)
    assert not set(new["runs"]) & set(old["runs"])
    assert runs.items() < contents("run/runs").items()

    assert results_in("run/numerics-1") == stored
    assert holds(
        gf.runner.report("run/numerics-1", progress=False)["arms"], judged_today(stored["arms"])
    )
    with pytest.raises(gf.GfjaxError, match="keeps the results of another release"):
        gf.runner.run("config.yaml", "run/numerics-1", progress=False)
    assert gf.runner.run("config.yaml", "run") == results
    assert "numerics" not in capsys.readouterr().err


def test_but_for_the_numerics_version_the_ids_are_the_same_and_a_checkpoint_resumes(monkeypatch):
    for module in (folders, ids):
        monkeypatch.setattr(module, "NUMERICS_VERSION", 1)
    with steps_taken() as taken:
        stored = results_in("fine-tune")
        as_trained = ["data.bos=false"]  # its tokenizer adds that token
        again = gf.runner.run("fine-tune.yaml", "fine-tune", overrides=as_trained, progress=False)
        assert holds(again["arms"], judged_today(stored["arms"]))
        results = gf.runner.run("config.yaml", "run", progress=False)
    steps = results["config"]["arms"]["mixed"]["train"]["steps"]
    assert [step for _, step in taken] == list(range(4, steps))
    assert results["arms"]["mixed"]["status"] == "ok"


def test_a_factorys_runs_that_only_its_source_names_are_trained_again(monkeypatch, capsys):
    for module in (folders, ids, reuse):
        monkeypatch.setattr(module, "NUMERICS_VERSION", 1)
    stored, runs = results_in("factory")["arms"]["fp32"], contents("factory/runs")
    fewer = ["arms.low=null", "train.telemetry_every=0"]
    again = gf.runner.run("factory.yaml", "factory", overrides=fewer)["arms"]["fp32"]
    assert "fp32 again: an earlier gfjax stored the runs" in capsys.readouterr().err
    assert again["val_loss"] == pytest.approx(stored["val_loss"], abs=1e-5)
    assert runs.items() < contents("factory/runs").items()


def test_an_old_folder_is_refused_once_its_factory_has_changed():
    Path("nets.py").write_text(Path("nets.py").read_text().replace("0.5", "0.6"))
    with pytest.raises(gf.GfjaxError, match="has changed since"):
        gf.runner.load_model("factory")


@pytest.mark.slow
@pytest.mark.sample
def test_a_repeated_evaluation_gives_the_stored_figures():
    stored, policies = results_in("eval"), ["gf16", "{matmul: mxfp8}"]
    results = gf.runner.evaluate(
        "tiny", "tiny/text.txt", policies, "eval", tokens=32, context=8, bos=False, progress=False
    )
    stored["arms"]["{matmul: mxfp8}"]["intervals"]["top1"]["high"] = 1.0  # it was 1.11, of a share
    # Another processor's float32 sums may tip a rounding the other way.
    assert holds(results["arms"], judged_today(stored["arms"]), rel=1e-3, abs=2e-3)
    assert results_in("eval") == results


def test_a_models_search_replays_its_measurements(monkeypatch):
    stored, policy = results_in("model-search"), gf.Policy.load("model-search/policy.yaml")
    monkeypatch.setattr(Pretrained, "logits", pytest.fail)
    options = {"text": "tiny/text.txt", "tokens": 64, "context": 8, "formats": ["e5m2", "gf16"]}
    options["bos"] = False  # as they were measured
    results = gf.runner.search("tiny", "model-search", max_kl=1e-3, progress=False, **options)
    verified = stored["arms"]["searched"]["verified"]  # its bound now has half of the 5%
    verified["bound"] = stats.ttest_1samp(verified["values"], 0).confidence_interval().high.item()
    assert all(holds(results[key], stored[key]) for key in ("arms", "schedule", "sensitivity"))
    assert gf.Policy.load("model-search/policy.yaml") == policy


@pytest.mark.slow
def test_a_configs_search_says_why_it_trains_again_and_keeps_its_answer(capsys):
    before = contents("config-search")
    found = gf.runner.search("config.yaml", "config-search", max_loss=0.01, formats="e5m2,gf16")
    assert found["met"] and "was trained with numerics version 1" in capsys.readouterr().err
    after = contents("config-search")
    for path, content in before.items():
        kept = path.parent / "numerics-1" / path.name
        assert content in (after[path], after.get(kept)) or path.name == "experiment.json", path


def test_the_policy_file_means_what_it_did():
    policy = gf.Policy.load("policy.yaml")
    assert policy.precision("blocks.0.attn.qkv") == gf.Precision(matmul="mxgf10")
    mine = gf.Format(6, 9, bias=35, subnormals="flush")
    assert policy.precision("blocks.4.mlp.up", time=0.95).weights == gf.Quantizer(mine)
