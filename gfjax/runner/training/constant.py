"""Moved."""

from gfjax.runner.training.summary import constant_loss

__all__ = ["constant_loss"]
