"""The files are read back as a testbench would, and judged by the kernels, which wrote none."""

import json

import numpy as np
import pytest

import gfjax as gf
from gfjax.cli import main
from gfjax.policy.policy import Syntax
from gfjax.policy.yaml import parse_inline
from gfjax.rounding.bits import multiply_add, to_bits
from gfjax.rounding.rounder import Rounder
from gfjax.testing import dot_exact
from gfjax.testing.vectors import write_vectors
from tests.support import assert_same_bits, sweep

QUANTIZERS = [
    gf.Quantizer("gf16"),
    gf.Quantizer("e4m3", rounding="down"),
    gf.Quantizer("e2m1", rounding="odd"),
    gf.Quantizer("bf16", rounding="nearest_away", overflow="saturate"),
]


def read(folder, name, fmt):
    lines = (folder / f"{name}.hex").read_text().split()
    assert set(map(len, lines)) == {-(-gf.get_format(fmt).bits // 4)}
    return np.asarray(gf.decode(np.array([int(line, 16) for line in lines]), fmt))


def group(folder, name):
    return slice(*json.loads((folder / "vectors.json").read_text())["groups"][name])


@pytest.mark.parametrize("quantizer", [*QUANTIZERS, gf.Quantizer("int4")], ids=str)
def test_rounding_vectors_are_right_and_hold_real_ties(quantizer, tmp_path):
    write_vectors(tmp_path, "round", quantizer, count=50)
    x, expected = read(tmp_path, "input", "fp32"), read(tmp_path, "expected", quantizer)
    assert_same_bits(gf.quantize(x, quantizer), expected, x)
    ties = x[group(tmp_path, "ties")]
    assert (
        gf.quantize(ties, quantizer, rounding="nearest_even")
        != gf.quantize(ties, quantizer, rounding="nearest_away")
    ).any()
    assert len(x[group(tmp_path, "random")]) == 50


@pytest.mark.parametrize("quantizer", sweep(QUANTIZERS, quick=np.s_[::3]), ids=str)
def test_mac_vectors_are_right_and_each_group_holds_what_it_names(quantizer, tmp_path):
    write_vectors(tmp_path, "mac", quantizer, count=50)
    a, b, c, expected = (read(tmp_path, name, quantizer) for name in ("a", "b", "c", "expected"))
    unrounded = multiply_add(*map(to_bits, (a, b, c)), downward=quantizer.rounding == "down")

    def rounded(**options):
        return np.asarray(Rounder.of(gf.Quantizer(quantizer, **options)).apply_to_bits(*unrounded))

    assert_same_bits(rounded(), expected)
    with np.errstate(all="ignore"):
        size, fmt = abs(np.float64(a) * b + c), quantizer.format
    holds = {
        "ties": rounded(rounding="nearest_even") != rounded(rounding="nearest_away"),
        "cancellation": (size == 0) & (c != 0),
        "underflow": (size > 0) & (size < fmt.smallest),
        "overflow": size > fmt.largest,
        "specials": np.signbit(c) & (c == 0),
    }
    assert [name for name, mask in holds.items() if not mask[group(tmp_path, name)].any()] == []


def test_a_wider_total_with_rounded_products(tmp_path):
    write_vectors(
        tmp_path, "mac", gf.Quantizer("e4m3"), gf.Accumulator("fp16", product="e5m2"), count=50
    )
    a, b = (np.float64(read(tmp_path, name, "e4m3")) for name in "ab")
    with np.errstate(all="ignore"):
        total = np.float64(gf.quantize(a * b, "e5m2")) + read(tmp_path, "c", "fp16")
        assert_same_bits(read(tmp_path, "expected", "fp16"), total.astype(np.float16))


def test_the_seed_fixes_the_files_and_others_files_are_left_alone(tmp_path):
    texts = []
    for seed in (0, 1, 0):
        write_vectors(tmp_path, "round", QUANTIZERS[0], count=5, seed=seed)
        texts.append((tmp_path / "input.hex").read_text())
    assert texts[0] == texts[2] != texts[1]
    with pytest.raises(gf.GfjaxError, match="would be overwritten"):
        write_vectors(tmp_path, "mac", QUANTIZERS[0])
    with pytest.raises(gf.GfjaxError, match="no one right answer"):
        write_vectors(tmp_path, "round", gf.Quantizer("gf16", rounding="stochastic"))


@pytest.mark.parametrize(
    ("fmt", "accumulator", "total"),
    [
        ("gf16", "{format: e6m13, chunk: 4, align: 12}", "e6m13"),
        pytest.param("e4m3", "h100", "fp32", marks=pytest.mark.slow),
        pytest.param("bf16", "{format: a100, promote: 16}", "fp32", marks=pytest.mark.slow),
    ],
)
def test_aligned_vectors_are_right_and_each_group_needs_its_rule(fmt, accumulator, total, tmp_path):
    options = ["--format", fmt, "--accumulator", accumulator, "--count", "20"]
    with pytest.raises(SystemExit, match="0"):
        main(["vectors", "--op", "dot", "--out", str(tmp_path), *options])
    manifest = json.loads((tmp_path / "vectors.json").read_text())
    a, b = (read(tmp_path, name, fmt).reshape(-1, manifest["terms"]) for name in "ab")
    c, expected = (read(tmp_path, name, total) for name in ("c", "expected"))
    adder = Syntax().accumulator(parse_inline(accumulator))
    found = gf.einsum("nk,nk->n", a, b, gf.Precision(matmul=fmt, accumulator=adder), initial=c)
    assert_same_bits(found, expected)

    unit = adder.spelled_out(gf.Quantizer(fmt), gf.Quantizer(fmt))

    def changes(name, formats=fmt, **options):
        other = gf.Accumulator(unit.format, **unit.options | options)
        rows = zip(*(x[group(tmp_path, name)].tolist() for x in (a, b, c, expected)), strict=True)
        return any(dot_exact(x, y, other, formats=formats, initial=z) != d for x, y, z, d in rows)

    assert changes("window", align=unit.align + 1) and changes("window", align=unit.align - 1)
    assert changes("subnormals", formats=gf.Format(8, 3, bias=147)) and not changes("subnormals")
    with np.errstate(all="ignore"):
        largest = np.abs(np.float64(a) * b).max(1)
    assert (np.abs(expected) < largest / 2**6)[group(tmp_path, "cancellation")].any()
    assert (np.abs(expected) > largest * unit.chunk)[group(tmp_path, "carry")].any()
    assert np.isnan(expected[group(tmp_path, "specials")]).any()


def written(folder, fmt, accumulator):
    options = ["--format", fmt, "--accumulator", accumulator, "--count", "20"]
    with pytest.raises(SystemExit, match="0"):
        main(["vectors", "--op", "dot", "--out", str(folder), *options])
    terms = json.loads((folder / "vectors.json").read_text())["terms"]
    return (read(folder, name, fmt).reshape(-1, terms) for name in "ab")


OTHER_ADDERS = [
    ("posit8", "{format: exact, chunk: 3}"),
    ("bf16", "{format: fp32, chunk: 4, inner: gf16, tree: true}"),
    ("fp16", "mi100"),
    ("bf16", "mi200"),
    ("bf16", "{format: mi300, promote: 16}"),
    ("float8_e5m2fnuz", "mi300"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fmt", "accumulator"), OTHER_ADDERS)
def test_vectors_of_exact_tree_and_amd_adders_are_the_simulators(fmt, accumulator, tmp_path):
    a, b = written(tmp_path, fmt, accumulator)
    c, expected = (read(tmp_path, name, "fp32") for name in ("c", "expected"))
    precision = gf.Precision(
        matmul=fmt, accumulator=Syntax().accumulator(parse_inline(accumulator))
    )
    assert_same_bits(gf.einsum("nk,nk->n", a, b, precision, initial=c), expected)


@pytest.mark.parametrize(
    ("fmt", "bits", "overflow"), [("int8", 32, "saturate"), ("mxint8_element", 17, "wrap")]
)
def test_integer_vectors_are_twos_complement_and_reach_both_ends(fmt, bits, overflow, tmp_path):
    a, b = written(tmp_path, fmt, f"{{format: int{bits}, overflow: {overflow}, chunk: 4}}")
    half, step = 2 ** (bits - 1), gf.get_format(fmt).smallest
    c, expected = (
        np.array([(int(line, 16) ^ half) - half for line in (tmp_path / name).read_text().split()])
        for name in ("c.hex", "expected.hex")
    )
    sums = c + (np.int64(a / step) * np.int64(b / step)).sum(1)
    limited = (
        (sums + half) % (2 * half) - half if overflow == "wrap" else sums.clip(-half, half - 1)
    )
    np.testing.assert_array_equal(expected, limited)
    assert {-half - 1, -half, half - 1, half} <= set(sums[group(tmp_path, "overflow")].tolist())
