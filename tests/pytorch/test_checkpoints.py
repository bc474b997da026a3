"""Real checkpoints, which are downloaded: their plans, and schedules checked on unseen inputs."""

import re

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

import gfjax as gf
from tests.pytorch.architectures import as_tensors, assert_close, torch, transformers
from tests.support import ROOT

pytestmark = pytest.mark.peers


def kl(reference, logits):
    p, q = (torch.tensor(np.asarray(x)).double().log_softmax(-1) for x in (reference, logits))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def logits_of(module, batch):
    with torch.no_grad():
        return module(**as_tensors(batch)).logits


def check_schedule(module, apply, batches, found, schedule):
    """PyTorch, with the schedule's weights, must measure the KL that the search verified."""
    params, first = batches[0]
    plan = gf.plan(apply, schedule, params, first)
    kinds = torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d
    own = {name for name, layer in module.named_modules() if isinstance(layer, kinds)}
    assert own == {name for name in plan.layers if "matmul" not in name}
    assert found["met"]
    before = logits_of(module, batches[1][1])
    assert_close(apply(*batches[1])["logits"], before)
    for name, x in gf.optim.round_params(params, plan, role="weights").items():
        if name.endswith("embed_tokens.weight"):  # only the head's use of it is rounded
            module.proj_out.weight = torch.nn.Parameter(torch.tensor(np.asarray(x)))
        else:
            module.state_dict()[name].copy_(torch.tensor(np.asarray(x)))
    measured = kl(before, logits_of(module, batches[1][1]))
    assert measured == pytest.approx(found["values"][0], rel=0.01)


def search(module, inputs, folder, formats):
    apply, params = gf.from_torch(module)
    batches = [(params, each) for each in inputs]
    options = {"args": batches[0], "held_out": batches[1:], "formats": formats, "scan": "direct"}
    found = gf.runner.search(apply, folder, role="weights", max_kl=0.1, **options)

    check_schedule(module, apply, batches, found, gf.Policy.load(folder / "policy.yaml"))


def test_the_guide_runs_on_distilbert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/pytorch.md").read_text("utf-8"), {}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.M):
            exec(code, names)
    module, apply, batches = names["module"], names["apply"], names["batches"]
    assert_close(apply(names["better"], batches[0][1])["logits"], logits_of(module, batches[0][1]))
    names["load"](names["params"])
    check_schedule(module, apply, batches, names["found"], names["schedule"])


def test_resnet_50_on_crops_of_two_photographs(tmp_path):
    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = (np.stack(load_sample_images().images).astype(np.float32) / 255 - 0.45) / 0.225
    corners = np.random.default_rng(0).integers(0, (427 - 288, 640 - 288), (10, 2))
    crops = [photos[:, y : y + 288 : 3, x : x + 288 : 3].transpose(0, 3, 1, 2) for y, x in corners]
    inputs = [{"pixel_values": np.concatenate(crops[i : i + 2])} for i in range(0, 10, 2)]
    search(module, inputs, tmp_path, "mxint8,fp32")


def test_whisper_tiny_on_gliding_tones(tmp_path):
    name = "openai/whisper-tiny"
    module = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor, seconds = transformers.WhisperProcessor.from_pretrained(name), np.arange(32e3) / 16e3
    inputs = []
    for i, word in enumerate(("north", "south", "east", "west")):
        tone = np.sin(2 * np.pi * (200 + 40 * i + 100 * seconds) * seconds)
        features = processor(tone, sampling_rate=16000, return_tensors="np")["input_features"]
        text = f"The road runs {word} along the river, and then it climbs into the hills."
        ids = processor.tokenizer(text, return_tensors="np")["input_ids"]
        inputs.append({"input_features": features, "decoder_input_ids": ids})
    search(module, inputs, tmp_path, "mxfp4,fp32")
