"""The passes on SmolLM2-135M's blocks: KL, time and memory, beside nearest and llm-compressor."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gfjax as gf
from benchmarks.peers import Finding, beside
from benchmarks.timing import Row, versus
from experiments.common import MODELS, halves_of_shakespeare, in_blocks
from gfjax.data.corpus import TextOptions
from gfjax.evaluation.calibration_text import CALIBRATION_TOKENS
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, resolve

MODEL, SCORED_TOKENS = MODELS["SmolLM2-135M"], 2048
UINT4, MXFP4 = gf.Quantizer("uint4", scale=gf.Scale(64)), gf.Quantizer("mxfp4")
SEARCHED = gf.Quantizer("uint4", scale=gf.Scale(64, rule="mse"), rounding="gptq")
POLICIES = {
    "uint4": in_blocks(UINT4),
    "mxfp4": in_blocks(MXFP4),
    "uint4-gptq": in_blocks(gf.Quantizer(UINT4, rounding="gptq")),
    "mxfp4-gptq": in_blocks(gf.Quantizer(MXFP4, rounding="gptq")),
    "uint4-combined": gf.Policy(
        in_blocks(SEARCHED), gf.Rule("blocks", gf.Precision(smooth="auto"))
    ),
    "w8a8-smooth": gf.Policy("w8a8", gf.Rule("blocks", gf.Precision(smooth=0.5))),
}


class Finished(NamedTuple):
    output: bytes
    seconds: np.ndarray
    gigabytes: np.ndarray  # of memory, at its peak


class Bench:
    """Its commands share one cache, which starts empty."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint = folder, Checkpoint(MODEL)
        self.scored, self.seen = halves_of_shakespeare(folder)
        self.windows = TextOptions(self.seen, CALIBRATION_TOKENS).windows(self.checkpoint)
        for name, policy in POLICIES.items():
            policy.save(folder / f"{name}.yaml")

    def run(self, *arguments: object) -> Finished:
        command = [sys.executable, "-m", *map(str, arguments)]
        environment, start = os.environ | {"GFJAX_CACHE": str(self.folder)}, time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{' '.join(command[1:4])} failed")
        seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss / 1e6
        return Finished(output, np.array([seconds]), np.array([gigabytes]))

    def export(self, name: str) -> Finished:
        options = "--policy", self.folder / f"{name}.yaml", "--calibration", self.seen
        return self.run("gfjax", "export", MODEL, *options, "--packed", "--out", self.folder / name)

    def evaluate(self, *names: str, calibrated: bool) -> tuple[dict[str, float], np.ndarray]:
        """Each policy's KL, and the command's memory."""
        options: list[object] = ["--text", self.scored, "--tokens", SCORED_TOKENS, "--json"]
        options += ["--calibration", self.seen] if calibrated else []
        for name in names:
            options += ["--policy", f"{name}={self.folder / name}.yaml"]
        finished = self.run("gfjax", "eval", MODEL, *options)
        arms = json.loads(finished.output)["arms"]
        return {name: arms[name]["kl"] for name in names}, finished.gigabytes

    def one_pass(self) -> np.ndarray:
        """The seconds that float32 takes over the calibration text."""
        model = Pretrained(self.checkpoint, self.windows)
        float32 = resolve(gf.Policy(), self.checkpoint).precisions(1.0)
        model.logits(float32, 0).block_until_ready()
        start = time.perf_counter()
        for window in range(len(self.windows)):
            model.logits(float32, window).block_until_ready()
        return np.array([time.perf_counter() - start])


def kl_row(work: str, ours: float, baseline: str, theirs: float, must: float) -> Row:
    detail = f"{ours:.3g} against {theirs:.3g}"
    return Row(work, baseline, np.array([ours / theirs]), must, None, detail)


def memory_row(work: str, ours: np.ndarray, baseline: str, theirs: np.ndarray, must: float) -> Row:
    detail = f"{ours[0]:.3g} GB against {theirs[0]:.3g} GB"
    return Row(f"{work}, peak memory", baseline, ours / theirs, must, None, detail)


def race(peer: str, bench: Bench, export: Finished, kl: dict[str, float]) -> Iterator[Row]:
    """It gets the same windows. Both commands load the model, and write packed weights."""
    from benchmarks.llm_compressor import kl_of

    np.save(seen := bench.folder / "seen.npy", bench.windows)
    command = "benchmarks.llm_compressor", "gptq", MODEL, seen, bench.folder / "theirs"
    theirs = bench.run(*command)
    yield versus("export with GPTQ", export.seconds, peer, theirs.seconds, 0.7, 0.3)
    yield memory_row("export with GPTQ", export.gigabytes, peer, theirs.gigabytes, 1.5)
    scored = TextOptions(bench.scored, SCORED_TOKENS).windows(bench.checkpoint)
    for method, names in (("gptq", ["uint4-gptq", "uint4-combined"]), ("smooth", ["w8a8-smooth"])):
        found = kl_of(method, MODEL, bench.windows, scored)
        yield from (kl_row(f"KL, {name}", kl[name], peer, found, 1.05) for name in names)


def rows() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        export = bench.export("uint4-gptq")
        baseline = "a float32 pass over its text"
        yield versus("export with GPTQ", export.seconds, baseline, bench.one_pass(), 30)
        nearest, plain = bench.evaluate("uint4", "mxfp4", calibrated=False)
        kl, memory = bench.evaluate("uint4-gptq", "mxfp4-gptq", calibrated=True)
        for name, must in (("uint4", 0.65), ("mxfp4", 0.5)):
            yield kl_row(
                f"GPTQ's KL, {name}", kl[f"{name}-gptq"], "to nearest", nearest[name], must
            )
        yield memory_row("eval with GPTQ", memory, "without", plain, 2)
        kl |= bench.evaluate("uint4-combined", "w8a8-smooth", calibrated=True)[0]
        yield from beside("llmcompressor", race, bench, export, kl)
