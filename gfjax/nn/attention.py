"""Causal self-attention with RoPE, and the weightless layers that it is made of."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from gfjax import ops
from gfjax.errors import GfjaxError
from gfjax.nn.base import Layer, saved_for_backward
from gfjax.nn.layers import LayerNorm, Linear
from gfjax.rounding.primitives import round_value
from gfjax.transform.model import MARK

_LECUN = nnx.initializers.lecun_normal()
# Stores new keys and values [batch, kv_heads, time, head size], and returns all that it holds.
Cache = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Positions(NamedTuple):
    """Where a call's tokens are, if they are not simply a whole sequence. It may be traced."""

    mask: jax.Array | np.ndarray | None  # [queries, keys]: what each token sees, unless all
    turns: jax.Array | np.ndarray | None = None  # RoPE's cosines and sines, [2, queries, pairs]


class Op(Layer):
    """A function of `gf.ops` as a layer, so that a policy can name it."""

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        super().__init__()
        self.function = function
        self._roles |= {"arithmetic", "accumulator"} if function is ops.softmax else {"arithmetic"}

    def __call__(self, *args: jax.Array, again: bool = False, **kwargs: object) -> jax.Array:
        """A second use in one pass sets `again`, so that stochastic rounding draws new noise."""
        rounders = self.rounders
        if again and rounders is not None:
            rounders = rounders.fold(1)
        return self.function(*args, precision=rounders, **kwargs)


class Product(Layer):
    """A matmul that holds no weight, times a constant.

    Its right operand is an activation, which may be `cached` in that role, or the `weight` that
    another layer holds. `name` is the attribute that its parent keeps it in.
    """

    _fuse_rounding = False

    def __init__(
        self,
        subscripts: str,
        factor: float = 1.0,
        *,
        name: str = "",
        cached: str = "",
        weight: tuple[str, int] | None = None,
    ) -> None:
        super().__init__()
        self._name, self.subscripts, self.factor = name, subscripts, factor
        self._cached, self._weight = cached, weight
        self._right_role = "weights" if weight else "activations"
        self._roles |= {cached} - {""}

    def cache(self, y: jax.Array) -> jax.Array:
        """The right operand [..., time, head size] as a KV cache stores it."""
        if self.rounders is None:
            return checkpoint_name(y, f"cached {self._cached}")  # by which `simulate` finds it
        return round_value(y, getattr(self.rounders, self._cached))

    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if self.rounders is not None:
            return self.round_output(self.contract(self.subscripts, x, y) * self.factor)
        with jax.named_scope(MARK + self._name):
            return jnp.einsum(self.subscripts, x, y, precision=lax.Precision.HIGHEST) * self.factor


def _rope(
    x: jax.Array, *, base: float, turns: jax.Array | np.ndarray | None, precision: ops.OpPrecision
) -> jax.Array:
    if turns is None:
        return ops.rope(x, base=base, precision=precision)

    def turn(x: jax.Array, positions: jax.Array) -> jax.Array:
        cos, sin = jnp.expand_dims(positions, (1, 2)).astype(x.dtype)
        return ops.turn_pairs(x, cos, sin)

    return ops.apply_rounded(turn, (x,), precision, None, fused=False, positions=turns)


@functools.cache  # so that equal layers hold the same function, and share a program
def soft_cap(cap: float) -> Callable[..., jax.Array]:
    """cap · tanh(x / cap), for an `Op`."""

    def capped(x: jax.Array, *, precision: ops.OpPrecision) -> jax.Array:
        return ops.apply_rounded(lambda x: jnp.tanh(x / cap) * cap, (x,), precision, None)

    return capped


def check_heads(width: int, heads: int, *, rope: bool) -> None:
    """Heads must share the width equally, and RoPE needs an even share."""
    least = 2 if rope else 1
    step = least * max(heads, 1)
    if heads >= 1 and width >= 1 and width % step == 0:
        return
    fixes = [f"width {max(round(width / step), 1) * step}"]
    if counts := [n for n in range(1, min(width, 4096) + 1) if width % (least * n) == 0]:
        fixes.append(f"{min(counts, key=lambda n: abs(n - heads))} heads")
    cause = "is not divisible by" if heads < 1 or width % heads else "gives an odd size to each of"
    share = "an even share, for RoPE" if rope else "an equal share"
    raise GfjaxError(
        f"width {width} {cause} {heads} heads: each head needs {share}. Use {' or '.join(fixes)}"
    )


