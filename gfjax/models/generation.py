"""`generate`: a decoder continues a prompt, token by token, from a KV cache.

Each block is a call of its own, so blocks that are alike share their compiled code. The cache has a
fixed size and the position is data, so every step runs the same programs.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from gfjax.errors import GfjaxError, check_count
from gfjax.models.decoder import Decoder, widened
from gfjax.models.memory import available
from gfjax.models.positions import Rope
from gfjax.nn import PrecisionState
from gfjax.nn.attention import Positions
from gfjax.nn.set_policy import layers_of

Stored = tuple[jax.Array, jax.Array]  # one block's keys and values: [batch, kv_heads, slots, size]
_LEAST_SLOTS = 1024


def generate(
    model: Decoder, tokens: ArrayLike, steps: int, key: jax.Array | None = None
) -> jax.Array:
    """Continues a prompt, under the model's policy, with a KV cache that the `cache` role rounds.

    Args:
        model: A `Transformer`, or what `load_pretrained` returns. It is not changed.
        tokens: The prompt, as integers [time] or [batch, time].
        steps: How many tokens to add. No token ends the text early.
        key: With one, each token is drawn from the softmax of its logits. Without, it is the
            likeliest.

    Returns:
        The prompt and what follows, as int32 [time + steps] or [batch, time + steps].

    >>> model = gf.models.load_pretrained("tests/promises/schema-1/tiny")
    >>> gf.nn.set_policy(model, gf.Precision(cache="int4"))
    >>> tokens = gf.models.generate(model, [3, 4], 5)
    >>> tokens.shape, tokens[:2].tolist()
    ((7,), [3, 4])
    """
    if not isinstance(model, Decoder):
        raise GfjaxError(
            "generate needs a gf.models.Transformer or a model from gf.models.load_pretrained; "
            f"got {type(model).__name__}"
        )
    config, steps = model.decoder_config, check_count("steps", steps, least=0)
    prompt = _checked_prompt(tokens, steps, config.vocab, config.context)
    key = None if key is None else _checked_key(key)
    rows = [jnp.asarray(np.atleast_2d(prompt))]
    (batch, length), total = rows[0].shape, prompt.shape[-1] + steps
    slots = min(config.context, max(_LEAST_SLOTS, 1 << (total - 1).bit_length()))
    caches = _empty_caches(model, batch, slots) if steps else []

    outer = nnx.clone(model)
    outer.blocks = nnx.List()
    ends, *blocks = (_Part.of(module) for module in (outer, *model.blocks))
    start, finite = 0, []
    for step in range(steps):
        place = np.int32(start)
        x = _embed(ends, rows[-1], place)
        for i, block in enumerate(blocks):
            x, caches[i] = _advance(block, x, place, caches[i])
        chosen, usable = _choose(ends, x, place, key, batch)
        rows.append(chosen)
        finite.append(usable)
        start = length + step
    if not all(finite := jax.device_get(finite)):
        raise NonFiniteLogitsError(
            f"the logits for new token {finite.index(False) + 1} are Inf or NaN, so none can be "
            "chosen; `gfjax eval` names the layer in which a policy overflows"
        )
    # On the host, since a concatenation would be compiled for each number of steps.
    whole = np.concatenate(jax.device_get(rows), axis=1)
    return jax.device_put(whole.reshape(*prompt.shape[:-1], total))


class NonFiniteLogitsError(GfjaxError):
    """The model overflowed, which a comparison of policies reports, and then goes on."""


def _checked_prompt(tokens: ArrayLike, steps: int, vocab: int, context: int) -> np.ndarray:
    if isinstance(tokens, jax.core.Tracer):
        raise GfjaxError("generate compiles its own steps, so call it outside jit and vmap")
    try:
        prompt = np.asarray(tokens)
    except ValueError:
        raise GfjaxError("the prompts of a batch must have one length") from None
    if prompt.ndim not in (1, 2) or not prompt.size or not np.issubdtype(prompt.dtype, np.integer):
        raise GfjaxError(
            "the prompt must be integers [time] or [batch, time], and not empty; got shape "
            f"{prompt.shape} of {prompt.dtype}. For text, "
            "use gf.models.tokenize(name, text, prompt=True)"
        )
    if (outside := prompt[(prompt < 0) | (prompt >= vocab)]).size:
        raise GfjaxError(f"the model's tokens are 0 to {vocab - 1}; the prompt has {outside[0]}")
    if prompt.shape[-1] + steps > context:
        raise GfjaxError(
            f"a prompt of {prompt.shape[-1]} tokens and {steps} more do not fit the model's "
            f"context of {context}; shorten the prompt or take fewer steps"
        )
    return prompt.astype(np.int32)


def _checked_key(key: Any) -> jax.Array:
    with contextlib.suppress(TypeError, ValueError):
        if jax.random.key_data(key).ndim == 1:
            return key
    raise GfjaxError(f"key must be one key, such as jax.random.key(0), or None; got {key!r}")


def _empty_caches(model: Decoder, batch: int, slots: int) -> list[Stored]:
    attention, blocks = model.blocks[0].attn, len(model.blocks)
    shape = (batch, attention.kv_heads, slots, attention.out.in_features // attention.heads)
    if (needed := 8 * blocks * np.prod(shape, dtype=float)) > (limit := available()):
        raise GfjaxError(
            f"the KV cache needs about {needed / 1e9:,.1f} GB, and the device has "
            f"{limit / 1e9:,.1f} GB; take fewer prompts or fewer steps"
        )
    dtype = widened(model.embed.embedding[:1]).dtype
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(blocks)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """A module that is flattened once, and not for every token."""

    leaves: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(module: nnx.Module) -> "_Part":
        leaves, structure = jax.tree.flatten(nnx.split(module))
        return _Part(jax.device_put(leaves), structure)

    def at(self, start: jax.Array) -> Any:
        """The module. Stochastic rounding has new noise at each position, but not for weights."""
        graph, state = jax.tree.unflatten(self.structure, self.leaves)
        module = nnx.merge(graph, widened(state), copy=True)
        for layer in layers_of(module).values():
            if (own := layer.rounders) is not None:
                layer.rounding = PrecisionState(own.fold(start)._replace(weights=own.weights))
        return module


@jax.jit
def _embed(ends: _Part, tokens: jax.Array, start: jax.Array) -> jax.Array:
    return ends.at(start).first_rows(tokens, start)


@functools.partial(jax.jit, donate_argnames="stored")
def _advance(
    part: _Part, x: jax.Array, start: jax.Array, stored: Stored
) -> tuple[jax.Array, Stored]:
    """One block, for the tokens from `start` on. Gives their rows, and the new cache."""
    block, (batch, _, slots, _) = part.at(start), stored[0].shape
    time, window, rope = len(x) // batch, block.locality.window, block.locality.rope
    age = start + lax.iota(jnp.int32, time)[:, None] - lax.iota(jnp.int32, slots)[None]
    mask, turns = (age >= 0) & (age < (window or slots)), None
    if pairs := block.attn.rotary_size // 2:
        table = (rope or Rope(block.attn.rope_base)).turns(slots, pairs)
        turns = lax.dynamic_slice_in_dim(table, start, time, axis=1)

    def cache(keys: jax.Array, values: jax.Array) -> Stored:
        nonlocal stored
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=2)
        stored = write(stored[0], keys), write(stored[1], values)
        return stored

    x = block(x, time, Positions(mask, turns), cache)
    return x, stored


@functools.partial(jax.jit, static_argnames="batch")
def _choose(
    ends: _Part, x: jax.Array, start: jax.Array, key: jax.Array | None, batch: int
) -> tuple[jax.Array, jax.Array]:
    """Each prompt's next token, and whether the logits allowed a choice."""
    logits = ends.at(start).logits(x.reshape(batch, -1, x.shape[-1])[:, -1])
    if key is None:
        chosen = logits.argmax(-1)
    else:
        chosen = jax.random.categorical(jax.random.fold_in(key, start), logits)
    # A logit of -Inf only rules its token out.
    usable = jnp.isfinite(logits.max(-1)).all() & ~jnp.isnan(logits).any()
    return chosen.astype(jnp.int32)[:, None], usable
