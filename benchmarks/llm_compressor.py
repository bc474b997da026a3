"""llm-compressor's side of a race. As a command, it takes METHOD MODEL WINDOWS.npy OUT."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

_UINT4 = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 64}
_BLOCKS = {"targets": "Linear", "ignore": ["lm_head"]}
RECIPES: dict[str, Callable[[], list[Any]]] = {
    "gptq": lambda: [
        GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": _UINT4}}, **_BLOCKS)
    ],
    "smooth": lambda: [
        SmoothQuantModifier(smoothing_strength=0.5),
        QuantizationModifier(scheme="W8A8", **_BLOCKS),
    ],
    "smooth+gptq": lambda: [  # its own recipe for W8A8
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(scheme="W8A8", **_BLOCKS),
    ],
}


def quantized(method: str, folder: str, windows: np.ndarray) -> Any:
    """With its defaults, in float32. The model's forward pass rounds as the recipe says."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    masks = np.ones_like(windows).tolist()
    oneshot(
        model=model,
        processor=PreTrainedTokenizerFast.from_pretrained(folder),
        dataset=Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": masks}),
        recipe=RECIPES[method](),
        num_calibration_samples=len(windows),
        shuffle_calibration_samples=False,
    )
    return model


def kl_of(method: str, folder: str, seen: np.ndarray, scored: np.ndarray) -> float:
    """From the float32 model's predictions, as `gfjax eval` measures it."""
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    models, found = (plain, quantized(method, folder, seen)), []
    with torch.no_grad():
        for window in torch.tensor(scored.tolist()):
            p, q = (model(window[None]).logits[0, :-1].log_softmax(-1) for model in models)
            found.append(float((p.exp() * (p - q)).sum(-1).mean()))
    return float(np.mean(found))


if __name__ == "__main__":
    method, folder, windows, out = sys.argv[1:]
    quantized(method, folder, np.load(windows)).save_pretrained(out, save_compressed=True)
