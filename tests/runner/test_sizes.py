"""Searches for the smallest model, and what the tables of `search` and `eval` count."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from scipy import special, stats

import gfjax as gf
from gfjax.progress import Progress
from gfjax.search.function import Function
from gfjax.search.scanner import Scanner
from gfjax.search.spaces import spaces_to_scan
from tests.checkpoints import (
    TEXT,
    reference_logits,
    template,
    tensors_of,
    with_post_processor,
    write_checkpoint,
)
from tests.support import FIXED_TEXT, ROOT, normal

QUIET = {"context": 16, "progress": False}
SMALLEST = {"cost": "weight-bytes", "formats": ["e2m1", "e4m3", "fp32"], "tokens": 64, **QUIET}
unpolished = mock.patch("gfjax.search.algorithm.Search._polish", lambda *_: None)  # for speed


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", "llama")


@unpolished
@pytest.mark.parametrize(
    ("family", "scan"),
    [
        ("llama", "direct"),
        pytest.param("gpt_neox", "gradient", marks=pytest.mark.slow),
        pytest.param("gpt2", "estimate", marks=pytest.mark.slow),
    ],
)
def test_a_search_by_size_chooses_weights_and_embeddings_and_agrees_with_eval(
    tmp_path, family, scan
):
    folder, out = write_checkpoint(tmp_path / "model", family), tmp_path / "search"
    text, tensors = folder / "text.txt", tensors_of(family).values()
    found = gf.runner.search(folder, out, text=text, max_kl=0.05, scan=scan, **SMALLEST)
    roles = {role for rule in found["policy"] for role in rule} - {"layers"}
    assert roles == {"weights", "embeddings"} and found["warnings"] == []
    assert found["arms"]["e4m3"]["weight_bytes"] == sum(
        x.size if x.ndim == 2 else 4 * x.size for x in tensors
    )
    if family != "gpt_neox":
        assert found["schedule"]["embed"] == found["schedule"]["head"]

    scored = gf.runner.evaluate(folder, text, {"arm": str(out / "policy.yaml")}, tokens=32, **QUIET)
    arm = scored["arms"]["arm"]
    assert found["weight_bytes"] == arm["weight_bytes"]
    assert found["bits"] == arm["bits_per_parameter"] < 32
    assert scored["source_bytes"] == sum(x.nbytes for x in tensors)
    assert "bits/parameter" in str(found) and "bits/parameter" in str(scored)
    assert f"stores its weights in {scored['source_bytes'] / 1e6:.4g} MB" in str(scored)


@unpolished
@pytest.mark.slow
@pytest.mark.parametrize("role", ["weights", "embeddings", "params"])
def test_a_search_of_one_role_counts_the_other_use_of_a_tied_table(folder, tmp_path, role):
    options = {"text": folder / "text.txt", "max_kl": 0.05, "role": role, **SMALLEST}
    found = gf.runner.search(folder, tmp_path / "out", **options)
    count = sum(x.size for x in tensors_of("llama").values())
    for arm in found["arms"].values():
        assert arm["weight_bytes"] == round(arm["bits"] * count / 8)
    assert found["weight_bytes"] <= found["arms"]["fp32"]["weight_bytes"] == 4 * count


@unpolished
@pytest.mark.slow
def test_a_configs_search_by_size_rounds_its_table(tmp_path):
    config = {
        "data": {"path": FIXED_TEXT, "eval_tokens": 100},
        "model": {"layers": 1, "width": 8, "heads": 2, "context": 8},
        "train": {"steps": 2, "batch": 2, "telemetry_every": 0},
        "seeds": 1,
    }
    options = {"formats": "e4m3,fp32", "cost": "weight-bytes", "progress": False}
    found = gf.runner.search(config, tmp_path, max_loss=1, **options)
    assert found["policy"] == [{"weights": "e4m3", "embeddings": "e4m3"}]
    assert 8 < found["bits"] < 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"role": "activations"}, "does not change the model's size"),
        ({"role": "params", "formats": [{"format": "int8", "scale": "channel"}]}, "across a kern"),
    ],
)
def test_a_role_that_would_mislead_about_the_size_is_refused(folder, tmp_path, options, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.search(folder, tmp_path, text=folder / "text.txt", max_kl=1, **SMALLEST | options)


def test_a_tables_sensitivity_is_measured_after_bos_and_again_without(folder, tmp_path):
    with_post_processor(folder, template(2, "A"))
    options = {"text": folder / "text.txt", "formats": ["e4m3"], "roles": "embeddings", **QUIET}
    found, without = (
        gf.runner.sensitivity(folder, tmp_path / "out", tokens=32, bos=bos, **options)
        for bos in (None, False)
    )
    assert (found["bos"], without["bos"]) == (True, False)
    tensors, tokens = tensors_of("llama"), [int(word[1:]) for word in TEXT.split()[:16]]
    table = np.float64(tensors["model.embed_tokens.weight"])
    rounded = np.float64(gf.quantize(np.float32(table), "e4m3"))
    for results, window in ((found, [2, *tokens[:15]]), (without, tokens)):
        low = reference_logits("llama", window, tensors | {"model.embed_tokens.weight": rounded})
        low = low @ np.linalg.pinv(rounded.T) @ table.T  # the head keeps the table as it was
        p, q = (special.softmax(x[:-1], -1) for x in (reference_logits("llama", window), low))
        damage = results["sensitivity"]["roles"]["embeddings"]["damage"]
        assert damage == {"embed": [pytest.approx(stats.entropy(p, q, axis=1).mean(), rel=1e-2)]}


def test_a_functions_table_is_searched_by_the_role_embeddings(tmp_path):
    def model(params, tokens):
        return params["embed"]["table"][tokens] @ params["head"]["kernel"]

    params = {"embed": {"table": normal(0, 9, 8)}, "head": {"kernel": normal(1, 8, 5)}}
    options = {"formats": "e2m1,fp16", "role": "embeddings", "progress": False}
    found = gf.runner.search(model, tmp_path, args=(params, np.arange(9)), max_kl=1e-4, **options)
    assert (found["schedule"], found["bits"]) == ({"embed": "fp16"}, 16)


@unpolished
@pytest.mark.slow
def test_a_factorys_table_is_searched_by_size(tmp_path):
    config = {
        "data": {"path": FIXED_TEXT, "eval_tokens": 100},
        "model": {"factory": f"{ROOT}/tests/promises/schema-1/nets.py:make", "context": 4},
        "train": {"steps": 2, "batch": 2, "telemetry_every": 0},
        "seeds": 1,
    }
    options = {"formats": "e4m3,fp32", "cost": "weight-bytes", "progress": False}
    found = gf.runner.search(config, tmp_path, max_loss=1, **options)
    assert found["schedule"] == {"embed": "e4m3", "head": "e4m3"}


def test_intervals_stay_where_their_figures_can_lie(folder):
    (folder / "mixed.txt").write_text(" ".join(TEXT.split()[:16] + ["w7"] * 16))
    found = gf.runner.evaluate(folder, folder / "mixed.txt", ["e5m2"], **QUIET)
    arm = found["arms"]["e5m2"]
    for key, largest in (("kl", np.inf), ("top1", 1)):
        plain = stats.ttest_1samp(arm["by_window"][key], 0).confidence_interval()
        assert plain.low < 0 or plain.high > largest
        assert list(arm["intervals"][key].values()) == pytest.approx(np.clip(plain, 0, largest))


def two_layers(params, x):
    return x @ params["a"]["kernel"] @ params["b"]["kernel"]


HALVES = {name: {"kernel": np.float32(np.float16(normal(i, 8, 8)))} for i, name in enumerate("ab")}
SCAN = {"args": (HALVES, normal(2, 64, 8)), "roles": "weights", "progress": False}


def test_the_self_check_leaves_out_what_measures_zero(tmp_path):
    formats = ["e5m2", "e5m4", "e5m7", "fp16"]
    found = gf.runner.sensitivity(two_layers, tmp_path, formats=formats, scan="estimate", **SCAN)
    scan = found["sensitivity"]["roles"]["weights"]
    assert [row[-1] for row in scan["damage"].values()] == [0, 0]
    assert (scan["check"]["count"], scan["check"]["below_noise"]) == (4, 2)
    assert scan["check"]["largest_factor"] < 10 and "noise hides 2 of them" in str(found)


def test_stored_measurements_with_a_changed_digit_are_made_again(tmp_path):
    first = gf.runner.sensitivity(two_layers, tmp_path, formats=["e5m2"], **SCAN)
    (file,) = (tmp_path / "measurements").iterdir()
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"entries": dict.fromkeys(stored["entries"], 0.5)}))
    assert gf.runner.sensitivity(two_layers, tmp_path, formats=["e5m2"], **SCAN) == first


@pytest.mark.parametrize(("formats", "is_reused"), [("e5m2", True), ("nvfp4", False)])
def test_measurements_from_before_a_correction_are_not_reused(tmp_path, formats, is_reused):
    def damage():
        found = gf.runner.sensitivity(two_layers, tmp_path, formats=formats, **SCAN)
        return found["sensitivity"]["roles"]["weights"]["damage"]["a"]

    with mock.patch("gfjax.runner.store.journal._corrections", return_value=[]):
        right = damage()
    (file,) = (tmp_path / "measurements").iterdir()
    stale = dict.fromkeys(json.loads(file.read_text())["entries"], 0.5)
    file.write_text(json.dumps({"schema": 1, "entries": stale}))
    assert damage() == ([0.5] if is_reused else right)


def test_a_function_is_scanned_without_the_runner_or_a_folder(tmp_path, monkeypatch):
    expected = gf.runner.sensitivity(two_layers, tmp_path / "out", formats="e5m2", **SCAN)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    target = Function(two_layers, SCAN["args"], (), None)
    spaces = spaces_to_scan(target, ["weights"], ["e5m2"], "auto")
    found = Scanner(target, "auto", Progress(False)).sensitivity(spaces)
    assert found.sensitivity.model_dump() == expected["sensitivity"] and not any(empty.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="it calls the C library by its POSIX name")
@pytest.mark.parametrize("call", ["main()", "main(sys.argv[1:])"])
def test_standard_output_is_json_alone_whatever_a_library_prints(call):
    program = f"""
import ctypes, sys
import gfjax
from gfjax.cli import main

def search(*_, **__):
    ctypes.CDLL(None).puts(b"from C, buffered")
    print("from Python")
    return {{"arms": ["searched"], "warnings": [], "met": True}}

gfjax.runner.search = search
{call}
"""
    command = [sys.executable, "-c", program, "search", "model", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["met"]
    assert "from C" in done.stderr and "from Python" in done.stderr
