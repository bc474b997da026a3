"""`seeds: auto` and `tune`. Most tests give each run a made-up loss in place of training it."""

import csv
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest

import gfjax as gf
from gfjax.data.corpus import load_corpus
from gfjax.results.runs import Outcome
from gfjax.runner.model.experiment import load_config
from gfjax.runner.training.loop import TrainingRun
from tests.runner.test_run import BASE
from tests.support import steps_taken, stopped_at

# By an arm's `train.clip`: its mean difference from the baseline, the deviation, and its best lr.
EFFECTS = {1: (0, 0, 3e-3), 2: (0, 0.004, 1e-3), 3: (0.5, 0.01, 3e-3), 4: (0.01, 0.02, 1e-2)}
BREAKS, LATE = 5, 6
CLIPS = {"base": 1, "same": 2, "bad": 3, "border": 4, "breaks": BREAKS, "late": LATE}
RATES = [3e-3, 1e-3, 1.0, 1e-2]  # every arm diverges at 1
AUTO = {"seeds": "auto", "max_seeds": 12}


def arms(*names):
    return {name: {"policy": "fp32", "train": {"clip": CLIPS[name]}} for name in names}


def made_up_loss(clip, lr, seed):
    if clip == BREAKS or lr == 1 or (clip == LATE and seed == 4):
        return None
    mean, deviation, best = EFFECTS.get(clip, EFFECTS[4])
    mistuned = 0 if lr == BASE["train"]["lr"] else math.log(lr / best) ** 2
    noise = deviation * np.random.default_rng([int(clip), seed]).standard_normal()
    return 2 + seed % 7 / 10 + mean + noise + mistuned


@pytest.fixture
def trained():
    """Fills with each run's clip, lr and seed."""
    runs = []

    def train(self, initial):
        own = self.arm.train
        runs.append((own.clip, own.lr, self.seed))
        loss = made_up_loss(own.clip, own.lr, self.seed)
        return Outcome(
            status="ok" if loss else "diverged",
            diverged_at=None if loss else 3,
            diverged_in=None,
            val_loss=loss,
            train_losses=[3.0] * (own.steps if loss else 2),
            val_losses=[(own.steps, loss)] if loss else [],
        )
        yield

    def no_probes(experiment, *_):
        return {name: [] for name in experiment.arms}

    with (
        mock.patch.object(TrainingRun, "train", train),
        mock.patch("gfjax.runner.commands.report._probe_all", no_probes),
        mock.patch("gfjax.reports.html.page.Page.html", lambda _: ""),
    ):
        yield runs


def run(folder, config, **options):
    return gf.runner.run(BASE | config, folder, **{"progress": False} | options)


def counts(results):
    return {name: len(arm["val_loss"]) for name, arm in results["arms"].items()}


def test_seeds_go_to_open_arms_alone_and_the_table_has_the_sequential_intervals(
    tmp_path, trained, capsys
):
    rows = []
    results = run(tmp_path, AUTO | {"arms": arms(*CLIPS)}, on_log=rows.append, progress=True)
    found, base = results["arms"], results["arms"]["base"]["val_loss"]

    def interval(name, n):
        return gf.analysis.paired(base[:n], found[name]["val_loss"][:n], 0.01, 12, 5)

    n = counts(results)["same"]
    assert [interval("same", i).verdict == "equivalent" for i in (n - 1, n)] == [False, True]
    assert found["same"]["delta"]["high"] == interval("same", n).high
    assert counts(results) == {
        "base": 12,
        "same": n,
        "bad": 3,
        "border": 12,
        "breaks": 1,
        "late": 5,
    }
    assert len(trained) == sum(counts(results).values())
    verdicts = [found[name]["verdict"] for name in ("same", "bad", "breaks", "late")]
    assert verdicts == ["equivalent", "worse", "diverged", "diverged"]
    assert [name for name, arm in found.items() if arm["open"]] == ["border"]
    assert "Still open, at 12 of up to 12 seeds: border\n" in capsys.readouterr().err
    with (tmp_path / "metrics.csv").open() as file:
        stored = [(row["arm"], int(row["seed"]), int(row["step"])) for row in csv.DictReader(file)]
    assert sorted(stored) == sorted((row["arm"], row["seed"], row["step"]) for row in rows)
    assert len(gf.runner.table(tmp_path)) == len(trained)
    with pytest.raises(gf.GfjaxError, match=r"no seed 3 of bad; choose from \[0, 1, 2\]"):
        gf.runner.load_model(tmp_path, "bad", seed=3)

    assert gf.runner.report(tmp_path, progress=False) == results
    other = gf.runner.report(tmp_path, baseline="bad", margin=2, progress=False)
    assert counts(other) == counts(results)
    expected = gf.analysis.paired(found["bad"]["val_loss"], base[:3], 2, 12, 5)
    assert (*other["arms"]["base"]["delta"].values(), "equivalent") == expected


