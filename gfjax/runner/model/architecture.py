"""A model's structure apart from its weights, so that compiled code can be shared between runs."""

import contextlib
import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr

from gfjax.data.dataset import Example, batched
from gfjax.errors import GfjaxError
from gfjax.files import fingerprint
from gfjax.models.decoder import Decoder, decoder_evidence, plan_evidence
from gfjax.models.stacked import StackedDecoder
from gfjax.models.vision import StackedVisionTransformer, VisionTransformer
from gfjax.nn import PrecisionState
from gfjax.nn.delayed import AmaxHistory, History
from gfjax.nn.program import LayerProgram, program_of
from gfjax.nn.set_policy import empty_histories, install, layers_of
from gfjax.policy import Plan, Policy, Precision, Rounders
from gfjax.policy.cost import Workload
from gfjax.policy.evidence import TRAINING, Evidence
from gfjax.policy.paths import dotted
from gfjax.runner.model.calling import call, remove_arguments
from gfjax.runner.model.regression import predict_in_own_units, weighted_by_variance
from gfjax.runner.model.sources import Source
from gfjax.runner.model.stacking import Stacking
from gfjax.runner.model.task import LANGUAGE, Task
from gfjax.transform.hashing import calls_python, is_key, program_hash
from gfjax.transform.jaxprs import widen
from gfjax.transform.simulation import Program

T = TypeVar("T")
Params = dict[str, jax.Array]  # by dotted path
Split = tuple[nnx.GraphDef[nnx.Module], nnx.State]


class Weights(NamedTuple):
    """All that a model holds."""

    params: Params
    rest: Params  # such as running statistics, and dropout's random streams
    histories: dict[str, History]  # for delayed scaling, by layer
    formats: Params  # those that are learned, as in `training/formats.py`


