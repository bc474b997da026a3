"""Whole experiments, on a model small enough to compile quickly."""

import csv
import html.parser
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.cli import experiments as cli
from gfjax.data.corpus import load_corpus
from gfjax.reports.html.heat_maps import loss_cell
from gfjax.results.runs import TrainedArm
from gfjax.runner.model.experiment import load_config
from gfjax.runner.training.step import evaluate_batch, train_step
from tests.support import FIXED_TEXT, compilations, real_figures, steps_taken, stopped_at

ODD_NAME = '_<script>"$x$", ../[red]'
BASE = {
    "data": {"path": FIXED_TEXT, "eval_tokens": 400},
    "model": {"layers": 1, "width": 24, "heads": 2, "context": 12},
    "train": {"steps": 60, "batch": 8, "lr": 5e-3, "checkpoint_every": 20, "telemetry_every": 0},
    "seeds": 3,
}
ARMS = {
    "fp32": "fp32",
    "gf16": "gf16",
    "bf16": "bf16",
    "e2m1": "e2m1",
    ODD_NAME: {"policy": {"matmul": "dlfloat16", "weights": "e4m3"}, "train": {"lr": 1e-3}},
    "switch": ["gf16", {"layers": "blocks.*.mlp", "time": [0.5, 1], "matmul": "e5m2"}],
    "breaks": ["gf16", {"time": [0.5, 1], "compute": {"exp_bits": 2, "man_bits": 5, "bias": 9}}],
}


