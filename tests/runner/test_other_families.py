"""`eval` and `search` on families that our decoder lacks, against transformers itself."""

import json
import subprocess
import sys

import numpy as np
import pytest

import gfjax as gf
from gfjax.errors import GfjaxError
from gfjax.models.other_families import open_checkpoint
from tests.checkpoints import TEXT, TOKENIZER, write_checkpoint
from tests.runner.test_conversations import PLAIN, TURNS, by_hand, records, write

WINDOWS = np.array([int(word[1:]) for word in TEXT.split()[:48]]).reshape(3, 16)
OPTIONS = {"tokens": 48, "context": 16, "progress": False}
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_WIDE = {"intermediate_size": 24, "max_position_embeddings": 32}
_EXPERTS = _WIDE | {"num_key_value_heads": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "max_position_embeddings": 32},
    "bloom": {},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "phi": _WIDE,
    "gemma": _WIDE | {"num_key_value_heads": 1, "head_dim": 8},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "mamba": {"state_size": 4},
}


def saved(folder, kind, task="CausalLM", **changes):
    """A tiny model with weights that are large enough to matter, and our tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | changes)
    module = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    module.requires_grad_(False)
    for x in module.parameters():
        x.add_(0.2 * torch.randn_like(x))
    module.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "text.txt").write_text(TEXT)
    return module


def loss_of(module, windows, labels=None):
    import torch

    tokens = torch.tensor(windows)
    return float(module(tokens, labels=tokens if labels is None else torch.tensor(labels)).loss)


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_our_own_families_need_no_pytorch_and_others_name_the_extra(tmp_path):
    ours, other = (write_checkpoint(tmp_path / name, "llama") for name in ("ours", "other"))
    with_config(other, model_type="opt")
    script = (
        "import sys; from gfjax.models.other_families import open_checkpoint\n"
        "open_checkpoint(sys.argv[1]); assert 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None; open_checkpoint(sys.argv[2])"
    )
    ended = subprocess.run([sys.executable, "-c", script, ours, other], capture_output=True)
    assert ended.stderr.decode().endswith("with its `torch` extra: pip install '.[torch]'\n")


@pytest.mark.peers
@pytest.mark.sample
def test_a_policy_gives_the_loss_of_transformers_with_weights_rounded_by_pytorch(tmp_path):
    import torch

    module = saved(tmp_path, "opt")
    policy = {"low": [{"layers": "model.decoder.layers.*.fc?", "weights": "e5m2"}]}
    results = gf.runner.evaluate(tmp_path, tmp_path / "text.txt", policy, **OPTIONS)
    float32, low = results["arms"].values()
    assert float32["loss"] == pytest.approx(loss_of(module, WINDOWS), rel=1e-5)
    rounded = [
        x for name, x in module.named_parameters() if name.endswith(("1.weight", "2.weight"))
    ]
    for x in rounded:
        x.copy_(x.to(torch.float8_e5m2).float())
    assert low["loss"] == pytest.approx(loss_of(module, WINDOWS), rel=1e-5)
    assert float32["weight_bytes"] == results["source_bytes"] == 4 * module.num_parameters()
    assert float32["weight_bytes"] - low["weight_bytes"] == 3 * sum(x.numel() for x in rounded)


@pytest.mark.peers
@pytest.mark.parametrize("kind", list(FAMILIES)[1:])
def test_the_loss_is_that_of_transformers(kind, tmp_path):
    module = saved(tmp_path, kind)
    results = gf.runner.evaluate(tmp_path, tmp_path / "text.txt", [], **OPTIONS)
    assert results["arms"]["fp32"]["loss"] == pytest.approx(loss_of(module, WINDOWS), rel=1e-5)


@pytest.mark.peers
def test_conversations_samples_and_the_report_work_as_for_our_decoder(tmp_path):
    import torch

    module = saved(folder := tmp_path / "model", "opt", num_hidden_layers=1)
    settings = {"bos_token": "w1", "eos_token": "w5", "chat_template": PLAIN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    chat = write(tmp_path / "chat.jsonl", records(TURNS))
    policies = {"low": {"matmul": "e2m1", "embeddings": "e2m1"}}
    given = folder, chat, policies, tmp_path / "out"
    float32, low = gf.runner.evaluate(*given, sample="w7 w8", progress=False)["arms"].values()
    each = [
        (loss_of(module, [x], np.where([m], [x], -100)), sum(m)) for x, m in map(by_hand, TURNS)
    ]
    losses, counts = np.transpose(each)
    assert float32["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-5)
    tokens = [7, 8]
    while len(tokens) < 32:
        tokens.append(int(module(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert float32["sample"].split() == [f"w{token}" for token in tokens[2:]]
    assert {"lm_head", "model.decoder.layers.*.fc1"} < low["kl_by_kind"].keys()
    assert "model.decoder.layers" in (tmp_path / "out/report.html").read_text()


@pytest.mark.peers
def test_gptq_rounds_a_tied_head_and_leaves_its_look_ups(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    module = saved(tmp_path, "opt", num_hidden_layers=1)
    seen = np.random.default_rng(0).integers(0, 40, (2, 16))
    np.save(other := tmp_path / "other.npy", seen.ravel())
    format = {"format": "int3", "scale": "channel", "rounding": "gptq"}
    policies = {"gptq": [{"layers": "lm_head", "weights": format}]}
    policies["scales"] = {"activations": {"format": "int8", "scale": "calibrated"}, "smooth": 0.5}
    given = tmp_path, tmp_path / "text.txt", policies
    arms = gf.runner.evaluate(*given, calibration=other, **OPTIONS)["arms"]
    assert 0 < arms["scales"]["kl"] < 0.01

    hidden = module.model.decoder(torch.tensor(seen)).last_hidden_state.reshape(-1, 16).numpy()
    params, quantizer = {"head": module.lm_head.weight.numpy().T}, gf.Quantizer(**format)
    head, _ = gf.quantize_model(
        lambda params, x: x @ params["head"], gf.Precision(weights=quantizer), [(params, hidden)]
    )
    module.lm_head.weight = torch.nn.Parameter(torch.tensor(np.array(head["head"]).T), False)
    assert arms["gptq"]["loss"] == pytest.approx(loss_of(module, WINDOWS), rel=1e-4)


@pytest.mark.peers
def test_a_search_names_the_modules_layers_and_eval_confirms_its_kl(tmp_path):
    saved(folder := tmp_path / "model", "opt", num_hidden_layers=1)
    options = {"tokens": 256, "context": 16, "progress": False}
    asked = {"formats": ["e5m2", "e5m7"], "text": folder / "text.txt", **options}
    found = gf.runner.search(folder, tmp_path / "out", max_kl=1e-3, role="weights", **asked)
    assert found["met"] and "model.decoder.layers.0.self_attn.q_proj" in found["schedule"]
    policy = {"found": str(tmp_path / "out/policy.yaml")}
    arm = gf.runner.evaluate(folder, folder / "text.txt", policy, **options)["arms"]["found"]
    assert arm["kl"] == pytest.approx(found["kl"], rel=0.3)

    scan = gf.runner.sensitivity(
        folder, tmp_path / "s", roles=["weights"], scan="gradient", **asked
    )
    estimated = scan["sensitivity"]["roles"]["weights"]["damage"]
    for layer, row in found["sensitivity"]["roles"]["weights"]["damage"].items():
        assert estimated[layer][0] == pytest.approx(row[0], rel=0.5, abs=1e-6)


@pytest.mark.peers
def test_an_older_checkpoint_with_masks_and_no_tokenizer_json_is_read(tmp_path):
    from safetensors.numpy import load_file, save_file
    from transformers import AutoTokenizer

    module = saved(tmp_path, "opt")
    tensors = {key: np.float16(x) for key, x in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.decoder.layers.0.attn.bias"] = np.ones((32, 32), bool)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").unlink()
    vocab = {token: i for i, token in enumerate(["</s>", "a", "b", "ab", "Ġ", "Ġab"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", "utf-8")
    settings = {"add_bos_token": True, "bos_token": "</s>", "tokenizer_class": "GPT2Tokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    checkpoint = open_checkpoint(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path)("ab ab b")["input_ids"]
    assert checkpoint.prompt("ab ab b").tolist() == expected == [0, 3, 5, 4, 2]
    assert checkpoint.stored_bytes == 2 * module.num_parameters()


@pytest.mark.peers
def test_a_search_by_size_counts_a_tied_table_as_eval_does(tmp_path):
    saved(folder := tmp_path / "model", "opt", num_hidden_layers=1)
    options = {"text": folder / "text.txt", "tokens": 128, "context": 16, "progress": False}
    asked = {"max_kl": 1.0, "cost": "weight-bytes", "formats": ["e5m2", "fp32"], "scan": "gradient"}
    found = gf.runner.search(folder, tmp_path / "out", **asked, **options)
    policies = {"found": str(tmp_path / "out/policy.yaml")}
    float32, arm = gf.runner.evaluate(folder, policies=policies, **options)["arms"].values()
    assert found["weight_bytes"] == arm["weight_bytes"] < 0.4 * float32["weight_bytes"]


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "task", "changes", "message"),
    [
        ("bert", "MaskedLM", {}, "BertForMaskedLM is no causal language model.*gf.from_torch"),
        ("bert", "MaskedLM", {"architectures": None}, "looks at later tokens"),
        ("opt", "SequenceClassification", {}, "is no causal language model"),
        ("t5", "Seq2SeqLM", {}, "is no causal language model"),
        ("opt", "CausalLM", {"is_encoder_decoder": True}, "is no causal language model"),
        ("opt", "CausalLM", {"num_hidden_layers": 3}, "would draw it at random"),
        ("opt", "CausalLM", {"ffn_dim": 8}, "would draw it at random"),
        ("opt", "CausalLM", {"quantization_config": {"quant_method": "awq"}}, "unquantized"),
        ("opt", "CausalLM", {"auto_map": {"AutoModelForCausalLM": "own.Own"}}, "no remote code"),
        (
            "opt",
            "CausalLM",
            {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}},
            "no remote",
        ),
    ],
)
def test_what_would_give_a_meaningless_loss_is_refused(kind, task, changes, message, tmp_path):
    saved(tmp_path, kind, task)
    with_config(tmp_path, **changes)
    (tmp_path / "own.py").write_text("raise SystemExit('remote code ran')")
    with pytest.raises(GfjaxError, match=message):
        gf.runner.evaluate(tmp_path, tmp_path / "text.txt", [], **OPTIONS)
