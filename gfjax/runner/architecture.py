"""A model's structure apart from its weights, so that compiled code can be shared between runs."""

import functools
from collections.abc import Mapping

import jax
from flax import nnx

from gfjax.models import Transformer
from gfjax.nn.set_policy import dotted, install, layers_of
from gfjax.policy import Rounders
from gfjax.runner.settings import Model

Params = dict[str, jax.Array]  # by dotted path


class Architecture:
    """Compared by identity: `of` returns one object for each shape."""

    def __init__(self, settings: Model, vocab: int) -> None:
        self._build = functools.partial(Transformer, vocab=vocab, **settings.model_dump())
        model = nnx.eval_shape(lambda: self._build(rngs=nnx.Rngs(0)))
        self._graph, state = nnx.split(model)
        self._paths = [path for path, _ in nnx.to_flat_state(state)]
        self.shapes = _by_path(state)
        self.layers = list(layers_of(model))
        self.multiply_adds = model.multiply_adds()

    @staticmethod
    @functools.cache
    def of(settings: Model, vocab: int) -> "Architecture":
        return Architecture(settings, vocab)

    def initial_params(self, seed: int) -> Params:
        return _by_path(nnx.state(self._build(rngs=nnx.Rngs(seed))))

    def model(self, params: Params, rounders: Mapping[str, Rounders] | None) -> Transformer:
        """The model with these weights. Without rounders, it has no rounding in its program."""
        state = nnx.from_flat_state({path: nnx.Param(params[dotted(path)]) for path in self._paths})
        model = nnx.merge(self._graph, state)
        if rounders is not None:
            install(layers_of(model), rounders)
        return model


def _by_path(state: nnx.State) -> Params:
    return {dotted(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}
