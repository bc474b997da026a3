"""Nothing is lost to a kill, a full disk, a damaged file or another command."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax
import pytest

import gfjax as gf
from gfjax import compiler
from gfjax.models.memory import cgroup_limit
from gfjax.runner.store import checkpoints
from gfjax.runner.store import folder as output
from tests.support import FIXED_TEXT, ROOT, steps_taken, stopped_at

CONFIG = {
    "data": {"path": FIXED_TEXT, "eval_tokens": 400},
    "model": {"layers": 1, "width": 24, "heads": 2, "context": 12},
    "train": {"steps": 12, "batch": 8, "lr": 5e-3, "checkpoint_every": 4, "telemetry_every": 0},
    "seeds": 1,
    "arms": {"a": "gf16"},
}


def run(folder):
    return gf.runner.run(CONFIG, folder, progress=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    with stopped_at(8):
        run(folder / "stopped")
    return folder, run(folder / "whole")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "steps", "resumed_at"),
    [(flip, ["8"], 4), (lambda path: path.write_bytes(b""), ["4", "8"], 0)],
    ids=["a flipped bit", "emptied files"],
)
def test_a_damaged_checkpoint_falls_back(folders, tmp_path, harm, steps, resumed_at):
    copy = shutil.copytree(folders[0] / "stopped", tmp_path / "copy")
    for step in steps:
        files = [path for path in copy.glob(f"runs/*/checkpoints/{step}/**/*") if path.is_file()]
        harm(max(files, key=lambda path: path.stat().st_size))
    with steps_taken() as taken, pytest.warns(UserWarning, match="is damaged"):
        assert run(copy) == folders[1]
    assert taken == [(0, step) for step in range(resumed_at, 12)]


def test_damaged_records_are_made_again_and_damaged_weights_are_never_used(folders, tmp_path):
    copy = shutil.copytree(folders[0] / "whole", tmp_path / "copy")
    for path in [*copy.glob("runs/**/*.json"), copy / "results.json"]:
        path.write_bytes(path.read_bytes()[:20])
    assert run(copy) == folders[1]
    files = [path for path in copy.glob("runs/*/weights/**/*") if path.is_file()]
    flip(max(files, key=lambda path: path.stat().st_size))
    with pytest.raises(gf.GfjaxError, match="missing or damaged; delete"):
        gf.runner.load_model(copy)


def test_a_disk_that_fills_at_any_write_loses_nothing(folders, tmp_path, monkeypatch):
    seen, sync = set(), os.fsync

    def failing_once(descriptor):
        """Each file in turn, by its name without the scratch prefix."""
        (path,) = (
            p for p in tmp_path.rglob(".*.*") if p.stat().st_ino == os.fstat(descriptor).st_ino
        )
        if (name := path.name.split(".", 2)[2]) not in seen:
            seen.add(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_once)
    while True:
        try:
            results = run(tmp_path)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC
    assert results == folders[1]
    assert {"experiment.json", "run.json", "results.json", "report.html"} < seen
    assert {path.name for path in tmp_path.rglob(".*")} <= {".gfjax.lock"}


@pytest.mark.parametrize("name", ["experiment.json", "results.json", "runs/*/run.json"])
def test_a_folder_from_a_newer_version_is_refused_untouched(folders, tmp_path, name):
    copy = shutil.copytree(folders[0] / "whole", tmp_path / "copy")
    (path,) = copy.glob(name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"schema": 2}))
    before = contents(copy)
    for command in (run, gf.runner.report):
        with pytest.raises(gf.GfjaxError, match="upgrade gfjax"):
            command(copy)
    assert contents(copy) == before


def test_another_commands_folder_and_the_users_files_are_left_alone(folders, tmp_path):
    with pytest.raises(gf.GfjaxError, match="written by `gfjax run`, not `gfjax search`"):
        gf.runner.search(CONFIG, folders[0] / "whole", max_loss=1)
    for name in ("policy.yaml", ".lock", "runs/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    mine = contents(tmp_path)
    with pytest.raises(gf.GfjaxError, match=r"policy\.yaml was not written by gfjax"):
        gf.runner.search(CONFIG, tmp_path, max_loss=1)
    run(tmp_path)
    assert mine.items() < contents(tmp_path).items()


@pytest.mark.parametrize("name", ["lr[1e-3]", "a\\b/c"])
def test_a_folder_of_any_name_resumes_and_reports(folders, tmp_path, name):
    with stopped_at(4):
        run(tmp_path / name)
    with steps_taken() as taken:
        assert run(tmp_path / name) == folders[1]
    assert taken[0] == (0, 4) and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_lock_that_is_left_is_named(folders, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(output, "PATIENCE_SECONDS", 0.01)
    copy = shutil.copytree(folders[0] / "stopped", tmp_path / "copy")
    with (
        output.locked(next(copy.glob("runs/*")), None),
        pytest.raises(gf.GfjaxError, match=r"has no flock.*delete .*\.gfjax\.busy"),
    ):
        run(copy)
    assert run(copy) == folders[1]


COMPILES = """
import jax
from gfjax.compiler import keep_compiled_code

