"""`Task`: what a model is trained to do. The step, validation, probes and telemetry all ask it.

A regression is trained on standardised targets, and its results get the targets' own units back.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from gfjax.analysis.probes import kl_divergence
from gfjax.data.dataset import Example, Moments, batched
from gfjax.errors import GfjaxError, located
from gfjax.runner.model.functions import UserFunction, load_function
from gfjax.transform.jaxprs import equations

_UNLIKELY = 211  # a batch size that no other axis is likely to share


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    name: str  # as in the config
    losses: Callable[[jax.Array, jax.Array], jax.Array]  # of outputs and targets, one by one
    has_logits: bool = False
    own: UserFunction | None = None

    def examples(self, batch: Any) -> tuple[jax.Array, ...]:
        """A batch's inputs and targets, and for conversations each token's weight."""
        return tuple(batch) if isinstance(batch, tuple | list) else (batch[:, :-1], batch[:, 1:])

    @property
    def counts(self) -> str:
        """What an energy is given for."""
        return "token" if self is LANGUAGE else "example"

    def distances(self, reference: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """From float32's outputs: a KL, or else the squared differences."""
        if self.has_logits:
            return kl_divergence(reference, outputs)
        with np.errstate(all="ignore"):
            return np.square(outputs.astype(np.float64) - reference.astype(np.float64))

    def check_outputs(self, outputs: Any, example: Example) -> None:
        """What a model gives for a batch of two. Broadcasting would hide most mistakes."""
        shapes = list(map(jnp.shape, jax.tree.leaves(outputs)))
        shape = shapes[0] if hasattr(outputs, "shape") else ()
        inputs, targets = (2, *example.inputs.shape), (2, *example.targets.shape)
        if self is LANGUAGE:
            fits = shapes == [(*inputs, example.outputs)]
            wanted = "tokens [batch, time] to logits [batch, time, vocab]"
        elif self is CLASSIFY:
            fits, wanted = len(shape) == 2 and shape[0] == 2, "examples to logits [batch, classes]"
        elif self is REGRESS:
            fits = shape in (targets, (2, example.outputs)) or (shape, example.outputs) == ((2,), 1)
            wanted = f"examples to the targets' shape, {targets}"
        else:
            fits, wanted = shape[:1] == (2,), "examples to one array [batch, ...]"
        if not fits:
            vocab = f" and a vocab of {example.outputs}" if self is LANGUAGE else ""
            raise GfjaxError(
                f"model.factory: the model must map {wanted}; for {inputs}{vocab} it gave {shapes}"
            )
        if self.own:
            with located("task"):
                _check_loss(self.own, jax.ShapeDtypeStruct(shape[1:], outputs.dtype), example)


def _cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """With no gather, whose gradient would be a scatter: a GPU adds those in any order."""
    is_target = targets[..., None] == lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)


def _class_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _cross_entropy(logits.astype(jnp.float32), labels)


def _squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return _by_example(jnp.square(outputs.astype(jnp.float32).reshape(targets.shape) - targets))


def _own_loss(own: UserFunction, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    with own.importing():
        return _by_example(own.call(outputs, targets).astype(jnp.float32))


def _by_example(losses: jax.Array) -> jax.Array:
    return losses.reshape(len(losses), -1).mean(1)


LANGUAGE = Task("language", _cross_entropy, has_logits=True)
CLASSIFY = Task("classify", _class_loss, has_logits=True)
REGRESS = Task("regress", _squared_error)
TASKS = {task.name: task for task in (LANGUAGE, CLASSIFY, REGRESS)}


def task_of(name: str) -> Task:
    if name in TASKS:
        return TASKS[name]
    with located("task"):
        own = load_function(name)
    return Task(name, functools.partial(_own_loss, own), own=own)


def _check_loss(own: UserFunction, outputs: jax.ShapeDtypeStruct, example: Example) -> None:
    """`outputs` are one example's."""
    given = batched(outputs, _UNLIKELY), batched(example.targets, _UNLIKELY)
    shown = f"outputs {_described(given[0])} and targets {_described(given[1])}"
    try:
        with own.importing():
            jaxpr, result = jax.make_jaxpr(lambda *pair: own.call(*pair), return_shape=True)(*given)
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        raise GfjaxError(
            f"{own.name} cannot take {shown} ({cause}). Write it in jax.numpy, as a function of "
            "those two; model.outputs sets the number of outputs"
        ) from error
    is_float = hasattr(result, "dtype") and jnp.issubdtype(result.dtype, jnp.floating)
    if not is_float or result.shape[:1] != (_UNLIKELY,):
        raise GfjaxError(
            f"{own.name} must return each example's loss, as floats [batch], and not their mean; "
            f"it gave {jax.tree.map(_described, result)}"
        )
    is_column = {outputs.shape, example.targets.shape} == {(), (1,)}
    every = (inner for eqn in jaxpr.eqns for inner in equations(eqn))
    shapes = (getattr(x.aval, "shape", ()) for eqn in every for x in eqn.outvars)
    if is_column and (_UNLIKELY, _UNLIKELY) in shapes:
        raise GfjaxError(
            f"{own.name} broadcasts {shown} to [batch, batch], and so compares each example with "
            "all the others; give the two one shape, as with .ravel()"
        )
    is_label = example.targets.size == 1 and example.targets.dtype.kind == "i"
    if is_label and outputs.size > 1 and result.shape == given[0].shape:
        raise GfjaxError(
            f"{own.name} compares each label with every output, for {shown}. For one output, set "
            "model.outputs to 1, or save y as floats; else return one loss for each example"
        )


def _described(x: jax.ShapeDtypeStruct) -> str:
    return f"{x.dtype}{list(x.shape)}".replace(str(_UNLIKELY), "batch")


def weighted_by_variance(
    losses: jax.Array, outputs: jax.Array, targets: jax.Array, moments: Moments
) -> jax.Array:
    """In the value, each target counts by its variance. In the gradient, all count alike."""
    variances = np.square([moments.std])
    weights = (variances / variances.mean()).astype(np.float32)
    errors = outputs.astype(jnp.float32).reshape(len(losses), -1) - targets.reshape(len(losses), -1)
    weighted = (jnp.square(errors) * weights).mean(1)
    return lax.stop_gradient(weighted) + (losses - lax.stop_gradient(losses))


def predict_in_own_units(model: nnx.Module, moments: Moments) -> None:
    """By a subclass, since a wrapper would rename the layers that policies refer to."""
    model.__class__ = _in_own_units(type(model), moments)


@functools.lru_cache(32)
def _in_own_units(kind: Any, moments: Moments) -> Any:
    mean, std = np.array(moments, np.float32)

    @functools.wraps(kind.__call__)
    def predict(self: nnx.Module, *args: object, **kwargs: object) -> jax.Array:
        outputs = kind.__call__(self, *args, **kwargs)
        rows = outputs.astype(jnp.float32).reshape(-1, len(mean))
        return (rows * std[None] + mean[None]).reshape(outputs.shape)

    return type(kind)(kind.__name__, (kind,), {"__call__": predict, "__module__": kind.__module__})
