"""Calibrated scales, against the statistics of each layer's values worked out by hand."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, normal

Q = gf.Quantizer("int8", scale="calibrated")
PARAMS = {"up": {"w": normal(0, 8, 8)}, "layers": {"w": normal(1, 2, 8, 8)}}
BATCHES = [(PARAMS, normal(seed, 256, 8) ** 3) for seed in (2, 3)]


def model(p, x):
    return lax.scan(lambda x, w: (x @ w, x), jax.nn.relu(x @ p["up"]["w"]), p["layers"]["w"])


def inputs():
    rows = [[x, *model(p, x)[1]] for p, x in BATCHES]
    return dict(zip(["up", "layers.0", "layers.1"], np.concatenate(rows, 1), strict=True))


def scale_in(policy, layer, role="activations", **when):
    return getattr(policy.precision(layer, **when), role).scale.value


def test_max_takes_each_layers_largest_magnitude_over_all_batches(tmp_path):
    policy = gf.calibrate(model, gf.Precision(matmul=Q), iter(BATCHES))
    for layer, x in inputs().items():
        assert scale_in(policy, layer) == pytest.approx(
            np.abs(x).max() / 127, rel=1e-6
        )  # sums' order
    assert scale_in(policy, "layers.1", "weights") == np.abs(PARAMS["layers"]["w"][1]).max() / 127
    assert policy.precision("up").gradients == gf.Quantizer("int8", scale="tensor")
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy
    (p, x), scales = BATCHES[0], [scale_in(policy, "up", r) for r in ("activations", "weights")]
    operands = (
        gf.quantize(y, "int8", scale=s) for y, s in zip((x, p["up"]["w"]), scales, strict=True)
    )
    expected = jax.nn.relu(jax.numpy.matmul(*operands))
    assert_same_bits(gf.simulate(model, policy)(p, x)[1][0], expected)


def test_a_percentile_and_the_least_squared_error():
    four = gf.Precision(activations=gf.Quantizer("int4", scale="calibrated"))
    by_rank, by_error = (gf.calibrate(model, four, BATCHES, rule) for rule in (99.0, "mse"))
    for layer, x in inputs().items():
        expected = np.percentile(np.abs(x), 99, method="inverted_cdf") / 7
        assert scale_in(by_rank, layer) == pytest.approx(expected, rel=5e-4)
        tried = [scale_in(by_error, layer), *np.abs(x).max() / 7 * np.linspace(0.02, 1.2, 200)]
        errors = [np.square(np.clip(np.rint(x / s), -7, 7) * s - x).sum() for s in tried]
        assert errors[0] < 1.005 * min(errors)


def test_later_rules_and_times_keep_their_force():
    late = gf.Rule("*", gf.Precision(activations=Q), time=(0.5, 1))
    given = gf.Policy("bf16", late, gf.Rule("layers.1", gf.Precision(activations="gf16")))
    policy = gf.calibrate(model, given, BATCHES)
    assert str(policy.precision("up")) == "bf16"
    assert scale_in(policy, "up", time=0.7) == np.abs(inputs()["up"]).max() / np.float32(127)
    assert policy.precision("layers.1", time=0.7).activations == gf.Quantizer("gf16")


def test_a_model_of_our_layers_has_their_names_and_a_calibrated_cache():
    lm = gf.models.Transformer(vocab=8, layers=1, width=8, heads=2, context=4, rngs=nnx.Rngs(0))
    tokens = np.arange(4)[None]
    policy = gf.calibrate(lm, gf.Precision(cache=Q), [(tokens,)])
    attention = lm.blocks[0].attn
    values = attention.qkv(attention.norm(lm.embed(tokens)))[..., 16:]
    (rule,) = [rule for rule in policy.rules if rule.precision.values]
    assert rule.precision.values.scale.value == pytest.approx(np.abs(values).max() / 127)
    gf.nn.set_policy(lm, policy)


def attention(params, q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def test_each_operand_of_attention_has_its_own_scale(tmp_path):
    q, k, v = normal(4, 2, 16, 8) / 100, normal(5, 2, 16, 8) * 100, normal(6, 2, 16, 8) * 1000
    policy = gf.calibrate(attention, gf.Precision(activations=Q), [({}, q, k, v)])

    def rounded(x, like):
        return gf.quantize(x, "int8", scale=np.abs(like).max() / np.float32(127))

    scores = rounded(q, q) @ rounded(k, k).mT
    expected = rounded(jax.nn.softmax(scores), jax.nn.softmax(q @ k.mT)) @ rounded(v, v)
    found = gf.simulate(attention, policy)({}, q, k, v)
    np.testing.assert_allclose(found, expected, atol=1e-2)
    assert np.abs(found - attention({}, q, k, v)).max() < 0.05 * np.abs(v).max()
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy
    exempt = gf.Policy(*policy.rules, gf.Rule("matmul*", gf.Precision(activations="fp32")))
    assert_same_bits(*(gf.simulate(attention, p)({}, q, k, v) for p in (exempt, "fp32")))


def test_so_has_each_operand_in_our_own_attention():
    lm = gf.models.Transformer(vocab=8, layers=1, width=8, heads=2, context=4, rngs=nnx.Rngs(0))
    lm.blocks[0].attn.qkv.kernel[:, 16:] *= 1e5  # the values
    tokens = np.arange(4)[None]
    exact, mix = lm(tokens), gf.Policy(gf.Rule("*.mix", gf.Precision(activations=Q)))
    policy = gf.calibrate(lm, mix, [(tokens,)])
    assert scale_in(policy, "blocks.0.attn.mix") == np.float32(1) / 127
    gf.nn.set_policy(lm, policy)
    assert np.abs(lm(tokens) - exact).max() < 0.05 * np.abs(exact).max()


def test_a_calibrated_output_does_not_round_its_gradient_with_the_forwards_scale(tmp_path):
    def dense(p, x):
        return x @ p["up"]["w"]

    (p, x), cotangent = BATCHES[0], normal(7, 256, 8) * np.float32(1e-4)
    policy = gf.calibrate(dense, gf.Precision(outputs=Q), BATCHES)
    _, found = jax.vjp(gf.simulate(dense, policy), p, x)[1](cotangent)
    expected = gf.quantize(cotangent, "int8", scale="tensor") @ p["up"]["w"].T
    np.testing.assert_allclose(found, expected, atol=1e-9)
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy


def test_unsigned_integers_get_the_zero_point_of_a_tensor_scale():
    (p, x), uint4 = BATCHES[0], gf.Precision(activations=gf.Quantizer("uint4", scale="calibrated"))

    def fixed(rule):
        return gf.calibrate(model, uint4, [(p, x + 5)], rule).precision("up").activations

    def error(quantizer):
        return np.square(gf.quantize(x + 5, quantizer) - (x + 5)).mean()

    assert_same_bits(gf.quantize(x + 5, fixed("max")), gf.quantize(x + 5, "uint4", scale="tensor"))
    low, high = np.percentile(x + 5, [1, 99])
    ends = gf.quantize(np.float32([-1e9, 1e9]), fixed(99))
    np.testing.assert_allclose(ends, [low, high], atol=(high - low) / 15)
    tried = [(s, z) for s in np.linspace(0.5, 5, 19) for z in range(8)]
    errors = [
        np.square(np.clip(np.rint((x + 5) / s), -z, 15 - z) * s - x - 5).mean() for s, z in tried
    ]
    assert error(fixed("mse")) < 1.02 * min(errors)


def test_a_layer_that_met_only_zeros_takes_the_scale_of_its_kind():
    def masked(p, x):
        return x @ p["experts"][0] + (0 * x) @ p["experts"][1]

    params, x = {"experts": list(PARAMS["layers"]["w"])}, BATCHES[0][1]
    with pytest.warns(gf.PolicyWarning, match=r"activations of experts\.1 were all zero"):
        policy = gf.calibrate(masked, gf.Precision(activations=Q), [(params, x)])
    assert scale_in(policy, "experts.1") == np.abs(x).max() / np.float32(127)


GPTQ = gf.Quantizer("mxfp4", rounding="gptq")
UINT = gf.Precision(activations=gf.Quantizer("uint8", scale="calibrated"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gf.quantize(1.0, Q), "gf.calibrate"),
        (lambda: gf.simulate(model, gf.Precision(activations=Q))(*BATCHES[0]), "needs data"),
        (lambda: gf.simulate(model, gf.Precision(weights=GPTQ))(*BATCHES[0]), "calibration="),
        (lambda: gf.Precision(matmul=GPTQ), "`weights` alone"),
        (lambda: gf.Precision(params=Q), "use `weights`"),
        (lambda: gf.calibrate(model, "gf16", BATCHES), "nothing to calibrate"),
        (lambda: gf.calibrate(model, UINT, []), "no batches"),
        (lambda: gf.calibrate(model, UINT, [BATCHES[0][1]]), "tuple of the function's"),
        (lambda: gf.calibrate(model, UINT, BATCHES, 0.999), "such as 99.9"),
        (lambda: gf.calibrate(model, UINT, [(PARAMS, np.nan * BATCHES[0][1])]), "Inf or NaN"),
    ],
)
def test_what_has_no_data_or_no_meaning_is_refused(call, message):
    with pytest.raises(gf.GfjaxError, match=message):
        call()
