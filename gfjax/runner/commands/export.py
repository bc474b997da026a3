"""`export`: a Hugging Face folder whose weights are the values that a policy rounds them to."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from gfjax.analysis.calibration import without_data
from gfjax.errors import GfjaxError
from gfjax.files import PathLike, as_path, to_json
from gfjax.models.decoder import Decoder, widened
from gfjax.models.pretrained import Checkpoint
from gfjax.models.saving import Tensors, save_checkpoint
from gfjax.optim.stored import rounded_params
from gfjax.policy import Plan, Policy
from gfjax.policy.export import policy_as_data, policy_file
from gfjax.policy.paths import leaf_paths
from gfjax.rounding.quantizer import FLOAT32
from gfjax.runner.commands.evaluate import (
    CALIBRATION_TOKENS,
    calibration_windows,
    prepared,
    read_policy,
)
from gfjax.runner.commands.report import finished_run, load_model
from gfjax.runner.model.learned import final_policy
from gfjax.runner.model.prepared import Prepared
from gfjax.runner.model.pretrained import Pretrained, for_window, resolve
from gfjax.runner.progress import Progress
from gfjax.runner.store.folder import environment
from gfjax.runner.store.results import final_numbers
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
    calibration_tokens: int = CALIBRATION_TOKENS,
    context: int | None = None,
    bos: bool = False,
    revision: str | None = None,
    progress: bool = True,
    calibration_field: str | None = None,
) -> dict[str, Any]:
    """Writes a Hugging Face folder whose float32 weights are the values that a policy gives.

    The roles `weights` and `params` are in the weights. The whole policy is beside them, in
    policy.yaml, and gfjax.json has what is returned. The folder appears whole or not at all.

    Args:
        model: A pretrained model, as for `evaluate`; or with `arm`, the folder of a fine-tune.
        out: A folder that does not exist yet, or is empty.
        policy: For a pretrained model: a `Policy`, or one as `evaluate` takes it.
        arm: For a fine-tune: the arm whose final weights and policy to take.
        seed: That arm's. By default the first.
        calibration, calibration_tokens, calibration_field: As for `evaluate`.
        context, bos, revision, progress: As for `evaluate`.

    Returns:
        `weight_bytes`, which is the model's size once its codes are packed; `not_carried`, the
        policy's roles that no folder of weights can hold; and `notes` in words.

    >>> tiny = "tests/promises/schema-1/tiny"
    >>> gf.runner.export(tiny, folder / "w8a8", policy="w8a8", progress=False)["not_carried"]
    ['activations']
    """
    target, display = as_path(out), Progress(progress)
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise GfjaxError(f"{target} exists, and an export overwrites nothing; choose another --out")
    if (policy is None) == (arm is None):
        raise GfjaxError("give --policy for a pretrained model, or --arm for a run's folder")
    if (seed is not None and arm is None) or (
        arm and (calibration or calibration_field or revision)
    ):
        raise GfjaxError("--seed goes with --arm, and --calibration and --revision with --policy")
    if arm is None:
        checkpoint, whole = Checkpoint(model, revision), read_policy(str(policy), policy)
        display.warn("the policy", resolve(whole, checkpoint).plan)
        windows = calibration_windows(
            checkpoint, [whole], calibration, calibration_tokens, context, bos, calibration_field
        )
        pretrained = Pretrained(checkpoint, windows)
        ready = prepared("the policy", whole, pretrained, display)
        whole, decoder = ready.policy, pretrained.decoder
    else:
        checkpoint, whole, decoder = _fine_tune(model, arm, seed)
        carried = whole.about(("weights", "params"))
        # Training has applied `params` already.
        ready = Prepared(whole, resolve(whole.about(["weights"]), checkpoint).precisions(1.0), {})
    resolved = resolve(whole if arm is None else carried, checkpoint)
    assert resolved.plan.evidence is not None
    plan = Plan.of(without_data(whole), list(resolved.plan.layers), evidence=resolved.plan.evidence)
    used = {role for row in plan.layers.values() for role in row[-1].changes}
    facts: dict[str, Any] = {
        "schema": SCHEMA,
        "model": checkpoint.name,
        "sha256": checkpoint.sha256,
        "arm": arm,
        "weight_bytes": resolved.weight_bytes(nnx.state(checkpoint.abstract)),
        "not_carried": [role for role in _NOT_CARRIED if role in used],
    }
    head = resolved.plan.layers["head"][-1].weights
    untie = checkpoint.decoder_config.tied and head not in (None, FLOAT32)
    facts["notes"] = _notes(resolved.plan, facts, untie)
    with _whole_or_not(target) as scratch:
        tensors = _rounded(decoder, resolved.plan, ready, untie)
        save_checkpoint(checkpoint, tensors, scratch, untie=untie)
        comment = "The weights beside this file are rounded already. " + " ".join(facts["notes"])
        (scratch / "policy.yaml").write_text(policy_file(policy_as_data(whole), comment), "utf-8")
        (scratch / "gfjax.json").write_text(to_json(facts | environment()) + "\n", "utf-8")
    return facts


def _fine_tune(folder: PathLike, arm: str, seed: int | None) -> tuple[Checkpoint, Policy, Any]:
    experiment, _, _, outcome = finished_run(RunStore(folder), arm, seed)
    if (checkpoint := experiment.origin.checkpoint) is None:
        raise GfjaxError(
            f"{folder} is no fine-tune of a pretrained model, so transformers has no architecture "
            "for it; gf.runner.load_model gives its weights"
        )
    policy = final_policy(experiment.arms[arm].plan, final_numbers(outcome.learned))
    return checkpoint, policy, load_model(folder, arm, seed=seed)


def _rounded(decoder: Decoder, plan: Plan, ready: Prepared, untie: bool) -> Tensors:
    """One parameter at a time, as the forward matmuls of `eval`'s first window see it."""
    assert plan.evidence is not None
    rounders, stores = for_window(ready.precisions, 0)
    params = nnx.state(decoder, nnx.Param)
    for path, x in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
        x = rounded = rounded_params({path: widened(x)}, stores)[path]
        if (use := plan.evidence.uses.get(path)) and (
            rounder := (rounders or {})[use.layers[0]].weights
        ):
            if rounder.kernel.hadamard:
                raise GfjaxError(
                    "a Hadamard transform rounds rotated weights, which only a model that rotates "
                    "its activations can use; leave `hadamard` out"
                )
            rounded = ready.weights[path] if path in ready.weights else rounder.apply(x, use.axes)
        if not np.isfinite(rounded).all():
            raise GfjaxError(
                f"the policy makes {path} Inf or NaN; give it a wider format or a scale"
            )
        if untie and path == "embed.embedding":
            yield "head.kernel", np.asarray(rounded).T
            rounded = x
        yield path, np.asarray(rounded)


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
        notes.append("The head is rounded and the embedding is not, so they are no longer tied.")
    if any(
        row[-1].weights and row[-1].weights.rounding == "stochastic" for row in plan.layers.values()
    ):
        notes.append("Stochastic rounding was drawn once, where `eval` draws for each window.")
    return notes


@contextlib.contextmanager
def _whole_or_not(target: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes the target, unless something has come to be there."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as name:
        (scratch := Path(name, "export")).mkdir()
        yield scratch
        with contextlib.suppress(FileNotFoundError):
            target.rmdir()  # which only an empty folder allows
        scratch.rename(target)
