"""Folds a decoder's `smooth` factors s into the norm or the matmul before, for an export.

A layer computes (x / s) @ Q(s · w). What makes x can give x / s instead, if it ends in a product
with a parameter. The fold comes after the rounding, so the codes are those that `eval` scored.
"""

import glob
from typing import Any, NamedTuple

import numpy as np

from gfjax.models.decoder import DecoderConfig
from gfjax.policy import Plan, Policy, Precision, Rule
from gfjax.policy.paths import parent
from gfjax.policy.precision import SETTINGS
from gfjax.policy.smoothing import Smoothing
from gfjax.ptq.smoothing import is_changed_by_smoothing
from gfjax.rounding.quantized import QuantizedArray
from gfjax.rounding.quantizer import FLOAT32, Quantizer

_TABLE = "embed.embedding"


class Source(NamedTuple):
    """What gives some layers their input."""

    layer: str
    takers: list[str]
    between: list[str]  # the layers that its result passes on the way


def _heads(config: DecoderConfig) -> tuple[int, int]:
    """How many heads of values there are, and how many of queries share each."""
    values = config.kv_heads or config.heads
    return values, config.heads // values


def pooled_by_values(layer: str, sizes: np.ndarray, config: DecoderConfig) -> np.ndarray:
    """Heads that share their values get the same factors in `out`, so that those can be folded."""
    if not layer.endswith(".attn.out"):
        return sizes
    by_head = sizes.reshape(*_heads(config), -1)
    return np.broadcast_to(by_head.max(1, keepdims=True), by_head.shape).ravel()


def _source(layer: str, config: DecoderConfig) -> Source | str:
    """Or why there is none."""
    module, _, name = layer.rpartition(".")
    activation = config.activation.partition("_")[0]
    if name == "head":
        return Source("norm", [layer], [])
    if name == "out":
        return Source(f"{module}.qkv", [layer], [f"{module}.mix"])
    if name == "down":
        if not (config.gated or activation == "relu"):
            return f"its input comes from {activation}, which no factor passes through"
        return Source(f"{module}.up", [layer], [f"{module}.{activation}"])
    if not config.pre_norm:
        return "its input is the residual stream, with no norm between"
    is_gated = config.gated and name != "qkv"
    return Source(f"{module}.norm", [f"{module}.gate", f"{module}.up"] if is_gated else [layer], [])


def _follows_columns(quantizer: Quantizer | None) -> bool:
    """Whether to scale a right operand's columns only scales those of its rounded values."""
    if quantizer is None:
        return True
    scale = quantizer.scale
    is_own = scale and scale.follows_values and not scale.spans_vectors
    return bool(scale and is_own and scale.format == FLOAT32.format)


def _obstacle(layer: str, plan: Plan, config: DecoderConfig) -> str | None:
    """Why the fold would change what the policy rounds."""
    source = _source(layer, config)
    if isinstance(source, str):
        return source
    changes = {name: plan.layers[name][-1].changes for name in (source.layer, *source.takers)}
    if any("params" in rule.precision.changes for rule in plan.policy.rules):
        return "`params` rounds the parameters that would take its factors"
    if layer == "head" and config.tied and "weights" not in changes[layer]:
        return "its weight is the embedding's table"
    if len({changes[name].get("smooth") for name in source.takers}) > 1:
        return f"{' and '.join(source.takers)} take one input, and are not smoothed alike"
    assert plan.evidence is not None
    for name in (source.layer, *source.between):
        precision = plan.layers[name][-1]
        acting = precision.changes.keys() & plan.evidence.roles_under(precision, name)
        roles = acting & {"outputs", "arithmetic", "accumulator", "values"}
        operand = "weights" if name == source.layer else "activations"
        if operand in acting and not _follows_columns(precision.changes[operand]):
            roles.add(operand)
        if roles:
            return f"its factors would change how {name} rounds its `{min(roles)}`"
    smooth = changes[layer]["smooth"]
    if isinstance(smooth, Smoothing):
        pooled = pooled_by_values(layer, smooth.factors, config)
        if not np.array_equal(pooled, smooth.factors):
            return "heads that share their values have different factors"
    return None


def _smoothed(plan: Plan) -> dict[str, Precision]:
    assert plan.evidence is not None
    able = (layer for layer in plan.layers if "smooth" in plan.evidence.roles[layer])
    return {k: plan.layers[k][-1] for k in able if "smooth" in plan.layers[k][-1].changes}


def unfoldable(plan: Plan, config: DecoderConfig) -> dict[str, str]:
    """By layer, why its factors must stay in the policy. It needs no data."""
    layers = (layer for layer, each in _smoothed(plan).items() if is_changed_by_smoothing(each))
    return {layer: why for layer in layers if (why := _obstacle(layer, plan, config))}


class Folding:
    """For a plan whose factors have been found. Paths are those of the decoder's parameters."""

    def __init__(self, plan: Plan, config: DecoderConfig) -> None:
        smoothed: dict[str, Any] = {k: each.smooth for k, each in _smoothed(plan).items()}
        self._config, self._kept = config, {k: smoothed[k] for k in unfoldable(plan, config)}
        self._rows: dict[str, np.ndarray] = {}  # by path, what a weight is multiplied by
        self._undone: set[str] = set()  # those that are divided again
        self._columns: dict[str, np.ndarray] = {}  # by layer, what its results are divided by
        for layer, smooth in smoothed.items():
            factors = smooth.factors
            is_table = layer == "head" and config.tied
            path, rows = (_TABLE, factors) if is_table else (f"{layer}.kernel", factors[:, None])
            if not _obstacle(layer, plan, config):
                source: Any = _source(layer, config)
                self._rows[path] = rows
                self._columns[source.layer] = self._for_source(layer, factors)
            elif "weights" in plan.layers[layer][-1].changes:
                self._rows[path] = rows
                self._undone.add(path)

    def _for_source(self, layer: str, factors: np.ndarray) -> np.ndarray:
        if not layer.endswith(".attn.out"):
            return factors
        values = factors.reshape(*_heads(self._config), -1)[:, 0].ravel()
        return np.concatenate([np.ones(len(factors) + len(values), np.float32), values])

    def smoothed(self, path: str, x: Any) -> Any:
        """A matmul's weight as it is rounded: s · w."""
        return x * self._rows[path] if path in self._rows else x

    def folded(self, path: str, x: Any) -> Any:
        """Any parameter, after its rounding, as the export holds it."""
        if path in self._undone:
            x = x / self._rows[path]
        if (columns := self._columns.get(parent(path))) is None:
            return x
        if self._config.norm == "offset_rms" and path.endswith(".scale"):
            return (1 + x) / columns - 1
        return x / columns

    def folded_array(self, path: str, array: QuantizedArray) -> QuantizedArray:
        """The same for a weight [in, out] that is not `unfoldable`. Only its scales change."""
        columns = self._columns.get(parent(path))
        return array if columns is None else array._replace(scales=array.scales / columns)

    def rest(self, policy: Policy) -> Policy:
        """The policy for the exported weights: only the unfoldable layers keep their factors."""
        rules = policy.about(set(SETTINGS) - {"smooth"}).rules
        kept = (Rule(glob.escape(k), Precision(smooth=each)) for k, each in self._kept.items())
        return policy.with_rules([*rules, *kept])
