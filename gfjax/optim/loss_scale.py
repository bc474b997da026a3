"""Loss scaling, which lifts small gradients into a narrow format's range."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError, check_count

INITIAL_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
_LIMITS = (2.0**-64, 2.0**64)


class LossScaleState(NamedTuple):
    """The state of `loss_scaling`.

    Attributes:
        scale: What to multiply the next loss by.
        skipped: How many steps so far had a gradient that was not finite.
        good_steps: Finite steps since the last skipped step or the last growth interval.
        inner: The wrapped optimizer's state.

    >>> state = gf.optim.loss_scaling(optax.sgd(0.5), 128).init(jnp.ones(1))
    >>> float(state.scale), int(state.skipped)
    (128.0, 0)
    """

    scale: jax.Array
    skipped: jax.Array
    good_steps: jax.Array
    inner: optax.OptState


def loss_scaling(
    tx: optax.GradientTransformation,
    scale: float | str = "dynamic",
    *,
    initial: float = INITIAL_SCALE,
    growth_interval: int = GROWTH_INTERVAL,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it takes the gradient of `loss * state.scale`.

    The gradient is divided by the scale again. If it is not finite the step is skipped: the
    update is zero, and the optimizer's state stays as it was.

    Args:
        tx: Any Optax optimizer.
        scale: A number, or `dynamic`: the scale halves at each skipped step, and doubles after
            `growth_interval` good ones.
        initial: Where a dynamic scale starts.
        growth_interval: How many finite steps in a row double a dynamic scale.

    >>> tx, w = gf.optim.loss_scaling(optax.sgd(0.5)), jnp.ones(1)
    >>> state = tx.init(w)
    >>> updates, state = tx.update(jax.grad(lambda w: w.sum() * state.scale)(w), state, w)
    >>> updates.tolist()
    [-0.5]
    >>> updates, state = tx.update(jnp.array([jnp.inf]), state, w)
    >>> updates.tolist(), int(state.skipped), float(state.scale)
    ([0.0], 1, 32768.0)
    """
    start = initial if scale == "dynamic" else scale
    if isinstance(start, str | bool) or not 0 < start < math.inf:
        raise GfjaxError(f"a loss scale is 'dynamic' or a positive number; got {start!r}")
    interval = check_count("growth_interval", growth_interval)
    return scaled(tx, start, 2.0 if scale == "dynamic" else 1.0, interval)


def scaled(
    tx: optax.GradientTransformation, start: ArrayLike, factor: ArrayLike, interval: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """The same, with settings that may be traced. A factor of 1 keeps the scale fixed."""
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> LossScaleState:
        return LossScaleState(jnp.float32(start), jnp.int32(0), jnp.int32(0), inner.init(params))

    def update(
        grads: optax.Updates, state: LossScaleState, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, LossScaleState]:
        grads = jax.tree.map(lambda g: (g / state.scale).astype(g.dtype), grads)
        finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)], bool).all()
        updates, new = inner.update(grads, state.inner, params, **extra)
        grows = finite & (state.good_steps + 1 >= interval)
        moved = jnp.clip(jnp.where(finite, state.scale * factor, state.scale / factor), *_LIMITS)
        updates = optax.tree.where(finite, updates, optax.tree.zeros_like(updates))
        return updates, LossScaleState(
            scale=jnp.where((factor != 1) & (grows | ~finite), moved, state.scale),
            skipped=state.skipped + (~finite).astype(jnp.int32),
            good_steps=jnp.where(finite & ~grows, state.good_steps + 1, 0),
            inner=optax.tree.where(finite, new, state.inner),
        )

    return optax.GradientTransformationExtraArgs(init, update)
