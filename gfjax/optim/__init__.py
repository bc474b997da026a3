"""Optax transforms: parameters and optimizer state stored in a format, and loss scaling."""

from gfjax.optim.loss_scale import LossScaleState, loss_scaling
from gfjax.optim.stored import StoredState, round_params, simulate

__all__ = ["LossScaleState", "StoredState", "loss_scaling", "round_params", "simulate"]
