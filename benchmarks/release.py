"""Tracing, the training step and the quick start, beside the first release's, from git."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import ROOT, cost_of
from benchmarks.peers import Finding
from benchmarks.timing import race, versus
from benchmarks.training import STEPS_A_CALL
from benchmarks.trees import FIRST, beside_release, stepper

# Each tree has a `Trainer` for its own step. It takes some steps for each line that it reads.
_STEPPER = """
import sys
from benchmarks import training
training.MODEL = training.MODEL.model_copy(update={"layers": int(sys.argv[1])})
trainer = training.Trainer("gf16")
print(flush=True)
for _ in sys.stdin:
    trainer()
    print(flush=True)
"""
_TRACER = """
import sys
import jax
from benchmarks import simulate, training
simulate.MODEL = simulate.MODEL.model_copy(update={"layers": int(sys.argv[1])})
model = simulate.transformer()
print(flush=True)
for _ in sys.stdin:
    loss, params = simulate.objective(model, "gf16")
    jax.make_jaxpr(jax.grad(loss))(params, training.BATCHES[0])
    print(flush=True)
"""


def quick_start(tree: Path, config: object) -> None:
    with tempfile.TemporaryDirectory() as name:
        cost_of(
            "-m", "gfjax", "run", config, "--out", Path(name, "out"), cache=Path(name), tree=tree
        )


def compare(first: Path) -> Iterator[Finding]:
    with stepper(ROOT, _TRACER, 12) as ours, stepper(first, _TRACER, 12) as theirs:
        t = race({"ours": ours, "first": theirs}, 15)
    yield versus("tracing simulate's gradient, 12 layers", t["ours"], FIRST, t["first"], 1.05, 1)
    for layers, rounds in ((4, 61), (24, 31)):
        with stepper(ROOT, _STEPPER, layers) as ours, stepper(first, _STEPPER, layers) as theirs:
            t = race({"ours": ours, "first": theirs}, rounds)
        t = {key: times / STEPS_A_CALL for key, times in t.items()}
        work = f"training step, gf16, {layers} layers"
        yield versus(work, t["ours"], FIRST, t["first"], 1.05, 0.9)
    its = first / "configs/quickstart.yaml"  # which has three seeds, and reaches no verdict
    starts = {"ours": (ROOT, its), "first": (first, its), "today's": (ROOT, "quickstart")}
    t = race({k: functools.partial(quick_start, *x) for k, x in starts.items()}, 3, warm_up=0)
    yield versus(f"{FIRST}'s quickstart, cache empty", t["ours"], FIRST, t["first"], 1.25, 0.7)
    yield versus("today's quickstart, cache empty", t["today's"], f"{FIRST}'s", t["first"], 2.5)


def rows() -> Iterator[Finding]:
    return beside_release(FIRST, compare)
