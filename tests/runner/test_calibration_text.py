"""How much calibration text is taken, which text is refused, and GPTQ's cache."""

import json
import os
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import gfjax as gf
from gfjax.cli import main
from tests.checkpoints import template, tensors_of, with_post_processor, write_checkpoint

SCORED, OTHER = np.random.default_rng(1).integers(3, 40, size=(2, 64))
FOUR = {"format": "uint4", "scale": {"block": 8}}
GPTQ = {"layers": "blocks.0.mlp.up", "weights": FOUR | {"rounding": "gptq"}}
STATIC = {"layers": "embed", "outputs": {"format": "int8", "scale": "calibrated"}}
QUIET = {"context": 16, "progress": False}


def write(path, tokens):
    path.write_text(" ".join(f"w{i}" for i in tokens))
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "model", "llama")
    write(folder / "text.txt", SCORED)
    write(folder / "other.txt", OTHER)
    return folder


def scored(folder, policy, **options):
    options = {"calibration": folder / "other.txt", "tokens": 64, **QUIET, **options}
    return gf.runner.evaluate(folder, folder / "text.txt", {"arm": policy}, **options)


@pytest.mark.parametrize("asked", [4096, 70])
def test_more_calibration_tokens_than_the_text_has_are_refused_with_both_counts(folder, asked):
    message = f"{asked} tokens were asked for, and the text has 64"
    with pytest.raises(gf.GfjaxError, match=message):
        scored(folder, GPTQ, calibration_tokens=asked)
    options = {"calibration": folder / "other.txt", "calibration_tokens": asked}
    with pytest.raises(gf.GfjaxError, match=message):
        gf.runner.export(folder, folder / "out", policy=GPTQ, **options)


@pytest.mark.parametrize("bos", [False, True])
def test_by_default_a_short_text_is_used_to_its_last_token_and_after_bos(folder, bos):
    table = np.abs(tensors_of("llama")["model.embed_tokens.weight"].astype(np.float32)).max(1)
    *plain, last, first = map(int, table.argsort())
    if bos:
        with_post_processor(folder, template(first, "A"))
    text = write(folder / "short.txt", [*plain[: 30 if bos else 32], last])
    facts = gf.runner.export(folder, folder / "out", policy=STATIC, calibration=text, **QUIET)
    scale = gf.Policy.load(folder / "out/policy.yaml").precision("embed").outputs.scale.value
    assert scale == pytest.approx(table[first if bos else last] / 127)
    assert (facts["calibration"]["tokens"], facts["bos"]) == (31 if bos else 33, bos)
    assert json.loads((folder / "out/gfjax.json").read_text())["calibration"]["text"] == "short.txt"


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("shared", [np.s_[:32], np.s_[27:37], np.s_[-9:]])
def test_calibration_text_with_any_share_of_the_scored_text_is_refused(folder, shared, bos):
    if bos:
        with_post_processor(folder, template(2, "A"))
    scored_text = SCORED[:60] if bos else SCORED
    write(folder / "other.txt", [*OTHER[:11], *scored_text[shared], *OTHER[11:]])
    with pytest.raises(gf.GfjaxError, match="repeats what is scored"):
        scored(folder, GPTQ)


def test_a_calibration_text_shorter_than_a_passage_is_refused_if_it_is_all_scored(folder):
    write(folder / "other.txt", SCORED[20:26])
    with pytest.raises(gf.GfjaxError, match="repeats what is scored: 6 of the 64 tokens"):
        scored(folder, GPTQ)


def test_gptqs_cache_is_reused_and_is_made_again_if_a_byte_changes(folder, tmp_path):
    first = scored(folder, GPTQ)
    assert first["calibration"]["tokens"] == 64 and "took 64 tokens" in str(first)
    with mock.patch("gfjax.ptq.gptq.round_by_gptq", side_effect=AssertionError):
        assert scored(folder, GPTQ) == first
    (file,) = (tmp_path / "cache/gptq").rglob("*.npy")
    whole = file.read_bytes()
    file.write_bytes(whole[:-400] + bytes(400))
    assert scored(folder, GPTQ) == first
    assert file.read_bytes() == whole


def test_gptqs_cache_drops_its_oldest_entries_beyond_2_gb(folder, tmp_path):
    files = [tmp_path / f"cache/gptq/{i}/head.kernel.npy" for i in range(3)]
    for age, file in enumerate(files):
        file.parent.mkdir(parents=True)
        with file.open("wb") as sparse:
            sparse.truncate(2**30)
        os.utime(file, (1000 - age, 1000 - age))
    scored(folder, GPTQ)
    assert [file.parent.exists() for file in files] == [True, False, False]
    assert len(list((tmp_path / "cache/gptq").rglob("blocks.*.npy"))) == 1


def test_gptq_needs_no_cache_as_when_another_command_empties_it(folder, tmp_path, monkeypatch):
    options = {"policy": GPTQ, "calibration": folder / "other.txt", **QUIET}
    gf.runner.export(folder, tmp_path / "a", **options)
    monkeypatch.setenv("GFJAX_CACHE", str(folder / "text.txt"))  # which is no folder
    gf.runner.export(folder, tmp_path / "b", **options)
    np.testing.assert_equal(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"))


def test_the_command_line_takes_the_rule_of_calibration(folder, capsys):
    table = np.float32(tensors_of("llama")["model.embed_tokens.weight"])
    median = float(np.percentile(abs(table[OTHER]), 50, method="inverted_cdf"))
    fixed = {"layers": "embed", "outputs": {"format": "int8", "scale": median / 127}}
    words = ["eval", folder, "--text", folder / "text.txt", "--context", 16, "--json"]
    words += ["--policy", f"rule={json.dumps(STATIC)}", "--policy", f"fixed={json.dumps(fixed)}"]
    words += ["--calibration", folder / "other.txt", "--calibration-rule", 50]
    with pytest.raises(SystemExit):
        main(list(map(str, words)))
    results = json.loads(capsys.readouterr().out)
    assert results["calibration_rule"] == 50
    assert results["arms"]["rule"]["kl"] == pytest.approx(results["arms"]["fixed"]["kl"], rel=0.01)
    assert scored(folder, STATIC)["arms"]["arm"]["kl"] < results["arms"]["rule"]["kl"] / 10
    with pytest.raises(gf.GfjaxError, match="`calibration_rule=`: rule is 'max', 'mse', or a"):
        scored(folder, STATIC, calibration_rule="mean")
