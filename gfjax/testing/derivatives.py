"""Derivatives with no differentiation rule and no cancellation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from gfjax.errors import GfjaxError

_STEP = 2.0**-100


def complex_step(
    function: Callable[[Any], Any], x: ArrayLike, direction: ArrayLike | None = None
) -> np.ndarray:
    """The derivative of a real-analytic function along a direction: Im f(x + ihv) / h.

    It is right to float64 accuracy. The function must take complex input, as those of `gf.ops`
    do. The direction is all ones by default, which for an elementwise function gives f'(x).

    >>> gf.testing.complex_step(lambda x: x * x * x, [2.0]).tolist()
    [12.0]
    """
    point = np.asarray(x, np.float64)
    along = np.broadcast_to(1.0 if direction is None else direction, point.shape)
    with jax.enable_x64(True):
        result = np.asarray(
            function(jax.numpy.asarray(point + 1j * _STEP * along.astype(np.float64)))
        )
    if result.dtype != np.complex128:
        raise GfjaxError(
            f"the function returned {result.dtype} for complex128 input, so the step was lost; "
            "it must not take a magnitude, a real part or a narrower type"
        )
    return result.imag / _STEP
