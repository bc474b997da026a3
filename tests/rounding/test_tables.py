"""Codebooks, posits and takums, against the rational reference and worked values."""

import itertools
import math

import jax
import numpy as np
import pytest

import gfjax as gf
from gfjax.display import full_repr
from gfjax.policy.syntax import PrecisionSyntax
from gfjax.policy.yaml import parse_yaml
from gfjax.testing.reference import each_exact
from gfjax.testing.sums import matmul_exact
from tests.support import DETERMINISTIC, assert_same_bits, normal, sweep

NF4 = gf.get_format("nf4")
UNEVEN = gf.Codebook([-3e38, -1e-42, 1e-30, 1, 1 + 2**-23, 7])
LONG = gf.Codebook(normal(0, 100))
BYTE = gf.Codebook([*normal(0, 250), 0, 1e-42, 1, 1 + 2**-23, 1 + 2**-22, 3e38])
POWERS = 2.0 ** np.arange(-3, 4)
LOGARITHMIC = gf.Codebook([0, *POWERS], boundaries=[0, *(POWERS[:-1] * math.sqrt(2))])


def around(fmt, dtype):
    """Each value and boundary with its neighbours, and the special values, in one shape."""
    points = np.sort(np.concatenate([fmt.values, fmt.boundaries]))
    ends = [*points[:8], *points[-8:], *sorted(points, key=abs)[:140], -0.0, 1e-44, 3.4e38]
    points = np.concatenate([ends, np.random.default_rng(0).permutation(points)])
    points = np.resize(points, 1024).astype(dtype)
    beside = [np.nextafter(points, dtype(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([points, *beside, dtype([np.inf, -np.inf, np.nan, 0, -1e-44, 3e38])])


@pytest.mark.parametrize(
    "fmt",
    [
        NF4,
        UNEVEN,
        LONG,
        BYTE,
        LOGARITHMIC,
        "posit3",
        "posit8",
        "posit16",
        "posit16e1",
        "takum8",
        "takum16",
    ],
    ids=str,
)
def test_values_and_boundaries_round_as_in_rationals(fmt):
    fmt = gf.get_format(fmt)
    for mode in DETERMINISTIC if fmt.bits in (3, 8) else ["nearest_even"]:
        quantizer = gf.Quantizer(fmt, rounding=mode)
        for x in (around(fmt, np.float32), around(fmt, np.float64)):
            assert_same_bits(gf.quantize(x, quantizer), each_exact(x, quantizer))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(f"takum{n}" for n in range(9, 17)),
        *(f"posit{n}e{e}" for n in (3, 5, 16) for e in (0, 1, 3)),
    ],
)
def test_every_width_rounds_as_in_rationals_in_every_mode(name):
    for mode, dtype in itertools.product(DETERMINISTIC, (np.float32, np.float64)):
        x, quantizer = around(gf.get_format(name), dtype), gf.Quantizer(name, rounding=mode)
        assert_same_bits(gf.quantize(x, quantizer), each_exact(x, quantizer))


def test_the_worked_values_of_takum16():
    x = [math.pi, 1 + 2**-11, 1 + 2**-12, 3.4e38, -1e300, 1e-300, -0.0, math.inf]
    largest = (2 - 2**-4) * 2.0**127
    expected = [3.140625, 1 + 2**-11, 1, largest, -largest, 2.0**-149, 0, math.nan]
    assert_same_bits(gf.quantize(x, "takum16"), np.float32(expected))
    assert gf.encode([1.0, -1.0, math.nan], "takum16").tolist() == [0x4000, 0xC000, 0x8000]
    assert gf.get_format("takum16").code_fields(0x4A48) == "0 10010 1001001000"


@pytest.mark.parametrize("name", ["takum8", "takum9", "takum16"])
def test_a_takum_that_float32_cannot_hold_decodes_to_the_nearest_that_it_can(name):
    fmt = gf.get_format(name)
    codes = np.random.default_rng(0).permutation(2**fmt.bits)[:4096]
    exact = np.array([gf.testing.decode_exact(code, fmt) for code in codes.tolist()])
    assert np.nanmax(exact) > 2.0**200
    assert_same_bits(gf.decode(codes, fmt), each_exact(exact, gf.Quantizer(fmt)))


def test_a_posit_takes_its_exponent_bits_from_its_name():
    fmt = gf.get_format("posit16e1")
    assert (fmt.largest, float(gf.decode(0x4001, fmt))) == (2**28, 1 + 2**-12)
    assert gf.get_format("posit8e0").largest == 64
    assert gf.get_format("posit16e2") == gf.get_format("posit16")


def test_a_codebook_passes_to_the_next_value_at_its_own_boundaries():
    book = gf.Codebook([4, 1, 2, 8], boundaries=[1.25, 3.5, 5])
    assert gf.quantize([1.25, 1.3, 3.4, 3.5, 5, 5.1], book).tolist() == [1, 2, 2, 4, 4, 8]
    assert gf.quantize([0.0, 1e-30, 1.4, 1.45], LOGARITHMIC).tolist() == [0, 0.125, 1, 2]


def test_formats_that_differ_have_different_names_and_ids():
    books = [gf.Codebook([0, 1], boundaries=b) for b in (None, [0.25], [0.75])]
    formats = [*books, *map(gf.get_format, ["posit8", "posit8e1", "takum8"])]
    for identity in (str, full_repr, lambda fmt: repr(fmt.hashed_as), lambda fmt: str(fmt.layout)):
        assert len(set(map(identity, formats))) == len(set(formats)) == 6


def test_the_worked_values_of_posit8():
    x = [math.pi, 1e-30, 1e30, 2.0**22, 1.01 * 2**22, -0.0, math.inf]
    expected = [3.25, 2.0**-24, 2.0**24, 2.0**20, 2.0**24, 0, math.nan]
    assert_same_bits(gf.quantize(x, "posit8"), np.float32(expected))
    assert gf.encode([1.0, -1.0, math.nan], "posit8").tolist() == [0x40, 0xC0, 0x80]


def test_a_codebook_breaks_ties_to_the_even_index_and_saturates():
    book = gf.Codebook([2, -1, 0, 1])
    assert gf.quantize([-0.5, 0.5, 1.5, -9, math.inf], book).tolist() == [-1, 1, 1, -1, 2]
    assert gf.encode([-1.0, 2.0], book).tolist() == [0, 3]


@pytest.mark.parametrize("fmt", [UNEVEN, "posit8", "posit16", "posit9e3"], ids=str)
def test_every_code_decodes_and_encodes_again(fmt):
    codes = np.arange(6 if fmt is UNEVEN else 2 ** gf.get_format(fmt).bits)
    values = gf.decode(codes, fmt)
    assert_same_bits(values, np.float32([gf.testing.decode_exact(c, fmt) for c in codes.tolist()]))
    np.testing.assert_array_equal(gf.encode(values, fmt), codes)


def test_an_index_beyond_a_codebook_is_no_code():
    with pytest.raises(gf.GfjaxError, match="0 to 5"):
        gf.decode([6], UNEVEN)
    assert np.isnan(jax.jit(lambda c: gf.decode(c, UNEVEN))(np.array([6, -1, 99]))).all()


def test_nf4_equals_its_definition_in_float64():
    x = normal(1, 1024, 128)  # large enough for any quicker kernel
    blocks = x.reshape(-1, 64).astype(np.float64)
    amax = np.abs(blocks).max(1, keepdims=True)
    nearest = np.abs((blocks / amax)[..., None] - NF4.values).argmin(-1)
    expected = (NF4.values[nearest] * amax).astype(np.float32).reshape(x.shape)
    assert_same_bits(gf.quantize(x, "nf4"), expected)
    codes, scales = gf.encode_scaled(x, "nf4")
    np.testing.assert_array_equal(codes, nearest.reshape(x.shape))
    assert_same_bits(gf.decode_scaled(codes, scales, "nf4"), expected)
    assert gf.Quantizer("nf4").bits_per_element(128) == 4.5


def test_zeros_stay_negligible_in_a_scaled_codebook_that_has_no_zero():
    signs = gf.Quantizer(gf.Codebook([-1, 1]), scale="channel")
    q = gf.quantize([[0.0, 0.0], [3.0, -1.0]], signs)
    assert np.abs(q[0]).max() < 1e-37 and q[1].tolist() == [3, -3]


def test_stochastic_rounding_to_a_codebook_is_unbiased():
    x = np.repeat(np.float32([[0.25], [-0.6], [1], [5]]), 2**14, 1)
    q = gf.quantize(x, gf.Codebook([-1, 0, 1]), rounding="stochastic", key=jax.random.key(0))
    np.testing.assert_allclose(q.mean(1), [0.25, -0.6, 1, 1], atol=0.015)


@pytest.mark.parametrize("low", [1, 2.0**-125, 2.0**-140])
def test_stochastic_rounding_to_a_takum_is_unbiased_down_to_float32s_subnormals(low):
    high = float(gf.quantize(low * 1.0001, "takum16", rounding="up"))
    x = np.full(2**14, -(0.75 * low + 0.25 * high), np.float32)
    q = np.asarray(gf.quantize(x, "takum16", rounding="stochastic", key=jax.random.key(0)))
    assert set(q.tolist()) == {-low, -high}
    assert np.mean(q == -high) == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("seed", sweep(range(6), quick=np.s_[:2]))
def test_a_large_codebook_finds_the_nearest_value_however_its_values_cluster(seed):
    rng = np.random.default_rng(seed)
    spread = rng.normal(size=3000) * 10 ** rng.uniform(-45, 37, 3000)
    cluster = 1 + np.arange(3000) * 2.0**-21
    values = [np.append(spread, cluster), rng.normal(size=60000), -cluster][seed % 3]
    book = gf.Codebook(np.unique(np.float32(values)))
    at = np.float32([*book.values, *book.boundaries, 0])
    x = np.concatenate([np.nextafter(at, np.float32(side)) for side in (-np.inf, np.inf)])
    x = x[~np.isin(x, book.boundaries)]
    assert_same_bits(gf.quantize(x, book), book.values[np.searchsorted(book.boundaries, x)])


@pytest.mark.parametrize("kind", ["posit", "takum"])
def test_tapered_formats_serve_as_operands_and_as_an_accumulator(kind):
    x, w = normal(2, 4, 8), normal(3, 8, 4)
    precision = gf.Precision(matmul=f"{kind}8", accumulator=f"{kind}16")
    operands = (each_exact(each, gf.Quantizer(f"{kind}8")) for each in (x, w))
    assert_same_bits(gf.matmul(x, w, precision), matmul_exact(*operands, f"{kind}16"))


def test_the_clipped_estimator_knows_a_lopsided_codebook():
    book = gf.Quantizer(gf.Codebook([-1, 0, 4]), gradient="clipped")
    slopes = jax.grad(lambda x: gf.quantize(x, book).sum())(np.float32([-2, -1, 3, 5]))
    assert slopes.tolist() == [0, 1, 1, 0]


def test_a_policy_with_such_formats_is_saved_and_read_again(tmp_path):
    mse = gf.Quantizer("uint3", scale=gf.Scale(8, rule="mse"))
    own = gf.Format(2, 1).named("nf4")
    formats = {"weights": "nf4", "activations": LONG, "gradients": "posit12", "outputs": mse}
    formats |= {"embeddings": LOGARITHMIC, "optimizer": "takum12", "accumulator": "posit16e1"}
    policy = gf.Policy(gf.Precision(**formats, params=own))
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy


def test_the_largest_codebook_with_boundaries_is_saved_in_several_roles_and_read_again(tmp_path):
    values = 2.0 ** np.linspace(-20, 20, 2**16)
    book = gf.Codebook(values, boundaries=np.sqrt(values[:-1] * values[1:]))
    policy = gf.Policy(gf.Precision(weights=book, activations=book, gradients=book))
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy


def test_an_error_after_a_long_codebook_names_its_line():
    text = "a:\n  codebook: [" + ",\n    ".join(map(str, range(999))) + "]\n  name: x\n"
    assert parse_yaml(text) == {"a": {"codebook": list(range(999)), "name": "x"}}
    with pytest.raises(gf.GfjaxError, match="line 1002: the key 'name' appears twice"):
        parse_yaml(text + "  name: y")


def test_a_users_own_format_beats_the_catalogues_and_warns_of_that(tmp_path):
    text = "formats: {nf4: e2m1, uint8: gf8}\npolicy: {weights: nf4, activations: uint8}"
    (tmp_path / "policy.yaml").write_text(text)
    expected = gf.Policy(gf.Precision(weights="e2m1", activations="gf8"))
    with pytest.warns(gf.PolicyWarning, match="formats.(nf4|uint8) hides gfjax's own"):
        assert gf.Policy.load(tmp_path / "policy.yaml") == expected


def test_ulps_are_counted_along_the_table():
    assert gf.compare([-1.0], [1.0], format=NF4).max_ulp == 15


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gf.Codebook([1]), "2 to 65536 numbers"),
        (lambda: gf.Codebook([[1, 2], [3]]), "2 to 65536 numbers"),
        (lambda: gf.Codebook("12"), "2 to 65536 numbers"),
        (lambda: gf.Codebook([0, 1e39]), "finite float32"),
        (lambda: gf.Codebook([1, 1 + 1e-9]), "has 1 twice"),
        (lambda: gf.Codebook([0, 1, 2], boundaries=[0.5]), "a list of 2 boundaries"),
        (lambda: gf.Codebook([0, 1], boundaries=0.5), "a list of 1 boundaries"),
        (lambda: gf.Codebook([0, 1, 2], boundaries=[1.5, 0.5]), "1.5, which is not between"),
        (lambda: gf.Codebook([0, 1], boundaries=[math.nan]), "nan, which is not between"),
        (lambda: PrecisionSyntax().quantizer({"format": "int4", "boundaries": [1]}), "add `codeb"),
        (lambda: gf.get_format("posit32"), "3 to 16 bits"),
        (lambda: gf.get_format("posit8e4"), "0 to 3"),
        (lambda: gf.get_format("takum32"), "8 to 16 bits"),
        (lambda: gf.Quantizer("posit8", overflow="nonfinite"), "never overflows"),
        (lambda: gf.Quantizer(NF4, rounding="stochastic", random_bits=4), "random_bits"),
        (lambda: gf.Scale(8, "posit8"), "table of values"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(gf.GfjaxError, match=message):
        build()
