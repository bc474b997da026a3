"""Large arrays take quicker ways than small ones, which must change no bit."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gfjax as gf
from gfjax.rounding.binding import STRIP
from gfjax.rounding.rounder import WORTH_TWO_KERNELS
from tests.support import assert_same_bits, normal, sweep, wide_blocks

BOOK = gf.Codebook(normal(0, 100))


def hard_rows(length):
    x = np.concatenate([wide_blocks(60, length), normal(1, 60, length)])
    x[-1], x[-2], x[-3] = 0, abs(x[-2]), -abs(x[-3])
    x[-4, 1], x[-5, 2], x[-6, 3] = np.nan, -np.inf, -0.0
    return x


@pytest.mark.parametrize(
    ("fmt", "scale", "axis"),
    sweep(
        [
            ("uint4", gf.Scale(128), 0),
            ("int4_full", gf.Scale(48), 1),
            ("uint4", gf.Scale("channel", rule="mse"), 0),
            ("uint4", gf.Scale(32, "e8m0"), 1),
            (gf.Quantizer(BOOK, rounding="odd"), gf.Scale(16, "e8m0"), 1),
            (BOOK, gf.Scale(64), 0),
            (gf.Quantizer("e4m3", rounding="up"), gf.Scale(32, "e8m0"), 0),
            ("uint1", gf.Scale(256, "bf16"), 0),
            ("mxint8_element", gf.Scale(32, "e8m0"), 1),
            ("int4", gf.Scale(32, rule="mse"), 0),
            ("bf16", gf.Scale(32, rule="mse"), 1),
            ("e2m1", gf.Scale(32, "e8m0", "mse"), 1),
            (gf.Codebook([-1, 0.3, 1]), gf.Scale(48, rule="mse"), 1),
        ],
        quick=np.s_[:5],
    ),
    ids=str,
)
def test_many_copies_of_some_vectors_are_rounded_as_one_copy_is(fmt, scale, axis):
    def rounded(rows):
        return np.moveaxis(
            gf.quantize(np.moveaxis(rows, 1, axis), fmt, scale=scale, axis=axis), axis, 1
        )

    x = hard_rows(320)
    assert x.size < WORTH_TWO_KERNELS and 15 * x.size > STRIP
    ordinary = np.resize(x[[*range(60, 100), -1]], x.shape)  # no block needs a second pass
    for rows in (x, ordinary):
        assert_same_bits(rounded(np.tile(rows, (15, 1))), np.tile(rounded(rows), (15, 1)))


def test_a_searched_scale_for_a_large_tensor_weighs_all_its_elements():
    x = np.ones((1024, 1024), np.float32)
    x[0] = 2
    assert (gf.quantize(x, "int2", scale=gf.Scale(rule="mse")) == 1).all()


def test_tiles_that_are_cut_short_on_both_sides_get_numpys_scales():
    x = normal(2, 300, 328)
    _, scales = gf.encode_scaled(x, gf.Quantizer("int2", scale=gf.Scale((24, 40))))
    tiles = np.pad(abs(x), [(0, 12), (0, 32)]).reshape(13, 24, 9, 40)
    assert_same_bits(scales, tiles.max((1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "fmt", [BOOK, gf.Quantizer("int4", scale=gf.Scale(32, rule="mse"))], ids=str
)
def test_a_large_array_keeps_its_sharding(fmt, kind):
    rows = hard_rows(320)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("d",), (kind,))):
        x = jax.device_put(np.tile(rows, (112, 1)), NamedSharding(mesh, P("d")))
        assert x.size > 8 * STRIP
        result = jax.jit(lambda x: gf.quantize(x, fmt))(x)
        small = gf.quantize(jax.device_put(rows, x.sharding), fmt)
    assert kind == AxisType.Auto or result.sharding.is_equivalent_to(x.sharding, 2)
    assert_same_bits(result, np.tile(small, (112, 1)))
