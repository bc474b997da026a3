"""What makes a module a layer that policies can name."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from gfjax.linalg import contract
from gfjax.nn.delayed import AmaxHistory, Sinks, with_history
from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.rounding.primitives import round_both
from gfjax.transform.model import Matrices, ObservedProduct

SAVED_FOR_BACKWARD = "costly"
_CLOCK = itertools.count()
T = TypeVar("T")


def saved_for_backward(values: T) -> T:
    """Marks a matmul's results, which a scan over blocks keeps for the backward pass."""
    return checkpoint_name(values, SAVED_FOR_BACKWARD)


class PrecisionState(nnx.Variable):
    """The variable type that holds a layer's precision, as integers. `set_policy` writes it.

    It takes the arguments of `nnx.Variable`, but there is no need to build one. Use the type as a
    filter, to keep precisions apart from parameters:

    >>> layer = gf.nn.Linear(2, 2, rngs=nnx.Rngs(0))
    >>> gf.nn.set_policy(layer, "gf16")
    >>> graph, params, precisions = nnx.split(layer, nnx.Param, gf.nn.PrecisionState)
    >>> list(params), list(precisions)
    (['bias', 'kernel'], ['rounding'])
    """


@dataclasses.dataclass(frozen=True)
class CreationOrder:
    """When a layer was built, which gives layers their order: NNX sorts attributes by name.

    All instances compare equal, so that two models of one shape share their compiled code.
    """

    tick: int = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Multiply:
    """A layer's matmul, as a function of the rounders and the operands."""

    subscripts: str
    summed_axis: int | None  # of its weight, if it has one

    def own(self, rounders: Rounders) -> Rounders:
        return rounders.without_weights() if self.summed_axis is None else rounders

    def __call__(self, rounders: Rounders, /, *operands: jax.Array) -> jax.Array:
        x, y = operands
        return contract(self.subscripts, x, y, self.own(rounders))

    def matrices(self, *operands: jax.Array) -> Matrices | None:
        x, y = operands
        if self.summed_axis is None:
            return None
        return Matrices(x.reshape(1, -1, x.shape[-1]), y.swapaxes(0, self.summed_axis)[None])


class Layer(nnx.Module):
    """A module with a precision of its own. Until it gets one, it rounds nothing."""

    # Whether to round the result inside the loop that computes it. Between transposes that is slow.
    _fuse_rounding = True
    _right_role: str | None = None  # the role of its matmul's right operand, if it has a matmul
    _weight: tuple[str, int] | None = None  # that operand's parameter, and its summed axis
    _cached = ""  # the role in which a KV cache stores that operand
    _roles = frozenset({"outputs"})  # those that it has a use for, apart from a matmul's

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._created = CreationOrder(next(_CLOCK))
        self.rounding: PrecisionState | None = nnx.data(None)
        self.history: AmaxHistory | None = nnx.data(None)
        self.sinks: Sinks | None = nnx.data(None)
        self._observer: Callable[[ObservedProduct], jax.Array] | None = None

    @property
    def rounders(self) -> Rounders | None:
        return None if self.rounding is None else self.rounding.get_value()

    def contract(self, subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        """This layer's matmul, under a policy. Its result is not rounded."""
        assert self.rounders is not None
        multiply = _Multiply(subscripts, self._weight[1] if self._weight else None)
        rounders = multiply.own(self.rounders)
        if self.history is not None:
            rounders = with_history(rounders, self.history.get_value(), self.sinks, x, y)
        result = contract(subscripts, x, y, rounders)
        if self._observer is None:
            return result
        batch, rows = math.prod(y.shape[:-2]), math.prod(result.shape[y.ndim - 2 : -1])
        roles = "activations", self._right_role, self._cached
        work = Work._make((batch, rows, np.shape(x)[-1], result.shape[-1], *roles))
        features = ((result.ndim - 1,),)
        return self._observer(ObservedProduct(result, (x, y), multiply, features, work))

    def round_output(self, y: jax.Array, stream: int = 0) -> jax.Array:
        """Applies the `outputs` role. A layer's second result takes stream 2."""
        if self.rounders is None or self.rounders.outputs is None:
            return y
        return round_both(y, self.rounders.outputs.fork(stream), fused=self._fuse_rounding)

    def add_residual(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """x + y, where y is this layer's result."""
        return self.round_residual(x + y, stream=2)

    def round_residual(self, x: jax.Array, stream: int = 0) -> jax.Array:
        """Applies the `residual` role, or else `outputs`."""
        if self.rounders is None or self.rounders.residual is None:
            return self.round_output(x, stream)
        return round_both(x, self.rounders.residual.fork(stream), fused=self._fuse_rounding)
