"""`LearnedFormat`: a float format whose widths and range are real numbers with gradients."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.formats import Format
from gfjax.rounding.bits import divide
from gfjax.rounding.grid import grid_of
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale, is_traced, positive_float32

EXP_BITS, MAN_BITS = range(1, 8), range(24)
_STAND_IN = Format(4, 3, specials="finite")  # while the widths are traced. It selects the kernel.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LearnedFormat:
    """A pytree of three real numbers that gradients can choose. It serves wherever a format does.

    It rounds as `Format(round(e), round(m), specials="finite")`, under the scale that makes its
    largest value c. The manual's page on quantization-aware training has the derivatives.

    Args:
        exp_bits: e, which is clamped to 1 to 7.
        man_bits: m, which is clamped to 0 to 23.
        largest: c, which must be positive. Learn its logarithm.

    >>> f = gf.LearnedFormat(exp_bits=2.0, man_bits=1.2, largest=3.0)
    >>> gf.quantize(jnp.array([0.3, 1.2, 9.0]), f).tolist()
    [0.25, 1.0, 3.0]
    >>> float(jax.grad(lambda f: gf.quantize(9.0, f))(f).largest)
    1.0
    """

    exp_bits: ArrayLike
    man_bits: ArrayLike
    largest: ArrayLike

    def quantizer(self) -> Quantizer:
        """The ordinary quantizer that gives the same bits.

        >>> print(gf.LearnedFormat(2.0, 1.2, 3.0).quantizer())
        e2m1/clipped/scale=0.5
        """
        if self._is_traced:
            raise GfjaxError("a traced LearnedFormat has no one quantizer; pass it as the format")
        return Quantizer(self)

    @property
    def _is_traced(self) -> bool:
        """It also refuses what is known to be wrong."""
        numbers = vars(self)
        for name, value in numbers.items():
            if np.ndim(value):
                raise GfjaxError(f"{name} is one number; map over several with jax.vmap")
            if name == "largest" and not is_traced(value):
                positive_float32(name, value)
            elif not is_traced(value) and np.isnan(value):
                raise GfjaxError(f"{name} is NaN; give a number of bits")
        return any(map(is_traced, numbers.values()))

    @property
    def format(self) -> Format:
        if self._is_traced:
            return _STAND_IN
        pairs = (self.exp_bits, EXP_BITS), (self.man_bits, MAN_BITS)
        e, m = (int(np.clip(np.rint(np.float32(n)), span[0], span[-1])) for n, span in pairs)  # type: ignore[arg-type]
        return Format(e, m, specials="finite")

    @property
    def options(self) -> dict[str, Any]:
        """As a `Quantizer`'s."""
        if not self._is_traced:
            known = np.float32(self.largest) / np.float32(self.format.largest)  # type: ignore[arg-type]
            return {"scale": GivenScale(known), "gradient": "clipped"}
        widths = jnp.stack([jnp.float32(self.exp_bits), jnp.float32(self.man_bits)])
        scale = scale_for(jnp.float32(self.largest), widths)
        return {"scale": GivenScale(scale, widths), "gradient": "clipped"}


def whole_widths(widths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of an array [..., 2], the exponent and mantissa bits that are in force."""
    rounded = jnp.rint(jnp.nan_to_num(lax.stop_gradient(widths)))
    e, m = (jnp.clip(rounded[..., i], s[0], s[-1]) for i, s in enumerate((EXP_BITS, MAN_BITS)))
    return e.astype(jnp.int32), m.astype(jnp.int32)


def grid_for(widths: jax.Array, rounding: str) -> jax.Array:
    """The grid's integers, along the last axis."""
    e, m = whole_widths(widths)
    return jnp.asarray(_grids(rounding))[e - EXP_BITS[0], m]


def scale_for(largest: jax.Array, widths: jax.Array) -> jax.Array:
    """The scale that takes the format's largest value to `largest`. NaN if a width is NaN."""
    e, m = whole_widths(widths)
    top = jnp.asarray(_largest_values())[e - EXP_BITS[0], m]
    return quotient(largest, jnp.where(jnp.isnan(widths).any(-1), jnp.nan, top))


@jax.custom_jvp
def quotient(x: jax.Array, constant: jax.Array) -> jax.Array:
    return divide(x, constant)


quotient.defjvps(lambda dx, _, x, constant: dx / constant, None)


def _formats() -> list[list[Format]]:
    return [[Format(e, m, specials="finite") for m in MAN_BITS] for e in EXP_BITS]


@functools.cache
def _largest_values() -> np.ndarray:
    return np.array([[format.largest for format in row] for row in _formats()], np.float32)


@functools.cache
def _grids(rounding: str) -> np.ndarray:
    options: dict[str, Any] = {"rounding": rounding, "gradient": "clipped", "scale": GivenScale()}
    rows = [[grid_of(Quantizer(format, **options)) for format in row] for row in _formats()]
    return np.array(rows, np.int32)


def to_be_learned(bits: int) -> Quantizer:
    """For a config: the runner trains the split of this many bits, and their range."""
    if type(bits) is not int or not 3 <= bits <= 24:
        raise GfjaxError(f"learned is the number of bits, from 3 to 24; got {bits!r}")
    exp_bits = min(bits // 2, 4)
    start = Format(exp_bits, bits - 1 - exp_bits, specials="finite")
    return Quantizer(start, scale=GivenScale(learned=True, bits=bits), gradient="clipped")
