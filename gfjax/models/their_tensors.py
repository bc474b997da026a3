"""A decoder's parameters under a checkpoint's names, cut and joined as its family has them."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from gfjax.models.decoder import DecoderConfig
from gfjax.models.families import Family

T = TypeVar("T")


def their_tensors(
    family: Family, config: DecoderConfig, tensors: Iterable[tuple[str, T]]
) -> Iterator[tuple[str, T]]:
    """The inverse of `our_tensor`. A matrix may be a pytree of arrays, with outputs as rows."""
    halves: dict[str, dict[str, Any]] = {}
    for path, given in tensors:
        x: Any = given
        layer, names = family.names_of(path)
        is_kernel = isinstance(x, np.ndarray) and path.endswith(".kernel")
        if is_kernel and (family.transposed or layer == "head"):
            x = x.T
        if layer == "attn.qkv" and family.interleaved:
            x = jax.tree.map(lambda each: _by_head(each, config.heads), x)
        if layer in family.halves:
            both = halves.setdefault(names[0], {})
            both[layer] = x
            if len(both) < 2:
                continue
            x = jax.tree.map(lambda *each: np.concatenate(each), *map(both.pop, family.halves))
        cuts = _queries_keys_values(config) if names[1:] else [slice(None)]
        for name, cut in zip(names, cuts, strict=True):
            part = jax.tree.map(operator.itemgetter(cut), x)
            yield name if layer == "head" else family.prefix + name, part


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(3, heads, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)


def _queries_keys_values(config: DecoderConfig) -> list[slice]:
    size = (config.head_size or config.width // config.heads) * (config.kv_heads or config.heads)
    return [slice(-2 * size), slice(-2 * size, -size), slice(-size, None)]
