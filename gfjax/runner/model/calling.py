"""How a model is called: with its inputs, and its mode and random streams if it asks for them."""

import inspect
import warnings
from typing import Any

import jax
from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.policy.paths import dotted

ARGUMENTS = "gfjax_call"  # the attribute of a model that holds them
# The usual names of a mode, with the value that means evaluation.
_MODES = {"train": False, "training": False, "is_training": False}
_MODES |= {"deterministic": True, "use_running_average": True}


class _Arguments(nnx.Module):
    """It is part of the model, so that `eval()` sets its mode and checkpoints hold its streams."""

    def __init__(self, modes: tuple[str, ...], rngs: nnx.Rngs | None) -> None:
        self.modes, self.rngs, self.deterministic = modes, rngs, False

    def __call__(self) -> dict[str, object]:
        modes = {name: _MODES[name] == self.deterministic for name in self.modes}
        return modes | ({} if self.rngs is None else {"rngs": self.rngs})


def add_arguments(model: Any, rngs: nnx.Rngs | None) -> None:
    """For those that its `__call__` names."""
    if not callable(model):
        raise GfjaxError(f"model.factory: {type(model).__name__} has no __call__; give it one")
    if isinstance(model, nnx.bridge.ToNNX):  # it has streams of its own, and takes no attribute
        return
    signature = inspect.signature(model.__call__)
    named = [name for name in (*_MODES, "rngs") if name in signature.parameters]
    try:
        signature.bind(None, **dict.fromkeys(named))
    except TypeError as error:
        raise GfjaxError(
            f"model.factory: {type(model).__name__}.__call__: {error}. It gets a batch of inputs, "
            f"and whichever it names of rngs, {', '.join(_MODES)}"
        ) from None
    if not (wanted := tuple(name for name in named if name in _MODES)):
        _warn_of_fixed_modes(model)
    streams = rngs.fork() if rngs is not None and "rngs" in named else None
    if wanted or streams is not None:
        setattr(model, ARGUMENTS, _Arguments(wanted, streams))


def takes_streams(model: Any) -> bool:
    """`nnx.Sequential` names `rngs` only to pass them on."""
    if type(model) is nnx.Sequential:
        return any(map(takes_streams, model.layers))
    return callable(model) and "rngs" in inspect.signature(model).parameters


def refuse_linen_mode(model: nnx.Module) -> None:
    if not isinstance(model, nnx.bridge.ToNNX):
        return
    if modes := inspect.signature(model.to_nnx__module.__call__).parameters.keys() & _MODES:
        raise GfjaxError(
            f"model.factory: the Linen model takes `{min(modes)}`; put ToNNX inside an NNX "
            "module whose __call__ names that and passes it on"
        )


def _warn_of_fixed_modes(model: nnx.Module) -> None:
    for path, module in nnx.iter_modules(model):
        inner = getattr(module, "to_nnx__module", module)
        parameters = inspect.signature(inner.__call__).parameters if callable(inner) else {}
        if fixed := [n for n in _MODES if n in parameters and type(parameters[n].default) is bool]:
            warnings.warn(
                f"{dotted(path)} takes `{fixed[0]}`, and the model's __call__ takes no mode, so it "
                "may train and be validated alike. Name that argument there, and pass it on",
                stacklevel=1,
            )
            return


def remove_arguments(model: nnx.Module) -> None:
    if hasattr(model, ARGUMENTS):
        delattr(model, ARGUMENTS)


def call(model: Any, inputs: jax.Array) -> Any:
    return model(inputs, **getattr(model, ARGUMENTS, dict)())
