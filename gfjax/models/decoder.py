"""The one decoder behind our transformer and every pretrained family."""

import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from gfjax import ops
from gfjax.errors import GfjaxError
from gfjax.models.positions import Locality, Rope
from gfjax.nn import Attention, Embed, LayerNorm, Linear, RMSNorm
from gfjax.nn.attention import Cache, Op, Positions, Product, soft_cap
from gfjax.nn.base import saved_for_backward
from gfjax.nn.layers import OffsetRMSNorm
from gfjax.nn.program import program_of
from gfjax.policy.evidence import Evidence

# Cached, since these are part of a module's identity: equal models then share a program.
normal = functools.cache(nnx.initializers.normal)
T = TypeVar("T")
INIT_STD = 0.02  # GPT-2's
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": ops.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
# Stored ids hash these keys, in this order, whatever their values. Never change this list.
_ALWAYS_HASHED = (
    *("vocab", "layers", "width", "heads", "context", "hidden", "kv_heads", "head_size"),
    *("rotary", "rope_base", "norm", "epsilon", "two_pass_variance", "activation"),
    *("gated", "parallel", "tied", "biases"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and options of a decoder.

    The string in each annotation is the field's key in `identity`. A field may be renamed or
    moved, but its key stays. A new field needs a new key, and a default that builds the same
    decoder as before; that default then stays too.
    """

    vocab: Annotated[int, "vocab"]
    layers: Annotated[int, "layers"]
    width: Annotated[int, "width"]
    heads: Annotated[int, "heads"]
    context: Annotated[int, "context"]
    hidden: Annotated[int, "hidden"]  # the MLP's width
    kv_heads: Annotated[int | None, "kv_heads"] = None
    head_size: Annotated[int | None, "head_size"] = None
    rotary: Annotated[float, "rotary"] = 1.0  # RoPE's share of a head. 0 for learned positions.
    rope_base: Annotated[float, "rope_base"] = 10000.0
    norm: Annotated[str, "norm"] = "layer"  # or "rms", or Gemma's "offset_rms"
    epsilon: Annotated[float, "epsilon"] = 1e-6
    two_pass_variance: Annotated[bool, "two_pass_variance"] = False
    activation: Annotated[str, "activation"] = "gelu_tanh"
    gated: Annotated[bool, "gated"] = False
    parallel: Annotated[bool, "parallel"] = False  # attention and the MLP read the same input
    tied: Annotated[bool, "tied"] = False  # the head is the embedding table
    biases: Annotated[frozenset[str], "biases"] = frozenset()  # of "norm", "qkv", "out" and "mlp"
    windows: Annotated[tuple[int | None, ...], "windows"] = ()  # each block's, if any has one
    ropes: Annotated[tuple[Rope, ...], "ropes"] = ()  # each block's, in place of `rope_base`
    qk_norm: Annotated[str | None, "qk_norm"] = None  # over each "head", or over "all" of them
    pre_norm: Annotated[bool, "pre_norm"] = True  # before attention and before the MLP
    post_norm: Annotated[bool, "post_norm"] = False  # after them, before the residual sum
    embed_scale: Annotated[float, "embed_scale"] = 1.0
    score_scale: Annotated[float | None, "score_scale"] = None  # in place of 1 / √head_size
    score_cap: Annotated[float | None, "score_cap"] = None
    logit_cap: Annotated[float | None, "logit_cap"] = None
    init_std: Annotated[float, "init_std"] = INIT_STD

    def locality(self, block: int) -> Locality:
        window = self.windows[block] if self.windows else None
        return Locality(window, self.ropes[block] if self.ropes else None)

    def identity(self) -> dict[str, object]:
        """What the ids of fine-tunes and evaluations hash, less new fields at their defaults."""
        found = {}
        for field in dataclasses.fields(self):
            _, key = get_args(field.type)
            value = getattr(self, field.name)
            if key in _ALWAYS_HASHED or value != field.default:
                if isinstance(value, tuple):  # as lists, so that no class's name is hashed
                    value = json.loads(json.dumps(value))
                found[key] = sorted(value) if isinstance(value, frozenset) else value
        added = sorted(found.keys() - set(_ALWAYS_HASHED))
        return {key: found[key] for key in (*_ALWAYS_HASHED, *added)}


@functools.cache
def _activation(name: str) -> Callable[..., jax.Array]:
    def plain(x: jax.Array, *gated: jax.Array) -> jax.Array:
        return functools.reduce(jnp.multiply, gated, ACTIVATIONS[name](x))

    return lambda *inputs, precision: ops.apply_rounded(plain, inputs, precision, None)


def new_norm(config: DecoderConfig, rngs: nnx.Rngs, size: int | None = None) -> LayerNorm | RMSNorm:
    size = size or config.width
    if config.norm == "rms":
        return RMSNorm(size, epsilon=config.epsilon, rngs=rngs)
    if config.norm == "offset_rms":
        zeros = nnx.initializers.zeros
        return OffsetRMSNorm(size, epsilon=config.epsilon, scale_init=zeros, rngs=rngs)
    return LayerNorm(
        size,
        epsilon=config.epsilon,
        use_bias="norm" in config.biases,
        use_fast_variance=not config.two_pass_variance,
        rngs=rngs,
    )


def widened(state: T) -> T:
    """With float32 in place of the floats of 16 bits that a checkpoint may store."""

    def widen(x: Any) -> Any:
        return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x

    return jax.tree.map(widen, state)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, out_std: float, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, use_bias="mlp" in config.biases, rngs=rngs)
        self.norm = new_norm(config, rngs) if config.pre_norm else None
        init = normal(config.init_std)
        widening = functools.partial(linear, config.width, config.hidden, kernel_init=init)
        self.gate = widening() if config.gated else None
        self.up = widening()
        self._activation = config.activation.partition("_")[0]  # the layer's name, such as `gelu`
        setattr(self, self._activation, Op(_activation(config.activation)))
        self.down = linear(config.hidden, config.width, kernel_init=normal(out_std))
        self.post_norm = new_norm(config, rngs) if config.post_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.norm is None else self.norm(x)
        inputs = (self.up(x),) if self.gate is None else (self.gate(x), self.up(x))
        y = self.down(getattr(self, self._activation)(*saved_for_backward(inputs)))
        return y if self.post_norm is None else self.post_norm(saved_for_backward(y))


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs, number: int) -> None:
        self.locality = nnx.static(config.locality(number))
        # This keeps the residual stream's size at any depth.
        out_std = config.init_std / math.sqrt(2 * config.layers)
        self.parallel = config.parallel
        self.attn = Attention(
            config.width,
            config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            rotary=config.rotary,
            rope_base=config.rope_base,
            norm=new_norm(config, rngs) if config.pre_norm else None,
            pre_norm=config.pre_norm,
            qk_norm=functools.partial(new_norm, config, rngs) if config.qk_norm else None,
            qk_norm_per_head=config.qk_norm != "all",
            scale=config.score_scale,
            softcap=config.score_cap,
            use_bias="qkv" in config.biases,
            use_out_bias="out" in config.biases,
            kernel_init=normal(config.init_std),
            out_kernel_init=normal(out_std),
            rngs=rngs,
        )
        self.attn.post_norm = new_norm(config, rngs) if config.post_norm else None
        self.mlp = MLP(config, out_std, rngs)
        for layer in (self.attn.out, self.mlp.down):
            layer._roles |= {"residual"}

    def __call__(
        self,
        x: jax.Array,
        time: int,
        positions: Positions | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        positions = positions or self.locality.positions(time, self.attn.rotary_size // 2)
        y = self.attn.attend_rows(x, time, positions, cache)
        y = y if self.attn.post_norm is None else self.attn.post_norm(saved_for_backward(y))
        attended = saved_for_backward(self.attn.out.add_residual(x, y))
        return self.mlp.down.add_residual(attended, self.mlp(x if self.parallel else attended))


class Decoder(nnx.Module):
    """Maps tokens [batch, time] to logits [batch, time, vocab]. Inside, rows are batch · time."""

    _embed_type: type[Embed] = Embed

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        init = normal(config.init_std)
        table = functools.partial(
            self._embed_type, features=config.width, embedding_init=init, rngs=rngs
        )
        self.decoder_config = config
        self.embed = table(config.vocab)
        self.positions = None if config.rotary else table(config.context)
        self.blocks = self._new_blocks(rngs)
        self.norm = new_norm(config, rngs)
        linear = functools.partial(Linear, use_bias=False, kernel_init=init, rngs=rngs)
        if config.tied:
            self.head: Callable[..., jax.Array] = Product(
                "ti,oi->to", name="head", weight=("embed.embedding", 1)
            )
        else:
            self.head = linear(config.width, config.vocab)
        self.softcap = None if config.logit_cap is None else Op(soft_cap(config.logit_cap))

    def _new_blocks(self, rngs: nnx.Rngs) -> Any:
        config = self.decoder_config
        return nnx.List([Block(config, rngs, number) for number in range(config.layers)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.through_blocks(self.first_rows(tokens), tokens.shape[-1])
        return self.logits(x).reshape(*tokens.shape, self.decoder_config.vocab)

    def untie(self, embedding: jax.Array) -> None:
        """The head keeps the table that it has, and look-ups get this one."""
        kernel, config = self.embed.embedding[...].T, self.decoder_config
        self.head = nnx.eval_shape(lambda: Linear(*kernel.shape, use_bias=False, rngs=nnx.Rngs(0)))
        self.head.kernel, self.embed.embedding = nnx.Param(kernel), nnx.Param(embedding)
        self.decoder_config = dataclasses.replace(config, tied=False)

    def through_blocks(self, x: jax.Array, time: int) -> jax.Array:
        for block in self.blocks:
            x = block(x, time)
        return x

    def first_rows(self, tokens: jax.Array, start: jax.Array | None = None) -> jax.Array:
        """`start` is the first token's position, if others came before it."""
        if tokens.ndim < 1 or not 1 <= tokens.shape[-1] <= self.decoder_config.context:
            raise GfjaxError(
                "expected tokens [batch, time] with time from 1 to the context, "
                f"{self.decoder_config.context}; got shape {tokens.shape}"
            )
        x = self.embed(tokens.reshape(-1))
        if self.decoder_config.embed_scale != 1:
            x = self.embed.round_residual(x * self.decoder_config.embed_scale, stream=2)
        if self.positions is None:
            return x
        places = jnp.arange(tokens.size) % tokens.shape[-1]
        places = places if start is None else start + places
        return self.positions.add_residual(x, self.positions(places))

    def logits(self, x: jax.Array) -> jax.Array:
        tied = (self.embed.embedding[...],) if self.decoder_config.tied else ()
        logits = self.head(self.norm(x), *tied)
        return logits if self.softcap is None else self.softcap(logits)


class Transformer(Decoder):
    """Maps tokens [batch, time] to logits [batch, time, vocab].

    Its layers are `embed`, `blocks.N.attn.{norm,qkv,rope,scores,softmax,mix,out}`,
    `blocks.N.mlp.{norm,up,gelu,down}`, `norm` and `head`. It has no biases and no tied head.

    Args:
        vocab: The number of distinct tokens.
        layers: The number of blocks.
        width: The size of the residual stream. The MLP is four times as wide.
        heads: Attention heads. They must divide the width into even parts.
        context: The longest sequence.
        rngs: The random streams that initialise the parameters.
        init_std: The standard deviation of the initial weights.

    References:
        Vaswani et al., "Attention Is All You Need", 2017, arXiv:1706.03762.

    >>> model = gf.models.Transformer(vocab=65, layers=2, width=16, heads=2, context=8,
    ...                               rngs=nnx.Rngs(0))
    >>> model(jnp.zeros((3, 8), int)).shape
    (3, 8, 65)
    """

    def __init__(
        self,
        *,
        vocab: int,
        layers: int,
        width: int,
        heads: int,
        context: int,
        rngs: nnx.Rngs,
        init_std: float = INIT_STD,
    ) -> None:
        sizes = {"vocab": vocab, "layers": layers, "width": width, "context": context}
        for name, size in sizes.items():
            if size < 1:
                raise GfjaxError(f"{name} must be at least 1; got {size}")
        if not 0 < init_std < math.inf:
            raise GfjaxError(f"init_std must be a positive number, such as 0.02; got {init_std}")
        config = DecoderConfig(**sizes, heads=heads, hidden=4 * width, init_std=init_std)  # type: ignore[arg-type]
        super().__init__(config, rngs)


@functools.lru_cache(maxsize=32)
def decoder_evidence(
    config: DecoderConfig, shape: tuple[int, ...], kind: type[Decoder] = Decoder
) -> Evidence:
    """For inputs of this shape. Blocks have the same layers, so only one is traced."""
    found = []

    def trace(tokens: jax.Array) -> None:
        shallow = kind(dataclasses.replace(config, layers=1), nnx.Rngs(0))
        found.append(program_of(operator.call, (shallow, tokens), {}).evidence)

    jax.eval_shape(trace, jax.ShapeDtypeStruct(shape, jnp.int32))

    def in_block(block: int, path: str) -> str:
        return path.replace("blocks.0.", f"blocks.{block}.")

    blocks, (first,) = range(config.layers), found
    works = {
        in_block(i, p): row for i in blocks for p, row in first.workload.items() if p != "head"
    }
    uses = {
        in_block(i, path): use and use._replace(layers=[in_block(i, use.layers[0])])
        for i in blocks
        for path, use in first.uses.items()
    }
    roles = {in_block(i, path): own for i in blocks for path, own in first.roles.items()}
    works["head"] = first.workload["head"]
    factors = {in_block(i, path): x for i in blocks for path, x in first.factors.items()}
    return Evidence(roles, works, uses, lookups=first.lookups, factors=factors)


def plan_evidence(model: Decoder, context: int) -> Evidence:
    """For one window. It is cut short where even its mask might not fit in memory."""
    return decoder_evidence(model.decoder_config, (1, min(context, 4096)))
