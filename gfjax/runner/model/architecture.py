"""A model's structure apart from its weights, so that compiled code can be shared between runs."""

import abc
import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr, JaxprEqn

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
from gfjax.runner.model.calling import call, refuse_linen_mode, remove_arguments
from gfjax.runner.model.sources import Source
from gfjax.runner.model.stacking import Stacking
from gfjax.runner.model.task import LANGUAGE, Task, predict_in_own_units, weighted_by_variance
from gfjax.transform.hashing import calls_python, is_key, program_hash, rounding_kernels
from gfjax.transform.jaxprs import equations, widen
from gfjax.transform.model import Model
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


class Architecture(abc.ABC):
    """Equal ones compute the same on each of their `batches`, and share compiled code.

    `shapes` and plans name each block, and `model` takes what is stacked.
    """

    stacking = Stacking()
    sequence_length = 0  # the tokens or patches that attend to each other, if that is known
    is_traced: bool  # whether it has code of the user's, which counts by the hash of its jaxprs
    _on_layers = True  # whether `gf.nn` layers apply the policy, and not `simulate`
    _data_facts: object  # all that the data decides and `computation` does not show

    def __init__(
        self, source: Source, task: Task, example: Example, batches: tuple[int, ...]
    ) -> None:
        self.source, self.task, self.example, self.batches = source, task, example, batches
        self._abstract = self._abstract_model()
        graph, state = nnx.split(self._abstract)
        self._split = self._compiled_split = graph, state
        self.shapes = jax.eval_shape(lambda state: self.weights_of(nnx.merge(graph, state)), state)
        self.computation = functools.cache(self._computation)

    @staticmethod
    @functools.lru_cache(32)
    def of(
        source: Source, task: Task, example: Example, batches: tuple[int, ...] = ()
    ) -> "Architecture":
        kind = FactoryArchitecture if source.is_factory else DecoderArchitecture
        return kind(source, task, example, batches)

    @abc.abstractmethod
    def outputs(self, batch: int) -> Any:
        """Their shapes and types."""

    @abc.abstractmethod
    def plan(self, policy: Policy) -> Plan: ...

    @abc.abstractmethod
    def workload(self, batch: int) -> Workload: ...

    @abc.abstractmethod
    def initial_weights(self, seed: int) -> Weights: ...

    @abc.abstractmethod
    def _model_hash(self, batch: int) -> str: ...

    def identity(self, batch: int) -> str:
        """For a run's id."""
        return self.computation(batch)

    def name_in_ids(self, layer: str) -> str:
        return layer

    def examples_in(self, batch: int) -> int:
        """Or for text, tokens."""
        return batch * self.example.inputs.size if self.task is LANGUAGE else batch

    def _abstract_model(self) -> Any:
        return nnx.eval_shape(lambda: self.source.build(self.example, 0))

    @functools.cached_property
    def _key(self) -> object:
        if self.is_traced and not self.batches:
            return self.source, self.task, self.example
        task = None if self.task.own else self.task
        computations = tuple(map(self.computation, self.batches))
        return task, self._data_facts, computations or self.source.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _computation(self, batch: int) -> str:
        model = self._model_hash(batch)
        return fingerprint([model, self._loss_hash(batch)]) if self.task.own else model

    def _loss_hash(self, batch: int) -> object:
        def passes(outputs: jax.Array, targets: jax.Array) -> object:
            losses, backward = jax.vjp(lambda x: self.task.losses(x, targets), outputs)
            return self.task.losses(outputs, targets), backward(losses)

        given = self.outputs(batch), batched(self.example.targets, batch)
        jaxpr, own = jax.make_jaxpr(passes)(*given), self.task.own
        sources = own and calls_python(jaxpr) and own.sources
        return [program_hash(jaxpr), sources, *rounding_kernels(jaxpr)]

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

    def empty_histories(self, plan: Plan) -> dict[str, History]:
        return empty_histories(layers_of(self._abstract), plan) if self._on_layers else {}

    def _built(self, seed: int | jax.Array) -> Weights:
        model = self.source.build(self.example, seed)
        install(layers_of(model), None, {})
        return self.weights_of(model)

    def stacked(self, tree: T) -> T:
        return jax.device_put(self.stacking.stack(tree))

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

        return nnx.merge(graph, nnx.map_state(restore, state), copy=True)

    def losses(
        self, model: Any, rounders: Mapping[str, Rounders] | None, batch: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Each example's loss, and the outputs. Without rounders, the program has no rounding."""
        inputs, targets, *weights = self.task.examples(batch)
        if rounders is None:
            outputs = call(model, inputs)
        elif self._on_layers:
            outputs = LayerProgram(call, model, inputs).run(rounders)
        else:
            outputs = Program(call, (model, inputs), {}).run(rounders)
        losses = self.losses_of(outputs, targets)
        return (losses * weights[0] if weights else losses), outputs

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


class DecoderArchitecture(Architecture):
    """A built-in transformer or a checkpoint. Its blocks are stacked, and one is compiled."""

    def __init__(
        self, source: Source, task: Task, example: Example, batches: tuple[int, ...]
    ) -> None:
        super().__init__(source, task, example, batches)
        self.is_traced, self._data_facts = task.own is not None, example
        self._config = config = self._abstract.decoder_config
        self.stacking = Stacking(config.layers)
        self.sequence_length = example.inputs.shape[0] if task is LANGUAGE else config.context
        kind = StackedDecoder if task is LANGUAGE else StackedVisionTransformer
        self._compiled_split = nnx.split(nnx.eval_shape(lambda: kind(config, nnx.Rngs(0))))

    def _abstract_model(self) -> Any:
        checkpoint = self.source.checkpoint
        return checkpoint.abstract if checkpoint else super()._abstract_model()

    def _model_hash(self, batch: int) -> str:
        return self.source.identity

    def outputs(self, batch: int) -> Any:
        return jax.ShapeDtypeStruct((batch, self.example.outputs), jnp.float32)

    def plan(self, policy: Policy) -> Plan:
        if self.task is LANGUAGE:
            evidence = plan_evidence(self._abstract, self.sequence_length)
        else:
            evidence = self._evidence(1)
        return Plan.of(policy, list(layers_of(self._abstract)), evidence=evidence, purpose=TRAINING)

    def workload(self, batch: int) -> Workload:
        return self._evidence(batch).workload

    def _evidence(self, batch: int) -> Evidence:
        kind = Decoder if self.task is LANGUAGE else VisionTransformer
        return decoder_evidence(self._config, (batch, *self.example.inputs.shape), kind)

    def initial_weights(self, seed: int) -> Weights:
        return self.stacked(self._built(seed))


class FactoryArchitecture(Architecture):
    """The user's model, which is compiled as it was written.

    It gets its policy through its `gf.nn` layers if they hold all its matmuls, and else through
    `simulate`.
    """

    is_traced = True

    def __init__(
        self, source: Source, task: Task, example: Example, batches: tuple[int, ...]
    ) -> None:
        super().__init__(source, task, example, batches)
        assert source.factory is not None
        self._importing = source.factory.importing
        self._data_facts = example.targets, example.target_moments
        self._program = functools.cache(self._trace)
        self._on_layers = isinstance(self._program(2), LayerProgram)

    def _abstract_model(self) -> Any:
        model = super()._abstract_model()
        # While a model is traced, NNX takes a bare JAX array for part of its structure.
        for path, module in nnx.iter_modules(model):
            for name, value in vars(module).items():
                if isinstance(value, jax.core.Tracer):
                    raise GfjaxError(
                        f"model.factory: the attribute {dotted((*path, name))} is a bare JAX "
                        "array; wrap it in nnx.Variable, or in nnx.Param to train it"
                    )
        install(layers_of(model), None, {})  # only the arms say how it computes
        return model

    def _restored(self, split: Split, weights: Weights, training: bool) -> nnx.Module:
        model = super()._restored(split, weights, training)
        if training:
            model.train()
        else:
            model.eval()
        return model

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
            refuse_linen_mode(self._abstract)
            if self.task is LANGUAGE or isinstance(error, GfjaxError):
                raise
            cause = str(error).partition("\n")[0]
            raise GfjaxError(
                f"model.factory: the model fails on a batch {inputs.dtype}{list(inputs.shape)} "
                f"({type(error).__name__}: {cause}). Examples keep the shape that they have in x; "
                "reshape that, or call the model on such a batch to see where"
            ) from error
        return found[0]

    def _trace(self, batch: int) -> Model:
        return self._abstractly(lambda *args: program_of(call, args, {}), batch)

    def outputs(self, batch: int) -> Any:
        outputs = self._abstractly(call, batch)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), outputs
        )

    def checked_outputs(self) -> int:
        refuse_linen_mode(self._abstract)
        return super().checked_outputs()

    def plan(self, policy: Policy) -> Plan:
        return self._program(2).plan(policy, TRAINING)

    def workload(self, batch: int) -> Workload:
        return self._program(batch).evidence.workload

    def name_in_ids(self, layer: str) -> str:
        """Under `simulate`, stored ids know `attn.scores` by its number, as `attn.matmul1`."""
        program = self._program(2)
        return program.layout.numbered.get(layer, layer) if isinstance(program, Program) else layer

    def _forward(self, weights: Weights, inputs: jax.Array, training: bool) -> tuple[Any, Params]:
        model = self.model(weights, training=training)
        return call(model, inputs), self.weights_of(model).rest

    @functools.cached_property
    def equations(self) -> list[JaxprEqn]:
        """All those of a forward pass in training."""
        forward = functools.partial(self._forward, training=True)
        with self._importing():
            jaxpr = jax.make_jaxpr(forward)(self.shapes, batched(self.example.inputs, 2))
        return [inner for eqn in jaxpr.eqns for inner in equations(eqn)]

    def identity(self, batch: int) -> str:
        """From what it computes, and how it is initialised."""
        return fingerprint([self.computation(batch), self._initialisation[0]])

    def _model_hash(self, batch: int) -> str:
        """Of its passes. Sizes such as an expert's capacity follow the batch."""

        def passes(weights: Weights, inputs: jax.Array) -> object:
            def train(params: Params) -> tuple[Any, Params]:
                return self._forward(weights._replace(params=params), inputs, True)

            outputs, backward, rest = jax.vjp(train, weights.params, has_aux=True)
            # Under differentiation a custom rule takes the place of its function, so both count.
            plain = [self._forward(weights, inputs, training) for training in (True, False)]
            return plain, backward(outputs), rest, self._on_layers and marked(weights, inputs)

        def marked(weights: Weights, inputs: jax.Array) -> object:
            """Only a rounding shows which results pass through a `gf.nn` layer."""
            model = self.model(weights, training=True)
            plan = Plan.of(Policy(Precision(outputs="bf16")), list(layers_of(model)))
            return LayerProgram(call, model, inputs).run(plan.rounders(0.0))

        given = self.shapes, batched(self.example.inputs, batch)
        with self._importing():
            jaxpr = jax.make_jaxpr(passes)(*given)
            own = jax.make_jaxpr(self._forward, 2)(*given, True) if self._on_layers else jaxpr
        layers = map(self.name_in_ids, self.plan(Policy()).layers)
        names = [sorted(self.shapes.params), sorted(self.shapes.rest), *layers]
        return fingerprint([self._hash(jaxpr), names, *rounding_kernels(own)])

    def _hash(self, jaxpr: ClosedJaxpr) -> object:
        sources = [self.source.identity, self.source.module_hashes()] if calls_python(jaxpr) else []
        return [program_hash(jaxpr), *sources]

    @functools.cached_property
    def _initialisation(self) -> tuple[object, ClosedJaxpr, Any]:
        """The weights as a program of the seed's key: its hash, itself and its pytree."""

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

    def initial_weights(self, seed: int) -> Weights:
        """From the program that was hashed, whatever the factory's files hold by now."""
        _, jaxpr, structure = self._initialisation
        leaves = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, jax.random.key(seed))
        # Copies, since a training step consumes its state.
        return self.stacked(jax.tree.unflatten(structure, map(jnp.array, leaves)))


def _value(leaf: object) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
