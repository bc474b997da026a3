"""Probes that tell formats apart where a loss cannot. Reported figures are in float64."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike


def named_output(result: Any, name: str) -> Any:
    """The key or field of that name, or else the whole result."""
    if isinstance(result, Mapping):
        return result.get(name, result)
    return getattr(result, name, result)


def are_logits(shapes: object) -> bool:
    """Whether a result of `jax.eval_shape` can be."""
    if not isinstance(shapes, jax.ShapeDtypeStruct) or not shapes.ndim or not shapes.size:
        return False
    return shapes.shape[-1] > 1 and bool(jnp.issubdtype(shapes.dtype, jnp.floating))


def described(shapes: object) -> str:
    """A result of `jax.eval_shape`, for a message."""
    if isinstance(shapes, jax.ShapeDtypeStruct):
        return f"an array {shapes.dtype}{list(shapes.shape)}"
    keys = f" of {', '.join(map(str, shapes))}" if isinstance(shapes, Mapping) else ""
    return f"a {type(shapes).__name__}{keys}"


def kl_divergence(reference_logits: ArrayLike, logits: ArrayLike) -> np.ndarray:
    """KL(reference ‖ other) in nats, over the last axis.

    Between 16-bit formats it is near 1e-7, which float32 cannot resolve.
    """
    with np.errstate(all="ignore"):
        return _divergence(_log_softmax(reference_logits), _log_softmax(logits))


class Predictions:
    """A reference's logits [tokens, vocab], to score others against."""

    _CHUNK = 2**21  # logits at a time, so that their float64 copies stay small

    def __init__(self, logits: np.ndarray) -> None:
        self._logits = logits

    def score(self, logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """The mean loss, KL from the reference, and share of tokens whose likeliest is the same."""
        losses, divergences, rows = [], [], max(self._CHUNK // logits.shape[1], 1)
        for start in range(0, len(logits), rows):
            part = slice(start, start + rows)
            with np.errstate(all="ignore"):
                q = _log_softmax(logits[part])
                p = q if logits is self._logits else _log_softmax(self._logits[part])
                losses.append(-q[np.arange(len(q)), targets[part]])
                divergences.append(_divergence(p, q))
        return {
            "loss": float(np.concatenate(losses).mean()),
            "kl": float(np.concatenate(divergences).mean()),
            "top1": float((logits.argmax(1) == self._logits.argmax(1)).mean()),
        }


def _divergence(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.maximum(np.sum(np.where(p == -np.inf, 0, np.exp(p) * (p - q)), axis=-1), 0)


def _log_softmax(logits: ArrayLike) -> np.ndarray:
    from scipy.special import log_softmax  # slow to import, and `compare` has no need of it

    return log_softmax(np.asarray(logits, np.float64), axis=-1)


def sqnr_db(reference: ArrayLike, actual: ArrayLike) -> float:
    """10 log10(Σ reference² / Σ (actual - reference)²). Inf where the two are equal."""
    reference, actual = np.asarray(reference, np.float64), np.asarray(actual, np.float64)
    with np.errstate(all="ignore"):
        noise = _level_db(actual - reference)
        return math.inf if noise == -math.inf else _level_db(reference) - noise


def _level_db(x: np.ndarray) -> float:
    top = np.abs(x).max(initial=0)
    energy = np.sum(np.square(x / top)) if 0 < top < math.inf else 1  # scaled, so it can't overflow
    return float(20 * np.log10(top) + 10 * np.log10(energy))


@jax.jit
def mean_kl(reference_logits: jax.Array, logits: jax.Array) -> jax.Array:
    """The mean of `kl_divergence` to about four digits, on the device and many times faster.

    With d the change of the logits less its mean under p, KL = log(1 + Σ p (e^d - 1 - d)). No
    term of that sum is negative, so float32 serves however small it is.
    """
    log_p = jax.nn.log_softmax(reference_logits)
    p = jnp.exp(log_p)
    change = jnp.where(log_p == -jnp.inf, 0, logits - reference_logits)
    d = change - (p * change).sum(-1, keepdims=True)
    series = p * d * d / 2 * (1 + d / 3 * (1 + d / 4 * (1 + d / 5)))
    small = jnp.log1p(jnp.where(abs(d) < 0.1, series, jnp.exp(log_p + d) - p * (1 + d)).sum(-1))
    return lax.cond(
        jnp.isinf(small).any(),
        lambda: jnp.where(jnp.isinf(small), jax.nn.logsumexp(log_p + d, -1), small),
        lambda: small,
    ).mean()
