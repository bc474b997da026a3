"""Stored state, loss scaling, delayed scaling and SGD, through whole experiments."""

import jax
import numpy as np
import pytest

import gfjax as gf
from gfjax.files import bundled
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import RunStore, training_of
from tests.support import FIXED_TEXT, on_grid, steps_taken, stopped_at

BASE = {
    "data": {"path": FIXED_TEXT, "eval_tokens": 200},
    "model": {"layers": 1, "width": 16, "heads": 2, "context": 8},
    "train": {"steps": 30, "batch": 4, "lr": 5e-3, "checkpoint_every": 10, "telemetry_every": 0},
    "seeds": 1,
}
STATEFUL = {
    "policy": [
        "fp16-amp",
        {"layers": "*.mlp.up", "matmul": {"format": "e4m3", "scale": "delayed"}},
        {"layers": "head", "storage": {"format": "bf16", "rounding": "stochastic", "kahan": True}},
    ],
    "train": {"optimizer": "sgd", "lr": 0.2},
}
ARMS = {"fp32": "fp32", "fp16": {"storage": "fp16"}, "gf16": {"storage": "gf16"}, "all": STATEFUL}


def run(folder, arms):
    return gf.runner.run(BASE | {"arms": arms}, out=folder, progress=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    return folder, run(folder, ARMS)


def test_stored_weights_lie_on_the_grid_and_the_probe_sees_them_rounded(finished):
    folder, results = finished
    shapes = load_config(BASE | {"arms": ARMS}).architecture(results["data"]["vocab"]).shapes
    arm = results["arms"]["gf16"]
    weights = RunStore(folder).checkpoints(arm["runs"][0]).weights(shapes)
    assert all(on_grid(x, "gf16") for x in jax.tree.leaves(weights))
    assert 0 < results["arms"]["fp16"]["kl"] < arm["kl"] < 1e-5
    assert arm["bits"] == 32


def test_the_underflow_of_adams_second_moment_is_in_the_results_and_on_the_page(finished):
    folder, results = finished
    shares = [results["arms"][name]["underflow"][0]["nu"] for name in ("fp16", "gf16")]
    assert shares[0] > 0.01 and shares[1] < shares[0] / 4
    remark = f"fp16: {shares[0]:.1%} of Adam's second moment underflowed"
    assert any(each.startswith(remark) for each in results["remarks"])
    assert "second moment underflowed" in (folder / "report.html").read_text(encoding="utf-8")


def test_sgd_trains_and_skipped_steps_are_counted(finished):
    arm = finished[1]["arms"]["all"]
    assert arm["val_loss"][0] < 3.6
    assert arm["loss_scale"] == [2.0 ** (16 - arm["skipped_steps"][0])]
    assert list(arm["underflow"][0]) == ["trace"]
    assert arm["gradient_sqnr_db"] > 15


def test_a_static_scale_that_always_overflows_skips_every_step(tmp_path):
    arm = {"policy": STATEFUL["policy"], "train": STATEFUL["train"] | {"loss_scale": 1e30}}
    results = run(tmp_path, {"big": arm})
    assert results["arms"]["big"]["skipped_steps"] == [30]
    assert results["arms"]["big"]["val_loss"][0] > np.log(results["data"]["vocab"]) - 0.1
    assert "skipped 30 steps" in results["remarks"][0]


def test_histories_scales_and_remainders_survive_a_stop(finished, tmp_path):
    with stopped_at(20):
        run(tmp_path, {"all": STATEFUL})
    resumed, unbroken = run(tmp_path, {"all": STATEFUL})["arms"]["all"], finished[1]["arms"]["all"]
    keys = ("val_loss", "skipped_steps", "loss_scale", "stalled", "runs")
    assert [resumed[key] for key in keys] == [unbroken[key] for key in keys]


def test_the_bundled_config_has_every_recipe_and_role_and_reads_back_as_itself():
    experiment = load_config("recipes")
    assert set(bundled("recipes")) < set(experiment.arms)
    plans = [arm.plan for arm in experiment.arms.values()]
    used = {role for plan in plans for row in plan.layers.values() for role in row[0].roles}
    assert used == set(gf.policy.ROLES)
    again = load_config(experiment.as_data())
    assert [arm.plan.layers for arm in again.arms.values()] == [plan.layers for plan in plans]
    assert again.arms["fp16-amp"].train.loss_scale == "dynamic"
    middle = experiment.arms["nvfp4-training"].plan.layers["blocks.1.mlp.up"]
    assert [p.weights.format.name for p in middle] == ["e2m1", "bf16"]


def test_a_recipes_training_settings_are_never_dropped_in_silence():
    with pytest.warns(UserWarning, match="also sets loss_scale"):
        gf.Policy("fp16-amp")


# Multiply-adds for each token. Of a linear layer's six operands, forward and back, two are weights.
LINEAR, ATTENTION = 16 * (48 + 16 + 64 + 64 + 50), 2 * 8 * 16
WEIGHTS_ALONE = (LINEAR * (2 * 8.25 + 4 * 32) / 6 + ATTENTION * 32) / (LINEAR + ATTENTION)


@pytest.mark.parametrize(
    ("policy", "bits", "warns"),
    [
        ("mxfp4", 4.25, True),
        ("nvfp4", 4.5, True),
        ({"weights": "mxfp8"}, WEIGHTS_ALONE, False),
        ({"format": "e4m3", "scale": "tensor"}, 8, True),
        ({"format": "e4m3", "scale": "delayed"}, 8, False),
    ],
)
def test_bits_include_scales_and_a_scale_shared_by_positions_is_warned_of(policy, bits, warns):
    experiment = load_config(BASE | {"arms": {"a": policy}})
    arm = experiment.arms["a"]
    assert arm.bits(experiment.architecture(50)) == pytest.approx(bits, rel=1e-12)
    assert bool(arm.plan.warnings()) == warns


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"accumulator": {"format": "mxfp8"}}, r"arms\.a: accumulator: .*no block to scale"),
        ({"accumulator": {"format": "gf16", "chunck": 4}}, "did you mean 'chunk'"),
        ({"matmul": {"format": "e4m3", "scale": {"block": 32, "rule": "ceil"}}}, "e8m0"),
        ({"storage": {"format": "e4m3", "scale": "delayed"}}, "for a matmul's operands"),
        ({"gradients": {"format": "nvfp4", "hadamard": 16}}, "both its operands"),
        ({"policy": "fp32", "train": {"momentum": 0.9}}, "no meaning for adamw"),
        ({"policy": "fp16", "train": {"loss_scale": "auto"}}, "'dynamic' or a positive number"),
        ("fp8-delay", "did you mean 'fp8-delayed'"),
    ],
)
def test_an_arm_with_no_meaning_is_refused_before_any_training(arm, message):
    with pytest.raises(gf.GfjaxError, match=message):
        load_config({"arms": {"a": arm}})