@pytest.mark.parametrize("tune", [{}, {"tune": {"train.lr": RATES}}])
def test_the_table_is_the_same_however_the_work_was_divided(tmp_path, trained, tune):
    config = AUTO | tune | {"arms": arms("base", "same", "bad", "breaks")}
    whole, count = run(tmp_path / "whole", config), len(trained)
    first = run(tmp_path / "shards", config, shard="1/2")
    assert [arm["status"] for arm in first["arms"].values()] == 2 * ["ok", "incomplete"]
    assert run(tmp_path / "shards", config, shard="0/2") == whole
    assert len(trained) == 2 * count

    run(tmp_path / "fixed", config, overrides=["seeds=12"])
    trained.clear()
    assert run(tmp_path / "fixed", config) == whole and not trained
    shutil.rmtree(tmp_path / "fixed/runs" / whole["arms"]["same"]["runs"][1])
    assert gf.runner.report(tmp_path / "fixed", progress=False)["arms"]["same"]["verdict"] is None
    assert run(tmp_path / "fixed", config) == whole and len(trained) == 1


def test_batched_seeds_fill_their_lanes_and_the_table_stops_where_it_would(tmp_path, trained):
    config, rows = AUTO | {"arms": arms("base", "bad"), "first_seed": 100}, []
    results = run(tmp_path, config, overrides=["train.vmap_seeds=4"], on_log=rows.append)
    assert {seed for *_, seed in trained} == {100, 101, 102, 103}
    assert results["seeds"] == sorted({row["seed"] for row in rows}) == [100, 101, 102]


def test_each_arm_gets_its_own_best_value_on_other_seeds(tmp_path, trained):
    given = arms("base", "same", "breaks") | {"own": {"policy": "fp32", "train": {"lr": 2e-3}}}
    results = run(tmp_path, {"arms": given}, overrides=[f"tune.train.lr={RATES}"])
    found = results["arms"]
    tuned = [arm["tuned"] for arm in found.values()]
    assert tuned == [{"train.lr": 3e-3}, {"train.lr": 1e-3}, None, None]
    assert [arm["tuned_at_edge"] for arm in found.values()] == [[], ["train.lr"], [], []]
    assert [trial["loss"] is None for trial in found["base"]["tuning"]] == [0, 0, 1, 0]
    assert (found["breaks"]["status"], found["breaks"]["verdict"]) == ("diverged", "diverged")
    compared = {(clip, lr) for clip, lr, seed in trained if seed in results["seeds"]}
    assert compared == {(1, 3e-3), (2, 1e-3), (1, 2e-3)}
    train = results["config"]["arms"]["same"]["train"]
    assert (train["lr"], train["min_lr"]) == (1e-3, 1e-4)
    assert gf.runner.report(tmp_path, progress=False) == results

    trained.clear()
    config = {"arms": arms("same"), "tune": {"train.lr": [0.5]}}
    by_hand = run(tmp_path, config, overrides=["train.lr=1e-3"])
    assert by_hand["arms"]["same"]["runs"] == found["same"]["runs"] and not trained


@pytest.mark.parametrize("tune", [{}, {"tune": {"train.lr": RATES}}])
def test_a_baseline_that_diverges_ends_the_experiment(tmp_path, trained, tune):
    results = run(tmp_path, AUTO | tune | {"arms": arms("breaks", "same")})
    arm = results["arms"]["same"]
    assert (results["seeds"], arm["verdict"], arm["open"]) == ([0], None, False)


