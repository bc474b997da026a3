"""`Packed`: a compressed-tensors folder as float weights, and the policy that it runs under."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gfjax.errors import GfjaxError, located, warn_of
from gfjax.files import fingerprint
from gfjax.models.decoder import DecoderConfig
from gfjax.models.families import Family
from gfjax.models.packed.modules import TABLES, attention_modules, class_of, modules_by_layer
from gfjax.models.packed.schemes import (
    CONFIG_KEY,
    METHOD,
    Scheme,
    from_arguments,
    is_static,
    not_implemented,
)
from gfjax.models.packed.tensors import WEIGHT_PARTS, dequantized, with_stored_scale
from gfjax.policy import Policy, Precision, Rule
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import Scale

Readers = dict[str, Callable[[], np.ndarray]]  # by the names that `Family.tensor_name` gives
_LEFT_OUT = (
    "the packed folder also rounds activations or its KV cache as it runs. Only an evaluation "
    "applies that: here its weights are unpacked, and all else is as the policy says"
)
_TYPES = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16},
    **{"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8},
    "F8_E4M3": jnp.float8_e4m3fn,
}


def is_packed(config: Mapping[str, Any]) -> bool:
    given = config.get(CONFIG_KEY)
    return isinstance(given, dict) and given.get("quant_method") == METHOD


class Packed:
    """To make one checks the config. `files` gives the safetensors files when they are needed."""

    def __init__(
        self,
        config: Mapping[str, Any],
        family: Family,
        decoder_config: DecoderConfig,
        files: Callable[[], Sequence[Path]],
    ) -> None:
        self._family, self._files, self._is_tied = family, files, decoder_config.tied
        self.sha256, self._is_taken = fingerprint(config), False
        self._layers = modules_by_layer(family, decoder_config)
        self._attention = attention_modules(family, decoder_config)
        with located(CONFIG_KEY):
            _check_options(config)
            self._schemes = self._by_module(config)
            self._cache = None
            if (cache := config.get("kv_cache_scheme")) is not None:
                if not self._attention:
                    raise not_implemented("kv_cache_scheme, in this family,", cache)
                with located("kv_cache_scheme"):
                    self._cache = from_arguments(cache, is_weight=False)

    def _by_module(self, config: Mapping[str, Any]) -> dict[str, Scheme]:
        """As in the library, a name beats a pattern, and a pattern beats a class."""
        by_target = dict(_targets(config))
        ignored = _patterns("ignore", config.get("ignore") or [])
        targets = sorted(by_target, key=lambda target: (target.startswith("re:"), target))
        schemes, used = {}, set()
        for layer, modules in self._layers.items():
            kind = class_of(self._family, layer)
            for module in modules:
                names = self._aliases(layer, module)
                matched = [t for name in (names, [kind]) for t in targets if _matches(t, name)]
                used.update(matched)
                is_ignored = kind in ignored or any(_matches(each, names) for each in ignored)
                is_quantized = matched and not is_ignored and kind != "Conv1D"
                schemes[module] = by_target[matched[0]] if is_quantized else Scheme()
            if len({schemes[module].activations for module in modules}) > 1:
                raise _fused(modules)
            if layer in TABLES and schemes[modules[0]].activations:
                raise not_implemented("a target of input_activations", modules[0])
        for target in targets:
            if target not in used and by_target[target].weights is None:  # such as attention
                raise not_implemented("a target of input_activations", target)
        return schemes

    def _aliases(self, layer: str, module: str) -> list[str]:
        """A config may name a module as the checkpoint does, or as transformers renames it."""
        names = [module, "lm_head"] if layer == "head" else [module]
        if self._family.wrapper:
            bare = module.removeprefix(self._family.prefix)
            names += [f"language_model.{module}", f"model.language_model.{bare}"]
        return names

    @functools.cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        """The decoder's tensors, memory-mapped."""
        found = (pair for file in self._files() for pair in _mapped(file))
        return {name: x for key, x in found if (name := self._family.tensor_name(key))}

    @property
    def stored_bytes(self) -> int:
        return sum(x.nbytes for x in self._stored.values())

    def _reader(self, module: str) -> Callable[[str], np.ndarray | None]:
        """A tied head has its own scales, and the embedding's codes."""

        def read(part: str) -> np.ndarray | None:
            x = self._stored.get(f"{self._family.tensor_name(module)}.{part}")
            if x is None and self._is_tied and (part, [module]) == ("weight", self._layers["head"]):
                return self._reader(self._layers["embed"][0])(part)
            return x

        return read

    def unpacking(self, readers: Readers) -> Readers:
        """With one reader of a float32 `weight` in place of those of each quantized module."""
        readers = dict(readers)
        if not self._is_taken and (
            self._cache or any(s.activations for s in self._schemes.values())
        ):
            warn_of([_LEFT_OUT])

        def drop(module: str, *parts: str) -> None:
            for part in parts:
                readers.pop(f"{self._family.tensor_name(module)}.{part}", None)

        for module, (weights, activations, _) in self._schemes.items():
            if weights:
                drop(module, *WEIGHT_PARTS)
                name = f"{self._family.tensor_name(module)}.weight"
                readers[name] = functools.partial(self._weight, module, weights)
            elif self._reader(module)("weight_scale") is not None:
                raise GfjaxError(f"{module} has a weight_scale, and no scheme in {CONFIG_KEY}")
            if activations:
                drop(module, "input_scale", "input_zero_point")
        for module in self._attention if self._cache else ():
            drop(module, "k_scale", "k_zero_point", "v_scale", "v_zero_point")
        return readers

    def _weight(self, module: str, quantizer: Quantizer) -> np.ndarray:
        with located(module):
            return dequantized(self._reader(module), quantizer)

    def take_policy(self) -> Policy:
        """A rule for each layer and role, which the caller applies. Those for weights are done."""
        self._is_taken = True
        return Policy(*(Rule(layer, Precision(**roles)) for layer, roles in self._roles()))

    def _roles(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for layer, modules in self._layers.items():
            weights = {self._as_stored(module) for module in modules}
            if len(weights) == 1 and None not in weights:
                yield layer, {"embeddings" if layer in TABLES else "weights": weights.pop()}
            if quantizer := self._schemes[modules[0]].activations:
                inputs = {self._running(module, "input", quantizer) for module in modules}
                if len(inputs) > 1:
                    raise _fused(modules)
                yield layer, {"activations": inputs.pop()}
        if cache := self._cache:
            for i, module in enumerate(self._attention):
                yield f"blocks.{i}.attn.scores", {"keys": self._running(module, "k", cache)}
                yield f"blocks.{i}.attn.mix", {"values": self._running(module, "v", cache)}

    def _as_stored(self, module: str) -> Quantizer | None:
        """The config does not say that scales have 16 bits."""
        quantizer, scales = self._schemes[module].weights, self._reader(module)("weight_scale")
        if quantizer and quantizer.scale and scales is not None and scales.itemsize == 2:
            return Quantizer(quantizer, scale=Scale(quantizer.scale.block, "bf16"))
        return quantizer

    def _running(self, module: str, operand: str, quantizer: Quantizer) -> Quantizer:
        if not is_static(quantizer):
            return quantizer
        with located(module):
            return with_stored_scale(self._reader(module), operand, quantizer)


def _fused(modules: Sequence[str]) -> GfjaxError:
    return GfjaxError(
        f"{', '.join(modules)} round their common input differently, and gfjax runs them as one "
        "matmul, as vLLM does; quantize them alike"
    )


def _check_options(config: Mapping[str, Any]) -> None:
    # Early versions of the library say `frozen`, also of weights that they have compressed.
    if (status := config.get("quantization_status")) not in ("compressed", "frozen"):
        raise not_implemented("quantization_status", status)
    if transforms := config.get("transform_config"):
        raise not_implemented("transform_config", transforms)
    sparsity = config.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        raise not_implemented("sparsity_config", sparsity)


def _targets(config: Mapping[str, Any]) -> Iterator[tuple[str, Scheme]]:
    groups = config.get("config_groups") or {}
    if not isinstance(groups, dict):
        raise GfjaxError(f"config_groups should map names to schemes; got {groups!r}")
    for name, group in groups.items():
        with located(name):
            scheme = _scheme(group, config.get("format"))
            if scheme != Scheme():
                yield from ((each, scheme) for each in _patterns("targets", group.get("targets")))


def _scheme(group: object, usual_format: object) -> Scheme:
    if not isinstance(group, dict):
        raise not_implemented("the scheme", group)
    stated = {key: value for key, value in group.items() if value is not None}
    for key in stated.keys() - {"targets", "format", "weights", "input_activations"}:
        raise not_implemented(key, stated[key])
    operands = []
    for key in ("weights", "input_activations"):
        with located(key):
            is_weight = key == "weights"
            operands.append(
                from_arguments(stated[key], is_weight=is_weight) if key in stated else None
            )
    scheme, format = Scheme(operands[0], operands[1]), stated.get("format", usual_format)
    usual = (None, "mixed-precision", "naive-quantized", "int-quantized", "pack-quantized")
    if scheme.weights and format not in (scheme.format, *usual):
        raise not_implemented("format", format)
    return scheme


def _patterns(key: str, given: object) -> list[str]:
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        raise GfjaxError(f"{key} should be a list of modules' names; got {given!r}")
    return given


def _matches(target: str, names: Sequence[str]) -> bool:
    if not target.startswith("re:"):
        return target in names
    try:
        return any(re.match(target.removeprefix("re:"), name) for name in names)
    except re.error as error:
        raise GfjaxError(f"{target!r} is no regular expression: {error}") from None


def _mapped(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The safetensors library has checked the file, but gives NumPy no 8-bit floats."""
    content = np.asarray(np.memmap(file, np.uint8, "r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    for key, entry in json.loads(content[8:start].tobytes()).items():
        if key != "__metadata__" and entry["dtype"] in _TYPES:
            begin, end = entry["data_offsets"]
            data = content[start + begin : start + end]
            yield key, data.view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
