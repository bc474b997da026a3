"""GPTQ: rounds a weight one input row at a time, and lets the later rows make up for each error.

Frantar et al., 2023. GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers. arXiv:2210.17323.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.rounding.bits import to_bits, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.codec import ZeroPointScales, encode, encode_elements
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scaling import Shifted, spread

DAMPING = 0.01  # of the mean of the diagonal
_ROWS = 32  # that are rounded before the others are updated, where no block says how many
_BY_ROWS = Axes((0,), (1,))


def round_by_gptq(
    weight: np.ndarray, gram: np.ndarray, quantizer: Quantizer, whole: np.ndarray | None = None
) -> QuantizedArray:
    """For a weight [in, out], and XᵀX of the inputs X [tokens, in] that it multiplies.

    A block's scale is fixed when its first row is reached, and any other scale at the start.
    `whole` has the elements that share a tensor's scale, if the weight is only some of them.
    """
    block = quantizer.scale and quantizer.scale.block
    rows = min(block[-1] if isinstance(block, tuple) else _ROWS, len(weight))
    quantizer = Quantizer(quantizer, rounding=f"nearest_{quantizer.format.ties}")
    weight, spreading = weight.astype(np.float32, copy=False), _spreading(gram)
    codes, scales = _sweep(weight, whole, spreading, Rounder.of(quantizer), rows, quantizer.format)
    scales, zeros = scales if isinstance(scales, ZeroPointScales) else (scales, None)
    return QuantizedArray(codes, scales, zeros, quantizer, axis=0)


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


@functools.partial(jax.jit, static_argnums=(4, 5))
def _sweep(
    weight: jax.Array,
    whole: jax.Array | None,
    spreading: jax.Array,
    rounder: Rounder,
    rows: int,
    format: NumberFormat,
) -> tuple[jax.Array, Any]:
    """The codes and the scales."""
    length, spare = len(weight), -len(weight) % rows
    scale = rounder.kernel.scale
    if scale:
        blocks, top, scales = rounder.find_scales(to_bits(weight), _BY_ROWS)
        if whole is not None and not scale.is_given:
            _, top, shared = rounder.find_scales(to_bits(jnp.float32(whole)[:, None]), _BY_ROWS)
            scales = shared if scale.block == "tensor" else scales
        fixed = jax.tree.map(
            lambda s: jnp.pad(s, [(0, spare), (0, 0)], "edge"), spread(scales, blocks)
        )
    weight, spreading = jnp.pad(weight, [(0, spare), (0, 0)]), jnp.pad(spreading, (0, spare))

    def round_slab(weight: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows)
        slab, outward, own = take(weight), take(spreading), None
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
                elements = rounder.scaled_elements(to_bits(row), shared)
                bits = shared.multiply(elements)
            else:
                bits = elements = rounder.round_elements(to_bits(row))
            return errors.at[i].set(row - to_float(bits)), to_float(elements)

        errors, elements = lax.scan(round_row, jnp.zeros_like(slab), jnp.arange(rows))
        return weight - jnp.matmul(outward.T, errors, precision="highest"), (elements, own)

    _, (slabs, by_slab) = lax.scan(round_slab, weight, jnp.arange(0, len(weight), rows))
    elements = lax.collapse(slabs, 0, 2)[:length]
    if scale is None or scale.is_given:
        if scale and isinstance(scales, Shifted):
            elements += scales.zero
        return encode(elements, format), None
    if by_slab is not None:
        scales = jax.tree.map(lambda s: s[:, 0] if s.ndim > 1 else s[0], by_slab)
    return encode_elements(elements, scales, blocks, scale, format)
