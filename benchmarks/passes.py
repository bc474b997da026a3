"""The KL that the passes leave in SmolLM2-135M's blocks, beside nearest and llm-compressor."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gfjax as gf
from benchmarks.commands import Cost, cost_of, memory_row
from benchmarks.gptq import GPTQ, MODEL, UINT4
from benchmarks.peers import Finding, beside
from benchmarks.timing import Row
from experiments.common import halves_of_shakespeare, in_blocks
from gfjax.data.corpus import TextOptions
from gfjax.evaluation.calibration_text import CALIBRATION_TOKENS
from gfjax.models.pretrained import Checkpoint

SCORED_TOKENS = 2048
SEARCHED = gf.Quantizer("uint4", scale=gf.Scale(64, rule="mse"), rounding="gptq")
POLICIES = {
    "uint4": in_blocks(UINT4),
    "mxfp4": in_blocks(gf.Quantizer("mxfp4")),
    "uint4-gptq": GPTQ,
    "mxfp4-gptq": in_blocks(gf.Quantizer("mxfp4", rounding="gptq")),
    "uint4-combined": gf.Policy(
        in_blocks(SEARCHED), gf.Rule("blocks", gf.Precision(smooth="auto"))
    ),
    "w8a8-smooth": gf.Policy("w8a8", gf.Rule("blocks", gf.Precision(smooth=0.5))),
}
KLs = dict[str, float]


def _evaluate(scored: Path, seen: Path | None, *names: str) -> tuple[KLs, Cost]:
    options: list[object] = ["--text", scored, "--tokens", SCORED_TOKENS, "--json"]
    options += ["--calibration", seen] if seen else []
    for name in names:
        POLICIES[name].save(file := scored.with_name(f"{name}.yaml"))
        options += ["--policy", f"{name}={file}"]
    cost = cost_of("-m", "gfjax", "eval", MODEL, *options, cache=scored.parent)
    arms = json.loads(cost.output)["arms"]
    return {name: arms[name]["kl"] for name in names}, cost


def _kl_row(work: str, ours: float, baseline: str, theirs: float, must: float) -> Row:
    detail = f"{ours:.3g} against {theirs:.3g}"
    return Row(work, baseline, np.array([ours / theirs]), must, None, detail)


def _compare(peer: str, scored: Path, seen: Path, kl: KLs) -> Iterator[Row]:
    from benchmarks.llm_compressor import kl_of

    texts = TextOptions(seen, CALIBRATION_TOKENS), TextOptions(scored, SCORED_TOKENS)
    windows = [text.windows(Checkpoint(MODEL)) for text in texts]
    for method, names in (("gptq", ["uint4-gptq", "uint4-combined"]), ("smooth", ["w8a8-smooth"])):
        found = kl_of(method, MODEL, *windows)
        yield from (_kl_row(f"KL, {name}", kl[name], peer, found, 1.05) for name in names)


def rows() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        scored, seen = halves_of_shakespeare(Path(folder))
        nearest, plain = _evaluate(scored, None, "uint4", "mxfp4")
        kl, cost = _evaluate(scored, seen, "uint4-gptq", "mxfp4-gptq")
        for name, must in (("uint4", 0.65), ("mxfp4", 0.5)):
            ours = kl[f"{name}-gptq"]
            yield _kl_row(f"GPTQ's KL, {name}", ours, "to nearest", nearest[name], must)
        yield memory_row("eval with GPTQ", cost, "without", plain, 2)
        kl |= _evaluate(scored, seen, "uint4-combined", "w8a8-smooth")[0]
        yield from beside("llmcompressor", _compare, scored, seen, kl)
