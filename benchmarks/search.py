"""The README's search, beside that of the first release, each with an empty cache."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gfjax as gf
from benchmarks.commands import ROOT, cost_of
from benchmarks.peers import Finding
from benchmarks.timing import Row, versus
from benchmarks.trees import FIRST, beside_release
from experiments.common import MODELS, shakespeare

MODEL = MODELS["pythia-70m"]


def searched(tree: Path) -> tuple[np.ndarray, float]:
    """Its seconds, and the winner's bits."""
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "out")
        options = ("--text", shakespeare(), "--max-kl", 0.005, "--out", out)
        cost = cost_of("-m", "gfjax", "search", MODEL, *options, cache=Path(name), tree=tree)
        return np.array([cost.seconds]), json.loads((out / "results.json").read_bytes())["bits"]


def compare(first: Path) -> Iterator[Finding]:
    gf.models.load_pretrained(MODEL)  # so that neither waits for the download
    (ours, bits), (theirs, first_bits) = searched(ROOT), searched(first)
    yield versus("search of pythia-70m", ours, f"{FIRST}'s", theirs, 0.5)
    detail = f"{bits:.4g} bits, and {first_bits:.4g} in {FIRST}"
    yield Row("its winner", "11.6 bits", np.array([bits / 11.6]), 1, None, detail)


def rows() -> Iterator[Finding]:
    return beside_release(FIRST, compare)
