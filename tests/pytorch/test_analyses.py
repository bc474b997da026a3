"""An imported module is a model like any other: the passes, the scans and the costs take it."""

import copy

import jax
import numpy as np
import pytest

import gfjax as gf
from tests.pytorch.architectures import as_tensors, assert_close, build, normal, torch

pytestmark = pytest.mark.peers
INT4 = gf.Quantizer("int4", scale="channel")


def loaded(module, params):
    module = copy.deepcopy(module)
    module.load_state_dict({k: torch.tensor(np.asarray(x)) for k, x in params.items()}, False)
    return module


@pytest.fixture(scope="module")
def encoder():
    module, inputs = build("distilbert", n_layers=1)
    apply, params = gf.from_torch(module)
    first = inputs(4, 9)
    others = [{**first, "input_ids": (first["input_ids"] + n) % 50} for n in range(4)]
    return module, apply, [(params, each) for each in others]


def test_a_rule_rounds_what_pytorch_does_with_hooks_on_that_submodule(encoder):
    module, apply, [(params, batch), *_] = encoder
    policy = gf.Policy(
        gf.Rule("distilbert.transformer.layer.*.ffn.lin2", gf.Precision(matmul="bf16"))
    )
    twin = copy.deepcopy(module)
    layer = twin.distilbert.transformer.layer[0].ffn.lin2
    layer.weight.data = layer.weight.data.bfloat16().float()
    layer.register_forward_pre_hook(lambda _, args: args[0].bfloat16().float())
    found = jax.jit(gf.simulate(apply, policy))(params, batch)["logits"]
    assert_close(found, twin(**as_tensors(batch)).logits, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(found, module(**as_tensors(batch)).logits, 1e-5)


@pytest.mark.parametrize("name", ["distilbert", "resnet", "mixtral"])
def test_gptqs_weights_beat_the_nearest_ones_and_both_load_into_the_module(name):
    module, inputs = build(name, num_hidden_layers=1)
    (apply, params), batch = gf.from_torch(module), inputs(8, 12)
    plan = gf.plan(apply, gf.Precision(weights=INT4), params, batch)
    nearest = gf.optim.round_params(params, plan, role="weights")
    expected = jax.jit(gf.simulate(apply, plan))(params, batch)["logits"]
    assert_close(expected, loaded(module, nearest)(**as_tensors(batch)).logits)

    precision = gf.Precision(weights=gf.Quantizer(INT4, rounding="gptq"))
    better, policy = gf.quantize_model(apply, precision, [(params, batch)])
    found = jax.jit(gf.simulate(apply, policy))(better, batch)["logits"]
    assert_close(found, loaded(module, better)(**as_tensors(batch)).logits)
    exact = apply(params, batch)["logits"]
    assert np.linalg.norm(found - exact) < np.linalg.norm(expected - exact)


def test_a_calibrated_scale_comes_from_the_submodules_largest_input(encoder):
    module, apply, batches = encoder
    seen = []
    with module.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0].abs().max())):
        for _, batch in batches[:2]:
            module(**as_tensors(batch))
    precision = gf.Precision(activations=gf.Quantizer("int8", scale="calibrated"))
    policy = gf.calibrate(apply, gf.Rule("classifier", precision), batches[:2])
    scale = policy.precision("classifier").activations.scale.value
    np.testing.assert_allclose(scale, max(seen).item() / 127, rtol=1e-5)


def test_telemetry_counts_each_submodules_values(encoder):
    module, apply, [(params, batch), *_] = encoder
    measure = gf.analysis.telemetry(lambda p, b: apply(p, b)["logits"].sum(), "e4m3")
    stats = jax.jit(measure)(params, batch)
    assert stats["pre_classifier"]["weights"]["count"] == module.pre_classifier.weight.numel()


def test_a_searched_schedule_meets_its_budget_on_unseen_inputs(encoder, tmp_path):
    _, apply, batches = encoder
    options = {"args": batches[0], "held_out": batches[1:], "formats": "e4m3,gf16"}
    assert gf.runner.search(apply, tmp_path, max_kl=1e-5, **options)["met"]
    low = jax.jit(gf.simulate(apply, gf.Policy.load(tmp_path / "policy.yaml")))
    p, q = (jax.nn.log_softmax(f(*batches[1])["logits"]) for f in (apply, low))
    assert 0 < (np.exp(p) * (p - q)).sum(-1).mean() < 2e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(4, 3, 2, bidirectional=True),
        lambda: torch.nn.GRU(4, 3),
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
    ids=["lstm", "gru", "encoder"],
)
def test_a_policy_reaches_every_matmul_of_pytorchs_own_layers(make):
    module, x = make().eval(), normal(3, 2, 4)
    apply, params = gf.from_torch(module)
    assert_close(apply(params, x)[0], module(torch.tensor(x))[0])
    plan = gf.plan(apply, "gf16", params, x)
    assert plan.reach() == 1
    assert all(plan.evidence.uses[key] for key, weight in params.items() if weight.ndim == 2)
