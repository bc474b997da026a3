"""Probes that tell formats apart where a loss cannot. They work on the host, in float64."""

import math
from typing import Any

import numpy as np


def kl_divergence(reference_logits: Any, logits: Any) -> np.ndarray:
    """KL(reference ‖ other) in nats, over the last axis.

    Between 16-bit formats it is near 1e-7, which float32 cannot resolve.
    """
    with np.errstate(all="ignore"):
        p, q = _log_softmax(reference_logits), _log_softmax(logits)
        return np.maximum(np.sum(np.where(p == -np.inf, 0, np.exp(p) * (p - q)), axis=-1), 0)


def _log_softmax(logits: Any) -> np.ndarray:
    x = np.asarray(logits, np.float64)
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def sqnr_db(reference: Any, actual: Any) -> float:
    """10 log10(Σ reference² / Σ (actual - reference)²). Inf where the two are equal."""
    reference, actual = np.asarray(reference, np.float64), np.asarray(actual, np.float64)
    with np.errstate(all="ignore"):
        noise = _level_db(actual - reference)
        return math.inf if noise == -math.inf else _level_db(reference) - noise


def _level_db(x: np.ndarray) -> float:
    top = np.abs(x).max(initial=0)
    energy = np.sum(np.square(x / top)) if 0 < top < math.inf else 1  # scaled, so it can't overflow
    return float(20 * np.log10(top) + 10 * np.log10(energy))
