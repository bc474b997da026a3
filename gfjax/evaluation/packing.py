"""`Packing`: the choices of a packed export, its weights' codes, and what the user should know."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.evaluation.packable import (
    STORED_ROLES,
    check_packable,
    in_force,
    is_plain,
    unlike_halves,
)
from gfjax.evaluation.served import RUNNING_ROLES
from gfjax.formats import get_format
from gfjax.formats.integer import Integer
from gfjax.models.packed.modules import TABLES
from gfjax.models.packed.schemes import as_table, is_e8m0
from gfjax.models.pretrained import Checkpoint
from gfjax.optim.resolved import Part
from gfjax.policy import Plan, Policy, Rule
from gfjax.policy.cost import stored_bytes
from gfjax.policy.paths import name_group, parent
from gfjax.ptq.base import changed
from gfjax.rounding.codec import ZeroPointScales, encode, encode_scaled
from gfjax.rounding.quantize import quantize
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale


class Packing:
    """To make one refuses a plan that the layout cannot hold."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, typed: str) -> None:
        check_packable(checkpoint, plan, typed)
        self._checkpoint, self._roles = checkpoint, in_force(plan)
        self._packed = {place: q for place, q in self._roles.items() if not is_plain(q)}
        self._unlike = [parent(gate) for (gate, _), _ in unlike_halves(checkpoint, self._roles)]

    def packs(self, layer: str, role: str) -> bool:
        return (layer, role) in self._packed

    @property
    def not_carried(self) -> set[str]:
        """The roles in 16 bits, which are the loader's to choose."""
        return {role for (_, role), given in self._roles.items() if is_plain(given)}

    @property
    def fused(self) -> list[tuple[str, str]]:
        """The weights that share NVFP4's upper scale, since vLLM runs them as one matrix."""
        pairs = []
        for block in range(self._checkpoint.decoder_config.layers):
            gate, up = (f"blocks.{block}.mlp.{half}" for half in ("gate", "up"))
            quantizers = (self._packed.get((layer, "weights")) for layer in (gate, up))
            if all(each and each.scale and each.scale.two_level for each in quantizers):
                pairs.append((f"{gate}.kernel", f"{up}.kernel"))
        return pairs

    @property
    def needs_bfloat16(self) -> bool:
        """compressed-tensors unpacks these to that type, whatever the rest of the model has."""
        scales = (q.scale for (_, role), q in self._packed.items() if role in STORED_ROLES)
        return any(scale and (is_e8m0(scale) or scale.two_level) for scale in scales)

    def notes(self) -> Iterator[str]:
        if self.needs_bfloat16:
            yield "transformers unpacks NVFP4 and MX weights to bfloat16, so load it in that type."
        if self.fused:
            yield (
                "Each block's gate and up share NVFP4's upper scale, as vLLM needs. Under the "
                "policy each has its own, so evaluate this folder for its exact loss."
            )
        running = (q for (_, role), q in self._packed.items() if role in RUNNING_ROLES)
        if narrow := next((q.format for q in running if _as_loaded(q) != q), None):
            yield (
                f"compressed-tensors rounds activations to {narrow}_full, which has one code more "
                f"than {narrow}. Evaluate this folder for its exact loss, or use {narrow}_full."
            )
        if self._unlike:
            blocks = [f"blocks.{i}.mlp" for i in range(self._checkpoint.decoder_config.layers)]
            yield (
                f"Gate and up differ in {name_group(self._unlike, blocks, 'every block')}. "
                "transformers loads that, and vLLM does not, since it runs them as one matrix."
            )


def _as_loaded(quantizer: Quantizer) -> Quantizer:
    element = quantizer.format
    if not isinstance(element, Integer) or element.has_zero_point or element.full_range:
        return quantizer
    return Quantizer(get_format(f"int{element.bits}_full"), scale=quantizer.scale)


def as_loaded(policy: Policy) -> Policy:
    """With the activations and the KV cache as compressed-tensors rounds them."""

    def loaded(rule: Rule) -> Rule:
        settings = rule.precision.settings
        running = {role: _as_loaded(settings[role]) for role in RUNNING_ROLES if role in settings}
        return dataclasses.replace(rule, precision=changed(rule.precision, **running))

    return policy.with_rules(map(loaded, policy.rules))


def added_bytes(part: Part) -> int:
    """What a table takes in the layout beyond its codes and scales. See `as_table`."""
    across, along, quantizer = part.copies[-1][:3]
    if parent(part.path) not in TABLES or quantizer is None or is_plain(quantizer):
        return 0
    own, wide = (
        stored_bytes(part.size, across, along, q) for q in (quantizer, as_table(quantizer))
    )
    is_tied = len(part.layers) > len(part.copies)
    return wide - own + (wide - part.size if is_tied else 0)


def encoded(
    x: jax.Array, quantizer: Quantizer, axis: int, key: jax.Array, beside: jax.Array | None = None
) -> QuantizedArray:
    """The matrix as `quantize` rounds it. It shares its upper scale with a kernel `beside` it."""
    scale = quantizer.scale
    if scale is None or isinstance(scale, GivenScale):
        steps = quantize(x, quantizer, key=key) / (scale.value if scale else 1)
        codes = encode(steps + (quantizer.zero or 0), quantizer.format)
        return QuantizedArray(codes, None, None, quantizer, axis)
    if beside is not None:  # one more output, with the other's largest magnitude
        x = jnp.pad(x, [(0, 0), (0, 1)], constant_values=jnp.abs(beside).max())
    codes, scales = encode_scaled(x, quantizer, key=key, axis=axis)
    if beside is not None:
        codes, scales = codes[:, :-1], scales._replace(block=scales.block[:, :-1])
    scales, zeros = scales if isinstance(scales, ZeroPointScales) else (scales, None)
    return QuantizedArray(codes, scales, zeros, quantizer, axis)


def narrowed(x: np.ndarray, dtypes: list[np.dtype]) -> np.ndarray:
    """In the first of these types that holds every value, or else as it is."""
    for dtype in dtypes:
        with np.errstate(over="ignore"):
            if np.array_equal(narrow := x.astype(dtype), x):
                return narrow
    return x
