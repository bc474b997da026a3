"""The list of passes, the loop that runs them, and the two ways in which they reach a model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from gfjax.models.decoder import widened
from gfjax.models.staged import Part, StagedDecoder, for_window
from gfjax.optim.resolved import Precisions
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy, Precision, Rounders, Rule
from gfjax.policy.paths import leaf_paths
from gfjax.ptq.base import (
    ModelOnData,
    OnStep,
    Options,
    Params,
    Pass,
    Quantization,
    RoundersFor,
    Stage,
)
from gfjax.ptq.calibration import Calibrate
from gfjax.ptq.folding import pooled_by_values
from gfjax.ptq.gptq import Gptq
from gfjax.ptq.smoothing import Smooth
from gfjax.rounding.rounder import needs_key, with_key
from gfjax.transform.model import Observer
from gfjax.transform.simulation import Program

PASSES: list[Pass] = [Smooth(), Calibrate(), Gptq()]


def passes_for(policy: Policy) -> dict[Pass, float]:
    """Those that it needs, each with its cost."""
    precisions = [rule.precision for rule in policy.rules]
    costs = {each: max(map(each.cost, precisions), default=0) for each in PASSES}
    return {each: cost for each, cost in costs.items() if cost}


def run_passes(model: ModelOnData, policy: Policy, options: Options) -> Quantization:
    found, costs = Quantization(policy), passes_for(policy)
    done, whole = 0.0, sum(costs.values())
    for each, cost in costs.items():
        found = each(model, found, options.within(done / whole, (done + cost) / whole))
        done += cost
    return found


def without_data(policy: Policy) -> Policy:
    """As kernels can run it: calibrated scales and open factors are 1, and GPTQ's weights final."""

    def runnable(rule: Rule) -> Rule:
        precision = rule.precision
        for each in PASSES:
            precision = each.stand_in(precision) if each.cost(precision) else precision
        return dataclasses.replace(rule, precision=precision)

    return policy.with_rules(map(runnable, policy.rules))


class OnArguments:
    """Any function, traced for each batch. A stage runs all of it, and hears one block."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs

    def run(self, given: Quantization, rounders: RoundersFor, on_step: OnStep) -> Plan:
        for done, program in enumerate(self._programs, 1):
            plan = program.plan(given.policy)
            inputs = program.call.with_weights(program.inputs, given.params)
            jax.block_until_ready(program.run(rounders(plan), update=False, inputs=inputs))
            on_step(done / len(self._programs))
        return plan

    def pooled(self, layer: str, sizes: np.ndarray) -> np.ndarray:
        return sizes

    def plan(self, policy: Policy) -> Plan:
        return self._programs[0].plan(policy)

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        first, calls = self._programs[0], []
        compiled: dict[str, Callable[..., object]] = {}
        for number, program in enumerate(self._programs):
            rounders = program.plan(without_data(policy)).rounders(1.0, shared=False)
            key = jax.random.key(number) if needs_key(rounders) else None
            run = compiled.setdefault(program.code, functools.partial(_run_program, program))
            inputs = program.call.with_weights(program.inputs, params)
            calls.append(Partial(run, with_key(rounders, key), inputs))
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

    def run(self, given: Quantization, rounders: RoundersFor, on_step: OnStep) -> Plan:
        plan, decoder = self.plan(given.policy), self._decoder.with_weights(given.params)
        precisions = Precisions(rounders(plan), {})
        for window in range(len(decoder.windows)):
            decoder.logits(precisions, window).block_until_ready()
            on_step((window + 1) / len(decoder.windows))
        return plan

    def pooled(self, layer: str, sizes: np.ndarray) -> np.ndarray:
        return pooled_by_values(layer, sizes, self._decoder.decoder.decoder_config)

    def stages(self, policy: Policy, params: Params, layers: Collection[str]) -> Iterator[Stage]:
        resolved = self._decoder.resolve(without_data(policy))
        rounders = resolved.plan.at(1.0, _without_float32, Rounders.choose)
        precisions = jax.device_put(Precisions(rounders, resolved.storage.at(1.0)))
        decoder, left = self._decoder.with_weights(params), list(layers)
        inputs: list[Any] = list(decoder.windows)
        seeded = [for_window(precisions, window) for window in range(len(inputs))]
        for number in range(len(decoder.stages)):
            prefix, part, own = decoder.call(number, seeded[0])
            names = {prefix + name for name in own.rounders or ()}
            if due := [layer for layer in left if layer in names]:
                stored = rounded_params(widened(part.params), own.stores)
                by_path = dict(zip(leaf_paths(stored), jax.tree.leaves(stored), strict=True))
                by_window = (decoder.call(number, each)[2].rounders for each in seeded)
                given = zip(by_window, inputs, strict=True)
                calls = [Partial(_run_part, part.with_params(by_path), *each) for each in given]
                yield Stage(due, prefix, by_path, calls)
            if not (left := [layer for layer in left if layer not in names]):
                return
            parts = (decoder.call(number, each) for each in seeded)
            inputs = [part.run(own, x) for (_, part, own), x in zip(parts, inputs, strict=True)]


def _without_float32(precision: Precision) -> Rounders:
    """To round a weight to float32 would only copy it, for every window."""
    return Rounders.of(Precision(**precision.changes))


def _run_part(
    part: Part, rounders: Mapping[str, Rounders], x: jax.Array, params: Params, observer: Observer
) -> object:
    return part.with_params(params).apply(Precisions(rounders, {}), x, observer)
