"""A decoder as the runner trains it: one block, compiled once, in a scan over stacked weights."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from gfjax.models.decoder import Block, Decoder
from gfjax.nn import Embed, PrecisionState
from gfjax.nn.attention import Positions
from gfjax.nn.base import SAVED_FOR_BACKWARD
from gfjax.nn.delayed import Sinks, as_maxima
from gfjax.nn.layers import Placement
from gfjax.nn.set_policy import layers_of

_TwoArrays = tuple[jax.Array, jax.Array]
EVERY = "*"  # in a path, in place of the block's number


class OrderedEmbed(Embed):
    """For a row of indices, with no scatter in its gradient and no forward-mode derivative.

    A GPU scatters with atomic additions, whose order varies from run to run. Where XLA is told to
    be deterministic, it may fall back on a loop with a turn for each token.
    """

    def _look_up(self, table: jax.Array, inputs: jax.Array, out_sharding: Placement) -> jax.Array:
        if jax.default_backend() != "gpu":
            return super()._look_up(table, inputs, out_sharding)
        return look_up(table, inputs)


@jax.custom_vjp
def look_up(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]


def _forward(table: jax.Array, indices: jax.Array) -> tuple[jax.Array, _TwoArrays]:
    return table[indices], (indices, jnp.arange(len(table), dtype=indices.dtype))


def _backward(kept: _TwoArrays, cotangent: jax.Array) -> tuple[jax.Array, None]:
    """Sorts equal indices together, takes running sums within each group, and reads the last."""
    indices, rows = kept
    order = jnp.argsort(indices, stable=True)
    groups = indices[order]

    def join(before: _TwoArrays, after: _TwoArrays) -> _TwoArrays:
        return after[0], jnp.where(before[0] == after[0], before[1] + after[1], after[1])

    _, sums = lax.associative_scan(join, (groups[:, None], cotangent[order]))
    last = jnp.searchsorted(groups, rows, side="right", method="scan_unrolled") - 1
    return jnp.where((groups[last] == rows)[:, None], sums[last], 0), None


look_up.defvjp(_forward, _backward)


class StackedDecoder(Decoder):
    """Its one block is `blocks.*`. Each array there has a row for each of the decoder's blocks.

    The block's layers hold `Kinds` in place of `Rounders`. It is built only as a structure, whose
    arrays the caller replaces. Where blocks differ in their window or RoPE, that is data as well.
    """

    _embed_type = OrderedEmbed

    def _new_blocks(self, rngs: nnx.Rngs) -> Any:
        return nnx.Dict({EVERY: Block(self.decoder_config, rngs, 0)})

    def through_blocks(self, x: jax.Array, time: int) -> jax.Array:
        graph, stacked = nnx.split(self.blocks[EVERY])
        localities = list(map(self.decoder_config.locality, range(self.decoder_config.layers)))
        distinct, pairs = list(dict.fromkeys(localities)), self.blocks[EVERY].attn.rotary_size // 2
        choices = (
            np.array(list(map(distinct.index, localities)), np.int32) if distinct[1:] else None
        )

        def positions_of(choice: jax.Array) -> Positions:
            options = (each.positions(time, pairs) for each in distinct)
            return jax.tree.map(lambda *rows: jnp.asarray(np.stack(rows))[choice], *options)

        def of_kind(
            kind: int, state: nnx.State, choice: jax.Array | None, x: jax.Array
        ) -> jax.Array:
            block = nnx.merge(graph, state, copy=True)
            for layer in layers_of(block).values():
                if layer.rounding is not None:
                    layer.rounding = PrecisionState(layer.rounding.get_value().options[kind])
                if layer.sinks is not None:
                    layer.sinks = Sinks(as_maxima(layer.sinks.get_value()))
            return block(x, time, None if choice is None else positions_of(choice))

        def one_block(
            kinds: tuple[int, ...], x: jax.Array, row: tuple[nnx.State, jax.Array | None]
        ) -> tuple[jax.Array, None]:
            # A span of several kinds has them all, so that a kind is its branch's number.
            kind = _kinds(nnx.merge(graph, row[0])).kind if kinds[1:] else 0
            return lax.switch(kind, [functools.partial(of_kind, i) for i in kinds], *row, x), None

        found = _kinds(self.blocks[EVERY])
        for start, end, kinds in found.spans if found else [(0, self.decoder_config.layers, (0,))]:
            body: Callable[..., tuple[jax.Array, None]] = functools.partial(one_block, kinds)
            # To stack every intermediate result for the backward pass is slower than to compute
            # the cheap ones again.
            if end - start > 1:
                policy = jax.checkpoint_policies.save_only_these_names(SAVED_FOR_BACKWARD)
                body = jax.checkpoint(body, prevent_cse=False, policy=policy)
            rows = jax.tree.map(operator.itemgetter(slice(start, end)), (stacked, choices))
            x, _ = lax.scan(body, x, rows)
        return x


def _kinds(block: Block) -> Any:
    """Each of a block's layers has the same, apart from its options. None without a policy."""
    return block.attn.qkv.rounders
