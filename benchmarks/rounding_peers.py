"""Rounding 2^24 float32 values beside each peer: to GF16, or to what the peer has in its place."""

import functools
import os
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gfjax as gf
from benchmarks.peers import Finding, Note, beside, differences
from benchmarks.rounding import in_place, values
from benchmarks.timing import race, versus
from gfjax.testing.vectors import rounding_cases


class Entry(NamedTuple):
    """A peer's way to round to a format."""

    name: str
    fmt: str | gf.Quantizer
    function: Callable[[Any], Any]
    jitted: bool = False  # else it takes a NumPy array
    read: Callable[[Any], Any] = np.asarray  # not timed
    must: float | None = None
    aim: float | None = None


def _gfloat() -> Iterator[Entry]:
    import gfloat

    gf16 = gfloat.FormatInfo(
        "gf16",
        k=16,
        precision=10,
        bias=31,
        has_nz=True,
        domain=gfloat.Domain.Extended,
        num_high_nans=2**9 - 1,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )

    def rounded(x: jax.Array) -> jax.Array:
        with warnings.catch_warnings(action="ignore"):  # it asks for int64, and int32 serves
            return gfloat.round_ndarray(gf16, x)

    yield Entry("gfloat under jit", "gf16", rounded, jitted=True, must=20, aim=30)


def _ml_dtypes() -> Iterator[Entry]:
    import ml_dtypes

    for fmt, dtype in (("bf16", ml_dtypes.bfloat16), ("e4m3", ml_dtypes.float8_e4m3fn)):
        yield Entry("ml_dtypes", fmt, lambda x, dtype=dtype: x.astype(dtype).astype(np.float32))


def _qwix() -> Iterator[Entry]:
    import qwix

    def rounded(x: jax.Array) -> jax.Array:
        return qwix.dequantize(qwix.quantize(x, jnp.float8_e4m3fn))

    fmt = gf.Quantizer("e4m3", scale="tensor")
    yield Entry("Qwix under jit", fmt, rounded, jitted=True, must=1 / 0.7, aim=1 / 0.4)


def _pychop() -> Iterator[Entry]:
    import pychop

    chop = pychop.Chop(6, 9)  # its JAX backend, compiled, is the quickest that it has
    yield Entry("pychop under jit", "gf16", lambda x: chop(x), jitted=True)


def _qtorch() -> Iterator[Entry]:
    # Its first import builds C++ with ninja, which pip put beside this Python.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    import torch
    from qtorch.quant import float_quantize

    yield Entry("QPyTorch", "gf16", lambda x: float_quantize(torch.from_numpy(x), 6, 9, "nearest"))


def _apytypes() -> Iterator[Entry]:
    from apytypes import APyFloatArray

    convert = functools.partial(APyFloatArray.from_array, exp_bits=6, man_bits=9)
    yield Entry("APyTypes", "gf16", convert, read=APyFloatArray.to_numpy)


def _torch() -> Iterator[Entry]:
    import torch

    for fmt, dtype in (("bf16", torch.bfloat16), ("e4m3", torch.float8_e4m3fn)):
        yield Entry("PyTorch", fmt, lambda x, dtype=dtype: torch.from_numpy(x).to(dtype).float())


def _torchao() -> Iterator[Entry]:
    import torch
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def nvfp4(rows: torch.Tensor) -> NVFP4Tensor:
        scale = per_tensor_amax_to_scale(rows.abs().max())
        return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale)

    def rounded(encode: Callable[[torch.Tensor], Any], x: np.ndarray) -> torch.Tensor:
        whole = np.pad(x, (0, -len(x) % 32)) if len(x) % 32 else x
        encoded = encode(torch.from_numpy(whole).view(-1, 32))
        return encoded.dequantize(torch.float32).ravel()[: len(x)]

    encoders = {
        "mxfp8": functools.partial(MXTensor.to_mx, elem_dtype=torch.float8_e4m3fn),
        "mxfp4": functools.partial(MXTensor.to_mx, elem_dtype=torch.float4_e2m1fn_x2),
        "nvfp4": nvfp4,
    }
    for fmt, encode in encoders.items():
        yield Entry("torchao", fmt, functools.partial(rounded, encode))


PEERS = {
    "gfloat": _gfloat,
    "ml_dtypes": _ml_dtypes,
    "qwix": _qwix,
    "pychop": _pychop,
    "qtorch": _qtorch,
    "apytypes": _apytypes,
    "torch": _torch,
    "torchao": _torchao,
}


def _hard_inputs(quantizer: gf.Quantizer) -> dict[str, np.ndarray]:
    fmt = quantizer.format
    groups = {
        kind: np.array(cases, np.float32).ravel()
        for kind, cases in rounding_cases(fmt, 0, seed=0).items()
        if cases
    }
    if quantizer.scale:  # the largest value makes the scale 1, so that ties stay ties
        top = np.float32(fmt.largest)
        groups |= {kind: np.append(groups[kind], top) for kind in ("ties", "exact", "underflow")}
    return groups


def _compare(peer: str, entry: Entry, x: np.ndarray) -> Iterator[Note]:
    function = jax.jit(entry.function) if entry.jitted else entry.function
    quantizer, agreed = gf.Quantizer(entry.fmt), []
    for kind, inputs in {"normal draws": x, **_hard_inputs(quantizer)}.items():
        with np.errstate(all="ignore"):
            theirs = np.asarray(entry.read(function(inputs.copy())), np.float32)
        if text := differences(gf.quantize(inputs, quantizer), theirs, inputs):
            yield Note(peer, f"round to {quantizer}, {kind}", text)
        else:
            agreed.append(kind)
    if agreed:
        yield Note(peer, f"round to {quantizer}", f"the same bits on: {', '.join(agreed)}")


def _race(peer: str, entries: Callable[[], Iterator[Entry]], x: np.ndarray) -> Iterator[Finding]:
    for entry in entries():
        yield from _compare(peer, entry, x)
        ours = functools.partial(gf.quantize, fmt=entry.fmt)
        if entry.jitted:
            work, pair = "", (in_place(ours, x), in_place(entry.function, x))
        else:  # the peer allocates its result, so we do too
            fresh = functools.partial(jax.jit(ours), jnp.array(x))
            work, pair = ", new buffer", (fresh, functools.partial(entry.function, x))
        t = race(dict(zip(("ours", "peer"), pair, strict=True)), rounds=9)
        work = f"round to {entry.fmt}{work}"
        yield versus(work, t["ours"], entry.name, t["peer"], entry.must, entry.aim, faster=True)


def rows() -> Iterator[Finding]:
    x = values()
    for package, entries in PEERS.items():
        yield from beside(package, _race, entries, x)
