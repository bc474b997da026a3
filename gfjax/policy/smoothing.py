"""The setting `smooth`: a strength for the pass, the factors that it finds, and how they act."""

import base64
import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.rounding.bits import Int32, divide
from gfjax.rounding.rounder import Ints, choose_row

AUTO, OFF = "auto", "off"
Channels = Sequence[int]  # the axes of an operand that hold the input channels, row-major
_FORMS = "a strength from 0 to 1 such as 0.5, 'auto', false, or a factor for each input channel"


@dataclasses.dataclass(frozen=True, repr=False)
class Smoothing:
    """One layer's factors s, by which x @ w becomes (x / s) @ (s · w)."""

    data: bytes  # little-endian float32
    strength: float | None  # that gave them

    @staticmethod
    def of(factors: Any, strength: float | None = None) -> "Smoothing":
        given = np.asarray(factors)
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iuf":
            raise GfjaxError(f"expected {_FORMS}; got {factors!r:.60}")
        if not ((given >= 2.0**-126) & (given <= 2.0**126)).all():
            raise GfjaxError("each factor must be a positive number, from 2^-126 to 2^126")
        return Smoothing(given.astype("<f4").tobytes(), strength)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Smoothing":
        if not {"factors"} <= data.keys() <= {"factors", "strength"}:
            raise GfjaxError(f"expected {_FORMS}; got the keys {', '.join(map(str, data))}")
        try:
            factors = np.frombuffer(base64.b64decode(data["factors"], validate=True), "<f4")
        except (ValueError, TypeError):
            raise GfjaxError("`factors` is not float32 in base64; save the policy again") from None
        return Smoothing.of(factors, _strength(data["strength"]) if "strength" in data else None)

    def as_data(self) -> dict[str, Any]:
        """One string, since a large model has a million factors."""
        strength = {} if self.strength is None else {"strength": self.strength}
        return strength | {"factors": base64.b64encode(self.data).decode()}

    @property
    def factors(self) -> np.ndarray:
        return np.frombuffer(self.data, "<f4")

    def __str__(self) -> str:
        if (self.factors == 1).all():
            return "none"
        count = f"{len(self.factors)} factors"
        return count if self.strength is None else f"{self.strength:g} ({count})"

    def __repr__(self) -> str:
        return repr(self.as_data())


Smooth = float | str | Smoothing


def _strength(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 <= float(given) <= 1:
        raise GfjaxError(f"expected {_FORMS}; got {given!r:.60}")
    return float(given)


def as_smooth(given: Any) -> Smooth:
    """False becomes OFF, which no strength equals."""
    if given is False:
        return OFF
    if isinstance(given, Smoothing) or (isinstance(given, str) and given in (AUTO, OFF)):
        return given
    if isinstance(given, Mapping):
        return Smoothing.from_data(given)
    if isinstance(given, list | tuple) and not all(map(np.isscalar, given)):
        raise GfjaxError(f"expected {_FORMS}; got {given!r:.60}")
    return Smoothing.of(given) if np.ndim(given) else _strength(given)


def needs_factors(smooth: Smooth | None) -> bool:
    return isinstance(smooth, float) or smooth == AUTO


def refuse_without_factors(smooth: Smooth | None) -> None:
    if needs_factors(smooth):
        raise GfjaxError(
            f"`smooth: {smooth}` takes its factors from a layer's inputs, and here there is no "
            "data; use gf.quantize_model first, or `gfjax eval` or `export` with `calibration=`"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Smoother:
    """A layer's factors as run-time data. One number stands for every channel's."""

    factors: Ints

    @staticmethod
    def of(smooth: Smooth | None) -> "Smoother | None":
        refuse_without_factors(smooth)
        return Smoother(smooth.factors) if isinstance(smooth, Smoothing) else None

    @staticmethod
    def choose(options: Sequence["Smoother"], index: Int32) -> "Smoother":
        counts = {each.factors.shape for each in options} - {()}
        if len(counts) > 1:
            raise GfjaxError("the layers of a stack have `smooth` factors of different lengths")
        shape = max(counts, default=())
        rows = [each.factors * np.ones(shape, np.float32) for each in options]
        return Smoother(choose_row(rows, index))

    def operands(
        self, x: jax.Array, in_x: Channels, w: jax.Array, in_w: Channels
    ) -> tuple[jax.Array, jax.Array]:
        """x / s and s · w."""
        return _divided(x, self.along(x, in_x)), w * self.along(w, in_w)

    def along(self, x: jax.Array, channels: Channels) -> jax.Array:
        """The factors, shaped to broadcast against an operand."""
        factors, lengths = jnp.asarray(self.factors, x.dtype), [x.shape[i] for i in channels]
        if not factors.ndim:
            return factors
        if len(factors) != math.prod(lengths):
            raise GfjaxError(
                f"`smooth` has {len(factors)} factors, and the matmul {math.prod(lengths)} input "
                "channels; run gf.quantize_model on this model"
            )
        others = [axis for axis in range(x.ndim) if axis not in channels]
        return jnp.expand_dims(factors.reshape(lengths).transpose(np.argsort(channels)), others)


@jax.custom_jvp
def _divided(x: jax.Array, factors: jax.Array) -> jax.Array:
    """With the same bits under `jit`, where XLA would multiply by a reciprocal."""
    return divide(x, factors) if x.dtype == jnp.float32 else x / factors


_divided.defjvps(lambda tangent, _, x, factors: tangent / factors, None)
