"""How the peak memory of a packed export grows with a model's weights, with GPTQ and without."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.gptq import GPTQ, MODEL, UINT4, export
from benchmarks.timing import Row
from experiments.common import halves_of_shakespeare, in_blocks

LARGER = "HuggingFaceTB/SmolLM2-360M"


def rows() -> Iterator[Row]:
    files = (Path(hf_hub_download(model, "model.safetensors")) for model in (MODEL, LARGER))
    few, many = (file.stat().st_size for file in files)
    with tempfile.TemporaryDirectory() as folder:
        _, text = halves_of_shakespeare(Path(folder))
        ways = {"to nearest": (in_blocks(UINT4),), "with GPTQ": (GPTQ, "--calibration", text)}
        for way, arguments in ways.items():
            small, large = (export(model, *arguments) for model in (MODEL, LARGER))
            ratio, growth = np.array([large.gigabytes / small.gigabytes]), many / few
            work = f"packed export {way}, {growth:.3g}× the weights, peak memory"
            yield Row(work, MODEL, ratio, growth, None, f"{large} against {small}")
