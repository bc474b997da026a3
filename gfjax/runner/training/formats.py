"""Learned formats in a compiled step: how they reach the rounders, and how they move.

Each is a vector, under the name `layer.role`, that holds its two numbers, their limits and Adam's
state, and in a run that has any, a zero point. A stack of blocks has a row for each. The range
moves by factors, and has no weight decay.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gfjax.policy import Plan, Rounders
from gfjax.policy.rounders import Kinds
from gfjax.rounding.bits import to_float
from gfjax.rounding.learned import EXP_BITS, MAN_BITS, quotient, scale_for
from gfjax.rounding.rounder import Rounder
from gfjax.rounding.scale import GivenScale
from gfjax.runner.model.architecture import Params
from gfjax.runner.model.learned import LEARNED_ROLES, has_zero_points, right_of

FORMAT_LR = 0.02
_BETA1, _BETA2 = 0.9, 0.99
_ZERO = 9  # its place in a vector


def new_format(
    largest: float, man_bits: float, zero: float = 0, *, bits: int | None = None, plan: Plan
) -> np.ndarray:
    """Without `bits`, only the range is learned."""
    low = high = man_bits
    if bits:
        low = max(bits - 1 - EXP_BITS[-1], MAN_BITS[0]) - 0.25
        high = min(bits - 1 - EXP_BITS[0], MAN_BITS[-1]) + 0.25
    vector = np.array([largest, man_bits, low, high, 0, 0, 0, 0, 0, zero], np.float32)
    return vector if has_zero_points(plan) else vector[:_ZERO]


def numbers_of(vector: np.ndarray) -> np.ndarray:
    return np.concatenate([vector[:2], vector[_ZERO:]])


def moved(formats: jax.Array, gradient: jax.Array, rate: jax.Array) -> jax.Array:
    """After one step of Adam on log(largest) and the mantissa bits."""
    numbers, limits, first, second, count, zero = jnp.split(formats, [2, 4, 6, 8, _ZERO], axis=-1)
    largest, man_bits = jnp.split(numbers, 2, axis=-1)
    slopes = gradient[..., :2] * jnp.concatenate([largest, jnp.ones_like(man_bits)], -1)
    first, count = _BETA1 * first + (1 - _BETA1) * slopes, count + 1
    second = _BETA2 * second + (1 - _BETA2) * slopes**2
    step = rate * first / (1 - _BETA1**count) / (jnp.sqrt(second / (1 - _BETA2**count)) + 1e-18)
    largest *= jnp.exp(-step[..., :1])
    man_bits = jnp.clip(man_bits - step[..., 1:], limits[..., :1], limits[..., 1:])
    new = jnp.concatenate([largest, man_bits, limits, first, second, count, zero], -1)
    return jnp.where(jnp.isfinite(new).all(-1, keepdims=True), new, formats)  # as a skipped step


def with_formats(rounders: Mapping[str, Any] | None, formats: Params) -> Any:
    """The rounders, with these numbers wherever they say `learned`."""
    if rounders is None or not formats:
        return rounders

    def in_layer(layer: str, own: Rounders | Kinds, fill: Any = _filled) -> Rounders | Kinds:
        if isinstance(own, Kinds):
            options = tuple(in_layer(layer, each, jax.vmap(_filled)) for each in own.options)
            return dataclasses.replace(own, options=options)  # type: ignore[arg-type]
        filled = {}
        for role in LEARNED_ROLES:
            if (numbers := formats.get(f"{layer}.{role}")) is None:
                continue
            rounder = getattr(own, role)
            filled[role] = fill(rounder, numbers)
            if (right := formats.get(f"{layer}.{right_of(role)}")) is not None:
                right = right.at[..., 1].set(numbers[..., 1])  # the two share their widths
                right = fill(rounder.second or rounder, right)
                filled[role] = dataclasses.replace(filled[role], second=right)
        return own._replace(**filled)

    return {layer: in_layer(layer, own) for layer, own in rounders.items()}


def _filled(rounder: Rounder, numbers: jax.Array) -> Rounder:
    largest, man_bits, result = numbers[0], numbers[1], rounder
    for kernel in rounder.kernels:
        if not (isinstance(kernel.scale, GivenScale) and kernel.scale.is_learned):
            continue
        widths, scale = None, quotient(largest, to_float(rounder.grid.largest))
        if bits := kernel.scale.bits:
            whole = man_bits + lax.stop_gradient(jnp.rint(man_bits) - man_bits)
            widths = jnp.stack([bits - 1 - whole, whole])
            scale = scale_for(largest, widths)
        mode = "nearest_even" if kernel.mode == "nearest" else kernel.mode
        in_force = rounder.pick(kernel.__eq__)
        zero = lax.stop_gradient(numbers[_ZERO]) if kernel.zero_point else None
        own = rounder.with_numbers(scale, widths, mode, zero)
        result = jax.tree.map(lambda new, old, on=in_force: jnp.where(on, new, old), own, result)
    return result
