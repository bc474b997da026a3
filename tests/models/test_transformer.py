import math
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.linalg import lowering
from gfjax.nn.program import program_of
from gfjax.nn.set_policy import layers_of
from gfjax.rounding import rounder
from tests.support import assert_same_bits, equations, on_grid

TOKENS = np.random.default_rng(0).integers(0, 11, (3, 7))
MATMULS = 2 * 6 + 1


def build(policy=None):
    model = gf.models.Transformer(
        vocab=11, layers=2, width=16, heads=2, context=6, rngs=nnx.Rngs(0)
    )
    gf.nn.set_policy(model, policy, key=jax.random.key(0))
    return model


def loss_and_gradient(model):
    def loss(model):
        with jax.numpy_rank_promotion("allow"):
            logits = model(TOKENS[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).sum()

    return nnx.value_and_grad(loss)(model)


def test_layers_have_the_promised_names_in_running_order():
    attn = [f"attn.{name}" for name in ["norm", "qkv", "rope", "scores", "softmax", "mix", "out"]]
    mlp = [f"mlp.{name}" for name in ["norm", "up", "gelu", "down"]]
    blocks = [f"blocks.{i}.{name}" for i in range(2) for name in attn + mlp]
    assert list(layers_of(build())) == ["embed", *blocks, "norm", "head"]


def test_fp32_matches_the_model_with_no_rounding_in_its_program():
    assert "gfjax" not in str(jax.make_jaxpr(loss_and_gradient)(build()))
    plain, fp32 = (jax.tree.leaves(jax.jit(loss_and_gradient)(build(p))) for p in (None, "fp32"))
    for a, b in zip(plain, fp32, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_later_tokens_do_not_change_earlier_logits():
    forward, model = jax.jit(lambda m, t: m(t)), build("gf8")
    other = np.concatenate([TOKENS[:, :4], (TOKENS[:, 4:6] + 1) % 11], 1)
    a, b = forward(model, TOKENS[:, :6]), forward(model, other)
    assert_same_bits(a[:, :4], b[:, :4])
    assert (a[:, 4:] != b[:, 4:]).any()


def test_every_matmul_forward_and_backward_has_its_operands_on_their_grids(monkeypatch):
    """Watches the operands where they enter XLA's dot, in the compiled program."""
    # With one mantissa width each, a value on the wrong role's grid shows.
    grids = {"w": "e8m2", "a": "e8m3", "g": "e8m4"}
    model = build(gf.Precision(weights=grids["w"], activations=grids["a"], gradients=grids["g"]))
    seen, product = [], jax.lax.dot_general

    def watched(lhs, rhs, *args, **kwargs):
        jax.debug.callback(lambda *operands: seen.append(operands), lhs, rhs)
        return product(lhs, rhs, *args, **kwargs)

    def step(model):  # a function of its own, so that nothing lowered earlier is reused
        return loss_and_gradient(model)

    unwatched = jax.jit(loss_and_gradient).lower(model).compiler_ir("hlo").as_hlo_text()
    assert not any(
        e.primitive.name == "dot_general" for e in equations(jax.make_jaxpr(step)(model))
    )
    monkeypatch.setattr(lowering.lax, "dot_general", watched)
    jax.block_until_ready(jax.jit(step)(model))
    jax.effects_barrier()
    assert re.search(r" dot\(", unwatched)
    assert len(seen) == 3 * MATMULS

    def role(x):
        return next((name for name, fmt in grids.items() if on_grid(x, fmt)), "unrounded")

    pairs = sorted("".join(sorted(map(role, operands))) for operands in seen)
    linear, attention = ["aw", "gw", "ag"], ["aa", "ag", "ag"]
    assert pairs == sorted(9 * linear + 4 * attention)


def test_every_layers_result_and_the_residual_stream_lie_on_the_grid(monkeypatch):
    model, seen = build(gf.Precision(outputs="e8m3")), {}
    paths = {id(m): ".".join(map(str, path)) for path, m in nnx.iter_modules(model)}
    for kind in {type(m) for m in (*layers_of(model).values(), model.blocks[0])}:

        def watched(self, *args, call=kind.__call__, **kwargs):
            seen[paths[id(self)]] = call(self, *args, **kwargs)
            return seen[paths[id(self)]]

        monkeypatch.setattr(kind, "__call__", watched)
    model(TOKENS[:, :6])
    assert set(seen) == {*layers_of(model), "blocks.0", "blocks.1"}
    assert [path for path, y in seen.items() if not on_grid(y, "e8m3")] == []


@pytest.mark.slow
def test_every_rounding_site_draws_its_own_noise(monkeypatch):
    seeds, noise = [], rounder.noise

    def watched(shape, seed):
        jax.debug.callback(lambda words: seeds.append(tuple(words.tolist())), seed)
        return noise(shape, seed)

    monkeypatch.setattr(rounder, "noise", watched)
    model = build(gf.Quantizer("gf16", rounding="stochastic"))
    rounder.Rounder.apply_to_bits.clear_cache()  # it may hold the unwatched noise
    jax.block_until_ready(jax.jit(loss_and_gradient)(model))
    jax.effects_barrier()
    rounder.Rounder.apply_to_bits.clear_cache()
    results = len(layers_of(model)) + 2 * 3  # each block turns twice, and has two residual sums
    assert len(set(seeds)) == len(seeds) == 6 * MATMULS + 2 * results


def test_multiply_adds_are_those_of_the_program():
    model, counted = build("gf16"), 0
    for eqn in equations(jax.make_jaxpr(model)(TOKENS[:1, :6])):
        if eqn.primitive.name == "gfjax_dot":
            spec, (lhs, rhs) = eqn.params["spec"], (v.aval.shape for v in eqn.invars[:2])
            counted += math.prod(dict(zip(spec.lhs + spec.rhs, lhs + rhs, strict=True)).values())
    assert counted == sum(
        w.multiply_adds
        for row in program_of(
            type(model).__call__, (model, TOKENS[:1, :6]), {}
        ).evidence.workload.values()
        for w in row
    )


@pytest.mark.parametrize(
    ("width", "heads", "message"),
    [(130, 4, "not divisible by 4 heads.*width 128 or 5 heads"), (12, 4, "odd size.*3 heads")],
)
def test_a_width_that_the_heads_do_not_fit_is_refused(width, heads, message):
    with pytest.raises(ValueError, match=message):
        gf.models.Transformer(
            vocab=4, layers=1, width=width, heads=heads, context=4, rngs=nnx.Rngs(0)
        )


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="context, 6"):
        build()(TOKENS)
