"""The two ways in which passes reach a model: all of it at once, or a decoder block by block."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import Partial

from gfjax.errors import GfjaxError
from gfjax.models.decoder import widened
from gfjax.models.staged import Part, StagedDecoder, for_window
from gfjax.optim.resolved import Precisions
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy, Rounders
from gfjax.policy.paths import leaf_paths
from gfjax.ptq.base import Params, Stage
from gfjax.ptq.passes import without_data
from gfjax.rounding.rounder import needs_key, with_key
from gfjax.transform.model import Model, Observer
from gfjax.transform.simulation import Program

RoundersFor = Callable[[Plan], Mapping[str, Rounders]]


def checked(batches: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    batch = None
    for batch in batches:
        if not isinstance(batch, tuple | list):
            raise GfjaxError(
                "each batch is a tuple of the function's arguments, such as (params, x); "
                f"got {type(batch).__name__}"
            )
        yield batch
    if batch is None:
        raise GfjaxError("there are no batches; give at least one tuple of arguments")


def run_each(models: Iterable[Model], policy: Policy, rounders: RoundersFor) -> Plan:
    for model in models:
        plan = model.plan(policy)
        jax.block_until_ready(model.run(rounders(plan), update=False))
    return plan


class OnArguments:
    """Any function, traced for each batch. A stage runs all of it, and hears one block."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs

    def run(self, policy: Policy, rounders: RoundersFor) -> Plan:
        return run_each(self._programs, policy, rounders)

    def plan(self, policy: Policy) -> Plan:
        return self._programs[0].plan(policy)

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        first, calls = self._programs[0], []
        compiled: dict[str, Callable[..., object]] = {}
        for number, program in enumerate(self._programs):
            rounders = program.plan(without_data(policy)).rounders(1.0, shared=False)
            key = jax.random.key(number) if needs_key(rounders) else None
            run = compiled.setdefault(program.code, functools.partial(_run_program, program))
            calls.append(Partial(run, with_key(rounders, key), program.inputs))
        own = {path: first.inputs[leaf] for leaf, path in first.call.weights.items()}
        blocks = first.layout.blocks
        for block in sorted({blocks[layer] for layer in layers}):
            due = [layer for layer in layers if blocks[layer] == block]
            yield Stage(due, "", {**own, **params}, calls)


def _run_program(
    program: Program,
    rounders: Mapping[str, Rounders],
    inputs: Sequence[jax.Array],
    params: Params,
    observer: Observer,
) -> object:
    inputs = program.call.with_weights(inputs, params)
    return program.run(rounders, update=False, inputs=inputs, observer=observer)


class OnWindows:
    """A decoder. Each stage runs alone, on what the one before it gave."""

    def __init__(self, decoder: StagedDecoder) -> None:
        self._decoder = decoder

    def plan(self, policy: Policy) -> Plan:
        return self._decoder.resolve(policy).plan

    def run(self, policy: Policy, rounders: RoundersFor) -> Plan:
        plan = self.plan(policy)
        precisions = Precisions(rounders(plan), {})
        for window in range(len(self._decoder.windows)):
            self._decoder.logits(precisions, window).block_until_ready()
        return plan

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        precisions = self._decoder.resolve(without_data(policy)).precisions(1.0)
        decoder, left = self._decoder.with_weights(params), list(layers)
        inputs: list[Any] = list(decoder.windows)
        seeded = [for_window(precisions, window) for window in range(len(inputs))]
        for number in range(decoder.stage_count):
            prefix, part, own = decoder.call(number, seeded[0])
            names = {prefix + name for name in own.rounders or ()}
            if due := [layer for layer in left if layer in names]:
                stored = rounded_params(widened(part.params), own.stores)
                by_path = dict(zip(leaf_paths(stored), jax.tree.leaves(stored), strict=True))
                rounders = (decoder.call(number, each)[2].rounders for each in seeded)
                given = zip(rounders, inputs, strict=True)
                calls = [Partial(_run_part, part.with_params(by_path), *each) for each in given]
                yield Stage(due, prefix, by_path, calls)
            if not (left := [layer for layer in left if layer not in names]):
                return
            parts = (decoder.call(number, each) for each in seeded)
            inputs = [part.run(own, x) for (_, part, own), x in zip(parts, inputs, strict=True)]


def _run_part(
    part: Part, rounders: Mapping[str, Rounders], x: jax.Array, params: Params, observer: Observer
) -> object:
    return part.with_params(params).apply(Precisions(rounders, {}), x, observer)
