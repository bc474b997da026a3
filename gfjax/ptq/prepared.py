"""A checkpoint after the passes that a policy needs, as `eval` and `export` run it."""

import contextlib
import dataclasses
import hashlib
import io
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gfjax.errors import GfjaxError
from gfjax.files import cache_folder, fingerprint, read_array, sha256_of, write_file
from gfjax.models.other_families import Imported
from gfjax.models.staged import Pretrained, Weights, tokens_sha256
from gfjax.optim.resolved import Precisions
from gfjax.policy import Policy
from gfjax.policy.export import policy_as_data
from gfjax.ptq.base import ModelOnData, OnStep, Options, Quantization, Rounded
from gfjax.ptq.passes import OnArguments, OnWindows, passes_for, run_passes, without_data
from gfjax.rounding.quantized import QuantizedArray

# Raise it with any change that moves GPTQ's weights, or a forward pass.
_VERSION = 3
_MOST_BYTES = 2**31


class Prepared(NamedTuple):
    policy: Policy  # with each calibrated scale as a number, and the factors of `smooth`
    precisions: Precisions  # in which GPTQ's weights are not rounded again
    weights: Weights  # GPTQ's
    arrays: Mapping[str, QuantizedArray]  # by path, their codes. Under `smooth`, those of s · w.


def needs_text(policy: Policy) -> bool:
    return bool(passes_for(policy))


def prepare(
    policy: Policy,
    model: Pretrained | Imported,
    on_step: OnStep,
    fused: Collection[Sequence[str]] = (),
    rule: str | float = "max",
) -> Prepared:
    """The model's windows are the calibration text. `fused` and `rule` are as in `Options`."""
    found = Quantization(policy)
    if needs_text(policy):
        text = tokens_sha256(model.windows), list(map(len, model.windows))
        options = Options(rule, on_step=on_step, fused=fused)
        on_data = OnArguments(model.programs()) if isinstance(model, Imported) else OnWindows(model)
        found = run_cached(on_data, [model.weights_sha256, text], policy, options)
    resolved = model.resolve(without_data(found.policy))
    assert resolved.plan.evidence is not None
    firsts = {path: use.layers[0] for path, use in resolved.plan.evidence.uses.items() if use}
    arrays = {path: found.arrays[k][0] for path, k in firsts.items() if k in found.arrays}
    return Prepared(found.policy, resolved.precisions(1.0), found.params, arrays)


def run_cached(
    model: ModelOnData, identity: object, policy: Policy, options: Options
) -> Quantization:
    """The passes, with GPTQ's cache. `identity` is plain data that names weights and text."""
    settings = policy_as_data(policy), options.rule, sorted(map(list, options.fused))
    key = fingerprint([_VERSION, identity, *settings])
    return run_passes(model, policy, dataclasses.replace(options, cache=GptqCache(key)))


def _read(file: Path) -> Rounded:
    weight: Any = read_array(file)
    rest = np.fromfile(file, np.uint8, offset=weight.offset + weight.nbytes)
    return Rounded(weight, dict(np.load(io.BytesIO(rest.tobytes()))))


class GptqCache(dict[str, Rounded]):
    """By path, GPTQ's weights for one model, text and policy, in a folder of bounded size.

    A file is the weight as .npy, and then its parts as .npz. Weights are memory-mapped, unless they
    could not be stored. A file's name holds a hash of its content, and a damaged one is left out.
    Commands that run at once need no lock: a file appears whole, a mapped one outlives its removal,
    and whatever is missing is made again.
    """

    def __init__(self, key: str) -> None:
        self._folder = cache_folder() / "gptq" / key
        for file in self._folder.glob("*.*.npy"):
            path = file.name.rsplit(".", 2)[0]
            with contextlib.suppress(GfjaxError, OSError):  # a cache may be read-only
                if file == self._file(path, sha256_of(file)):
                    super().__setitem__(path, _read(file))
                    os.utime(file)
                else:
                    file.unlink()

    def _file(self, path: str, sha256: str) -> Path:
        return self._folder / f"{path}.{fingerprint([self._folder.name, path, sha256])}.npy"

    def __setitem__(self, path: str, rounded: Rounded) -> None:
        content, parts = io.BytesIO(), io.BytesIO()
        np.save(content, rounded.weight)
        np.savez(parts, allow_pickle=False, **rounded.parts)
        content.write(parts.getbuffer())
        file = self._file(path, hashlib.sha256(content.getbuffer()).hexdigest())
        with contextlib.suppress(GfjaxError, OSError):
            write_file(file, content.getvalue())
            rounded = rounded._replace(weight=read_array(file))
        super().__setitem__(path, rounded)
        self._make_room()

    def _make_room(self) -> None:
        """Removes the other entries that were used longest ago. This one stays, however large."""
        found = []
        for folder, _, names in os.walk(self._folder.parent):
            for file in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another command has removed it
                    facts = file.stat()
                    found.append((facts.st_mtime_ns, facts.st_size, file))
        excess = sum(size for _, size, _ in found) - _MOST_BYTES
        for _, size, file in sorted(found):
            if excess > 0 and file.parent != self._folder:
                excess -= size
                with contextlib.suppress(OSError):
                    file.unlink()
                    file.parent.rmdir()  # which only an empty folder allows
