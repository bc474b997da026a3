"""What an export holds, where it goes, and how it scores afterwards."""

import json
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import gfjax as gf
from tests.checkpoints import tensors_of, write_checkpoint

INT8 = {"format": "int8", "scale": "channel"}
FOUR = {"format": "uint4", "scale": {"block": 8}}
QUIET = {"context": 16, "progress": False}
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "model", "llama")
    other = np.random.default_rng(0).integers(40, size=64)
    (folder / "other.txt").write_text(" ".join(f"w{i}" for i in other))
    return folder


def scored(model, text, policy, **options):
    found = gf.runner.evaluate(model, text, {"arm": policy}, tokens=32, **QUIET, **options)
    return found["arms"]["arm"]


def by_rows(x, largest):
    x = np.asarray(x, np.float32)
    step = np.abs(x).max(1, keepdims=True) / np.float32(largest)
    return np.rint(x / step) * step


@pytest.mark.parametrize(
    ("embeddings", "largest"), [(None, None), (INT8, 127), (INT8 | {"format": "int4"}, 7)]
)
def test_a_tied_table_counts_once_only_if_both_uses_get_the_same_values(
    folder, tmp_path, embeddings, largest
):
    policy = {"weights": INT8} | ({"embeddings": embeddings} if embeddings else {})
    facts = gf.runner.export(folder, tmp_path / "out", policy=policy)
    given, found = tensors_of("llama"), load_file(tmp_path / "out/model.safetensors")
    packed = sum(x.size + 4 * len(x) if x.ndim == 2 else 4 * x.size for x in given.values())
    second = {None: 4 * 40 * 16, 127: 0, 7: 40 * 16 // 2 + 4 * 40}[largest]
    assert facts["weight_bytes"] == packed + second
    is_tied = json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (largest == 127) == ("lm_head.weight" not in found)
    table = by_rows(given[TABLE], largest) if largest else given[TABLE].astype(np.float32)
    np.testing.assert_array_equal(found[TABLE], table)
    head = found.get("lm_head.weight", found[TABLE])
    np.testing.assert_array_equal(head, by_rows(given[TABLE], 127))


@pytest.mark.parametrize("release", ["this", "earlier"])
def test_an_export_under_its_own_policy_scores_as_its_source_did(folder, tmp_path, release):
    policy = {"weights": FOUR | {"rounding": "gptq"}, "embeddings": FOUR, "activations": "e4m3"}
    text, out, seen = folder / "text.txt", tmp_path / "out", folder / "other.txt"
    source = scored(folder, text, policy, calibration=seen)
    facts = gf.runner.export(folder, out, policy=policy, calibration=seen, **QUIET)
    if release == "earlier":
        (out / "gfjax.json").write_text(json.dumps({"schema": 1, "model": facts["model"]}))
    again = scored(out, text, str(out / "policy.yaml"), out=tmp_path / "report")
    assert again["loss"] == pytest.approx(source["loss"], abs=1e-5)
    assert (again["bits"], again["weight_bytes"]) == (source["bits"], source["weight_bytes"])


@pytest.mark.slow
def test_an_exports_weights_are_rounded_again_only_by_another_policy(folder, tmp_path):
    text, out = folder / "text.txt", tmp_path / "out"
    gf.runner.export(folder, out, policy={"weights": FOUR, "params": "e5m2"})
    file = out / "policy.yaml"
    found = gf.runner.evaluate(out, text, {"arm": str(file)}, tokens=32, **QUIET)
    assert found["arms"]["arm"]["kl"] == 0 and "It is an export" in str(found)
    file.write_text(file.read_text().replace("uint4", "uint3"))
    assert scored(out, text, str(file))["kl"] > 1e-3


@pytest.mark.slow
def test_a_fine_tune_is_quantized_as_its_float32_export_would_be(folder, tmp_path):
    config = {
        "data": {"path": str(folder / "text.txt")},
        "model": {"pretrained": str(folder), "context": 16},
        "train": {"steps": 2, "batch": 2, "lr": 0.1, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"fp32": "fp32"},
    }
    run, plain = tmp_path / "run", tmp_path / "plain"
    gf.runner.run(config, run, progress=False)
    gf.runner.export(run, plain, arm="fp32")
    options = {"policy": {"weights": FOUR | {"rounding": "gptq"}}, **QUIET}
    options["calibration"] = folder / "other.txt"
    gf.runner.export(folder, tmp_path / "source", **options)  # whose cached weights must not serve
    gf.runner.export(run, tmp_path / "direct", arm="fp32", **options)
    gf.runner.export(plain, tmp_path / "by-steps", **options)
    direct, by_steps, source = (
        load_file(tmp_path / name / "model.safetensors")
        for name in ("direct", "by-steps", "source")
    )
    np.testing.assert_equal(direct, by_steps)
    assert not np.array_equal(direct["lm_head.weight"], source["lm_head.weight"])

    gf.runner.export(run, tmp_path / "int8", arm="fp32", policy={"weights": INT8})
    trained = gf.runner.load_model(run).embed.embedding[...]
    head = load_file(tmp_path / "int8/model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(head, by_rows(trained, 127))
    with pytest.raises(gf.GfjaxError, match="`arm=` for a run's folder"):
        gf.runner.export(run, tmp_path / "other", policy="w8a8")


def test_an_empty_folder_is_filled_and_stays_the_same_private_folder(folder, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir(mode=0o700)
    before = out.stat()
    monkeypatch.chdir(out)
    gf.runner.export(folder, ".", policy="fp32")
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (before.st_ino, 0o700)
    names = ["config.json", "gfjax.json", "model.safetensors", "policy.yaml", "tokenizer.json"]
    assert sorted(path.name for path in Path().iterdir()) == names


def test_an_export_that_fails_or_is_killed_leaves_its_folder_free(folder, tmp_path):
    (out := tmp_path / "out").mkdir()
    rename = Path.rename

    def failing(source, target):
        if target == out / "config.json":
            assert len(list(out.glob("[!.]*"))) == 4  # it comes last
            raise OSError("the disk is gone")
        return rename(source, target)

    with mock.patch.object(Path, "rename", failing), pytest.raises(OSError, match="disk is gone"):
        gf.runner.export(folder, out, policy="fp32")
    assert not list(out.iterdir())
    (out / ".unfinished-export/files").mkdir(parents=True)
    (out / ".unfinished-export/files/model-00002.safetensors").write_text("half")
    gf.runner.export(folder, out, policy="fp32")
    assert len(list(out.iterdir())) == 5
