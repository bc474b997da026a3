"""`PackedWriter`: a decoder's quantized arrays as the layout's tensors, and their config."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gfjax.models.decoder import DecoderConfig
from gfjax.models.families import Family
from gfjax.models.packed.modules import TABLES, attention_modules, modules_by_layer
from gfjax.models.packed.schemes import METHOD, Scheme, as_arguments, as_table, is_static
from gfjax.models.packed.tensors import Rows, scale_tensors, weight_tensors
from gfjax.models.their_tensors import their_tensors
from gfjax.policy.paths import parent
from gfjax.rounding.quantizer import Quantizer

Parameters = Iterable[tuple[str, np.ndarray | tuple[Rows, Quantizer]]]  # by our paths


class PackedWriter:
    """Take all its `tensors`, and then its `config`."""

    def __init__(
        self,
        family: Family,
        config: DecoderConfig,
        running: Mapping[tuple[str, str], Quantizer],
        *,
        is_tied: bool,
    ) -> None:
        """`running` has what is rounded as the model runs, by layer and role."""
        self._family, self._config, self._running = family, config, running
        self._is_tied = is_tied
        self._layers = modules_by_layer(family, config)
        self._schemes = {
            module: Scheme(None, running.get((layer, "activations")))
            for layer, modules in self._layers.items()
            for module in modules
        }

    def tensors(self, parameters: Parameters) -> Iterator[tuple[str, np.ndarray]]:
        for name, x in their_tensors(self._family, self._config, self._noted(parameters)):
            if isinstance(x, Rows):
                yield from self._of_module(parent(name), x)
            else:
                yield name, x
        for module, (_, quantizer, _) in self._schemes.items():
            if quantizer and is_static(quantizer):
                yield from _within(module, scale_tensors("input", quantizer))
        for i, module in enumerate(attention_modules(self._family, self._config)):
            for layer, role in (("scores", "keys"), ("mix", "values")):
                quantizer = self._running.get((f"blocks.{i}.attn.{layer}", role))
                if quantizer and is_static(quantizer):
                    yield from _within(module, scale_tensors(role[0], quantizer))

    def _of_module(self, module: str, rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
        tensors = weight_tensors(rows, self._schemes[module])
        yield from _within(module, tensors)
        if self._is_tied and module in self._layers["embed"]:  # transformers ties no scales
            del tensors["weight"]
            yield from _within(self._layers["head"][0], tensors)

    def _noted(self, parameters: Parameters) -> Iterator[tuple[str, np.ndarray | Rows]]:
        for path, x in parameters:
            if isinstance(x, np.ndarray):
                yield path, x
                continue
            (rows, quantizer), layer = x, parent(path)
            is_whole = quantizer.scale is None or quantizer.scale.block == "tensor"
            if is_whole and layer.endswith(self._family.halves):  # each half has its own scale
                quantizer = Quantizer(quantizer.format, scale="channel")
            if is_table := layer in TABLES:
                wide = as_table(quantizer)
                rows, quantizer = rows.recoded(quantizer.format, wide.format), wide
            tied = self._layers["head"] if self._is_tied and layer == "embed" else []
            for module in (*self._layers[layer], *tied):
                self._schemes[module] = Scheme(
                    quantizer, self._schemes[module].activations, is_table
                )
            yield path, rows

    def config(self) -> dict[str, Any]:
        """For `quantization_config`."""
        groups: dict[str, list[str]] = {}
        ignored = []
        for module, scheme in self._schemes.items():
            # transformers renames GPT-NeoX's head, and vLLM does not.
            names = {module, "lm_head"} if module in self._layers["head"] else {module}
            if scheme == Scheme():
                ignored += sorted(names)
            else:
                groups.setdefault(json.dumps(_as_group(scheme)), []).extend(sorted(names))
        tables = {module for table in TABLES for module in self._layers.get(table, ())}
        named = [json.loads(group) | {"targets": targets} for group, targets in groups.items()]
        if len(named) == 1 and self._family.transposed:  # vLLM's head is no Linear
            ends = {*tables, *self._layers["head"], "lm_head"}
            named[0]["targets"] = [*(t for t in named[0]["targets"] if t in ends), "Linear"]
        formats = {group["format"] for group in named} - {"dense"} or {"dense"}
        cache = self._running.get(("blocks.0.attn.scores", "keys"))
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(named)},
            "ignore": [module for module in ignored if module not in tables],
            "kv_cache_scheme": cache and as_arguments(cache, is_weight=False),
        }


def _as_group(scheme: Scheme) -> dict[str, Any]:
    weights, inputs, _ = scheme
    return {
        "format": scheme.format,
        "weights": weights and as_arguments(weights, is_weight=True),
        "input_activations": inputs and as_arguments(inputs, is_weight=False),
    }


def _within(module: str, tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    return ((f"{module}.{name}", x) for name, x in tensors.items())
