"""Between one quantized matrix and the tensors that its module stores."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat
from gfjax.formats.integer import Integer
from gfjax.models.packed.schemes import Scheme, is_e8m0
from gfjax.rounding.codec import decode, encode
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale, Scale

# What a module stores in place of its `weight`.
WEIGHT_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_scale", "weight_global_scale"),
    *("weight_zero_point", "weight_g_idx"),
)
_GROUP = 8  # codes, which fill a whole number of bytes whatever their width


class Rows(NamedTuple):
    """A quantized matrix [out, in], with scales in each row, so that rows can be moved."""

    codes: np.ndarray  # as `gf.encode` gives them
    scales: np.ndarray  # [out, blocks], in the type that they are stored in
    zeros: np.ndarray | None  # the codes that stand for 0
    upper: np.ndarray | None  # NVFP4's scale for the whole tensor

    @staticmethod
    def of(array: QuantizedArray) -> "Rows":
        scale, shared = array.quantizer.scale, array.scales
        zeros: object = array.zeros
        codes, upper = np.asarray(array.codes), None
        codes = codes.T if array.axis == 0 else codes

        def by_row(x: object) -> np.ndarray:
            x = np.atleast_2d(np.asarray(x))
            rows = np.arange(len(codes)) // _tile(scale, codes.shape)[0]
            return (x.T if array.axis == 0 else x)[rows]

        if scale is None:
            shared = np.float32(1)
        elif isinstance(scale, GivenScale):
            shared = scale.value
            if array.quantizer.format.has_zero_point:
                zeros = np.uint8(scale.zero or 0)
        elif scale.two_level:
            shared, upper = np.asarray(shared[0]).view(jnp.float8_e4m3fn), shared[1]
            upper = np.full(len(codes), upper, np.float32)
        elif scale.format and scale.format.bits == 16:
            shared = np.asarray(shared).view(jnp.bfloat16)
        return Rows(codes, by_row(shared), None if zeros is None else by_row(zeros), upper)

    def recoded(self, old: NumberFormat, new: NumberFormat) -> "Rows":
        """In a format that holds all the values of the old one, and with scales of one level."""
        codes, scales = np.asarray(encode(_values(old), new))[self.codes], self.scales
        if self.upper is not None:
            scales = self.upper[:, None] * scales.astype(np.float32)
        return Rows(codes, scales, self.zeros, None)

    def is_finite(self, element: NumberFormat) -> bool:
        nan = self.scales == 255 if self.scales.dtype == np.uint8 else ~np.isfinite(self.scales)
        is_sound = self.upper is None or np.isfinite(self.upper).all()
        if element.nan_code is not None:
            is_sound &= np.isfinite(_values(element))[self.codes].all()
        return bool(is_sound and not nan.any())


def _tile(scale: Scale | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The rows and the columns that share a scale."""
    block = scale.block if scale else "tensor"
    if isinstance(block, str):
        return shape if block == "tensor" else (1, shape[1])
    return (1, *block)[-2:]


def weight_tensors(rows: Rows, scheme: Scheme) -> dict[str, np.ndarray]:
    """By their names within the module."""
    assert scheme.weights is not None
    element, scale = scheme.weights.format, scheme.weights.scale
    is_whole = scale is None or scale.block == "tensor"
    is_packed = scheme.format == "pack-quantized"

    def once(by_row: np.ndarray) -> np.ndarray:
        return by_row[0] if is_whole else by_row[:: _tile(scale, rows.codes.shape)[0]]

    tensors = {"weight_scale": once(rows.scales)}
    if rows.upper is not None:
        tensors["weight_global_scale"] = 1 / rows.upper[:1]
    if not isinstance(element, Integer):
        if element.bits == 8:
            return tensors | {"weight": rows.codes.view(jnp.float8_e4m3fn)}
        return tensors | {"weight_packed": _pack(rows.codes, element.bits, np.uint8)}

    # Its integers are signed, even with a zero point, and they are packed with the least as 0.
    half = 2 ** (element.bits - 1)
    counted = rows.codes if element.has_zero_point else rows.codes ^ half
    if rows.zeros is not None:
        zeros = once(rows.zeros)
        if is_packed and _packs_zeros(scale):
            tensors["weight_zero_point"] = _pack(zeros.T, element.bits, np.int32).T
        else:
            tensors["weight_zero_point"] = (zeros - half).view(np.int8)
    if not is_packed:
        return tensors | {"weight": (counted - half).view(np.int8)}
    tensors["weight_shape"] = np.array(counted.shape, np.int64)
    return tensors | {"weight_packed": _pack(counted, element.bits, np.int32)}


def _packs_zeros(scale: Scale | None) -> bool:
    block = scale.block if scale else "tensor"
    return block == "channel" or (isinstance(block, tuple) and len(block) == 1)


