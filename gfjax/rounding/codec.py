"""Between values and a format's own bits, with or without scales."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.formats.tables import Table
from gfjax.rounding import bits as f32
from gfjax.rounding.bits import split_float64, to_bits, to_float
from gfjax.rounding.blocks import Axes, Blocks
from gfjax.rounding.lookup import index_in
from gfjax.rounding.quantize import as_floats, check_axis, quantize
from gfjax.rounding.quantizer import Quantizer, QuantizerLike, as_quantizer
from gfjax.rounding.rounder import Rounder, refuse_stateful, with_key
from gfjax.rounding.scale import Scale, is_traced
from gfjax.rounding.scaling import Factors, PowersOfTwo, Scales, Shifted, TwoLevels, spread


def encode(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Rounds x as `quantize` does, and returns the codes as uint8, uint16 or uint32.

    The sign is the highest of the format's bits. Every NaN gets the format's one NaN code, or
    zero if it has none, which warns unless x is traced. Integer formats are in two's complement.

    Args:
        x: Real floating-point values.
        fmt: A name, a `Format`, or a `Quantizer` with no scale.
        rounding, overflow, key: As for `quantize`.

    >>> hex(gf.encode(1.0, "gf16")), hex(gf.encode(float("nan"), "gf16"))
    ('0x3e00', '0x7fff')
    """
    layout = _unscaled(fmt)
    rounded = quantize(x, fmt, rounding=rounding, overflow=overflow, key=key)
    if layout.nan_code is None and not is_traced(rounded) and np.isnan(rounded).any():
        warnings.warn(f"{layout} has no code for NaN, which becomes 0", RuntimeWarning, 2)
    if layout.table:
        return _listed_codes(rounded, layout.table)
    if layout.has_zero_point:
        return jnp.nan_to_num(rounded).astype(_code_type(layout))
    return _pack(rounded, _Fields.of(layout))


def decode(bits: ArrayLike, fmt: QuantizerLike) -> jax.Array:
    """The float32 values of a format's codes.

    A number that is no code of the format is an error; under `jit` it gives NaN.

    Args:
        bits: Integer codes, as `encode` returns them.
        fmt: A name, a `Format`, or a `Quantizer` with no scale.

    >>> float(gf.decode(0x4124, "gf16"))
    3.140625
    """
    return _decode(bits, _unscaled(fmt))


def _decode(bits: ArrayLike, layout: NumberFormat) -> jax.Array:
    codes = bits if isinstance(bits, jax.Array) else np.asarray(bits)
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(f"codes are unsigned integers, as `encode` returns, not {codes.dtype}")
    table = layout.table
    count = len(table.by_code) if table else 2**layout.bits
    if not is_traced(codes) and codes.size:
        for code in (int(codes.min()), int(codes.max())):
            if not 0 <= code < count:
                raise GfjaxError(
                    f"{code} is not a code of {layout.name}, whose codes are 0 to "
                    f"{count - 1}; view signed integers as unsigned first"
                )
        codes = codes.astype(np.uint32)
    if not (table or layout.has_zero_point):
        return _unpack(codes, _Fields.of(layout))
    codes = jnp.asarray(codes)
    values = jnp.asarray(table.by_code)[codes.astype(jnp.int32)] if table else jnp.float32(codes)
    return jnp.where((codes >= 0) & (codes.astype(jnp.float32) < count), values, jnp.nan)


def _code_type(format: NumberFormat) -> np.dtype:
    return np.min_scalar_type(2**format.bits - 1)


@functools.partial(jax.jit, static_argnums=1)
def _listed_codes(x: jax.Array, table: Table) -> jax.Array:
    bits = split_float64(x)[0] if x.dtype == jnp.float64 else to_bits(x)
    codes = jnp.asarray(table.codes)[index_in(bits, None, table)]
    return jnp.where(jnp.isnan(x), table.nan_code or 0, codes).astype(_code_type(table))


def _unscaled(format: QuantizerLike) -> NumberFormat:
    quantizer = as_quantizer(format)
    if quantizer.scale or quantizer.hadamard:
        raise GfjaxError(
            f"codes alone do not give the values of {quantizer}; "
            "use gf.encode_scaled and gf.decode_scaled"
        )
    return quantizer.format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Fields:
    """A format's layout as data, so that all formats of one storage type share a program."""

    bits: np.int32  # with the sign's place, even where no code reaches it
    last_code: np.uint32
    man_bits: np.int32
    bias: np.int32
    min_exponent: np.int32
    smallest: np.int32  # the codes of magnitudes
    largest: np.int32
    inf: np.int32  # -1 if there is none
    nan: np.uint32
    gradual: np.bool_
    fnuz: np.bool_
    twos_complement: bool = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(format: NumberFormat) -> "_Fields":
        floats = format.as_float
        return _Fields(
            bits=np.int32(floats.bits),
            last_code=np.uint32(2**format.bits - 1),
            man_bits=np.int32(floats.man_bits),
            bias=np.int32(floats.bias),
            min_exponent=np.int32(floats.min_exponent),
            smallest=np.int32(floats.smallest_code),
            largest=np.int32(floats.largest_code),
            inf=np.int32(-1 if format.inf_code is None else format.inf_code),
            nan=np.uint32(format.nan_code or 0),
            gradual=np.bool_(floats.subnormals == "gradual"),
            fnuz=np.bool_(floats.specials == "fnuz"),
            twos_complement=format.twos_complement,
            dtype=_code_type(format),
        )

    @property
    def sign_place(self) -> jax.Array:
        return f32.unsigned(self.bits - 1)

    @property
    def all_ones(self) -> jax.Array:
        return (jnp.uint32(2) << self.sign_place) - 1