def test_several_keys_give_their_product_without_the_options_that_an_optimizer_lacks():
    tune = {"train.optimizer": ["adamw", "sgd"], "train.beta2": [0.9, 0.99], "train.steps": [40]}
    config = load_config(BASE | {"tune": tune, "arms": {"a": "fp32"}}).as_data()
    trains = [arm.train for _, arm in load_config(json.loads(json.dumps(config))).candidates["a"]]
    found = [(train.optimizer, train.beta2, train.warmup) for train in trains]
    assert found == [("adamw", 0.9, 2), ("adamw", 0.99, 2), ("sgd", None, 2)]


@pytest.mark.parametrize("kind", ["text", "arrays", "own split", "table"])
def test_tuning_neither_scores_nor_trains_on_what_the_comparison_holds_out(tmp_path, kind):
    """Every token or example is its own number."""
    x = np.arange(300.0)
    np.save(tmp_path / "text.npy", np.arange(300, dtype=np.uint16))
    np.savez(tmp_path / "arrays.npz", x=x, y=x)
    np.savez(tmp_path / "own split.npz", x=x[:270], y=x[:270], x_val=x[270:], y_val=x[270:])
    (tmp_path / "table.csv").write_text("x,y\n" + "".join(f"{i},{i}\n" for i in range(300)))
    data = {"path": next(tmp_path.glob(f"{kind}.*"))} | ({"target": "y"} if kind == "table" else {})
    task = "language" if kind == "text" else "regress"
    experiment = load_config({"task": task, "data": data, "arms": {"a": "fp32"}})
    whole = experiment.arrays or load_corpus(experiment.data, 4)
    tuning = whole.for_tuning()
    compared, scored, learned = (
        set(np.ravel(each if kind == "text" else each["x"]).tolist())
        for each in (whole.held_out, tuning.held_out, tuning.batch(0, 0, 5000))
    )
    assert not (compared & scored or compared & learned or scored & learned)
    assert len(scored) == len(compared) and len(learned) == 240


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": "auto", "max_seeds": 2}, "max_seeds .* from 3"),
        ({"seeds": "auto", "max_seeds": 4.5}, "max_seeds"),
        ({"max_seeds": 8}, "limit of `seeds: auto`"),
        ({"seeds": [1, 2], "first_seed": 3}, "beside a list"),
        ({"first_seed": -1}, "first_seed"),
        ({"tune": {}}, "tune: expected"),
        ({"tune": None}, "tune: expected"),
        ({"tune": {"train.lr": []}}, "needs a list"),
        ({"tune": {"train.lr": 0.1}}, "needs a list"),
        ({"tune": {"train.rl": [1]}}, "unknown key 'train.rl'"),
        ({"tune": {"model.width": [8]}}, "Only `train` is tuned"),
        ({"tune": {"train.lr": [0.1, 0.1]}}, "twice"),
        ({"tune": {"train.lr": [0.1, -1]}}, "`tune`: train.lr: got -1"),
        ({"tune": {"train.lr": [0.1, 1e-4]}, "train": {"min_lr": 1e-3}}, "min_lr"),
        ({"tune": {"train.log_every": [1, 2]}}, "does not change"),
        ({"tune": {"train.momentum": [0.5]}}, "no arm would try train.momentum"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(gf.GfjaxError, match=message):
        run(tmp_path / "out", {"arms": {"a": "fp32"}} | change)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_real_runs_are_tuned_and_decided_and_resume_after_a_stop(tmp_path):
    config = AUTO | {"arms": {"fp32": "fp32", "gf16": "gf16", "e2m1": "e2m1"}, "margin": 0.05}
    config["tune"] = {"train.lr": [1e-5, 5e-3]}
    whole = run(tmp_path / "whole", config)
    assert [arm["verdict"] for arm in whole["arms"].values()][1:] == ["equivalent", "worse"]
    assert whole["arms"]["gf16"]["tuned"] == {"train.lr": 5e-3}
    with stopped_at(45):
        run(tmp_path / "stopped", config)
    assert gf.runner.report(tmp_path / "stopped", progress=False)["arms"]["gf16"]["tuned"] is None
    with steps_taken() as taken:
        assert run(tmp_path / "stopped", config) == whole
    assert [step for seed, step in taken if seed == 1_000_000].count(0) < 6
    assert gf.runner.load_model(tmp_path / "stopped", "gf16", seed=2).head.kernel.shape[0] == 24
