"""Moved."""

from gfjax.runner.store.metrics import Log

__all__ = ["Log"]
