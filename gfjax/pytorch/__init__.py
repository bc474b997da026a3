"""PyTorch modules as JAX functions. PyTorch itself is imported only when one is given."""

from gfjax.pytorch.importing import from_torch

__all__ = ["from_torch"]
