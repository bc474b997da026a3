"""GPTQ on any model, against the algorithm run on each matrix and its inputs, found by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import gfjax as gf
from gfjax.models.vision import VisionConfig, VisionTransformer
from gfjax.ptq import passes
from gfjax.ptq.sweep import round_by_gptq
from tests.support import assert_same_bits, normal, sweep

NEAREST = gf.Quantizer("uint3", scale="channel")
GPTQ = gf.Quantizer(NEAREST, rounding="gptq")
POLICY = gf.Precision(weights=GPTQ)
MIXING = np.eye(8, dtype=np.float32) + normal(2, 8, 8) / 2
X, W = normal(1, 24, 8) @ MIXING, normal(0, 3, 8, 8)
SIZES, CHOSEN = np.int32([10, 0, 14]), np.arange(24) % 2 * 2  # the second expert gets no row


def gptq(w, x, quantizer=GPTQ):
    x = np.asarray(x)
    return np.asarray(round_by_gptq(np.asarray(w), x.T @ x, quantizer).decode())


def one_after_another():
    x, found = X, []
    for w in W:
        found.append(gptq(w, x))
        x = np.tanh(x @ found[-1])
    return found


def loop(w, x):
    for i in range(3):
        x = jnp.tanh(x @ w[i])
    return x


CASES = {
    "scan": (
        lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0],
        one_after_another,
    ),
    "ragged": (
        lambda w, x: lax.ragged_dot(x, w, SIZES),
        lambda: map(gptq, W, np.split(X, [10, 10])),
    ),
    "picked": (
        lambda w, x: jnp.einsum("ti,tio->to", x, w[CHOSEN]),
        lambda: (gptq(w, X[i == CHOSEN]) for i, w in enumerate(W)),
    ),
    "batched": (
        lambda w, x: jnp.einsum("eoi,eti->eto", w, x.reshape(3, 8, 8)),
        lambda: (gptq(w.T, x).T for w, x in zip(W, X.reshape(3, 8, 8), strict=True)),
    ),
    "reshaped": (
        lambda w, x: x @ w.reshape(24, 8).T,
        lambda: gptq(W.reshape(24, 8).T, X).T.reshape(W.shape),
    ),
    "einsum": (lambda w, x: jnp.einsum("ti,hio->tho", x, w), lambda: (gptq(w, X) for w in W)),
    "loop": (loop, one_after_another),
}


@pytest.mark.parametrize("name", sweep(list(CASES), quick=np.s_[:5]))
def test_each_matrix_is_rounded_by_its_own_inputs(name):
    function, expected = CASES[name]
    given = {"stack": {"w": W}}
    batches = [(given, X), (given, X)]  # the second sends only its inputs, where it can
    found = gf.quantize_model(lambda p, x: function(p["stack"]["w"], x), POLICY, batches)
    np.testing.assert_allclose(found[0]["stack"]["w"], list(expected()), atol=1e-5)
    assert found[1].precision("stack").weights == gf.Quantizer("fp32")


def errors(apply, params, batches, x):
    """Of the outputs on unseen inputs, by GPTQ and to nearest."""
    found = gf.quantize_model(apply, POLICY, [(params, batch) for batch in batches])
    nearest = gf.simulate(apply, gf.Precision(weights=NEAREST))(params, x)
    outputs = gf.simulate(apply, found[1])(found[0], x), nearest
    return found, [float(jnp.square(y - apply(params, x)).mean()) for y in outputs]


def test_gptq_cuts_the_error_of_a_cnn_and_its_arrays_decode_to_its_weights():
    layers = [linen.Conv(8, (3, 3)), linen.relu, linen.Conv(8, (3, 3), 2, feature_group_count=2)]
    cnn = linen.Sequential(layers)
    *batches, x = normal(3, 3, 4, 8, 8, 3).cumsum(2).cumsum(3) / 8
    found, (ours, nearest) = errors(cnn.apply, cnn.init(jax.random.key(0), x), batches, x)
    assert ours < 0.5 * nearest
    for name, arrays in found.arrays.items():
        decoded = np.concatenate([array.decode() for array in arrays], 1)
        assert_same_bits(decoded, found[0]["params"][name]["kernel"].reshape(-1, 8))
    assert [len(arrays) for arrays in found.arrays.values()] == [1, 2]


def test_gptq_cuts_the_error_of_an_equinox_mlp_and_its_arrays_decode_to_its_weights():
    mlp = eqx.nn.MLP(8, 4, 32, 2, key=jax.random.key(0))
    *batches, x = normal(4, 3, 128, 8) @ MIXING
    found, (ours, nearest) = errors(lambda m, x: jax.vmap(m)(x), mlp, batches, x)
    assert ours < 0.75 * nearest
    for i, layer in enumerate(found[0].layers):
        (array,) = found.arrays[f"layers.{i}"]
        assert array.codes.max() == 7 and array.scales.shape == array.zeros.shape
        assert_same_bits(array.decode().T, layer.weight)


def test_a_module_comes_back_as_a_copy():
    layer = nnx.Linear(8, 8, kernel_init=lambda *_: jnp.array(W[0]), rngs=nnx.Rngs(0))
    copy, _ = gf.quantize_model(layer, POLICY, [(X[:12],), (X[12:],)])
    np.testing.assert_allclose(copy.kernel[...], gptq(W[0], X), atol=1e-5)
    assert_same_bits(layer.kernel[...], W[0])


def test_integer_images_are_not_taken_for_tokens():
    config = VisionConfig.of((4, 4), 3, ((0.0,), (16.0,)), layers=1, width=8, heads=2)
    model, images = VisionTransformer(config, nnx.Rngs(0)), np.arange(32, dtype=np.uint8)
    policy = gf.Rule("head", gf.Precision(weights=GPTQ))
    found = gf.quantize_model(model, policy, [(images.reshape(2, 4, 4),)])
    assert_same_bits(found.arrays["head"][0].decode(), found[0].head.kernel[...])


@pytest.mark.parametrize(
    "nearest",
    sweep(
        [
            gf.Quantizer("int4", scale="tensor"),
            gf.Quantizer("nvfp4"),
            gf.Quantizer("uint4", scale=0.5, zero=8),
        ],
        quick=np.s_[:1],
    ),
    ids=str,
)
def test_matrices_share_the_scales_that_they_share_under_simulate(nearest):
    def model(w, x):
        return jnp.einsum("eti,eio->eto", x, w)

    w, x = W * np.float32([1, 2, 9])[:, None, None], np.stack([np.eye(8, dtype=np.float32)] * 3)
    policy = gf.Precision(weights=gf.Quantizer(nearest, rounding="gptq"))
    expected = gf.simulate(model, gf.Precision(weights=nearest))(w, x)
    np.testing.assert_array_equal(gf.quantize_model(model, policy, [(w, x)])[0], expected)


def test_calibration_comes_first_and_gives_each_expert_its_scale():
    w, function = W * np.float32([1, 1, 1000])[:, None, None], CASES["ragged"][0]
    weights = gf.Quantizer("int8", scale="calibrated", rounding="gptq")
    found = gf.quantize_model(function, gf.Precision(weights=weights), [(w, X)])
    scales = [array.quantizer.scale.value for array in found.arrays["weight"]]
    np.testing.assert_allclose(scales, np.abs(w).max((1, 2)) / 127, rtol=1e-6)
    assert gf.compare(w[0], found[0][0]).sqnr_db > 30


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, x: x @ (w * MIXING), "computed or masked"),
        (lambda w, x: x @ (w @ w), "computed or masked"),
        (lambda w, x: x @ jnp.tile(w, 2), "twice"),
        (lambda w, x: lax.cond(x[0, 0] > 99, lambda: x @ w, lambda: x), "no batch reaches"),
    ],
)
def test_a_weight_that_gptq_cannot_change_is_refused(function, message):
    with pytest.raises(gf.GfjaxError, match=message):
        gf.quantize_model(function, POLICY, [(W[0], X)])


def test_a_tied_table_is_named_and_a_weight_used_twice_is_rounded_once():
    def tied(table, tokens):
        return table[tokens] @ table.T @ table

    with pytest.warns(gf.PolicyWarning, match="also looked up"):
        found = gf.quantize_model(tied, POLICY, [(W[0], np.arange(8))])
    np.testing.assert_allclose(found[0], gptq(W[0].T, W[0]).T, atol=1e-5)


def test_a_new_pass_needs_one_entry_in_the_list(monkeypatch):
    class Halve:
        def cost(self, precision):
            return precision.weights.format.name == "uint3"

        def stand_in(self, precision):
            return precision

        def __call__(self, model, given, options):
            return type(given)(given.policy, {"": W[0] / 2})

    monkeypatch.setattr(passes, "PASSES", [Halve(), *passes.PASSES])
    found, _ = gf.quantize_model(lambda w, x: x @ w, POLICY, [(W[0], X)])
    np.testing.assert_allclose(found, gptq(W[0] / 2, X), atol=1e-5)
    static = gf.Precision(weights=gf.Quantizer(NEAREST, scale="calibrated"))
    _, policy = gf.quantize_model(lambda w, x: x @ w, static, [(W[0], X)])
    scale = policy.precision("weight").weights.scale.value
    assert scale == pytest.approx(np.ptp(W[0] / 2) / 7, rel=1e-6)
