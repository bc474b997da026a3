"""The parameters as the forward matmuls see them, under the `weights` role."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from gfjax.errors import GfjaxError
from gfjax.policy import Plan
from gfjax.policy.evidence import WeightUse
from gfjax.policy.paths import leaf_paths
from gfjax.rounding.blocks import Axes
from gfjax.rounding.quantize import as_floats
from gfjax.rounding.rounder import Rounder, refuse_stateful, with_key

T = TypeVar("T")


def rounded_weights(params: T, plan: object, time: float | jax.Array, key: jax.Array | None) -> T:
    if not isinstance(plan, Plan) or plan.evidence is None:
        raise GfjaxError(
            "only a plan knows which parameters are weights, and along which axis they are "
            "summed; pass gf.plan(model, policy, params, ...) in place of the policy"
        )
    if any("smooth" in row[-1].changes for row in plan.layers.values()):
        raise GfjaxError(
            "under `smooth` a matmul rounds s · w, which only a model that divides its inputs by s "
            "can use; run it with gf.simulate, or let `gfjax export` fold s in"
        )
    weights = {layer: own.weights for layer, own in plan.rounders(time, shared=False).items()}
    refuse_stateful(weights, "round_params")
    rounders, uses = with_key(weights, key), plan.evidence.uses
    leaves, structure = jax.tree.flatten(params)
    pairs = zip(leaf_paths(params), leaves, strict=True)
    rounded = [rounded_for(uses.get(path), path, x, rounders, plan) for path, x in pairs]
    return jax.tree.unflatten(structure, rounded)


def rounded_for(
    use: WeightUse | None,
    path: str,
    x: jax.Array,
    rounders: Mapping[str, Rounder | None],
    plan: Plan,
) -> jax.Array:
    """One parameter as a matmul or a look-up sees it. `rounders` are that role's, by layer."""
    if use is None or not (own := [each for layer in use.layers if (each := rounders[layer])]):
        return x
    if any(kernel.hadamard for rounder in own for kernel in rounder.kernels):
        raise GfjaxError(
            "a Hadamard transform rounds rotated weights, which only a model that rotates "
            "its activations can use; leave `hadamard` out"
        )
    stack = plan.stack_axes.get(path, 0) if use.layers[1:] else -1
    if use.axes is None or stack is None:
        raise GfjaxError(
            f"{path!r} is reshaped, cut or changed on its way to {use.layers[0]!r}, so no "
            "rounding of the parameter itself gives what that matmul sees"
        )
    if not use.layers[1:]:
        return own[0].apply(as_floats(x), use.axes)
    axes = Axes(*(tuple(a - 1 if a > stack else a for a in each) for each in use.axes))
    slices = zip(map(rounders.get, use.layers), jnp.unstack(as_floats(x), axis=stack), strict=True)
    return jnp.stack([r.apply(each, axes) if r else each for r, each in slices], stack)
