"""Exact answers, and data with exact answers, to test low-precision code against."""

from gfjax.testing.data import NormData, exact_norm_data, random_on_grid, sparse_gradients
from gfjax.testing.derivatives import complex_step
from gfjax.testing.reference import decode_exact, round_exact
from gfjax.testing.sums import dot_exact

__all__ = [
    "NormData",
    "complex_step",
    "decode_exact",
    "dot_exact",
    "exact_norm_data",
    "random_on_grid",
    "round_exact",
    "sparse_gradients",
]
