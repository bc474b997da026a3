"""The Pallas kernel, interpreted, against the scan; and lowered for the devices it is meant for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.linalg import tiled
from gfjax.linalg.accumulate import SWITCH, running_as
from gfjax.rounding.rounder import Rounder
from tests.support import MODES, assert_same_bits, equations, exact, normal

A = gf.Accumulator
NOISY = gf.Quantizer("e5m4", rounding="stochastic")
# Tiles so small that a few dozen elements fill several, walked as each device walks its own.
LIKE_TPU, LIKE_GPU = tiled.Target(4, span=8), tiled.Target(4)


@pytest.fixture
def built(monkeypatch):
    """Lowers a function, which must then hold the kernel if and only if `kernel` says so."""

    def build(function, *arguments, switch="pallas", kernel=True, platform="cpu"):
        monkeypatch.setenv(SWITCH, switch)
        traced = jax.jit(lambda *x: function(*x)).trace(*arguments)
        lowered = traced.lower(lowering_platforms=(platform,))
        assert ("gfjax_accumulate" in lowered.as_text(debug_info=True)) == kernel
        return lowered

    return build


@pytest.fixture
def agree(built, monkeypatch):
    def check(target, function, *cases):
        for name in ("CPU", "GPU", "TPU"):  # equal targets are traced once
            monkeypatch.setattr(tiled, name, target)
        kernel = built(function, *cases[0]).compile()
        scan = built(function, *cases[0], switch="scan", kernel=False).compile()
        for case in cases:
            assert_same_bits(kernel(*case), scan(*case))

    return check


def einsum(subscripts, accumulator):
    precision = gf.Precision(accumulator=accumulator)
    return lambda x, w, key=None: gf.einsum(subscripts, x, w, precision, key)


@pytest.mark.parametrize(
    ("target", "accumulator"),
    [(LIKE_GPU, A("gf16")), (LIKE_TPU, A("bf16", chunk=3, inner="gf16", product="e5m2"))],
)
def test_ragged_tiles_give_the_scans_bits_in_both_kinds_of_arithmetic(agree, target, accumulator):
    x, w = normal(0, 6, 2, 29), normal(1, 2, 29, 5)
    narrow = [exact(each / 4, "e5m2").astype(np.float32) for each in (x, w)]
    narrow[0][0] = -0.0
    x[0], x[1, 0, 3], x[2] = x[0] * 1e-39, np.inf, x[2] * 1e10
    agree(target, einsum("ibk,bkj->jbi", accumulator), narrow, (x, w))


@pytest.mark.slow
def test_stochastic_rounding_draws_the_scans_noise_with_a_key_for_each_example(agree):
    product = einsum("ik,kj->ji", A(NOISY, product=NOISY))
    case = normal(0, 6, 11), normal(1, 11, 5), jax.random.split(jax.random.key(0), 2)
    agree(LIKE_TPU, jax.vmap(product, (None, None, 0)), case)


@pytest.mark.parametrize(
    ("platform", "target", "accumulator"),
    [
        ("cuda", "triton", A("gf16", chunk=4)),
        ("tpu", "tpu_custom_call", A(NOISY, chunk=4, product="gf16")),
    ],
)
def test_the_kernel_lowers_for(built, platform, target, accumulator):
    x, w = jnp.ones((130, 1100)), jnp.ones((1100, 3))
    key, function = jax.random.key(0), einsum("ik,kj", accumulator)
    # A newer JAX will not lower for a GPU unless it is told which.
    gpu = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu") if platform == "cuda" else None
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu)):
        lowered = built(function, x, w, key, platform=platform)
    assert target in lowered.as_text()


@pytest.mark.parametrize("mode", MODES)
def test_rounding_never_selects_or_compares_booleans(mode):
    """Either lowers for a TPU, but its kernel compiler then fails."""
    rounder, bits = Rounder.of(gf.Quantizer("gf16", rounding=mode)), jnp.zeros(2, jnp.int32)
    jaxpr = jax.make_jaxpr(Rounder.round_elements)(rounder, bits, bits.view(jnp.uint32)).jaxpr
    choices = [e for e in equations(jaxpr) if e.primitive.name in ("select_n", "eq", "ne")]
    assert choices and not [e for e in choices if e.invars[-1].aval.dtype == bool]


def test_the_scan_is_the_default_and_serves_sharded_and_empty_arrays(built):
    product, x = einsum("ik,jk", gf.Quantizer("gf16", rounding="down")), jnp.ones((4, 3))
    built(product, x, x, switch="", kernel=False, platform="cuda")
    built(product, x[:0], x, kernel=False)
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    built(product, jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))), x, kernel=False)
    alone = jax.sharding.Mesh(jax.devices()[:1], ("d",))
    mapped = jax.shard_map(product, mesh=alone, in_specs=jax.P("d"), out_specs=jax.P("d"))
    built(mapped, x, x, kernel=False)


def test_a_misspelt_switch_is_refused(built):
    with pytest.raises(gf.GfjaxError, match="GFJAX_ACCUMULATOR 'palas'; did you mean 'pallas'"):
        built(einsum("k,k", "gf16"), jnp.ones(2), jnp.ones(2), switch="palas")


def test_one_process_can_run_both_whatever_the_environment_says(built):
    product, x = einsum("k,k", gf.Quantizer("gf16", rounding="down")), jnp.ones(2)
    with running_as("scan"):
        built(product, x, x, switch="pallas", kernel=False)
