"""Meshes, processes, batched seeds and shards."""

import json
import os
import socket
import subprocess
import sys
import threading

import jax
import pytest

import gfjax as gf
from gfjax.runner import devices
from gfjax.runner.store.folder import locked
from gfjax.runner.training import loop
from tests.support import ROOT, steps_taken, stopped_at

NOISY = {"format": "gf16", "rounding": "stochastic"}
BASE = {
    "data": {"eval_tokens": 200},
    "model": {"layers": 1, "width": 16, "heads": 2, "context": 8},
    "train": {"steps": 8, "batch": 8, "lr": 5e-3, "checkpoint_every": 3, "telemetry_every": 0},
    "seeds": 1,
    "arms": {"a": {"compute": "gf16", "gradients": NOISY}},
}


def run(folder, config=BASE, *overrides, **options):
    return gf.runner.run(config, folder, overrides=overrides, progress=False, **options)


def losses(folder, arm="a", seed=0):
    runs = json.loads((folder / "results.json").read_text())["arms"][arm]["runs"]
    record = json.loads((folder / "runs" / runs[seed] / "run.json").read_text())
    return [*record["train_losses"], record["val_loss"]]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run(folder, BASE, "seeds=3")
    return folder


@pytest.mark.slow
def test_a_mesh_shards_the_batch_and_the_state_and_resumes(alone, tmp_path, monkeypatch):
    mesh, shards, step = "mesh={data: 2, shard_params: true}", set(), loop.train_step

    def watching(*arguments):
        arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
        shards.update((x.shape, x.addressable_shards[0].data.shape) for x in arrays)
        return step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_step", watching)
        results = run(tmp_path / "a", BASE, mesh)
    batches, kernel = (25, 8, 9), (1, 16, 64)  # which its gradient and its moments are like
    found = {(whole, part) for whole, part in shards if whole in (batches, kernel)}
    assert found == {(batches, (25, 4, 9)), (kernel, (1, 16, 32))}
    assert losses(tmp_path / "a") == pytest.approx(losses(alone), abs=2e-4)
    assert not (alone / "runs" / results["arms"]["a"]["runs"][0]).exists()
    with stopped_at(4):
        run(tmp_path / "b", BASE, mesh)
    assert run(tmp_path / "b", BASE, mesh) == results


@pytest.mark.slow
def test_two_processes_with_four_devices_match_one_device(alone, tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps(BASE | {"mesh": {"data": 4, "shard_params": True}}))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "gfjax", "run", "c.yaml", "--json", "--coordinator", address]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
    workers = [
        subprocess.Popen(
            [*command, "--process", f"{i}/2", "--out", f"out{i}"],
            cwd=tmp_path,
            env=settings,
            stdout=subprocess.PIPE,
        )
        for i in range(2)
    ]
    try:
        printed = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert json.loads(printed[0])["arms"]["a"]["status"] == "ok" and not printed[1]
    assert not (tmp_path / "out1").exists()
    assert losses(tmp_path / "out0") == pytest.approx(losses(alone), abs=2e-4)


@pytest.mark.slow
def test_batched_seeds_match_single_ones_and_do_not_depend_on_each_other(alone, tmp_path):
    batched = run(tmp_path / "a", BASE, "seeds=3", "train.vmap_seeds=2")["arms"]["a"]
    for seed in range(3):
        assert losses(tmp_path / "a", seed=seed) == pytest.approx(
            losses(alone, seed=seed), abs=2e-4
        )
    assert not any((alone / "runs" / each).exists() for each in batched["runs"])
    run(tmp_path / "b", BASE, "seeds=[1]", "train.vmap_seeds=2")
    assert losses(tmp_path / "b") == losses(tmp_path / "a", seed=1)


@pytest.mark.slow
def test_shards_mark_what_is_missing_and_together_give_one_commands_results(alone, tmp_path):
    half = run(tmp_path, BASE, "seeds=3", shard="1/2")["arms"]["a"]
    assert (half["status"], [loss is None for loss in half["val_loss"]]) == (
        "incomplete",
        [True, False, True],
    )
    assert "2 of 3 runs missing" in (tmp_path / "report.html").read_text("utf-8")
    run(tmp_path, BASE, "seeds=3", shard="0/2")
    assert (tmp_path / "results.json").read_text() == (alone / "results.json").read_text()


@pytest.mark.slow
def test_a_run_that_another_command_holds_is_left_for_last(alone, tmp_path):
    first = json.loads((alone / "results.json").read_text())["arms"]["a"]["runs"][0]
    other = locked(tmp_path / "runs" / first, None)
    assert other.__enter__()

    def let_go(seed, step):
        if (seed, step) == (2, 0):
            other.__exit__(None, None, None)

    with steps_taken(let_go) as taken:
        run(tmp_path, BASE, "seeds=3")
    assert [seed for seed, step in taken if step == 0] == [1, 2, 0]
    assert (tmp_path / "results.json").read_text() == (alone / "results.json").read_text()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["mesh=3"], {}, "set train.batch=9"),
        (["mesh=4"], {}, "JAX finds 2 device"),
        (["mesh=2", "train.vmap_seeds=2"], {}, "leave one out"),
        (["train.vmap_seeds=true"], {}, "how many seeds train together"),
        ([], {"shard": "2/2"}, "counted from 0"),
        (["model.width=1000000"], {}, r"needs about 38\d,\d{3}\.\d GB"),
        (["train.batch=2000000000"], {}, "needs about .* GB"),
        (["model.layers=1000000"], {}, "beyond the limit of 1,024"),
    ],
)
def test_what_cannot_run_here_is_refused_before_anything_is_written(
    tmp_path, overrides, options, message
):
    with pytest.raises(gf.GfjaxError, match=message):
        run(tmp_path / "out", BASE, *overrides, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.slow
def test_runs_side_by_side_have_the_bits_of_runs_in_turn(alone, tmp_path, monkeypatch, cores):
    threads, step, all_begun = set(), loop.train_step, threading.Barrier(cores, timeout=60)

    def watching(*arguments):
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            all_begun.wait()
        return step(*arguments)

    monkeypatch.setattr(loop, "train_step", watching)
    monkeypatch.setattr(devices, "cores", lambda: cores)
    run(tmp_path, BASE, "seeds=3")
    assert len(threads) == cores
    assert (tmp_path / "results.json").read_text() == (alone / "results.json").read_text()


def test_runs_stay_on_the_callers_thread_if_they_are_large_or_it_has_settings(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 64)
    assert (devices.width_for(10**6), devices.width_for(10**9)) == (4, 1)
    with jax.default_matmul_precision("bfloat16"):
        assert devices.width_for(10**6) == 1
    with jax.default_device(jax.devices()[1]):
        assert devices.width_for(10**6) == 1
