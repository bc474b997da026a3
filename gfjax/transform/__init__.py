"""Applies a precision to JAX code that knows nothing of gfjax, by rewriting its jaxpr."""

from gfjax.transform.inside import round_inside

__all__ = ["round_inside"]
