"""The scan over stacked blocks, against the same decoder with each block written out."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.analysis.instrumentation import first_nonfinite
from gfjax.models.stacked import look_up
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import training_of
from gfjax.runner.training import probes
from gfjax.runner.training.probes import (
    NextStep,
    _check_step,
    _tally_step,
    first_nonfinite_in,
    sample_step,
)
from gfjax.runner.training.step import evaluate_batch, initial_state, step_arguments, train_step
from tests.support import assert_same_bits, equations, matmul_types, normal, on_grid, sweep

VOCAB, SIZES = 20, {"width": 8, "heads": 2, "context": 4}
BATCH = np.random.default_rng(0).integers(0, VOCAB, (3, 5), np.int32)
TRUNCATED = {"format": "e4m3", "rounding": "toward_zero"}


def delayed(history):
    return {"format": "e4m3", "scale": {"block": "tensor", "history": history}}


def prepared(policy, layers=4, **train):
    arms = {"a": {"policy": policy, "train": train}}
    experiment = load_config({"model": SIZES | {"layers": layers}, "arms": arms})
    return experiment.architecture(VOCAB), experiment.arms["a"]


def first_state(architecture, arm):
    weights = architecture.initial_weights(0)._replace(histories=arm.histories())
    return initial_state(arm.method, weights, arm.precisions(0.0).stores, arm.train, 0)


def first_step(architecture, arm):
    return NextStep.of(arm, first_state(architecture, arm), arm.precisions(0.0), BATCH, 0, 0)


def step_call(architecture, arm, steps=1):
    given = first_state(architecture, arm), arm.precisions(0.0, training=True)
    return architecture, arm.method, *given, *step_arguments(arm.train, [BATCH] * steps, 0, 0)


def unstacked(architecture, tree):
    return architecture.stacking.unstack(jax.device_get(tree))


def loss_of(model):
    logits = model(BATCH[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, BATCH[:, 1:]).mean()


def written_out(layers=4):
    return gf.models.Transformer(vocab=VOCAB, layers=layers, **SIZES, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("per_block", "spans"),
    sweep(
        [
            (["e5m2", "gf16", "e4m3", "bf16"], 1),
            ([TRUNCATED, "e5m2", "gf16", TRUNCATED], 3),
            (["e5m2", TRUNCATED, "gf16", TRUNCATED], 1),
        ],
        quick=np.s_[2:],
    ),
    ids=["one kind", "runs of a kind", "alternating kinds"],
)
def test_each_block_gets_its_own_precision_forward_and_backward(per_block, spans):
    policy = [{"layers": f"blocks.{i}", "matmul": each} for i, each in enumerate(per_block)]
    architecture, arm = prepared(policy)
    assert len(arm.precisions(0.0).rounders["blocks.*.mlp.up"].spans) == spans
    state, losses = train_step(*step_call(architecture, arm))
    model = written_out()
    gf.nn.set_policy(model, arm.plan.policy)
    loss, gradient = nnx.jit(nnx.value_and_grad(loss_of))(model)
    assert float(losses[0]) == pytest.approx(float(loss), abs=1e-6)
    found, expected = unstacked(architecture, state.gradient), architecture.by_path(gradient)
    assert found.keys() == expected.keys()
    for path in (path for path in found if path.endswith("kernel")):
        # A wrong format in any block gives under 40 dB.
        assert gf.compare(expected[path], found[path]).sqnr_db > 90, path


@pytest.mark.slow
def test_stored_formats_and_histories_stay_with_their_blocks():
    policy = [
        {"layers": "blocks.1.mlp", "storage": "e5m2"},
        {"layers": "blocks.2.mlp.up", "params": "bf16"},
        {"layers": "blocks.0.attn.qkv", "weights": delayed(2)},
        {"layers": "blocks.2.attn.qkv", "weights": delayed(5)},
    ]
    architecture, arm = prepared(policy, layers=3)
    before = unstacked(architecture, first_state(architecture, arm).weights.params)
    state, _ = train_step(*step_call(architecture, arm, steps=3))
    params, _, histories, _ = unstacked(architecture, state.weights)
    kernels = [params[f"blocks.{i}.mlp.up.kernel"] for i in range(3)]
    assert [on_grid(x, "e5m2") for x in kernels] == [False, True, False]
    assert [on_grid(x, "bf16") for x in kernels] == [False, True, True]
    rows = {path: history["weights"] for path, history in histories.items()}
    assert {path: len(row) - 1 for path, row in rows.items()} == {
        "blocks.0.attn.qkv": 2,
        "blocks.2.attn.qkv": 5,
    }
    # The newest comes first, after the one in force.
    assert rows["blocks.2.attn.qkv"][3] == abs(before["blocks.2.attn.qkv.kernel"]).max()
    assert all(row[0] == row[1:].max() for row in rows.values())


def test_blocks_with_the_same_weights_draw_their_own_noise():
    architecture, arm = prepared({"params": {"format": "e5m2", "rounding": "stochastic"}}, 2)
    weights = architecture.initial_weights(0)
    path = "blocks.*.mlp.up.kernel"
    weights.params[path] = jnp.full_like(weights.params[path], 1.125)
    state = initial_state(arm.method, weights, arm.precisions(0.0).stores, arm.train, 0)
    first, second = np.asarray(state.weights.params[path])
    assert np.unique(first).tolist() == [1, 1.25] and 0.35 < np.mean(first != second) < 0.65


@pytest.mark.slow
def test_telemetry_names_each_block_and_counts_what_the_library_does():
    policy = [{"layers": "blocks.0", "compute": "e4m3"}, {"layers": "blocks.1", "compute": "e3m2"}]
    architecture, arm = prepared(policy, layers=2)
    sample = sample_step(architecture, arm, first_step(architecture, arm))
    expected = nnx.jit(gf.analysis.telemetry(loss_of, arm.plan.policy))(written_out(2))
    assert list(sample) == list(expected)
    for layer, roles in expected.items():
        for role, facts in roles.items():
            keys = ("count", "underflow", "subnormal")
            assert [sample[layer][role][key] for key in keys] == [facts[key] for key in keys]


NARROW = {"exp_bits": 2, "man_bits": 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "role", "bias", "programs"),
    [("blocks.1.mlp.up", "weights", 9, 1), ("blocks.0.attn.out", "gradients", 40, 2)],
)
def test_a_divergence_is_found_without_telemetry_where_telemetry_finds_it(
    layer, role, bias, programs
):
    policy = ["gf16", {"layers": layer, role: NARROW | {"bias": bias}}]
    architecture, arm = prepared(policy, layers=2)
    given = first_step(architecture, arm)
    with mock.patch.object(probes, "_check_step", wraps=_check_step) as check:
        found = first_nonfinite_in(architecture, arm, given)
    assert found == first_nonfinite(sample_step(architecture, arm, given))
    assert (found, check.call_count) == ({"layer": layer, "role": role}, programs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        lambda layers: ["golden", {"storage": "gf16"}],
        lambda layers: [
            {"layers": f"blocks.{i}", "matmul": TRUNCATED} for i in range(0, layers, 2)
        ],
    ],
    ids=["golden", "alternating kinds"],
)
def test_no_program_grows_with_depth(policy):
    def sizes(layers):
        architecture, arm = prepared(policy(layers), layers)
        call = step_call(architecture, arm)
        weights, precisions = call[2].weights, call[3]
        watched = NextStep.of(arm, call[2], precisions, BATCH, 0, 0)
        programs = (
            train_step.trace(*call),
            evaluate_batch.trace(architecture, weights, precisions.rounders, BATCH, 0, 0),
            _tally_step.trace(architecture, watched),
            _check_step.trace(architecture, watched, False),
        )
        return [sum(1 for _ in equations(program.jaxpr)) for program in programs]

    assert sizes(4) == sizes(12)


def test_the_gradient_of_a_look_up_is_a_scatters():
    table, cotangent = normal(0, 9, 3), np.round(normal(1, 40, 3) * 64)  # so that sums are exact
    indices = np.random.default_rng(0).choice([1, 2, 3, 5, 7], 40).astype(np.int32)
    expected = np.zeros_like(table)
    np.add.at(expected, indices, cotangent)
    gradient = jax.jit(jax.grad(lambda table, i: (look_up(table, i) * cotangent).sum()))
    assert_same_bits(gradient(table, indices), expected)


class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def _gpu(self, monkeypatch):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def traced(self, policy, **train):
        # Its own depth, so that no program traced for a CPU is found.
        return train_step.trace(*step_call(*prepared(policy, layers=7, **train)))

    @pytest.mark.parametrize(
        ("policy", "train", "expected"),
        [
            ("gf16", {}, "tf32"),
            ("e4m3", {}, "bf16"),
            ("e7m12", {}, "fp32"),
            ("gf16", {"tensor_cores": False}, "fp32"),
            ({"compute": "gf16", "tensor_cores": False}, {}, "fp32"),
        ],
    )
    def test_the_step_multiplies_in_the_carrier_and_has_no_scatter(self, policy, train, expected):
        traced = self.traced(policy, **train)
        assert set(matmul_types(traced, "cuda")) == {expected}
        assert not any("scatter" in eqn.primitive.name for eqn in equations(traced.jaxpr))

    def test_validation_and_probes_keep_float32_sums(self):
        architecture, arm = prepared("gf16", layers=7)
        given = architecture.initial_weights(0), arm.precisions(1.0).rounders, BATCH, 0, 0
        assert set(matmul_types(evaluate_batch.trace(architecture, *given), "cuda")) == {"fp32"}

    def test_arms_split_by_carrier_and_no_further(self):
        names = ("bf16", "e4m3", "e5m2", "fp16", "e4m9", "gf16", "tf32", "fp32", "e7m12")
        programs = [
            jax.tree.structure(prepared(name)[1].precisions(0.0, training=True)) for name in names
        ]
        assert list(map(programs.index, programs)) == [0, 0, 0, 3, 3, 5, 5, 7, 7]

    def test_the_flag_is_in_the_id_only_where_it_changes_the_program(self, monkeypatch):
        def differs(policy):
            on, off = (prepared(policy, tensor_cores=flag)[1] for flag in (True, False))
            return training_of(on) != training_of(off)

        assert differs("gf16") and not differs("fp32")
        monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
        assert not differs("gf16")
