"""A pre-norm decoder-only transformer."""

import functools
import math

import jax
from flax import nnx

from gfjax import ops
from gfjax.errors import GfjaxError
from gfjax.nn import Attention, Embed, LayerNorm, Linear
from gfjax.nn.attention import Op

# Cached, since initialisers are part of a module's identity: equal models then share a program.
_normal = functools.cache(nnx.initializers.normal)
STD = 0.02


class MLP(nnx.Module):
    def __init__(self, width: int, out_std: float, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width, use_bias=False, rngs=rngs)
        self.up = Linear(width, 4 * width, use_bias=False, kernel_init=_normal(STD), rngs=rngs)
        self.gelu = Op(ops.gelu)
        self.down = Linear(
            4 * width, width, use_bias=False, kernel_init=_normal(out_std), rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.gelu(self.up(self.norm(x))))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, out_std: float, rngs: nnx.Rngs) -> None:
        self.attn = Attention(
            width, heads, kernel_init=_normal(STD), out_kernel_init=_normal(out_std), rngs=rngs
        )
        self.mlp = MLP(width, out_std, rngs)

    def __call__(self, x: jax.Array, time: int) -> jax.Array:
        x = self.attn.out.add_residual(x, self.attn.attend_rows(x, time))
        return self.mlp.down.add_residual(x, self.mlp(x))


class Transformer(nnx.Module):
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
        self.context = context
        out_std = STD / math.sqrt(2 * layers)  # keeps the residual stream's size at any depth
        self.embed = Embed(vocab, width, embedding_init=_normal(STD), rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, out_std, rngs) for _ in range(layers)])
        self.norm = LayerNorm(width, use_bias=False, rngs=rngs)
        self.head = Linear(width, vocab, use_bias=False, kernel_init=_normal(STD), rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        if tokens.ndim < 1 or not 1 <= tokens.shape[-1] <= self.context:
            raise GfjaxError(
                f"expected tokens [batch, time] with time from 1 to the context, {self.context}; "
                f"got shape {tokens.shape}"
            )
        x = self.embed(tokens.reshape(-1))
        for block in self.blocks:
            x = block(x, tokens.shape[-1])
        return self.head(self.norm(x)).reshape(*tokens.shape, self.head.out_features)
