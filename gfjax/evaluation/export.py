"""`Export`: a checkpoint's weights as a policy rounds them, and the files that say how."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError
from gfjax.evaluation.calibration_text import calibration_windows, prepared
from gfjax.evaluation.packable import in_force
from gfjax.evaluation.packing import Packing, added_bytes, as_loaded, encoded, narrowed
from gfjax.evaluation.policies import CARRIED, FACTS, POLICY, exported_with, still_to_apply
from gfjax.evaluation.served import RUNNING_ROLES
from gfjax.files import SCHEMA, to_json
from gfjax.models.decoder import Decoder, widened
from gfjax.models.packed.schemes import CONFIG_KEY
from gfjax.models.packed.tensors import Rows
from gfjax.models.packed.writing import PackedWriter, Parameters
from gfjax.models.pretrained import Checkpoint
from gfjax.models.saving import write_config, write_tensors
from gfjax.models.staged import Pretrained, for_window, resolve
from gfjax.models.their_tensors import their_tensors
from gfjax.optim.stored import rounded_params
from gfjax.optim.weights import rounded_for
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.policy.paths import leaf_paths, parent
from gfjax.progress import Progress
from gfjax.ptq.folding import Folding
from gfjax.ptq.passes import without_data
from gfjax.results.runs import environment
from gfjax.rounding.quantized import QuantizedArray

_NOT_CARRIED = ("activations", "outputs", "residual", "arithmetic", "accumulator", "keys", "values")
_TABLE, _HEAD = "embed.embedding", "head.kernel"
_DTYPES = {"bf16": jnp.dtype("bfloat16"), "fp16": jnp.dtype("float16")}


class FineTune(NamedTuple):
    arm: str
    decoder: Decoder  # with its final weights
    policy: Policy  # at the end of training
    bos: bool  # whether it was trained on windows that start with that token


class Use(NamedTuple):
    """A tensor to write. A tied table may give two."""

    name: str  # its path in the exported decoder
    path: str  # that of the parameter
    role: str


class Export:
    """To make one calibrates. `write` completes the `facts`. A fine-tune needs no policy."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        fine_tune: FineTune | None,
        policy: Policy | None,
        calibration: TextOptions,
        display: Progress,
        *,
        rule: str | float | None = None,
        packed: bool = False,
        typed: str = "POLICY",
    ) -> None:
        """`typed` stands for the policy in a message."""
        if policy is None:
            assert fine_tune is not None
            whole, sized = fine_tune.policy, fine_tune.policy.about(CARRIED)
            to_apply = whole.about(("weights", "embeddings", "smooth"))  # training applied `params`
        else:
            whole = sized = policy
            to_apply = whole if fine_tune else still_to_apply(whole, exported_with(checkpoint))
            if packed and to_apply != whole:
                raise GfjaxError(
                    f"{checkpoint.name} is an export of this policy, and to pack its weights would "
                    "round them again; give `packed=` the model that it came from"
                )
        resolved = resolve(sized, checkpoint)
        self._plan = plan = resolved.plan
        self._packing = packing = (
            Packing(checkpoint, self._planned(whole), typed) if packed else None
        )
        if policy is not None:
            display.warn("the policy", plan)
        bos = fine_tune.bos if fine_tune and calibration.bos is None else calibration.bos
        bos = checkpoint.starts_with_bos(bos) if calibration.text else None
        seen = calibration_windows(checkpoint, calibration._replace(bos=bos), [to_apply], rule)
        self._model = Pretrained(checkpoint, [], fine_tune.decoder if fine_tune else None)
        fused = packing.fused if packing else ()
        self._ready = ready = prepared("the policy", to_apply, self._model, seen, display, fused)
        self._folding = Folding(self._planned(ready.policy), checkpoint.decoder_config)
        self._precisions, self._display = for_window(ready.precisions, 0), display
        record = None
        if seen:  # with each calibrated scale as a number
            fixed = ready.policy
            whole = fixed if to_apply == whole else Policy(whole.about(CARRIED), fixed)
            # The folder may be published, and the text's whole path is the user's own affair.
            record = seen.record.model_dump() | {"text": Path(seen.record.text).name}
        whole = self._folding.rest(as_loaded(whole) if packing else whole)
        self._final = self._planned(whole)

        rows = self._planned(without_data(whole)).layers.values()
        lost = packing.not_carried if packing else {r for row in rows for r in row[-1].changes}
        self._parts = {p.path: p for p in resolved.parts(nnx.state(checkpoint.abstract))}
        self._untie = len(self._parts[_TABLE].copies) > 1
        self._added = sum(map(added_bytes, self._parts.values())) if packed else 0
        self.facts: dict[str, Any] = {
            "schema": SCHEMA,
            "model": checkpoint.name,
            "sha256": checkpoint.sha256,
            "arm": fine_tune.arm if fine_tune else None,
            "packed": packed,
            "weight_bytes": sum(part.bytes for part in self._parts.values()) + self._added,
            "not_carried": [role for role in _NOT_CARRIED if role in lost],
            "calibration": record,
            "calibration_rule": seen.rule if seen else None,
            "bos": bos,
            "policy": policy_as_data(whole),
        }

    def _planned(self, policy: Policy) -> Plan:
        return Plan.of(policy, list(self._plan.layers), evidence=self._plan.evidence)

    def write(self, folder: Path) -> None:
        source, packing = self._model.checkpoint, self._packing
        family, config = source.family, source.decoder_config
        is_tied = config.tied and not self._untie
        changes: dict[str, object] = {"tie_word_embeddings": is_tied}
        if packing:
            roles = in_force(self._final).items()
            running = {p: q for p, q in roles if p[1] in RUNNING_ROLES and packing.packs(*p)}
            writer = PackedWriter(family, config, running, is_tied=is_tied)
            size = write_tensors(writer.tensors(self._packed(packing)), folder)
            changes[CONFIG_KEY] = writer.config()
            dtype = "bfloat16" if packing.needs_bfloat16 else self._source_dtype
        else:
            tensors = ((use.name, self._values(use)) for use in self._uses())
            size, dtype = write_tensors(their_tensors(family, config, tensors), folder), "float32"
        write_config(source, folder, changes | dict.fromkeys(("dtype", "torch_dtype"), dtype))
        self.facts |= {"file_bytes": size}
        self.facts["notes"] = notes = list(self._notes())
        comment = f"The weights beside this file are rounded already. {' '.join(notes)}"
        (folder / POLICY).write_text(policy_file(self.facts["policy"], comment), "utf-8")
        (folder / FACTS).write_text(to_json(self.facts | environment()) + "\n", "utf-8")

    @functools.cached_property
    def _params(self) -> dict[str, jax.Array]:
        """In the types that the source stores."""
        params = nnx.state(self._model.decoder, nnx.Param)
        return dict(zip(leaf_paths(params), jax.tree.leaves(params), strict=True))

    @property
    def _source_dtype(self) -> str:
        config = self._model.checkpoint.config
        return config.get("dtype") or config.get("torch_dtype") or self._params[_TABLE].dtype.name

    def _uses(self) -> Iterator[Use]:
        assert self._plan.evidence is not None
        tables = self._plan.evidence.lookups
        self._display.log(f"writing {len(self._params):,} parameters")
        with self._display.bar("writing", len(self._params)) as advance:
            for done, path in enumerate(self._params):
                advance(done, path)
                if self._untie and path == _TABLE:
                    yield Use(_HEAD, path, "weights")
                yield Use(path, path, "embeddings" if path in tables else "weights")

    def _unrounded(self, path: str, role: str) -> jax.Array:
        """As that role meets it: after `params`, and for a matmul after `smooth`."""
        x = rounded_params({path: widened(self._params[path])}, self._precisions.stores)[path]
        return jnp.asarray(self._folding.smoothed(path, np.asarray(x))) if role == "weights" else x

    def _values(self, use: Use) -> np.ndarray:
        """In float32, as the matmuls and look-ups of `eval`'s first window see them."""
        (name, path, role), evidence = use, self._plan.evidence
        assert evidence is not None
        if role == "weights" and path in self._ready.arrays:
            x = self._ready.arrays[path].decode()
            x = x if name == path else x.T
        else:
            uses = evidence.uses if role == "weights" else evidence.lookups
            rounders = self._precisions.rounders or {}
            own = {layer: getattr(each, role) for layer, each in rounders.items()}
            x = rounded_for(uses.get(path), path, self._unrounded(path, role), own, self._plan)
        values = self._folding.folded(path, np.asarray(x)) if role == "weights" else np.asarray(x)
        if not np.isfinite(values).all():
            raise _not_finite(path)
        return values if name == path else values.T

    def _packed(self, packing: Packing) -> Parameters:
        beside = dict(packing.fused) | {up: gate for gate, up in packing.fused}
        for number, use in enumerate(self._uses()):
            if use.name.endswith(".bias") or not packing.packs(parent(use.name), use.role):
                formats = (
                    str(c.quantizer.format) for c in self._parts[use.path].copies if c.quantizer
                )
                dtypes = [_DTYPES[name] for name in formats if name in _DTYPES]
                yield use.name, narrowed(self._values(use), [*dtypes, self._params[use.path].dtype])
                continue
            array = self._array(use, jax.random.key(number), beside.get(use.path))
            array = array._replace(scales=jax.device_get(array.scales))
            array = self._folding.folded_array(use.name, array)
            if not (rows := Rows.of(array)).is_finite(array.quantizer.format):
                raise _not_finite(use.path)
            yield use.name, (rows, array.quantizer)

    def _array(self, use: Use, key: jax.Array, beside: str | None) -> QuantizedArray:
        name, path, role = use
        if role == "weights" and path in self._ready.arrays:
            return self._ready.arrays[path]
        quantizer = getattr(self._final.layers[parent(name)][-1], role)
        axis = 0 if path.endswith(".kernel") else 1
        other = None if beside is None else self._unrounded(beside, role)
        return encoded(self._unrounded(path, role), quantizer, axis, key, other)

    def _notes(self) -> Iterator[str]:
        facts, missing = self.facts, ", ".join(self.facts["not_carried"])
        if self._packing:
            yield (
                f"They are packed in {facts['file_bytes'] / 1e6:.4g} MB, where the source has "
                f"{self._model.source_bytes / 1e6:.4g} MB."
            )
            yield from self._packing.notes()
            if self._added:
                yield (
                    "transformers needs a byte for each code of an embedding, and a tied head's "
                    f"scales twice. That adds {self._added / 1e6:.4g} MB to the policy's size."
                )
            if missing:
                yield f"Where the policy has {missing} in 16 bits, the loader's own type decides."
        else:
            yield (
                "They are stored as float32. Packed as codes and scales, they would take "
                f"{facts['weight_bytes'] / 1e6:.4g} MB."
            )
            if missing:
                yield (
                    f"A folder of weights cannot carry the rounding of {missing}: whatever loads "
                    "it leaves those unrounded, and so will not give the policy's loss."
                )
        if self._untie:
            yield "The head and the embedding are rounded differently, so each is stored."
        if seen := facts["calibration"]:
            yield f"The calibration took {seen['tokens']:,} tokens of {seen['text']}."
        rows = self._plan.layers.values()
        formats = (q for row in rows for q in (row[-1].weights, row[-1].embeddings))
        if any(quantizer and quantizer.rounding == "stochastic" for quantizer in formats):
            yield "Stochastic rounding was drawn once, where `eval` draws for each window."


def _not_finite(path: str) -> GfjaxError:
    return GfjaxError(f"the policy makes {path} Inf or NaN; give it a wider format or a scale")
