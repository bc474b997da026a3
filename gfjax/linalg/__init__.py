"""Matrix products with rounded operands, forward and backward."""

from gfjax.linalg.einsum import contract, einsum, matmul

__all__ = ["contract", "einsum", "matmul"]