def run(folder, arms, **changes):
    return gf.runner.run(BASE | {"arms": arms} | changes, out=folder, progress=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for program in (train_step, evaluate_batch):
        program.clear_cache()  # another test may have compiled this model
    with compilations() as compiled, real_figures():
        results = run(folder, ARMS)
    return folder, results, compiled


@pytest.fixture
def results(finished):
    return finished[1]


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_one_compiled_step_serves_every_arm_seed_switch_and_probe(finished):
    assert sum("train_step" in name for name in finished[2]) == 1
    assert sum("evaluate_batch" in name for name in finished[2]) == 1


def test_the_fp32_arm_is_a_plain_flax_and_optax_training_loop(results):
    experiment = load_config(BASE | {"arms": ARMS})
    corpus, train = load_corpus(experiment.data, 12), experiment.arms["fp32"].train
    model = gf.models.Transformer(vocab=corpus.facts["vocab"], **BASE["model"], rngs=nnx.Rngs(1))
    rates = jax.numpy.array([train.learning_rate(i) for i in range(60)])
    adamw = optax.adamw(
        lambda i: rates[i],
        b2=0.99,
        weight_decay=0.1,
        mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
    )
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1.0), adamw), wrt=nnx.Param
    )

    def loss(model, batch):
        logits = model(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    step = nnx.jit(lambda model, opt, batch: opt.update(model, nnx.grad(loss)(model, batch)))
    with jax.numpy_dtype_promotion("standard"):
        for i in range(60):
            step(model, optimizer, corpus.batch(1, i, 8))
    expected = float(nnx.jit(loss)(model, corpus.held_out))
    assert results["arms"]["fp32"]["val_loss"][1] == pytest.approx(expected, abs=2e-5)
    assert expected < 3.3


def test_e2m1_is_plainly_worse_and_the_probes_order_the_formats(results):
    arms = results["arms"]
    assert arms["e2m1"]["verdict"] == "worse"
    assert arms["e2m1"]["delta"]["low"] > 0.5
    assert (
        0 == arms["fp32"]["kl"] < arms["gf16"]["kl"] < arms["bf16"]["kl"] / 4 < arms["e2m1"]["kl"]
    )
    # Two more mantissa bits are 12 dB.
    assert 8 < arms["gf16"]["gradient_sqnr_db"] - arms["bf16"]["gradient_sqnr_db"] < 16
    assert "e2m1 is worse than fp32" in results["finding"]


def test_a_diverged_arm_is_a_result_and_the_rest_finish(results):
    arm = results["arms"]["breaks"]
    assert (arm["status"], arm["verdict"]) == ("diverged", "diverged")
    assert (arm["val_loss"], arm["diverged_at"]) == ([None] * 3, [31] * 3)
    assert arm["diverged_in"] == [{"layer": "embed", "role": "outputs"}] * 3
    assert "first at step 31, beginning in the outputs of embed" in results["finding"]
    assert arm["delta"] == {"mean": None, "low": None, "high": None}
    assert [a["status"] for a in results["arms"].values()].count("ok") == len(ARMS) - 1


def test_bits_is_the_mean_operand_width_over_the_runs_multiply_adds(results):
    mlp, attention = 8 * 24 * 24, 2 * 12 * 24
    total = mlp + attention + 4 * 24 * 24 + 24 * results["data"]["vocab"]
    assert [results["arms"][name]["bits"] for name in ("fp32", "gf16", "e2m1")] == [32, 16, 4]
    assert results["arms"]["switch"]["bits"] == pytest.approx(16 - 8 * mlp / total / 2)
    assert results["arms"][ODD_NAME]["bits"] == pytest.approx(16 - 8 / 3 * (1 - attention / total))


def test_the_files_hold_the_results_and_what_produced_them(finished):
    folder, results, _ = finished
    text = (folder / "results.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail) == results
    assert (results["schema"], results["baseline"], results["seeds"]) == (1, "fp32", [0, 1, 2])
    record = json.loads(
        (folder / "runs" / results["arms"]["gf16"]["runs"][2] / "run.json").read_text()
    )
    assert (record["versions"]["jax"], record["device"]["platform"]) == (
        jax.__version__,
        jax.default_backend(),
    )
    assert (record["config"]["seeds"], len(record["data"]["sha256"])) == ([2], 64)
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["arm"] for row in rows} == set(ARMS)
    last = [float(row["val_loss"]) for row in rows if (row["arm"], row["step"]) == ("gf16", "60")]
    assert last == results["arms"]["gf16"]["val_loss"]


@pytest.mark.slow
@real_figures()
def test_telemetry_is_sampled_during_training_and_changes_no_bit(results, tmp_path):
    arms = {name: ARMS[name] for name in ("fp32", "e2m1", "breaks")}
    watched = run(tmp_path, arms, train=BASE["train"] | {"telemetry_every": None})
    assert watched["arms"] == {name: results["arms"][name] for name in arms}
    samples = tmp_path / "runs" / results["arms"]["e2m1"]["runs"][0] / "telemetry"
    assert sorted(path.name for path in samples.iterdir()) == ["31.json", "61.json"]
    facts = json.loads((samples / "31.json").read_text())["layers"]["head"]["weights"]
    assert facts["underflow"] == facts["count"] == 24 * results["data"]["vocab"]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<svg") == 5 + len(arms)


def test_a_switch_in_time_takes_effect_at_its_step(finished):
    folder, results, _ = finished
    plain, switched = (
        json.loads((folder / "runs" / results["arms"][name]["runs"][0] / "run.json").read_text())[
            "train_losses"
        ]
        for name in ("gf16", "switch")
    )
    assert np.flatnonzero(np.not_equal(plain, switched))[0] == 30


def test_the_page_is_self_contained_opens_with_the_finding_and_keeps_names_as_text(finished):
    folder, results, _ = finished
    tags, texts = [], []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert all(
                value.startswith(("#", "data:"))
                for key, value in attributes
                if key.endswith(("href", "src"))
            )

        def handle_data(self, data):
            texts.append((tags[-1] if tags else None, data))

    Reader().feed((folder / "report.html").read_text(encoding="utf-8"))
    assert tags[tags.index("body") + 1] == "h1"
    assert ("h1", results["finding"]) in texts
    assert (tags.count("svg"), tags.count("script"), tags.count("link")) == (5, 0, 0)
    assert texts.count(("text", ODD_NAME)) == 5  # once in each figure
    assert ("th", ODD_NAME) in texts


@pytest.mark.slow
@pytest.mark.sample
def test_adding_an_arm_changes_no_bit_of_the_others(results, tmp_path):
    fewer = run(tmp_path, {"fp32": "fp32", "switch": ARMS["switch"]})
    assert fewer["arms"] == {name: results["arms"][name] for name in ("fp32", "switch")}


def test_only_what_is_new_is_trained(copy, results):
    with steps_taken() as taken:
        assert run(copy, ARMS) == results
        assert not taken
        more = run(copy, {"fp32": "fp32", "renamed": "GF16"}, seeds=4)
    assert sorted(taken) == sorted(2 * [(3, step) for step in range(60)])
    assert more["arms"]["renamed"]["val_loss"][:3] == results["arms"]["gf16"]["val_loss"]


def test_a_run_stopped_and_resumed_has_the_bits_of_one_never_stopped(tmp_path):
    arms = {"noisy": {"gradients": {"format": "e5m2", "rounding": "stochastic"}}}
    unbroken = run(tmp_path / "a", arms, seeds=1, train=BASE["train"] | {"checkpoint_every": 7})
    with stopped_at(45):
        run(tmp_path / "b", arms, seeds=1)
    partial = gf.runner.report(tmp_path / "b", progress=False)["arms"]["noisy"]
    assert (partial["status"], partial["val_loss"]) == ("incomplete", [None])
    with steps_taken() as taken:
        assert run(tmp_path / "b", arms, seeds=1)["arms"] == unbroken["arms"]
    assert taken == [(0, step) for step in range(40, 60)]
    assert (tmp_path / "a/metrics.csv").read_text() == (tmp_path / "b/metrics.csv").read_text()
    assert (unbroken["arms"]["noisy"]["verdict"], unbroken["arms"]["noisy"]["delta"]["low"]) == (
        None,
        None,
    )


@real_figures()
def test_report_rebuilds_the_same_files_and_takes_another_baseline(copy, results):
    before = {
        name: (copy / name).read_bytes() for name in ("results.json", "metrics.csv", "report.html")
    }
    for name in before:
        (copy / name).unlink()
    assert gf.runner.report(copy, progress=False) == results
    assert before == {name: (copy / name).read_bytes() for name in before}
    other = gf.runner.report(copy, baseline="e2m1", progress=False)
    assert other["arms"]["fp32"]["delta"]["mean"] == -results["arms"]["e2m1"]["delta"]["mean"]
    assert other["arms"]["fp32"]["verdict"] == "better"
    assert other["arms"]["gf16"]["kl"] != results["arms"]["gf16"]["kl"]
    broken = gf.runner.report(copy, baseline="breaks", progress=False)
    assert (broken["arms"]["fp32"]["verdict"], broken["arms"]["fp32"]["kl"]) == (None, None)
    assert "no arm can be compared" in broken["finding"]
    with pytest.raises(ValueError, match="did you mean 'gf16'"):
        gf.runner.report(copy, baseline="gf61")


def test_one_diverged_seed_is_never_averaged_away(copy, results):
    path = copy / "runs" / results["arms"]["gf16"]["runs"][1] / "run.json"
    failure = {"status": "diverged", "diverged_at": 60, "val_loss": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | failure))
    arm = gf.runner.report(copy, progress=False)["arms"]["gf16"]
    assert (arm["verdict"], arm["delta"]["mean"], arm["val_loss"].count(None)) == (
        "diverged",
        None,
        1,
    )


