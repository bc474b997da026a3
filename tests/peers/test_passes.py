"""Our passes against llm-compressor's and torchao's, on a small Llama with outliers."""

import copy
import json

import numpy as np
import pytest
from scipy import special

import gfjax as gf
from tests.checkpoints import TOKENIZER

pytestmark = pytest.mark.peers

SEEN, SCORED = np.random.default_rng(0).integers(40, size=(2, 16, 64))
UINT4 = gf.Quantizer("uint4", scale=gf.Scale(64), rounding="gptq")
INT8 = gf.Quantizer("int8", scale="channel", rounding="gptq")


def in_blocks(**settings):
    return gf.Rule("blocks", gf.Precision(**settings))


def after_norms(strength):
    """llm-compressor smooths only the layers that take a norm's result."""
    return [gf.Rule(f"*.{name}", gf.Precision(smooth=strength)) for name in ("qkv", "gate", "up")]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, and the module."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=40, num_hidden_layers=2, num_key_value_heads=2, **sizes)
    module, folder = AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp("llama")
    for name, parameter in module.named_parameters():
        if "layernorm" in name:
            parameter.data.log_normal_(0, 0.8)
    module.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder, module.eval()


def logits_of(module):
    import torch

    with torch.no_grad():
        return module(torch.tensor(SCORED)).logits.numpy()


def kl(module, logits):
    exact, found = (special.log_softmax(np.float64(x), -1) for x in (logits_of(module), logits))
    return (np.exp(exact) * (exact - found)).sum(-1).mean()


def our_kl(llama, *rules):
    folder, module = llama
    decoder = gf.models.load_pretrained(folder)
    model, policy = gf.quantize_model(decoder, gf.Policy(*rules), [(SEEN,)])
    gf.nn.set_policy(model, policy)
    return kl(module, model(SCORED))


@pytest.mark.parametrize(
    ("method", "rules"),
    [
        ("gptq", [in_blocks(weights=UINT4)]),
        ("smooth", ["w8a8", *after_norms(0.5)]),
        ("smooth", ["w8a8", in_blocks(smooth="auto")]),
        (
            "smooth+gptq",
            ["w8a8", in_blocks(weights=INT8), *after_norms(0.8)],
        ),
    ],
)
def test_our_kl_is_within_5_percent_of_llm_compressors_or_lower(llama, method, rules):
    from benchmarks.llm_compressor import quantized

    theirs = kl(llama[1], logits_of(quantized(method, str(llama[0]), SEEN)))
    ours = our_kl(llama, *rules)
    assert 0.5 * theirs < ours < 1.05 * theirs


def test_smoothing_has_torchaos_factors_and_at_most_its_kl(llama):
    """torchao gives q, k and v factors of their own, and runs its GPTQ only on a GPU."""
    import torch
    from torchao.prototype.smoothquant import SmoothQuantConfig
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    module, base = (
        copy.deepcopy(llama[1]),
        Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    )
    quantize_(module.model, SmoothQuantConfig(base, "prepare", alpha=0.5))
    with torch.no_grad():
        module(torch.tensor(SEEN))
    quantize_(module.model, SmoothQuantConfig(base, "convert", alpha=0.5))

    decoder = gf.models.load_pretrained(llama[0])
    _, policy = gf.quantize_model(decoder, gf.Precision(smooth=0.5), [(SEEN,)])
    expected = 1 / module.model.layers[1].mlp.down_proj.weight.act_pre_scale.detach().numpy()
    found = policy.precision("blocks.1.mlp.down").smooth.factors
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    theirs, ours = kl(llama[1], logits_of(module)), our_kl(llama, "w8a8", in_blocks(smooth="auto"))
    assert 0.5 * theirs < ours < 1.05 * theirs
