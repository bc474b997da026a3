"""ATen's operators in JAX: the Core set, and a few whose decomposition would hide a matmul.

To add one, write a function of a `Result` and the schema's arguments, under `@aten("its_name")`.
"""

from gfjax.pytorch.operators import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    reductions,
    shapes,
    windows,
)
from gfjax.pytorch.operators.table import OPERATORS, Result

__all__ = ["OPERATORS", "Result"]
