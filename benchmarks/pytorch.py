"""A forward pass of an imported encoder in mxfp8, beside PyTorch's own in float32."""

from collections.abc import Iterator

import jax
import numpy as np

import gfjax as gf
from benchmarks.peers import Absent
from benchmarks.timing import Row, race, versus

BATCH, LENGTH = 8, 128


def rows() -> Iterator[Row | Absent]:
    try:
        import torch
        import transformers
    except ImportError as error:
        yield Absent("PyTorch", str(error))
        return
    torch.manual_seed(0)
    module = transformers.DistilBertModel(transformers.DistilBertConfig()).eval()
    apply, params = gf.from_torch(module)
    ids = np.random.default_rng(0).integers(module.config.vocab_size, size=(BATCH, LENGTH))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    tensors = {name: torch.tensor(x) for name, x in batch.items()}
    low = jax.jit(gf.simulate(apply, "mxfp8"))

    @torch.inference_mode()
    def theirs() -> None:
        module(**tensors)

    ours = {"mxfp8": lambda: low(params, batch), "float32": lambda: apply(params, batch)}
    t = race({**ours, "torch": theirs}, rounds=15)
    yield versus("imported DistilBERT, mxfp8", t["mxfp8"], "PyTorch, float32", t["torch"], 2, 1.2)
    yield versus("imported DistilBERT, float32", t["float32"], "PyTorch, float32", t["torch"])
