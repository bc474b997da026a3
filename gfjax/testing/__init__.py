"""Exact answers to test low-precision code against."""

from gfjax.testing.reference import decode_exact, round_exact

__all__ = ["decode_exact", "round_exact"]