def dequantized(read: Callable[[str], np.ndarray | None], quantizer: Quantizer) -> np.ndarray:
    """In float32, from a module's tensors by name. One that it lacks is None."""
    element, scale = quantizer.format, quantizer.scale

    def needed(name: str, *dtypes: type) -> np.ndarray:
        if (x := read(name)) is None:
            raise GfjaxError(f"it has no {name}, which {quantizer} needs")
        if dtypes and x.dtype not in dtypes:
            raise GfjaxError(f"its {name} is {x.dtype}, which does not go with {quantizer}")
        return x

    values = _elements(read, needed, element)
    height, length = _tile(scale, values.shape)
    blocks = -(-len(values) // height), -(-values.shape[1] // length)
    columns = np.arange(values.shape[1]) // length
    order = read("weight_g_idx")  # each column's block, in early GPTQ folders. -1 if it is unused.
    if order is not None and (order != -1).any():
        if not np.array_equal(np.sort(order), columns):
            raise GfjaxError(f"its weight_g_idx does not put the columns in blocks of {length}")
        columns = order

    def by_element(name: str, x: np.ndarray) -> np.ndarray:
        if x.shape != blocks and not x.size == blocks[0] * blocks[1] == 1:
            raise GfjaxError(f"its {name} has the shape {x.shape}, and {quantizer} needs {blocks}")
        return x.reshape(blocks).astype(np.float32)[np.arange(len(values)) // height][:, columns]

    if element.has_zero_point:
        zeros = needed("weight_zero_point", np.int8, np.int32)
        if zeros.dtype == np.int32:
            zeros = _signed(zeros.T, element.bits, blocks[0]).T
        values -= by_element("weight_zero_point", zeros)
    elif np.any(read("weight_zero_point")):
        raise GfjaxError(f"it has a weight_zero_point, and {quantizer} is symmetric")
    assert scale is not None
    if is_e8m0(scale):
        factors = np.ldexp(np.float32(1), needed("weight_scale", np.uint8).astype(np.int32) - 127)
    elif scale.two_level:
        factors = needed("weight_scale", jnp.float8_e4m3fn).astype(np.float32)
        factors /= needed("weight_global_scale").astype(np.float32).reshape(())
    else:
        factors = needed("weight_scale", np.float32, np.float16, jnp.bfloat16)
    values *= by_element("weight_scale", factors)
    return values


def _elements(
    read: Callable[[str], np.ndarray | None],
    needed: Callable[..., np.ndarray],
    element: NumberFormat,
) -> np.ndarray:
    is_integer, bits = isinstance(element, Integer), element.bits
    if read("weight_packed") is None:
        return needed("weight", np.int8 if is_integer else jnp.float8_e4m3fn).astype(np.float32)
    if is_integer:
        length = int(needed("weight_shape").reshape(2)[1])
        return _signed(needed("weight_packed", np.int32), bits, length).astype(np.float32)
    packed = needed("weight_packed", np.uint8)
    return _values(element)[_unpack(packed, bits, packed.shape[-1] * 8 // bits)]


@functools.cache
def _values(element: NumberFormat) -> np.ndarray:
    """By code."""
    return np.asarray(decode(np.arange(2**element.bits), element))


def _signed(packed: np.ndarray, bits: int, length: int) -> np.ndarray:
    return (_unpack(packed, bits, length) - 2 ** (bits - 1)).view(np.int8)


def _pack(codes: np.ndarray, bits: int, word: type) -> np.ndarray:
    """Each row as one run of bits, the lowest first, which zeros fill to a whole word."""
    count, length = codes.shape
    groups = np.pad(codes, [(0, 0), (0, -length % 32)]).reshape(count, -1, _GROUP)
    joined = np.zeros(groups.shape[:2], "<u8")
    for place in range(_GROUP):
        joined |= groups[..., place].astype(np.uint64) << np.uint64(place * bits)
    octets = joined[..., None].view(np.uint8)[..., :bits].reshape(count, -1)
    words = -(-length * bits // (8 * np.dtype(word).itemsize))
    return np.ascontiguousarray(octets).view(word)[:, :words]


def _unpack(packed: np.ndarray, bits: int, length: int) -> np.ndarray:
    count, words = packed.shape
    if words != -(-length * bits // (8 * packed.itemsize)):
        raise GfjaxError(
            f"{words} words of {packed.dtype} do not pack {length} codes of {bits} bits"
        )
    octets = np.ascontiguousarray(packed).view(np.uint8)
    octets = np.pad(octets, [(0, 0), (0, -octets.shape[1] % bits)]).reshape(count, -1, bits)
    joined = np.ascontiguousarray(np.pad(octets, [(0, 0), (0, 0), (0, 8 - bits)])).view("<u8")
    codes = np.empty((*joined.shape[:2], _GROUP), np.uint8)
    for place in range(_GROUP):
        codes[..., place] = (joined[..., 0] >> np.uint64(place * bits)) & np.uint64(2**bits - 1)
    return codes.reshape(count, -1)[:, :length]


def scale_tensors(name: str, quantizer: Quantizer) -> dict[str, np.ndarray]:
    """A static scale of the `input`, or of a KV cache's `k` or `v`."""
    scale, element = quantizer.scale, quantizer.format
    value = scale.value if isinstance(scale, GivenScale) else 1
    tensors = {f"{name}_scale": np.full(1, value, np.float32)}
    if element.has_zero_point:
        zero = int(quantizer.zero or 0) - 2 ** (element.bits - 1)
        tensors[f"{name}_zero_point"] = np.full(1, zero, np.int8)
    return tensors


def with_stored_scale(
    read: Callable[[str], np.ndarray | None], name: str, quantizer: Quantizer
) -> Quantizer:
    """The reverse of `scale_tensors`."""

    def number(tensor: str) -> np.float32:
        if (x := read(tensor)) is None or x.size != 1:
            raise GfjaxError(f"its static scheme needs one number as {tensor}")
        return x.astype(np.float32).ravel()[0]

    element, zero = quantizer.format, None
    if element.has_zero_point:
        zero = number(f"{name}_zero_point") + 2 ** (element.bits - 1)
    elif np.any(read(f"{name}_zero_point")):
        raise GfjaxError(f"it has a {name}_zero_point, and its scheme is symmetric")
    return Quantizer(element, scale=number(f"{name}_scale"), zero=zero)
