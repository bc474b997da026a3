"""`export`: a Hugging Face folder whose weights are the values that a policy rounds them to."""

from typing import Any, cast

from gfjax.data.corpus import TextOptions
from gfjax.errors import GfjaxError
from gfjax.evaluation.export import Export, FineTune
from gfjax.evaluation.policies import read_policy
from gfjax.files import PathLike, as_path
from gfjax.models.decoder import Decoder
from gfjax.models.pretrained import Checkpoint
from gfjax.policy.yaml import inline, parse_inline
from gfjax.progress import Progress
from gfjax.results.runs import final_numbers
from gfjax.runner.commands.report import finished_run, load_model
from gfjax.runner.model.learned import final_policy
from gfjax.runner.store.exports import check_free, filling
from gfjax.runner.store.folder import MANIFEST
from gfjax.runner.store.runs import RunStore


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
    calibration_rule: str | float | None = None,
    packed: bool = False,
) -> dict[str, Any]:
    """Writes a Hugging Face folder whose weights are the values that a policy gives.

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
        calibration_rule: As for `evaluate`.
        context, bos, revision, progress: As for `evaluate`. A fine-tune's own `bos` is the default.
        packed: Writes codes and scales in the compressed-tensors layout, and not float32 values.
            That also carries the linear layers' `activations` and the KV cache. A policy that it
            cannot hold is refused, with the nearest that it can.

    Returns:
        `file_bytes`, the size of the tensors that were written; `weight_bytes`, the size with codes
        packed and all else in float32; `not_carried`, the policy's roles that the folder does not
        hold; `calibration` and `bos`, as in the results of `evaluate`; and `notes` in words.

    >>> tiny = "tests/promises/schema-1/tiny"
    >>> gf.runner.export(tiny, folder / "w8a8", policy="w8a8", progress=False)["not_carried"]
    ['activations']
    """
    target = as_path(out)
    check_free(target)
    if arm is None and (policy is None or (as_path(model) / MANIFEST).is_file()):
        raise GfjaxError("give `policy=` for a pretrained model, or `arm=` for a run's folder")
    if (seed is not None and arm is None) or (revision and arm is not None):
        raise GfjaxError("`seed=` goes with `arm=`, and `revision=` with a model on the hub")
    if calibration is not None and policy is None:
        raise GfjaxError("`calibration=` goes with `policy=`; an arm's own policy needs no text")
    if arm is None:
        checkpoint, fine_tune = Checkpoint(model, revision), None
    else:
        checkpoint, fine_tune = _fine_tune(model, arm, seed)
    chosen = None if policy is None else read_policy(str(policy), policy)
    text = TextOptions(
        calibration, calibration_tokens, calibration_field, calibration_dtype, context, bos
    )
    typed = _as_item(policy)
    display = Progress(progress)
    exported = Export(
        checkpoint,
        fine_tune,
        chosen,
        text,
        display,
        rule=calibration_rule,
        packed=packed,
        typed=typed,
    )
    with filling(target) as scratch:
        exported.write(scratch)
    return exported.facts


def _as_item(policy: object) -> str:
    """The policy as an item of a YAML list, or else a word that stands for it."""
    if not isinstance(policy, str):
        return "POLICY"
    return policy if policy.startswith(("{", "[")) else inline(parse_inline(policy))


def _fine_tune(folder: PathLike, arm: str, seed: int | None) -> tuple[Checkpoint, FineTune]:
    experiment, manifest, _, outcome = finished_run(RunStore(folder), arm, seed)
    if (checkpoint := experiment.origin.checkpoint) is None:
        raise GfjaxError(
            f"{folder} is no fine-tune of a pretrained model, so transformers has no architecture "
            "for it; gf.runner.load_model gives its weights"
        )
    policy = final_policy(experiment.arms[arm].plan, final_numbers(outcome.learned))
    decoder = cast(Decoder, load_model(folder, arm, seed=seed))
    return checkpoint, FineTune(arm, decoder, policy, "bos" in manifest["data"])
