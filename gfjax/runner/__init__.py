"""Experiments: train or evaluate under several policies and report what each costs."""

from gfjax.runner.experiment import report, run
from gfjax.runner.scoring import evaluate

__all__ = ["evaluate", "report", "run"]
