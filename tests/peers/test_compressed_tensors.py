"""Our formats against compressed-tensors' own fake quantization."""

import numpy as np
import pytest

import gfjax as gf
from gfjax.models.packed.schemes import from_arguments
from tests.support import normal

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("bits", [4, 8])
def test_a_full_range_is_its_symmetric_scheme(bits):
    import torch
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    w = torch.from_numpy(normal(0, 256, 512) ** 3)
    args = QuantizationArgs(num_bits=bits, symmetric=True, strategy="group", group_size=128)
    scale, zero = calculate_qparams(*w.reshape(256, -1, 128).aminmax(dim=-1), args)
    ours = gf.quantize(w.numpy(), f"int{bits}_full", scale=gf.Scale(block=128))
    np.testing.assert_array_equal(ours, fake_quantize(w, scale, zero, args))


def test_the_symmetric_recipe_is_its_w4a16():
    from compressed_tensors.quantization import preset_name_to_scheme

    theirs = preset_name_to_scheme("W4A16", ["Linear"]).weights
    fmt = f"int{theirs.num_bits}_full" if theirs.symmetric else f"uint{theirs.num_bits}"
    expected = gf.Quantizer(fmt, scale=gf.Scale(block=theirs.group_size))
    assert gf.Policy.load("configs/recipes/w4a16-sym.yaml").precision("up").weights == expected


@pytest.mark.parametrize(
    "preset", ["W8A8", "W4A4", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8", "asymmetric"]
)
def test_a_folders_dynamic_activations_are_rounded_as_it_rounds_them(preset):
    import torch
    from compressed_tensors.quantization import (
        QuantizationArgs,
        fake_quantize,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    if preset == "asymmetric":
        args = QuantizationArgs(symmetric=False, strategy="token", dynamic=True)
    else:
        args = preset_name_to_scheme(preset, ["Linear"]).input_activations
    x = torch.from_numpy(normal(0, 16, 256) ** 3)
    theirs = fake_quantize(x, *compute_dynamic_scales_and_zp(x, args, None), args)
    quantizer = from_arguments(args.model_dump(mode="json"), is_weight=False)
    np.testing.assert_array_equal(gf.quantize(x.numpy(), quantizer), theirs)
