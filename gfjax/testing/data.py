"""Test data whose right answers are exact. It is made on the host, so no device can change it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gfjax.errors import GfjaxError, check_count
from gfjax.formats import Format
from gfjax.rounding.codec import decode
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantizer import QuantizerLike, as_quantizer

Shape = int | Sequence[int]


class NormData(NamedTuple):
    """What `exact_norm_data` returns, all in float32.

    Attributes:
        x: The values, [channels, length].
        mean, variance, mean_square: Each channel's statistics, [channels].

    >>> data = gf.testing.exact_norm_data(3, 64, "bf16")
    >>> data.x.shape, data.mean.shape
    ((3, 64), (3,))
    """

    x: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    mean_square: np.ndarray


def _draws(seed: int, stream: int, shape: Shape, count: int) -> np.ndarray:
    """Whole numbers below `count`. NumPy never changes a bit generator's raw stream."""
    return (np.random.PCG64([seed, stream]).random_raw(shape) % np.uint64(count)).astype(np.int64)


def exact_norm_data(channels: int, length: int, fmt: QuantizerLike, *, seed: int = 0) -> NormData:
    """Channels whose mean, variance and mean square are exact in a format.

    So is every partial sum on the way to them, so a norm's statistics must match bit for bit
    under any role.

    Args:
        channels: The number of rows. Transpose the data for `BatchNorm`.
        length: A power of two. One too long to be exact is refused.
        fmt: The format in which the statistics are exact.
        seed: The same seed gives the same data, on any machine.

    >>> data = gf.testing.exact_norm_data(3, 64, "bf16")
    >>> bool((data.x.var(axis=1) == data.variance).all())
    True
    """
    layout = as_quantizer(fmt).format
    if layout.table or layout.has_zero_point:
        raise GfjaxError(f"exact statistics need a float's even steps, which {layout} has not")
    check_count("channels", channels)
    if check_count("length", length, least=2) & (length - 1):
        raise GfjaxError(f"length must be a power of two, so that dividing is exact; got {length}")
    precision, halvings = layout.as_float.man_bits + 1, length.bit_length() - 1
    centred = precision - halvings < 3  # pairs ±m·f among zeros, in place of m(1 ± f)
    # A sum of `terms` squares, each of 2 · `bits` bits and below 2, must fit the mantissa.
    terms = min(length, 2 ** max(precision - 4, 1)) if centred else length
    bits = max((precision - terms.bit_length()) // 2, 1)
    low, high = _exponents(layout.as_float, 2 * bits + halvings, terms.bit_length())
    if precision < 3 or low > high:
        raise GfjaxError(
            f"a channel of {length} values is too long to have exact statistics in {layout}; "
            "use a shorter one"
        )
    middle = min(max(0, low), high)
    m = 2.0 ** np.clip(middle + _draws(seed, 0, (channels, 1), 5) - 2, low, high)
    m *= 1 - 2 * _draws(seed, 1, (channels, 1), 2)
    f = (1 + _draws(seed, 2, (channels, terms // 2), 2 ** (bits - 1))) / 2**bits
    offsets = np.zeros((channels, length // 2))
    places = np.arange(terms // 2) * (length // terms) + _draws(seed, 3, f.shape, length // terms)
    np.put_along_axis(offsets, places, f, axis=1)
    x = m * ((not centred) + np.stack([offsets, -offsets], -1).reshape(channels, length)) + 0.0
    statistics = x.mean(1), x.var(1), np.square(x).mean(1)
    return NormData(*(each.astype(np.float32) for each in (x, *statistics)))


def _exponents(format: Format, below: int, above: int) -> tuple[int, int]:
    """The range of e for which 2^(2e - below) to 2^(2e + above) are normal or on the grid."""
    finest = format.smallest if format.subnormals == "gradual" else 2 * format.smallest_normal
    lowest = math.ceil((math.log2(max(finest, 2.0**-126)) + below) / 2)
    return lowest, (format.max_exponent - above) // 2


def sparse_gradients(shape: Shape, *, density: float = 0.25, seed: int = 0) -> np.ndarray:
    """Whole numbers from -2 to 2, as float32, mostly zeros: cotangents whose sums stay exact.

    Args:
        shape: The result's shape.
        density: The expected share of values that are not zero.
        seed: The same seed gives the same data, on any machine.

    >>> sorted(set(gf.testing.sparse_gradients(1000).tolist()))
    [-2.0, -1.0, 0.0, 1.0, 2.0]
    """
    if not 0 <= density <= 1:
        raise GfjaxError(f"density is a share, from 0 to 1; got {density}")
    values = np.array([-2, -1, 1, 2], np.float32)[_draws(seed, 4, shape, 4)]
    return np.where(_draws(seed, 5, shape, 2**32) < density * 2**32, values, np.float32(0))


def random_on_grid(
    shape: Shape, fmt: QuantizerLike, *, scale: float | None = 1.0, seed: int = 0
) -> np.ndarray:
    """Random finite float32 values that a format holds exactly.

    Args:
        shape: The result's shape.
        fmt: The format.
        scale: Values are uniform between ±scale, and then rounded toward zero. With None, every
            finite code is as likely as any other, so they cover the format's whole range.
        seed: The same seed gives the same data, on any machine.

    >>> x = gf.testing.random_on_grid((2, 3), "e4m3")
    >>> bool((gf.quantize(x, "e4m3") == x).all())
    True
    """
    quantizer = as_quantizer(fmt)
    if scale is not None:
        uniform = scale * (_draws(seed, 6, shape, 2**53) / 2**52 - 1)
        return np.asarray(quantize(uniform, quantizer, rounding="toward_zero"), np.float32)
    if table := quantizer.format.table:
        return table.values[_draws(seed, 7, shape, len(table.values))]
    codes = _draws(seed, 7, shape, quantizer.format.as_float.largest_code + 1)
    sizes = np.asarray(decode(codes, quantizer))
    if quantizer.format.has_zero_point:
        return sizes
    return np.where((_draws(seed, 8, shape, 2) == 1) & (sizes != 0), -sizes, sizes)
