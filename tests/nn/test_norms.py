import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gfjax as gf
from gfjax.testing import dot_exact, exact_norm_data, sparse_gradients
from tests.support import assert_same_bits, exact, normal


def built(kind, features, policy, **options):
    layer = getattr(gf.nn, kind)(features, rngs=nnx.Rngs(0), **options)
    gf.nn.set_policy(layer, policy)
    return layer


@pytest.mark.parametrize("length", [16, 4096])
def test_statistics_on_exact_norm_data_are_exact_with_every_role_in_the_format(length):
    @nnx.jit
    def statistics(layer, rms, batch, x):
        batch(x.T)
        return *layer.statistics(x), rms.statistics(x)[1]

    for name in ("gf16", "bf16", "fp16"):
        data = exact_norm_data(6, length, name)
        precision = gf.Precision(name, arithmetic=name, accumulator=name)
        layers = [built(kind, length, precision) for kind in ("LayerNorm", "RMSNorm")]
        batch = built("BatchNorm", 6, precision, momentum=0.0)
        assert_same_bits(statistics(*layers, batch, data.x), data[1:])
        assert_same_bits([batch.mean[...], batch.var[...]], [data.mean, data.variance])


def test_flaxs_own_statistics_are_exact_on_it_too_and_so_is_the_bias_gradient():
    data, g = exact_norm_data(6, 64, "gf16"), sparse_gradients((64, 6))
    for precision in ("gf16", gf.Precision("gf16", arithmetic="gf16", accumulator="gf16")):
        batch = built("BatchNorm", 6, precision, momentum=0.0)
        grads = nnx.jit(nnx.grad(lambda m: (m(data.x.T) * g).sum()))(batch)
        assert_same_bits([batch.mean[...], batch.var[...]], [data.mean, data.variance])
        assert_same_bits(grads.bias[...], g.sum(0))


def test_layer_norm_rounds_each_step_and_accumulates_each_sum():
    x, fmt, adder = normal(0, 3, 16), "e5m3", "e5m4"
    layer = built("LayerNorm", 16, gf.Precision(arithmetic=fmt, accumulator=adder), epsilon=0.25)

    def average(rows):
        return exact(exact([[dot_exact(row, np.ones(16), adder)] for row in rows], fmt) / 16, fmt)

    centred = exact(x - average(x), fmt)
    factor = exact(exact(average(exact(centred**2, fmt)) + 0.25, fmt) ** -0.5, fmt)
    assert_same_bits(layer(x), exact(centred * factor, fmt))


@pytest.mark.parametrize("kind", ["LayerNorm", "Linear"])
def test_the_backward_sum_over_the_batch_goes_through_the_accumulator(kind):
    layer = built(
        kind,
        2,
        gf.Precision(accumulator="e5m3"),
        **({"out_features": 2} if kind == "Linear" else {}),
    )
    grads = nnx.jit(nnx.grad(lambda m: m(normal(0, 10, 10, 2)).sum()))(layer)
    assert grads.bias[...].tolist() == [16, 16]  # where a sum of ones stalls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LayerNorm", {"reduction_axes": (1, 2), "use_bias": False}),
        ("RMSNorm", {"feature_axes": 1, "reduction_axes": 1}),
        ("BatchNorm", {"axis": 1, "momentum": 0.5}),
        ("BatchNorm", {"use_running_average": True}),
    ],
)
def test_the_two_passes_compute_what_flax_does(kind, options):
    x, mask = normal(0, 4, 6, 6), normal(1, 4, 6, 6) > -1
    results = []
    for policy in (None, gf.Precision(arithmetic="e8m22")):
        layer = built(kind, 6, policy, **options)
        layer.scale[...] = jnp.arange(6.0)
        with jax.numpy_dtype_promotion("standard"):
            found = nnx.jit(
                nnx.value_and_grad(lambda m, x: (m(x, mask=mask) ** 3).sum(), argnums=(0, 1))
            )(layer, x)
        results.append(jax.tree.leaves((found, nnx.state(layer, nnx.BatchStat))))
    for ours, flaxs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, flaxs, rtol=1e-3, atol=1e-3)
