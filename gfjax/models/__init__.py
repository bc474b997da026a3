"""Models built of `gf.nn` layers."""

from gfjax.models.transformer import Transformer

__all__ = ["Transformer"]
