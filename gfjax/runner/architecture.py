"""A model's structure apart from its weights, so that compiled code can be shared between runs."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from gfjax.models import Transformer
from gfjax.nn.delayed import AmaxHistory, History
from gfjax.nn.set_policy import empty_histories, install, layers_of, workload_of
from gfjax.policy import Plan, Policy, Rounders
from gfjax.policy.cost import Workload
from gfjax.policy.paths import dotted
from gfjax.runner.settings import Model

Params = dict[str, jax.Array]  # by dotted path


class Weights(NamedTuple):
    """All that a model holds."""

    params: Params
    histories: dict[str, History]  # for delayed scaling, by layer


class Architecture:
    """Compared by identity: `of` returns one object for each shape."""

    def __init__(self, settings: Model, vocab: int) -> None:
        self._build = functools.partial(Transformer, vocab=vocab, **settings.model_dump())
        self._context = settings.context
        self._abstract = nnx.eval_shape(lambda: self._build(rngs=nnx.Rngs(0)))
        self._graph, self._state = nnx.split(self._abstract)
        self.shapes = self.weights_of(self._abstract)
        self.workload = functools.cache(self._workload)

    @staticmethod
    @functools.cache
    def of(settings: Model, vocab: int) -> "Architecture":
        return Architecture(settings, vocab)

    def plan(self, policy: Policy) -> Plan:
        return Plan.of(policy, list(layers_of(self._abstract)))

    def empty_histories(self, plan: Plan) -> dict[str, History]:
        return empty_histories(layers_of(self._abstract), plan)

    def _workload(self, batch: int) -> Workload:
        return workload_of(self._abstract, jax.ShapeDtypeStruct((batch, self._context), jnp.int32))

    def initial_weights(self, seed: int) -> Weights:
        return self.weights_of(self._build(rngs=nnx.Rngs(seed)))

    def model(
        self, weights: Weights, rounders: Mapping[str, Rounders] | None, *, training: bool
    ) -> Any:
        """The model with these weights. Without rounders, it has no rounding in its program."""
        state = nnx.map_state(lambda path, v: v.replace(weights.params[dotted(path)]), self._state)
        model = nnx.merge(self._graph, state, copy=True)
        if rounders is not None:
            install(layers_of(model), rounders, weights.histories)
        return model

    def logits(self, model: Any, rounders: Any, tokens: jax.Array) -> jax.Array:
        return model(tokens)

    def weights_of(self, model: Any) -> Weights:
        histories = self.by_path(nnx.state(model, AmaxHistory))
        by_layer = {path.removesuffix("history").rstrip("."): h for path, h in histories.items()}
        return Weights(self.by_path(nnx.state(model, nnx.Param)), by_layer)

    @staticmethod
    def by_path(state: nnx.State) -> dict[str, Any]:
        return {dotted(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}
