"""A language model with the windows that `eval`, `search` and the passes run it on, in stages.

Each block of our decoder is a stage. Formats are data, so one compiled block for each window and
RoPE serves every depth and policy, and compile time and scratch memory do not grow with the model.
"""

import abc
import copy
import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx

from gfjax.analysis.fisher import Table, fisher_cotangents, pull_back
from gfjax.analysis.instrumentation import Tallies, measure
from gfjax.analysis.probes import Predictions
from gfjax.compiler import COMPILER
from gfjax.models.decoder import Block, Decoder, decoder_evidence, plan_evidence, widened
from gfjax.models.generation import generate
from gfjax.models.pretrained import AnyCheckpoint, Checkpoint
from gfjax.nn.program import LayerProgram
from gfjax.nn.set_policy import install, layers_of
from gfjax.optim.resolved import Precisions, Resolved
from gfjax.optim.storage import Storage
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy, Rounders
from gfjax.policy.cost import Workload, stored_bytes
from gfjax.policy.evidence import INFERENCE
from gfjax.policy.paths import leaf_paths
from gfjax.progress import counted_off
from gfjax.rounding.rounder import needs_key, refuse_stateful, with_key
from gfjax.transform.model import Model, Observer, stateful_rounders

Weights = Mapping[str, np.ndarray]  # by path, for matmuls to take in place of the checkpoint's
Windows = np.ndarray | Sequence[np.ndarray]
_KEPT_LOGITS = 2**28


def tokens_sha256(windows: Windows) -> str:
    return hashlib.sha256(np.concatenate(windows).astype("<u4").tobytes()).hexdigest()


def for_window(precisions: Precisions, window: int) -> Precisions:
    """Seeded: each window has its own noise, and all have the same stored weights."""
    if not needs_key(precisions):
        return precisions
    keys = jax.random.key(1 + window), jax.random.key(0)
    return Precisions(with_key(precisions.rounders, keys[0]), with_key(precisions.stores, keys[1]))


def unrounded(layers: Iterable[str]) -> Precisions:
    return Precisions(dict.fromkeys(layers, Rounders()), {})


def _are_equal(first: Precisions, second: Precisions) -> bool:
    structures = set(map(jax.tree.structure, (first, second)))
    return len(structures) == 1 and jax.tree.all(jax.tree.map(np.array_equal, first, second))


class Baseline(NamedTuple):
    """A pass over one window."""

    precisions: Precisions
    inputs: list[Any]  # of each stage, or of the first few


class Draws(NamedTuple):
    """Random cotangents of logits."""

    key: jax.Array
    weights: np.ndarray  # by row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """The embedding, one block or the head."""

    function: Callable[..., jax.Array] = dataclasses.field(metadata={"static": True})
    graph: Any  # of its NNX module
    params: Any  # in the checkpoint's own dtype

    def with_params(self, params: Mapping[str, Any]) -> "Part":
        leaves, structure = jax.tree.flatten(self.params)
        leaves = list(map(params.get, leaf_paths(self.params), leaves))
        return dataclasses.replace(self, params=jax.tree.unflatten(structure, leaves))

    def apply(
        self, precisions: Precisions, x: jax.Array, observer: Observer | None = None
    ) -> jax.Array:
        params = rounded_params(widened(self.params), precisions.stores)
        return self.program(params, x).run(precisions.rounders or {}, observer=observer)

    def program(self, params: Any, x: jax.Array) -> Model:
        return LayerProgram(self.function, nnx.merge(self.graph, params, copy=True), x)

    run = jax.jit(apply, compiler_options=COMPILER)

    @jax.jit
    def watch(self, precisions: Precisions, x: jax.Array) -> Tallies:
        def run(rounders: Mapping[str, Rounders]) -> tuple[jax.Array, None]:
            return self.apply(precisions._replace(rounders=rounders), x), None

        return measure(run, precisions.rounders or {}, backward=False)[0]

    @functools.partial(jax.jit, static_argnums=(1, 2), compiler_options=COMPILER)
    def pull_back(
        self,
        layers: tuple[str, ...],
        draws: int,
        x: jax.Array,
        later: jax.Array | Draws,
        candidates: Sequence[Rounders],
    ) -> tuple[Table, jax.Array]:
        """In float32. `later` is the result's cotangents, or for the head how to draw them."""

        def run(observer: Observer, x: jax.Array) -> jax.Array:
            return self.apply(unrounded(layers), x, observer)

        def cotangents(y: jax.Array) -> jax.Array:
            if isinstance(later, Draws):
                return fisher_cotangents(y, later.key, draws) * later.weights[None, :, None]
            return later

        return pull_back(run, x, cotangents, layers, candidates, len(x))


