"""The runner's own training step, beside the same model with no rounding in its program."""

from collections.abc import Iterator

import jax
import numpy as np

import gfjax as gf
from benchmarks.timing import Row, race, versus
from gfjax.policy import PolicyLike
from gfjax.runner.architecture import Architecture
from gfjax.runner.arm import Arm
from gfjax.runner.settings import Model, Train
from gfjax.runner.sources import source_of
from gfjax.runner.step import Precisions, initial_state, step_arguments, train_step

MODEL, VOCAB = Model(layers=4, width=128, heads=4, context=64), 65
TRAIN = Train(steps=2000, batch=12).resolved()
STEPS_A_CALL = 5


class Trainer:
    def __init__(self, policy: PolicyLike | None) -> None:
        self.architecture = Architecture.of(source_of(MODEL), MODEL.context, VOCAB)
        arm = Arm.of(gf.Policy(policy), self.architecture, TRAIN)
        self.precisions = arm.precisions(0.0) if policy else Precisions(None, {})
        shape = (STEPS_A_CALL, TRAIN.batch, MODEL.context + 1)
        batches = list(np.random.default_rng(0).integers(0, VOCAB, shape))
        self.arguments = step_arguments(TRAIN, batches, seed=0, first=0)
        self.state = initial_state(arm.method, self.architecture.initial_weights(0), {}, TRAIN, 0)
        lowered = train_step.lower(
            self.architecture, arm.method, self.state, self.precisions, *self.arguments
        )
        self.step = lowered.compile()

    def __call__(self) -> jax.Array:
        self.state, losses = self.step(self.state, self.precisions, *self.arguments)
        assert np.isfinite(losses).all(), "a diverged step returns early"
        return losses

    @property
    def peak_bytes(self) -> int:
        """XLA's own account of the buffers that the step holds."""
        memory = self.step.memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes


def rows() -> Iterator[Row]:
    policies = {"plain": None, "gf16": "gf16", "noisy": gf.Quantizer("gf16", rounding="stochastic")}
    trainers = {name: Trainer(policy) for name, policy in policies.items()}
    t = {name: times / STEPS_A_CALL for name, times in race(trainers, rounds=81).items()}
    yield versus("training step, gf16", t["gf16"], "no rounding", t["plain"], 1.15, 1.03)
    yield versus("training step, stochastic", t["noisy"], "no rounding", t["plain"], 1.35, 1.1)
    ours, plain = trainers["gf16"].peak_bytes, trainers["plain"].peak_bytes
    detail = f"{ours / 1e6:.1f} MB against {plain / 1e6:.1f} MB"
    yield Row("peak memory, gf16", "no rounding", np.array([ours / plain]), 1.25, 1.05, detail)
