"""Classification, regression and a loss of one's own, beside plain Optax loops."""

import csv
import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gfjax as gf
from gfjax.runner.commands.report import stored_experiment
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import RunStore, run_ids
from tests.support import normal, stopped_at

run = functools.partial(gf.runner.run, progress=False)
PLANTED = normal(0, 6, 2)


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{k: v if k == "arm" else json.loads(v or "null") for k, v in r.items()} for r in rows]


def losses_of(folder, results, arm, seed):
    stored = folder / "runs" / results["arms"][arm]["runs"][seed] / "run.json"
    return json.loads(stored.read_text())["train_losses"]


def optax_losses(config, seed, params, loss, steps=5):
    experiment = load_config(config)
    train, losses = experiment.train.resolved(), []
    rates = jnp.array([train.learning_rate(step) for step in range(steps)])
    decayed = jax.tree.map(lambda x: x.ndim > 1, params)
    adamw = optax.adamw(
        lambda step: rates[step], b2=0.99, weight_decay=train.weight_decay, mask=lambda _: decayed
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    @jax.jit
    def step(params, state, x, y):
        value, gradient = jax.value_and_grad(loss)(params, x, y)
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        state = jax.jit(tx.init)(params)
        for i in range(steps):
            batch = experiment.arrays.batch(seed, i, train.batch)
            params, state, value = step(params, state, batch["x"], batch["y"])
            losses.append(float(value))
    return losses


def plain_vision_transformer(p, x, moments):
    """Of one block with two heads, for 8 × 8 images in four patches."""

    def norm(x, name):
        return jax.nn.standardize(x, epsilon=1e-6) * p[f"{name}.scale"]

    x = (x - moments.mean[0]) / moments.std[0]
    x = jnp.stack([x[:, i : i + 4, j : j + 4].reshape(-1, 16) for i in (0, 4) for j in (0, 4)], 1)
    x = x @ p["embed.kernel"] + p["embed.bias"] + p["positions.embedding"]
    qkv = norm(x, "blocks.0.attn.norm") @ p["blocks.0.attn.qkv.kernel"]
    mixed = jax.nn.dot_product_attention(*jnp.split(qkv.reshape(len(x), 4, 6, -1), 3, 2))
    x += mixed.reshape(x.shape) @ p["blocks.0.attn.out.kernel"]
    hidden = jax.nn.gelu(norm(x, "blocks.0.mlp.norm") @ p["blocks.0.mlp.up.kernel"])
    x += hidden @ p["blocks.0.mlp.down.kernel"]
    return norm(x, "norm").mean(1) @ p["head.kernel"] + p["head.bias"]


def test_a_vision_transformer_learns_digits_as_a_plain_loop_would_and_e2m1_is_worse(tmp_path):
    digits, out, logged = load_digits(), tmp_path / "out", []
    np.savez(tmp_path / "digits.npz", x=digits.images, y=digits.target)
    config = {
        "task": "classify",
        "data": {"path": tmp_path / "digits.npz"},
        "model": {"layers": 1, "width": 32, "heads": 2, "patch": 4},
        "train": {"steps": 250, "batch": 32, "lr": 0.01, "telemetry_every": 0},
        "seeds": 3,
        "arms": {"fp32": "fp32", "e2m1": "e2m1"},
    }
    results = run(config, out, on_log=logged.append)
    fp32, e2m1 = results["arms"].values()
    assert min(fp32["accuracy"]) > 0.9 and e2m1["verdict"] == "worse"
    assert "nats per example" in results["finding"] and "less accurate" in results["finding"]
    interval = stats.ttest_rel(e2m1["accuracy"], fp32["accuracy"]).confidence_interval()
    assert (e2m1["accuracy_delta"]["low"], e2m1["accuracy_delta"]["high"]) == pytest.approx(
        interval
    )
    assert sorted(logged, key=lambda row: (row["arm"] != "fp32", row["seed"])) == metrics(out)
    assert metrics(out)[-1]["val_accuracy"] == e2m1["accuracy"][-1]
    assert "token" not in (out / "report.html").read_text()

    experiment = load_config(config)
    architecture, held = experiment.architecture(10), experiment.arrays.held_out
    forward = functools.partial(plain_vision_transformer, moments=experiment.example.moments)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), y).mean()

    initial = architecture.stacking.unstack(jax.device_get(architecture.initial_weights(1).params))
    expected = optax_losses(config, 1, initial, loss)
    assert losses_of(out, results, "fp32", 1)[:5] == pytest.approx(expected, rel=1e-5)

    (tmp_path / "digits.npz").unlink()  # which a stored folder does without
    logits = nnx.jit(lambda model, x: model(x))(gf.runner.load_model(out, seed=1), held["x"])
    assert np.mean(np.argmax(np.asarray(logits), 1) == held["y"]) == fp32["accuracy"][1]
    assert gf.runner.report(out, progress=False) == results


