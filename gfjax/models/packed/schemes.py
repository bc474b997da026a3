"""Between our quantizers and the schemes in a config.json's `quantization_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.formats.integer import Integer
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import Scale

CONFIG_KEY, METHOD = "quantization_config", "compressed-tensors"
Arguments = Mapping[str, Any]  # of one operand, as compressed-tensors' `QuantizationArgs`
FLOATS = {4: get_format("e2m1"), 6: get_format("e2m3"), 8: get_format("e4m3")}  # by their bits
INTEGER_BITS = range(2, 9)
# Our rule that gives the library's own MX scales, by the elements' bits.
MX_RULES = {4: "even", 6: "even", 8: "rceil"}
_E4M3, _E8M0 = "torch.float8_e4m3fn", "torch.uint8"
_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    "scale_dtype",
    *("observer", "observer_kwargs", "actorder", "zp_dtype"),  # these change no stored value
)


class Scheme(NamedTuple):
    """How one of their modules is quantized."""

    weights: Quantizer | None = None
    activations: Quantizer | None = None
    is_table: bool = False  # or the head that is tied to one

    @property
    def format(self) -> str:
        """The name of its tensors' layout. Where two would do, it is the one that vLLM takes."""
        if self.weights is None:
            return "dense"
        element, scale = self.weights.format, self.weights.scale
        if isinstance(element, Integer):
            inputs = self.activations and self.activations.format
            is_w8a8 = isinstance(inputs, Integer) and inputs.bits == element.bits == 8
            return "int-quantized" if is_w8a8 or self.is_table else "pack-quantized"
        if is_e8m0(scale):
            return "mxfp8-quantized" if element.bits == 8 else f"mxfp{element.bits}-pack-quantized"
        return "float-quantized" if element.bits == 8 else "nvfp4-pack-quantized"


def as_table(quantizer: Quantizer) -> Quantizer:
    """The same values in codes of 8 bits. transformers loads no table of packed codes."""
    element, scale = quantizer.format, quantizer.scale
    if isinstance(element, Integer):
        return Quantizer("uint8" if element.has_zero_point else "int8_full", scale=scale)
    return Quantizer(FLOATS[8], scale=Scale(scale.block) if scale and scale.two_level else scale)


def is_e8m0(scale: Scale | None) -> bool:
    return scale is not None and scale.format is None


def is_static(quantizer: Quantizer) -> bool:
    """Whether activations have one stored scale, and none that follows from their values."""
    return not (quantizer.scale and quantizer.scale.follows_values)


def as_arguments(quantizer: Quantizer, *, is_weight: bool) -> dict[str, Any]:
    element, scale = quantizer.format, quantizer.scale or Scale()
    arguments: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "int" if isinstance(element, Integer) else "float",
        "symmetric": not element.has_zero_point,
        "dynamic": not (is_weight or is_static(quantizer)),
    }
    if isinstance(scale.block, str):
        is_token = scale.block == "channel" and not is_weight
        arguments["strategy"] = "token" if is_token else scale.block
    elif len(scale.block) == 2:
        arguments |= {"strategy": "block", "block_structure": list(scale.block)}
    else:
        strategy = "tensor_group" if scale.two_level else "group"
        arguments |= {"strategy": strategy, "group_size": scale.block[0]}
    if is_e8m0(scale) or scale.two_level:
        arguments["scale_dtype"] = _E8M0 if is_e8m0(scale) else _E4M3
    return arguments


def from_arguments(given: object, *, is_weight: bool) -> Quantizer:
    """What the library computes. A stored scale of activations comes as `calibrated`."""
    if not isinstance(given, dict):
        raise GfjaxError(f"expected keys, such as num_bits; got {given!r}")
    stated = {key: value for key, value in given.items() if value is not None}
    for key in stated.keys() - set(_KEYS):
        raise not_implemented(key, stated[key])
    element, block = _element(stated), _block(stated, is_weight)
    dynamic, scale_type = stated.get("dynamic", False), stated.get("scale_dtype")
    if stated.get("strategy") == "tensor_group":
        if not is_weight:
            raise GfjaxError(
                "they are NVFP4 under a stored input_global_scale, and gfjax takes that scale "
                "from the values; choose a model with NVFP4A16, or score this one's source"
            )
        if (element, block) != (FLOATS[4], 16) or scale_type not in (None, _E4M3) or dynamic:
            raise not_implemented("the scheme", stated)
        return Quantizer("nvfp4")
    if dynamic not in ((False,) if is_weight else (False, True)):
        raise not_implemented("dynamic", dynamic)
    if not (is_weight or dynamic) and block != "tensor":
        raise not_implemented("the strategy of a static scale", stated.get("strategy"))
    if scale_type == _E8M0 and block == 32 and element in FLOATS.values():
        return Quantizer(element, scale=Scale(32, "e8m0", MX_RULES[element.bits]))
    stored = ("torch.bfloat16", "torch.float16") if is_weight else ()
    if scale_type not in (None, "torch.float32", *stored):
        raise not_implemented("scale_dtype", scale_type)
    return Quantizer(element, scale=Scale(block) if is_weight or dynamic else "calibrated")


def _element(stated: Arguments) -> NumberFormat:
    bits, kind = stated.get("num_bits", 8), str(stated.get("type", "int")).lower()
    is_symmetric = stated.get("symmetric", True)
    if not isinstance(is_symmetric, bool):
        raise not_implemented("symmetric", is_symmetric)
    if type(bits) is int and kind == "int" and bits in INTEGER_BITS:
        return get_format(f"int{bits}_full" if is_symmetric else f"uint{bits}")
    if type(bits) is int and kind == "float" and bits in FLOATS and is_symmetric:
        return FLOATS[bits]
    symmetry = "symmetric" if is_symmetric else "asymmetric"
    raise not_implemented("the type", f"{symmetry} {kind} of {bits} bits")


def _block(stated: Arguments, is_weight: bool) -> Any:
    """As `Scale` takes it."""
    size = stated.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = str(stated.get("strategy", implied)).lower()
    if strategy in ("group", "tensor_group") and isinstance(size, int):
        return size
    if strategy == "tensor":
        return strategy
    if strategy == ("channel" if is_weight else "token"):
        return "channel"
    if strategy == "block" and is_weight and isinstance(stated.get("block_structure"), list):
        return stated["block_structure"]
    raise not_implemented("strategy", strategy)


def not_implemented(key: str, value: object) -> GfjaxError:
    return GfjaxError(
        f"{key} is {value!r}, which gfjax does not implement; score the model's unquantized "
        "source under a policy instead"
    )