def test_arms_that_end_alike_are_said_to(copy):
    assert "b is equivalent to a" in run(copy, {"a": "gf16", "b": "e6m9"})["finding"]


def rewrite_losses(folder, results, arm, gaps):
    pairs = zip(results["arms"][arm]["runs"], results["arms"]["fp32"]["val_loss"], strict=True)
    for (name, loss), gap in zip(pairs, gaps, strict=True):
        path = folder / "runs" / name / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"val_loss": loss + gap}))


def exported(folder, name="export/results.csv"):
    with (folder / name).open(newline="", encoding="utf-8") as file:
        return {row["arm"]: row for row in csv.DictReader(file)}


def test_an_interval_that_holds_zero_and_passes_the_margin_is_inconclusive(copy, results, capsys):
    rewrite_losses(copy, results, "gf16", [0.001, -0.001, 0])
    rewrite_losses(copy, results, "bf16", [1, 2, 6990])
    arms = {"fp32": "fp32", "a": "gf16", "b": {"for": {"f": ["bf16"]}, "policy": "$f"}}
    found = gf.runner.run(BASE | {"arms": arms}, copy, export="csv,tex", progress=False)
    near, far = found["arms"]["a"], found["arms"]["b(f=bf16)"]
    assert [row["verdict"] for row in exported(copy).values()][1:] == [
        "equivalent",
        "inconclusive",
    ]
    assert (near["verdict"], far["verdict"]) == ("equivalent", "inconclusive")
    assert (near["equivalent"], far["equivalent"], found["margin"]) == (True, False, 0.01)
    assert "a is equivalent" in found["finding"] and "bf16) is inconclusive" in found["finding"]
    assert "& inconclusive &" in (copy / "export/results.tex").read_text("utf-8")
    assert ">inconclusive<" in (copy / "report.html").read_text("utf-8")
    assert loss_cell(TrainedArm(**far)).text == "+2.3e+03?"
    assert "margin" not in found["config"]

    with steps_taken() as taken:
        wide = run(copy, arms, margin=1e5)
    assert not taken and wide["arms"]["b(f=bf16)"] == far | {
        "verdict": "equivalent",
        "equivalent": True,
        "open": False,
    }
    assert gf.runner.report(copy, progress=False) == wide
    cli.report(copy, margin=1e-4)
    assert " equivalent" not in capsys.readouterr().out
    with pytest.raises(gf.GfjaxError, match="`margin=` must be a positive number"):
        gf.runner.run(BASE | {"arms": arms}, copy, margin=-1)