def _block(block: Block, x: jax.Array) -> jax.Array:
    return block(x, len(x))


def resolve(policy: Policy, model: Checkpoint | Decoder) -> Resolved:
    """For a forward pass. It loads no weights."""
    decoder = model if isinstance(model, Decoder) else model.abstract
    evidence = plan_evidence(decoder, min(decoder.decoder_config.context, 256))
    plan = Plan.of(policy, list(layers_of(decoder)), evidence=evidence, purpose=INFERENCE)
    refuse_stateful(stateful_rounders(row[-1] for row in plan.layers.values()), "an evaluation")
    return Resolved(plan, Storage.of(plan, nnx.state(decoder)))


class StagedModel(abc.ABC):
    """It takes seeded precisions, and windows by number."""

    _weights: Weights = types.MappingProxyType({})

    def __init__(self, windows: Windows, scored: Windows | None = None) -> None:
        """`scored` says for each token whether its prediction counts. By default all do."""
        self.windows, self._scored = windows, scored

    @abc.abstractmethod
    def resolve(self, policy: Policy) -> Resolved: ...

    @property
    @abc.abstractmethod
    def stages(self) -> list[tuple[str, list[str], Part]]:
        """Each with its prefix, and the layers whose roundings it runs."""

    @abc.abstractmethod
    def call(self, number: int, precisions: Precisions) -> tuple[str, Part, Precisions]:
        """A stage, with its prefix and its own part of the precisions."""

    def with_weights(self, weights: Weights) -> Self:
        """It shares all the other weights."""
        return self._with(_weights=weights)

    def on(self, windows: Windows) -> Self:
        """The same weights, with other windows."""
        return self._with(windows=windows, _scored=None)

    def _with(self, **changes: object) -> Self:
        stages = self.stages  # first, so that the weights are loaded once
        twin = copy.copy(self)
        vars(twin).update(changes, stages=stages)
        return twin

    def is_scored(self, window: int) -> np.ndarray:
        """For each token. The last predicts none."""
        if self._scored is not None:
            return self._scored[window]
        return np.arange(len(self.windows[window])) < len(self.windows[window]) - 1

    def _calls(self, precisions: Precisions) -> Iterator[tuple[str, Part, Precisions]]:
        return (self.call(number, precisions) for number in range(len(self.stages)))

    def baseline(self, precisions: Precisions, window: int) -> Baseline:
        inputs = [self.windows[window]]
        for _, stage, own in list(self._calls(precisions))[:-1]:
            inputs.append(stage.run(own, inputs[-1]))
        return Baseline(precisions, inputs)

    def logits(
        self, precisions: Precisions, window: int, float32: Baseline | None = None
    ) -> jax.Array:
        """Given the window's float32 pass, it skips the stages before the first that differs."""
        calls = [(stage, own) for _, stage, own in self._calls(precisions)]
        start = 0
        x: Any = self.windows[window]
        if float32:
            pairs = zip(calls, self._calls(float32.precisions), strict=True)
            same = [_are_equal(own, other) for (_, own), (*_, other) in pairs]
            start = [*same[: len(float32.inputs) - 1], False].index(False)
            x, (head, own) = float32.inputs[start], calls[-1]
            if same[-1]:  # to round the head's large weight to float32 would only copy it
                calls[-1] = head, unrounded(own.rounders or ())
        for stage, own in calls[start:]:
            x = stage.run(own, x)
        return x

    def predict(
        self,
        window: int,
        float32: Baseline,
        candidates: Sequence[Rounders],
        key: jax.Array,
        draws: int,
    ) -> dict[str, np.ndarray]:
        """Each layer's KL in each candidate, as `fisher.pull_back` gives it, from the head back."""
        is_scored, found = self.is_scored(window), dict[str, np.ndarray]()
        # The mean is over the scored rows alone.
        later = Draws(key, is_scored * np.float32(len(is_scored) / is_scored.sum()) ** 0.5)
        stages = list(zip(self.stages, float32.inputs, strict=True))
        for (prefix, layers, stage), x in reversed(stages):
            if stage.function is Decoder.first_rows:  # the embedding has no matmul
                break
            table, later = stage.pull_back(tuple(layers), draws, x, later, candidates)
            found |= {prefix + name: row for name, row in jax.device_get(table).items()}
        return found

    def scores(
        self, arms: Iterable[tuple[Precisions, Weights]], window: int
    ) -> Iterator[dict[str, float]]:
        """Each arm's loss, and its KL and top-1 agreement against the first."""
        reference = None
        for arm, weights in arms:
            logits = self.scored_rows(self.with_weights(weights).logits(arm, window), window)
            reference = reference or Predictions(logits)
            yield reference.score(logits, self.targets(window))

    def scored_rows(self, logits: jax.Array, window: int) -> np.ndarray:
        rows = np.flatnonzero(self.is_scored(window))
        is_run = rows[-1] - rows[0] + 1 == len(rows)  # which needs no copy
        return np.asarray(logits)[slice(rows[0], rows[-1] + 1) if is_run else rows]

    def targets(self, window: int) -> np.ndarray:
        return self.windows[window][1:][self.is_scored(window)[:-1]]

    def telemetry(self, precisions: Precisions, window: int) -> Tallies:
        x, vectors = self.windows[window], Tallies()
        for prefix, stage, own in counted_off("ranges of values", list(self._calls(precisions))):
            found = jax.device_get(stage.watch(own, x))
            vectors |= {prefix + name: row for name, row in found.items()}
            x = stage.run(own, x)
        return vectors


