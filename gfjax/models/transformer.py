"""The transformer that experiments train by default."""

from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.models.decoder import Decoder
from gfjax.models.design import Design


class Transformer(Decoder):
    """Maps tokens [batch, time] to logits [batch, time, vocab].

    Its layers are `embed`, `blocks.N.attn.{norm,qkv,rope,scores,softmax,mix,out}`,
    `blocks.N.mlp.{norm,up,gelu,down}`, `norm` and `head`. The residual sums take the `outputs`
    role of `attn.out` and `mlp.down`. There are no biases, and the head is not tied.

    Args:
        vocab: The number of distinct tokens.
        layers: The number of blocks.
        width: The size of the residual stream. The MLP is four times as wide.
        heads: Attention heads. They must divide the width into even parts.
        context: The longest sequence.

    >>> model = gf.models.Transformer(vocab=65, layers=2, width=16, heads=2, context=8,
    ...                               rngs=nnx.Rngs(0))
    >>> model(jnp.zeros((3, 8), int)).shape
    (3, 8, 65)
    """

    def __init__(
        self, *, vocab: int, layers: int, width: int, heads: int, context: int, rngs: nnx.Rngs
    ) -> None:
        sizes = {"vocab": vocab, "layers": layers, "width": width, "context": context}
        for name, size in sizes.items():
            if size < 1:
                raise GfjaxError(f"{name} must be at least 1; got {size}")
        super().__init__(Design(**sizes, heads=heads, hidden=4 * width), rngs)  # type: ignore[arg-type]