@jax.jit
def _pack(x: jax.Array, format: _Fields) -> jax.Array:
    bits = f32.split_float64(x)[0] if x.dtype == jnp.float64 else f32.to_bits(x)
    size = bits & f32.MAGNITUDE
    normal = f32.normalise(size)
    exponent = (normal >> 23) - 127
    below = jnp.maximum(format.min_exponent - exponent, 0)
    # A normal value's leading one lands in the exponent field and adds 1 to it.
    significand = ((normal & f32.MANTISSA) | f32.IMPLICIT) >> (23 - format.man_bits + below)
    code = ((exponent + below + format.bias - 1) << format.man_bits) + significand
    code = jnp.where(size == 0, 0, jnp.where(size == f32.INF, jnp.maximum(format.inf, 0), code))
    signed = f32.unsigned(code) | (f32.unsigned(bits) >> 31 << format.sign_place)
    if format.twos_complement:
        signed = f32.unsigned(jnp.where(bits < 0, -code, code)) & format.all_ones
    return jnp.where(size > f32.INF, format.nan, signed).astype(format.dtype)


@jax.jit
def _unpack(codes: jax.Array, format: _Fields) -> jax.Array:
    whole = codes.astype(jnp.uint32)
    code = f32.to_bits(whole & (format.all_ones >> 1))
    normal = (code << (23 - format.man_bits)) + ((127 - format.bias) << 23)
    unit = (format.min_exponent - format.man_bits) << 23  # a subnormal step's exponent
    scaled = f32.to_bits(code.astype(jnp.float32)) + unit
    normal = jnp.where(format.gradual & (code >> format.man_bits == 0), scaled, normal)
    size = jnp.where(code < format.smallest, 0, f32.denormalise(normal))
    size = jnp.where(code == format.inf, f32.INF, jnp.where(code > format.largest, f32.NAN, size))
    invalid = (whole > format.last_code) | (codes < 0) | (format.fnuz & (whole == format.nan))
    if codes.dtype.itemsize > 4:
        invalid |= codes >> 32 != 0
    if format.twos_complement:
        steps = f32.to_bits(whole << (31 - format.sign_place)) >> (32 - format.bits)
        step = f32.to_float(unit + (127 << 23))
        return jnp.where(invalid, jnp.nan, steps.astype(jnp.float32) * step)
    sign = f32.to_bits(whole >> format.sign_place << 31)
    return f32.to_float(jnp.where(invalid, f32.NAN, size | sign))


class TwoLevelScales(NamedTuple):
    block: jax.Array  # codes of the scale's format
    tensor: jax.Array  # one float32


class ZeroPointScales(NamedTuple):
    scale: Any  # as for a format with no zero point
    zero: jax.Array  # the code that stands for 0


def encode_scaled(
    x: ArrayLike,
    fmt: QuantizerLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    key: jax.Array | None = None,
    axis: int = -1,
) -> tuple[jax.Array, Any]:
    """Rounds x as `quantize` does, and returns (codes, scales).

    The codes have x's shape, one to an array element. The scales have it too, with the number
    of blocks in place of each blocked axis; a tensor's one scale has no axes. Float32 scales
    are values, and others are codes: E8M0's stands for 2^(code - 127). NVFP4's are a pair of
    `block` codes and the `tensor` scale. For `uintN` they are a pair of `scale` and `zero`.

    Args:
        x: Real floating-point values.
        fmt: The name of a scaled format, such as `mxfp4`, or a `Quantizer` with a scale.
        rounding, overflow, key, axis: As for `quantize`.

    >>> codes, scales = gf.encode_scaled(jnp.array([12.0, -2.0]), "mxfp4")
    >>> codes.tolist(), scales.tolist()
    ([7, 10], [128])
    """
    quantizer = Quantizer(fmt, rounding=rounding, overflow=overflow)
    _check_scaled(quantizer)
    rounder = with_key(Rounder.of(quantizer), key)
    return _encode(check_axis(as_floats(x, rounder), axis), rounder, quantizer.format, axis)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _encode(
    x: jax.Array, rounder: Rounder, format: NumberFormat, axis: int
) -> tuple[jax.Array, Any]:
    scale = rounder.kernel.scale
    assert scale is not None
    if x.dtype == jnp.float64:
        x = rounder.narrow(*split_float64(x))
    blocks, _, scales = rounder.find_scales(to_bits(x), Axes.of(x.ndim, axis))
    elements = to_float(rounder.scaled_elements(to_bits(x), spread(scales, blocks)))
    return encode_elements(elements, scales, blocks, scale, format)


