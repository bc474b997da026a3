"""GPTQ on SmolLM2-135M's blocks: its KL beside rounding to nearest, its time and its memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gfjax as gf
from benchmarks.timing import Row, versus
from experiments.common import MODELS, halves_of_shakespeare, in_blocks
from gfjax.data.corpus import TextOptions
from gfjax.evaluation.calibration_text import CALIBRATION_TOKENS
from gfjax.models.pretrained import Checkpoint
from gfjax.models.staged import Pretrained, resolve
from gfjax.ptq.prepared import prepare

MODEL = MODELS["SmolLM2-135M"]
UINT4, MXFP4 = gf.Quantizer("uint4", scale=gf.Scale(64)), gf.Quantizer("mxfp4")


def timed(text: Path) -> Row:
    """It leaves mxfp4's weights in the cache."""
    checkpoint = Checkpoint(MODEL)
    model = Pretrained(checkpoint, TextOptions(text, CALIBRATION_TOKENS).windows(checkpoint))
    float32 = resolve(gf.Policy(), checkpoint).precisions(1.0)
    model.logits(float32, 0).block_until_ready()
    times = [time.perf_counter()]
    for window in range(len(model.windows)):
        model.logits(float32, window).block_until_ready()
    times.append(time.perf_counter())
    prepare(in_blocks(gf.Quantizer(MXFP4, rounding="gptq")), model, lambda done: None)
    one_pass, ours = np.diff([*times, time.perf_counter()])[:, None]
    return versus("GPTQ, mxfp4", ours, "a float32 pass over its text", one_pass, 30)


def evaluated(folder: Path, scored: Path, seen: Path | None) -> tuple[dict[str, Any], np.ndarray]:
    """Both formats' arms, by GPTQ if it has `seen` text, and the command's peak memory."""
    command = [sys.executable, "-m", "gfjax", "eval", MODEL, "--text", scored, "--json"]
    command += ["--tokens", "2048", *(["--calibration", seen] if seen else [])]
    for name, quantizer in (("uint4", UINT4), ("mxfp4", MXFP4)):
        in_blocks(gf.Quantizer(quantizer, rounding=seen and "gptq")).save(folder / f"{name}.yaml")
        command += ["--policy", f"{name}={folder / name}.yaml"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout
        arms = json.load(process.stdout)["arms"]
        return arms, np.array([os.wait4(process.pid, 0)[2].ru_maxrss / 1e6])


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        scored, seen = halves_of_shakespeare(folder := Path(name))
        with mock.patch.dict(os.environ, GFJAX_CACHE=name):
            nearest, plain = evaluated(folder, scored, None)
            yield timed(seen)
            gptq, memory = evaluated(folder, scored, seen)
    for fmt, must in (("uint4", 0.65), ("mxfp4", 0.5)):
        ours, theirs = gptq[fmt]["kl"], nearest[fmt]["kl"]
        detail = f"{ours:.3g} against {theirs:.3g}"
        yield Row(f"GPTQ's KL, {fmt}", "to nearest", np.array([ours / theirs]), must, None, detail)
    detail = f"{memory[0]:.3g} GB against {plain[0]:.3g} GB"
    yield Row("eval with GPTQ, peak memory", "without", memory / plain, 2, None, detail)