def linear(shape, outputs, rngs):
    return nnx.Linear(shape[0], outputs, rngs=rngs)


@pytest.fixture
def regression(tmp_path):
    x = normal(1, 200, 6)
    np.savez(tmp_path / "line.npz", x=x, y=x @ PLANTED + 0.5)
    return {
        "task": "regress",
        "data": {"path": tmp_path / "line.npz"},
        "model": {"factory": linear},
        "train": {"steps": 200, "lr": 0.1, "min_lr": 0, "weight_decay": 0, "telemetry_every": 0},
        "seeds": 2,
        "arms": {"fp32": "fp32", "e4m3": {"matmul": "e4m3"}},
    }


def test_a_regression_recovers_a_planted_map_as_a_plain_loop_would(regression, tmp_path):
    out, regression["train"]["telemetry_every"] = tmp_path / "out", 200
    results = run(regression, out, export=["csv"])
    model, e4m3 = gf.runner.load_model(out), results["arms"]["e4m3"]
    with jax.numpy_rank_promotion("allow"):
        assert np.allclose(model(np.eye(7, 6)), np.eye(7, 6) @ PLANTED + 0.5, atol=1e-3)
    arrays = load_config(regression).arrays
    trained = np.unique(arrays.batch(0, 0, 5000)["y"], axis=0)
    mean, std = trained.mean(0), trained.std(0)

    def loss(params, x, y):
        """Its value is in y's units, and its gradient that of the standardised targets."""
        errors = optax.squared_error(x @ params["kernel"] + params["bias"], (y - mean) / std)
        return (errors + jax.lax.stop_gradient(errors * std**2 - errors)).mean()

    initial = nnx.to_pure_dict(nnx.state(linear((6,), 2, nnx.Rngs(1))))
    expected = optax_losses(regression, 1, initial, loss)
    assert losses_of(out, results, "fp32", 1)[:5] == pytest.approx(expected, rel=1e-5)

    x, errors = arrays.held_out["x"], []
    for seed in (0, 1):
        kernel = np.asarray(gf.runner.load_model(out, seed=seed).kernel[...])
        rounded = np.asarray(gf.quantize(x, "e4m3")) @ np.asarray(gf.quantize(kernel, "e4m3"))
        errors.append(np.square((rounded - x @ kernel) * std).mean())
    assert e4m3["kl"] is None and e4m3["output_mse"] == pytest.approx(np.mean(errors), rel=1e-4)
    assert results["margin"] == pytest.approx(
        np.mean(results["arms"]["fp32"]["val_loss"]) / 100, 0.05
    )
    assert not e4m3["equivalent"] and max(e4m3["val_loss"]) < 0.05
    page = (out / "report.html").read_text()
    assert "mean squared error" in page and "nats" not in page and "accuracy" not in e4m3
    assert "output_mse" in (out / "export/results.csv").read_text()
    assert list(out.glob("runs/*/telemetry/*.json"))


def test_a_search_meets_a_budget_in_the_tasks_own_unit(regression, tmp_path):
    formats = ["e2m1", "gf16", "fp32"]
    found = gf.runner.search(
        regression, tmp_path / "out", max_loss=1e-3, formats=formats, progress=False
    )
    assert found["met"] and found["task"] == "regress" and found["bits"] == 16


