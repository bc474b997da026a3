"""The runner's own training step, beside the same model with no rounding, and beside PyTorch."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import gfjax as gf
from benchmarks.peers import Finding, Note, beside
from benchmarks.timing import Row, race, versus
from gfjax.data.dataset import Example
from gfjax.optim.resolved import Precisions
from gfjax.policy import PolicyLike
from gfjax.runner.config.schema import Model, Train
from gfjax.runner.model.architecture import Architecture
from gfjax.runner.model.arm import Arm
from gfjax.runner.model.learned import places
from gfjax.runner.model.sources import source_of
from gfjax.runner.model.task import LANGUAGE
from gfjax.runner.training.formats import new_format
from gfjax.runner.training.step import initial_state, step_arguments, train_step

MODEL, VOCAB = Model(layers=4, width=128, heads=4, context=64), 65
TRAIN = Train(steps=2000, batch=12).resolved()
STEPS_A_CALL = 5
BATCHES = np.random.default_rng(0).integers(
    0, VOCAB, (STEPS_A_CALL, TRAIN.batch, MODEL.context + 1)
)


class Trainer:
    def __init__(self, policy: PolicyLike | None) -> None:
        self.architecture = Architecture.of(
            source_of(MODEL), LANGUAGE, Example.of_text(MODEL.context, VOCAB)
        )
        arm = Arm.of(gf.Policy(policy), self.architecture, TRAIN)
        self.precisions = arm.precisions(0.0, training=True) if policy else Precisions(None, {})
        self.arguments = step_arguments(TRAIN, list(BATCHES), seed=0, first=0)
        vector = new_format(4, 3, bits=8, plan=arm.plan)
        vectors = {".".join(place): vector for place in places(arm.plan)}
        formats = self.architecture.stacking.stack(vectors)
        weights = self.architecture.initial_weights(0)._replace(formats=formats)
        self.state = initial_state(arm.method, weights, {}, TRAIN, 0)
        lowered = train_step.lower(
            self.architecture, arm.method, self.state, self.precisions, *self.arguments
        )
        self.step = lowered.compile()

    def __call__(self) -> jax.Array:
        self.state, losses = self.step(self.state, self.precisions, *self.arguments)
        assert np.isfinite(losses).all(), "a diverged step returns early"
        return losses

    @property
    def params(self) -> dict[str, np.ndarray]:
        return self.architecture.stacking.unstack(jax.tree.map(np.array, self.state.weights.params))

    @property
    def peak_bytes(self) -> int:
        """XLA's own account of the buffers that the step holds."""
        memory = self.step.memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes


def _pytorch(peer: str, plain: Trainer, low: Trainer) -> Iterator[Finding]:
    """`plain` has yet to take a step, so that both optimizers start from nothing."""
    from benchmarks.torch_twin import Twin

    before = plain.params
    twin = Twin(before, MODEL, TRAIN, BATCHES)
    gap = np.abs(twin(twin.threads) - np.asarray(plain())[:STEPS_A_CALL]).max()
    moves = (jax.tree.map(np.subtract, each.params, before) for each in (plain, twin))
    agreement = f"losses within {gap:.1e}; updates agree to {gf.compare(*moves).sqnr_db:.0f} dB"
    yield Note(peer, f"{STEPS_A_CALL} float32 steps from the same weights", agreement)
    if not gap < 1e-4:
        raise ValueError("the twin is no longer the same model, so a race would mean nothing")
    # Its threads wait on each other, so on shared cores one may beat them all. The quicker counts.
    twins = {f"{n} threads": functools.partial(twin, n) for n in {1, twin.threads}}
    t = {name: x / STEPS_A_CALL for name, x in race({"ours": low, **twins}, rounds=25).items()}
    best = min(twins, key=lambda name: np.median(t[name]))
    yield versus("training step, gf16", t["ours"], "PyTorch, float32", t[best], 1.3, 0.9)


def rows() -> Iterator[Finding]:
    policies = {"plain": None, "gf16": "gf16", "noisy": gf.Quantizer("gf16", rounding="stochastic")}
    trainers = {name: Trainer(policy) for name, policy in policies.items()}
    yield from beside("torch", _pytorch, trainers["plain"], trainers["gf16"])
    t = {name: times / STEPS_A_CALL for name, times in race(trainers, rounds=61).items()}
    yield versus("training step, gf16", t["gf16"], "no rounding", t["plain"], 1.15, 1.03)
    yield versus("training step, stochastic", t["noisy"], "no rounding", t["plain"], 1.35, 1.1)
    ours, plain = trainers["gf16"].peak_bytes, trainers["plain"].peak_bytes
    detail = f"{ours / 1e6:.1f} MB against {plain / 1e6:.1f} MB"
    yield Row("peak memory, gf16", "no rounding", np.array([ours / plain]), 1.25, 1.05, detail)