def test_a_run_warns_before_it_trains_and_its_report_keeps_the_warning(tmp_path):
    config = BASE | {"seeds": 1, "arms": {"idle": {"layers": "embed", "matmul": "e4m3"}}}
    told = "`matmul` rounds nothing in embed"
    with steps_taken() as taken, pytest.raises(gf.PolicyWarning, match=f"idle: {told}"):
        gf.runner.run(config, tmp_path, progress=False)
    assert not taken
    with pytest.warns(gf.PolicyWarning):
        gf.runner.run(config, tmp_path, progress=False)
    results = gf.runner.report(tmp_path, progress=False)
    assert told in results["arms"]["idle"]["warnings"][0]
    assert told in (tmp_path / "report.html").read_text("utf-8")
    model = gf.runner.load_model(tmp_path)
    assert results["arms"]["idle"]["weight_bytes"] == sum(x.nbytes for x in jax.tree.leaves(model))


@pytest.mark.slow
def test_the_new_settings_train_and_change_a_runs_id_only_where_they_change_the_run(tmp_path):
    blocks = {"weights": "mxfp4"}
    arms = {
        "plain": blocks,
        "same": blocks | {"backward": "afresh", "residual": "fp32", "cache": "fp32"},
        "reuse": blocks | {"backward": "reuse"},
        "exempt": blocks | {"input_grad": "fp32"},
        "cache": blocks | {"cache": "int4"},
        "field": blocks | {"optimizer": {"mu": "e4m3"}},
    }
    experiment = load_config(BASE | {"arms": arms})
    facts = [str(training_of(arm)) for arm in experiment.arms.values()]
    assert facts[0] == facts[1] and len(set(facts)) == 5
    late = {"time": [0.5, 1], "layers": "*.attn"} | arms["reuse"] | arms["cache"]
    config = BASE | {"seeds": 1, "arms": {"all": [arms["exempt"], arms["field"], late]}}
    (arm,) = gf.runner.run(config, tmp_path, progress=False)["arms"].values()
    assert arm["status"] == "ok" and arm["underflow"][0]["mu"] > 0 == arm["underflow"][0]["nu"]
    with pytest.raises(gf.GfjaxError, match="no field 'v'; it has mu, nu"):
        load_config(BASE | {"arms": {"a": {"optimizer": {"v": "bf16"}}}})


def test_a_users_own_format_beats_a_later_recipe_of_its_name():
    config = BASE | {"formats": {"fp8-blockwise": "e5m2"}, "arms": {"a": "fp8-blockwise"}}
    with pytest.warns(gf.PolicyWarning, match="fp8-blockwise"):
        assert str(load_config(config).arms["a"].plan.layers["head"][0]) == "e5m2"


@pytest.mark.parametrize(
    "policy", ["e2m1", {"gradients": {"format": "e4m3", "overflow": "saturate"}}]
)
def test_a_dynamic_loss_scale_is_refused_where_gradients_could_never_overflow(tmp_path, policy):
    arm = {"policy": policy, "train": {"loss_scale": "dynamic"}}
    with pytest.raises(gf.GfjaxError, match=r"arms\.a: gradients saturate in"):
        gf.runner.run(BASE | {"arms": {"a": arm}}, tmp_path)