class Attention(nnx.Module):
    """Pre-norm causal self-attention with RoPE, from [batch, time, width] to the same.

    With q, k and v projected from norm(x), and q and k rotated by RoPE, each head computes
    softmax(q kᵀ / √head_size) v over the positions up to its own. The layers that a policy can name
    are `norm`, `qkv`, `rope`, `scores`, `softmax`, `mix` and `out`. The caller adds the residual.
    The `keys` role acts in `scores`, after RoPE, and `values` in `mix`.

    Args:
        width: The number of features.
        heads: It must divide the width into even parts.
        kv_heads: Fewer heads for keys and values, each shared by a group of queries.
        head_size: By default width / heads.
        rotary: The share of each head that RoPE rotates. With 0 there is no `rope` layer.
        rope_base: As `base` in `gf.ops.rope`.
        norm: The first layer. By default a `LayerNorm`.
        pre_norm: With False there is no `norm` layer.
        qk_norm: Builds a norm of a given size. The layers `q_norm` and `k_norm` then precede RoPE.
        qk_norm_per_head: Whether those take each head alone, or all of a token's heads together.
        scale: It multiplies the scores, in place of 1 / √head_size.
        softcap: With it, a layer `softcap` maps each score s to softcap · tanh(s / softcap).
        use_bias: Whether the default norm and the two projections have biases.
        use_out_bias: Overrides that for `out`.
        kernel_init, out_kernel_init: Initialisers for `qkv` and for `out`.
        rngs: The random streams that initialise the parameters.

    References:
        Vaswani et al., "Attention Is All You Need", 2017, arXiv:1706.03762.
        Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models from Multi-Head
        Checkpoints", 2023, arXiv:2305.13245.

    >>> gf.nn.Attention(8, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 8))).shape
    (1, 5, 8)
    """

    post_norm: Any  # a decoder's block keeps its own here, for the layer's name

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        rotary: float = 1.0,
        rope_base: float = 10000.0,
        norm: nnx.Module | None = None,
        pre_norm: bool = True,
        qk_norm: Callable[[int], nnx.Module] | None = None,
        qk_norm_per_head: bool = True,
        scale: float | None = None,
        softcap: float | None = None,
        use_bias: bool = False,
        use_out_bias: bool | None = None,
        kernel_init: nnx.Initializer = _LECUN,
        out_kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if head_size is None:
            check_heads(width, heads, rope=rotary == 1)
        size, kv_heads = head_size or width // heads, kv_heads or heads
        self.heads, self.kv_heads = heads, kv_heads
        self.rotary_size, self.rope_base = int(size * rotary), rope_base
        if heads % kv_heads:
            raise GfjaxError(f"{heads} heads cannot share {kv_heads} kv_heads equally")
        if self.rotary_size % 2 or not 0 <= rotary <= 1:
            raise GfjaxError(
                f"RoPE turns pairs, and {rotary:g} of a head of {size} is no whole number of them"
            )
        if norm is not None and not pre_norm:
            raise GfjaxError("pre_norm=False leaves the norm out, so give no `norm`")
        if softcap is not None and not 0 < softcap < np.inf:
            raise GfjaxError(f"softcap must be a positive number, or None; got {softcap!r}")
        out_init = out_kernel_init or kernel_init
        out_bias = use_bias if use_out_bias is None else use_out_bias
        if norm is None and pre_norm:
            norm = LayerNorm(width, use_bias=use_bias, rngs=rngs)
        self.norm: Any = norm
        qkv_width = (heads + 2 * kv_heads) * size
        self.qkv = Linear(width, qkv_width, use_bias=use_bias, kernel_init=kernel_init, rngs=rngs)
        self.qkv._fuse_rounding = False
        self._normed = (size, size) if qk_norm_per_head else (heads * size, kv_heads * size)
        self.q_norm: Any = qk_norm(self._normed[0]) if qk_norm else None
        self.k_norm: Any = qk_norm(self._normed[1]) if qk_norm else None
        self.rope = Op(_rope) if self.rotary_size else None
        scale = size**-0.5 if scale is None else scale
        self.scores = Product("bhqd,bhkd->bhqk", scale, name="scores", cached="keys")
        self.softcap = None if softcap is None else Op(soft_cap(softcap))
        self.softmax = Op(ops.softmax)
        self.mix = Product("bhqk,bhkd->bhqd", name="mix", cached="values")
        self.out = Linear(heads * size, width, use_bias=out_bias, kernel_init=out_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.attend_rows(x.reshape(-1, x.shape[-1]), x.shape[-2]).reshape(x.shape)

    def attend_rows(
        self,
        x: jax.Array,
        time: int,
        positions: Positions | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        """The same for [batch · time, width], which is the shape that a CPU multiplies fastest."""
        mask, turns = positions or Positions(np.tri(time, dtype=bool))
        size, group = self.out.in_features // self.heads, self.heads // self.kv_heads
        ends = [self.heads * size, (self.heads + self.kv_heads) * size]
        parts = jnp.split(self.qkv(x if self.norm is None else self.norm(x)), ends, axis=-1)
        for i, norm in enumerate((self.q_norm, self.k_norm)):
            if norm is not None:
                rows = saved_for_backward(parts[i]).reshape(-1, self._normed[i])
                parts[i] = norm(rows).reshape(len(x), -1)
        q, k, v = (
            part.reshape(-1, time, part.shape[-1] // size, size).transpose(0, 2, 1, 3)
            for part in parts
        )
        q, k = self._rotate(q, turns, again=False), self._rotate(k, turns, again=True)
        q, k, v = saved_for_backward((q, k, v))
        k, v = self.scores.cache(k), self.mix.cache(v)
        if cache is not None:
            k, v = cache(k, v)
        if group > 1:
            k, v = (jnp.repeat(each, group, axis=1) for each in (k, v))
        scores = self.scores(q, k)
        weights = self.softmax(scores if self.softcap is None else self.softcap(scores), mask=mask)
        merged_heads = self.mix(weights, v).transpose(0, 2, 1, 3).reshape(len(x), -1)
        return self.out(saved_for_backward(merged_heads))

    def _rotate(self, x: jax.Array, turns: jax.Array | np.ndarray | None, again: bool) -> jax.Array:
        if self.rope is None:
            return x
        rope = functools.partial(self.rope, base=self.rope_base, turns=turns, again=again)
        if self.rotary_size == x.shape[-1]:
            return rope(x)
        part, rest = jnp.split(x, [self.rotary_size], axis=-1)
        return jnp.concatenate([rope(part), rest], axis=-1)
