"""Every later version must open schema-1-arrays as it is. Never rebuild it.

It is from before targets and single features were standardised, and before an accumulator acted
in every sum. predictions.npy holds what that release's `load_model` gave for prices.npz.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import gfjax as gf
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import run_ids
from gfjax.runner.training.probes import Evaluator


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("schema-1-arrays"), tmp_path / "s"))
    return json.loads(Path("prices/results.json").read_text("utf-8"))


def test_a_report_keeps_the_stored_losses_and_probes(stored, monkeypatch):
    monkeypatch.setattr(Evaluator, "probe", pytest.fail)
    results = gf.runner.report("prices", progress=False)
    assert results["margin"] == stored["margin"] and results["data"] == stored["data"]
    for name, arm in stored["arms"].items():
        assert arm.items() <= results["arms"][name].items()
    assert "no better than a constant" in results["finding"]


def test_the_model_gives_the_predictions_that_it_gave():
    predictions = nnx.jit(lambda model, x: model(x))(
        gf.runner.load_model("prices"), np.load("prices.npz")["x"]
    )
    assert np.allclose(predictions, np.load("predictions.npy"), atol=1e-5)


@pytest.mark.slow
def test_a_repeated_run_says_what_was_corrected_and_deletes_no_run(stored, capsys):
    results = gf.runner.run("prices.yaml", "prices", overrides=["arms.summed=null"])
    assert "fp32 again: in this gfjax, targets are standardised" in capsys.readouterr().err
    old, new = (each["arms"]["fp32"]["runs"][0] for each in (stored, results))
    assert old != new and Path("prices/runs", old, "run.json").exists()


LEARNED = {"format": "int8", "scale": "learned"}
# The ids are those that the release of schema-1-arrays gave.
CASES = [
    (True, "gf16", "6f86b1cb476da7b8", True),
    (True, {"matmul": "bf16", "accumulator": "h100"}, "77011f431ab5c88d", True),
    (True, {"weights": LEARNED}, "9e3ea79ced4efd0b", True),
    (True, [{"layers": "blocks.*", "accumulator": "gf16"}], "9043fc38652f3bce", True),
    (True, [{"layers": "*norm", "arithmetic": "gf16"}], "cc0c2a7d3449bb37", True),
    (True, [{"layers": "*.mlp", "activations": LEARNED}], "7f40a6b7465febc0", True),
    (True, {"activations": LEARNED}, "7c4a8509a26ac721", False),
    (True, {"arithmetic": "gf16"}, "90bd5a4c0c4f810a", False),
    (False, "gf16", "57e9bfa4e924ce30", False),
    (True, {"accumulator": "gf16"}, "40619e9809d762e1", False),
    (True, {"weights": {"format": "uint8", "scale": "learned"}}, "17ed87cd30a14a90", False),
]


@pytest.mark.parametrize(("own_split", "policy", "then", "is_kept"), CASES)
def test_only_a_run_whose_bits_were_corrected_has_a_new_id(own_split, policy, then, is_kept):
    arrays = {"x": np.arange(160.0).reshape(10, 4, 4), "y": np.arange(10) % 2}
    np.savez("set.npz", **arrays, **{f"{k}_val": x for k, x in arrays.items() if own_split})
    config = {"task": "classify", "data": {"path": "set.npz"}, "model": {"layers": 1}}
    experiment = load_config(config | {"arms": {"a": policy}})
    now = run_ids(experiment, experiment.arrays.facts, experiment.arms["a"])[0]
    assert (now == then) == is_kept
