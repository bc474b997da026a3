"""`Export`: a checkpoint's weights as a policy rounds them, and the files that say how."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError
from gfjax.evaluation.calibration_text import calibration_windows, prepared
from gfjax.evaluation.policies import CARRIED, FACTS, POLICY, exported_with, still_to_apply
from gfjax.files import SCHEMA, to_json
from gfjax.models.decoder import Decoder, widened
from gfjax.models.pretrained import Checkpoint
from gfjax.models.saving import Tensors, save_checkpoint
from gfjax.models.staged import Pretrained, for_window, resolve
from gfjax.optim.stored import rounded_params
from gfjax.optim.weights import rounded_for
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.policy.paths import leaf_paths
from gfjax.progress import Progress
from gfjax.ptq.passes import without_data
from gfjax.results.runs import environment

_NOT_CARRIED = ("activations", "outputs", "residual", "arithmetic", "accumulator", "keys", "values")


class FineTune(NamedTuple):
    arm: str
    decoder: Decoder  # with its final weights
    policy: Policy  # at the end of training
    bos: bool  # whether it was trained on windows that start with that token


class Export:
    """To make one calibrates, and finds the `facts`. Only a fine-tune may come with no policy."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        fine_tune: FineTune | None,
        policy: Policy | None,
        calibration: TextOptions,
        display: Progress,
    ) -> None:
        if policy is None:
            assert fine_tune is not None
            whole, sized = fine_tune.policy, fine_tune.policy.about(CARRIED)
            to_apply = whole.about(("weights", "embeddings"))  # training has applied `params`
        else:
            whole = sized = policy
            to_apply = whole if fine_tune else still_to_apply(whole, exported_with(checkpoint))
        resolved = resolve(sized, checkpoint)
        self._plan = plan = resolved.plan
        if policy is not None:
            display.warn("the policy", plan)
        bos = fine_tune.bos if fine_tune and calibration.bos is None else calibration.bos
        bos = checkpoint.starts_with_bos(bos) if calibration.text else None
        seen = calibration_windows(checkpoint, calibration._replace(bos=bos), [to_apply])
        self._model = Pretrained(checkpoint, [], fine_tune.decoder if fine_tune else None)
        self._ready = ready = prepared("the policy", to_apply, self._model, seen, display)
        record = None
        if seen:  # with each calibrated scale as a number
            fixed = ready.policy
            whole = fixed if to_apply == whole else Policy(whole.about(CARRIED), fixed)
            # The folder may be published, and the text's whole path is the user's own affair.
            record = seen.record.model_dump() | {"text": Path(seen.record.text).name}

        layers = Plan.of(without_data(whole), list(plan.layers), evidence=plan.evidence).layers
        used = {role for row in layers.values() for role in row[-1].changes}
        parts = list(resolved.parts(nnx.state(checkpoint.abstract)))
        self._untie = any(len(part.copies) > 1 for part in parts)
        self.facts: dict[str, Any] = {
            "schema": SCHEMA,
            "model": checkpoint.name,
            "sha256": checkpoint.sha256,
            "arm": fine_tune.arm if fine_tune else None,
            "weight_bytes": sum(part.bytes for part in parts),
            "not_carried": [role for role in _NOT_CARRIED if role in used],
            "calibration": record,
            "bos": bos,
            "policy": policy_as_data(whole),
        }
        self.facts["notes"] = _notes(plan, self.facts, self._untie)

    def write(self, folder: Path) -> None:
        save_checkpoint(self._model.checkpoint, self._tensors(), folder, untie=self._untie)
        notes = " ".join(self.facts["notes"])
        comment = f"The weights beside this file are rounded already. {notes}"
        (folder / POLICY).write_text(policy_file(self.facts["policy"], comment), "utf-8")
        (folder / FACTS).write_text(to_json(self.facts | environment()) + "\n", "utf-8")

    def _tensors(self) -> Tensors:
        """One parameter at a time, as the matmuls and look-ups of `eval`'s first window see it."""
        plan, ready = self._plan, self._ready
        assert plan.evidence is not None
        rounders, stores = for_window(ready.precisions, 0)
        uses = {"weights": plan.evidence.uses, "embeddings": plan.evidence.lookups}

        def in_role(path: str, x: jax.Array, role: str) -> np.ndarray:
            if role == "weights" and path in ready.weights:
                rounded = ready.weights[path]
            else:
                own = {layer: getattr(each, role) for layer, each in (rounders or {}).items()}
                rounded = np.asarray(rounded_for(uses[role].get(path), path, x, own, plan))
            if not np.isfinite(rounded).all():
                raise GfjaxError(
                    f"the policy makes {path} Inf or NaN; give it a wider format or a scale"
                )
            return rounded

        params = nnx.state(self._model.decoder, nnx.Param)
        for path, x in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
            x = rounded_params({path: widened(x)}, stores)[path]
            if self._untie and path == "embed.embedding":
                yield "head.kernel", in_role(path, x, "weights").T
            yield path, in_role(path, x, "embeddings" if path in uses["embeddings"] else "weights")


def _notes(plan: Plan, facts: dict[str, Any], untie: bool) -> list[str]:
    notes = [
        "They are stored as float32. Packed as codes and scales, they would take "
        f"{facts['weight_bytes'] / 1e6:.4g} MB."
    ]
    if missing := ", ".join(facts["not_carried"]):
        notes.append(
            f"A folder of weights cannot carry the rounding of {missing}: whatever loads it "
            "leaves those unrounded, and so will not give the policy's loss."
        )
    if untie:
        notes.append("The head and the embedding are rounded differently, so each is stored.")
    if seen := facts["calibration"]:
        notes.append(f"The calibration took {seen['tokens']:,} tokens of {seen['text']}.")
    formats = (q for row in plan.layers.values() for q in (row[-1].weights, row[-1].embeddings))
    if any(quantizer and quantizer.rounding == "stochastic" for quantizer in formats):
        notes.append("Stochastic rounding was drawn once, where `eval` draws for each window.")
    return notes
