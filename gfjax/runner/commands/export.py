"""`export`: a Hugging Face folder whose weights are the values that a policy rounds them to."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from gfjax.errors import GfjaxError
from gfjax.evaluation.calibration_text import CalibrationOptions
from gfjax.files import PathLike, as_path, to_json
from gfjax.models.decoder import Decoder, widened
from gfjax.models.pretrained import Checkpoint
from gfjax.models.saving import Tensors, save_checkpoint
from gfjax.models.staged import Pretrained, for_window, resolve
from gfjax.optim.sizes import parts_of
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.policy.paths import leaf_paths
from gfjax.progress import Progress
from gfjax.ptq.calibration import without_data
from gfjax.ptq.prepared import Prepared
from gfjax.results.runs import final_numbers
from gfjax.runner.commands.evaluate import calibration_record, prepared, read_policy
from gfjax.runner.commands.report import finished_run, load_model
from gfjax.runner.model.learned import final_policy
from gfjax.runner.store.exports import (
    CARRIED,
    FACTS,
    POLICY,
    check_free,
    exported_with,
    filling,
    still_to_apply,
)
from gfjax.runner.store.folder import MANIFEST, environment
from gfjax.runner.store.runs import RunStore

SCHEMA = 1
_NOT_CARRIED = ("activations", "outputs", "residual", "arithmetic", "accumulator", "keys", "values")


def export(
    model: PathLike,
    out: PathLike,
    *,
    policy: object = None,
    arm: str | None = None,
    seed: int | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    context: int | None = None,
    bos: bool | None = None,
    revision: str | None = None,
    progress: bool = True,
    calibration_field: str | None = None,
    calibration_dtype: str | None = None,
) -> dict[str, Any]:
    """Writes a Hugging Face folder whose float32 weights are the values that a policy gives.

    The roles `weights`, `embeddings` and `params` are in the weights. The whole policy is beside
    them, in policy.yaml, and gfjax.json has what is returned. An export that fails leaves nothing.

    Args:
        model: A pretrained model, as for `evaluate`; or with `arm`, the folder of a fine-tune.
        out: A folder that does not exist yet, or is empty.
        policy: A `Policy`, or one as `evaluate` takes it. For a fine-tune it takes the place of
            the arm's own, which is the default.
        arm: For a fine-tune: the arm whose final weights to take.
        seed: That arm's. By default the first.
        calibration, calibration_tokens, calibration_field, calibration_dtype: As for `evaluate`.
        context, bos, revision, progress: As for `evaluate`. A fine-tune's own `bos` is the default.

    Returns:
        `weight_bytes`, which is the model's size once its codes are packed; `not_carried`, the
        policy's roles that no folder of weights can hold; `calibration` and `bos`, as in the
        results of `evaluate`; and `notes` in words.

    >>> tiny = "tests/promises/schema-1/tiny"
    >>> gf.runner.export(tiny, folder / "w8a8", policy="w8a8", progress=False)["not_carried"]
    ['activations']
    """
    target, display = as_path(out), Progress(progress)
    check_free(target)
    if arm is None and (policy is None or (as_path(model) / MANIFEST).is_file()):
        raise GfjaxError("give --policy for a pretrained model, or --arm for a run's folder")
    if (seed is not None and arm is None) or (revision and arm is not None):
        raise GfjaxError("--seed goes with --arm, and --revision with a model on the hub")
    if calibration is not None and policy is None:
        raise GfjaxError("--calibration goes with --policy; an arm's own policy needs no text")
    if arm is None:
        checkpoint, trained_with, fine_tuned = Checkpoint(model, revision), Policy(), None
    else:
        checkpoint, trained_with, fine_tuned, had_bos = _fine_tune(model, arm, seed)
        bos = had_bos if bos is None else bos
    if policy is None:
        whole, sized = trained_with, trained_with.about(CARRIED)
        to_apply = whole.about(("weights", "embeddings"))  # training has applied `params`
    else:
        whole = sized = read_policy(str(policy), policy)
        to_apply = still_to_apply(whole, exported_with(checkpoint)) if arm is None else whole
    resolved = resolve(sized, checkpoint)
    if policy is not None:
        display.warn("the policy", resolved.plan)
    options = CalibrationOptions(
        calibration, calibration_tokens, calibration_field, calibration_dtype
    )
    bos = checkpoint.starts_with_bos(bos) if calibration else None
    seen = options.read(checkpoint, [to_apply], context, bool(bos))
    pretrained = Pretrained(checkpoint, [], fine_tuned)
    ready = prepared("the policy", to_apply, pretrained, seen, display)
    if seen:  # with each calibrated scale as a number
        whole = ready.policy if to_apply == whole else Policy(whole.about(CARRIED), ready.policy)

    assert resolved.plan.evidence is not None
    plan = Plan.of(without_data(whole), list(resolved.plan.layers), evidence=resolved.plan.evidence)
    used = {role for row in plan.layers.values() for role in row[-1].changes}
    parts = list(parts_of(nnx.state(checkpoint.abstract), resolved.plan, resolved.storage))
    untie = any(len(part.copies) > 1 for part in parts)
    facts: dict[str, Any] = {
        "schema": SCHEMA,
        "model": checkpoint.name,
        "sha256": checkpoint.sha256,
        "arm": arm,
        "weight_bytes": sum(part.bytes for part in parts),
        "not_carried": [role for role in _NOT_CARRIED if role in used],
        "calibration": None,
        "bos": bos,
        "policy": policy_as_data(whole),
    }
    if seen:  # the folder may be published, and the text's whole path is the user's own affair
        facts["calibration"] = calibration_record(seen).model_dump() | {
            "text": Path(seen.path).name
        }
    facts["notes"] = _notes(resolved.plan, facts, untie)
    with filling(target) as scratch:
        tensors = _rounded(pretrained.decoder, resolved.plan, ready, untie)
        save_checkpoint(checkpoint, tensors, scratch, untie=untie)
        comment = "The weights beside this file are rounded already. " + " ".join(facts["notes"])
        (scratch / POLICY).write_text(policy_file(facts["policy"], comment), "utf-8")
        (scratch / FACTS).write_text(to_json(facts | environment()) + "\n", "utf-8")
    return facts


def _fine_tune(
    folder: PathLike, arm: str, seed: int | None
) -> tuple[Checkpoint, Policy, Any, bool]:
    """With its weights, and whether it was trained on windows that start with BOS."""
    experiment, manifest, _, outcome = finished_run(RunStore(folder), arm, seed)
    if (checkpoint := experiment.origin.checkpoint) is None:
        raise GfjaxError(
            f"{folder} is no fine-tune of a pretrained model, so transformers has no architecture "
            "for it; gf.runner.load_model gives its weights"
        )
    policy = final_policy(experiment.arms[arm].plan, final_numbers(outcome.learned))
    return checkpoint, policy, load_model(folder, arm, seed=seed), "bos" in manifest["data"]


def _rounded(decoder: Decoder, plan: Plan, ready: Prepared, untie: bool) -> Tensors:
    """One parameter at a time, as the matmuls and look-ups of `eval`'s first window see it."""
    assert plan.evidence is not None
    rounders, stores = for_window(ready.precisions, 0)
    by_role = {"weights": plan.evidence.uses, "embeddings": plan.evidence.lookups}

    def in_role(path: str, x: jax.Array, role: str) -> np.ndarray:
        use = by_role[role].get(path)
        rounder = getattr((rounders or {})[use.layers[0]], role) if use else None
        if rounder and rounder.kernel.hadamard:
            raise GfjaxError(
                "a Hadamard transform rounds rotated weights, which only a model that rotates "
                "its activations can use; leave `hadamard` out"
            )
        if role == "weights" and path in ready.weights:
            rounded = ready.weights[path]
        else:
            rounded = np.asarray(rounder.apply(x, use.axes) if use and rounder else x)
        if not np.isfinite(rounded).all():
            raise GfjaxError(
                f"the policy makes {path} Inf or NaN; give it a wider format or a scale"
            )
        return rounded

    params = nnx.state(decoder, nnx.Param)
    for path, x in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
        x = rounded_params({path: widened(x)}, stores)[path]
        if untie and path == "embed.embedding":
            yield "head.kernel", in_role(path, x, "weights").T
        yield path, in_role(path, x, "embeddings" if path in by_role["embeddings"] else "weights")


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