class Architecture:
    """Equal ones compute the same on each of their `batches`, and share compiled code.

    A model gets its policy through its `gf.nn` layers if they hold all its matmuls, and else
    through `simulate`. `shapes` and plans name each block, and `model` takes what is stacked.
    """

    def __init__(
        self, source: Source, task: Task, example: Example, batches: tuple[int, ...]
    ) -> None:
        self.source, self.task, self.example, self.batches = source, task, example, batches
        checkpoint = source.checkpoint
        self._abstract: Any = (
            checkpoint.abstract if checkpoint else nnx.eval_shape(lambda: source.build(example, 0))
        )
        self._is_ours = not source.is_factory
        if not self._is_ours:
            _refuse_bare_arrays(self._abstract)
            install(layers_of(self._abstract), None, {})  # only the arms say how it computes
        self._split = self._compiled_split = graph, state = nnx.split(self._abstract)
        self.shapes = jax.eval_shape(lambda state: self.weights_of(nnx.merge(graph, state)), state)
        decoder_config = getattr(self._abstract, "decoder_config", None) if self._is_ours else None
        self.stacking = Stacking(decoder_config.layers if decoder_config else 0)
        if decoder_config:
            kind = StackedDecoder if task is LANGUAGE else StackedVisionTransformer
            stacked = nnx.eval_shape(lambda: kind(decoder_config, nnx.Rngs(0)))
            self._compiled_split = nnx.split(stacked)
        self._program = functools.cache(self._trace)
        self.computation = functools.cache(self._computation)
        self._on_layers = self._is_ours or isinstance(self._program(2), LayerProgram)

    @staticmethod
    @functools.lru_cache(32)
    def of(
        source: Source, task: Task, example: Example, batches: tuple[int, ...] = ()
    ) -> "Architecture":
        return Architecture(source, task, example, batches)

    @functools.cached_property
    def _key(self) -> object:
        if self.is_traced and not self.batches:
            return self.source, self.task, self.example
        task = None if self.task.own else self.task
        return (
            task,
            self.example if self._is_ours else (self.example.targets, self.example.target_moments),
            tuple(map(self.computation, self.batches)) or self.source.identity,
        )

    @property
    def is_traced(self) -> bool:
        """Whether it has code of the user's, which counts by the hash of its jaxprs."""
        return not self._is_ours or self.task.own is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _importing(self) -> contextlib.AbstractContextManager[None]:
        return self.source.factory.importing() if self.source.factory else contextlib.nullcontext()

    def _abstractly(self, function: Callable[..., T], batch: int) -> T:
        """Of the model and a batch of inputs, with no values."""
        found = []

        def trace(weights: Weights, inputs: jax.Array) -> None:
            found.append(function(self.model(weights, training=True), inputs))

        inputs = batched(self.example.inputs, batch)
        try:
            with self._importing():
                jax.eval_shape(trace, self.shapes, inputs)
        except (TypeError, ValueError) as error:
            if self.task is LANGUAGE or isinstance(error, GfjaxError):
                raise
            cause = str(error).partition("\n")[0]
            raise GfjaxError(
                f"model.factory: the model fails on a batch {inputs.dtype}{list(inputs.shape)} "
                f"({type(error).__name__}: {cause}). Examples keep the shape that they have in x; "
                "reshape that, or call the model on such a batch to see where"
            ) from error
        return found[0]

    def _trace(self, batch: int) -> LayerProgram | Program:
        return self._abstractly(lambda *args: program_of(call, args, {}), batch)

    def identity(self, batch: int) -> str:
        """For a run's id. A factory's comes from what it computes, and how it is initialised."""
        if self._is_ours:
            return self.computation(batch) if self.is_traced else self.source.identity
        return fingerprint([self.computation(batch), self._initialisation[0]])

    def _computation(self, batch: int) -> str:
        model = self.source.identity if self._is_ours else self._passes_hash(batch)
        return fingerprint([model, self._loss_hash(batch)]) if self.task.own else model

    def _loss_hash(self, batch: int) -> object:
        def passes(outputs: jax.Array, targets: jax.Array) -> object:
            losses, backward = jax.vjp(lambda x: self.task.losses(x, targets), outputs)
            return self.task.losses(outputs, targets), backward(losses)

        given = self.outputs(batch), batched(self.example.targets, batch)
        jaxpr, own = jax.make_jaxpr(passes)(*given), self.task.own
        return [program_hash(jaxpr), own and calls_python(jaxpr) and own.sources]

    def outputs(self, batch: int) -> Any:
        if self._is_ours:
            return jax.ShapeDtypeStruct((batch, self.example.outputs), jnp.float32)
        outputs = self._abstractly(call, batch)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), outputs
        )

    def _passes_hash(self, batch: int) -> str:
        """The hash of a factory's passes. Sizes such as an expert's capacity follow the batch."""

        def forward(weights: Weights, inputs: jax.Array, training: bool) -> tuple[Any, Params]:
            model = self.model(weights, training=training)
            return call(model, inputs), self.weights_of(model).rest

        def passes(weights: Weights, inputs: jax.Array) -> object:
            def train(params: Params) -> tuple[Any, Params]:
                return forward(weights._replace(params=params), inputs, True)

            outputs, backward, rest = jax.vjp(train, weights.params, has_aux=True)
            # Under differentiation a custom rule takes the place of its function, so both count.
            plain = [forward(weights, inputs, training) for training in (True, False)]
            return plain, backward(outputs), rest, self._on_layers and marked(weights, inputs)

        def marked(weights: Weights, inputs: jax.Array) -> object:
            """Only a rounding shows which results pass through a `gf.nn` layer."""
            model = self.model(weights, training=True)
            plan = Plan.of(Policy(Precision(outputs="bf16")), list(layers_of(model)))
            return LayerProgram(call, model, inputs).run(plan.rounders(0.0))

        with self._importing():
            jaxpr = jax.make_jaxpr(passes)(self.shapes, batched(self.example.inputs, batch))
        names = [sorted(self.shapes.params), sorted(self.shapes.rest), *self.plan(Policy()).layers]
        return fingerprint([self._hash(jaxpr), names])

    def _hash(self, jaxpr: ClosedJaxpr) -> object:
        sources = [self.source.identity, self.source.module_hashes()] if calls_python(jaxpr) else []
        return [program_hash(jaxpr), *sources]

    @functools.cached_property
    def _initialisation(self) -> tuple[object, ClosedJaxpr, Any]:
        """A factory's weights as a program of the seed's key: its hash, itself and its pytree."""

        def trace() -> tuple[ClosedJaxpr, Weights]:
            # A new function each time, since JAX would keep the trace of an old one.
            build = jax.make_jaxpr(lambda key: self._built(key), return_shape=True)
            return build(jax.random.key(0))

        jaxpr, shapes = trace()
        if (found := self._hash(jaxpr)) != self._hash(trace()[0]):
            warnings.warn(
                f"{self.source.description} differs each time it is built. One draw serves all "
                "seeds, and a repeated command may train again. Draw random values from `rngs`",
                stacklevel=1,
            )
        return found, jaxpr, jax.tree.structure(shapes)

    @functools.cached_property
    def source_identity(self) -> str:
        """It depends on no library's version, so that stored runs open after an upgrade."""
        if not self.is_traced:
            return self.source.identity
        params = sorted((path, x.shape) for path, x in self.shapes.params.items())
        loss = [self.task.own.sources] if self.task.own else []
        return hashlib.sha256(repr((self.source.identity, params, *loss)).encode()).hexdigest()

    def checked_outputs(self) -> int:
        """How many it gives, once they suit the task. A model may insist on the true vocabulary."""
        if not self.is_traced:
            return self.example.outputs
        outputs = self.outputs(2)
        self.task.check_outputs(outputs, self.example)
        return math.prod(jax.tree.leaves(outputs)[0].shape[1:][-1:])

    def plan(self, policy: Policy) -> Plan:
        if not self._is_ours:
            return self._program(2).plan(policy, TRAINING)
        if self.task is LANGUAGE:
            evidence = plan_evidence(self._abstract, *self.example.inputs.shape)
        else:
            evidence = self._evidence(1)
        return Plan.of(policy, list(layers_of(self._abstract)), evidence=evidence, purpose=TRAINING)

    def empty_histories(self, plan: Plan) -> dict[str, History]:
        return empty_histories(layers_of(self._abstract), plan) if self._on_layers else {}

    def workload(self, batch: int) -> Workload:
        return self._evidence(batch).workload

    def _evidence(self, batch: int) -> Evidence:
        if not self._is_ours:
            return self._program(batch).evidence
        kind = Decoder if self.task is LANGUAGE else VisionTransformer
        shape = batch, *self.example.inputs.shape
        return decoder_evidence(self._abstract.decoder_config, shape, kind)

    @property
    def sequence_length(self) -> int:
        """The tokens or patches that attend to each other. For a factory's model, none is known."""
        if not self._is_ours:
            return 0
        is_text = self.task is LANGUAGE
        return self.example.inputs.shape[0] if is_text else self._abstract.decoder_config.context

    def _built(self, seed: int | jax.Array) -> Weights:
        model = self.source.build(self.example, seed)
        install(layers_of(model), None, {})
        return self.weights_of(model)

    def initial_weights(self, seed: int) -> Weights:
        """A factory's come from the program that was hashed, whatever its files hold by now."""
        if self._is_ours:
            return self.stacked(self._built(seed))
        _, jaxpr, structure = self._initialisation
        leaves = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, jax.random.key(seed))
        # Copies, since a training step consumes its state.
        return self.stacked(jax.tree.unflatten(structure, map(jnp.array, leaves)))

    def stacked(self, weights: Weights) -> Weights:
        return jax.device_put(self.stacking.stack(weights))

    def model(self, weights: Weights, *, training: bool) -> nnx.Module:
        """The model to compile, with its histories. It gets its precisions in `losses`."""
        model = self._restored(self._compiled_split, weights, training)
        install(layers_of(model), None, weights.histories)
        return model

    def users_model(self, weights: Weights) -> nnx.Module:
        """The model as it was built, from weights that are not stacked."""
        model = self._restored(self._split, weights, training=False)
        remove_arguments(model)
        if self.example.target_moments:
            predict_in_own_units(model, self.example.target_moments)
        return model

    def _restored(self, split: Split, weights: Weights, training: bool) -> nnx.Module:
        (graph, state), values = split, weights.params | weights.rest

        def restore(path: tuple[object, ...], old: object) -> object:
            value = values[dotted(path)]
            value = jax.random.wrap_key_data(value) if is_key(_value(old)) else value
            return old.replace(value) if isinstance(old, nnx.Variable) else value

        model = nnx.merge(graph, nnx.map_state(restore, state), copy=True)
        if not self._is_ours:
            model.train() if training else model.eval()
        return model

    def losses(
        self, model: Any, rounders: Mapping[str, Rounders] | None, batch: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Each example's loss, and the outputs. Without rounders, the program has no rounding."""
        inputs, targets = self.task.examples(batch)
        if rounders is None:
            outputs = call(model, inputs)
        elif self._on_layers:
            outputs = LayerProgram(call, model, inputs).run(rounders)
        else:
            outputs = Program(call, (model, inputs), {}).run(rounders)
        return self.losses_of(outputs, targets), outputs

    def losses_of(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """In multiples of `example.loss_unit`."""
        losses, moments = self.task.losses(outputs, targets), self.example.target_moments
        if moments is None or len(moments.std) == 1:
            return losses
        return weighted_by_variance(losses, outputs, targets, moments)

    def weights_of(self, model: nnx.Module) -> Weights:
        states = nnx.state(model, nnx.Param, AmaxHistory, PrecisionState, ...)
        params, histories, _, rest = map(self.by_path, states)
        rest = {k: jax.random.key_data(x) if is_key(x) else x for k, x in rest.items()}
        histories = {k.removesuffix("history").rstrip("."): h for k, h in histories.items()}
        return Weights(jax.tree.map(widen, params), jax.tree.map(widen, rest), histories, {})

    @staticmethod
    def by_path(state: nnx.State) -> dict[str, Any]:
        return {dotted(path): _value(leaf) for path, leaf in nnx.to_flat_state(state)}


def _refuse_bare_arrays(abstract: nnx.Module) -> None:
    """While a model is traced, NNX takes a bare JAX array for part of its structure."""
    for path, module in nnx.iter_modules(abstract):
        for name, value in vars(module).items():
            if isinstance(value, jax.core.Tracer):
                raise GfjaxError(
                    f"model.factory: the attribute {dotted((*path, name))} is a bare JAX array; "
                    "wrap it in nnx.Variable, or in nnx.Param to train it"
                )


def _value(leaf: object) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
