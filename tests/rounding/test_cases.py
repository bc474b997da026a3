"""Cases that are easy to get wrong, each with its right value."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from tests.support import FORMATS, MODES, assert_same_bits, exact, float32, normal

KEY = jax.random.key(0)
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("fmt", "inputs", "expected"),
    [
        ("gf16", [1 + 2**-10, 1 + 3 * 2**-10, 2 - 2**-11], [1, 1.00390625, 2]),
        ("gf16", [2**-39, 2**-40, 2**-40 * (1 + 2**-23), 3 * 2**-40], [2**-39, 0, 2**-39, 2**-38]),
        ("gf16", [4292869888, 4292870144], [4290772992, INF]),
        ("gf16", [-1e-20], [-0.0]),
        ("float8_e4m3fnuz", [-1e-20, -0.0], [0.0, 0.0]),
        ("e4m3", [464, 465, INF], [448, NAN, NAN]),
        (gf.Quantizer("e4m3", overflow="saturate"), [465, -INF], [448, -448]),
        ("bf16", [2**-133, 2**-134, 3 * 2**-134], [2**-133, 0, 2**-132]),
        ("e5m0", [1.5, 3, 1e9], [2, 2, INF]),
        ("dlfloat16", [1 + 2**-10, 2**-31 * (1 + 2**-10)], [1 + 2**-9, 2**-31 * (1 + 2**-9)]),
        (gf.get_format("dlfloat16"), [1 + 2**-10, 2**-31 * (1 + 2**-11)], [1 + 2**-9, 0]),
    ],
    ids=str,
)
def test_known_values(fmt, inputs, expected, jit):
    function = lambda x: gf.quantize(x, fmt)  # noqa: E731
    assert_same_bits((jax.jit(function) if jit else function)(np.float32(inputs)), expected)


@pytest.mark.parametrize("rounding", MODES)
def test_nan_stays_nan_and_inf_stays_inf_in_every_mode(rounding):
    nans = float32(0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFFC00000)
    for fmt in FORMATS:
        for overflow in (None, "saturate"):
            rounded = gf.quantize(nans, fmt, rounding=rounding, overflow=overflow, key=KEY)
            assert np.isnan(rounded).all(), fmt
    assert gf.quantize([INF, -INF], "gf16", rounding=rounding, key=KEY).tolist() == [INF, -INF]


@pytest.mark.parametrize("rounding", MODES)
def test_any_float32_is_unchanged_in_e8m23(rounding):
    bits = np.concatenate([np.arange(0, 2**32, 65521), np.arange(300)]).astype(np.uint32)
    rounded = gf.quantize(bits.view(np.float32), "e8m23", rounding=rounding, key=KEY)
    np.testing.assert_array_equal(np.asarray(rounded).view(np.uint32), bits)


@pytest.mark.parametrize("wrap", [float, np.float64, np.array, lambda v: [v], Fraction])
def test_float64_is_never_rounded_by_way_of_float32(wrap):
    x = wrap(1 + 2**-10 + 2**-40)
    for rounded in (gf.quantize(x, "gf16"), jax.jit(lambda: gf.quantize(x, "gf16"))()):
        assert rounded.dtype == jnp.float32
        assert rounded.item() == 1.001953125


def test_python_integers_are_rounded_once_however_long():
    assert gf.quantize(3, "gf16") == 3
    assert gf.quantize([2**100 + 2**92 + 1, -(10**400)], "bf16").tolist() == [2**100 + 2**93, -INF]


def test_arrays_of_any_layout_are_read_rightly():
    x = np.random.default_rng(0).standard_normal((6, 4))
    for view in (x.T, x[::2, ::-1], x.astype(">f8"), x.astype(">f4"), x[:0]):
        assert_same_bits(gf.quantize(view, "gf16"), exact(view, "gf16"))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn])
def test_narrow_input_gives_float32_and_its_own_rounding_is_kept_under_jit(dtype):
    x = np.concatenate([normal(0, 100), [float(jnp.finfo(dtype).smallest_subnormal)]], dtype="f4")
    narrow = x.astype(dtype)
    assert gf.quantize(narrow, "gf16").dtype == jnp.float32
    assert_same_bits(gf.quantize(narrow, "fp32"), narrow.astype(np.float32))
    jitted = jax.jit(lambda x: gf.quantize(x.astype(dtype), "gf20"))(x[:-1])
    assert_same_bits(jitted, narrow[:-1].astype(np.float32))
    assert jax.grad(lambda x: gf.quantize(x, "gf16"))(jnp.ones((), dtype)).dtype == dtype


@pytest.mark.parametrize(
    "x", [np.arange(3), jnp.arange(3), jnp.ones(2, bool), 1j, np.ones(2, "c8")]
)
def test_integer_and_complex_arrays_are_a_type_error(x):
    with pytest.raises(TypeError, match="floating-point"):
        gf.quantize(x, "gf16")


def test_the_compiler_does_not_drop_a_rounding():
    x = normal(0, 1000)

    def residue(x):
        return gf.quantize(gf.quantize(x, "gf16") * 2, "bf16") / 2 - x

    assert_same_bits(jax.jit(residue)(x), exact(exact(x, "gf16"), "bf16").astype("f4") - x)


def test_value_and_gradient_are_right_where_the_usual_trick_fails():
    assert jax.value_and_grad(lambda x: gf.quantize(x, "gf16"))(INF) == (INF, 1)
    saturating = jax.value_and_grad(lambda x: gf.quantize(x, "gf16", overflow="saturate"))
    assert saturating(1e20) == (np.float32(4290772992), 1)


def test_clipped_gradient_is_zero_only_beyond_the_largest_value():
    q = gf.Quantizer("e4m3", overflow="saturate", gradient="clipped")
    x = jnp.array([447.0, 448.0, 1000.0, -448.0, -449.0])
    assert jax.grad(lambda x: gf.quantize(x, q).sum())(x).tolist() == [1, 1, 0, 1, 0]
    assert jax.vmap(jax.grad(lambda x: gf.quantize(x, q)))(x).tolist() == [1, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "total", "n"),
    [
        ("gf16", 6.40625, 257),
        ("bf16", 5.0625, 65),
        ("fp16", 7.0859375, 513),
        ("e4m3", 3, 9),
        ("e5m2", 2, 5),
    ],
)
def test_the_harmonic_series_stalls_where_published(name, total, n):
    terms = np.asarray(gf.quantize(1 / np.arange(1, 600), name))
    add = lambda s, term: (gf.quantize(s + term, name),) * 2  # noqa: E731
    sums = np.asarray(jax.lax.scan(add, jnp.float32(0), terms)[1])
    assert (sums[-1], np.argmax(np.diff(sums) == 0) + 2) == (total, n)


def test_an_option_left_out_is_the_quantizers_own():
    q = gf.Quantizer("e4m3", rounding="up", overflow="saturate")
    assert gf.quantize([1.01, 999.0], q).tolist() == [1.125, 448]
    assert gf.quantize([1.01, -999.0], q, rounding="down").tolist() == [1, -448]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "nearest"}, "did you mean 'nearest_"),
        ({"rounding": "stochastic"}, "needs a key"),
        ({"overflow": "nonfinite"}, "no code for Inf or NaN"),
        ({"gradient": "clip"}, "did you mean 'clipped'"),
        ({"axis": 1}, "axis must be from -1 to 0"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        gf.quantize(np.ones(2), "e2m1", **options)