def test_shards_and_a_mesh_give_what_one_command_does(regression, tmp_path):
    whole, logged = run(regression, tmp_path / "whole"), [[], []]
    for shard in (0, 1):
        shared = run(
            regression, tmp_path / "shards", shard=f"{shard}/2", on_log=logged[shard].append
        )
    assert shared == whole
    assert [{row["arm"] for row in rows} for rows in logged] == [{"fp32"}, {"e4m3"}]
    spread = run(regression | {"mesh": 2, "seeds": 1}, tmp_path / "mesh")
    first = losses_of(tmp_path / "whole", whole, "fp32", 0)[:20]
    assert losses_of(tmp_path / "mesh", spread, "fp32", 0)[:20] == pytest.approx(first, rel=1e-4)


def test_each_command_logs_every_row_once_and_an_error_there_loses_nothing(regression, tmp_path):
    regression["train"] |= {"checkpoint_every": 50, "log_every": 7}
    regression["arms"]["twin"] = {"policy": "fp32", "train": {"log_every": 30}}  # the same runs
    out, seen = tmp_path / "out", []

    def failing(row):
        seen.append(row)
        raise ConnectionError("offline")

    with stopped_at(120):
        run(regression, out, on_log=seen.append, tensorboard=tmp_path / "logs")
    assert 50 < max(row["step"] for row in seen) <= 120  # before any run had ended
    for _ in ("resumed", "stored"):
        seen.clear()
        results = run(regression, out, on_log=seen.append, tensorboard=tmp_path / "logs")
        order = list(regression["arms"])
        assert sorted(seen, key=lambda r: (order.index(r["arm"]), r["seed"])) == metrics(out)
        for arm, tag in itertools.product(order, ("train_loss", "val_loss", "lr")):
            reader = EventAccumulator(str(tmp_path / f"logs/out/{arm}-seed1")).Reload()
            rows = (r for r in seen if (r["arm"], r["seed"]) == (arm, 1) and r[tag] is not None)
            expected = [(row["step"], np.float32(row[tag])) for row in rows]
            assert [(event.step, event.value) for event in reader.Scalars(tag)] == expected

    seen.clear()
    with pytest.raises(ConnectionError, match="offline"):
        run(regression, tmp_path / "other", on_log=failing)
    assert len(seen) == 1
    assert json.loads((tmp_path / "other/results.json").read_text()) == results


def test_a_loss_of_ones_own_is_trained_and_counts_by_what_it_computes(regression, tmp_path):
    def ids(task):
        experiment = load_config(regression | {"task": task})
        return run_ids(experiment, experiment.arrays.facts, experiment.arms["fp32"])

    def huber(outputs, targets):
        return optax.huber_loss(outputs, targets, delta=width[0])

    width, file = [0.1], tmp_path / "losses.py"
    file.write_text("import optax\ndef own(a, b):\n    return optax.huber_loss(a, b, delta=0.1)\n")
    config = regression | {"task": huber, "seeds": 1, "arms": {"fp32": "fp32"}}
    results = run(config, tmp_path / "out")
    initial, batch = linear((6,), 2, nnx.Rngs(0)), load_config(config).arrays.batch(0, 0, 12)
    expected = float(huber(initial(batch["x"]), batch["y"]).mean())
    assert losses_of(tmp_path / "out", results, "fp32", 0)[0] == pytest.approx(expected, rel=1e-5)
    assert ids(huber) == ids(f"{file}:own") != ids("regress")
    width[0] = 0.2
    assert ids(huber) != ids(f"{file}:own")
    with pytest.raises(gf.GfjaxError, match=r"or the loss huber\(\), has changed"):
        gf.runner.report(tmp_path / "out")