def keeping(logits_of: Callable[[int], jax.Array]) -> Callable[[int], jax.Array]:
    """The same function of a window, with a cache of bounded size for the first that it gets."""
    kept: dict[int, jax.Array] = {}

    def logits(window: int) -> jax.Array:
        if window in kept:
            return kept[window]
        found = logits_of(window)
        if found.size + sum(each.size for each in kept.values()) <= _KEPT_LOGITS:
            kept[window] = found
        return found

    return logits


class StagedDecoder(StagedModel):
    def __init__(self, decoder: Decoder, windows: Windows) -> None:
        super().__init__(windows)
        self.decoder = decoder

    def resolve(self, policy: Policy) -> Resolved:
        return resolve(policy, self.decoder)

    @functools.cached_property
    def stages(self) -> list[tuple[str, list[str], Part]]:
        model = self.decoder
        ends = nnx.clone(model)
        ends.blocks = nnx.List()
        outer = list(layers_of(ends))
        blocks = [
            (f"blocks.{i}.", list(layers_of(block)), Part(_block, *nnx.split(block)))
            for i, block in enumerate(model.blocks)
        ]
        first, last = (Part(f, *nnx.split(ends)) for f in (Decoder.first_rows, Decoder.logits))
        cut = outer.index("norm")
        return [("", outer[:cut], first), *blocks, ("", outer[cut:], last)]

    def call(self, number: int, precisions: Precisions) -> tuple[str, Part, Precisions]:
        (rounders, stores), (prefix, layers, stage) = precisions, self.stages[number]
        own = {name: (rounders or {})[prefix + name] for name in layers}
        weights = self._weights if number else {}  # a look-up is no matmul
        paths = leaf_paths(stage.params) if stores or weights else ()
        stored = {
            p: s for p in paths if (s := stores.get(prefix + p)) and prefix + p not in weights
        }
        if weights:
            stage = stage.with_params(
                {p: weights[prefix + p] for p in paths if prefix + p in weights}
            )
        return prefix, stage, Precisions(own, stored)

    def module(self, precisions: Precisions | None = None) -> Decoder:
        """A copy of the decoder, with the weights that these precisions store."""
        precisions = precisions or unrounded(layers_of(self.decoder))
        first, *stages = self._calls(precisions)  # the last has the embedding too
        *blocks, model = (
            nnx.merge(stage.graph, rounded_params(stage.params, own.stores), copy=True)
            for _, stage, own in stages
        )
        model.blocks = nnx.List(blocks)
        if "embed.embedding" in self._weights:  # GPTQ has rounded a tied head, so they must part
            ends = nnx.merge(first[1].graph, rounded_params(first[1].params, first[2].stores))
            model.untie(ends.embed.embedding[...])
        return model

    def continued(self, precisions: Precisions, prompt: np.ndarray, steps: int) -> np.ndarray:
        """The prompt and its greedy continuation."""
        model = self.module(precisions)
        install(layers_of(model), precisions.rounders, {})
        return np.asarray(generate(model, prompt, steps))