def test_exports_follow_the_results_and_hold_no_formulas(copy):
    gf.runner.run(BASE | {"arms": {"a": "fp32", "b": "gf16"}}, copy, export="csv", progress=False)
    assert (copy / "export/seeds.csv").exists()
    names = ["=SUM(A1:A9)", "+ kahan", "-x", "@a"]
    run(copy, dict.fromkeys([*names, "-1"], "fp32"), seeds=1)
    expected = [*(f"'{name}" for name in names), "-1"]
    assert list(exported(copy)) == list(exported(copy, "metrics.csv")) == expected
    assert not (copy / "export/seeds.csv").exists()


def test_a_run_that_was_validated_often_enough_is_reused_and_else_the_user_is_told(copy, capsys):
    def again(folder=copy, **train):
        config = BASE | {"arms": {"fp32": "fp32"}, "seeds": 1, "train": BASE["train"] | train}
        with steps_taken() as taken:
            gf.runner.run(config, folder)
        return len(taken), capsys.readouterr().err, (folder / "metrics.csv").read_text()

    steps, _, metrics = again(eval_every=30)
    assert (steps, metrics) == (0, again(copy / "fresh", eval_every=30)[2])
    steps, said, _ = again(eval_every=99, telemetry_every=30)
    assert steps == 0 and "fp32 have no telemetry" in said
    steps, said, _ = again(eval_every=20)
    assert steps == 60 and "fp32 again: train.eval_every was 99 and is 20; no finished" in said
    assert "again: train.clip was 1.0 and is 2.0." in again(eval_every=20, clip=2)[1]


def test_files_that_are_not_ours_or_are_newer_are_left_alone(tmp_path, copy):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(ValueError, match="was not written by gfjax"):
        run(tmp_path, ARMS)
    assert (tmp_path / "results.json").read_text() == "mine"
    (copy / "experiment.json").write_text('{"schema": 2}')
    with pytest.raises(ValueError, match="upgrade gfjax"):
        run(copy, ARMS)
