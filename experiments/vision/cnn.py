"""A residual network in plain Flax, with BatchNorm and dropout."""

import jax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(width, width, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + nnx.relu(self.norm(self.conv(x)))


class CNN(nnx.Module):
    def __init__(self, layers: int, width: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(1, width, (3, 3), strides=2, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images[..., None])
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(x.mean((1, 2))))