class CheckpointModel(StagedModel):
    """A checkpoint's, as the commands take it."""

    checkpoint: AnyCheckpoint

    @property
    @abc.abstractmethod
    def params(self) -> object:
        """Their shapes, at least."""

    @property
    @abc.abstractmethod
    def workload(self) -> Workload:
        """Of the longest window."""

    @property
    @abc.abstractmethod
    def source_bytes(self) -> int:
        """Of the parameters, as the checkpoint stores them."""

    @abc.abstractmethod
    def kv_bytes_per_token(self, plan: Plan) -> float | None:
        """What one more token adds to the KV cache."""

    @abc.abstractmethod
    def continued(self, precisions: Precisions, prompt: np.ndarray, steps: int) -> np.ndarray:
        """The prompt and its greedy continuation."""

    @property
    def weights_sha256(self) -> str:
        return self.checkpoint.sha256

    @property
    def context(self) -> int:
        return max(map(len, self.windows))


class Pretrained(StagedDecoder, CheckpointModel):
    """In our own decoder. The first run loads the weights."""

    checkpoint: Checkpoint

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: Windows,
        fine_tuned: Decoder | None = None,
        *,
        scored: Windows | None = None,
    ) -> None:
        """`fine_tuned` has weights that take the place of the checkpoint's."""
        StagedModel.__init__(self, windows, scored)
        self.checkpoint, self._fine_tuned = checkpoint, fine_tuned

    @functools.cached_property
    def decoder(self) -> Decoder:  # type: ignore[override]
        if self._fine_tuned is not None:
            return self._fine_tuned
        return self.checkpoint.model(as_stored=True)

    def resolve(self, policy: Policy) -> Resolved:
        return resolve(policy, self.checkpoint)

    @property
    def params(self) -> nnx.State:
        return nnx.state(self.checkpoint.abstract)

    @property
    def workload(self) -> Workload:
        return decoder_evidence(self.checkpoint.decoder_config, (1, self.context)).workload

    def kv_bytes_per_token(self, plan: Plan) -> float:
        config, total = self.checkpoint.decoder_config, 0
        heads = config.kv_heads or config.heads
        size = config.head_size or config.width // config.heads
        for block in range(config.layers):
            for layer, role in (("scores", "keys"), ("mix", "values")):
                quantizer = getattr(plan.layers[f"blocks.{block}.attn.{layer}"][-1], role)
                # Of a window, whose tokens may share a scale.
                total += stored_bytes(self.context * heads * size, self.context, size, quantizer)
        return total / self.context

    @property
    def weights_sha256(self) -> str:
        if self._fine_tuned is None:
            return self.checkpoint.sha256
        digest = hashlib.sha256(self.checkpoint.sha256.encode())
        for x in jax.tree.leaves(nnx.state(self._fine_tuned, nnx.Param)):
            digest.update(np.asarray(x).tobytes())
        return digest.hexdigest()

    @property
    def source_bytes(self) -> int:
        if self.checkpoint.packed:
            return self.checkpoint.packed.stored_bytes
        return sum(x.nbytes for x in jax.tree.leaves(nnx.state(self.decoder, nnx.Param)))
