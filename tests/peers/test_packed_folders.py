"""Packed folders between gfjax and transformers with compressed-tensors, in both directions."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import gfjax as gf
from tests.packed_models import POLICIES, WINDOWS, calibration, evaluate, export, write_model

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))


def source_for(folder, family, is_running):
    """Products of bfloat16 weights meet ties, at which the last bit of a sum tips an activation."""
    return write_model(folder, family, **{"dtype": "float32"} if is_running else {})


def assert_same_loss(results, arm, theirs, is_narrow, is_running):
    within = theirs * 2**-8 if is_narrow else 0.002 if is_running else 1e-5
    assert results["arms"][arm]["loss"] == pytest.approx(theirs, abs=within)


def their_loss(folder, dtype, *, then_float32=False):
    """With the weights that it has unpacked, which its first call does."""
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    loading["missing_keys"].discard("model.embed_tokens.embed_scale")  # Gemma's constant
    assert not any(loading.values())
    with torch.no_grad():
        if then_float32:
            model(torch.from_numpy(WINDOWS))
            for x in model.parameters():
                x.data = x.data.float()
        losses = [model(x, labels=x).loss.item() for x in torch.from_numpy(WINDOWS[:, None])]
    return np.mean(losses), {name: x.float().numpy() for name, x in model.state_dict().items()}


CASES = [
    *(("llama", name) for name in POLICIES if name != "uint4"),
    pytest.param("llama", "uint4", marks=pytest.mark.sample),
    *(("gpt_neox", name) for name in ("uint4", "fp8 in tiles", "int8 with the head", "nvfp4")),
    *(("phi3", name) for name in ("uint5 by tensor", "fp8, static", "nvfp4", "nvfp4, gptq")),
    *((family, "uint4 with both ends") for family in ("qwen2", "qwen3", "gemma3_text", "olmo2")),
]


@pytest.mark.parametrize(("family", "name"), CASES)
def test_transformers_gives_an_exports_loss(family, name, tmp_path):
    policy = POLICIES[name]
    is_running = "activations" in str(policy) or "cache" in str(policy)
    source = source_for(tmp_path / "model", family, is_running)
    facts = export(source, tmp_path / "packed", policy)
    is_narrow = "load it in that type" in str(facts["notes"])
    loss, weights = their_loss(tmp_path / "packed", "auto" if is_narrow else "float32")
    assert_same_loss(evaluate(tmp_path / "packed", source), "fp32", loss, is_narrow, is_running)
    if is_running or "smooth" in name:
        results = evaluate(source, source, {"arm": policy}, **calibration(source, policy))
        assert_same_loss(results, "arm", loss, is_narrow, is_running)

    export(source, tmp_path / "plain", policy, packed=False)
    is_shared = "upper scale" in str(facts["notes"])
    rtol = 2**-7 if is_narrow else 2**-22 if "smooth" in name else 0
    for key, expected in load_file(tmp_path / "plain/model.safetensors").items():
        found = weights[key.replace("embed_out", "lm_head")]
        if is_shared and "mlp" in key:
            assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)
        elif not (is_shared and "gptq" in name):
            np.testing.assert_allclose(found, expected, rtol, err_msg=key)


_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor"}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
_ASYMMETRIC = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}
_TILES = _FP8 | {"strategy": "block", "block_structure": [24, 32]}


def groups(*each):
    return {"config_groups": {f"group_{i}": group for i, group in enumerate(each)}}


RECIPES = {
    **{name: {"scheme": name} for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")},
    **{name: {"scheme": name} for name in ("MXFP4", "MXFP8", "MXFP6A8")},
    "static": groups(
        {"targets": ["Linear"], "weights": _INT8, "input_activations": _INT8 | {"symmetric": False}}
    ),
    "mixture": groups(
        {"targets": ["Linear"], "weights": _ASYMMETRIC},
        {"targets": ["re:.*k_proj"], "weights": _TILES},
        {"targets": ["model.layers.1.self_attn.k_proj"], "weights": _INT8},
    ),
    "kv cache": {"scheme": "FP8", "kv_cache_scheme": _FP8},
}


def compress(source, out, recipe):
    import torch
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source)
    batches = [{"input_ids": x} for x in torch.from_numpy(WINDOWS[:, ::-1].copy())]
    modifier = QuantizationModifier(ignore=["lm_head"], **recipe)
    data, tokenizer = torch.utils.data.DataLoader(batches), AutoTokenizer.from_pretrained(source)
    oneshot(model, processor=tokenizer, dataset=data, recipe=modifier, pipeline="basic")
    model.save_pretrained(out, save_compressed=True)
    (out / "tokenizer.json").write_bytes((source / "tokenizer.json").read_bytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECIPES)
def test_a_folder_of_llm_compressors_scores_as_in_transformers(name, tmp_path):
    is_running = not name.startswith(("NV", "MX", "mixture"))
    source, out = source_for(tmp_path / "model", "llama", is_running), tmp_path / "theirs"
    compress(source, out, RECIPES[name])
    is_narrow = name.startswith(("NV", "MX"))
    is_exact = name.startswith("MX")  # bfloat16 holds those weights, but would tip activations
    loss, _ = their_loss(out, "auto" if is_narrow else "float32", then_float32=is_exact)
    assert_same_loss(evaluate(out, source), "fp32", loss, is_narrow and not is_exact, is_running)


@pytest.mark.filterwarnings("ignore")
def test_its_nvfp4_activations_are_refused(tmp_path):
    source, out = write_model(tmp_path / "model"), tmp_path / "theirs"
    compress(source, out, {"scheme": "NVFP4"})
    with pytest.raises(gf.GfjaxError, match="input_activations: they are NVFP4"):
        evaluate(out, source)
