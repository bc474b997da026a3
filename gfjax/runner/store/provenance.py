"""Moved."""

from gfjax.runner.store.reuse import is_unchanged, traced

__all__ = ["is_unchanged", "traced"]
