"""Models built of `gf.nn` layers: our transformer, and pretrained checkpoints."""

from gfjax.models.pretrained import load_pretrained, tokenize
from gfjax.models.transformer import Transformer

__all__ = ["Transformer", "load_pretrained", "tokenize"]
