"""`lax.ragged_dot`, against a Python loop over the experts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gfjax as gf
from tests.support import normal

SIZES = (5, 0, 11, 6)  # and two rows that no expert gets
ROWS = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *SIZES]))]
GAINS = np.float32([1, 1, 1000, 0.03])
PARAMS = {"moe": normal(0, 4, 8, 6) * GAINS[:, None, None]}
X = normal(1, 24, 8) * np.repeat([*GAINS, 1e6], [*SIZES, 2]).astype(np.float32)[:, None]
COTANGENT = normal(2, 24, 6) / np.repeat([*GAINS, 1], [*SIZES, 2]).astype(np.float32)[:, None]
CALIBRATED = gf.Quantizer("int8", scale="calibrated")


def ragged(params, x):
    return lax.ragged_dot(x, params["moe"], jnp.array(SIZES))


def looped(precisions):
    def function(params, x):
        parts = zip(ROWS, params["moe"], precisions, strict=True)
        ys = [gf.matmul(x[rows], w, p) for rows, w, p in parts if len(x[rows])]
        return jnp.concatenate([*ys, jnp.zeros((2, 6))])

    return function


def both_passes(function):
    def run(params, x):
        y, back = jax.vjp(function, params, x)
        return y, *back(COTANGENT)

    return jax.tree.leaves(jax.jit(run)(PARAMS, X))


@pytest.mark.parametrize(
    "precision",
    [
        gf.Precision(gf.Quantizer("int8", scale="tensor")),
        gf.Precision(matmul=gf.Quantizer("e2m1", scale=gf.Scale(block=(4, 4), format="e4m3"))),
        gf.Precision(matmul="bf16", accumulator=gf.Accumulator("bf16", chunk=4)),
    ],
    ids=str,
)
def test_each_expert_is_a_matmul_of_its_own_in_both_passes(precision):
    expected = both_passes(looped([precision] * 4))
    for ours, theirs in zip(both_passes(gf.simulate(ragged, precision)), expected, strict=True):
        size = np.abs(theirs).max(-1, keepdims=True)
        assert (np.abs(ours - theirs) <= 1e-6 * size).all()  # the order of float32 sums


def test_calibration_gives_each_expert_the_percentile_of_its_own_rows(tmp_path):
    precision = gf.Precision(weights=CALIBRATED, activations=CALIBRATED)
    with pytest.warns(gf.PolicyWarning, match="no calibration row reached expert 1 of moe"):
        policy = gf.calibrate(ragged, precision, [(PARAMS, X)], 80)
    found = policy.precision("moe")
    seen = [X[rows] if len(X[rows]) else X[:-2] for rows in ROWS]
    for scales, parts in ((found.activations, seen), (found.weights, PARAMS["moe"])):
        expected = [np.percentile(np.abs(x), 80, method="inverted_cdf") / 127 for x in parts]
        np.testing.assert_allclose(scales.scale.value, expected, rtol=5e-4)
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy

    each = [
        gf.Precision(
            weights=gf.Quantizer("int8", scale=w), activations=gf.Quantizer("int8", scale=a)
        )
        for w, a in zip(found.weights.scale.value, found.activations.scale.value, strict=True)
    ]
    ours, theirs = gf.simulate(ragged, policy)(PARAMS, X), looped(each)(PARAMS, X)
    assert (np.abs(ours - theirs) <= 1e-6 * np.abs(theirs).max(-1, keepdims=True)).all()
    with pytest.raises(gf.GfjaxError, match=r"is for lax\.ragged_dot"):
        gf.quantize(X, found.activations)


def test_telemetry_counts_no_padding():
    facts = gf.analysis.telemetry(lambda p, x: ragged(p, x).sum(), "e4m3")(PARAMS, X)["moe"]
    counts = {role: int(facts[role]["count"]) for role in ("activations", "gradients", "outputs")}
    assert counts == {"activations": 22 * 8, "gradients": 22 * 6, "outputs": 22 * 6}


def test_a_codebook_that_would_round_the_padding_has_no_gradient():
    signs = gf.simulate(ragged, gf.Precision(matmul=gf.Codebook([-1, 1])))
    assert signs(PARAMS, X)[0].tolist() == (np.sign(X[0]) @ np.sign(PARAMS["moe"][0])).tolist()
    with pytest.raises(gf.GfjaxError, match="add 0 to the codebook"):
        jax.grad(lambda p: signs(p, X).sum())(PARAMS)
