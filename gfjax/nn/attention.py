"""Causal self-attention with RoPE, and the weightless layers that it is made of."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfjax import ops
from gfjax.errors import GfjaxError
from gfjax.nn.base import Layer
from gfjax.nn.layers import Linear
from gfjax.nn.norms import LayerNorm

_LECUN = nnx.initializers.lecun_normal()


class Op(Layer):
    """A function of `gf.ops` as a layer, so that a policy can name it."""

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        super().__init__()
        self.function = function

    def __call__(self, *args: Any, again: bool = False, **kwargs: Any) -> jax.Array:
        """A second use in one pass says `again`, to draw other noise."""
        rounders = self.rounders
        if again and rounders is not None:
            rounders = rounders.fold(1)
        return self.function(*args, precision=rounders, **kwargs)


class Product(Layer):
    """A matmul of two activations, times a constant."""

    _fused, _right = False, "activations"

    def __init__(self, subscripts: str, factor: float = 1.0) -> None:
        super().__init__()
        self.subscripts = subscripts
        self.factor = factor

    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if self.rounders is None:
            return jnp.einsum(self.subscripts, x, y) * self.factor
        return self.round_output(self.contract(self.subscripts, x, y) * self.factor)


def check_heads(width: int, heads: int) -> None:
    """Heads must share the width equally, and RoPE needs an even share."""
    if heads >= 1 and width >= 1 and width % (2 * heads) == 0:
        return
    step = 2 * max(heads, 1)
    fixes = [f"width {max(round(width / step), 1) * step}"]
    if counts := [n for n in range(1, width + 1) if width % (2 * n) == 0]:
        fixes.append(f"{min(counts, key=lambda n: abs(n - heads))} heads")
    cause = "is not divisible by" if heads < 1 or width % heads else "gives an odd size to each of"
    raise GfjaxError(
        f"width {width} {cause} {heads} heads: each head needs an even share, for RoPE. "
        f"Use {' or '.join(fixes)}"
    )


class Attention(nnx.Module):
    """Pre-norm causal self-attention with RoPE, from [batch, time, width] to the same.

    Its layers are `norm`, `qkv`, `rope`, `scores`, `softmax`, `mix` and `out`. The scores are
    q·k / √(width / heads). The residual sum is the caller's.

    Args:
        width: The number of features.
        heads: It must divide the width into even parts.
        use_bias: Whether the norm and the two projections have biases.
        kernel_init, out_kernel_init: Initialisers for `qkv` and for `out`.

    >>> gf.nn.Attention(8, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 8))).shape
    (1, 5, 8)
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        use_bias: bool = False,
        kernel_init: nnx.Initializer = _LECUN,
        out_kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_heads(width, heads)
        first, last = kernel_init, out_kernel_init or kernel_init
        self.heads = heads
        self.norm = LayerNorm(width, use_bias=use_bias, rngs=rngs)
        self.qkv = Linear(width, 3 * width, use_bias=use_bias, kernel_init=first, rngs=rngs)
        self.qkv._fused = False
        self.rope = Op(ops.rope)
        self.scores = Product("bhqd,bhkd->bhqk", (width // heads) ** -0.5)
        self.softmax = Op(ops.softmax)
        self.mix = Product("bhqk,bhkd->bhqd")
        self.out = Linear(width, width, use_bias=use_bias, kernel_init=last, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.attend_rows(x.reshape(-1, x.shape[-1]), x.shape[-2]).reshape(x.shape)

    def attend_rows(self, x: jax.Array, time: int) -> jax.Array:
        """The same for [batch · time, width], which is the shape that a CPU multiplies fastest."""
        shape = (-1, time, self.heads, x.shape[-1] // self.heads)
        q, k, v = (
            part.reshape(shape).transpose(0, 2, 1, 3)
            for part in jnp.split(self.qkv(self.norm(x)), 3, axis=-1)
        )
        scores = self.scores(self.rope(q), self.rope(k, again=True))
        weights = self.softmax(scores, mask=np.tri(time, dtype=bool))
        return self.out(self.mix(weights, v).transpose(0, 2, 1, 3).reshape(x.shape))
