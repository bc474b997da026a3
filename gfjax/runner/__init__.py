"""Experiments: train, evaluate or search under several policies, and report what each costs."""

from gfjax.runner.commands.evaluate import evaluate
from gfjax.runner.commands.export import export
from gfjax.runner.commands.report import load_model, report
from gfjax.runner.commands.run import run
from gfjax.runner.commands.search import search, sensitivity
from gfjax.runner.commands.table import table

__all__ = ["evaluate", "export", "load_model", "report", "run", "search", "sensitivity", "table"]
