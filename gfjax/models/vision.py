"""The decoder's blocks as a vision transformer, for images and for rows of numbers."""

import dataclasses
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.models.decoder import Decoder, DecoderConfig, new_norm, normal
from gfjax.models.positions import Locality
from gfjax.models.stacked import StackedDecoder
from gfjax.nn import Linear

_MOST_PATCHES = 64  # by default
_CHANNELS = 4  # an axis that is no longer is taken for one of channels
# The inputs' means and standard deviations: one of each, or one for each feature of a row.
MeansAndStds = tuple[tuple[float, ...], tuple[float, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig(DecoderConfig):
    """`vocab` is the number of outputs, and `context` that of patches."""

    shape: Annotated[tuple[int, ...], "shape"]  # of one example
    patch: Annotated[int, "patch"]
    moments: Annotated[MeansAndStds, "moments"]

    @staticmethod
    def of(
        shape: tuple[int, ...], outputs: int, moments: MeansAndStds, **sizes: Any
    ) -> "VisionConfig":
        """`sizes` has `layers`, `width` and `heads`, and may have `patch`."""
        sizes["patch"] = _checked_patch(shape, sizes.get("patch"))
        sizes["context"] = math.prod(side // sizes["patch"] for side in shape[:2])
        sizes["hidden"] = 4 * sizes["width"]
        return VisionConfig(vocab=outputs, rotary=0, shape=shape, moments=moments, **sizes)

    def locality(self, block: int) -> Locality:
        return Locality(causal=False)


def _checked_patch(shape: tuple[int, ...], patch: int | None) -> int:
    """By default a row is one patch, and an image has the smallest that leave no more than 64."""
    if len(shape) > 3:
        raise GfjaxError(
            "the built-in model takes rows, or images [height, width] or [height, width, "
            f"channels], and an example has the shape {shape}; reshape x, or give a factory"
        )
    if len(shape) == 3 and shape[0] <= _CHANNELS < shape[2]:
        raise GfjaxError(
            f"images of the shape {shape} seem to have their channels first; put them last, with "
            "x.transpose(0, 2, 3, 1)"
        )
    sides, common = shape[:2], math.gcd(*shape[:2])
    fitting = [size for size in range(1, common + 1) if common % size == 0]
    if patch is None:
        few = (n for n in fitting[1:] if math.prod(sides) <= _MOST_PATCHES * n * n)
        return next(few, common) if len(sides) == 2 else common
    if patch not in fitting:
        raise GfjaxError(
            f"a patch of {patch} does not divide {' × '.join(map(str, sides))}; set model.patch to "
            f"one of {', '.join(map(str, fitting))}"
        )
    return patch


class VisionTransformer(Decoder):
    """Maps [batch, *shape] to [batch, outputs].

    Each patch is standardised, passes through `embed` and gets a learned position. The blocks have
    no mask and no RoPE, and `head` reads the mean over the patches, which is taken in float32.

    References:
        Dosovitskiy et al., "An Image is Worth 16x16 Words", 2020, arXiv:2010.11929.
    """

    decoder_config: VisionConfig

    def __init__(self, config: VisionConfig, rngs: nnx.Rngs) -> None:
        self.decoder_config = config
        features = math.prod(config.shape) // config.context
        self.embed = Linear(features, config.width, rngs=rngs)  # type: ignore[assignment]
        # As large as the patches' own embeddings, since the mean would forget where each was.
        self.positions = self._embed_type(
            config.context, config.width, embedding_init=normal(1.0), rngs=rngs
        )
        self.blocks = self._new_blocks(rngs)
        self.norm = new_norm(config, rngs)
        self.head = Linear(config.width, config.vocab, rngs=rngs)

    def __call__(self, examples: jax.Array) -> jax.Array:
        count, config = self.decoder_config.context, self.decoder_config
        x = self.embed(self._patches(examples))
        assert self.positions is not None
        x = self.positions.add_residual(x, self.positions(jnp.arange(len(x)) % count))
        x = self.norm(self.through_blocks(x, count))
        return self.head(x.reshape(-1, count, config.width).mean(1))

    def _patches(self, examples: jax.Array) -> jax.Array:
        """Standardised, as rows [batch · patches, features]."""
        shape, size = self.decoder_config.shape, self.decoder_config.patch
        if examples.shape[1:] != shape:
            raise GfjaxError(f"expected a batch of examples {shape}; got shape {examples.shape}")
        mean, std = (_per_example(values) for values in self.decoder_config.moments)
        x = (jnp.asarray(examples, jnp.float32) - mean) / std
        if len(shape) > 1:
            x = x.reshape(len(x), shape[0] // size, size, shape[1] // size, -1).swapaxes(2, 3)
        return x.reshape(len(x) * self.decoder_config.context, -1)


def _per_example(values: tuple[float, ...]) -> float | np.ndarray:
    return values[0] if len(values) == 1 else np.array([values], np.float32)


class StackedVisionTransformer(VisionTransformer, StackedDecoder):
    pass