def test_each_folder_reopens_with_the_function_that_trained_it(regression, tmp_path):
    def scaled(factor, shape, outputs, rngs):
        return nnx.Sequential(linear(shape, outputs, rngs), lambda x: x * factor)

    def loss(factor, outputs, targets):
        return jax.lax.stop_gradient(called_back(factor, targets)) * outputs

    def called_back(factor, x):
        return jax.pure_callback(lambda x: x * factor, x, x)

    config, x = regression | {"seeds": 1, "arms": {"fp32": "fp32"}}, np.ones((1, 6), np.float32)
    for factor in (1, 2):
        model = {"factory": functools.partial(scaled, factor)}
        with stopped_at(0):
            run(config | {"model": model}, tmp_path / str(factor))
    for factor in (1, 2):
        experiment, _ = stored_experiment(RunStore(tmp_path / str(factor)))
        assert experiment.origin.build(experiment.example, 0).layers[1](x)[0, 0] == factor
    assert experiment.origin.description == "the model from scaled()"
    with jax.default_matmul_precision("highest"), pytest.warns(UserWarning, match="make sure"):
        stored_experiment(RunStore(tmp_path / "1"))
    losses = (load_config(config | {"task": functools.partial(loss, k)}) for k in (1, 2))
    assert len({experiment.architecture(2).identity(12) for experiment in losses}) == 2


def test_our_model_counts_a_loss_of_ones_own_too(regression):
    def ids(task):
        experiment = load_config(regression | {"task": task, "model": {"layers": 1}})
        arm = experiment.arms["fp32"]
        return experiment.architecture(2), *run_ids(experiment, experiment.arrays.facts, arm)

    first, again, other = map(
        ids, (optax.l2_loss, lambda a, b: optax.l2_loss(a, b), optax.log_cosh)
    )
    assert first == again and not set(first) & set(other)


class Convolutional(nnx.Module):
    def __init__(self, outputs, rngs):
        self.conv = nnx.Conv(1, 4, (2, 2), padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x[..., None]))).mean((1, 2))))


class ToldByItsCaller(Convolutional):
    def __call__(self, x, train=False, *, rngs=None):
        x = self.norm(self.conv(x[..., None]), use_running_average=not train)
        return self.head(self.drop(nnx.relu(x).mean((1, 2)), deterministic=not train, rngs=rngs))


@pytest.mark.parametrize("kind", [Convolutional, ToldByItsCaller])
def test_batch_norm_and_dropout_train_resume_and_are_evaluated_as_in_flax(tmp_path, kind):
    np.savez(tmp_path / "set.npz", x=3 + normal(0, 50, 3, 3), y=np.arange(50) % 2)
    config = {
        "task": "classify",
        "data": {"path": tmp_path / "set.npz"},
        "model": {"factory": kind},
        "train": {"steps": 6, "lr": 1e-9, "checkpoint_every": 2, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"fp32": "fp32"},
    }
    with stopped_at(3):
        run(config, tmp_path / "out")
    assert list(tmp_path.glob("out/runs/*/checkpoints/2"))
    results, arrays = run(config, tmp_path / "out"), load_config(config).arrays

    @nnx.jit
    def loss(model, batch, rngs=None):
        is_told = kind is ToldByItsCaller and rngs is not None
        logits = model(batch[0], True, rngs=rngs) if is_told else model(batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    # The weights hardly move at this rate, so only the statistics and the random streams do.
    model = kind(2, rngs := nnx.Rngs(0))
    streams, batches = rngs.fork(), (arrays.batch(0, i, 12) for i in range(6))
    expected = [float(loss(model, (batch["x"], batch["y"]), streams)) for batch in batches]
    assert losses_of(tmp_path / "out", results, "fp32", 0) == pytest.approx(expected, rel=1e-5)
    model.eval()
    held_out = float(loss(model, (arrays.held_out["x"], arrays.held_out["y"])))
    assert results["arms"]["fp32"]["val_loss"] == pytest.approx([held_out], rel=1e-5)
    loaded = gf.runner.load_model(tmp_path / "out")
    assert nnx.state(loaded).keys() == nnx.state(model).keys()
    mean = loaded.norm.mean[...]
    assert np.abs(mean).max() > 0.5 and np.allclose(mean, model.norm.mean[...], rtol=1e-5)
