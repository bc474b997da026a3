"""Which policies the compressed-tensors layout holds, and the nearest to one that it does not."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, get_format
from gfjax.formats.integer import Integer
from gfjax.models.packed.modules import attention_modules, class_of, modules_by_layer, unbroken_rows
from gfjax.models.packed.schemes import FLOATS, INTEGER_BITS, MX_RULES, as_arguments, is_e8m0
from gfjax.models.pretrained import Checkpoint
from gfjax.optim.storage import Storage
from gfjax.policy import ROLES, Accumulator, Plan
from gfjax.policy.evidence import INFERENCE
from gfjax.policy.export import as_data
from gfjax.policy.paths import any_block, name_group
from gfjax.policy.precision import CACHED
from gfjax.policy.yaml import inline
from gfjax.ptq.folding import unfoldable
from gfjax.rounding.quantizer import FLOAT32, Quantizer
from gfjax.rounding.scale import GivenScale, Scale

Place = tuple[str, str]  # a layer and a role
Mended = tuple[str, Quantizer]  # what the layout lacks, and a quantizer that does without it
STORED_ROLES = ("weights", "embeddings")
_BF16 = Quantizer("bf16")
_PLAIN = (FLOAT32.format, _BF16.format, get_format("fp16"))
_UNROUNDED = (FLOAT32, Accumulator("fp32"))
_INT8 = Quantizer("int8", scale="channel")
_NVFP4 = Quantizer("nvfp4")
_LEAST_BLOCK = 8  # with fewer elements, a float32 scale would take more bits than they do
_MOST_LINES, _MOST_RULES = 8, 12


class Fault(NamedTuple):
    role: str
    given: object
    reason: str
    nearest: Quantizer | bool


def is_plain(given: object) -> bool:
    """Whether it is a type in which a model is loaded and run."""
    return isinstance(given, Quantizer) and given.format in _PLAIN and not given.scale


def in_force(plan: Plan) -> dict[Place, Any]:
    """Each role that rounds something in a forward pass, at the end of the plan."""
    assert plan.evidence is not None
    return {
        (layer, role): given
        for layer, (*_, precision) in plan.layers.items()
        for role, given in precision.changes.items()
        if role in ROLES and role not in INFERENCE.skipped
        if role in plan.evidence.roles_under(precision, layer) and given not in _UNROUNDED
    }


def check_packable(checkpoint: Checkpoint, plan: Plan, typed: str) -> None:
    """`typed` stands for the policy in the nearest one."""
    roles = in_force(plan)
    matrices = modules_by_layer(checkpoint.family, checkpoint.decoder_config)
    for (layer, role), given in roles.items():
        is_quantized = role in ("weights", "activations") and not is_plain(given)
        if is_quantized and layer in matrices and class_of(checkpoint.family, layer) == "Conv1D":
            raise GfjaxError(
                f"{layer} is a Conv1D, as all of GPT-2's are, and compressed-tensors unpacks only "
                "a Linear or an Embedding. The nearest is to leave `packed=` out: that folder has "
                "the same values, as float32"
            )
    faults = dict(_faults(checkpoint, plan, roles))
    mended = roles | {place: fault.nearest for place, fault in faults.items()}
    if all(map(is_plain, mended.values())):  # the nearest has to pack something
        faults |= {
            p: fault._replace(nearest=_INT8) for p, fault in faults.items() if p[1] == "weights"
        }
    for place, (reason, nearest) in (*_halves(checkpoint, mended), *_cache(checkpoint, mended)):
        faults[place] = Fault(place[1], roles.get(place, FLOAT32), reason, nearest)
    for layer, reason in unfoldable(plan, checkpoint.decoder_config).items():
        faults[layer, "smooth"] = Fault(
            "smooth", "on", f"it must be folded, and {any_block(reason)}", False
        )
    if faults:
        raise GfjaxError(_refusal(faults, plan, typed))
    if all(map(is_plain, roles.values())):
        raise GfjaxError(
            "the policy leaves nothing to pack; give `weights` a format of 8 bits or fewer, as "
            "the recipe w8a8 does, or leave `packed=` out"
        )


def _faults(
    checkpoint: Checkpoint, plan: Plan, roles: dict[Place, Any]
) -> Iterator[tuple[Place, Fault]]:
    assert plan.evidence is not None
    family, config = checkpoint.family, checkpoint.decoder_config
    uses = (*plan.evidence.uses.values(), *plan.evidence.lookups.values())
    widths = {use.layers[0]: use.along for use in uses if use}
    for (layer, role), given in roles.items():
        mended: Mended | None
        if role in STORED_ROLES or (role == "activations" and layer in widths):
            mended = _mended(given, role, widths[layer], unbroken_rows(family, config, layer))
        elif role in CACHED and attention_modules(family, config):
            mended = _mended(given, role, config.head_size or config.width // config.heads, 0)
        elif is_plain(given):
            mended = None
        else:
            where = " in attention's own matmuls" if role == "activations" else ""
            mended = f"it has no place for `{role}`{where}", FLOAT32
        if mended:
            yield (layer, role), Fault(role, given, *mended)
    stored = Storage.of(plan, nnx.state(checkpoint.abstract)).plan.layers
    for layer, (*_, precision) in stored.items():
        if precision.params and not is_plain(precision.params):
            reason = "it packs by `weights` and `embeddings`, whose blocks lie as a matmul's do"
            yield (layer, "params"), Fault("params", precision.params, reason, FLOAT32)


def _mended(given: Quantizer, role: str, width: int, unbroken: int) -> Mended | None:
    """The first reason why the layout lacks it, and the nearest that it has. None if it has it."""

    def step(quantizer: Quantizer) -> Mended | None:
        if is_plain(quantizer) and not quantizer.hadamard:
            return None
        running = None if role in STORED_ROLES else _as_it_runs(quantizer)
        return (
            _element(quantizer)
            or running
            or _scale(quantizer, role)
            or _block(quantizer, width, unbroken)
        )

    if (first := step(given)) is None:
        return None
    reason, nearest = first
    while later := step(nearest):
        _, nearest = later
    return reason, nearest


def _changed(given: Quantizer, element: NumberFormat, scale: Scale | None) -> Quantizer:
    return Quantizer(element, scale=scale, rounding="gptq" if given.rounding == "gptq" else None)


def _integer(bits: int) -> NumberFormat:
    return get_format(f"int{max(bits, INTEGER_BITS[0])}_full")


def _element(given: Quantizer) -> Mended | None:
    element, scale, bits = given.format, given.scale, given.format.bits
    if given.hadamard:
        return "it has no Hadamard transform", _changed(given, element, scale)
    is_integer = isinstance(element, Integer) and not element.point and bits in INTEGER_BITS
    if is_integer or element in FLOATS.values():
        return None
    reason = f"it has no elements of {element}"
    if bits > 8:
        return reason, _BF16 if bits <= 16 else FLOAT32
    is_float = not (isinstance(element, Integer) or element.table)
    if is_float and (bits == 8 or (bits in FLOATS and is_e8m0(scale))):
        return reason, _changed(given, FLOATS[bits], scale or Scale("channel"))
    has_suitable_scale = scale and not scale.is_given
    return reason, _changed(
        given, _integer(bits), scale if has_suitable_scale else Scale("channel")
    )


def _as_it_runs(given: Quantizer) -> Mended | None:
    """For activations and the KV cache, which the loader rounds in its own way."""
    element, scale = given.format, given.scale
    if given.rounding != "nearest_even":
        return "it rounds activations to nearest", _changed(given, element, scale)
    if scale is None:
        return None
    if element == FLOATS[4] and not is_e8m0(scale):
        return "its NVFP4 activations have a fixed upper scale, which no policy states", _BF16
    if scale.history or (isinstance(scale, GivenScale) and not scale.is_constant):
        return "its activations have one fixed scale, or their own", Quantizer(
            given, scale="tensor"
        )
    if len(scale.block) == 2:
        own = Scale(scale.block[1], scale.format, scale.rule)
        return "each token has scales of its own", Quantizer(given, scale=own)
    rule = MX_RULES[element.bits] if is_e8m0(scale) and element in FLOATS.values() else None
    if scale.follows_values and scale.rule != rule:
        own = Scale(scale.block, scale.format if rule else "fp32", rule)
        how = f"by the rule `{rule}`" if rule else "from their largest magnitude"
        return f"it finds the scales of activations {how}", Quantizer(given, scale=own)
    return None


def _scale(given: Quantizer, role: str) -> Mended | None:
    element, scale = given.format, given.scale
    if element in FLOATS.values():
        if scale and is_e8m0(scale) and scale.block == (32,):
            return None
        if element == FLOATS[6]:
            return "its 6-bit floats are MXFP6", _changed(given, element, Scale(32, "e8m0"))
        if element == FLOATS[4] and is_e8m0(scale):
            return "its MX blocks have 32 elements", _changed(given, element, Scale(32, "e8m0"))
        if element == FLOATS[4]:
            if scale and (scale.block, scale.format) == ((16,), FLOATS[8]):
                return None
            return "its 4-bit floats are NVFP4 or MXFP4", _changed(given, element, _NVFP4.scale)
    if scale is None:
        return None
    if scale.history or (isinstance(scale, GivenScale) and not scale.is_constant):
        return "its scales are one number, or follow the weights", _changed(
            given, element, Scale("channel")
        )
    formats = _PLAIN[:2] if role in STORED_ROLES else _PLAIN[:1]
    if scale.format in formats:
        return None
    own = Scale(scale.block, formats[-1], "mse" if scale.is_searched else None)
    reason = f"its scales of {element} are {' or '.join(map(str, formats))}"
    return reason, _changed(given, element, own)


def _block(given: Quantizer, width: int, unbroken: int) -> Mended | None:
    element, scale = given.format, given.scale
    if scale is None or isinstance(scale.block, str):
        return None
    height, length = (1, *scale.block)[-2:]
    if width % length:
        reason = f"blocks of {length} do not divide rows of {width}"
    elif unbroken % height:
        reason = f"transformers cuts or joins this matrix within tiles of {height} rows"
    else:
        return None
    height, length = math.gcd(height, unbroken), math.gcd(length, width)
    block = (height, length) if height * length >= _LEAST_BLOCK else "channel"
    if scale.format in _PLAIN[:2]:
        return reason, _changed(given, element, Scale(block, scale.format, scale.rule))
    element = element if element.bits == 8 else _integer(element.bits)
    return reason, _changed(given, element, Scale(block, "bf16"))


def unlike_halves(checkpoint: Checkpoint, roles: dict[Place, Any]) -> Iterator[tuple[Place, Place]]:
    """The gates that have another scheme than the `up` beside them."""
    config = checkpoint.decoder_config
    for block in range(config.layers if config.gated else 0):
        for role in ("weights", "activations"):
            gate, up = ((f"blocks.{block}.mlp.{half}", role) for half in ("gate", "up"))
            if _kind(roles.get(gate), role) != _kind(roles.get(up), role):
                yield gate, up


def _kind(given: Quantizer | None, role: str) -> object:
    """What two matrices agree in, if one module holds both."""
    if given is None or is_plain(given):
        return None
    if role not in STORED_ROLES:
        return given
    return as_arguments(given, is_weight=True), (given.scale or Scale()).format


def _halves(checkpoint: Checkpoint, roles: dict[Place, Any]) -> Iterator[tuple[Place, Mended]]:
    reason = "this family holds `gate` and `up` in one matrix"
    for pair in unlike_halves(checkpoint, roles) if checkpoint.family.halves else ():
        narrow, wide = sorted(pair, key=lambda place: roles.get(place, FLOAT32).format.bits)
        yield narrow, (reason, roles.get(wide, FLOAT32))


def _cache(checkpoint: Checkpoint, roles: dict[Place, Any]) -> Iterator[tuple[Place, Mended]]:
    cached = {p: given for p, given in roles.items() if p[1] in CACHED and not is_plain(given)}
    kinds = {inline(as_arguments(given, is_weight=False)) for given in cached.values()}
    if len(kinds) > 1 or len(cached) != 2 * checkpoint.decoder_config.layers:
        for place in cached:
            yield place, ("it has one format for the keys and values of all blocks", FLOAT32)


def _refusal(faults: dict[Place, Fault], plan: Plan, typed: str) -> str:
    by_fault: dict[Fault, list[str]] = {}
    by_remedy: dict[tuple[str, Any], list[str]] = {}
    for (layer, role), fault in faults.items():
        by_fault.setdefault(fault, []).append(layer)
        by_remedy.setdefault((role, fault.nearest), []).append(layer)
    lines = [
        f"  {role}={given} in {name_group(layers, _having(plan, role), 'every layer')}: "
        f"{reason}. The nearest is {inline(_as_typed(nearest))}."
        for (role, given, reason, nearest), layers in by_fault.items()
    ]
    if more := lines[_MOST_LINES:]:
        lines[_MOST_LINES:] = [f"  And {len(more)} more."]
    rules = [
        inline({"layers": glob, role: _as_typed(nearest)})
        for (role, nearest), layers in by_remedy.items()
        for glob in _globs(layers, _having(plan, role))
    ]
    remedy = f"The nearest policy that it holds is\n  [{', '.join([typed, *rules])}]"
    if len(rules) > _MOST_RULES:
        remedy = "Put those in their place, or repeat a search with only such `formats=`"
    return "\n".join(["the packed layout cannot hold this policy:", *lines, remedy])


def _as_typed(nearest: Quantizer | bool) -> Any:
    """As data, without the defaults that a stored policy spells out."""
    data = as_data(nearest)
    if isinstance(data, dict) and isinstance(scale := data.get("scale"), dict):
        if scale.get("format") == "fp32":
            del scale["format"]
        if isinstance(block := scale.get("block"), list) and len(block) == 1:
            scale["block"] = block[0]
    return data


def _having(plan: Plan, role: str) -> list[str]:
    """The layers in which a rule for this role would act. For `params`, one rule serves all."""
    assert plan.evidence is not None
    return [layer for layer in plan.layers if role in plan.evidence.roles[layer] - {"params"}]


def _globs(layers: list[str], everything: list[str]) -> list[str]:
    others = set(everything) - set(layers)
    if not others:
        return ["*"]
    if not any(layer.startswith("blocks.") for layer in others):
        layers = ["blocks" if layer.startswith("blocks.") else layer for layer in layers]
    mixed = set(map(any_block, others))
    return list(dict.fromkeys(x if any_block(x) in mixed else any_block(x) for x in layers))
