import json
import re
import shlex
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

import gfjax as gf
from gfjax.analysis.probes import Predictions
from gfjax.cli import main
from gfjax.evaluation.policies import read_policies
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained
from tests.checkpoints import TEXT, reference_logits, tensors_of, write_checkpoint
from tests.support import ROOT, real_figures

WINDOWS = np.array([int(word[1:]) for word in TEXT.split()[:48]]).reshape(3, 16)
ODD = "{matmul: {exp_bits: 5, man_bits: 2, name: <script>}}"


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    """Like Pythia's, its second block has queries and keys with a large common offset."""
    tensors = tensors_of("gpt_neox")
    bias = tensors["gpt_neox.layers.1.attention.query_key_value.bias"].reshape(2, 3, 8)
    weight = tensors["gpt_neox.layers.1.attention.query_key_value.weight"].reshape(2, 3, 8, 16)
    bias[:, :2, 7], weight[:, :2, 7] = 512, 0
    folder = write_checkpoint(tmp_path_factory.mktemp("hot"), "gpt_neox", tensors)
    policies = ["gf16", "fp16", ODD]
    given = folder, folder / "text.txt", policies, folder / "out"
    with real_figures():
        results = gf.runner.evaluate(*given, tokens=50, context=16, progress=False)
    return folder, tensors, results


def test_figures_match_the_whole_model_run_by_hand(hot):
    folder, tensors, results = hot
    reference = special.log_softmax(
        [reference_logits("gpt_neox", w, tensors)[:-1] for w in WINDOWS], -1
    )
    losses = -np.take_along_axis(reference, WINDOWS[:, 1:, None], -1).mean((1, 2))
    base = results["arms"]["fp32"]
    assert (results["windows"], results["tokens"]) == (3, 48)
    assert (base["loss"], base["perplexity"]) == pytest.approx(
        (losses.mean(), np.exp(losses.mean())), rel=1e-3
    )
    assert tuple(base["intervals"]["loss"].values()) == pytest.approx(
        stats.ttest_1samp(losses, 0).confidence_interval(), rel=3e-3
    )

    model = gf.models.load_pretrained(folder)
    gf.nn.set_policy(model, gf.Precision(matmul="e5m2"))
    low = special.log_softmax(np.float64(jax.jit(lambda m: m(WINDOWS))(model))[:, :-1], -1)
    arm = results["arms"][ODD]
    assert arm["kl"] == pytest.approx(
        (np.exp(reference) * (reference - low)).sum(-1).mean(), rel=0.02
    )
    assert arm["top1"] == pytest.approx((low.argmax(-1) == reference.argmax(-1)).mean(), abs=0.03)
    assert arm["bits"] == 8


def test_the_kv_cache_costs_its_codes_and_scales_for_each_token(tmp_path):
    folder = write_checkpoint(tmp_path, "llama")  # 2 blocks, each with one head of 8 for keys
    policies = {"int4": {"cache": "int4"}, "some": [{"layers": "blocks.0.*", "keys": "e4m3"}]}
    checkpoint = Checkpoint(folder)
    model = Pretrained(checkpoint, [np.zeros(16, np.int32)])
    sizes = [
        model.kv_bytes_per_token(model.resolve(p).plan) for p in read_policies(policies).values()
    ]
    assert sizes == [2 * 2 * 8 * 4, 2 * 2 * (8 / 2 + 4), 8 + 3 * 8 * 4]


def test_each_policy_is_shown_and_stored_as_it_comes_and_a_repeated_call_resumes(hot, capsys):
    folder, _, whole = hot
    given = folder, folder / "text.txt", ["gf16", "fp16", ODD], folder / "resumed"
    options, calls = {"tokens": 50, "context": 16}, []

    def counted(logits):
        calls.append(1)
        if len(calls) == 8:  # in the second window of fp16
            raise KeyboardInterrupt
        return Predictions(logits)

    with mock.patch("gfjax.evaluation.measurements.Predictions", counted):
        with pytest.raises(KeyboardInterrupt):
            gf.runner.evaluate(*given, **options)
        loss, delta = whole["arms"]["fp32"]["loss"], whole["arms"]["gf16"]["delta"]["mean"]
        assert f"fp32: loss {loss:.5f}\ngf16: Δ loss {delta:+.5f}, KL" in capsys.readouterr().err
        assert gf.runner.evaluate(*given, **options) == whole
        assert len(calls) == 4 * 3 + 1
        with mock.patch.object(Pretrained, "call", side_effect=AssertionError):
            assert gf.runner.evaluate(*given, **options) == whole
        for file in (folder / "resumed/measurements").iterdir():
            file.write_text(file.read_text().replace("3", "4"))
        assert gf.runner.evaluate(*given, **options) == whole
    other = gf.runner.evaluate(*given[:2], [], given[3], **options | {"context": 8, "tokens": 48})
    assert other["arms"]["fp32"]["loss"] != loss


