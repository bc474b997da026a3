"""The wait for a training step with an aligned adder to compile, beside one in GF16."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.timing import Row, race, versus
from gfjax.runner.model.experiment import load_config
from gfjax.runner.training.step import initial_state, step_arguments, train_step

ALIGNED_ARMS = {
    "h100, FP8": "{matmul: e4m3, gradients: e5m2, accumulator: h100}",
    "GF16, aligned": "{matmul: gf16, accumulator: {format: fp32, chunk: 16, align: 25}}",
}


def compiler(layers: int, policy: str) -> functools.partial[None]:
    """It starts from tracing, with nothing cached."""
    experiment = load_config("quickstart", [f"model.layers={layers}", f"arms={{own: {policy}}}"])
    architecture, arm = experiment.architecture(64), experiment.arms["own"]
    state = initial_state(arm.method, architecture.initial_weights(0), {}, arm.train, 0)
    batch = np.zeros((arm.train.batch, experiment.model.context + 1), np.int32)
    arguments = arm.precisions(0.0), *step_arguments(arm.train, [batch], 0, 0)
    return functools.partial(_compile, architecture, arm.method, state, *arguments)


def _compile(*arguments: object) -> None:
    jax.clear_caches()
    train_step.lower(*arguments).compile()


def rows() -> Iterator[Row]:
    arms = {"GF16": "gf16"} | ALIGNED_ARMS
    t = race({name: compiler(6, arm) for name, arm in arms.items()}, rounds=5, warm_up=0)
    for name in ALIGNED_ARMS:
        yield versus(f"compiling the step, {name}", t[name], "GF16", t["GF16"], 3, 1.5)
