"""Convolutions: as XLA's own where the precision allows, and else as matmuls over patches."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.linalg.dot import dot
from gfjax.linalg.indexing import convolution_patches
from gfjax.linalg.spec import Dot, DotRounders
from gfjax.policy.carriers import CARRIERS
from gfjax.rounding.primitives import round_cotangent, round_value
from gfjax.transform.model import Matrices

Params = Mapping[str, Any]


def convolve(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params, tangent: bool
) -> jax.Array:
    kernels = [kernel for rounder in roles[:3] if rounder for kernel in rounder.kernels]
    as_matmul = functools.partial(_as_matmul, lhs, rhs, roles, params, tangent)
    in_blocks = any(k.hadamard or (k.scale and k.scale.block != "tensor") for k in kernels)
    if roles.adder or in_blocks or any(roles.grads):
        return as_matmul()
    native = functools.partial(_native, lhs, rhs, roles, params)
    if not roles.carriers:
        return native()
    # Only as matmuls can the three passes each take a carrier of their own.
    return lax.platform_dependent(**dict.fromkeys(CARRIERS, as_matmul), default=native)


def _native(lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params) -> jax.Array:
    """XLA's own serves all passes, where no rounding depends on which axis is summed."""
    exact = {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": lhs.dtype}
    lhs, rhs = round_value(lhs, roles.lhs), round_value(rhs, roles.rhs)
    y = lax.conv_general_dilated_p.bind(lhs, rhs, **{**params, **exact})
    return round_cotangent(y, roles.cotangent)


def _patches(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """[places, window, groups, channels], [window, channels, groups, features], and the places."""
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    x = lhs.transpose(numbers.lhs_spec[0], *numbers.lhs_spec[2:], numbers.lhs_spec[1])
    if (count := params["batch_group_count"]) > 1:  # they become groups of features
        x = jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2)
        x, groups = x.reshape(*x.shape[:-2], -1), count
    w = rhs.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    *window, channels, features = w.shape
    patches = convolution_patches(x, window, params, roles)
    places, size = patches.shape[:-2], math.prod(window)
    patches = patches.reshape(math.prod(places), size, groups, channels)
    return patches, w.reshape(size, channels, groups, features // groups), places


def _as_matmul(
    lhs: jax.Array, rhs: jax.Array, roles: DotRounders, params: Params, tangent: bool
) -> jax.Array:
    """Terms run over the window, row-major, and then over channels."""
    patches, w, places = _patches(lhs, rhs, roles, params)
    y = dot(patches, w, roles, Dot((0, 1, 2, 3), (1, 3, 2, 4), (0, 2, 4), tangent=tangent))
    batch, features, *spatial = params["dimension_numbers"].out_spec
    order = np.argsort([batch, *spatial, features]).tolist()
    return y.reshape(*places, math.prod(y.shape[1:])).transpose(order)


def convolution_matrices(lhs: jax.Array, rhs: jax.Array, params: Params) -> Matrices:
    patches, w, _ = _patches(lhs, rhs, DotRounders(), params)
    inputs = lax.collapse(jnp.moveaxis(patches, 2, 0), 2, 4)
    return Matrices(inputs, lax.collapse(jnp.moveaxis(w, 2, 0), 1, 3))