def test_the_report_plots_the_ranges_of_the_worst_and_the_broken_unless_asked_for_all(hot):
    folder, _, _ = hot

    def plotted(**options):
        given = folder, folder / "text.txt", ["gf16", "fp16", "e8m15"], folder / "ranges"
        gf.runner.evaluate(*given, tokens=50, context=16, progress=False, **options)
        page = (folder / "ranges/report.html").read_text(encoding="utf-8")
        return re.findall(r"<summary>(\w+)", page.partition("Values against")[2].split("<h2>")[0])

    assert plotted() == ["gf16", "fp16"]
    assert plotted(ranges=True) == ["fp32", "gf16", "fp16", "e8m15"]


def test_the_params_role_rounds_the_checkpoints_weights(tmp_path):
    rounded = {name: np.asarray(gf.quantize(x, "e5m6")) for name, x in tensors_of("gpt2").items()}
    folder = write_checkpoint(tmp_path, "gpt2")
    policies = {"stored": {"params": "e5m6"}}
    results = gf.runner.evaluate(folder, folder / "text.txt", policies, tokens=16, progress=False)
    logits = special.log_softmax(reference_logits("gpt2", WINDOWS[0], rounded), -1)
    expected = -logits[np.arange(15), WINDOWS[0, 1:]].mean()
    assert results["arms"]["stored"]["loss"] == pytest.approx(expected, abs=1e-5)
    assert results["arms"]["fp32"]["loss"] != pytest.approx(expected, abs=1e-4)


def test_the_scores_are_named_as_the_cause_and_names_stay_text(hot):
    folder, _, results = hot
    fp16 = results["arms"]["fp16"]
    assert (fp16["status"], fp16["loss"], fp16["kl"]) == ("diverged", None, None)
    assert fp16["first_nonfinite"] == {"layer": "blocks.1.attn.scores", "role": "outputs"}
    assert next(iter(results["arms"]["gf16"]["kl_by_kind"])) == "blocks.*.attn.scores"
    assert "the cause is blocks.*.attn.scores" in results["finding"]
    assert (
        json.loads((folder / "out/results.json").read_text(), parse_constant=pytest.fail) == results
    )
    page = (folder / "out/report.html").read_text(encoding="utf-8")
    assert "beginning in the outputs of blocks.1.attn.scores" in page
    assert "<script>" not in page and "&lt;script&gt;" in page


def command(capsys, folder, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["eval", str(folder), "--text", str(folder / "text.txt"), *arguments])
    return stop.value.code, *capsys.readouterr()


def test_the_command_prints_each_policy_as_it_was_typed(hot, capsys):
    sizes = ("--tokens", "48", "--context", "16", "--policy", "GF16")
    printed = json.loads(command(capsys, hot[0], *sizes, "--json")[1])
    assert (printed["schema"], list(printed["arms"])) == (1, ["fp32", "GF16"])
    assert printed["arms"]["GF16"]["loss"] == hot[2]["arms"]["gf16"]["loss"]
    assert f"{printed['arms']['GF16']['loss']:.5f}" in command(capsys, hot[0], *sizes)[1]


@pytest.mark.slow
@pytest.mark.sample
def test_named_arms_score_windows_that_start_with_bos_and_continue_a_prompt(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, "gpt2", bos_token_id=39)
    given = "--tokens", "32", "--context", "16", "--bos", "--sample", "w3 w4"
    given += "--policy", "low={layers: embed, params: e5m2}"
    arms = json.loads(command(capsys, folder, *given, "--json")[1])["arms"]
    printed = command(capsys, folder, *given)[1]
    rounded = tensors_of("gpt2")
    rounded["wte.weight"] = rounded["wte.weight"].astype(ml_dtypes.float8_e5m2)
    for name, tensors in (("fp32", None), ("low", rounded)):
        for text, loss in zip(
            WINDOWS.ravel()[:30].reshape(2, 15), arms[name]["by_window"]["loss"], strict=True
        ):
            logits = special.log_softmax(reference_logits("gpt2", [39, *text], tensors), -1)
            assert loss == pytest.approx(-logits[np.arange(15), text].mean(), abs=1e-5)
        tokens = [39, 3, 4]
        while len(tokens) < 32:
            tokens.append(reference_logits("gpt2", tokens, tensors)[-1].argmax())
        assert arms[name]["sample"] == "".join(f" w{token}" for token in tokens[3:])
        assert f"  {name}: {arms[name]['sample']!r}" in printed
    assert arms["low"]["sample"] != arms["fp32"]["sample"]


