"""Experiments: train under several policies and report what each costs."""

from gfjax.runner.experiment import report, run

__all__ = ["report", "run"]
