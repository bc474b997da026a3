"""`Design`: all that sets one decoder apart from another."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    vocab: int
    layers: int
    width: int
    heads: int
    context: int
    hidden: int  # the MLP's width
    kv_heads: int | None = None
    head_size: int | None = None
    rotary: float = 1.0  # the share of each head that RoPE turns. With 0, positions are learned.
    rope_base: float = 10000.0
    norm: str = "layer"  # or "rms"
    epsilon: float = 1e-6
    two_pass_variance: bool = False
    activation: str = "gelu_tanh"
    gated: bool = False
    parallel: bool = False  # attention and the MLP read the same input
    tied: bool = False  # the head is the embedding table
    biases: frozenset[str] = frozenset()  # among "norm", "qkv", "out" and "mlp"
