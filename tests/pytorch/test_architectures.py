"""transformers' models, imported, against themselves in PyTorch."""

import jax
import numpy as np
import pytest

import gfjax as gf
from tests.pytorch.architectures import FAMILIES, as_tensors, assert_close, build, torch

pytestmark = pytest.mark.peers
SAMPLES = ("distilbert", "resnet", "llama")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.sample] if n in SAMPLES else []) for n in FAMILIES]
)
def test_outputs_match_at_two_shapes_and_each_linear_layer_has_its_own_name(name):
    module, inputs = build(name)
    apply, params = gf.from_torch(module)
    ran = set()
    for batch in (inputs(2, 7), inputs(1, 12)):
        found = apply(params, batch)
        hooks = [
            layer.register_forward_hook(lambda *_, path=path: ran.add(path))
            for path, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d)
        ]
        expected = {k: y for k, y in module(**as_tensors(batch)).items() if torch.is_tensor(y)}
        for hook in hooks:
            hook.remove()
        assert expected
        for key, y in expected.items():
            assert_close(found[key], y)
    plan = gf.plan(apply, "gf16", params, batch)
    assert ran <= plan.layers.keys()
    assert plan.reach() == 1


@pytest.mark.parametrize("name", ["bert", "convnext", "mixtral"])
def test_gradients_match(name):
    """BERT's table is tied to its head, and its padding row takes no gradient as a table."""
    module, inputs = build(name)
    batch = inputs(2, 7)
    if name == "bert":
        batch["input_ids"][1, 2] = module.config.pad_token_id
    apply, params = gf.from_torch(module)
    found = jax.jit(jax.grad(lambda p: (apply(p, batch)["logits"] ** 2).mean()))(params)
    module(**as_tensors(batch)).logits.square().mean().backward()
    largest = max(p.grad.abs().max().item() for p in module.parameters())
    for key, p in module.named_parameters():
        np.testing.assert_allclose(found[key], p.grad, rtol=1e-3, atol=1e-6 * largest, err_msg=key)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_is_two_matmuls_and_its_mask_survives_a_format_without_infinity(implementation):
    module, inputs = build("bert", attn_implementation=implementation, num_hidden_layers=1)
    (apply, params), batch = gf.from_torch(module), inputs(2, 7)
    layers = gf.plan(apply, "gf16", params, batch).layers
    assert [name for name in layers if "matmul" in name] == [
        f"bert.encoder.layer.0.attention.matmul{n}" for n in (1, 2)
    ]
    low = jax.jit(gf.simulate(apply, gf.Precision(arithmetic="e4m3")))
    changed = {**batch, "input_ids": np.where(batch["attention_mask"], batch["input_ids"], 9)}
    first, second = (low(params, each)["logits"][0, :-2] for each in (batch, changed))
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_bfloat16_module_keeps_its_type_and_computes_in_float32(name):
    module, inputs = build(name, num_hidden_layers=1)
    (apply, params), batch = gf.from_torch(module.bfloat16()), inputs(2, 7)
    found = apply(params, batch)["logits"]
    assert {str(x.dtype) for x in params.values()} == {"bfloat16"}
    assert_close(found, module.float()(**as_tensors(batch)).logits)


def test_experts_in_a_python_loop_are_refused_with_the_setting_that_works():
    module, inputs = build("mixtral", experts_implementation="eager", num_hidden_layers=1)
    apply, params = gf.from_torch(module)
    with pytest.raises(gf.GfjaxError, match=r"mlp.experts \(MixtralExperts\).*'grouped_mm'"):
        apply(params, inputs(2, 7))
    module.set_experts_implementation("grouped_mm")
    found = apply(params, inputs(2, 7))["logits"]
    assert_close(found, module(**as_tensors(inputs(2, 7))).logits)
