"""The whole command that exports SmolLM2-135M with GPTQ, beside llm-compressor's."""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gfjax as gf
from benchmarks.commands import Cost, cost_of, memory_row
from benchmarks.peers import Finding, beside
from benchmarks.timing import race, versus
from experiments.common import MODELS, halves_of_shakespeare, in_blocks
from gfjax.data.corpus import TextOptions
from gfjax.evaluation.calibration_text import CALIBRATION_TOKENS
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, resolve

MODEL = MODELS["SmolLM2-135M"]
UINT4 = gf.Quantizer("uint4", scale=gf.Scale(64))
GPTQ = in_blocks(gf.Quantizer(UINT4, rounding="gptq"))


def export(model: str, policy: gf.Policy, *options: object) -> Cost:
    """With packed weights, and an empty cache."""
    with tempfile.TemporaryDirectory() as name:
        policy.save(file := Path(name, "policy.yaml"))
        options += "--policy", file, "--packed", "--out", Path(name, "out")
        return cost_of("-m", "gfjax", "export", model, *options, cache=Path(name))


def _their_export(windows: np.ndarray) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        np.save(seen := Path(name, "seen.npy"), windows)
        arguments = "gptq", MODEL, seen, Path(name, "out")
        return cost_of("-m", "benchmarks.llm_compressor", *arguments, cache=Path(name))


def _race(peer: str, text: Path, windows: np.ndarray) -> Iterator[Finding]:
    """It gets the same windows. Both commands load the model, and write packed weights."""
    ours: list[Cost] = []
    theirs: list[Cost] = []
    commands = {
        "ours": lambda: ours.append(export(MODEL, GPTQ, "--calibration", text)),
        "theirs": lambda: theirs.append(_their_export(windows)),
    }
    t = race(commands, rounds=2, warm_up=0)
    yield versus("export with GPTQ", t["ours"], peer, t["theirs"], 0.7, 0.3)
    yield memory_row("export with GPTQ", ours[0], peer, theirs[0], 1.5)


def _one_pass(checkpoint: Checkpoint, windows: np.ndarray) -> np.ndarray:
    """The seconds that float32 takes over the calibration text."""
    float32 = resolve(gf.Policy(), checkpoint).precisions(1.0)
    logits = functools.partial(Pretrained(checkpoint, windows).logits, float32)
    logits(0).block_until_ready()
    start = time.perf_counter()
    for window in range(len(windows)):
        logits(window).block_until_ready()
    return np.array([time.perf_counter() - start])


def rows() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, (_, text) = Checkpoint(MODEL), halves_of_shakespeare(Path(folder))
        windows = TextOptions(text, CALIBRATION_TOKENS).windows(checkpoint)
        seconds = np.array([export(MODEL, GPTQ, "--calibration", text).seconds])
        yield from beside("llmcompressor", _race, text, windows)
        baseline = "a float32 pass over its text"
        yield versus("export with GPTQ", seconds, baseline, _one_pass(checkpoint, windows), 30)
