"""Measures of how far two computations are apart."""

from gfjax.analysis.comparison import Comparison, compare
from gfjax.analysis.statistics import Paired, paired

__all__ = ["Comparison", "Paired", "compare", "paired"]
