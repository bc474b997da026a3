"""The units of features and targets play no part, and held-out rows touch no statistic."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from sklearn import datasets
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gfjax as gf
from gfjax.runner.model.experiment import load_config
from tests.support import normal

run = functools.partial(gf.runner.run, progress=False)
predict = nnx.jit(lambda model, x: model(x))
INT2 = {"format": "int2", "scale": "tensor"}
X = normal(1, 200, 6)
U = X.astype(float) @ normal(0, 6, 2) + 0.3 * normal(2, 200, 2)


def linear(shape, outputs, rngs):
    return nnx.Linear(shape[0], outputs, rngs=rngs)


def config_for(folder, x, y, **changes):
    folder.mkdir(exist_ok=True)
    np.savez(folder / "set.npz", x=x, y=y)
    return {
        "task": "regress",
        "data": {"path": folder / "set.npz"},
        "model": {"factory": linear},
        "train": {"steps": 100, "lr": 0.05, "telemetry_every": 0},
        "arms": {"fp32": "fp32", "gf16": {"matmul": "gf16"}, "int2": {"matmul": INT2}},
    } | changes


def held_out(folder):
    return np.load(next((folder / "held-out").iterdir()))


def train_losses(folder, results):
    stored = folder / "runs" / results["arms"]["fp32"]["runs"][0] / "run.json"
    return np.array(json.loads(stored.read_text())["train_losses"])


@pytest.mark.parametrize(("offset", "factor"), [(200_000, 30_000), (1e-14, 1e-24)])
def test_a_regression_is_the_same_run_in_any_unit(tmp_path, offset, factor):
    folders, targets = (tmp_path / "u", tmp_path / "y"), (U[:, 0], offset + factor * U[:, 0])
    u, y = (run(config_for(f, X, t), f / "out") for f, t in zip(folders, targets, strict=True))
    scaled = functools.partial(pytest.approx, rel=1e-4, abs=0)
    assert y["margin"] / factor**2 == scaled(u["margin"])
    curves = [train_losses(f / "out", each) for f, each in zip(folders, (u, y), strict=True)]
    assert curves[1] / factor**2 == scaled(curves[0])
    for name, arm in y["arms"].items():
        assert np.array(arm["val_loss"]) / factor**2 == scaled(u["arms"][name]["val_loss"])
        assert arm["output_mse"] / factor**2 == scaled(u["arms"][name]["output_mse"], rel=1e-2)
    for results in (u, y):
        assert results["arms"]["int2"]["verdict"] == "worse"
        assert results["arms"]["gf16"]["equivalent"]


def test_each_targets_loss_and_prediction_are_in_its_own_unit(tmp_path):
    y, out = U * [30_000, 0.01] + [200_000, 0], tmp_path / "out"
    results = run(config_for(tmp_path, X, y, seeds=1, arms={"fp32": "fp32"}), out)
    model, held = gf.runner.load_model(out), held_out(out)
    errors = mean_squared_error(held["y"], predict(model, held["x"]), multioutput="raw_values")
    assert results["arms"]["fp32"]["val_loss"] == pytest.approx([errors.mean()], rel=1e-4)
    assert (errors < 0.2 * y.var(0)).all() and isinstance(model, nnx.Linear)
    rounded = gf.simulate(lambda model, x: model(x), gf.Precision(matmul="gf16"))(model, held["x"])
    assert 0 < np.abs(rounded - predict(model, held["x"])).max() < 1000


@pytest.mark.parametrize("task", ["regress", "classify"])
def test_no_arm_is_equivalent_to_a_baseline_that_has_learned_nothing(tmp_path, task):
    y, out = U[:, 0] if task == "regress" else U[:, 0] > 1, tmp_path / "out"
    config = config_for(tmp_path, 0 * X, y, task=task, arms={"fp32": "fp32", "gf16": "gf16"})
    results, held = run(config, out), held_out(out)
    expected = held["y"].var()
    if task == "classify":
        shares = DummyClassifier().fit(held["x"], held["y"]).predict_proba(held["x"])
        expected = log_loss(held["y"], shares)
    assert results["constant_loss"] == pytest.approx(expected, rel=1e-4)
    arm, finding = results["arms"]["gf16"], results["finding"]
    assert abs(arm["delta"]["high"]) < results["margin"] and not arm["equivalent"]
    assert "fp32 does no better than a constant prediction" in finding and "rule out" not in finding
    assert not any(row["equivalent"] for row in gf.runner.table(out))


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_an_outlier_in_a_held_out_row_leaves_training_untouched(tmp_path, shape):
    def experiment(x, y):
        return load_config(config_for(tmp_path, x.reshape(-1, *shape), y, model={"layers": 1}))

    clean = experiment(X, U)
    is_held = np.isin(X[:, 0], clean.arrays.held_out["x"].reshape(-1, 6)[:, 0])
    x, y = X.copy(), U.copy()
    x[is_held.argmax()], y[is_held.argmax()] = 1e6, 1e6
    other = experiment(x, y)
    assert other.example == clean.example
    assert other.arrays.batch(0, 0, 99).tobytes() == clean.arrays.batch(0, 0, 99).tobytes()
    scaler = StandardScaler().fit(X[~is_held].reshape(-1, 6 if shape == (6,) else 1))
    assert np.allclose(other.example.moments, [scaler.mean_, scaler.scale_], atol=1e-3)


def test_a_row_number_beside_the_features_costs_no_accuracy_with_heads_of_odd_width(
    tmp_path, capsys
):
    table = pd.DataFrame({"row": 1000 * np.arange(200), "a": X[:, 0], "same": 0.1})
    table.assign(side=np.where(X[:, 0] > 0, "up", "down")).to_csv(tmp_path / "t.csv", index=False)
    config = {
        "task": "classify",
        "data": {"path": tmp_path / "t.csv", "target": "Side"},
        "model": {"layers": 1, "width": 18, "heads": 2},
        "train": {"lr": 0.01, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"fp32": "fp32"},
    }
    results = gf.runner.run(config, tmp_path / "out")
    assert results["arms"]["fp32"]["accuracy"][0] >= 0.95
    said = capsys.readouterr().err
    assert "read as numbers: row, a, same" in said and "2 labels: side (down, up)" in said
    (tmp_path / "t.csv").unlink()
    assert gf.runner.report(tmp_path / "out", progress=False) == results
    logits = predict(gf.runner.load_model(tmp_path / "out"), np.array([[0, -2, 0.1], [0, 2, 0.1]]))
    labels = results["data"]["table"]["targets"][0]["words"]
    assert [labels[i] for i in np.argmax(logits, 1)] == ["down", "up"]


def test_a_tables_defaults_follow_its_rows_and_give_way_to_the_config(tmp_path):
    pd.DataFrame({"a": X[:, 0], "b": U[:, 0]}).to_csv(tmp_path / "t.csv", index=False)

    def settings(**changes):
        config = {"task": "regress", "data": {"path": tmp_path / "t.csv", "target": "b"}}
        found = load_config(config | {"arms": {"a": "fp32"}} | changes).as_data()
        train = found["arms"]["a"]["train"]
        return found["model"]["layers"], train["steps"], train["batch"], train["min_lr"]

    assert settings() == (2, 144, 64, 0)
    given = {"steps": 200, "batch": 12, "min_lr": 1e-4}
    assert settings(model={"layers": 5}, train=given) == (5, 200, 12, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "target"),
    [
        pytest.param("diabetes", "regress", "target", marks=pytest.mark.sample),
        ("wine", "regress", "alcohol"),
        ("iris", "regress", "petal width (cm)"),
        *((name, "classify", "target") for name in ("wine", "breast_cancer", "iris", "digits")),
    ],
)
def test_with_default_settings_a_public_table_is_learned_as_well_as_by_scikit_learn(
    tmp_path, name, task, target
):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    if target != "target":
        table = table.drop(columns="target").rename(columns={target: "target"})
    table.to_csv(tmp_path / "table.csv", index=False)
    config = {"task": task, "data": {"path": tmp_path / "table.csv", "target": "target"}}
    arm = run(config | {"arms": {"fp32": "fp32"}}, tmp_path / "out")["arms"]["fp32"]
    x, y, held = (
        table.drop(columns="target").to_numpy("f"),
        table["target"],
        held_out(tmp_path / "out"),
    )
    is_held = (x[:, None] == held["x"]).all(2).any(1)
    if task == "regress":
        theirs = LinearRegression().fit(x[~is_held], y[~is_held]).predict(held["x"])
        assert np.mean(arm["val_loss"]) <= 1.1 * mean_squared_error(held["y"], theirs)
    else:
        plain = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~is_held], y[~is_held])
        assert 1 - np.mean(arm["accuracy"]) <= 1.1 * (1 - plain.score(held["x"], held["y"])) + 1e-9