def encode_elements(
    elements: jax.Array, scales: Scales, blocks: Blocks, scale: Scale, format: NumberFormat
) -> tuple[jax.Array, Any]:
    """As `encode_scaled`, for elements that are divided by their scales and rounded already."""
    shape = _scales_shape(blocks, scale)
    if isinstance(scales, Shifted):
        zero = scales.zero.reshape(shape).astype(_code_type(format))
        stored = ZeroPointScales(_stored(scales.scales, scale, shape), zero)
        return encode(elements + blocks.spread(scales.zero), format), stored
    return encode(elements, format), _stored(scales, scale, shape)


def _stored(scales: Scales, scale: Scale, shape: tuple[int, ...]) -> Any:
    shared = scales[0].reshape(shape)
    if scale.format is None:
        return shared.astype(jnp.uint8)
    shared = shared if scale.format.bits == 32 else _pack(shared, _Fields.of(scale.format))
    return TwoLevelScales(shared, scales.tensor) if isinstance(scales, TwoLevels) else shared


def decode_scaled(
    codes: ArrayLike, scales: Any, fmt: QuantizerLike, *, axis: int = -1
) -> jax.Array:
    """The float32 values that `encode_scaled` encoded: each element's value times its scale.

    Args:
        codes: The elements' integer codes.
        scales: The scales, as `encode_scaled` returns them.
        fmt: The scaled format or `Quantizer` that they were encoded in.
        axis: The axis that they were encoded along.

    >>> gf.decode_scaled(jnp.array([7, 10]), jnp.array([128]), "mxfp4").tolist()
    [12.0, -2.0]
    """
    quantizer = Quantizer(fmt)
    scale = _check_scaled(quantizer)
    elements = check_axis(decode(codes, quantizer.format), axis)
    blocks = Blocks(elements.shape, scale.block, Axes.of(elements.ndim, axis))

    def pair(given: Any, what: str) -> Any:
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise GfjaxError(f"{quantizer} has a pair of {what}")
        return given

    def by_block(given: ArrayLike) -> jax.Array:
        shared = jnp.asarray(given)
        if shared.shape != (expected := _scales_shape(blocks, scale)):
            raise GfjaxError(
                f"codes of shape {elements.shape} in {quantizer} have scales of shape {expected} "
                f"along axis {axis}, not {shared.shape}; pass the axis that they were encoded along"
            )
        return shared.reshape([1 if i in blocks.within else n for i, n in enumerate(blocks.shape)])

    if quantizer.zero_point_bits:
        scales, zero = pair(scales, "its scales and its zero points")
        elements -= blocks.spread(by_block(decode(zero, quantizer.format)))
    levels = "scales: the blocks' codes, and the tensor's"
    shared = by_block(pair(scales, levels)[0] if scale.two_level else scales)
    found: Scales
    if scale.format is None:
        if not jnp.issubdtype(shared.dtype, jnp.integer):
            raise TypeError(f"e8m0 scales are integer codes, not {shared.dtype}")
        is_number = (shared >= 0) & (shared < 255)
        found = PowersOfTwo(jnp.where(is_number, shared.astype(jnp.int32), 255))
    elif scale.two_level:
        found = TwoLevels(_decode(shared, scale.format), jnp.float32(scales[1]))
    elif scale.format.bits == 32:
        found = Factors(jnp.float32(shared))
    else:
        found = Factors(_decode(shared, scale.format))
    return _multiply(elements, found, scale, axis)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _multiply(elements: jax.Array, scales: Scales, scale: Scale, axis: int) -> jax.Array:
    blocks = Blocks(elements.shape, scale.block, Axes.of(elements.ndim, axis))
    return to_float(spread(scales, blocks).multiply(to_bits(elements)))


def _scales_shape(blocks: Blocks, scale: Scale) -> tuple[int, ...]:
    if scale.block == "channel":
        return tuple(1 if i in blocks.within else n for i, n in enumerate(blocks.shape))
    return tuple(n for i, n in enumerate(blocks.shape) if i not in blocks.within)


def _check_scaled(quantizer: Quantizer) -> Scale:
    if quantizer.scale is None:
        raise GfjaxError(f"{quantizer} has no scale; use gf.encode and gf.decode")
    if quantizer.scale.is_given:
        raise GfjaxError("a given scale needs no encoding; use gf.encode(x / scale, format)")
    if quantizer.hadamard:
        raise GfjaxError("codes do not record a Hadamard transform; leave `hadamard` out")
    refuse_stateful(Rounder.of(quantizer), "a list of codes")
    return quantizer.scale
