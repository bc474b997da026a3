"""Flax NNX layers that compute under a policy."""

from gfjax.nn.attention import Attention
from gfjax.nn.base import PrecisionState
from gfjax.nn.delayed import AmaxHistory, value_and_grad
from gfjax.nn.layers import BatchNorm, Embed, LayerNorm, Linear, RMSNorm
from gfjax.nn.set_policy import set_policy

__all__ = [
    "AmaxHistory",
    "Attention",
    "BatchNorm",
    "Embed",
    "LayerNorm",
    "Linear",
    "PrecisionState",
    "RMSNorm",
    "set_policy",
    "value_and_grad",
]
