"""GPTQ: rounds a weight one input row at a time, and lets the later rows make up for each error.

Frantar et al., 2023. GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers. arXiv:2210.17323.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.rounding.bits import to_bits, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scaling import spread

DAMPING = 0.01  # of the mean of the diagonal
_ROWS = 32  # that are rounded before the others are updated, where no block says how many
_BY_ROWS = Axes((0,), (1,))


def round_by_gptq(weight: jax.Array, gram: np.ndarray, quantizer: Quantizer) -> jax.Array:
    """For a float32 weight [in, out], and XᵀX of the inputs X [tokens, in] that it multiplies.

    A block's scale is fixed when its first row is reached, and any other scale at the start.
    """
    block = quantizer.scale and quantizer.scale.block
    rows = min(block[-1] if isinstance(block, tuple) else _ROWS, len(weight))
    rounder = Rounder.of(Quantizer(quantizer, rounding=f"nearest_{quantizer.format.ties}"))
    return _sweep(weight, _spreading(gram), rounder, rows)


def _spreading(gram: np.ndarray) -> np.ndarray:
    """Row i says how much of row i's error each later row takes on."""
    if not np.isfinite(gram).all():
        raise GfjaxError("its inputs hold Inf or NaN, so GPTQ has no statistics; widen the formats")
    damped = gram.astype(np.float64)
    damped[np.diag_indices_from(damped)] += DAMPING * damped.diagonal().mean() or 1
    # The upper Cholesky factor of the inverse is the inverse of the reversed matrix's, reversed.
    lower = scipy.linalg.cholesky(damped[::-1, ::-1], lower=True, check_finite=False)
    upper = scipy.linalg.lapack.dtrtri(lower, lower=True)[0][::-1, ::-1]
    return np.triu(upper / upper.diagonal()[:, None], 1).astype(np.float32)


@functools.partial(jax.jit, static_argnums=3)
def _sweep(weight: jax.Array, spreading: jax.Array, rounder: Rounder, rows: int) -> jax.Array:
    length, spare = len(weight), -len(weight) % rows
    scale = rounder.kernel.scale
    if scale:
        blocks, top, scales = rounder.find_scales(to_bits(weight), _BY_ROWS)
        fixed = jax.tree.map(
            lambda s: jnp.pad(s, [(0, spare), (0, 0)], "edge"), spread(scales, blocks)
        )
    weight, spreading = jnp.pad(weight, [(0, spare), (0, 0)]), jnp.pad(spreading, (0, spare))

    def round_slab(number: jax.Array, weight: jax.Array) -> jax.Array:
        take = functools.partial(
            lax.dynamic_slice_in_dim, start_index=number * rows, slice_size=rows
        )
        slab, outward = take(weight), take(spreading)
        inward = take(outward, axis=1)
        if scale and isinstance(scale.block, tuple):
            own_blocks, _, own = rounder.find_scales(to_bits(slab), _BY_ROWS, top)
            each = spread(own, own_blocks)
        elif scale:
            each = jax.tree.map(take, fixed)

        def round_row(errors: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
            row = slab[i] - jnp.matmul(inward[:, i], errors, precision="highest")
            if scale:
                shared = jax.tree.map(lambda s: s[i], each)
                bits = shared.multiply(rounder.scaled_elements(to_bits(row), shared))
            else:
                bits = rounder.round_elements(to_bits(row))
            return errors.at[i].set(row - to_float(bits)), to_float(bits)

        errors, rounded = lax.scan(round_row, jnp.zeros_like(slab), jnp.arange(rows))
        weight -= jnp.matmul(outward.T, errors, precision="highest")
        return lax.dynamic_update_slice_in_dim(weight, rounded, number * rows, 0)

    return lax.fori_loop(0, len(weight) // rows, round_slab, weight)[:length]
