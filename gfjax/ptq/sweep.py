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

from gfjax.compiler import COMPILER
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.rounding.bits import to_bits, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.codec import ZeroPointScales, encode, encode_elements
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import Quantizer, to_nearest
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scaling import Shifted, spread

DAMPING = 0.01  # of the mean of the diagonal
_ROWS = 32  # that are rounded before the others are updated
_BY_ROWS = Axes((0,), (1,))


def round_by_gptq(
    weight: np.ndarray, gram: np.ndarray, quantizer: Quantizer, whole: np.ndarray | None = None
) -> QuantizedArray:
    """For a weight [in, out], and XᵀX of the inputs X [tokens, in] that it multiplies.

    The rows with the largest inputs go first. Every scale is fixed beforehand, so the layout is the
    ordinary one. `whole` has the elements that share a tensor's scale, if the weight is only some.
    """
    quantizer = to_nearest(quantizer)
    order = np.argsort(-gram.diagonal(), kind="stable").astype(np.int32)
    given = weight.astype(np.float32, copy=False), whole, order, _feedback(gram, order)
    codes, scales = _sweep(*given, Rounder.of(quantizer), quantizer.format)
    scales, zeros = scales if isinstance(scales, ZeroPointScales) else (scales, None)
    return QuantizedArray(codes, scales, zeros, quantizer, axis=0)


def _feedback(gram: np.ndarray, order: np.ndarray) -> np.ndarray:
    """With rows in this order, row i says how much of each earlier row's error it takes on.

    This is L of XᵀX = LᵀDL. It gives GPTQ's result with no inverse (Chee et al., arXiv:2307.13304).
    """
    if not np.isfinite(gram).all():
        raise GfjaxError("its inputs hold Inf or NaN, so GPTQ has no statistics; widen the formats")
    damped = gram.take(order[::-1], 0).take(order[::-1], 1).astype(np.float64)
    damped[np.diag_indices_from(damped)] += DAMPING * damped.diagonal().mean() or 1
    # Cholesky's factor is that of the last row first. Transposed, LAPACK works in place.
    lower = scipy.linalg.cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)
    return (lower / lower.diagonal()).T[::-1, ::-1].astype(np.float32)


@functools.partial(jax.jit, static_argnums=5, compiler_options=COMPILER)
def _sweep(
    weight: jax.Array,
    whole: jax.Array | None,
    order: jax.Array,
    feedback: jax.Array,
    rounder: Rounder,
    format: NumberFormat,
) -> tuple[jax.Array, Any]:
    """The codes and the scales."""
    length, scale, fixed = len(weight), rounder.kernel.scale, None
    if scale:
        top = shared = None
        if whole is not None and not scale.is_given:
            _, top, shared = rounder.find_scales(to_bits(jnp.float32(whole)[:, None]), _BY_ROWS)
        blocks, _, scales = rounder.find_scales(to_bits(weight), _BY_ROWS, top)
        scales = shared if shared is not None and scale.block == "tensor" else scales
        fixed = spread(scales, blocks)
    rows = min(_ROWS, length)
    feedback, padded = jnp.pad(feedback, (0, -length % rows)), jnp.pad(order, (0, -length % rows))
    matmul = functools.partial(jnp.matmul, precision="highest")

    def round_slab(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The errors of the rows that are yet to come are zeros."""
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows)
        slab, scales = jax.tree.map(lambda x: x[take(padded)], (weight, fixed))
        targets, inward = slab + matmul(take(feedback), errors), take(take(feedback), axis=1)

        def round_row(own: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
            target = to_bits(targets[i] + matmul(inward[i], own))
            if scale:
                each = jax.tree.map(lambda s: s[i], scales)
                elements = rounder.scaled_elements(target, each)
                bits = each.multiply(elements)
            else:
                bits = elements = rounder.round_elements(target)
            return own.at[i].set(slab[i] - to_float(bits)), to_float(elements)

        own, elements = lax.scan(round_row, jnp.zeros_like(slab), jnp.arange(rows))
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), elements

    errors = jnp.zeros((len(padded), weight.shape[1]), jnp.float32)
    _, slabs = lax.scan(round_slab, errors, jnp.arange(0, len(padded), rows))
    elements = lax.collapse(slabs, 0, 2)[jnp.argsort(order)]
    if scale is None or scale.is_given:
        if scale and isinstance(scales, Shifted):
            elements += scales.zero
        return encode(elements, format), None
    return encode_elements(elements, scales, blocks, scale, format)