def test_a_difference_that_few_windows_cannot_bound_is_inconclusive(hot, capsys):
    sizes = ("--tokens", "32", "--context", "16", "--policy", "gf16")
    printed = command(capsys, hot[0], *sizes)[1]
    assert printed.count("inconclusive") == 2 and "The margin is 0.01 nats per token." in printed
    (again,) = (shlex.split(line) for line in printed.splitlines() if "gfjax eval" in line)
    with pytest.raises(SystemExit):
        main([*again[1:], "--json"])
    more = json.loads(capsys.readouterr().out)
    assert (list(more["arms"]), more["context"]) == (["fp32", "gf16"], 16)
    assert more["max_windows"] == len(TEXT.split()) // 16
    arm = json.loads(command(capsys, hot[0], *sizes, "--margin", "99", "--json")[1])["arms"]["gf16"]
    assert (arm["verdict"], arm["equivalent"]) == ("equivalent", True)


def test_automatic_tokens_go_only_to_open_policies_and_sample_the_whole_text(hot, tmp_path):
    """The text's first half is one word over and over, and so tells nothing of the second."""
    words = [3] * 480 + list(np.random.default_rng(0).integers(0, 39, 480))
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{word}" for word in words))

    def evaluate(tokens, margin):
        policies = {"same": "fp32", "gf16": "gf16", "nan": "fp16"}
        options = {"tokens": tokens, "context": 16, "margin": margin, "progress": False}
        return gf.runner.evaluate(hot[0], text, policies, **options)

    whole = evaluate(960, 0.01)["arms"]
    truth = whole["gf16"]["delta"]["mean"]
    found = evaluate("auto", abs(truth))  # on the margin, so that no count can settle it
    base, same, gf16, nan = found["arms"].values()
    assert [len(arm["by_window"]["loss"]) for arm in (base, same, gf16, nan)] == [60, 32, 60, 32]
    assert sorted(base["by_window"]["loss"]) == sorted(whole["fp32"]["by_window"]["loss"])
    assert 10 < len(set(same["by_window"]["loss"])) < 24
    assert (same["verdict"], same["open"], same["loss"]) == ("equivalent", False, base["loss"])
    assert (nan["verdict"], gf16["open"]) == ("diverged", True)
    losses = base["by_window"]["loss"], gf16["by_window"]["loss"]
    expected = gf.analysis.paired(*losses, abs(truth), max_seeds=60, comparisons=3)
    assert (*gf16["delta"].values(), gf16["verdict"]) == expected
    assert "At the end of the text, gf16 may still be either" in found["finding"]
    assert "windows" in repr(found).splitlines()[0] and "hold together" in repr(found)
    assert evaluate("auto", 99)["tokens"] == 32 * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", "33"], "context must be a whole number from 2 to 32"),
        (["--tokens", "8", "--context", "16"], "do not fill a window"),
        (["--tokens", "all"], "--tokens is a whole number, or auto"),
        (["--policy", "gf61"], "did you mean 'gf16'"),
        (["--policy", "{layers: blocks.7, matmul: gf16}"], "matches no layer"),
        (["--policy", "fp8-delayed"], "no state to keep it in"),
        (["--text", "short.txt"], "shorter than one window"),
        (["--text", str(ROOT / "tests/promises/schema-1/run/metrics.csv")], "is a CSV table"),
        (["--policy", "a=gf16", "--policy", "a=bf16"], "two policies are named 'a'"),
        (["--policy", "a="], "a name but no policy"),
        (["--policy", "fp32=gf16"], "is the baseline's"),
        (["--bos"], "names no bos_token_id"),
        (["--revision", "main"], "a folder has no revisions"),
        (["--sample", ""], "has 0 tokens; it needs from 1 to 31"),
        (["--sample", "w1 " * 32], "has 32 tokens"),
        (["--out", "."], "would be overwritten"),
    ],
)
def test_mistakes_exit_with_status_2(hot, arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("w1 w2 w3")
    (tmp_path / "report.html").write_text("mine")
    code, out, err = command(capsys, hot[0], *arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(hot, tmp_path):
    config = json.loads((hot[0] / "config.json").read_text()) | {"vocab_size": 10**9}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 2**14}))
    with pytest.raises(gf.GfjaxError, match=r"needs about 131,\d{3}\.\d GB"):
        gf.runner.evaluate(tmp_path, hot[0] / "text.txt", ["gf16"])


def test_a_column_of_json_lines_scores_as_the_text_does(hot, tmp_path, capsys):
    def command(name, *arguments):
        with pytest.raises(SystemExit):
            main([name, str(folder), *arguments])
        return capsys.readouterr()

    (folder, _, results), path, out = hot, tmp_path / "one.jsonl", f"--out={tmp_path / 'out'}"
    path.write_text(json.dumps({"text": "w1", "body": TEXT}))
    text = f"--text={path}", "--tokens=50", "--context=16"
    scored = json.loads(command("eval", *text, "--field=body", "--json").out)
    assert scored["sha256"] == results["sha256"]
    assert "has no field 'a'" in command("search", *text, "--max-kl=1", "--field=a", out).err
    policy = "--policy={weights: {format: int4, scale: channel, rounding: gptq}}"
    calibration = f"--calibration={path}", "--calibration-field=b"
    assert "has no field 'b'" in command("export", policy, *calibration, out).err