keep_compiled_code()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for n in (2, 3, 4):
    print(jax.jit(lambda x: x**n)(2.0))
"""


def test_a_compiled_entry_whose_write_was_interrupted_is_written_again(tmp_path):
    settings = os.environ | {"PYTHONPATH": str(ROOT), "GFJAX_CACHE": str(tmp_path)}
    del settings["JAX_COMPILATION_CACHE_DIR"]

    def powers():
        """JAX warns of an entry that it cannot read or write."""
        command = [sys.executable, "-W", "error::UserWarning", "-c", COMPILES]
        return subprocess.check_output(command, env=settings, text=True).split()

    assert powers() == ["4.0", "8.0", "16.0"]
    whole, *torn = sorted(tmp_path.glob("compiled/*-cache"))
    written = whole.stat().st_mtime_ns
    for path in torn:
        path.write_bytes(path.read_bytes()[:20])
    torn[0].with_name(torn[0].name.replace("-cache", "-atime")).unlink()
    assert powers() == ["4.0", "8.0", "16.0"]
    assert whole.stat().st_mtime_ns == written and all(path.stat().st_size > 20 for path in torn)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_no_compiled_code_is_kept(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        compiler.keep_compiled_code()
        assert jax.config.jax_compilation_cache_dir is None
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.slow
def test_sigterm_stops_a_process_that_has_joined_others():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program = f"from gfjax.runner.devices import join; join({address!r}, '0/1'); "
    program += "import signal; signal.raise_signal(signal.SIGTERM)"
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=120, check=False)
    assert ended.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}),
        ("5:cpu:/x\n4:memory:/job/step", {"memory/job/step/memory.limit_in_bytes": 1000}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_the_memory_limit_of_any_enclosing_cgroup_is_seen(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cgroup_limit(tmp_path) == 1000


@pytest.mark.exhaustive
def test_twenty_kills_and_two_shards_at_once_end_as_one_unbroken_command(tmp_path):
    delayed = {"format": "e4m3", "scale": "delayed"}
    noisy = {"format": "e5m2", "scale": "delayed", "rounding": "stochastic"}
    arm = {
        "matmul": delayed,
        "gradients": noisy,
        "storage": {"format": "bf16", "rounding": "stochastic"},
    }
    train = CONFIG["train"] | {"steps": 200, "checkpoint_every": 5, "telemetry_every": 100}
    config = CONFIG | {"train": train, "seeds": 3, "arms": {"fp32": "fp32", "a": arm}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    settings = os.environ | {"PYTHONPATH": str(ROOT), "GFJAX_CACHE": str(tmp_path / "cache")}
    del settings["JAX_COMPILATION_CACHE_DIR"]  # so that the commands keep their own

    def start(out, *more):
        command = [sys.executable, "-m", "gfjax", "run", "c.yaml", "--out", out, *more]
        return subprocess.Popen(
            command,
            cwd=tmp_path,
            env=settings,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    assert start("whole").wait() == 0
    draws = random.Random(0)
    for kill in range(20):
        before, process = set(tmp_path.glob("killed/runs/*/checkpoints/*")), start("killed")
        # Most kills wait until it is at work, since starting up takes the longest.
        while kill % 5 and set(tmp_path.glob("killed/runs/*/checkpoints/*")) <= before:
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(draws.uniform(0, 0.7 if kill % 5 else 5))
        process.send_signal(draws.choice([signal.SIGKILL] * 2 + [signal.SIGTERM, signal.SIGINT]))
        assert process.wait() != 0
    assert start("killed").wait() == 0
    assert [each.wait() for each in [start("shards", "--shard", f"{i}/2") for i in (0, 1)]] == [
        0,
        0,
    ]

    def figures(out):
        names = ("results.json", "metrics.csv", "report.html", "runs/**/*.json")
        paths = [path for name in names for path in (tmp_path / out).glob(name)]
        return {path.relative_to(tmp_path / out): path.read_bytes() for path in paths}

    assert figures("killed") == figures("whole") == figures("shards")


def test_what_only_could_not_be_read_is_neither_deleted_nor_trained_again(
    folders, tmp_path, monkeypatch
):
    copy = shutil.copytree(folders[0] / "stopped", tmp_path / "copy")
    before = contents(copy)
    monkeypatch.setattr(checkpoints, "_load", lambda *_: None)
    with pytest.warns(UserWarning), stopped_at(0):
        run(copy)
    assert contents(copy) == before
    (next(copy.glob("runs/*")) / "run.json").mkdir()
    with pytest.raises(gf.GfjaxError, match="this is a folder"):
        run(copy)
