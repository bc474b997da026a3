"""Exact sums and trees against rational arithmetic."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.testing import dot_exact
from gfjax.testing.sums import matmul_exact
from tests.linalg.test_aligned import check_against_the_reference, dots, dots_exact, hard_operands
from tests.support import assert_same_bits, normal, sweep

A, P, Q = gf.Accumulator, gf.Precision, gf.Quantizer
EXACT, TREE = A("exact"), A("bf16", chunk=3, inner="e5m2", tree=True)


def test_exact_sums_that_are_worked_by_hand():
    big, tiny, inf = 2.0**127, 2.0**-149, math.inf
    cases = [  # a, b, c, the result
        ([2**15, 2**-15, -(2**15)], [2**15, 2**-15, 2**15], 0, 2**-30),
        ([big, tiny, -big], [big, 1, big], 0, tiny),
        ([2**-24, 0, 0], [1, 0, 0], 1, 1),  # a tie
        ([2**-24, tiny, 0], [1, tiny, 0], 1, 1 + 2**-23),  # the least of all products breaks it
        ([3 * 2**-24, -tiny, 0], [1, tiny, 0], 1, 1 + 2**-23),
        ([1, 2**-24, 0], [1, 1, 0], tiny, 1 + 2**-23),
        ([tiny, 0, 0], [-0.5, 0, 0], 0, -0.0),
        ([tiny, tiny, 0], [0.5, tiny, 0], 0, tiny),
        ([-0.0, -0.0, -0.0], [1, 1, 1], -0.0, 0.0),
        ([big, -(2**103), 0], [2, 1, 0], 0, inf),
        ([big, -(2**103), -tiny], [2, 1, tiny], 0, 2**128 - 2**104),
        ([inf, big, 0], [-tiny, big, 0], 0, -inf),
        ([inf, 0, 0], [0, 0, 0], 0, math.nan),
        ([inf, 0, 0], [1, 0, 0], -inf, math.nan),
    ]
    a, b = np.zeros((2, 96, 7), np.float32)
    c, expected = np.zeros((2, 96), np.float32)
    for i, case in enumerate(cases):
        a[i, :3], b[i, :3], c[i], expected[i] = case
    assert_same_bits(dots(a, b, c, P(accumulator="exact")), expected)
    assert_same_bits(expected, dots_exact(a, b, c, "exact", "fp32"))


CASES = [
    ("fp32", "fp32", EXACT, 7),
    ("bf16", "gf16", TREE, 7),
    ("posit16", "takum16", EXACT, 64),
    ("e4m3", "e5m2", EXACT, 2),
    ("fp32", "fp32", A("fp32", chunk=4, tree=True), 13),
    ("fp32", "bf16", A(Q("fp16", rounding="down"), chunk=11, inner="bf16", tree=True), 27),
    ("e4m3", "e4m3", A("gf16", chunk=64, inner="gf12", product="gf12", tree=True), 19),
    ("fp16", "fp16", A(Q("e7m12", rounding="odd"), chunk=2, inner="posit16", tree=True), 6),
]


@pytest.mark.parametrize("case", sweep(range(len(CASES)), quick=slice(2)))
def test_sums_of_hard_operands_match_the_reference(case):
    for seed in range(3):
        check_against_the_reference(seed, *CASES[case])


@pytest.mark.parametrize("fmt", ["e4m3", "gf16", "fp32"])
def test_an_exact_matmul_matches_the_reference_whatever_the_digits(fmt):
    rng = np.random.default_rng(0)
    x, w = (hard_operands(rng, fmt, (rows, 33)) for rows in (14, 9))
    assert_same_bits(gf.matmul(x, w.T, EXACT), matmul_exact(x, w.T, EXACT))
    x[:] = w[:] = 2**24 - 1  # the largest digits
    assert_same_bits(gf.matmul(x, w.T, EXACT), matmul_exact(x, w.T, EXACT))


def test_a_tree_adds_neighbours_and_moves_an_odd_one_up():
    x, ones = np.float32([8, 1, 1, 1, 1.125]), np.ones(5, np.float32)
    adder = A("fp32", chunk=8, inner="e5m2", tree=True)
    # 8 + 1 is 8, and 8 + 2 is 10. Then 11.125 is 12, where in order each 1 would be lost.
    assert gf.matmul(x, ones, adder) == dot_exact(x, ones, adder) == 12
    assert dot_exact(x, ones, A("fp32", chunk=8, inner="e5m2")) == 10
    assert dot_exact(x, ones, A("fp32", chunk=4, inner="e5m2", tree=True)) == 11.125


@pytest.mark.parametrize("adder", sweep([EXACT, TREE], quick=slice(1)), ids=str)
def test_both_passes_take_the_adder_under_vmap(adder):
    x, w, g = (np.asarray(gf.quantize(normal(n, n, 7), "bf16")) for n in (5, 7, 5))
    rows = jax.vmap(lambda x, w: gf.matmul(x, w, adder), (0, None))
    y, (dx, dw) = jax.jit(lambda x, w: (rows(x, w), jax.vjp(rows, x, w)[1](g)))(x, w)
    assert_same_bits(y, matmul_exact(x, w, adder))
    assert_same_bits(dx, matmul_exact(g, w.T, adder))
    assert_same_bits(dw, matmul_exact(x.T, g, adder))


@pytest.mark.parametrize("adder", sweep([EXACT, TREE], quick=slice(1)), ids=str)
def test_running_sums_and_sums_by_index_take_the_adder(adder):
    rng = np.random.default_rng(0)
    x, start = hard_operands(rng, "fp32", (26, 11)).T, hard_operands(rng, "fp32", (26, 3)).T
    x[4] = -x[0]
    rows = rng.integers(3, size=11)

    def sums(w, x, start):
        return jnp.cumsum(x, 0), start.at[rows].add(x)

    def exact(terms, initial=0.0):
        return dot_exact(terms, np.ones(len(terms)), adder, initial=initial)

    running, by_row = gf.simulate(sums, P(accumulator=adder))(jnp.zeros(()), x, start)
    assert_same_bits(running, [[exact(each) for each in x[: n + 1].T] for n in range(11)])
    expected = [list(map(exact, x[rows == n].T, start[n])) for n in range(3)]
    assert_same_bits(by_row, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "exact", "product": "bf16"}, "has no `product`"),
        ({"format": "exact", "chunk": 4, "align": 9}, "has no `align`"),
        ({"format": "fp32", "tree": True}, "as in chunk=4"),
        ({"format": "fp32", "chunk": 4, "tree": "no"}, "true or false"),
        ({"format": "fp32", "chunk": 4, "tree": True, "align": 9}, "leave out `tree`"),
        ({"format": "mi200", "tree": True}, "mi200 has its own `tree`"),
    ],
)
def test_settings_with_no_meaning_are_refused(options, message):
    with pytest.raises(gf.GfjaxError, match=message):
        A(**options)


def test_a_tpu_is_refused_since_it_has_no_float64():
    traced = jax.jit(lambda x: gf.matmul(x, x, EXACT)).trace(np.ones(4, np.float32))
    assert "f64" in traced.lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(gf.GfjaxError, match="use a CPU or a GPU"):
        traced.lower(lowering_platforms=("tpu",))
